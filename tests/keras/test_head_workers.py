"""`MultiWorkerMirroredStrategy`. Its servers listen everywhere, so they get their own network."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.keras import head_support as support
from tests.keras import head_workers_program
from tests.placement.test_machines import isolated  # noqa: F401


@pytest.mark.thorough
def test_two_workers_match_one(isolated, tmp_path):  # noqa: F811
    command = [*isolated, sys.executable, "-m", head_workers_program.__name__, str(tmp_path)]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with (tmp_path / "log").open("w") as log:
        program = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        one = head_workers_program.make()
        support.fit(one, *support.batch(36))
        with contextlib.suppress(subprocess.TimeoutExpired):
            program.wait(300)
    finally:
        # The group holds the program and the workers that it started, and nothing else.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
    assert program.wait() == 0, (tmp_path / "log").read_text()

    for index in range(2):
        found = np.load(tmp_path / f"{index}.npz").values()
        for actual, expected in zip(found, support.values(one), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-5)
    head = head_workers_program.make().head
    tf.train.Checkpoint(head=head).read(str(tmp_path / "head0"))
    np.testing.assert_allclose(head.centers, one.head.centers, atol=2e-5)
