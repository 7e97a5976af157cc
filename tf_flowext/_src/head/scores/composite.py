"""`class_scores` in stock ops, a chunk of classes at a time.

Neither pass holds a `(batch, classes)` matrix or a normalised copy of the centers. The backward
pass pays for that by computing each chunk's logits again.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.head.scores.params import (
    NO_LOGIT,
    OP,
    Params,
    Residuals,
    ScoreGradients,
    Scores,
    merge_stacked,
)
from tf_flowext._src.kernels import checks, normalize

CHUNK_CLASSES = 4096


class _Chunk(NamedTuple):
    units: tf.Tensor  # (size, features): the normalised centers.
    inverse_norms: tf.Tensor  # (size, 1), like `is_short`.
    is_short: tf.Tensor
    logits: tf.Tensor  # (batch, size), like the rest.
    unfiltered_logits: tf.Tensor
    is_target: tf.Tensor
    is_other: tf.Tensor
    ids: tf.Tensor  # (size,): each column's index among the classes.
    slopes: tf.Tensor | None = None  # Of `logits` by `unfiltered_logits`, unless they are all 1.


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
        changed, slopes = _changed(params, logits, is_label)
        return _Chunk(units, inverse_norms, is_short, changed, logits, *masks, ids, slopes)


def _changed(
    params: Params, logits: tf.Tensor, is_label: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The logits after the mining and the ceiling, and their slopes if there is either."""
    changed, slopes = logits, None
    zero, one = tf.zeros([], logits.dtype), tf.ones([], logits.dtype)
    if params.mining is not None:
        threshold, a, b = tf.unstack(params.mining[..., None], 3)
        is_hard = ~is_label & (logits > threshold)
        changed = tf.where(is_hard, logits * (a + b * logits), logits)
        slopes = tf.where(is_hard, a + 2 * b * logits, one)
    if params.ceiling is not None:
        is_filtered = ~is_label & (logits > params.ceiling[..., None])
        changed = tf.where(is_filtered, zero, changed)
        slopes = tf.where(is_filtered, zero, one if slopes is None else slopes)
    return changed, slopes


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


def _scores(chunk: _Chunk, params: Params) -> Scores:
    """The scores over one chunk."""
    dtype = chunk.logits.dtype
    zero, nothing = tf.constant(0, dtype), tf.constant(NO_LOGIT, dtype)
    rivals = tf.where(chunk.is_other, chunk.logits, nothing)
    others = tf.reduce_logsumexp(rivals, 1)
    others = tf.where(others < nothing, nothing, others)  # It is -inf without any class.
    scores = Scores(others, tf.reduce_sum(tf.where(chunk.is_target, chunk.logits, zero), 1))
    if params.with_total:
        total = tf.reduce_sum(tf.where(chunk.is_other, chunk.logits, zero), 1)
        scores = scores._replace(total=total)
    if k := params.nearest:
        padded = tf.pad(rivals, [[0, 0], [0, k]], constant_values=nothing)
        nearest, places = tf.math.top_k(padded, k)
        ids = tf.gather(tf.pad(chunk.ids, [[0, k]]), places)
        index = tf.where(tf.equal(nearest, nothing), tf.constant(-1, tf.int64), ids)
        scores = scores._replace(nearest=nearest, nearest_index=index)
    if params.thresholds is None:
        return scores
    # Not `~(a < b)`, which graph optimisation turns into `a >= b`, and so loses the NaNs.
    is_below = chunk.unfiltered_logits < params.thresholds[:, None]
    counts = tf.not_equal(chunk.is_other, chunk.is_other & is_below)
    # A chunk's count is exact in floats, which are the fastest to add.
    return scores._replace(ranks=tf.cast(tf.reduce_sum(tf.cast(counts, dtype), 1), tf.int64))


def forward(params: Params) -> tuple[Scores, tf.Tensor]:
    """The scores, and an empty tensor in place of the logits."""
    labels = checks.labels_in_range(OP, params.labels, checks.shape_of(params.centers)[0])
    chunks, dtype = _Chunks(params._replace(labels=labels)), params.embeddings.dtype
    # Of unknown size, so that graph optimisation assumes nothing about the native twin's.
    logits = tf.compat.v1.placeholder_with_default(tf.zeros([0], dtype), [None])
    if chunks.is_single:
        return _scores(chunks.chunk(0), params), logits

    def step(index: Any, chunk: _Chunk, stacks: Any) -> Any:
        scores = _scores(chunk, params)
        return {name: stack.write(index, getattr(scores, name)) for name, stack in stacks.items()}

    # Merging them all at the end rounds once, where a running merge would round for each chunk.
    empty = {name: chunks.stack_of(kind) for name, kind in params.score_dtypes.items()}
    fields = {name: stack.stack() for name, stack in chunks.fold(step, empty).items()}
    if params.nearest:
        fields["nearest"].set_shape([None, None, params.nearest])
    return merge_stacked(**fields), logits


def backward(
    params: Params, residuals: Residuals, d_scores: ScoreGradients, for_centers: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradients of the embeddings and of the centers."""
    chunks, embeddings, centers = _Chunks(params), params.embeddings, params.centers
    others, (d_others, d_target, d_total, d_nearest) = residuals.others, d_scores
    zero = tf.zeros([], embeddings.dtype)
    row_shape = checks.shape_of(centers)[1:]

    def step(index: Any, chunk: _Chunk, state: Any) -> Any:
        d_embeddings, pieces = state
        shares = tf.exp(chunk.logits - others[:, None]) * d_others[:, None]
        if d_total is not None:
            shares += d_total[:, None]
        if d_nearest is not None:
            is_there = tf.equal(residuals.nearest_index[:, :, None], chunk.ids)
            shares += tf.reduce_sum(tf.where(is_there, d_nearest[:, :, None], zero), 1)
        if chunk.slopes is not None:
            shares *= chunk.slopes
        d_logits = tf.where(
            chunk.is_other, shares, tf.where(chunk.is_target, d_target[:, None], zero)
        )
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
