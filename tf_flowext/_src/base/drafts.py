"""Makes a file or a folder appear whole or not at all, whenever the process or the machine stops.

Each is written as a draft, synced to the disk, and then renamed. A draft has a hidden name that ends
in `PARTIAL`, or lies in a folder that has one, so nothing that lists a folder takes it for finished.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".tf_flowext-partial"
# Elsewhere a folder cannot be opened, so a draft is only renamed.
_IS_POSIX = os.name == "posix"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of the file `path` if the block succeeds.

    The draft has the name of `path`, in a hidden folder of its own. Files that the block writes
    beside it, such as a model's external weights, are published with it, as `publish` describes.
    A replaced file keeps its permissions, and a symbolic link is written through. A device or a pipe
    cannot be replaced, so the block gets `path` itself.
    """
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "expected a file's path, got a folder", str(path))
    if path.exists() and not path.is_file():
        yield path
        return
    target = Path(os.path.realpath(path))
    work = target.with_name(unique_name())
    make_folder(target.parent)
    # Until the draft has the permissions of the file that it replaces, others must not read it.
    work.mkdir(0o700)
    with scratch(f"writing {path}", work):
        yield work / path.name
        publish(work / path.name, target, *(x for x in work.iterdir() if x.name != path.name))


@contextlib.contextmanager
def new_folder(op: str, path: Path, last: str) -> Iterator[Path]:
    """Gives a folder to fill, whose contents are at `path` and on the disk after the block.

    Args:
        path: New or empty. A folder that exists may be a mount point or someone's working directory,
            so it stays, and the entries are moved into it.
        last: The entry without which readers refuse the folder. It is moved last.
    """
    path = Path(os.path.realpath(path))
    require_vacant(op, path)
    exists = path.exists()
    with scratch(op, path / PARTIAL if exists else beside(path)) as work:
        yield work
        for each in (*work.rglob("*"), work):
            _sync(each)
        if exists:
            for name in {*os.listdir(work)} - {last}:
                (work / name).rename(path / name)
            _sync(path)
            (work / last).rename(path / last)
        else:
            work.rename(path)
    _sync(path if exists else path.parent)


def publish(draft: Path, path: Path, *companions: Path) -> None:
    """Renames the finished file `draft` to `path`, and keeps the permissions of an earlier file.

    `companions` are files that the draft refers to, which keep their names and go beside `path`.
    They arrive first, while there is nothing at `path`: an old file never meets new companions.
    """
    moves = {each: path.with_name(each.name) for each in companions}
    for source, target in {draft: path, **moves}.items():
        _sync(source)
        # A file system with one fixed mode may refuse to set even that.
        if target.exists() and target.stat().st_mode != source.stat().st_mode:
            shutil.copymode(target, source)
    if moves:
        path.unlink(missing_ok=True)
        for source, target in moves.items():
            source.replace(target)
        _sync(path.parent)
    draft.replace(path)
    _sync(path.parent)


@contextlib.contextmanager
def scratch(op: str, work: Path) -> Iterator[Path]:
    """An empty folder that only this block uses. It takes over one that a killed process left."""
    make_folder(work)
    with _locked(work) as is_ours:
        if is_ours is False:
            raise FileExistsError(f"{op}: another save is writing to {work}")
        for left in work.iterdir():
            shutil.rmtree(left) if left.is_dir() else left.unlink()
        try:
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)


def beside(path: Path) -> Path:
    """The name of the draft of `path` that all its writers share, so that they exclude each other."""
    return path.with_name(f".{path.name}{PARTIAL}")


def unique_name() -> str:
    """A name for a draft that no other writer has."""
    return f".{secrets.token_hex(8)}{PARTIAL}"


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent, or a folder with nothing in it but an unfinished draft."""
    return not path.exists() or (path.is_dir() and {*os.listdir(path)} <= {PARTIAL})


def require_vacant(op: str, path: Path) -> None:
    """Raises if a folder cannot be written to `path` without losing something."""
    if not is_vacant(path):
        raise FileExistsError(
            f"{op}: {path} exists and is not an empty folder. A save never replaces one; "
            "choose a new path"
        )


def remove(path: Path) -> None:
    """Deletes a folder. It loses its name first, so that half of it is never found."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path.rename(beside(path)))


def sweep(root: Path, prefix: str) -> None:
    """Deletes the drafts that killed processes left in `root`, of folders named with `prefix`."""
    for path in root.iterdir():
        if path.name.startswith(f".{prefix}") and path.name.endswith(PARTIAL):
            with contextlib.suppress(OSError), _locked(path) as is_ours:
                if is_ours:
                    shutil.rmtree(path)


def make_folder(path: Path) -> None:
    """Makes a folder, and any parents that it lacks, so that they outlast a power cut."""
    missing = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for made in missing:
        _sync(made.parent)


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if not _IS_POSIX:
        return
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems have no such thing for a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
                raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool | None]:
    """Whether we got the folder's lock, or None on a file system that has no locks."""
    if not _IS_POSIX:
        yield None
        return
    import fcntl

    with _opened(path) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last holder may have renamed it since it was opened.
            is_ours: bool | None = os.path.samestat(os.fstat(descriptor), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            is_ours = None
        yield is_ours


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
