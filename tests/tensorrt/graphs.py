"""The graphs that these tests partition, with NumPy references."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import placeholder
from tf_flowext._src.tensorrt import interpreter
from tf_flowext._src.tf_seams import tf_trt, tf_trt_segmenter

needs_segmenter = pytest.mark.skipif(
    bool(interpreter.missing_for_segments()), reason=str(interpreter.missing_for_segments())
)
in_process = pytest.mark.skipif(
    not tf_trt_segmenter.is_built_in(), reason="this TensorFlow has no TF-TRT"
)
MODE = "partitioned" if tf_trt.missing_for_engines() else "engines"


def sample(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


CHAIN_INPUTS, CHAIN_OUTPUT = [[6, 4, 3, 1, 1, 7], [6, 4, 3, 1, 7, 1, 1]], [6, 4, 3, 7]


def unary_chains(first, second, ops=tf):
    """Two fed chains and a constant one. After the reshape, one has a known batch size."""

    def stretch(x, shift):
        return -(1 / ops.sqrt(ops.sqrt(ops.abs(x) + shift)))

    log = tf.math.log if ops is tf else np.log
    a = ops.squeeze(log(ops.exp(ops.abs(first) + 1.5)), -2)
    a = 1 / (ops.abs(ops.squeeze(stretch(a, 2.0), 3)) + 2.5)
    b = 1 / (ops.abs(stretch(log(ops.exp(sample(4, 3, 7))), 1.0)) + 3.5)
    c = ops.abs(log(ops.squeeze(ops.exp(ops.abs(second) + 4.0), (-1, -2, 3)))) + 0.5
    c = ops.squeeze(ops.reshape(c, [6, 4, 1, 1, 3, 1, 7]), (5, 2, 3))
    c = 1 / (ops.abs(stretch(c, 4.5)) + 5.5)
    return a * b / c


FILTERS = sample(2, 3, 3, 2, 2, seed=1)
IMAGES = sample(3, 5, 5, 2, seed=2)


def cut_net(x):
    for index, kernel in enumerate(FILTERS):
        x = tf.cumsum(x, 1, name="cut") if index else x
        x = tf.nn.conv2d(x, kernel, 1, "VALID", name=f"conv{index}")
        x = tf.nn.relu(tf.add(x, 0.25, name=f"shift{index}"), name=f"relu{index}")
    return x


def cut_net_reference(x):
    for index, kernel in enumerate(FILTERS):
        x = np.cumsum(x, 1) if index else x
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        x = np.maximum(np.einsum("nhwcij,ijco->nhwo", windows, kernel) + 0.25, 0)
    return x


X, W = sample(4, 3), sample(3, 3, seed=3)


def dense(x, w, ops=tf):
    return ops.tanh(x @ w + 0.5) * 2


def trt_config(**settings):
    config = flow.FunctionConfig()
    config.use_tensorrt()
    for name, value in settings.items():
        getattr(config.tensorrt, name)(value)
    return config


def trt_job(body, config=None, like=X):
    @flow.global_function(function_config=config or trt_config())
    def served(x: placeholder(like)) -> flow.typing.Numpy:
        return body(x)

    return served


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if "TensorRT" in record.getMessage()]
