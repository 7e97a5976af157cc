"""The base class and helpers of the layers, on Keras 2 and 3 alike."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import keras
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.kernels import checks
from tf_flowext._src.native import dispatch

IS_KERAS_3 = int(keras.__version__.partition(".")[0]) >= 3
# Saved models name each class by this package and its own name, so neither may change.
registered = keras.saving.register_keras_serializable("tf_flowext")

_Method = TypeVar("_Method", bound=Callable[..., Any])
_FAMILIES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def without_autograph(method: _Method) -> _Method:
    """Keeps autograph out of a `call`, whose signature Keras must still be able to read."""
    wrapper: Any = dispatch.without_autograph(method)
    wrapper.__signature__ = inspect.signature(method)
    return wrapper


class Layer(keras.layers.Layer):
    """A layer whose config holds the attributes that `settings` names."""

    settings: ClassVar[tuple[str, ...]] = ()

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name in self.settings:
            value, family = getattr(self, name), _FAMILIES.get(name.rpartition("_")[2])
            config[name] = value if family is None or value is None else family.serialize(value)
        return config

    def _add_exact(self, name: str, shape: tuple[int, ...], initializer: Any, **rest: Any) -> Any:
        """Adds a weight that mixed precision does not narrow when it is read."""
        rest["autocast" if IS_KERAS_3 else "experimental_autocast"] = False
        return self.add_weight(name=name, shape=shape, initializer=initializer, **rest)

    def _add_state(self, name: str, shape: tuple[int, ...], initializer: Any, dtype: Any) -> Any:
        """Adds a weight that `call` assigns. Replicas average floats, and keep their own integers."""
        dtype = tf.as_dtype(dtype)
        mean = "mean" if IS_KERAS_3 else tf.VariableAggregation.MEAN
        # By default nothing is aggregated, for which Keras 3.6 has no name.
        rest = {"aggregation": mean} if dtype.is_floating else {}
        return self._add_exact(name, shape, initializer, dtype=dtype.name, trainable=False, **rest)

    def _feature_axis(self, shape: Any, axis: int, min_rank: int) -> tuple[int, int]:
        """Returns the checked, non-negative `axis` of the features, and its size."""
        op, sizes = type(self).__name__, tuple(shape)
        if len(sizes) < min_rank:
            raise ValueError(f"{op}: inputs must have rank {min_rank} or more, got shape {sizes}")
        axis = arguments.axis(op, "axis", axis, len(sizes))
        if axis == 0 or sizes[axis] is None:
            raise ValueError(
                f"{op}: axis {axis} of shape {sizes} must have a known size, and not be the batch"
            )
        return axis, sizes[axis]


class _MaskReader(keras.layers.Layer):
    """A layer that returns its input's mask, because Keras hands a mask only to a layer."""

    @without_autograph
    def call(self, x: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.constant(True) if mask is None else tf.cast(mask, tf.bool)

    def compute_mask(self, *_: Any, **__: Any) -> None:
        return None


def mask_of(x: tf.Tensor) -> tf.Tensor:
    """Returns which vectors of `x` Keras's mask keeps, as from an `Embedding` with `mask_zero`."""
    everything = tf.ones(tf.shape(x)[:-1], tf.bool)
    if (x.shape.rank or 0) < 3:
        return everything
    return everything & _MaskReader(name="mask_reader", autocast=False)(x)


def example_weights(op: str, sample_weight: Any, labels: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Returns a weight for each label, and 0 for the label -1.

    `sample_weight` has one weight for each label, one for each sequence, or one for all.
    """
    weights = tf.cast(sample_weight, dtype)
    while (weights.shape.rank or 0) > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    rank = min(
        labels.shape.rank if weights.shape.rank is None else weights.shape.rank, labels.shape.rank
    )
    weights = checks.with_shape(
        op, "sample_weight", weights, checks.shape_of(labels)[:rank], "the labels"
    )
    weights = weights[(..., *[None] * (labels.shape.rank - rank))]
    return tf.where(tf.equal(labels, -1), tf.zeros([], dtype), weights)


def starting_at(value: Any) -> Callable[..., tf.Tensor]:
    """Returns an initializer that gives the array `value`."""
    return lambda shape, dtype=None: tf.constant(value, dtype, shape)


def random_words(state: Any) -> tf.Tensor:
    """Returns the `(key, call)` in the weight `state`, offset so that no replicas share a stream."""
    context = tf.distribute.get_replica_context()
    replica = tf.cast(context.replica_id_in_sync_group if context else 0, tf.int64)
    return tf.convert_to_tensor(state) + replica * tf.constant([0, 1 << 40], tf.int64)


def shapes_of(input_shape: Any) -> list[Any]:
    """Returns what `build` gets, for one input or for a list of them, as a list of shapes."""
    if isinstance(input_shape, tf.TensorShape) or not any(map(arguments.is_sequence, input_shape)):
        return [input_shape]
    return list(input_shape)
