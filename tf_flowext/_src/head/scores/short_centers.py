"""`class_scores` for centers that are normalised with another epsilon than the kernel's own.

The epsilon matters only to centers that are about as short as its root, and usually none is. Those
go through the kernel apart, as a copy that is scaled to meet its epsilon. All the others are read,
and can be updated, where they lie.
"""

import math

import tensorflow as tf

from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.kernels import normalize


def scores(
    embeddings: tf.Tensor,
    centers: tf.Tensor,
    rows: tf.Tensor | None,
    labels: tf.Tensor,
    backward: class_scores.Backward,
    epsilon: float,
) -> class_scores.Scores:
    """As `class_scores.of_rows`, with each center divided by `sqrt(max(its square, epsilon))`.

    `backward` does not see the short centers, whose gradient is always a `tf.IndexedSlices`.
    """
    if epsilon == normalize.EPSILON:
        return class_scores.of_rows(embeddings, centers, rows, labels, backward)
    rows = tf.range(centers.shape[0], dtype=tf.int64) if rows is None else rows
    # Either way is right near the limit, so the factor keeps rounding from mattering.
    is_short = _is_short(tf.stop_gradient(centers), rows, 2 * max(epsilon, normalize.EPSILON))
    long_rows, long_labels = _subset(rows, labels, ~is_short)
    short_rows, short_labels = _subset(rows, labels, is_short)
    short = tf.gather(centers, short_rows) * math.sqrt(normalize.EPSILON / epsilon)
    return class_scores.merge(
        [
            class_scores.of_rows(embeddings, centers, long_rows, long_labels, backward),
            class_scores.of_tensor(embeddings, short, short_labels),
        ]
    )


def _is_short(centers: tf.Tensor, rows: tf.Tensor, limit: float) -> tf.Tensor:
    """Which rows have a square of at most `limit`. One element rules out nearly all of them."""
    firsts = tf.gather(tf.reshape(centers, [-1]), rows * centers.shape[1])
    suspects = tf.where(tf.square(firsts) <= limit)
    squares = tf.reduce_sum(tf.square(tf.gather(centers, tf.gather_nd(rows, suspects))), 1)
    return tf.tensor_scatter_nd_update(tf.zeros_like(rows, tf.bool), suspects, squares <= limit)


def _subset(rows: tf.Tensor, labels: tf.Tensor, is_kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Some of `rows`, and `labels` as indices of those, or -1."""
    places = tf.where(is_kept)[:, 0]
    before, through = (
        tf.searchsorted(places, labels, side, tf.int64) for side in ("left", "right")
    )
    return tf.gather(rows, places), tf.where(through > before, before, tf.constant(-1, tf.int64))
