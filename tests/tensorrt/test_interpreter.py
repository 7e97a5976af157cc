"""A TensorFlow without TF-TRT, and second interpreters that let it down."""

import os
import sys

import numpy as np
import pytest

import tf_flowext as flow
from tests.support import assert_close
from tests.tensorrt.graphs import W, X, dense, trt_config, trt_job, warnings_in
from tf_flowext._src.tensorrt.interpreter import VARIABLE
from tf_flowext._src.tf_seams import tf_trt_segmenter

HAS_TF_TRT = tf_trt_segmenter.is_built_in()
pytestmark = pytest.mark.usefixtures("without_tf_trt")


def net(x):
    return dense(x, W)


def test_without_a_segmenter_a_job_runs_with_one_warning(caplog):
    job = trt_job(net)
    assert_close([job(X), job(X)], [dense(X, W, np)] * 2)
    (warning,) = warnings_in(caplog)
    assert VARIABLE in warning and "mode: unavailable" in str(job.explain())
    with pytest.raises(flow.tensorrt.TensorRTError, match=VARIABLE):
        trt_job(net, trt_config(strict=True))(X)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "is not a program"),
        (
            "echo 'No module named tensorflow' >&2; exit 1",
            "exited with 1: No module named tensorflow",
        ),
        ("read request; kill -KILL $$", "was killed by signal 9"),
        ("exec sleep 600", "gave no answer in 0.2 s"),
    ],
)
def test_a_broken_interpreter_is_the_reason(script, reason, tmp_path, monkeypatch):
    python, pid = tmp_path / "python", tmp_path / "pid"
    if script:
        python.write_text(f"#!/bin/sh\necho $$ > {pid}.new; mv {pid}.new {pid}\n{script}\n")
        python.chmod(0o755)
    monkeypatch.setenv(VARIABLE, str(python))
    monkeypatch.setenv("TF_FLOWEXT_TRT_TIMEOUT", "0.2" if "answer" in reason else "60")
    converted = flow.tensorrt.convert(net, [X])
    assert converted.report.mode == "unavailable" and reason in converted.report.reason
    assert_close(converted(X), dense(X, W, np))
    if pid.exists():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.read_text()), 0)


@pytest.mark.thorough
@pytest.mark.skipif(HAS_TF_TRT, reason="it needs a TensorFlow without TF-TRT")
def test_an_interpreter_without_tf_trt_is_not_taken_for_zero_engines(monkeypatch):
    monkeypatch.setenv(VARIABLE, sys.executable)
    report = flow.tensorrt.analyze(net, [X])
    assert report.mode == "unavailable" and "built without TF-TRT" in report.reason
