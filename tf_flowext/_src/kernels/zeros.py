"""The first value of a large variable."""

from typing import Any

import tensorflow as tf

from tf_flowext._src.kernels import checks, dispatch
from tf_flowext._src.runtime import devices, library


def zeros(sizes: Any, dtype: tf.DType, device: str | None) -> tf.Tensor:
    """`tf.zeros` on `device`. In this process's own memory, they lie on huge pages if they can."""
    device = device or tf.identity(0.0).device
    is_here = devices.identity(device).job == "localhost" and devices.kind_of(device) == "CPU"
    is_wanted = is_here and dtype in checks.FLOATS and dispatch.setting() != "tensorflow"
    with tf.device(device):
        if is_wanted and library.load():
            return dispatch.native_op("zeros", sizes, S=dtype)
        return tf.zeros(sizes, dtype)
