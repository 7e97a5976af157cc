import numpy as np
import pytest
import tensorflow as tf

from tests import support
from tests.kernels import batch_norm_reference as reference
from tests.kernels.batch_norm_reference import EPSILON
from tests.support import assert_close
from tf_flowext._src.base import devices
from tf_flowext._src.kernels import batch_norm, checks
from tf_flowext._src.native import dispatch

FORMS = [(False, False), (False, True), (True, False), (True, True)]


def problem(shape, dtype=tf.float32, adds=True):
    """x, gamma, beta and perhaps an addend, and then an incoming gradient."""
    rng, wide = np.random.default_rng(shape), checks.compute_dtype(dtype)
    x, addend, dy = (support.rounded(rng.normal(mean, 2, shape), dtype) for mean in (1, 0, 0.5))
    gamma, beta = (support.rounded(rng.normal(size=shape[-1]), wide) for _ in range(2))
    return [x, gamma, beta, *[addend] * adds], dy


def run(x, gamma, beta, *addends, relu=True):
    x, gamma, beta, *addends = map(tf.convert_to_tensor, (x, gamma, beta, *addends))
    route = dispatch.choose("batch_norm", x)
    return batch_norm.batch_norm(route, x, gamma, beta, EPSILON, addends, relu=relu)


def assert_right(found, inputs, dy, relu, dtype=tf.float32):
    y, *gradients = found
    assert_close(y, reference.forward(*inputs, relu=relu), dtype)
    passed = dy * (np.asarray(y) > 0) if relu else dy
    expected = [*reference.backward(*inputs[:2], passed), passed]
    for actual, wanted in zip(gradients, expected[: len(inputs)], strict=True):
        assert_close(actual, wanted, dtype)


@pytest.mark.parametrize("dtype", support.FLOATS, ids=lambda dtype: dtype.name)
def test_values_and_gradients(backend, dtype):
    # Rows that share a line, lines that leave a remainder, and several tasks.
    for shape in [(7, 1), (2, 50, 3), (9, 31), (3, 2, 5, 32), (6, 129), (4101, 33)]:
        for adds, relu in FORMS:
            inputs, dy = problem(shape, dtype, adds)
            found = support.value_and_gradients(lambda *t, r=relu: run(*t, relu=r)[0], inputs, dy)
            assert_right(found, inputs, dy, relu, dtype)
        for actual, wanted in zip(run(*inputs)[1:], reference.moments(inputs[0]), strict=True):
            assert_close(actual, wanted, checks.compute_dtype(dtype))


@pytest.mark.parametrize(("adds", "relu"), FORMS)
@pytest.mark.parametrize("how", ["native", "auto", "xla later"])
def test_in_a_graph_whose_buffers_can_be_reused(adds, relu, how):
    inputs, dy = problem((300, 40), adds=adds)

    @tf.function(autograph=False)
    def step(dy, *inputs):
        fresh = [-tensor for tensor in inputs]
        return support.value_and_gradients(lambda *t: run(*t, relu=relu)[0], fresh, -dy)

    negated = [tf.constant(-array) for array in (dy, *inputs)]
    with dispatch.implementation("native" if how == "native" else "auto"):
        traced = step.get_concrete_function(*negated)
    call = tf.function(lambda *t: traced(*t), autograph=False, jit_compile=how == "xla later")
    assert_right(call(*negated), inputs, dy, relu)


@pytest.mark.parametrize(("adds", "relu"), FORMS)
@pytest.mark.parametrize("traced", [False, True])
def test_second_derivatives_match_differences(adds, relu, traced):
    inputs, dy = problem((5, 3), tf.float64, adds)
    rng = np.random.default_rng(1)
    weights, direction = ([rng.normal(size=a.shape) for a in inputs] for _ in range(2))

    def penalty_and_gradients(*tensors):
        with tf.GradientTape() as outer:
            outer.watch(tensors)
            with tf.GradientTape() as inner:
                inner.watch(tensors)
                loss = tf.reduce_sum(run(*tensors, relu=relu)[0] ** 2 * dy)
            first = inner.gradient(loss, tensors)
            penalty = sum(tf.reduce_sum(g * w) for g, w in zip(first, weights, strict=True))
        return penalty, outer.gradient(penalty, tensors)

    call = tf.function(penalty_and_gradients, autograph=False) if traced else penalty_and_gradients

    def at(step):
        return call(*(tf.constant(a + step * d) for a, d in zip(inputs, direction, strict=True)))

    slope = sum(np.sum(g * d) for g, d in zip(at(0)[1], direction, strict=True))
    np.testing.assert_allclose(slope, (at(1e-6)[0] - at(-1e-6)[0]) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64], ids=lambda dtype: dtype.name)
def test_the_number_of_threads_changes_no_bit(dtype, monkeypatch):
    inputs, dy = problem((9001, 48), dtype)
    seen = set()
    for threads in (1, 2, 5):
        monkeypatch.setattr(devices, "thread_count", lambda count=threads: count)
        found = support.value_and_gradients(lambda *t: run(*t)[0], inputs, dy)
        seen.add(b"".join(tensor.numpy().tobytes() for tensor in (*found, *run(*inputs))))
    assert len(seen) == 1


@pytest.mark.parametrize(("dtype", "mean", "error"), [("f", 1e6, 2e-7), ("d", 1e9, 1e-12)])
@pytest.mark.parametrize("outlier", [0, 1e4])
def test_neither_a_large_mean_nor_a_first_outlier_spoils_the_variance(dtype, mean, error, outlier):
    x = np.random.default_rng(0).normal(mean, 1, (200_000, 2)).astype(dtype)
    x[0] += outlier
    variance = run(x, np.ones(2, dtype), np.zeros(2, dtype))[2]
    exact = np.ascontiguousarray(x.T, np.float64) - mean
    np.testing.assert_allclose(variance, exact.var(1), rtol=error)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 5])
def test_a_bad_value_spoils_its_own_channel(backend, bad, row):
    inputs, _ = problem((9, 20))
    inputs[0][row, 3] = bad
    y, _, variance = run(*inputs)
    assert np.isnan(y[:, 3]).all() and np.isnan(variance[3])
    assert np.isfinite(np.delete(y, 3, 1)).all()


@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3), (3, 0)])
def test_empty_inputs(implementation, shape):
    inputs, dy = problem(shape)
    y, *gradients = support.value_and_gradients(lambda *t: run(*t)[0], inputs, dy)
    assert y.shape == shape
    assert [g.shape for g in gradients] == [array.shape for array in inputs]
    assert not np.any(gradients[2])
