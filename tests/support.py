"""Helpers that several test files share."""

import os
import subprocess
import sys

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

import tf_flowext as flow
from tests import reference
from tf_flowext._src.native import library

# The instruction sets, but for those that differ only in the fast head's products.
BUILDS = [name for name in library.require().instruction_sets if not name.endswith("_dot")]
FLOATS = [tf.float32, tf.float64, tf.float16, tf.bfloat16]
# The error allowed, as a share of the largest expected value.
TOLERANCE = {tf.float64: 1e-10, tf.float32: 1e-4, tf.float16: 2e-3, tf.bfloat16: 1.6e-2}

seeds = st.integers(0, 2**32 - 1)
floats = st.sampled_from(FLOATS)
label_types = st.sampled_from([np.int32, np.int64])


def rounded(values, dtype):
    return np.asarray(values).astype(dtype.as_numpy_dtype)


def assert_close(actual, expected, dtype=tf.float32, floor=1e-2):
    actual, expected = reference.wide(actual), reference.wide(expected)
    assert actual.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)]).max(initial=floor)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[dtype] * size)


def value_and_gradients(function, inputs, upstream):
    inputs = [tf.convert_to_tensor(x) for x in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = function(*inputs)
    gradients = tape.gradient(value, inputs, tf.cast(upstream, value.dtype))
    return value, *map(tf.convert_to_tensor, gradients)


def run_python(code, cwd=None, timeout=300, **environment):
    """Runs `code` in a new interpreter, which must succeed."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    return done


def placeholder(array, dynamic=False):
    """The annotation for inputs like `array`."""
    kind = flow.typing.ListNumpy if dynamic else flow.typing.Numpy
    return kind.Placeholder(array.shape, tf.as_dtype(array.dtype))


def variable(name, array, **settings):
    """A variable that starts as `array`."""
    array = np.asarray(array)
    first = flow.constant_initializer(array)
    return flow.get_variable(name, array.shape, tf.as_dtype(array.dtype), first, **settings)


def stored(name):
    return flow.get_all_variables()[name].numpy()


def plain_sgd(rate=1.0, **settings):
    schedule = flow.optimizer.PiecewiseConstantScheduler([], [rate])
    return flow.optimizer.SGD(schedule, momentum=0, **settings)


def keeper(seen, key):
    """A watcher that puts its array into `seen`."""
    return lambda blob: seen.__setitem__(key, blob.numpy())
