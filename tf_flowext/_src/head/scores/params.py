"""What `native`, `composite` and `cuda` take and give.

Each of them has `forward(params)`, which gives the scores and the logits that it keeps, and
`backward(params, residuals, d_scores, for_centers)`, which gives the gradients of the embeddings
and of the centers in use. Unless `for_centers` is set, the second has no rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.kernels import philox

OP = "margin_softmax_loss"
# Stands for "no logit". Being finite, it keeps differences of two of them from being NaN.
NO_LOGIT = -1e30


class Params(NamedTuple):
    """The inputs of both passes.

    Attributes:
        embeddings: Normalised and scaled, shape `(batch, features)`.
        centers: As stored, shape `(classes, features)`, or `(classes, k, features)` for
            sub-centers, of which the nearest stands for its class.
        rows: The distinct rows of `centers` in use, or None for all. The composite takes only None.
        labels: For each example, an int64 index among the rows in use, or -1.
        thresholds: The logit that each example is ranked at, or None for no ranks.
        ceiling: A scalar, or a value for each example. Another class's logit that is above it
            becomes 0.
        epsilon: A float32 value. A center is divided by `sqrt(max(its square, epsilon))`. With
            None, a center that has no direction is left as it is.
        mining: Shape `(3, batch)`: a threshold, `a` and `b`. Another class's logit `z` that is
            above the threshold, and not above the ceiling, becomes `z * (a + b * z)`.
        nearest: The width of `Scores.nearest`, or 0 for none.
        with_total: Whether to give `Scores.total`.
        noise: For the fast precision, the int64 Philox key and call that sample the gradient.
        has_backward: Whether a backward pass may follow, for which logits are worth keeping.
    """

    embeddings: tf.Tensor
    centers: tf.Tensor
    rows: tf.Tensor | None
    labels: tf.Tensor
    thresholds: tf.Tensor | None
    ceiling: tf.Tensor | None
    epsilon: float | None
    mining: tf.Tensor | None = None
    nearest: int = 0
    with_total: bool = False
    noise: tf.Tensor | None = None
    has_backward: bool = True

    @property
    def score_dtypes(self) -> dict[str, tf.DType]:
        """The fields of `Scores` that are asked for, in their order, with their types."""
        real = self.embeddings.dtype
        return {
            "others": real,
            "target": real,
            **({"ranks": tf.int64} if self.thresholds is not None else {}),
            **({"total": real} if self.with_total else {}),
            **({"nearest": real, "nearest_index": tf.int64} if self.nearest else {}),
        }


class Residuals(NamedTuple):
    """What the forward pass leaves for the backward pass.

    Attributes:
        others: As in `Scores`, like `nearest_index`.
        logits: In a layout of the route's own, or empty if they must be computed again.
    """

    others: tf.Tensor
    logits: tf.Tensor
    nearest_index: tf.Tensor | None = None


class Scores(NamedTuple):
    """Each example's scores. All but `ranks` go by the logits after the ceiling and the mining.

    Attributes:
        others: The log-sum-exp of the logits of all classes but the example's own.
        target: The logit of the example's own class, or 0 if that is not in use.
        ranks: If thresholds were given, the int64 count of other classes whose logit is not below
            the example's threshold. A NaN on either side counts.
        total: If asked for, the sum of the other classes' logits.
        nearest: If asked for, the largest of those logits in descending order, padded with
            `NO_LOGIT`, shape `(batch, k)`. They count in `others` too.
        nearest_index: The int64 indices of `nearest` among the rows in use, padded with -1.
    """

    others: tf.Tensor
    target: tf.Tensor
    ranks: tf.Tensor | None = None
    total: tf.Tensor | None = None
    nearest: tf.Tensor | None = None
    nearest_index: tf.Tensor | None = None


class ScoreGradients(NamedTuple):
    """The loss's gradients by the fields of `Scores` that have one, and that were asked for."""

    others: tf.Tensor
    target: tf.Tensor
    total: tf.Tensor | None = None
    nearest: tf.Tensor | None = None


class RowStep(NamedTuple):
    """The scalars of one in-kernel update, which `updates/rules.py` defines.

    Attributes:
        stream: What rounds bfloat16 state stochastically. Other types ignore it.
    """

    gradient_scale: Any
    l1: Any
    l2: Any
    rate: Any
    decay: Any
    stream: philox.Stream | None = None


def merge(shards: Sequence[Scores]) -> Scores:
    """The scores over all classes, from those over disjoint sets of them.

    `nearest_index` keeps its values, so give each set's as classes and not as indices of its own.
    """
    if len(shards) == 1:
        return shards[0]
    fields = zip(*shards, strict=True)
    return merge_stacked(*(None if field[0] is None else tf.stack(field) for field in fields))


def merge_stacked(
    others: tf.Tensor,
    target: tf.Tensor,
    ranks: tf.Tensor | None = None,
    total: tf.Tensor | None = None,
    nearest: tf.Tensor | None = None,
    nearest_index: tf.Tensor | None = None,
) -> Scores:
    """The scores over all classes, from fields with a first axis of disjoint sets of them."""
    ranks, total = (None if x is None else tf.reduce_sum(x, 0) for x in (ranks, total))
    if nearest is not None:
        nearest, places = tf.math.top_k(_side_by_side(nearest), nearest.shape[2])
        if nearest_index is not None:
            nearest_index = tf.gather(_side_by_side(nearest_index), places, batch_dims=1)
    others, target = tf.reduce_logsumexp(others, 0), tf.reduce_sum(target, 0)
    return Scores(others, target, ranks, total, nearest, nearest_index)


def _side_by_side(x: tf.Tensor) -> tf.Tensor:
    """`(sets, batch, k)` as `(batch, sets * k)`."""
    shape = tf.shape(x)
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [shape[1], shape[0] * shape[2]])


def or_empty(vector: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    """An optional input of a raw op, which takes an empty vector for None."""
    return tf.zeros([0], dtype) if vector is None else vector
