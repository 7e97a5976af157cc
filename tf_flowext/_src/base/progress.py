"""Progress on standard error, for work that turns out to be long."""

import sys
import time

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_REPORTS = {"terminal": 0.5, "log": 10.0}


class Progress:
    """A context manager that counts bytes. Work that ends within moments prints nothing."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._due = time.monotonic() + _QUIET_SECONDS
        self._has_reported = False
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._has_reported:
            self._report(is_last=True)

    def advance(self, count: int) -> None:
        """Adds `count` bytes to those done."""
        self._done += count
        if time.monotonic() >= self._due and self._done < self._total:
            self._report(is_last=False)

    def _report(self, is_last: bool) -> None:
        pause = _SECONDS_BETWEEN_REPORTS["terminal" if self._is_terminal else "log"]
        self._has_reported, self._due = True, time.monotonic() + pause
        share = 100 * self._done // self._total
        line = f"tf_flowext: {self._label}: {share}% of {self._total / 1e6:,.0f} MB"
        end = "\r" if self._is_terminal and not is_last else "\n"
        print(line, end=end, file=sys.stderr, flush=True)
