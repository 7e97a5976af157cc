"""Makes a file or a folder appear whole or not at all, whenever the process or the machine stops.

Each is written as a draft, synced to the disk, and then renamed. A draft has a hidden name that ends
in `PARTIAL`, or lies in a folder that has one, so nothing that lists a folder takes it for finished.
A draft folder holds a `Note`, in a file named `PARTIAL`, for the run that has to clear it away.
"""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from tf_flowext._src.base.draft_notes import Note, this_host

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
    _sweep_own_host(target.parent)
    # Until the draft has the permissions of the file that it replaces, others must not read it.
    work.mkdir(0o700)
    with scratch(f"writing {path}", work):
        yield work / path.name
        others = [each for each in work.iterdir() if each.name not in (path.name, PARTIAL)]
        publish(work / path.name, target, *others)


@contextlib.contextmanager
def new_folder(op: str, path: Path, last: str) -> Iterator[Path]:
    """Gives a folder to fill, whose contents are at `path` and on the disk after the block.

    Args:
        path: New or empty. A folder that exists may be a mount point or someone's working directory,
            so it stays, and the entries are moved into it. So they are where a folder cannot be
            renamed, as in a mounted bucket.
        last: The entry without which readers refuse the folder. It is moved last.
    """
    path = Path(os.path.realpath(path))
    require_vacant(op, path)
    exists = path.exists()
    _sweep_own_host(path.parent)
    if exists:
        with contextlib.suppress(OSError, ValueError):
            _discard(beside(path))
    with scratch(op, path / PARTIAL if exists else beside(path)) as work:
        yield work
        for each in {*work.rglob("*")} - {work / PARTIAL}:
            _sync(each)
        if exists:
            _move_in(op, work, path, last)
        elif not _renamed(work, path):
            with scratch(op, path / PARTIAL):
                _move_in(op, work, path, last)
    if not exists:
        _sync(path.parent)


def _renamed(work: Path, path: Path) -> bool:
    """Gives a finished draft its name, unless the file system refuses."""
    (work / PARTIAL).unlink(missing_ok=True)
    _sync(work)
    try:
        work.rename(path)
    except OSError:
        # Buckets refuse with ENOTSUP, ENOSYS, EPERM, EXDEV or EMFILE. A real fault will recur.
        return False
    return True


def _move_in(op: str, work: Path, path: Path, last: str) -> None:
    """Moves the entries of `work` into `path`, whose own draft folder the caller holds."""
    names = sorted({*os.listdir(work)} - {last, PARTIAL})
    require_vacant(op, path)
    _mark_unfinished(path, names, last)
    for name in names:
        _move(work / name, path / name)
    _sync(path)
    _move(work / last, path / last)
    _sync(path)


def _mark_unfinished(path: Path, names: list[str], last: str) -> None:
    note = path / PARTIAL / PARTIAL
    note.write_text(Note(this_host(), names, last).text(), "utf-8")
    for each in (note, note.parent, path):
        _sync(each)


def _move(source: Path, target: Path) -> None:
    """Renames an entry, or else each of its files. Where even that fails, it copies them."""
    try:
        source.rename(target)
    except OSError:
        if source.is_dir():
            target.mkdir()
            for each in [*source.iterdir()]:
                _move(each, target / each.name)
        else:
            try:
                shutil.copyfile(source, target)
            except BaseException:
                target.unlink(missing_ok=True)
                raise
        _sync(target)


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
        _clear(work)
        try:
            (work / PARTIAL).write_text(Note(this_host()).text(), "utf-8")
            yield work
        finally:
            with contextlib.suppress(OSError):
                _clear(work)
                work.rmdir()


def beside(path: Path) -> Path:
    """The name of the draft of `path` that all its writers share, so that they exclude each other."""
    return path.with_name(f".{path.name}{PARTIAL}")


def unique_name() -> str:
    """A name for a draft that no other writer has."""
    return f".{secrets.token_hex(8)}{PARTIAL}"


def is_vacant(path: Path) -> bool:
    """Whether `path` is absent, or a folder with nothing in it but what an unfinished save left."""
    if not path.is_dir():
        return not path.exists()
    return {*os.listdir(path)} <= {PARTIAL, *_unfinished(path)}


def require_vacant(op: str, path: Path) -> None:
    """Raises if a folder cannot be written to `path` without losing something."""
    if not is_vacant(path):
        raise occupied(op, path)


def occupied(op: str, path: object) -> FileExistsError:
    """The error for a path that is not vacant."""
    return FileExistsError(
        f"{op}: {path} exists and is not an empty folder. A save never replaces one; "
        "choose a new path"
    )


def remove(path: Path, last: str) -> None:
    """Deletes a folder. It first loses its name, or else `last`, so half of it is never found."""
    if path.is_symlink():
        path.unlink()
        return
    try:
        hidden = path.rename(beside(path))
    except OSError:
        with scratch(f"deleting {path}", path / PARTIAL):
            _mark_unfinished(path, sorted({*os.listdir(path)} - {PARTIAL}), last)
            (path / last).unlink()
        path.rmdir()
    else:
        shutil.rmtree(hidden)


def sweep(root: Path, prefix: str) -> None:
    """Deletes what killed processes left in `root`, of folders named with `prefix`."""
    for path in [*root.iterdir()]:
        with contextlib.suppress(OSError):
            if path.name.startswith(f".{prefix}") and path.name.endswith(PARTIAL):
                _discard(path)
            elif path.name.startswith(prefix) and (path / PARTIAL).is_dir():
                _discard(path / PARTIAL)
                path.rmdir()


def _sweep_own_host(root: Path) -> None:
    """Deletes the drafts that this host's killed processes left in `root`, whatever their names."""
    with contextlib.suppress(OSError):
        for name in os.listdir(root):
            is_draft = name.endswith(PARTIAL) and name != PARTIAL
            if is_draft and Note.read(root / name / PARTIAL).writer == this_host():
                with contextlib.suppress(OSError):
                    _discard(root / name)


def _discard(work: Path) -> None:
    """Deletes a draft folder, unless its writer is alive."""
    if work.is_symlink():
        return
    with _locked(work) as is_ours:
        if is_ours:
            if work.name != PARTIAL:
                # Deleting takes long, and meanwhile a new writer may want this name.
                with contextlib.suppress(OSError):
                    work = work.rename(work.with_name(unique_name()))
            _clear(work)
            work.rmdir()


def _clear(work: Path) -> None:
    """Empties a draft folder. Its note goes last, after any unfinished entries that it lists."""
    moved = _unfinished(work.parent) if work.name == PARTIAL else []
    own = sorted(os.listdir(work), key=lambda name: name == PARTIAL)
    for path in (*(work.parent / name for name in moved), *(work / name for name in own)):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _unfinished(path: Path) -> list[str]:
    """The entries of the folder `path` that belong to a save that has not finished."""
    note = Note.read(path / PARTIAL / PARTIAL)
    return [] if not note.last or (path / note.last).exists() else note.names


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
