"""What `native`, `composite` and `cuda` take and give.

Each of them has `forward(params)`, which gives the scores and the logits that it keeps, and
`backward(params, residuals, d_scores, for_centers)`, which gives the gradients of the embeddings
and of the centers in use. Unless `for_centers` is set, the second has no rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

OP = "margin_softmax_loss"


class Params(NamedTuple):
    """The inputs of both passes.

    Attributes:
        embeddings: Normalised and scaled, shape `(batch, features)`.
        centers: As stored, shape `(classes, features)`, or `(classes, k, features)` for
            sub-centers, of which the nearest stands for its class. Only the composite has those.
        rows: The distinct rows of `centers` in use, or None for all. The composite takes only None.
        labels: For each example, an int64 index among the rows in use, or -1.
        thresholds: The logit that each example is ranked at, or None for no ranks.
        ceiling: A scalar, or a value for each example. Another class's logit that is above it
            becomes 0. Only for the composite.
        epsilon: A float32 value. A center is divided by `sqrt(max(its square, epsilon))`. With
            None, a center that has no direction is left as it is.
    """

    embeddings: tf.Tensor
    centers: tf.Tensor
    rows: tf.Tensor | None
    labels: tf.Tensor
    thresholds: tf.Tensor | None
    ceiling: tf.Tensor | None
    epsilon: float | None


class Residuals(NamedTuple):
    """What the forward pass leaves for the backward pass.

    Attributes:
        others: As in `Scores`.
        logits: In a layout of the route's own, or empty if they must be computed again.
    """

    others: tf.Tensor
    logits: tf.Tensor


class Scores(NamedTuple):
    """Vectors with a value for each example.

    Attributes:
        others: The log-sum-exp of the logits of all classes but the example's own.
        target: The logit of the example's own class, or 0 if that is not in use.
        ranks: If thresholds were given, the int64 count of other classes whose logit is not below
            the example's threshold. A NaN on either side counts.
    """

    others: tf.Tensor
    target: tf.Tensor
    ranks: tf.Tensor | None = None


class ScoreGradients(NamedTuple):
    """The loss's gradients by `Scores.others` and `Scores.target`."""

    others: tf.Tensor
    target: tf.Tensor


class RowStep(NamedTuple):
    """The scalars of one in-kernel update, which `updates/rules.py` defines."""

    gradient_scale: Any
    l1: Any
    l2: Any
    rate: Any
    decay: Any


def merge(shards: Sequence[Scores]) -> Scores:
    """The scores over all classes, from those over disjoint sets of them."""
    if len(shards) == 1:
        return shards[0]
    fields = (field for field in zip(*shards, strict=True) if field[0] is not None)
    return merge_stacked(*map(tf.stack, fields))


def merge_stacked(others: tf.Tensor, target: tf.Tensor, ranks: tf.Tensor | None = None) -> Scores:
    """The scores over all classes, from matrices with a row for each disjoint set of them."""
    total = None if ranks is None else tf.reduce_sum(ranks, 0)
    return Scores(tf.reduce_logsumexp(others, 0), tf.reduce_sum(target, 0), total)


def or_empty(vector: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    """An optional input of a raw op, which takes an empty vector for None."""
    return tf.zeros([0], dtype) if vector is None else vector
