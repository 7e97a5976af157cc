"""What the shards of a head tell each other in a step. They never send centers."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.head.replicas import Replicas
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.head.scores.class_scores import Scores
from tf_flowext._src.sharding import sharded
from tf_flowext._src.sharding.placement import Placement
from tf_flowext._src.tf_seams.custom_gradients import custom_gradient


class Exchange:
    """The exchange of a head whose caller holds every shard and the whole batch."""

    def each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """Calls `function` for each of the caller's shards."""
        return list(map(function, *columns))

    def joined(self, x: tf.Tensor) -> tf.Tensor:
        """The global batch's values from the caller's, with no gradient."""
        return x

    def gathered(self, x: tf.Tensor) -> tf.Tensor:
        """The global batch's values from the caller's, with the gradient of every caller's loss."""
        return x

    def summed(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """The sum over all shards, from the values of the caller's."""
        return tf.add_n(parts)

    def merged(self, parts: Sequence[Scores]) -> Scores:
        """The scores of the caller's examples over all classes, from those of its shards."""
        return class_scores.merge(parts)


class PlacementExchange(Exchange):
    """The exchange of a job, which has a shard and a copy of the batch on each device."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement

    def each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        return sharded.on_each(self._placement, function, *columns)


class ReplicaExchange(Exchange):
    """The exchange of one of several replicas, each with one shard and a part of the batch."""

    def __init__(self, replicas: Replicas, labels: tf.Tensor) -> None:
        self._replicas, self._id = replicas, replicas.current()
        sizes = replicas.joined(tf.shape(labels, out_type=tf.int64)[:1])
        start = tf.reduce_sum(sizes[: self._id])
        self._examples = slice(start, start + sizes[self._id])

    def joined(self, x: tf.Tensor) -> tf.Tensor:
        return self._replicas.joined(x)

    def gathered(self, x: tf.Tensor) -> tf.Tensor:
        return self._gathered(x, self._examples)

    def summed(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return self._replicas.total(tf.add_n(parts))

    def merged(self, parts: Sequence[Scores]) -> Scores:
        ((others, target, ranks),) = parts
        pairs = self._gathered(tf.stack([others, target])[None], slice(self._id, self._id + 1))
        scores = class_scores.merge_stacked(*tf.unstack(pairs[:, :, self._examples], 2, axis=1))
        if ranks is None:
            return scores
        return scores._replace(ranks=self._replicas.total(ranks)[self._examples])

    def _gathered(self, x: tf.Tensor, own: slice) -> tf.Tensor:
        """Every replica's `x` along axis 0, of which this one's is the part `own`."""

        @custom_gradient
        def gather(part: tf.Tensor) -> Any:
            def gradient(upstream: Any) -> tf.Tensor:
                total = self._replicas.total(tf.convert_to_tensor(upstream))
                return tf.ensure_shape(total[own], x.shape)

            return self._replicas.joined(part), gradient

        return gather(x)
