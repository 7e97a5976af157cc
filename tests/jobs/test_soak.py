"""Long runs, and many sessions in one process, hold memory flat."""

import ctypes
import gc
import json
import sys
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.keras import head_support
from tests.support import plain_sgd, run_python, stored, variable

tp = flow.typing


def doubling_gradient(x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: 2 * dy + 0 * x))(x)


@pytest.mark.parametrize("where", ["job", "branch", "function"])
def test_a_custom_gradient_does_not_keep_a_cleared_job_alive(where):
    @flow.global_function("train")
    def train() -> None:
        w = tf.convert_to_tensor(variable("w", np.ones(1, "f")))
        body = lambda: doubling_gradient(w)
        if where == "branch":
            y = tf.cond(w[0] > 0, body, lambda: w)
        else:
            y = tf.function(body, autograph=False)() if where == "function" else body()
        plain_sgd().minimize(y)

    train()
    assert stored("w") == -1
    kept = [weakref.ref(x) for x in (train.graph, flow.get_all_variables()["w"].shards[0])]
    flow.clear_default_session()
    gc.collect()
    assert [each() for each in kept] == [None, None]


def test_a_function_that_outlives_a_job_keeps_its_custom_gradient():
    shared = tf.function(doubling_gradient, autograph=False)
    flow.global_function()(lambda: shared(tf.ones(1)))()
    flow.clear_default_session()
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones(1))
        y = shared(x)
    assert tape.gradient(y, x) == 2


def test_clearing_frees_a_large_head_at_once():
    @flow.global_function("train")
    def train() -> None:
        x, labels = variable("x", np.ones((2, 64), "f")), tf.constant([0, 1])
        plain_sgd().minimize(flow.layers.partial_fc(x, labels, 2**16, sample_rate=0.01))

    train()
    kept = [weakref.ref(each.shards[0]) for each in flow.get_all_variables().values()]
    flow.clear_default_session()
    assert all(each() is None for each in kept)


@pytest.mark.quick("1")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_discarded_keras_head_frees_its_centers(replicas):
    with head_support.replicas(replicas):
        backbone = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)])
        model = flow.keras.PartialFCModel(backbone, flow.keras.PartialFC(50, sample_rate=0.2))
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    if replicas == 1:
        model.train_on_batch(np.ones((2, 3), "f"), np.arange(2))
    model.fit(np.ones((2, 3), "f"), np.arange(2), verbose=0)
    model.evaluate(np.ones((2, 3), "f"), np.arange(2), verbose=0)
    kept = weakref.ref(model.head.trainable_variables[0].handle)
    gc.collect()
    assert kept() is not None
    del model
    keras.backend.clear_session()
    gc.collect()
    assert kept() is None


@pytest.mark.thorough
@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"),
    reason="this measures the heap through glibc",
)
@pytest.mark.parametrize(("kind", "count"), [("steps", 5000), ("rounds", 200)])
def test_memory_stays_flat(kind, count):
    code = f"from tests.jobs import soak_program; soak_program.main({kind!r}, {count})"
    done = run_python(code, cwd=Path(__file__).parents[2], timeout=3000, PYTHONMALLOC="malloc")
    print(done.stdout)
    # Caches fill during the first fifth.
    growth = {name: values[-1] - values[1] for name, values in json.loads(done.stdout).items()}
    allowed = {"heap": 4 << 20, "resident": 40 << 20, "threads": 4, "objects": 500}
    assert all(amount <= allowed.get(name, 0) for name, amount in growth.items()), done.stdout
