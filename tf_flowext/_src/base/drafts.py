"""A file is written under a hidden name, so that half of it is never taken for the whole."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path


def name_for(name: str) -> str:
    """A hidden name that no other writer of `name` has."""
    return f".{name}.{secrets.token_hex(4)}.partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(name_for(path.name))
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
