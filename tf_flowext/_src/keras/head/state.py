"""The head's variables: for each replica, a span of the centers with its optimizer state.

They are plain variables on the replica's device, which neither a strategy nor Keras manages. A
strategy would sum the gradients of different shards, and a Keras optimizer would touch every row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head import margin_variants
from tf_flowext._src.keras.head.replicas import OP, Replicas
from tf_flowext._src.kernels import philox
from tf_flowext._src.kernels.zeros import zeros
from tf_flowext._src.sharding import layouts
from tf_flowext._src.storage import store

_FIRST_DEVIATION = 0.01


@dataclasses.dataclass(eq=False)
class Shard:
    """One replica's variables. Those after `centers` and `slots` are alike on every replica.

    Attributes:
        slots: The optimizer's state, each shaped like `centers`.
        key: The sampler's.
        draws: The training calls so far, which are the sampler's counter and the warm-up's.
        updates: The updates since the slots were new.
        norm_statistics: AdaFace's running mean and deviation.
    """

    span: range
    centers: tf.Variable
    slots: dict[str, tf.Variable]
    key: tf.Variable
    draws: tf.Variable
    updates: tf.Variable
    norm_statistics: tf.Variable


class State:
    """The shards in this process, by replica id. There are none until the features are known."""

    def __init__(self, classes: int, sub_centers: int, dtype: tf.DType, key: int) -> None:
        self.replicas = Replicas()
        if classes < self.replicas.count:
            raise ValueError(
                f"{OP}: num_classes must be at least the {self.replicas.count} replicas, got {classes}"
            )
        self.dtype, self.shards = dtype, dict[int, Shard]()
        self._leading = (classes, sub_centers) if sub_centers > 1 else (classes,)
        self.has_sub_centers = sub_centers > 1
        self._key = key
        # Those of the last optimizer to take a step. A traced step may still need them.
        self.slots_in_use: Sequence[str] | None = None

    @property
    def first(self) -> Shard:
        """A shard to read the shared variables from."""
        if not self.shards:
            raise ValueError(f"{OP}: it has no centers yet. Call it, or build((None, features))")
        return next(iter(self.shards.values()))

    def shape(self, features: int | None = None) -> tuple[int, ...]:
        """That of all the centers: as they are, or else as they would be with `features`."""
        return (*self._leading, self.first.centers.shape[-1] if self.shards else features or 0)

    def current(self) -> Shard:
        """The shard of the replica that runs this code."""
        return self.shards[self.replicas.current()]

    def create(self, features: int) -> None:
        """Makes the shards, unless they exist. The centers do not depend on the replica count."""
        shape, stream = self.shape(features), philox.Stream(philox.key_of(self._key, "centers"))
        if shape[-1] != features:
            raise ValueError(f"{OP}: the centers have {shape[-1]} features, but got {features}")

        def draw(start: int, count: int) -> tf.Tensor:
            return _FIRST_DEVIATION * stream.normal(start, count, self.dtype)

        def small(value: Any, dtype: tf.DType = tf.int64) -> tf.Variable:
            return tf_seams.plain_variable(tf.identity(tf.constant(value, dtype)))

        for replica, device in self.replicas.devices.items():
            if replica in self.shards:
                continue
            span = layouts.balanced(range(shape[0]), self.replicas.count, replica)
            with tf_seams.eagerly_on(device):
                sizes = (len(span), *shape[1:])
                centers = tf_seams.KerasWeight(zeros(sizes, self.dtype, device), name="centers")
                store.fill(centers, draw, shape, (span, *[None] * len(sizes[1:])))
                statistics = small(margin_variants.FIRST_NORM_STATISTICS, self.dtype)
                counters = (small(self._key), small(0), small(0))
            self.shards[replica] = Shard(span, centers, {}, *counters, statistics)

    def keep_slots(self, names: Sequence[str]) -> None:
        """Frees all other slots. A missing one starts at zero, and so does the count of updates."""
        for shard in self.shards.values():
            shard.slots = {name: shard.slots[name] for name in names if name in shard.slots}
            for name in names:
                if name not in shard.slots:
                    with tf_seams.eagerly_on(shard.centers.device):
                        first = zeros(list(shard.centers.shape), self.dtype, shard.centers.device)
                        shard.slots[name] = tf_seams.plain_variable(first, name=name)
                        shard.updates.assign(0)

    def table(self, slot: str | None = None) -> "Table":
        """The centers, or a slot, over all the shards."""
        shards = self.shards.values()
        parts = [shard.slots[slot] if slot else shard.centers for shard in shards]
        return Table(self.replicas, self.shape(), [shard.span for shard in shards], parts)


class Table:
    """A sharded variable as one array. With several workers, they must all read it together."""

    def __init__(
        self,
        replicas: Replicas,
        shape: Sequence[int],
        spans: Sequence[range],
        parts: Sequence[tf.Variable],
    ) -> None:
        self.shape, self.dtype = tf.TensorShape(shape), parts[0].dtype
        self._replicas, self._spans, self._parts = replicas, spans, parts

    def read_value(self) -> tf.Tensor:
        """All the rows, on the host."""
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
        for span, part in zip(self._spans, self._parts, strict=True):
            with tf_seams.eagerly_on(part.device):
                part.assign(value[span.start : span.stop])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)
