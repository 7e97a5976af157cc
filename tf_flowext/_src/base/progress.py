"""Progress on standard error, for work that turns out to be long."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.std import TqdmDefaultWriteLock, tqdm

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_REPORTS = {"terminal": 0.5, "log": 10.0}
_OF_TOTAL = "{desc}: {percentage:.0f}% of {total_fmt}{unit} "
_TIMES = "[{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Progress(tqdm):
    """A bar in a terminal, and an occasional line in a log. Work that ends soon prints nothing.

    Iterate over it for `items`, or use it as a context manager and call `advance`.
    """

    # tqdm's monitor is a thread that would stay in the host's process.
    monitor_interval = 0

    def __init__(
        self,
        label: str,
        total: int | None = None,
        *,
        items: Iterable[Any] | None = None,
        unit: str = "B",
        initial: int = 0,
    ) -> None:
        is_terminal = bool(sys.stderr and sys.stderr.isatty())
        start = "{desc}: {n_fmt}{unit} " if total is None else _OF_TOTAL + "|{bar}| " * is_terminal
        super().__init__(
            items,
            f"tf_flowext: {label}",
            total,
            unit=unit,
            unit_scale=unit == "B",
            initial=initial,
            delay=_QUIET_SECONDS,
            mininterval=_SECONDS_BETWEEN_REPORTS["terminal" if is_terminal else "log"],
            miniters=1,
            bar_format=start + _TIMES + "\n" * (not is_terminal),
            disable=sys.stderr is None,
        )

    def advance(self, count: int) -> None:
        """Adds `count` units to those done."""
        self.update(count)

    @staticmethod
    def note(text: str) -> None:
        """Prints a line over whatever bar is showing, which comes back at its next update."""
        # `tqdm.write` would also draw a bar that is still quiet, and then never end its line.
        if sys.stderr:
            sys.stderr.write("\r\x1b[K" * sys.stderr.isatty() + text + "\n")


# tqdm's default also makes a multiprocessing lock, after which the host cannot set a start method.
Progress.set_lock(TqdmDefaultWriteLock.th_lock)
