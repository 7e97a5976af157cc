"""The head learns. `make matrix` runs this against the installed wheel, on each TensorFlow."""

import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import tf_flowext as flow
from tests.keras import head_support as support
from tf_flowext.keras import BatchRenormalization, PartialFC, PartialFCModel

CLASSES, FEATURES, BATCH = 500, 16, 32


def test_the_package_is_the_one_that_was_asked_for():
    expected = sys.prefix if os.environ.get("TF_FLOWEXT_TEST_WHEEL") else Path(__file__).parents[1]
    assert Path(flow.__file__).resolve().is_relative_to(Path(expected).resolve())


def examples():
    return np.random.default_rng(0).standard_normal((BATCH, FEATURES), np.float32), np.arange(BATCH)


def assert_learnt(embeddings, centers, labels):
    cosines = embeddings @ (centers / np.linalg.norm(centers, axis=1, keepdims=True)).T
    np.testing.assert_array_equal(cosines.argmax(1), labels)


def test_the_head_trains_in_a_job():
    x, labels = examples()

    @flow.global_function("train")
    def train(
        x: flow.typing.Numpy.Placeholder(x.shape),
        labels: flow.typing.Numpy.Placeholder(labels.shape, flow.int64),
    ) -> None:
        losses = flow.layers.partial_fc(x, labels, CLASSES, sample_rate=0.2, scale=16, seed=0)
        flow.optimizer.SGD(0.01).minimize(losses)

    for _ in range(50):
        train(x, labels)
    assert "FlowextMarginSoftmax" in {op.type for op in train.graph.get_operations()}
    assert_learnt(x, flow.get_all_variables()["PartialFC-weight"].numpy(), labels)


def test_the_head_trains_in_keras_and_reloads(tmp_path):
    x, labels = examples()
    dense = keras.layers.Dense(FEATURES, kernel_initializer=keras.initializers.Orthogonal(seed=0))
    backbone = keras.Sequential([keras.Input((FEATURES,)), dense])
    model = PartialFCModel(backbone, PartialFC(CLASSES, sample_rate=0.2, scale=16, seed=0))
    model.compile(optimizer=keras.optimizers.SGD(0.01, momentum=0.9))
    with flow.ops.implementation("native"):
        for _ in range(50):
            model.train_on_batch(x, labels)
    model.save(str(tmp_path / "model.keras"))
    loaded = keras.models.load_model(str(tmp_path / "model.keras"))
    assert_learnt(loaded.predict_on_batch(x), loaded.head.centers.numpy(), labels)


@pytest.mark.parametrize("optimizer", ["SGD", "Adafactor"])
def test_two_replicas_fit_as_one_does(optimizer):
    found = []
    for count in (1, 2):
        with support.replicas(count):
            model = support.model(getattr(keras.optimizers, optimizer)(0.1))
        support.fit(model, *support.batch(24))
        found.append(support.values(model))
    for one, two in zip(*found, strict=True):
        np.testing.assert_allclose(two, one, atol=1e-4)
    assert np.abs(model.head.centers.numpy() - support.first_centers()).max() > 1e-2


def test_a_layer_keeps_an_integer_state_on_two_replicas():
    x, _ = support.batch(24)
    with support.replicas(2):
        model = keras.Sequential([keras.Input(x.shape[1:]), layer := BatchRenormalization()])
        model.compile("sgd", "mse")
    support.fit(model, x, x, size=8)
    assert layer.steps.numpy() == 3
