"""Each example trains for a few steps. What should move does, and nothing else."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from examples import dcgan, resnet

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def seeded():
    tf.random.set_seed(0)
    yield
    tf.random.set_seed(None)


def snapshot():
    return {name: variable.numpy().copy() for name, variable in flow.get_all_variables().items()}


def changed_since(before):
    return {name for name, value in snapshot().items() if not np.array_equal(value, before[name])}


def changed_by(job, *inputs):
    before = snapshot()
    job(*inputs)
    return changed_since(before)


def test_the_resnet_learns_and_predicting_changes_nothing():
    (images, labels), (test_images, test_labels) = resnet.load()
    model = resnet.Classifier(batch=50, test_batch=len(test_images), width=8, rate=0.2, steps=150)
    batches = [*zip(np.split(images, 30), np.split(labels, 30), strict=True)] * 5

    # A block's last gamma starts at zero, so no gradient reaches its first batch norm yet.
    first = changed_by(model.train, *batches[0])
    assert not first & {f"block{i}-norm1-{role}" for i in (0, 1) for role in ("beta", "gamma")}
    assert {"block0-norm2-gamma", "block0-norm1-moving_mean", "stem-weight"} <= first

    before = snapshot()
    losses = [model.train(*batch).item() for batch in batches[1:]]
    assert changed_since(before) == before.keys()
    assert np.mean(losses[-10:]) < np.log(resnet.CLASSES) / 3
    assert not changed_by(model.predict, test_images)
    logits = model.predict(test_images)
    assert np.mean(logits.argmax(1) == test_labels) > 0.6

    # With moving statistics, an image's logits do not depend on the rest of its batch.
    test_images[1:] = 0
    np.testing.assert_allclose(model.predict(test_images)[0], logits[0], atol=1e-5)


@pytest.fixture
def gan():
    return dcgan.Gan(batch=16, width=8, rate=1e-3)


@pytest.fixture
def noise():
    return np.random.default_rng(0).standard_normal((16, dcgan.NOISE), np.float32)


def test_each_job_of_the_gan_changes_only_its_own_network(gan, noise):
    def owned(network):
        """Its weights, their optimizer state and moving statistics, and its job's step."""
        names = {name for name in snapshot() if name.startswith(f"{network}-")}
        return names | {f"System-Train-TrainStep-train_{network}"}

    assert owned("generator") | owned("discriminator") == snapshot().keys()
    assert "generator-norm0-moving_mean" in owned("generator")
    for real in np.split(dcgan.load()[:48], 3):
        assert changed_by(gan.train_discriminator, noise, real) == owned("discriminator")
        assert changed_by(gan.train_generator, noise) == owned("generator")
        assert not changed_by(gan.draw, noise)


def test_each_job_of_the_gan_lowers_its_own_loss(gan, noise):
    real = dcgan.load()[:16]
    judging = [gan.train_discriminator(noise, real).item() for _ in range(30)]
    assert judging[0] == pytest.approx(2 * np.log(2), abs=0.05)
    assert judging[-1] < 0.9 * judging[0]
    drawn = gan.draw(noise)
    drawing = [gan.train_generator(noise).item() for _ in range(10)]
    assert drawing[-1] < drawing[0]
    assert drawn.shape == real.shape
    assert np.abs(gan.draw(noise) - drawn).max() > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("resnet.py --devices 2", r"step 2: loss \d\.\d+, test accuracy [\d.]+%\n"),
        ("dcgan.py", r"step 2: discriminator loss 1\.\d+, generator loss 0\.\d+\n(.{30}\n){8}"),
    ],
    ids=["resnet", "dcgan"],
)
def test_as_a_script(command, printed):
    done = subprocess.run(
        [sys.executable, *f"examples/{command} --steps 2 --batch 3 --width 2".split()],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(printed, done.stdout)
