"""`tf-flowext run` is compared with what Python does with the same program."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tf_flowext._src.cli.main import main

ROOT = Path(__file__).parents[2]
RUN = ["-m", "tf_flowext", "run"]
ARGUMENTS = ["--", "-m", "--help", "--version", "two words", ""]

REPORTER = """
import atexit, sys
import neighbour

atexit.register(lambda: print("at exit", vars(sys.modules["__main__"]) is globals()))
print(sys.argv, sys.path[0], __name__, __file__, __package__, neighbour.VALUE, input())

def fail():
    raise KeyError("on purpose")

sys.exit(7) if "exit" in sys.argv else fail()
"""

ONEFLOW_PROGRAM = """
import multiprocessing, sys

assert "tensorflow" not in sys.modules
import oneflow.typing as tp
import oneflow as flow

def tripled(values):
    @flow.global_function()
    def job(x: tp.Numpy.Placeholder((2,))) -> tp.Numpy:
        return 3 * x

    print(job(values).tolist(), flush=True)

if __name__ == "__main__":
    tripled([1, 2])
    child = multiprocessing.get_context("spawn").Process(target=tripled, args=([4, 5],))
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""


def python(*arguments, cwd, path):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))},
        input="typed\n",
        capture_output=True,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["tool/report.py", *ARGUMENTS], 1),
        (["-m", "tool.report", "exit", *ARGUMENTS], 7),
        (["absent.py"], 2),
    ],
    ids=["script", "module", "absent"],
)
def test_a_program_sees_what_python_would_show_it(tmp_path, command, status):
    for path, text in {"tool/report.py": REPORTER, "lib/neighbour.py": "VALUE = 5"}.items():
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)
    where = {"cwd": tmp_path, "path": [ROOT, tmp_path / "lib"]}
    expected, actual = python(*command, **where), python(*RUN, *command, **where)
    assert expected[0] == status
    assert actual[:2] == expected[:2]
    # TensorFlow's start-up notices may come first.
    assert actual[2].endswith(expected[2])
    assert actual[2].count("Traceback") == expected[2].count("Traceback")


@pytest.mark.thorough
def test_a_oneflow_program_runs_and_so_do_its_children(tmp_path):
    (tmp_path / "program.py").write_text(ONEFLOW_PROGRAM)
    (tmp_path / "installed").mkdir()
    (tmp_path / "installed/oneflow.py").write_text("raise SystemExit('another oneflow')")
    status, printed, errors = python(
        *RUN, tmp_path / "program.py", cwd=ROOT, path=[tmp_path / "installed"]
    )
    assert (status, printed) == (0, "[3.0, 6.0]\n[12.0, 15.0]\n"), errors


@pytest.mark.parametrize("arguments", [[], ["-m"]])
def test_a_program_is_needed(arguments):
    with pytest.raises(SystemExit, match="run needs a program"):
        main(["run", *arguments])
