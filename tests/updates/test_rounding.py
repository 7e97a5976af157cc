"""Stochastic rounding of bfloat16 state in stock ops."""

import numpy as np
import pytest
import tensorflow as tf

from tf_flowext._src.kernels import philox
from tf_flowext._src.updates import rounding, rules, stepping
from tf_flowext._src.updates.storage import Gradient


def rounded(values, call=0):
    stream = philox.Stream(7, call)
    return tf.cast(rounding.to_dtype(tf.convert_to_tensor(values), tf.bfloat16, stream), tf.float32)


def neighbours(values):
    """The bfloat16 values next to each, towards zero and away from it: they have 8 digits."""
    spacing = 2.0 ** (np.floor(np.log2(np.abs(values.astype(np.float64)))) - 7)
    inner = np.trunc(values / spacing) * spacing
    return inner, inner + np.sign(values) * spacing


def test_each_value_goes_to_a_neighbour_and_the_mean_is_exact():
    random = np.random.default_rng(0)
    values = np.float32(random.standard_normal(60) * 10.0 ** random.integers(-20, 20, 60))
    values = np.append(values, np.float32([1.999, -1.999, 1 + 2**-12]))
    found = rounded(np.tile(values, (20_000, 1))).numpy().astype(np.float64)
    inner, outer = neighbours(values)
    assert ((found == inner) | (found == outer)).all()
    odds = (values - inner) / (outer - inner)
    errors = ((found == outer).mean(0) - odds) / np.sqrt(odds * (1 - odds) / len(found))
    assert np.abs(errors).max() < 4.5


def test_the_errors_of_one_step_are_uncorrelated():
    halfway = np.full((32, 16), 1 + 2**-8, np.float32)
    signs = np.stack([np.sign(rounded(halfway, call) - halfway) for call in range(400)])
    for axes, count in ((1, 32), (2, 16), ((1, 2), 512)):
        assert signs.sum(axes).var() / count == pytest.approx(1, abs=0.35)


def test_what_bfloat16_holds_is_kept():
    largest = float(tf.bfloat16.max)
    exact = np.float32([0, -0.0, 1, -3.5, 2**-126, largest, -largest, np.inf, -np.inf])
    found = rounded(np.tile(exact, (500, 1))).numpy()
    assert (found.view(np.uint32) == exact.view(np.uint32)).all()
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32)
    assert np.isnan(rounded(np.tile(nans, (500, 1)))).all()


@pytest.mark.quick("shape3")
@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (4, 2, 3)])
def test_one_stream_rounds_alike_eagerly_and_under_xla(shape):
    values = tf.constant(np.random.default_rng(1).standard_normal(shape), tf.float32)
    spec = tf.TensorSpec([None] * len(shape))
    compiled = tf.function(lambda x: rounded(x), [spec], autograph=False, jit_compile=True)
    assert rounded(values).shape == shape
    np.testing.assert_array_equal(compiled(values), rounded(values))


@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_updates_below_the_last_place_add_up(rows):
    weights, velocity = (tf.Variable(tf.ones((3, 2048), tf.bfloat16) * x) for x in (1, 0))
    used = [0, 1, 2] if rows is None else rows
    gradient = Gradient(tf.ones((len(used), 2048)), rows and tf.constant(rows))

    @tf.function(autograph=False)
    def step(call, only_if):
        settings = {"only_if": only_if, "stream": philox.Stream(3, call)}
        state, rate = {"momentum": velocity}, tf.constant(1e-5)
        stepping.apply_rule(rules.Sgd(0.9), weights, state, gradient, rate, **settings)

    w, m = np.ones(3), np.zeros(3)
    for call in range(200):
        step(tf.constant(call, tf.int64), tf.constant(True))
        m[used] = 0.9 * m[used] - 1e-5
        w += m
    before = weights.numpy()
    step(tf.constant(200, tf.int64), tf.constant(False))
    np.testing.assert_array_equal(weights, before)
    np.testing.assert_allclose(1 - np.float64(before).mean(1), 1 - w, rtol=0.05)
    np.testing.assert_allclose(np.float64(velocity.numpy()).mean(1), m, rtol=0.002)
