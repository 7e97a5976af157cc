"""The replicas of a `tf.distribute` strategy, which share a head's classes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

OP = "PartialFC"
_SUPPORTED = (
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)


class Replicas:
    """The replicas of the strategy whose scope is open. All must call `total` or `joined` together.

    Attributes:
        count: Over all workers.
        devices: For the id of each replica in this process, its device. None leaves it open.
    """

    def __init__(self) -> None:
        self.strategy = tf.distribute.get_strategy()
        self.count: int = self.strategy.num_replicas_in_sync
        self.devices: dict[int, str | None] = {0: None}
        self.has_strategy = tf.distribute.has_strategy()
        if not self.has_strategy:
            return
        if not isinstance(self.strategy, _SUPPORTED):
            raise NotImplementedError(
                f"{OP}: {type(self.strategy).__name__} is not supported. Use OneDeviceStrategy, "
                "MirroredStrategy or MultiWorkerMirroredStrategy"
            )
        ids: list[int] = []
        self.strategy.experimental_distribute_values_from_function(
            lambda context: ids.append(context.replica_id_in_sync_group)
        )
        self.devices = dict(zip(ids, self.strategy.extended.worker_devices, strict=True))

    @property
    def are_local(self) -> bool:
        """Whether this process runs them all."""
        return len(self.devices) == self.count

    def running(self) -> int | None:
        """The id of the replica that runs this code, or None if none of several does."""
        found = tf.distribute.get_strategy().num_replicas_in_sync
        if found not in (1, self.count):
            raise RuntimeError(
                f"{OP}: it was made for {self.count} replica(s), but is used with {found}. "
                "Create it in strategy.scope()"
            )
        context = tf.distribute.get_replica_context()
        if self.count == 1:
            return 0
        if context is None or found == 1:
            return None
        return int(tf.get_static_value(context.replica_id_in_sync_group))

    def current(self) -> int:
        """The id of the replica that runs this code."""
        replica = self.running()
        if replica is None:
            raise RuntimeError(
                f"{OP}: its classes are sharded over {self.count} replicas, so use it inside "
                "strategy.run()"
            )
        return replica

    def total(self, x: tf.Tensor) -> tf.Tensor:
        """The sum of every replica's `x`, with no gradient."""
        if self.count == 1:
            return tf.stop_gradient(x)
        if self.are_local:
            return self._combined(x, tf.add_n)
        return tf.distribute.get_replica_context().all_reduce("SUM", tf.stop_gradient(x))

    def joined(self, x: tf.Tensor) -> tf.Tensor:
        """Every replica's `x` along axis 0, with no gradient."""
        if self.count == 1:
            return tf.stop_gradient(x)
        if self.are_local:
            return self._combined(x, lambda parts: tf.concat(parts, 0))
        whole = tf.distribute.get_replica_context().all_gather(tf.stop_gradient(x), 0)
        return tf.ensure_shape(whole, [None, *x.shape[1:]])

    def across(self, action: Callable[[], Any]) -> None:
        """Runs `action` once, outside any replica, as a variable of the strategy needs."""
        context = tf.distribute.get_replica_context()
        if context is None or not tf.distribute.has_strategy():
            action()
        else:
            context.merge_call(lambda _: (action(), ())[1])

    def _combined(self, x: tf.Tensor, combine: Any) -> tf.Tensor:
        # Within one process, plain ops trace faster than collective ones and need no group key.
        whole = tf.distribute.get_replica_context().merge_call(
            lambda strategy, each: combine(list(strategy.experimental_local_results(each))),
            args=(tf.stop_gradient(x),),
        )
        return tf.stop_gradient(whole)
