"""`flow.*` functions in the host project's own TensorFlow code."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tf_flowext as flow
from tests.support import assert_close, run_python

X = np.random.default_rng(0).standard_normal((4, 3, 3)).astype(np.float32)
LOWER = np.tri(3, dtype=np.float32)


def function(x):
    """A native kernel between two ordinary ops."""
    return flow.math.reduce_sum(flow.math.fused_scale_tril(flow.math.sigmoid(x), scale=2), [-1])


VALUE = (2 * LOWER * scipy.special.expit(X)).sum(-1)
SLOPE = 2 * LOWER * scipy.special.expit(X) * scipy.special.expit(-X)


def with_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, tape.gradient(y, x)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("kind", [tf.constant, tf.Variable])
def test_in_a_gradient_tape(wrap, kind):
    value, slope = wrap(with_gradient)(kind(X))
    assert_close(value, VALUE)
    assert_close(slope, SLOPE)


def test_in_a_dataset_s_map():
    dataset = tf.data.Dataset.from_tensor_slices(X).batch(3).map(function, num_parallel_calls=2)
    assert_close(np.concatenate(list(flow.identity(dataset))), VALUE)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_in_a_strategy_s_run(wrap):
    devices = ["CPU:0", "CPU:1"]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(np.split(X, 2)[context.replica_id_in_sync_group])
    )
    results = wrap(lambda x: strategy.run(with_gradient, (x,)))(halves)
    for found, wanted in zip(results, (VALUE, SLOPE), strict=True):
        assert_close(np.concatenate(strategy.experimental_local_results(found)), wanted)


def test_in_a_session_with_feeds():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 3, 3])
        middle = flow.identity(x, name="middle")
        y = flow.identity(function(middle), name="output_0")
        value, slope = session.run([y, *tf.gradients(y, x)], {x: X})
        assert_close(value, VALUE)
        assert_close(slope, SLOPE)
        assert_close(session.run("output_0:0", {"middle:0": X[:1]}), VALUE[:1])


def test_identity_carries_a_control_dependency_at_any_rank():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32)
        with tf.control_dependencies([tf.debugging.assert_rank_at_least(x, 1, "too flat")]):
            y = flow.identity(x)
        assert session.run(y, {x: [1, 2]}).tolist() == [1, 2]
        with pytest.raises(tf.errors.InvalidArgumentError, match="too flat"):
            session.run(y, {x: 1})


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.SparseTensor([[0, 1], [2, 0]], [1.0, 2.0], [3, 2]),
        lambda: tf.IndexedSlices(tf.constant([[1.0, 2.0]]), tf.constant([2]), tf.constant([3, 2])),
        lambda: tf.IndexedSlices(tf.constant([[1.0, 2.0]]), tf.constant([2])),
        lambda: tf.ragged.constant([[1], [2, 3]]),
    ],
)
def test_identity_passes_composites_through(make, wrap):
    given = make()
    for found in (wrap(flow.identity)(given), *flow.identity_n([given])):
        assert type(found) is type(given)
        parts = (tf.nest.flatten(each, expand_composites=True) for each in (found, given))
        for ours, theirs in zip(*parts, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_a_sparse_tensor_can_be_fed():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.sparse_placeholder(tf.float32)
        found = session.run(flow.identity(x), {x: ([[3, 2]], [7.0], [5, 4])})
    assert [part.tolist() for part in found] == [[[3, 2]], [7], [5, 4]]


@pytest.mark.thorough
def test_the_package_does_not_import_keras():
    run_python("""
import sys, tensorflow
before = "keras" in sys.modules
import tf_flowext as flow
assert callable(flow.from_keras) and ("keras" in sys.modules) == before
assert "tf_flowext._src.keras" not in sys.modules
""")
