"""The centers, or a slot of their optimizer state, as one array over all the replicas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head.replicas import OP, Replicas

RIGHT_LOOP = (
    "Take the step with the head:\n"
    "    def loss():\n"
    "        return tf.reduce_mean(head(backbone(x, training=True), labels, training=True))\n"
    "    head.minimize(optimizer, loss, backbone)"
)


class Table(tf_seams.AsksForHandle):
    """A sharded variable as one array. With several workers, they must all read it together.

    It has what Keras reads from a weight, so that `get_weights` does not depend on the replicas.
    """

    trainable = True
    regularizer = None

    def __init__(
        self,
        replicas: Replicas,
        shape: Sequence[int],
        spans: Sequence[range],
        parts: Sequence[tf.Variable],
    ) -> None:
        self.shape, self.dtype = tf.TensorShape(shape), parts[0].dtype
        self.name, self.path = parts[0].name, getattr(parts[0], "path", None)
        self.stands_for = parts[0]
        # If set, a variable of the strategy holds all the rows, and the parts only follow it.
        self.mirror: tf.Variable | None = None
        self._replicas, self._spans, self._parts = replicas, spans, parts

    @property
    def handle(self) -> tf.Tensor:
        """What a tape asks of a source. An optimizer would sum the gradients of different shards."""
        raise ValueError(
            f"{OP}: the centers are sharded over {self._replicas.count} replicas, so an optimizer "
            f"cannot train them as a weight. {RIGHT_LOOP}"
        )

    def read_value(self) -> tf.Tensor:
        """All the rows, on the host."""
        if self.mirror is not None:
            with tf.device("CPU:0"):
                return tf.identity(self.mirror)
        strategy, values = self._replicas.strategy, [part.read_value() for part in self._parts]
        if not self._replicas.are_local:
            by_id = dict(zip(self._replicas.devices, values, strict=True))
            each = strategy.experimental_distribute_values_from_function(
                lambda context: by_id[context.replica_id_in_sync_group]
            )
            values = [strategy.gather(each, axis=0)]
        with tf.device("CPU:0"):
            return tf.concat(values, 0)

    def numpy(self) -> np.ndarray:
        """All the rows."""
        return self.read_value().numpy()

    def assign(self, value: Any) -> None:
        """Replaces all the rows."""
        value = np.asarray(value, self.dtype.as_numpy_dtype)
        if value.shape != tuple(self.shape):
            raise ValueError(f"{OP}: the centers have shape {tuple(self.shape)}, got {value.shape}")
        if self.mirror is not None:
            self.mirror.assign(value)
        for span, part in zip(self._spans, self._parts, strict=True):
            with tf_seams.eagerly_on(part.device):
                part.assign(value[span.start : span.stop])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)
