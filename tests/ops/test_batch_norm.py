import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.ops.jobs import job_of, normal
from tests.support import assert_close, plain_sgd, stored

X = normal(7, 3, 2, 4) * 2 + 1


def normalizer(x=X, kind="train", dynamic=False, layer=flow.layers.batch_normalization, **settings):
    def step(blob):
        y = layer(blob, axis=1, momentum=0.75, **settings)
        if kind == "train":
            one = flow.get_variable("one", (1,), initializer=flow.ones_initializer())
            plain_sgd(0.1).minimize(flow.cast(y, flow.float32) * one)
        return y

    return job_of(step, x, kind=kind, dynamic=dynamic)


def standardized(x):
    x = x.astype(np.float64)
    centered = x - x.mean((0, 2, 3), keepdims=True)
    return centered / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-3)


def assert_moving(*batches):
    mean, variance = 0, 1
    for x in batches:
        mean = 0.75 * mean + 0.25 * x.mean((0, 2, 3), np.float64)
        variance = 0.75 * variance + 0.25 * x.var((0, 2, 3), np.float64, ddof=1)
    assert_close(stored("BatchNorm-moving_mean"), mean)
    assert_close(stored("BatchNorm-moving_variance"), variance)


@pytest.mark.quick("float16-1", "float32-3")
@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_statistics_are_the_whole_batchs(devices, dtype):
    flow.config.cpu_device_num(devices)
    first, second = X.astype(dtype), normal(*X.shape, seed=1, dtype=dtype)
    job = normalizer(first)
    y = job(first).get().numpy()
    assert y.dtype == dtype
    assert_close(y, standardized(first), tf.as_dtype(dtype))
    job(second).get()
    assert_moving(first, second)
    assert stored("BatchNorm-gamma").dtype == np.promote_types(dtype, np.float32)


@pytest.mark.parametrize(
    "layer", [flow.layers.batch_normalization_relu, flow.layers.batch_normalization_add_relu]
)
def test_the_fused_forms_keep_the_same_statistics(layer, mode):
    assert_close(normalizer(layer=layer)(X).get().numpy(), np.maximum(standardized(X), 0))
    assert_moving(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dynamic_batch_counts_its_own_examples(dtype):
    job = normalizer(X.astype(dtype), dynamic=True)
    assert_close(job([X[:2]]).get().numpy(), standardized(X[:2]))
    assert_moving(X[:2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_empty_batch_leaves_the_statistics(dtype):
    job = normalizer(X.astype(dtype), dynamic=True, center=False, scale=False)
    job([X]).get()
    assert job([X[:0]]).get().numpy().shape == (0, 3, 2, 4)
    assert_moving(X)


@pytest.mark.parametrize(
    ("settings", "learns"),
    [({"kind": "predict"}, False), ({"trainable": False}, False), ({"training": False}, True)],
)
def test_otherwise_the_moving_statistics_are_used_and_stay(settings, learns):
    job = normalizer(moving_variance_initializer=flow.constant_initializer(4), **settings)
    assert_close(job(X).get().numpy(), X / np.sqrt(4.001))
    assert stored("BatchNorm-moving_mean").tolist() == [0] * 3
    assert stored("BatchNorm-moving_variance").tolist() == [4] * 3
    assert_close(stored("BatchNorm-beta"), np.full(3, -0.1 / 3 * learns))


@pytest.mark.parametrize("devices", [1, 2])
def test_a_large_mean_does_not_swamp_the_variance(devices):
    flow.config.cpu_device_num(devices)
    x = X + 3000
    np.testing.assert_allclose(normalizer()(x).get().numpy(), standardized(x), atol=2e-3)


def test_one_example_has_no_variance():
    x = np.float32([[1, 2]])
    assert_close(normalizer(x)(x).get().numpy(), [[0, 0]], floor=1)
    assert_close(stored("BatchNorm-moving_variance"), [0.75, 0.75])


def test_which_variables_exist():
    normalizer(kind="predict", scale=False, name="bn", moving_mean_name="average")(X).get()
    assert set(flow.get_all_variables()) == {"bn-beta", "average", "bn-moving_variance"}


def test_bad_input():
    with pytest.raises(ValueError, match=r"mean must have shape \(3,\) to match axis 1"):
        flow.nn.batch_normalization(X, normal(4), normal(3))
    with pytest.raises(ValueError, match=r"batch_normalization: epsilon must be in \[0, inf\)"):
        normalizer(epsilon=-1)(X)
