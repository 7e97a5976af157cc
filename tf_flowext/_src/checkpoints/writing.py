"""Saves checkpoints."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from absl import logging

from tf_flowext._src.base import drafts, urls
from tf_flowext._src.base.progress import Progress
from tf_flowext._src.checkpoints import formats, reading
from tf_flowext._src.jobs.core import session
from tf_flowext._src.storage import chunks


def save(path: str | os.PathLike[str], var_dict: Mapping[str, Any] | None = None) -> None:
    """Writes a checkpoint that OneFlow can read too. It appears whole or not at all.

    Args:
        path: A directory that is new or empty. It may be a URL such as `gs://bucket/run/100`.
        var_dict: Variables, arrays or tensors by name. The default is `flow.get_all_variables()`,
            which is all that training needs to resume exactly, on any number of devices.
    """
    op = "checkpoint.save"
    root = urls.location(op, "path", path)
    if not isinstance(var_dict, Mapping | None):
        raise TypeError(f"{op}: var_dict must map names to values, got {type(var_dict).__name__}")
    with session.paused(op, needs_variables=var_dict is None) as variables:
        if var_dict is None and not variables:
            logging.warning("tf_flowext: %s: no job has a variable, so %s holds none", op, root)
        write(op, root, variables if var_dict is None else var_dict)


def write(op: str, root: urls.Location, values: Mapping[str, Any]) -> None:
    """Checks every name and value, and then writes them."""
    for name in values:
        if not isinstance(name, str) or not name:
            raise ValueError(f"{op}: {name!r} cannot name a saved variable; use a non-empty string")
    substitutes = formats.substitute_folders(values)
    folders = {name: substitutes.get(name) or formats.folder_of(name) for name in values}
    tensors = {name: _tensor(f"{op}: {name!r}", value) for name, value in values.items()}
    total = sum(tensor.nbytes for tensor in tensors.values())
    try:
        with (
            Progress(f"saving {root}", total) as progress,
            _new_checkpoint(op, root, [*folders.values(), formats.MANIFEST]) as entry_for,
        ):
            entries = {
                name: _write_one(entry_for(folder), tensors[name], name in substitutes, progress)
                for name, folder in folders.items()
            }
            entry_for(formats.MANIFEST).write_text(formats.manifest_text(entries), "utf-8")
    except OSError as error:
        if error.errno is None:
            raise
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
        raise OSError(error.errno, f"{op}: {root} was not saved: {cause}") from error


@contextlib.contextmanager
def _new_checkpoint(
    op: str, root: urls.Location, names: list[str]
) -> Iterator[Callable[[str], urls.Location]]:
    """Gives the path to write for each of `names`. The done marker reaches `root` after them all."""
    if isinstance(root, urls.Url):
        with urls.new_folder(op, root, names, last=formats.DONE) as require_ours:

            def entry_for(name: str) -> urls.Location:
                require_ours()
                return root / name

            yield entry_for
    else:
        with drafts.new_folder(op, root, last=formats.DONE) as work:
            yield work.joinpath
            (work / formats.DONE).touch()


def _tensor(subject: str, value: Any) -> chunks.Chunked:
    if isinstance(value, reading.StoredTensor):
        value.require_type()
    tensor = chunks.of(subject, value)
    if tensor.dtype not in formats.TYPE_NAMES:
        raise TypeError(f"{subject} is {tensor.dtype.name}, which a checkpoint cannot hold")
    return tensor


def _write_one(
    folder: urls.Location, tensor: chunks.Chunked, is_substitute: bool, progress: Progress
) -> formats.Entry:
    folder.mkdir()
    checksum = 0
    with (folder / formats.DATA).open("wb") as file:
        for _, piece in tensor.pieces():
            raw = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
            file.write(raw)
            checksum = zlib.crc32(raw, checksum)
            progress.advance(piece.nbytes)
    entry = formats.Entry(
        tensor.shape, tensor.dtype, checksum, folder.name if is_substitute else None
    )
    (folder / formats.META).write_text(formats.meta_text(entry), "utf-8")
    return entry
