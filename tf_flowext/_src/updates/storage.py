"""Reads and writes the part of a variable that a gradient covers: all of it, or some rows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.kernels import philox
from tf_flowext._src.tf_seams.custom_gradients import custom_gradient
from tf_flowext._src.updates import rounding


class Gradient(NamedTuple):
    """A gradient for the distinct `rows` of a variable, or for all of it if `rows` is None."""

    values: tf.Tensor
    rows: tf.Tensor | None = None

    @classmethod
    def summing(cls, slices: tf.IndexedSlices) -> "Gradient":
        """From slices that may repeat a row."""
        rows, places = tf.unique(tf.cast(slices.indices, tf.int64))
        return cls(tf.math.unsorted_segment_sum(slices.values, places, tf.shape(rows)[0]), rows)


def scaled(table: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """`table` times a constant. Unlike `tf.multiply`, it leaves a gradient of rows as rows."""

    @custom_gradient
    def scale(x: tf.Tensor) -> Any:
        return x * factor, lambda dy: tf.math.scalar_mul(factor, dy)

    return scale(table) if table.dtype.is_floating else table * factor


def unwrapped(variable: Any) -> tf.Variable:
    """The `tf.Variable` that stores a variable of Keras 3, or `variable` if it is one itself."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def path_of(variable: Any) -> str:
    """A name such as `"dense/kernel"`, for a variable of TensorFlow or of either Keras."""
    return getattr(variable, "path", variable.name).removesuffix(":0")


def read(variable: tf.Variable, rows: tf.Tensor | None) -> tf.Tensor:
    """Some rows, or all. Neither copies the variable."""
    # `sparse_read` would put the variable in the mode that `write` describes.
    whole = variable.read_value()
    return whole if rows is None else tf.gather(whole, rows)


def write(
    variable: tf.Variable,
    rows: tf.Tensor | None,
    values: tf.Tensor,
    stream: philox.Stream | None = None,
) -> None:
    """Replaces some rows, or all. With a `stream`, a bfloat16 variable rounds stochastically."""
    values = rounding.to_dtype(values, variable.dtype, stream)
    if rows is None:
        variable.assign(values, read_value=False)
    else:
        tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=values)
        share_reads(variable)


def share_reads(variable: tf.Variable) -> None:
    """Call this after a row-wise write, which makes every later read copy the whole variable.

    Without that mode, a row-wise write still copies if, and only if, a reader holds the buffer.
    """
    if not tf_seams.compiling_with_xla():
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


@contextlib.contextmanager
def undone_unless(condition: Callable[[], tf.Tensor], variables: Iterable[Any]) -> Iterator[None]:
    """Gives `variables` their values back after the block, unless the boolean `condition()` holds.

    It is for XLA, which fuses the choice into each update. In a replica it acts on that replica's copy.
    """
    stored = [unwrapped(variable) for variable in variables]

    def values() -> list[tf.Tensor]:
        return [
            tf.raw_ops.ReadVariableOp(resource=each.handle, dtype=each.dtype) for each in stored
        ]

    before = values()
    yield
    holds = condition()
    for variable, old, new in zip(stored, before, values(), strict=True):
        tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.where(holds, new, old))
