"""What `job.explain()` gives."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.base.tables import table
from tf_flowext._src.jobs.fusion.rewriting import Fusion
from tf_flowext._src.jobs.run.stepping import Delivery
from tf_flowext._src.sharding import layouts, notes, traffic
from tf_flowext._src.sharding.layouts import Dims, Layout
from tf_flowext._src.sharding.placement import Placement
from tf_flowext._src.sharding.traffic import COLLECTIVE, Transfer
from tf_flowext._src.storage.store import Variable


@dataclasses.dataclass(frozen=True)
class Held:
    """Where a variable or a result lies.

    Attributes:
        layout: Such as `"S(0)"` for split on axis 0, `"B"` for copied and `"P"` for a partial sum.
        bytes: For each rank, the size of its part. An axis of run-time size counts as 0.
    """

    name: str
    shape: Dims
    dtype: tf.DType
    placement: str
    layout: str
    bytes: dict[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """One step of a job, as it was traced. Printing it gives tables.

    Attributes:
        variables: By name, with the optimizer's state.
        transfers: Every tensor that passes between two ranks, forward, backward or for the update.
        devices: The TensorFlow device of each rank.
        acceleration: What XLA or TF-TRT does with the step, or None if neither was asked for.
        fusions: For each margin-softmax head that the job spells out, whether it is fused and why.
    """

    job: str
    variables: dict[str, Held]
    results: list[Held]
    transfers: list[Transfer]
    devices: dict[str, str]
    acceleration: str | None
    fusions: list[Fusion]

    def stored(self, rank: str) -> int:
        """The bytes of variables that a rank, such as `"cpu 0:1"`, holds."""
        return sum(held.bytes.get(rank, 0) for held in self.variables.values())

    def sent(self, rank: str) -> int:
        """The bytes that a rank sends in a step, leaving out those of run-time size."""
        return sum(t.bytes or 0 for t in self.transfers if t.source == rank)

    def received(self, rank: str) -> int:
        """The bytes that a rank receives in a step, leaving out those of run-time size."""
        ends = ((rank, COLLECTIVE), *((source, rank) for source in self.devices))
        return sum(t.bytes or 0 for t in self.transfers if (t.source, t.target) in ends)

    def __repr__(self) -> str:
        columns = ("shape", "dtype", "placement", "layout", "bytes on a rank")
        ranks = [
            (rank, device, self.stored(rank), self.sent(rank), self.received(rank))
            for rank, device in self.devices.items()
        ]
        tables = [
            table(("variable", *columns), map(_held_row, self.variables.values())),
            table(("result", *columns), map(_held_row, self.results)),
            table(("transfers for", "pass", "largest", "count", "bytes"), self._transfer_rows()),
            table(("rank", "device", "stores", "sends", "receives"), ranks),
        ]
        remarks = [self.acceleration, "\n".join(map(str, self.fusions))]
        return "\n\n".join([f"job {self.job!r}", *filter(None, [*remarks, *tables])])

    def _transfer_rows(self) -> Iterable[Sequence[Any]]:
        groups = collections.defaultdict(list)
        for transfer in self.transfers:
            groups[transfer.cause, transfer.is_backward].append(transfer)
        for (cause, is_backward), group in groups.items():
            largest = max(group, key=lambda t: math.inf if t.bytes is None else t.bytes)
            total = sum(t.bytes or 0 for t in group)
            size = f"over {total:,}" if largest.bytes is None else total
            shape = f"{largest.dtype.name} {largest.shape}"
            yield cause, "backward" if is_backward else "forward", shape, len(group), size


def explained(
    job: str,
    function: Any,
    noted: list[notes.Note],
    variables: Iterable[Variable],
    delivery: Delivery,
    accelerator: Any,
) -> Explanation:
    """From a job's concrete `function`. Of the session's `variables`, it keeps those in use."""
    captured = set(map(id, function.captured_inputs))
    used = [v for v in variables if any(id(shard.handle) in captured for shard in v.shards)]
    results = delivery.returned
    return Explanation(
        job,
        {v.name: _held(v.name, v.shape, v.dtype, v.placement, v.layout) for v in used},
        [_held(str(i), x.dims, x.dtype, x.placement, x.layout) for i, x in enumerate(results)],
        traffic.transfers(function.graph, noted),
        {note.name: note.device for note in noted if isinstance(note, notes.Rank)},
        accelerator and str(accelerator),
        list(delivery.fusions),
    )


def _held(name: str, dims: Dims, dtype: tf.DType, where: Placement, layout: Layout) -> Held:
    shapes = (layouts.box_dims(dims, box) for box in where.boxes(dims, layout))
    sizes = (math.prod(size or 0 for size in shape) * dtype.size for shape in shapes)
    by_rank = dict(zip(where.names, sizes, strict=True))
    return Held(name, tuple(dims), dtype, str(where), layouts.describe(layout), by_rank)


def _held_row(held: Held) -> Sequence[Any]:
    size = "varies" if None in held.shape else max(held.bytes.values())
    return held.name, held.shape, held.dtype.name, held.placement, held.layout, size
