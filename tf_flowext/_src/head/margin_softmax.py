"""The margin-softmax loss."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.kernels import checks, normalize
from tf_flowext._src.kernels.margins import Margins
from tf_flowext._src.native import dispatch


@dispatch.without_autograph
def margin_softmax_loss(
    embeddings: Any,
    centers: Any,
    labels: Any,
    scale: Any = 64,
    m1: Any = 1,
    m2: Any = 0.5,
    m3: Any = 0,
) -> tf.Tensor:
    """The ArcFace, CosFace or SphereFace loss of each example, fused from end to end.

    It is the softmax cross-entropy of `scale * combined_margin_loss(cosines, labels, m1, m2, m3)`,
    for the cosines between the rows of `embeddings` and of `centers`. Both get true gradients, as
    do `scale` and the margins when they are tensors.

    Args:
        embeddings: Floats of shape `(batch, features)`, of any length.
        centers: Floats of shape `(classes, features)`. One of the two may be in half precision
            and the other in float32.
        labels: int32 or int64, of shape `(batch,)`. A label of -1 gives a loss of 0.
        scale: Positive. Like each margin, it is a scalar or has shape `(batch,)`.
        m1: SphereFace's factor.
        m2: ArcFace's angle, in radians.
        m3: CosFace's offset.

    Returns:
        The losses, of shape `(batch,)`: float64 for float64 inputs, else float32.

    Example:
        >>> loss = margin_softmax_loss([[3.0, 3.0]], tf.eye(2), [0], scale=1, m2=0)
        >>> round(float(loss[0]), 4)
        0.6931
    """
    op = class_scores.OP
    head = Examples(op, embeddings, labels, scale, (m1, m2, m3))
    centers = checks.with_rank(
        op, "centers", checks.tensor(op, "centers", centers, checks.FLOATS), 2
    )
    if checks.compute_dtype(centers.dtype) != head.embeddings.dtype:
        raise TypeError(
            f"{op}: embeddings and centers must both be float64 or neither, "
            f"got {head.input_dtype.name} and {centers.dtype.name}"
        )
    shape = [checks.shape_of(centers)[0], checks.shape_of(head.embeddings)[1]]
    match = f"embeddings {tuple(head.embeddings.shape)}"
    centers = checks.with_shape(op, "centers", centers, shape, match)
    return head.losses(class_scores.of_tensor(head.embeddings, centers, head.labels), shape[0])


class Examples:
    """A checked batch: the light work before and after `class_scores`.

    Attributes:
        embeddings: The normalised embeddings times the scale, in the compute type.
        labels: As int64. Their range is not yet checked.
    """

    def __init__(
        self, op: str, embeddings: Any, labels: Any, scale: Any, margins: tuple[Any, ...]
    ) -> None:
        x = checks.tensor(op, "embeddings", embeddings, checks.FLOATS)
        x = checks.with_rank(op, "embeddings", x, 2)
        batch, features = checks.shape_of(x)
        complaint = f"{op}: embeddings need at least one feature, got shape"
        if x.shape[1] == 0:
            raise ValueError(f"{complaint} {tuple(x.shape)}")
        if x.shape[1] is None:
            x = checks.require(features > 0, x, complaint, tf.shape(x))
        self.input_dtype, dtype = x.dtype, checks.compute_dtype(x.dtype)
        self.labels = checks.labels_for(op, labels, x, "embeddings")
        self._scale = checks.per_example(op, "scale", scale, batch, dtype, positive=True)
        self._margins = Margins.checked(op, margins, batch, dtype)
        self.embeddings = normalize.normalize_rows(x) * self._scale[..., None]

    def losses(
        self,
        scores: class_scores.Scores,
        classes: checks.Size,
        penalize: Callable[[Margins, tf.Tensor], tf.Tensor] = Margins.apply,
    ) -> tf.Tensor:
        """Each example's loss. Under XLA, which cannot raise, a bad label's is NaN."""
        target = self._scale * penalize(self._margins, scores.target / self._scale)
        losses = softplus(scores.others - target)
        losses = tf.where(self.labels < 0, tf.zeros_like(losses), losses)
        bad = checks.out_of_range(self.labels, classes)
        return tf.where(bad, tf.constant(math.nan, losses.dtype), losses)


def softplus(x: tf.Tensor) -> tf.Tensor:
    """`tf.math.softplus` is accurate only to the last place of 1, which loses a small loss."""
    positive = x > 0
    return tf.where(positive, x, tf.zeros_like(x)) + tf.math.log1p(
        tf.exp(tf.where(positive, -x, x))
    )
