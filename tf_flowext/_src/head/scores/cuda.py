"""`class_scores` on a GPU: TensorFlow's matrix products, with the CUDA kernels between them.

It takes a chunk of classes at a time, which bounds its memory. The first chunk, which is all that
a usual sample needs, keeps its logits for the backward pass. The others' are computed again.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_flowext._src.head.scores.params import (
    Params,
    Residuals,
    ScoreGradients,
    Scores,
    merge,
    or_empty,
)
from tf_flowext._src.native import dispatch

CHUNK_CLASSES = 1 << 17


class _Chunks:
    """A chunk is named by its first place in `rows`. Those are int32, which stay on the host."""

    def __init__(self, params: Params) -> None:
        centers, rows = params.centers, params.rows
        known = (centers if rows is None else rows).shape[0]
        self.is_single = known is not None and known <= CHUNK_CLASSES
        if rows is None and known is not None:
            rows = tf.range(known, dtype=tf.int64)
        elif rows is None:
            # An int64 size would be sliced on the device, and the host would wait to read it back.
            rows = tf.cast(tf.range(tf.shape(centers)[0]), tf.int64)
        self._centers, self._rows, self._labels = centers, tf.convert_to_tensor(rows), params.labels
        self._epsilon = params.epsilon or 0.0

    def count(self) -> tf.Tensor:
        return tf.maximum(-(-tf.size(self._rows) // CHUNK_CLASSES), 1)

    def rows(self, start: Any) -> tf.Tensor:
        return self._rows if self.is_single else self._rows[start : start + CHUNK_CLASSES]

    def labels(self, start: Any) -> tf.Tensor:
        """The kernels take one that lies outside the chunk as no label."""
        return self._labels if self.is_single else self._labels - tf.cast(start, tf.int64)

    def units(self, start: Any) -> tf.Tensor:
        return dispatch.cuda_op(
            "unit_centers", self._centers, self.rows(start), epsilon=self._epsilon
        )

    def center_gradients(self, start: Any, d_units: tf.Tensor) -> tf.Tensor:
        inputs = self._centers, self.rows(start), d_units
        return dispatch.cuda_op("unit_centers_grad", *inputs, epsilon=self._epsilon)

    def fold_later(self, step: Callable[[tf.Tensor, Any], Any], state: Any) -> Any:
        """Passes `state` through `step(start, state)` for each chunk after the first."""
        size = tf.size(self._rows)
        return tf.while_loop(
            lambda start, _: start < size,
            lambda start, state: (start + CHUNK_CLASSES, step(start, state)),
            (tf.constant(CHUNK_CLASSES), state),
            parallel_iterations=1,
        )[1]


def forward(params: Params, *, keeps_logits: bool) -> tuple[Scores, tf.Tensor]:
    """The scores, and the first chunk's logits if they are to be kept."""
    chunks, thresholds = _Chunks(params), or_empty(params.thresholds, tf.float32)

    def scores_from(start: Any) -> tuple[Scores, tf.Tensor]:
        logits = tf.matmul(params.embeddings, chunks.units(start), transpose_b=True)
        fields = dispatch.cuda_op("class_scores", logits, chunks.labels(start), thresholds)
        return Scores(*fields), logits

    def step(start: tf.Tensor, earlier: Any) -> Any:
        merged = merge([Scores(*earlier), scores_from(start)[0]])
        return tf.nest.map_structure(
            lambda x, like: tf.ensure_shape(x, like.shape), merged[:3], earlier
        )

    scores, logits = scores_from(0)
    if not chunks.is_single:
        scores = Scores(*chunks.fold_later(step, scores[:3]))
    if params.thresholds is None:
        scores = scores._replace(ranks=None)
    return scores, logits if keeps_logits else tf.zeros([0])


def backward(
    params: Params,
    residuals: Residuals,
    d_scores: ScoreGradients,
    for_centers: bool,
    *,
    keeps_logits: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The gradients of the embeddings and of the centers in use."""
    chunks, embeddings, centers = _Chunks(params), params.embeddings, params.centers
    no_rows = tf.zeros([0, tf.shape(centers)[1]], centers.dtype)

    def gradients(start: Any, logits: tf.Tensor | None) -> Any:
        units = chunks.units(start)
        if logits is None:
            logits = tf.matmul(embeddings, units, transpose_b=True)
        d_logits = dispatch.cuda_op(
            "class_scores_grad", logits, chunks.labels(start), residuals.others, *d_scores[:2]
        )
        d_embeddings = tf.matmul(d_logits, units)
        if not for_centers:
            return d_embeddings, no_rows
        d_units = tf.matmul(d_logits, embeddings, transpose_a=True)
        return d_embeddings, chunks.center_gradients(start, d_units)

    def step(start: tf.Tensor, earlier: Any) -> Any:
        total, pieces = earlier
        share, piece = gradients(start, None)
        return tf.ensure_shape(total + share, total.shape), pieces.write(
            start // CHUNK_CLASSES, piece
        )

    d_embeddings, first = gradients(0, residuals.logits if keeps_logits else None)
    if chunks.is_single:
        return d_embeddings, first
    pieces = tf.TensorArray(
        centers.dtype, chunks.count(), infer_shape=False, element_shape=[None, centers.shape[1]]
    )
    d_embeddings, pieces = chunks.fold_later(step, (d_embeddings, pieces.write(0, first)))
    return d_embeddings, pieces.concat() if for_centers else no_rows
