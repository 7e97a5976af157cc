"""The progress display."""

import io
import re
import subprocess
import sys

import pytest

from tf_flowext._src.base import progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REPORTS", {"terminal": 0, "log": 0})
    bar = progress.Progress("packing", 2, items="ab", unit=" images")
    for item in bar:
        bar.note(f"skipping {item}")
    printed = stream.getvalue()
    line_start = r"\r\x1b\[K" if is_terminal else r"[\r\n]"
    assert re.findall(rf"{line_start}skipping (.)\n", printed) == ["a", "b"]
    (half,) = [line for line in printed.split("\r") if "packing: 50% of 2 images" in line]
    assert ("|" in half, "\n" in half) == (is_terminal, not is_terminal)


def test_a_process_without_standard_error_still_works(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert [*progress.Progress("reading", items="ab")] == ["a", "b"]


def test_the_host_gets_no_thread_and_can_still_choose_a_start_method():
    code = f"""
import multiprocessing, runpy, threading
with runpy.run_path({progress.__file__!r})["Progress"]("saving", 1) as bar:
    bar.advance(1)
assert threading.active_count() == 1
multiprocessing.set_start_method("spawn")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
