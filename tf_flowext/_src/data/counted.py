"""Feeds a job with batches that Python computes from their number, which a variable keeps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.data import feeds
from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.jobs.core import variables
from tf_flowext._src.jobs.core.blob import Blob
from tf_flowext._src.kernels import philox


def generator(seed: int, *labels: int) -> np.random.RandomState:
    """Random numbers for a seed and a purpose. NumPy keeps this kind's the same in every release."""
    words = [word for x in (seed, *labels) for word in divmod(x % 2**64, 2**32)]
    return np.random.RandomState(words)


def whole_batch(op: str, batch_size: Any) -> int:
    """The examples of one call. In the mirrored view, each device gets `batch_size` of them."""
    size, scope = arguments.integer(op, "batch_size", batch_size, 1), tracing.require(op).scope
    return size * len(scope.placement) if scope.is_mirrored else size


class Source:
    """One reader of the job being traced. Only a step that succeeds moves it on.

    Args:
        batch: From the batch's number and the seed, an array for each call of `add` so far.
        seed: None draws one, which a checkpoint then holds beside the position.
        saved_as: The name of the position's variable. The default belongs to this job alone.
    """

    def __init__(
        self,
        op: str,
        batch: Callable[[int, int], Sequence[np.ndarray]],
        seed: Any = None,
        saved_as: str | None = None,
    ) -> None:
        trace = tracing.require_unconditional(op)
        name = saved_as or f"System-Reader-{trace.job}-{op}-{trace.count(op)}"
        self._batch, self._scope = batch, trace.scope
        self._position = position = variables.state(name, (1,), tf.int64).shards[0]
        if seed is None:
            drawn = philox.fresh_key(name) % 2**62
            self._seed = variables.state(f"{name}-seed", (1,), tf.int64, drawn).shards[0]
        else:
            self._seed = [arguments.integer(op, "random_seed", seed)]
        trace.write(op, name, lambda: position.assign_add([1], read_value=False))
        self._slots = feeds.Slots(op, self._next) if trace.graph else None

    def add(self, spec: tf.TensorSpec) -> Blob:
        """The last of the arrays that `batch` now gives, as a blob."""
        if self._slots:
            return feeds.spread(self._slots.add(spec), self._scope)
        with feeds.on_host():
            tensor = self._next()[-1]
        return feeds.spread(tensor, self._scope)

    def _next(self) -> list[tf.Tensor]:
        number, seed = (int(np.asarray(x)[0]) for x in (self._position, self._seed))
        return [tf.constant(array) for array in self._batch(number, seed)]
