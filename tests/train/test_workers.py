"""`tf-flowext train` on the workers of `TF_CONFIG`."""

import json
import re

import keras
import numpy as np
import pytest

from tests.placement.test_machines import isolated  # noqa: F401
from tests.train import runs
from tests.workers import run_isolated


@pytest.mark.thorough
def test_two_workers_resume_after_a_kill_and_end_equal_to_one(isolated, tmp_path):  # noqa: F811
    data, path = runs.write_identities(tmp_path / "data"), str(tmp_path / "net.keras")
    # Batch norm would see only its own worker's images, and a sample of classes follows the shards.
    layers = [keras.layers.Rescaling(1 / 127.5, -1), keras.layers.Flatten(), keras.layers.Dense(6)]
    keras.Sequential([keras.Input((runs.SIZE, runs.SIZE, 3)), *layers]).save(path)
    flags = ["--backbone", path, "--batch-size", 8, "--epochs", 6, "--sample-rate", 1]
    flags += ["--precision", "exact"]
    config = {"validate_every": 15, "learning_rate": 0.003}

    command = runs.arguments(data, tmp_path / "two", *flags, **config)
    log = run_isolated(isolated, "tests.train.workers_program", tmp_path, *command)
    assert log.count("tf-flowext: another worker has stopped") == 1
    assert len(re.findall("resumed: after step [1-9]", log)) == log.count("figure: ") == 1
    runs.train(data, tmp_path / "one", *flags, **config)
    for two, one in zip(*(runs.weights(tmp_path / run) for run in ("two", "one")), strict=True):
        np.testing.assert_allclose(two, one, atol=1e-3)


def config(cluster, index=0):
    return json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("{", "must be like"),
        ("[]", "must be like"),
        (config({"worker": "localhost:1"}), "a job must be a list"),
        (config({"worker": ["localhost:1", "localhost:2"]}, 2), r"KeyError\(2\)"),
        (config({"worker": ["localhost:1", "localhost:2"]}, -1), r"KeyError\(-1\)"),
        (config({"worker": ["localhost:1"], "ps": ["localhost:2"]}), "chief and worker, got 'ps'"),
        (config({"worker": ["localhost:1", "localhost:1"]}), "its own address"),
    ],
)
def test_a_bad_cluster_is_refused_before_any_server_starts(value, complaint, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", value)
    monkeypatch.setattr(
        "tf_flowext._src.base.admission.only_from", lambda *_: pytest.fail("joined")
    )
    with pytest.raises(SystemExit, match=f"TF_CONFIG .*{complaint}"):
        runs.train(tmp_path / "data", tmp_path / "run")
