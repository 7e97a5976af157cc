"""`class_scores` in stock ops, a chunk of classes at a time.

Neither pass holds a `(batch, classes)` matrix or a normalised copy of the centers. The backward
pass pays for that by computing each chunk's logits again.

It also has two variants that the native op lacks. Centers of shape `(classes, k, features)` are
sub-centers, of which the nearest stands for its class. With a `ceiling`, another class's logit
that is above it becomes 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.kernels import checks, normalize

OP = "margin_softmax_loss"
CHUNK_CLASSES = 4096
# Stands for "no logit". Being finite, it keeps differences of two of them from being NaN.
_NO_LOGIT = -1e30


class _Chunk(NamedTuple):
    units: tf.Tensor  # (size, features): the normalised centers.
    inverse_norms: tf.Tensor  # (size, 1), like `is_zero`.
    is_zero: tf.Tensor
    logits: tf.Tensor  # (batch, size), like the masks.
    is_target: tf.Tensor
    is_other: tf.Tensor
    is_filtered: tf.Tensor | None = None


class _Chunks:
    """Cuts the classes into chunks of one size, as XLA needs. The last one may be padded."""

    def __init__(
        self, embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor, ceiling: float | None
    ) -> None:
        self._embeddings, self._centers, self._labels = embeddings, centers, labels
        self._ceiling = ceiling
        self.classes = checks.shape_of(centers)[0]
        larger = max if isinstance(self.classes, int) else tf.maximum
        self.count = larger(-(-self.classes // CHUNK_CLASSES), 1)
        self.size = -(-self.classes // self.count)
        self.is_single = isinstance(self.count, int) and self.count == 1

    def fold(self, step: Callable[..., Any], state: Any) -> Any:
        """Passes `state` through `step(index, chunk, state)` for each chunk."""
        if self.is_single:
            return step(0, self._chunk(0), state)
        count = tf.cast(self.count, tf.int32)
        return tf.while_loop(
            lambda index, _: index < count,
            lambda index, state: (index + 1, step(index, self._chunk(index), state)),
            (0, state),
            parallel_iterations=1,
            maximum_iterations=count,
        )[1]

    def _chunk(self, index: Any) -> _Chunk:
        size = tf.cast(self.size, tf.int64)
        ids = tf.cast(index, tf.int64) * size + tf.range(size)
        stored = self._centers
        if not self.is_single:
            stored = tf.gather(stored, tf.minimum(ids, self.classes - 1))
        rows = tf.cast(stored, self._embeddings.dtype)
        if stored.shape.rank == 3:
            rows, ids = tf.reshape(rows, [-1, rows.shape[2]]), tf.repeat(ids, rows.shape[1])
        inverse_norms, is_zero = normalize.inverse_norms(rows, stored.dtype)
        units = rows * inverse_norms
        logits = tf.matmul(self._embeddings, units, transpose_b=True)
        is_label, exists = tf.equal(ids, self._labels[:, None]), ids < self.classes
        if stored.shape.rank == 3:
            exists &= _is_nearest(logits, size, stored.shape[1])
        chunk = _Chunk(units, inverse_norms, is_zero, logits, is_label & exists, ~is_label & exists)
        if self._ceiling is None:
            return chunk
        is_filtered = ~is_label & (logits > self._ceiling)
        logits = tf.where(is_filtered, tf.zeros_like(logits), logits)
        return chunk._replace(logits=logits, is_filtered=is_filtered)


def _is_nearest(logits: tf.Tensor, classes: tf.Tensor, each: int) -> tf.Tensor:
    """Marks one largest logit among the sub-centers of each class."""
    batch = tf.shape(logits, out_type=tf.int64)[0]
    nearest = tf.argmax(tf.reshape(logits, [batch, classes, each]), 2)
    return tf.reshape(tf.one_hot(nearest, each, True, False), tf.shape(logits))


def forward(
    embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor, ceiling: float | None = None
) -> Any:
    """`(others, target, logits)`, as the native op gives them, but with no logits kept."""
    labels = checks.labels_in_range(OP, labels, checks.shape_of(centers)[0])
    zero, nothing = (tf.constant(value, embeddings.dtype) for value in (0, _NO_LOGIT))

    def step(_: Any, chunk: _Chunk, state: Any) -> Any:
        earlier, total, target = state
        logits = tf.where(chunk.is_other, chunk.logits, nothing)
        top = tf.maximum(earlier, tf.reduce_max(logits, 1))
        total = total * tf.exp(earlier - top) + tf.reduce_sum(tf.exp(logits - top[:, None]), 1)
        target += tf.reduce_sum(tf.where(chunk.is_target, chunk.logits, zero), 1)
        return tuple(tf.ensure_shape(x, earlier.shape) for x in (top, total, target))

    zeros = tf.zeros(checks.shape_of(embeddings)[:1], embeddings.dtype)
    start = (zeros + nothing, zeros + 1, zeros)
    top, total, target = _Chunks(embeddings, centers, labels, ceiling).fold(step, start)
    # Of unknown size, so that graph optimisation assumes nothing about the native twin's.
    logits = tf.compat.v1.placeholder_with_default(zeros[:0], [None])
    return top + tf.math.log(total), target, logits


def backward(
    embeddings: tf.Tensor,
    centers: tf.Tensor,
    labels: tf.Tensor,
    others: tf.Tensor,
    logits: tf.Tensor,
    d_others: tf.Tensor,
    d_target: tf.Tensor,
    *,
    for_centers: bool,
    ceiling: float | None = None,
) -> Any:
    """`(d_embeddings, d_centers)`. The second has no rows unless it is asked for."""
    del logits
    chunks = _Chunks(embeddings, centers, labels, ceiling)
    zero = tf.zeros([], embeddings.dtype)
    row_shape = checks.shape_of(centers)[1:]

    def step(index: Any, chunk: _Chunk, state: Any) -> Any:
        d_embeddings, pieces = state
        shares = tf.exp(chunk.logits - others[:, None]) * d_others[:, None]
        d_logits = tf.where(
            chunk.is_other, shares, tf.where(chunk.is_target, d_target[:, None], zero)
        )
        if chunk.is_filtered is not None:
            d_logits = tf.where(chunk.is_filtered, zero, d_logits)
        if for_centers:
            d_units = tf.matmul(d_logits, embeddings, transpose_a=True)
            along = tf.reduce_sum(d_units * chunk.units, 1, keepdims=True)
            d_rows = d_units - tf.where(chunk.is_zero, zero, along) * chunk.units
            d_rows = tf.cast(d_rows * chunk.inverse_norms, centers.dtype)
            if centers.shape.rank == 3:
                d_rows = tf.reshape(d_rows, [-1, *row_shape])
            pieces = d_rows if chunks.is_single else pieces.write(index, d_rows)
        total = d_embeddings + tf.matmul(d_logits, chunk.units)
        return tf.ensure_shape(total, d_embeddings.shape), pieces

    collecting = for_centers and not chunks.is_single
    if collecting:
        start = tf.TensorArray(centers.dtype, size=tf.cast(chunks.count, tf.int32))
    else:
        start = tf.zeros([0, *row_shape], centers.dtype)
    d_embeddings, pieces = chunks.fold(step, (tf.zeros_like(embeddings), start))
    if collecting:
        pieces = tf.reshape(pieces.stack(), [-1, *row_shape])[: chunks.classes]
    return d_embeddings, pieces
