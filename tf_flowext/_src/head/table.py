"""The centers, or a slot of their optimizer state, as one array over all the replicas."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head.replicas import OP, Replicas
from tf_flowext._src.storage import chunks
from tf_flowext._src.updates import storage

# The most that moves at once between a table and a file or another worker.
BLOCK_BYTES = 1 << 23
# The bytes of a table that move between two trims of the heap.
TRIM_BYTES = 1 << 25

MINIMIZE_HINT = (
    "Take the step with the head:\n"
    "    def loss():\n"
    "        return tf.reduce_mean(head(backbone(x, training=True), labels, training=True))\n"
    "    head.minimize(optimizer, loss, backbone)"
)


def blocks(rows: int, block_rows: int) -> list[range]:
    """Returns consecutive spans of `block_rows` that cover `rows`. The last may be shorter."""
    return [range(start, min(start + block_rows, rows)) for start in range(0, rows, block_rows)]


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
        """Raises when a tape asks for it, since an optimizer would sum different shards' gradients."""
        raise ValueError(
            f"{OP}: the centers are sharded over {self._replicas.count} replicas, so an optimizer "
            f"cannot train them as a weight. {MINIMIZE_HINT}"
        )

    @property
    def block_rows(self) -> int:
        """The number of rows that fit in `BLOCK_BYTES`, but at least one."""
        return max(BLOCK_BYTES // self._row_bytes, 1)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.size

    def rows(self, span: range) -> tf.Tensor:
        """Reads the rows of `span` to the host. No device holds more than those and its shard."""
        self._trim_heap(span)
        if self.mirror is not None:
            value = self.mirror[span.start : span.stop]
        elif self._replicas.are_local:
            pieces = [_read(part, held, span) for held, part in self._holders(span)]
            with tf.device("CPU:0"):
                value = tf.concat(pieces, 0)
        else:
            value = self._from_all_workers(span)
        with tf.device("CPU:0"):
            return tf.identity(value)

    def read_value(self) -> tf.Tensor:
        """Reads all the rows into a tensor on the host."""
        if self._replicas.are_local or self.mirror is not None:
            return self.rows(range(self.shape[0]))
        pieces = [self.rows(span) for span in blocks(self.shape[0], self.block_rows)]
        with tf.device("CPU:0"):
            return tf.concat(pieces, 0)

    def numpy(self) -> np.ndarray:
        """Reads all the rows into a NumPy array, a block at a time."""
        whole = np.empty(self.shape, self.dtype.as_numpy_dtype)
        for span in blocks(self.shape[0], self.block_rows):
            whole[span.start : span.stop] = self.rows(span).numpy()
        return whole

    def assign(self, value: Any) -> None:
        """Replaces all the rows."""
        whole = np.asarray(value)
        if whole.shape != tuple(self.shape):
            raise ValueError(f"{OP}: the centers have shape {tuple(self.shape)}, got {whole.shape}")
        self.load(self.block_rows, lambda span: whole[span.start : span.stop])

    def clear(self) -> None:
        """Sets all the rows to zero."""
        self.load(self.block_rows, lambda span: np.zeros((len(span), *self.shape[1:]), np.float32))

    def load(self, block_rows: int, read: Callable[[range], np.ndarray]) -> None:
        """Replaces the rows in place, asking `read` only for the blocks that this process holds."""
        dtype = self.dtype.as_numpy_dtype
        whole = None if self.mirror is None else np.empty(self.shape, dtype)
        for span in blocks(self.shape[0], block_rows):
            if not (holders := self._holders(span)) and whole is None:
                continue
            self._trim_heap(span)
            block = read(span)
            if whole is not None:
                whole[span.start : span.stop] = block
            for held, part in holders:
                rows, shared = _shared(held, span), _shared(span, held)
                with tf_seams.eagerly_on(part.device):
                    tf.raw_ops.ResourceStridedSliceAssign(
                        ref=part.handle,
                        begin=tf.constant([rows.start], tf.int64),
                        end=tf.constant([rows.stop], tf.int64),
                        strides=tf.constant([1], tf.int64),
                        value=np.ascontiguousarray(block[shared], dtype),
                    )
                    storage.share_reads(part)
        if self.mirror is not None:
            self.mirror.assign(whole)

    def _trim_heap(self, span: range) -> None:
        """Returns freed memory to the system, if `span` crosses a multiple of `TRIM_BYTES`.

        Without oneDNN, tensors come straight from glibc, which can keep each freed block resident
        and reuse none. A pass over the table would then cost as much memory as the table.
        """
        start, stop = (row * self._row_bytes // TRIM_BYTES for row in (span.start, span.stop))
        if sys.platform == "linux" and start != stop:
            ctypes.CDLL(None).malloc_trim(0)

    def _holders(self, span: range) -> list[tuple[range, tf.Variable]]:
        """Returns the span and the variable of each part in this process that overlaps `span`."""
        pairs = zip(self._spans, self._parts, strict=True)
        return [(held, part) for held, part in pairs if chunks.overlap((held,), (span,))]

    def _from_all_workers(self, span: range) -> tf.Tensor:
        # Not every collective takes bfloat16. Adding -0 changes no number, not even a zero's sign.
        dtype, each = tf.float64 if self.dtype == tf.float64 else tf.float32, {}
        for replica, held, part in zip(
            self._replicas.devices, self._spans, self._parts, strict=True
        ):
            with tf.device(part.device):
                own = tf.cast(_read(part, held, span), dtype)
                place = _shared(span, held)
                ends = [[place.start, len(span) - place.stop], *[[0, 0]] * (self.shape.rank - 1)]
                each[replica] = tf.pad(own, ends, constant_values=-tf.zeros([], dtype))
        strategy = self._replicas.strategy
        values = strategy.experimental_distribute_values_from_function(
            lambda context: each[context.replica_id_in_sync_group]
        )
        return tf.cast(strategy.reduce("SUM", values, axis=None), self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)


def _shared(outer: range, other: range) -> slice:
    """Returns the rows of `outer` that are also in `other`, counted from the start of `outer`."""
    start, stop = (min(max(end - outer.start, 0), len(outer)) for end in (other.start, other.stop))
    return slice(start, stop)


def _read(part: tf.Variable, held: range, span: range) -> tf.Tensor:
    """Reads the rows of `span` that `part` holds, on its device."""
    with tf.device(part.device):
        return part.read_value()[_shared(held, span)]
