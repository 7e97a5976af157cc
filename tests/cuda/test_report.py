"""`make gpu-report`: its page, its parts' isolation, and its rehearsal on the CPU."""

import json
import os
import re
import sys

import pytest
import tensorflow as tf

from tests.cuda.building import BUILD, ROOT, locked, needs_nvcc, run
from tools.gpu_report.__main__ import main
from tools.gpu_report.results import PEER, ROW, UNAVAILABLE
from tools.gpu_report.running import Part, Report


def printing(then="", **row):
    return ["sh", "-c", f'echo "$0"; {then}', ROW + json.dumps({"batch": 8, "loss": 1} | row)]


def statuses(file):
    return dict(re.findall(r"^\| ([\w-]+) \| ([A-Za-z ]+) \| \d+ \|", file.read_text(), re.M))


def report(file, *words):
    with locked():
        return main(["--output", str(file), "--build", str(BUILD), *map(str, words)])


def test_a_part_that_fails_costs_only_what_it_had_not_printed(tmp_path):
    file = tmp_path / "new" / "report.md"
    results = Report(file, 60, on_cpu=False)
    for part in [
        Part("peer", printing(name=PEER, milliseconds=3, peak_bytes=8 << 20), 9),
        Part("crash", printing("kill -9 $$", name="ours", milliseconds=1.2, peak_bytes=6 << 20), 9),
        Part("hang", ["sleep", 1000], 0.1),
        Part("bad-row", printing("exit 1", name="big", error="out of | <memory>"), 9),
        Part("missing", [tmp_path / "nothing"], 9),
        Part("dependent", ["true"], 9, needs="crash"),
        Part("unable", ["sh", "-c", f"echo noise; echo no GPU; exit {UNAVAILABLE}"], 9),
    ]:
        results.run(part)
        assert part.name in statuses(file)
    assert list(statuses(file).values()) == [
        *("passed", "FAILED", "TIMED OUT", "FAILED", "FAILED", "skipped", "skipped")
    ]
    text = file.read_text()
    assert "| 8 | ours | 1.200 | 2.50 | 6 | 0.75 | 1.000 |" in text
    assert r"| 8 | big | FAILED: out of \| \<memory> |" in text
    assert "| no GPU |" in text and "No GPU took part" not in text


def test_nothing_starts_after_the_deadline(tmp_path):
    Report(tmp_path / "report.md", 0, on_cpu=True).run(Part("late", ["touch", tmp_path / "ran"], 9))
    assert statuses(tmp_path / "report.md") == {"late": "TIMED OUT"}
    assert not (tmp_path / "ran").exists()


def test_a_machine_with_only_a_compiler(tmp_path):
    file, only = tmp_path / "report.md", ["kernel-times", "launchers", "replay", "memcheck"]
    assert report(file, "--cpu", "--python", "no-such-python", "--only", *only) == 0
    wanted = dict.fromkeys(only, "skipped") | {"build": "passed", "kernel-times": "passed"}
    assert statuses(file) == wanted
    for words in ("No GPU took part", "no Python has torch", "head: update, with momentum"):
        assert words in file.read_text()


def test_a_gpu_without_nvcc_skips_what_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tools.gpu_report.__main__._architecture", lambda: "90")
    monkeypatch.setattr("tools.gpu_report.__main__._toolkit_program", lambda name: None)
    file, only = tmp_path / "report.md", ["build-cuda", "tensorflow-cuda"]
    assert report(file, "--python", sys.executable, "--only", *only) == 0
    assert statuses(file) == dict.fromkeys(only, "skipped")
    assert "there is no nvcc" in file.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--only", "pear"], "there is no part 'pear'"), (["--output", ROOT], "cannot write")],
)
def test_bad_arguments(words, message, capsys):
    with pytest.raises(SystemExit):
        main(["--cpu", "--python", "no-such-python", *map(str, words)])
    assert message in capsys.readouterr().err


@needs_nvcc
def test_the_sanitizers_on_a_pretended_gpu(tmp_path, monkeypatch):
    programs = {
        "nvidia-smi": "echo 9.0",
        "compute-sanitizer": """test -x "$3" || exit 9
            case $1 in
              --tool=memcheck) echo "========= Error: Device not supported."; exit 1;;
              --tool=racecheck) echo "========= Race reported"; exit 1;;
            esac""",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_HOME", raising=False)
    file, wanted = tmp_path / "report.md", {"memcheck": "skipped", "racecheck": "FAILED"}
    wanted |= {"synccheck": "passed", "build": "passed"}
    assert report(file, "--python", "no-such-python", "--only", *wanted) == 1
    assert statuses(file) == wanted and "Race reported" in file.read_text()


@pytest.mark.thorough
def test_the_whole_rehearsal(tmp_path):
    """PyTorch and JAX take part if this Python has them."""
    # The oldest TensorFlow writes no StableHLO, so `make gpu-steps` exports with the newest.
    if not tf.__version__.startswith("2.15."):
        export = "-m", "tools.gpu_report.tensorflow_steps", "export", tmp_path, "--cpu"
        done = run(sys.executable, *export, cwd=ROOT)
        assert done.returncode == 0, done.stderr
    file = tmp_path / "report.md"
    assert report(file, "--cpu", "--steps", tmp_path, "--seconds", 1500) == 0, file.read_text()
    losses = {
        path: list(map(float, re.findall(rf"`fit` {path}.* ([\d.]+) \|$", file.read_text(), re.M)))
        for path in ("under XLA", "on the CUDA kernels")
    }
    assert len(losses["under XLA"]) == 6
    assert losses["on the CUDA kernels"] == pytest.approx(losses["under XLA"], rel=0.02)
