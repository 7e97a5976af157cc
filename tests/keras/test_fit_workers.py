"""`fit` and saving under `MultiWorkerMirroredStrategy`, with two local processes."""

import json

import numpy as np
import pytest

from tests.keras import fit_workers_program as program
from tests.keras import head_support as support
from tests.placement.test_machines import isolated  # noqa: F401
from tests.workers import run_isolated

pytestmark = pytest.mark.thorough


def test_two_workers_resume_after_a_kill_and_end_equal_to_one(isolated, tmp_path):  # noqa: F811
    run_isolated(isolated, program.__name__, tmp_path, "fit")
    figures, arrays = program.train(program.make())
    for index in range(2):
        assert json.loads((tmp_path / f"{index}.json").read_text()) == pytest.approx(figures, 1e-4)
        for found, expected in zip(
            np.load(tmp_path / f"{index}.npz").values(), arrays, strict=True
        ):
            np.testing.assert_allclose(found, expected, atol=2e-4)


def test_two_workers_under_xla_end_equal_to_one(isolated, tmp_path):  # noqa: F811
    run_isolated(isolated, program.__name__, tmp_path, "compiled")
    support.fit(one := program.make(), *support.batch(24))
    for index in range(2):
        found = np.load(tmp_path / f"{index}.npz").values()
        for actual, expected in zip(found, support.values(one), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_two_workers_see_each_example_once_in_a_shuffled_epoch(isolated, tmp_path):  # noqa: F811
    run_isolated(isolated, program.__name__, tmp_path, "shuffled")
    found = [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2)]
    for kind in ("no seed", "one seed", "two seeds, in order"):
        epochs = np.hstack([np.reshape(each[kind], (2, 12)) for each in found])
        np.testing.assert_array_equal(np.sort(epochs), [range(24)] * 2, kind)
    assert found[0]["no seed"] != found[0]["two seeds, in order"]
    assert all("the seeds [5, 6]" in each["two seeds"] for each in found)


def test_saving_and_loading_add_a_fixed_block_to_a_worker_s_memory(isolated, tmp_path, monkeypatch):  # noqa: F811
    # oneDNN brings a pool of its own, which would hide what glibc's heap keeps.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    run_isolated(isolated, program.__name__, tmp_path, "memory")
    for index in range(2):
        megabytes = json.loads((tmp_path / f"{index}.json").read_text())
        share = megabytes.pop("share")
        assert len(megabytes) == 3 and max(megabytes.values()) < 0.25 * share + 256
