"""Runs each part in a process of its own, within the time that is left, and keeps the file current."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tools.gpu_report.results import UNAVAILABLE, Result, page

ROOT = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Part:
    """A command, with its limit in seconds.

    Attributes:
        obstacle: Why it cannot run on this machine, if that is known beforehand.
        needs: The part that must have passed.
        excuse: From the output of a failure, why it is the machine's and not the project's.
    """

    name: str
    command: Sequence[object]
    limit: float
    obstacle: str | None = None
    needs: str | None = None
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    excuse: Callable[[str], str | None] = lambda output: None


class Report:
    """The results so far. The file is written again after each, so a crash loses none."""

    def __init__(self, file: Path, seconds: float, on_cpu: bool) -> None:
        self.results: dict[str, Result] = {}
        self._file, self._on_cpu = file, on_cpu
        self._deadline, self._lock = time.monotonic() + seconds, threading.Lock()
        file.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def run(self, part: Part) -> None:
        """Runs `part` if it can, and records how it ended."""
        needed, left = self.results.get(part.needs or ""), self._deadline - time.monotonic()
        if part.obstacle:
            result = Result(part.name, "skipped", note=part.obstacle)
        elif needed and needed.status != "passed":
            result = Result(part.name, "skipped", note=f"it needs {needed.name}")
        elif left <= 0:
            result = Result(part.name, "TIMED OUT", note="no time was left to start it")
        else:
            result = _executed(part, min(part.limit, left))
        with self._lock:
            self.results[part.name] = result
            self._write()
            print(
                f"{part.name:18}{result.status:10}{result.seconds:4.0f} s  {result.note}",
                flush=True,
            )

    def _write(self) -> None:
        self._file.write_text(page(list(self.results.values()), self._on_cpu), encoding="utf-8")


def _executed(part: Part, limit: float) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                list(map(str, part.command)),
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **part.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Result(part.name, "FAILED", note=str(error))
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # Its children too, which would otherwise keep the GPU from the next part.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read().decode(errors="replace")
    seconds = time.monotonic() - start
    if status == 0:
        return Result(part.name, "passed", seconds, output)
    if status is None:
        return Result(part.name, "TIMED OUT", seconds, output, f"its limit was {limit:.0f} s")
    if status == UNAVAILABLE:
        return Result(part.name, "skipped", seconds, note=output.strip().rpartition("\n")[2])
    if excuse := part.excuse(output):
        return Result(part.name, "skipped", seconds, output, excuse)
    return Result(part.name, "FAILED", seconds, output, f"exit status {status}")
