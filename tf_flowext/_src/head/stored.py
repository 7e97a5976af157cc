"""The head's stored form: whole arrays, so that any number of replicas can read it.

`.keras` files, `.weights.h5` files and checkpoints all hold these entries:

    version           1
    centers           (classes, features) or (classes, sub_centers, features); empty if unbuilt
    counters          int64: the sampler's key, the training calls, the updates
    norm_statistics   AdaFace's running mean and deviation
    slot_names        the optimizer's slots, as ASCII codes with commas between the names
    slot_0 to slot_2  shaped like the centers, or empty

No setting is among them: those are in the config. A checkpoint asks for its entries before it reads
any, so their names cannot follow the optimizer.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head.replicas import OP
from tf_flowext._src.head.state import State

VERSION = 1
_SLOTS = 3


def entries(state: State) -> Iterator[tuple[str, tf.Tensor]]:
    """One at a time, so that a writer need hold only one whole array."""
    nothing, shard = tf.zeros([0], state.dtype), state.first if state.shards else None
    names, counters = list(state.slots.names), [tf.zeros([], tf.int64)] * 3
    if shard:
        counters = [shard.key, shard.draws, state.slots.of(shard).updates]
    yield "version", tf.constant(VERSION, tf.int64)
    yield "centers", state.table.read_value() if shard else nothing
    yield "counters", tf.stack(counters)
    yield "norm_statistics", shard.norm_statistics.read_value() if shard else nothing
    yield "slot_names", tf.constant(list(",".join(names).encode()), tf.uint8)
    for index in range(_SLOTS):
        yield (
            f"slot_{index}",
            state.slot_table(names[index]).read_value() if names[index:] else nothing,
        )


def restore(state: State, stored: Any) -> None:
    """Takes the entries of a mapping. If they are for another head, it changes nothing."""
    present = list(stored.keys())
    if "version" not in present:
        raise ValueError(f"{OP}: the file holds no such head here, only the entries {present}")
    version = int(np.asarray(stored["version"]))
    if version > VERSION:
        raise ValueError(
            f"{OP}: the file has format {version}, and this tf_flowext reads up to {VERSION}"
        )
    centers = np.asarray(stored["centers"])
    if not centers.size:
        if state.shards:
            raise ValueError(f"{OP}: the file was saved before the head had any centers")
        return
    shape = state.config.centers_shape(state.features or centers.shape[-1])
    if centers.shape != shape:
        raise ValueError(
            f"{OP}: the file has {len(centers)} classes, with centers of shape {centers.shape}; "
            f"this head has {shape[0]} classes, with centers of shape {shape}"
        )
    state.create(shape[-1])
    state.table.assign(centers)
    del centers

    names = [*filter(None, np.asarray(stored["slot_names"]).tobytes().decode().split(","))]
    slots = state.slots
    if not slots.is_claimed:
        slots.keep(names)
    slots.is_restored = True
    # Another kind of optimizer may be training this head. It has no use for these, and a traced
    # step may use slots that the file lacks, so those stay, as new.
    unsaved = [name for name in slots.names if name not in names]
    for index, name in enumerate(names):
        if name in slots.names:
            state.slot_table(name).assign(stored[f"slot_{index}"])
    counters = np.asarray(stored["counters"])
    statistics = state.config.restored_margin_state(np.asarray(stored["norm_statistics"]))
    for shard in state.shards.values():
        own = slots.of(shard)
        with tf_seams.eagerly_on(shard.centers.device):
            for name in unsaved:
                own.variables[name].assign(tf.zeros(shard.centers.shape, state.dtype))
            own.updates.assign(0 if unsaved else counters[2])
            shard.key.assign(counters[0])
            shard.draws.assign(counters[1])
            shard.norm_statistics.assign(tf.constant(statistics, state.dtype))
