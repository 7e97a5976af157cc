"""Mixed precision around batch norm, and the switches for float16 sums and determinism."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.ops.jobs import normal
from tests.support import assert_close, placeholder, plain_sgd, stored, variable

X, FILTERS = normal(4, 2, 5, 5), normal(3, 2, 1, 1)


def needed_ops(graph):
    found, pending = set(), [tensor.op for tensor in graph.outputs]
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return found


@pytest.mark.parametrize(("kind", "devices"), [("train", 1), ("train", 2), ("predict", 1)])
def test_batch_norm_keeps_float16_activations(kind, devices, implementation):
    flow.config.cpu_device_num(devices)
    config = flow.FunctionConfig()
    config.enable_auto_mixed_precision()

    @flow.global_function(kind, config)
    def job(x: placeholder(X)) -> flow.typing.Numpy:
        y = flow.nn.conv2d(x, variable("w", FILTERS), 1, "VALID")
        y = flow.nn.relu(flow.layers.batch_normalization(y, axis=1, epsilon=1e-3))
        assert y.dtype == tf.float32
        if kind == "train":
            plain_sgd().minimize(y)
        return y

    y = np.einsum("nchw,oc->nohw", X, FILTERS[..., 0, 0])
    if kind == "train":
        y = (y - y.mean((0, 2, 3), keepdims=True)) / np.sqrt(y.var((0, 2, 3), keepdims=True) + 1e-3)
    else:
        y = y / np.sqrt(1 + 1e-3)
    assert_close(job(X), np.maximum(y, 0), tf.float16)
    ops = needed_ops(job.graph)
    activations = [op for op in ops if op.type in ("Relu", "FlowextBatchNorm", "FusedBatchNormV3")]
    assert {op.inputs[0].dtype for op in activations} == {tf.float16}
    if kind == "train":
        assert stored("BatchNorm-beta").dtype == np.float32
        np.testing.assert_allclose(
            stored("BatchNorm-beta"), -(y > 0).sum((0, 2, 3)) / y.size, atol=4e-3
        )


@pytest.mark.parametrize("size", [0, 1e-12, 1, 1e12])
def test_gradients_of_any_size_are_summed_in_float16(size):
    flow.config.cpu_device_num(2)
    x, config = normal(4, 64) * np.float32(size), flow.FunctionConfig()
    config.all_reduce_fp16()

    @flow.global_function("train", config)
    def job(inputs: placeholder(x)) -> None:
        plain_sgd(x.size).minimize(inputs * variable("w", np.zeros(64, np.float32)))

    job(x)
    assert_close(stored("w"), -x.sum(0), tf.float16, floor=0)
    sent = [t for t in job.explain().transfers if t.shape == (64,)]
    assert sent and {t.dtype for t in sent} == {tf.float16}


def is_deterministic():
    """Under op determinism, and only then, TensorFlow refuses to draw without a seed."""
    try:
        with tf.Graph().as_default():
            tf.random.uniform([])
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("is_on", [False, True])
def test_determinism_holds_for_the_step_alone(is_on, mode):
    tf.random.set_seed(None)
    config = flow.FunctionConfig()
    config.cudnn_conv_use_deterministic_algo_only(is_on)

    @flow.global_function(function_config=config)
    def job() -> flow.typing.Numpy:
        return tf.ensure_shape(tf.numpy_function(is_deterministic, [], tf.bool), [])

    assert [job().item(), job().item()] == [is_on] * 2
    assert not is_deterministic()
