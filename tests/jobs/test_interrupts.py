"""Ctrl-C, and errors in the caller's own functions, surface at the call and spoil nothing."""

import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import tf_flowext as flow
from tests.jobs import interrupted_program
from tests.jobs.interrupted_program import assert_whole_steps, in_another_thread, training_job
from tests.support import variable

tp = flow.typing
ERRORS = pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])


def raising(error):
    def function(*_):
        raise error("mine")

    return function


@pytest.mark.thorough
def test_ctrl_c_surfaces_at_the_call_and_leaves_whole_steps(tmp_path):
    delays, lines = random.Random(0), []
    command = [sys.executable, "-m", interrupted_program.__name__]
    with (
        (tmp_path / "errors").open("w") as errors,
        subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, stderr=errors, text=True
        ) as child,
    ):
        deadline = threading.Timer(600, child.kill)
        deadline.start()
        try:
            for line in child.stdout:
                if line == "interrupt me\n":
                    time.sleep(delays.uniform(0.005, 0.03))
                    child.send_signal(signal.SIGINT)
                else:
                    lines.append(line.strip())
        finally:
            deadline.cancel()
    assert child.returncode == 0, (tmp_path / "errors").read_text()
    assert lines == [scene.__name__ for scene in interrupted_program.SCENES]


@ERRORS
def test_an_error_in_a_watcher(mode, error):
    job = training_job(watcher=[raising(error)])
    with pytest.raises(error, match="mine"):
        job()
    assert_whole_steps(job, 1)


@ERRORS
def test_an_error_while_tracing(mode, error):
    job = training_job(while_tracing=[raising(error)])
    with pytest.raises(error, match="mine"):
        job()
    assert_whole_steps(job, 0)


@ERRORS
@pytest.mark.parametrize("is_future", [False, True])
def test_an_error_in_a_callback(mode, error, is_future):
    def count():
        total = variable("total", [0])
        flow.assign(total, total + 1)
        return total

    count.__annotations__ = {} if is_future else {"return": tp.Callback[tp.Numpy]}
    job, seen = flow.global_function()(count), []
    call = lambda callback: job().async_get(callback) if is_future else job()(callback)
    with pytest.raises(error, match="mine"):
        call(raising(error))
    in_another_thread(lambda: call(seen.append))
    assert seen == [1]
