"""`class_scores` in stock ops, a chunk of classes at a time.

Neither pass holds a `(batch, classes)` matrix or a normalised copy of the centers. The backward
pass pays for that by computing each chunk's logits again.

Only this route has sub-centers and a ceiling, which `Params` describes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.head.scores.params import (
    OP,
    Params,
    Residuals,
    ScoreGradients,
    Scores,
    merge_stacked,
)
from tf_flowext._src.kernels import checks, normalize

CHUNK_CLASSES = 4096
# Stands for "no logit". Being finite, it keeps differences of two of them from being NaN.
_NO_LOGIT = -1e30


class _Chunk(NamedTuple):
    units: tf.Tensor  # (size, features): the normalised centers.
    inverse_norms: tf.Tensor  # (size, 1), like `is_short`.
    is_short: tf.Tensor
    logits: tf.Tensor  # (batch, size), like the rest.
    unfiltered_logits: tf.Tensor
    is_target: tf.Tensor
    is_other: tf.Tensor
    is_filtered: tf.Tensor | None = None


class _Chunks:
    """Cuts the classes into chunks of one size, as XLA needs. The last one may be padded."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self.classes = checks.shape_of(params.centers)[0]
        larger = max if isinstance(self.classes, int) else tf.maximum
        self.count = larger(-(-self.classes // CHUNK_CLASSES), 1)
        self.size = -(-self.classes // self.count)
        self.is_single = isinstance(self.count, int) and self.count == 1

    def fold(self, step: Callable[..., Any], state: Any) -> Any:
        """Passes `state` through `step(index, chunk, state)` for each chunk."""
        if self.is_single:
            return step(0, self.chunk(0), state)
        count = tf.cast(self.count, tf.int32)
        return tf.while_loop(
            lambda index, _: index < count,
            lambda index, state: (index + 1, step(index, self.chunk(index), state)),
            (0, state),
            parallel_iterations=1,
            maximum_iterations=count,
        )[1]

    def stack_of(self, dtype: tf.DType) -> tf.TensorArray:
        """An array with a place for each chunk."""
        return tf.TensorArray(dtype, size=tf.cast(self.count, tf.int32))

    def chunk(self, index: Any) -> _Chunk:
        """The normalised centers, logits and masks of the chunk at `index`."""
        params, size = self._params, tf.cast(self.size, tf.int64)
        ids = tf.cast(index, tf.int64) * size + tf.range(size)
        stored = params.centers
        if not self.is_single:
            stored = tf.gather(stored, tf.minimum(ids, self.classes - 1))
        rows = tf.cast(stored, params.embeddings.dtype)
        if stored.shape.rank == 3:
            rows, ids = tf.reshape(rows, [-1, rows.shape[2]]), tf.repeat(ids, rows.shape[1])
        inverse_norms, is_short = _inverse_norms(rows, params.epsilon)
        units = rows * inverse_norms
        logits = tf.matmul(params.embeddings, units, transpose_b=True)
        is_label, exists = tf.equal(ids, params.labels[:, None]), ids < self.classes
        if stored.shape.rank == 3:
            exists &= _is_nearest(logits, size, stored.shape[1])
        masks = is_label & exists, ~is_label & exists
        chunk = _Chunk(units, inverse_norms, is_short, logits, logits, *masks)
        if params.ceiling is None:
            return chunk
        is_filtered = ~is_label & (logits > params.ceiling[..., None])
        logits = tf.where(is_filtered, tf.zeros_like(logits), logits)
        return chunk._replace(logits=logits, is_filtered=is_filtered)


def _inverse_norms(rows: tf.Tensor, epsilon: float | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Columns of what normalises each center, and of whether that is a constant.

    Without an `epsilon`, a center that has no direction is left as it is. Dividing it by a tiny
    number would give it a huge gradient.
    """
    squares = tf.reduce_sum(tf.square(rows), 1, keepdims=True)
    is_short = squares <= normalize.EPSILON if epsilon is None else squares < epsilon
    short_square = tf.constant(epsilon or 1, rows.dtype)
    return tf.math.rsqrt(tf.where(is_short, short_square, squares)), is_short


def _is_nearest(logits: tf.Tensor, classes: tf.Tensor, each: int) -> tf.Tensor:
    """Marks one largest logit among the sub-centers of each class, or a NaN if it has one."""
    batch = tf.shape(logits, out_type=tf.int64)[0]
    # `argmax` may pass over a NaN, which would hide a broken sub-center from the loss and the rank.
    ordered = tf.where(tf.math.is_nan(logits), tf.constant(math.inf, logits.dtype), logits)
    nearest = tf.argmax(tf.reshape(ordered, [batch, classes, each]), 2)
    return tf.reshape(tf.one_hot(nearest, each, True, False), tf.shape(logits))


def _scores(chunk: _Chunk, thresholds: tf.Tensor | None) -> list[tf.Tensor]:
    """The fields of `Scores` over one chunk, with no ranks unless there are `thresholds`."""
    dtype = chunk.logits.dtype
    zero, nothing = tf.constant(0, dtype), tf.constant(_NO_LOGIT, dtype)
    others = tf.reduce_logsumexp(tf.where(chunk.is_other, chunk.logits, nothing), 1)
    others = tf.where(others < nothing, nothing, others)  # It is -inf without any class.
    target = tf.reduce_sum(tf.where(chunk.is_target, chunk.logits, zero), 1)
    if thresholds is None:
        return [others, target]
    # Not `~(a < b)`, which graph optimisation turns into `a >= b`, and so loses the NaNs.
    is_below = chunk.unfiltered_logits < thresholds[:, None]
    counts = tf.not_equal(chunk.is_other, chunk.is_other & is_below)
    # A chunk's count is exact in floats, which are the fastest to add.
    return [others, target, tf.cast(tf.reduce_sum(tf.cast(counts, dtype), 1), tf.int64)]


def forward(params: Params) -> tuple[Scores, tf.Tensor]:
    """The scores, and an empty tensor in place of the logits."""
    labels = checks.labels_in_range(OP, params.labels, checks.shape_of(params.centers)[0])
    chunks, dtype = _Chunks(params._replace(labels=labels)), params.embeddings.dtype
    # Of unknown size, so that graph optimisation assumes nothing about the native twin's.
    logits = tf.compat.v1.placeholder_with_default(tf.zeros([0], dtype), [None])
    if chunks.is_single:
        return Scores(*_scores(chunks.chunk(0), params.thresholds)), logits

    def step(index: Any, chunk: _Chunk, stacks: Any) -> Any:
        pairs = zip(stacks, _scores(chunk, params.thresholds), strict=True)
        return [stack.write(index, field) for stack, field in pairs]

    # Merging them all at the end rounds once, where a running merge would round for each chunk.
    dtypes = [dtype, dtype] if params.thresholds is None else [dtype, dtype, tf.int64]
    stacks = chunks.fold(step, [chunks.stack_of(each) for each in dtypes])
    return merge_stacked(*(stack.stack() for stack in stacks)), logits


def backward(
    params: Params, residuals: Residuals, d_scores: ScoreGradients, for_centers: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradients of the embeddings and of the centers."""
    chunks, embeddings, centers = _Chunks(params), params.embeddings, params.centers
    others, (d_others, d_target) = residuals.others, d_scores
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
            d_rows = d_units - tf.where(chunk.is_short, zero, along) * chunk.units
            d_rows = tf.cast(d_rows * chunk.inverse_norms, centers.dtype)
            if centers.shape.rank == 3:
                d_rows = tf.reshape(d_rows, [-1, *row_shape])
            pieces = d_rows if chunks.is_single else pieces.write(index, d_rows)
        total = d_embeddings + tf.matmul(d_logits, chunk.units)
        return tf.ensure_shape(total, d_embeddings.shape), pieces

    collecting = for_centers and not chunks.is_single
    no_rows = tf.zeros([0, *row_shape], centers.dtype)
    start = chunks.stack_of(centers.dtype) if collecting else no_rows
    d_embeddings, pieces = chunks.fold(step, (tf.zeros_like(embeddings), start))
    if collecting:
        pieces = tf.reshape(pieces.stack(), [-1, *row_shape])[: chunks.classes]
    return d_embeddings, pieces
