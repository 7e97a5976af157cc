"""A margin-softmax head for few enough classes that all cosines fit in memory."""

from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.keras import base
from tf_flowext._src.kernels import checks
from tf_flowext._src.kernels.combined_margin_loss import combined_margin_loss
from tf_flowext._src.kernels.normalize import normalize_rows


@base.registered
class CosineDense(base.Layer):
    """The cosine between each input vector and each of `units` learned centers.

    The weight `centers` has shape `(units, features)`. Under mixed precision the result stays
    float32, because a loss multiplies its rounding error by the scale.
    """

    settings = ("units", "centers_initializer", "centers_regularizer", "centers_constraint")

    def __init__(
        self,
        units: int,
        centers_initializer: Any = "glorot_uniform",
        centers_regularizer: Any = None,
        centers_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = arguments.integer("CosineDense", "units", units, minimum=1)
        self.centers_initializer = keras.initializers.get(centers_initializer)
        self.centers_regularizer = keras.regularizers.get(centers_regularizer)
        self.centers_constraint = keras.constraints.get(centers_constraint)
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        _, features = self._feature_axis(input_shape, -1, min_rank=2)
        self.input_spec = keras.layers.InputSpec(min_ndim=2, axes={-1: features})
        self.centers = self._add_exact(
            "centers",
            (self.units, features),
            self.centers_initializer,
            regularizer=self.centers_regularizer,
            constraint=self.centers_constraint,
        )
        self.built = True

    @base.without_autograph
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = checks.tensor("CosineDense", "inputs", inputs, checks.FLOATS)
        rows = normalize_rows(tf.reshape(x, [-1, self.centers.shape[1]]))
        centers = normalize_rows(tf.convert_to_tensor(self.centers))
        cosines = tf.cast(tf.matmul(rows, centers, transpose_b=True), self.variable_dtype)
        return tf.reshape(cosines, [*checks.shape_of(x)[:-1], self.units])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*input_shape[:-1], self.units)

    def compute_output_spec(self, inputs: Any) -> Any:
        """For Keras 3, which would take the cosines to be in half precision."""
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.variable_dtype)


@base.registered
class CombinedMarginLoss(keras.losses.Loss):
    """Softmax cross-entropy of `scale` times the cosines, with a margin on each label's cosine.

    That cosine `c` becomes `cos(m1 * acos(c) + m2) - m3`, as in `ops.combined_margin_loss`. The
    defaults are ArcFace's. `y_true` holds class numbers, and a label of -1 has a loss of zero.
    """

    def __init__(
        self,
        scale: float = 64,
        m1: float = 1,
        m2: float = 0.5,
        m3: float = 0,
        name: str = "combined_margin_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        op = "CombinedMarginLoss"
        self.scale = arguments.number(op, "scale", scale, "(0, inf)")
        self.m1 = arguments.number(op, "m1", m1)
        self.m2 = arguments.number(op, "m2", m2)
        self.m3 = arguments.number(op, "m3", m3)

    @base.without_autograph
    def call(self, y_true: Any, y_pred: Any) -> tf.Tensor:
        op = "CombinedMarginLoss"
        cosines = checks.tensor(op, "y_pred", y_pred, checks.FLOATS)
        cosines = tf.cast(cosines, checks.compute_dtype(cosines.dtype))
        if (cosines.shape.rank or 0) < 2:
            raise ValueError(f"{op}: y_pred must have rank 2 or more, got shape {cosines.shape}")
        *leading, classes = checks.shape_of(cosines)
        labels = tf.reshape(_labels(op, y_true, cosines), [-1])
        rows = tf.reshape(cosines, [-1, classes])
        logits = self.scale * combined_margin_loss(rows, labels, self.m1, self.m2, self.m3)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
        return tf.reshape(tf.where(tf.equal(labels, -1), tf.zeros_like(losses), losses), leading)

    def get_config(self) -> dict[str, Any]:
        own = {"scale": self.scale, "m1": self.m1, "m2": self.m2, "m3": self.m3}
        return super().get_config() | own


def _labels(op: str, y_true: Any, cosines: tf.Tensor) -> tf.Tensor:
    """Keras hands over labels as floats, and often with a last axis of size 1."""
    given = tf.convert_to_tensor(y_true)
    if given.shape.rank == cosines.shape.rank and given.shape[-1] in (1, None):
        given = tf.squeeze(given, -1)
    match = f"y_pred {tuple(cosines.shape)} with one class number for each example"
    given = checks.with_shape(op, "y_true", given, checks.shape_of(cosines)[:-1], match)
    labels = tf.cast(given, tf.int64)
    are_whole = tf.reduce_all(tf.equal(tf.cast(labels, given.dtype), given))
    return checks.require(are_whole, labels, f"{op}: y_true must hold whole numbers, got", given)
