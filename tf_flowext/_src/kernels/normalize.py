"""Row normalisation for the head."""

import tensorflow as tf

from tf_flowext._src.kernels import checks

EPSILON = 1e-12


def inverse_norms(rows: tf.Tensor, storage: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """`(1 / norm, is_zero)` as columns, for `rows` that were widened from `storage`.

    As in `tf.math.l2_normalize`, a row whose norm is 1e-6 or less is divided by 1e-6. A gradient
    that large would overflow float16, so there such a row is left as it is.
    """
    squares = tf.reduce_sum(tf.square(rows), 1, keepdims=True)
    is_zero = squares <= EPSILON
    stand_in = tf.constant(1.0 if storage == tf.float16 else EPSILON, rows.dtype)
    return tf.math.rsqrt(tf.where(is_zero, stand_in, squares)), is_zero


def normalize_rows(x: tf.Tensor) -> tf.Tensor:
    """The rows of `x` at unit length, in its compute type."""
    rows = tf.cast(x, checks.compute_dtype(x.dtype))
    return rows * inverse_norms(rows, x.dtype)[0]
