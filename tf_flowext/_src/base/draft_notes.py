"""The note in a draft, from which a later run knows what a killed one has left."""

import functools
import json
import socket
from pathlib import Path
from typing import NamedTuple


class Note(NamedTuple):
    """Who is writing a draft, and what of it may already have arrived in its folder.

    Attributes:
        names: The entries that are unfinished for as long as the folder lacks `last`.
    """

    writer: str = ""
    names: list[str] = []  # noqa: RUF012
    last: str = ""

    def text(self) -> str:
        """The content of its file."""
        return json.dumps(self._asdict())

    @classmethod
    def parse(cls, text: str) -> "Note":
        """An empty note for anything else. A note is whole before the first of its names arrives."""
        try:
            note = cls(**json.loads(text))
            is_valid = isinstance(note.names, list) and all(
                map(_is_entry, (*note.names, note.last or "-"))
            )
        except (ValueError, TypeError, RecursionError):
            return cls()
        return note if is_valid else cls()

    @classmethod
    def read(cls, path: Path) -> "Note":
        """An empty note if the file is absent or unreadable."""
        try:
            return cls.parse(path.read_text("utf-8", "replace") if path.is_file() else "")
        except OSError:
            return cls()


@functools.cache
def this_host() -> str:
    """Names the running kernel. On a shared file system, its locks may be unseen by any other."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{socket.gethostname()} {boot.read_text().strip() if boot.exists() else ''}"


def _is_entry(name: object) -> bool:
    """Whether `name` is inside its folder, since whatever a note lists gets deleted."""
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name
