import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tf_flowext as flow
from tests.support import stored
from tf_flowext._src.storage import store

# As (out, in, kh, kw) its fans are 240 and 750. As (out, kh, kw, in) fan_out is 2400.
SHAPE = (50, 16, 3, 5)


def first_value(initializer, shape=SHAPE, dtype=flow.float32, seed=1, name="w"):
    flow.clear_default_session()

    @flow.global_function()
    def job() -> None:
        flow.get_variable(name, shape, dtype, initializer, random_seed=seed)

    job()
    return stored(name)


def normal(variance):
    return stats.norm(0, math.sqrt(variance))


def uniform(variance):
    return stats.uniform(-math.sqrt(3 * variance), 2 * math.sqrt(3 * variance))


def truncated(variance):
    return stats.truncnorm(-2, 2, 0, math.sqrt(variance / stats.truncnorm(-2, 2).var()))


@pytest.mark.parametrize(
    ("initializer", "law"),
    [
        (flow.random_uniform_initializer(), stats.uniform(0, 1)),
        (flow.random_uniform_initializer(-3, 5), stats.uniform(-3, 8)),
        (flow.random_normal_initializer(), stats.norm(0, 1)),
        (flow.random_normal_initializer(2, 0.5), stats.norm(2, 0.5)),
        (flow.truncated_normal_initializer(), stats.truncnorm(-2, 2)),
        (flow.truncated_normal_initializer(2, 0.5), stats.truncnorm(-2, 2, 2, 0.5)),
        (flow.truncated_normal(3), stats.truncnorm(-2, 2, 0, 3)),
        (flow.variance_scaling_initializer(), truncated(1 / 240)),
        (flow.variance_scaling_initializer(2, "fan_out", "random_normal", "NCHW"), normal(2 / 750)),
        (flow.variance_scaling_initializer(2, "fan_out", "random_uniform"), uniform(2 / 2400)),
        (flow.glorot_uniform_initializer("NCHW"), uniform(2 / 990)),
        (flow.glorot_normal_initializer("NHWC"), normal(2 / 2640)),
        (flow.xavier_uniform_initializer(), uniform(2 / 2640)),
        (flow.xavier_normal_initializer("NCHW"), normal(2 / 990)),
        (flow.kaiming_initializer(SHAPE), normal(2 / 240)),
        (flow.kaiming_initializer(SHAPE, negative_slope=2), normal(2 / 5 / 240)),
        (flow.kaiming_initializer(SHAPE, "random_uniform", "fan_out", "relu"), uniform(2 / 750)),
        (
            flow.kaiming_initializer(SHAPE, "truncated_normal", "fan_in", "tanh"),
            truncated(25 / 9 / 240),
        ),
        (flow.kaiming_initializer(SHAPE, mode="fan_avg", nonlinearity="sigmoid"), normal(2 / 990)),
    ],
)
def test_distributions(initializer, law):
    values = first_value(initializer).ravel()
    low, high = np.float32(law.support())
    assert low <= values.min() and values.max() <= high
    assert stats.kstest(values, law.cdf).pvalue > 1e-3
    assert values.std() == pytest.approx(law.std(), rel=0.02)


@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float32, flow.int8])
def test_uniform_values_stay_below_the_upper_end(dtype):
    values = first_value(flow.random_uniform_initializer(-2, 2), dtype=dtype).astype(np.float64)
    assert values.min() >= -2 and values.max() < 2
    counts = np.unique(np.floor(values), return_counts=True)[1]
    np.testing.assert_allclose(counts, [values.size / 4] * 4, rtol=0.06)


@pytest.mark.parametrize(
    ("initializer", "dtype", "expected"),
    [
        (flow.zeros_initializer(), np.float32, 0),
        (flow.empty_initializer(), np.float32, 0),
        (flow.ones_initializer(), np.int8, 1),
        (flow.constant_initializer(0.1), np.float64, 0.1),
        (flow.constant_initializer(-np.inf), np.float16, -np.inf),
        (flow.constant_initializer(-2.7, flow.int32), np.float32, -2),
        (flow.constant_initializer(2**60 + 1, flow.int64), np.int64, 2**60 + 1),
        (flow.constant_initializer([1, 2, 3]), np.float32, [1, 2, 3]),
        (flow.constant_initializer(tf.ones(3, tf.bfloat16)), np.float32, 1),
        (lambda shape, dtype: np.eye(*shape), np.float32, np.eye(2, 3)),
        (tf.keras.initializers.Identity(2), np.float64, 2 * np.eye(2, 3)),
    ],
)
def test_fixed_values(initializer, dtype, expected):
    values = first_value(initializer, (2, 3), tf.as_dtype(dtype))
    np.testing.assert_array_equal(values, np.full((2, 3), expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("conf", "same"),
    [
        ({"constant_int_conf": {"value": 3}}, flow.constant_initializer(3)),
        ({"random_uniform_conf": {"min": -1}}, flow.random_uniform_initializer(-1, 1)),
        (
            {"random_uniform_int_conf": {"max": 9}},
            flow.random_uniform_initializer(0, 9, flow.int32),
        ),
        ({"random_normal_conf": {"std": 2}}, flow.random_normal_initializer(0, 2)),
        ({"truncated_normal_conf": {}}, flow.truncated_normal(0.05)),
    ],
)
def test_the_dictionary_forms(conf, same):
    config, expected = flow.FunctionConfig(), first_value(same, (8,))
    config.default_initializer_conf(conf)

    @flow.global_function(function_config=config)
    def job() -> flow.typing.Numpy:
        return flow.get_variable("other", (8,), random_seed=1)

    np.testing.assert_array_equal(job(), expected)


def test_what_fixes_the_values():
    def draw(own=None, seed=None, name="w"):
        return tuple(
            first_value(flow.random_normal_initializer(seed=own), (4,), seed=seed, name=name)
        )

    assert draw(seed=1) == draw(seed=1, name="v") == draw(own=1) == draw(own=2, seed=1)
    tf.random.set_seed(None)
    assert len({draw(seed=1), draw(seed=2), draw(), draw()}) == 4
    tf.random.set_seed(3)
    try:
        assert draw() == draw() != draw(name="v")
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("make", [flow.random_normal_initializer, flow.truncated_normal])
def test_a_large_variable_is_filled_in_pieces_with_the_same_values(make, monkeypatch):
    whole = first_value(make(), (11, 3))
    monkeypatch.setattr(store, "_ELEMENTS_AT_ONCE", 10)
    np.testing.assert_allclose(first_value(make(), (11, 3)), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "dtype", "error", "message"),
    [
        (
            lambda: flow.zeros_initializer,
            "float32",
            TypeError,
            r"call it: flow.zeros_initializer\(\)",
        ),
        (lambda: flow.constant_initializer("1"), "float32", TypeError, "a number or an array"),
        (lambda: flow.constant_initializer([1, 2]), "float32", ValueError, r"first value \(2,\)"),
        (lambda: flow.constant_initializer(300), "int8", ValueError, "int8, which cannot hold 300"),
        (lambda: flow.constant_initializer(np.nan), "int32", ValueError, "cannot hold nan"),
        (lambda: flow.constant_initializer(np.inf, flow.int32), "int64", ValueError, "hold inf"),
        (lambda: flow.constant_initializer(1e6), "float16", ValueError, "cannot hold 1000000"),
        (lambda: flow.random_uniform_initializer(-1, 5), "uint8", ValueError, "cannot hold -1"),
        (lambda: flow.random_uniform_initializer(0, 129), "int8", ValueError, "cannot hold 128"),
        (lambda: flow.random_uniform_initializer(2, 1), "float32", ValueError, "maxval .* got 1"),
        (lambda: flow.random_normal_initializer(0, -1), "float32", ValueError, "stddev .* got -1"),
        (lambda: flow.variance_scaling_initializer(mode="in"), "float32", ValueError, "got 'in'"),
        (lambda: flow.glorot_normal_initializer("HWCN"), "float32", ValueError, "got 'HWCN'"),
        (lambda: flow.kaiming_initializer((3,)), "float32", ValueError, "2 or more axes"),
    ],
)
def test_bad_initializers(make, dtype, error, message):
    with pytest.raises(error, match=message):
        first_value(make(), (3,), tf.as_dtype(dtype))
