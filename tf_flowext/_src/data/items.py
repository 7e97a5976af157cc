"""Computes on each item of a batch, in parallel, where the items differ in size."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import devices
from tf_flowext._src.data import faults, pixels
from tf_flowext._src.native import dispatch

# Tensors whose first axis counts the items. "data" holds the items, and "origin" names them.
Columns = Mapping[str, tf.Tensor]
# From an item's value so far, and its entry of each column, to its next value.
Step = Callable[[tf.Tensor, Columns], Any]
# Threads within one batch idle at its ends, and cost a hand-over for each item.
_BATCHES_AT_ONCE = 4


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Says that the items are image files. `what` starts the complaint about a corrupt one."""

    op: str
    what: str
    color_space: str


def for_each_batch(
    batches: tf.data.Dataset, compute: Callable[..., tf.data.Dataset]
) -> tf.data.Dataset:
    """`flat_map`, on several batches at once, where `compute` gives one element for each."""
    return batches.interleave(compute, _BATCHES_AT_ONCE, 1, _BATCHES_AT_ONCE, deterministic=True)


def computed(
    columns: Columns,
    decoding: Decoding | None,
    steps: Sequence[Step],
    describe: faults.Describe,
    beside_others: bool = False,
) -> tf.data.Dataset:
    """A dataset of one element: each step's results for all items, padded with zeros.

    Args:
        beside_others: Whether this is one of the batches that `for_each_batch` computes at once.
    """
    count = tf.size(columns["origin"], tf.int64)
    share = math.ceil(devices.thread_count() / (_BATCHES_AT_ONCE if beside_others else 1))
    threads = share if share > 1 else None

    @dispatch.without_autograph
    def load(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        data = columns["data"][index]
        return index, pixels.decode(data, decoding.color_space) if decoding else data

    @dispatch.without_autograph
    def finish(index: tf.Tensor, value: tf.Tensor) -> Any:
        row = {name: column[index] for name, column in columns.items() if name != "data"}
        return index, tuple(step(value, row) for step in steps)

    @dispatch.without_autograph
    def checked(indices: tf.Tensor, results: Any) -> Any:
        def message() -> tf.Tensor:
            assert decoding
            index = faults.first(tf.concat([indices, [-1]], 0) != tf.range(arrived + 1))
            where = describe(columns["origin"][index])
            cause = f": {decoding.what} is not a whole JPEG, PNG, BMP or GIF image"
            return faults.text(decoding.op, ": ", where, cause)

        arrived = tf.size(indices, tf.int64)
        return faults.unless(arrived == count, results, message) if decoding else results

    # A decoder's own error cannot name the record. So it is dropped, and then the gap is named.
    loaded = tf.data.Dataset.range(count).map(load, threads)
    results = (loaded.ignore_errors() if decoding else loaded).map(finish, threads)
    specs = results.element_spec
    is_regular = all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(specs))
    batch = (results.batch if is_regular else results.padded_batch)(tf.maximum(count, 1))
    nothing = tf.nest.map_structure(
        lambda spec: tf.zeros([0, *(size or 0 for size in spec.shape)], spec.dtype), specs
    )
    return batch.concatenate(tf.data.Dataset.from_tensors(nothing)).take(1).map(checked)
