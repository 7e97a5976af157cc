"""Runs the registry's layers in each way that Keras can, and compares them with their formulas."""

import contextlib
import dataclasses
import functools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext.keras as fk
from tests.keras.head_support import replicas
from tests.keras.registry import CASES, SHAPE, model_of_all, weights_of
from tests.support import assert_close, run_python

RATE = 0.5
# Two equal halves, so that each of two replicas sees the statistics of the whole batch.
X = np.tile(np.random.default_rng(1).normal(0.5, 1, (4, *SHAPE)), (2, 1, 1)).astype(np.float32)
PRECISION = {"mixed_float16": tf.float16, "mixed_bfloat16": tf.bfloat16}
HALVES = ["mixed_float16", pytest.param("mixed_bfloat16", marks=pytest.mark.thorough)]
WAYS = ["eager", "fit", "xla", *HALVES, "mirrored"]
# Layers with a suite of their own.
ELSEWHERE = {"PartialFC", "PartialFCModel"}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@dataclasses.dataclass
class Run:
    model: keras.Model
    before: dict
    predicted: dict


@contextlib.contextmanager
def setting(way):
    keras.mixed_precision.set_global_policy(way if way in PRECISION else "float32")
    try:
        with replicas(2 if way == "mirrored" else 1):
            yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


@functools.cache
def run(way):
    """One step towards targets of one, and then a prediction."""
    with setting(way):
        model = model_of_all()
        optimizer = fk.SGDW(RATE)
        if way == "mixed_float16":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=8.0)
        losses = ["mse"] * len(CASES)
        model.compile(optimizer, losses, run_eagerly=way == "eager", jit_compile=way == "xla")
    before = {case.name: weights_of(model, case) for case in CASES}
    targets = [np.ones((len(X), *y.shape[1:]), np.float32) for y in model.outputs]
    model.fit(X, targets, batch_size=len(X), shuffle=False, verbose=0)
    predicted = model.predict(X, verbose=0)
    return Run(model, before, {case.name: y for case, y in zip(CASES, predicted, strict=True)})


def formula(case, trainable, others, training):
    front, *own = map(tf.convert_to_tensor, [*trainable, *others])
    return case.formula(X.astype(np.float64) @ front, *own, training=training)


def check(actual, expected, way):
    # A branch rounds to half precision several times.
    floor = 8 * max(1, np.abs(expected).max()) if way in PRECISION else 1
    assert_close(np.asarray(actual), np.asarray(expected), PRECISION.get(way, tf.float32), floor)


@each_case
@pytest.mark.parametrize("way", WAYS)
def test_a_layer_trains_and_predicts_as_its_formula(case, way):
    done = run(way)
    (first, state), after = done.before[case.name], weights_of(done.model, case)
    check(done.predicted[case.name], formula(case, *after, training=False), way)
    for old, new in zip(state, after[1], strict=True):
        assert (np.isfinite(new).all() and not np.array_equal(old, new)) or case.is_random
    if case.is_random:
        assert np.isfinite(after[0][0]).all() and not np.array_equal(first[0], after[0][0])
        return
    weights = [tf.constant(each) for each in first]
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss = tf.reduce_mean((formula(case, weights, state, training=True) - 1) ** 2)
    for old, new, gradient in zip(first, after[0], tape.gradient(loss, weights), strict=True):
        check(new, old - RATE * gradient, way)


@pytest.mark.parametrize("way", HALVES)
def test_mixed_precision_keeps_weights_and_cosines_wide(way):
    model = run(way).model
    assert {tf.as_dtype(weight.dtype) for weight in model.trainable_weights} == {tf.float32}
    for case, symbolic, y in zip(CASES, model.outputs, model(X), strict=True):
        wanted = tf.float32 if case.name == "cosine" else PRECISION[way]
        assert tf.as_dtype(symbolic.dtype) == y.dtype == wanted


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    """What one new process predicts: from the export without tf_flowext, then from the `.keras`."""
    folder, model = tmp_path_factory.mktemp("saved"), run("fit").model
    model.export(str(folder / "exported"))
    model.save(str(folder / "model.keras"))
    np.save(folder / "x.npy", X)
    code = f"""
import os, sys
import numpy as np, tensorflow as tf
sys.path.insert(0, os.getcwd())
os.chdir({str(folder)!r})
x = np.load("x.npy")
exported = tf.saved_model.load("exported")
np.savez("exported.npz", *exported.serve(x))
assert "tf_flowext" not in sys.modules

import keras, tests.keras.registry
model = keras.models.load_model("model.keras")
assert type(model.optimizer).__name__ == "SGDW" and model.optimizer.iterations.numpy() == 1
np.savez("loaded.npz", *model(x))
"""
    run_python(code, cwd=Path(__file__).parents[2])
    return folder


@each_case
@pytest.mark.parametrize("form", ["exported", "loaded"])
def test_a_new_process_predicts_the_same(case, form, reloaded):
    found = np.load(reloaded / f"{form}.npz")[f"arr_{CASES.index(case)}"]
    assert_close(found, run("fit").predicted[case.name])


def test_an_export_holds_no_native_op(reloaded):
    assert b"Flowext" not in (reloaded / "exported" / "saved_model.pb").read_bytes()


def test_no_public_layer_escapes_the_registry():
    members = {name: getattr(fk, name) for name in fk.__all__}
    layers = {
        n for n, m in members.items() if isinstance(m, type) and issubclass(m, keras.layers.Layer)
    }
    assert layers - ELSEWHERE == {type(case.make("layer")).__name__ for case in CASES}
