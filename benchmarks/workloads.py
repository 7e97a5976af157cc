"""What `make bench` runs, against whom, and the goal of each."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks import data_steps, face_steps, head_chain, head_steps, job_steps, kernel_steps
from benchmarks.turns import Contestant

OURS = "tf_flowext"
# A yardstick of this name is held to its workload's goals too.
IN_KERAS = "`PartialFCModel`"


class Goal(NamedTuple):
    """tf_flowext should take at most `share` of the time of the fastest of `against`."""

    against: Sequence[Contestant]
    share: float


@dataclasses.dataclass(frozen=True)
class Workload:
    """A step, and the ways to take it.

    Attributes:
        peers: Other libraries.
        yardsticks: Floors, and other routes through tf_flowext.
        megabytes: The goal for tf_flowext's peak memory.
        is_cold: Whether it times the build and the first step, not later steps.
    """

    title: str
    ours: Contestant
    peers: Sequence[Contestant]
    yardsticks: Sequence[Contestant]
    goals: Sequence[Goal]
    megabytes: int | None = None
    is_cold: bool = False


def _flow(make: Callable[[], Any], name: str = OURS, one_dnn: bool | None = None) -> Contestant:
    return Contestant(name, make, "tf_flowext", one_dnn)


def _in_four_ways(name: str, make: Callable[..., Any], framework: str) -> list[Contestant]:
    """With and without XLA, and with and without oneDNN."""
    suffixes = {(1, 1): ", XLA, oneDNN", (1, 0): ", XLA", (0, 1): ", oneDNN", (0, 0): ""}
    return [
        Contestant(name + suffix, partial(make, xla=bool(xla)), framework, bool(one_dnn))
        for (xla, one_dnn), suffix in suffixes.items()
    ]


def _pytorch(make: Callable[[], Any], suffix: str = "") -> Contestant:
    return Contestant("PyTorch" + suffix, make, "torch")


def _job(work: head_steps.Workload, name: str = OURS) -> Contestant:
    return _flow(partial(head_steps.flow_job, work, "native"), name)


def _head(
    title: str,
    work: head_steps.Workload,
    *,
    faster: float | None = None,
    of_floor: float | None = None,
    megabytes: int | None = None,
) -> Workload:
    peers = _in_four_ways("Keras", partial(head_steps.keras_ops, work), "keras")
    peers.append(_pytorch(partial(head_steps.pytorch, work, False)))
    if work.sampled < work.classes:
        peers.append(_pytorch(partial(head_steps.pytorch, work, True), ", row updates"))
    yardsticks = [Contestant("Floor", partial(head_steps.floor, work), "numpy")]
    goals = [Goal(peers, 1 / faster)] if faster else []
    goals += [Goal(yardsticks[:1], of_floor)] if of_floor else []
    if faster:
        yardsticks += [
            _flow(partial(head_steps.keras_model, work, False), IN_KERAS),
            _flow(partial(head_steps.keras_model, work, True), f"{IN_KERAS}, with accuracy"),
            _flow(partial(head_steps.flow_job, work, "tensorflow"), "A job, in stock ops"),
        ]
    return Workload(f"Head, {title}", _job(work), peers, yardsticks, goals, megabytes)


def _beside(title: str, ours: Contestant, other: Contestant, share: float) -> Workload:
    return Workload(title, ours, [], [other], [Goal([other], share)])


def _chain(title: str, work: head_steps.Workload) -> Workload:
    ours = _flow(partial(head_chain.flow_chain, work))
    return _beside(f"Head spelt out, {title}", ours, _job(work, "`layers.partial_fc`"), 1.15)


def _causal_softmax() -> Workload:
    peers = _in_four_ways("TensorFlow", kernel_steps.causal_softmax, "tensorflow")
    peers.append(_pytorch(kernel_steps.causal_softmax_in_pytorch))
    ours = _flow(partial(kernel_steps.causal_softmax, ours=True))
    return Workload("Causal softmax with dropout", ours, peers, [], [Goal(peers, 1 / 2.5)])


def _one_pass(title: str, make: Callable[..., Any], shape: tuple[int, ...]) -> Workload:
    floor = _in_four_ways("`x * 2`", partial(kernel_steps.doubling, shape), "tensorflow")
    ours, peers = _flow(partial(make, ours=True)), _in_four_ways("TensorFlow", make, "tensorflow")
    return Workload(title, ours, peers, floor, [Goal(floor, 1.1)])


def _network(title: str, work: job_steps.Workload, share: float, is_cold: bool = False) -> Workload:
    keras = _in_four_ways("Keras", partial(job_steps.keras_model, work), "keras")
    peers = [*keras, _pytorch(partial(job_steps.torch_model, work))]
    if work.widths:
        peers.append(_pytorch(partial(job_steps.torch_model, work, True), ", channels last"))
    # The convolutions are TensorFlow's own, so a job gets oneDNN as Keras does.
    ours = _flow(partial(job_steps.flow_job, work), one_dnn=True if work.widths else None)
    return Workload(title, ours, peers, [], [Goal(keras, share)], is_cold=is_cold)


def _recordio() -> Workload:
    floors = [
        Contestant(f"Decoding from memory, {way}", partial(data_steps.from_memory, x), "tensorflow")
        for way, x in (("by the image", False), ("by the batch", True))
    ]
    peers = [_pytorch(data_steps.data_loader, " `DataLoader`")]
    goals = [Goal(floors, 1 / 0.8), Goal(peers, 1 / 1.5)]
    return Workload(
        "Shuffled RecordIO to batches", _flow(data_steps.shuffled), peers, floors, goals
    )


def _whole_step(title: str, work: face_steps.Workload) -> Workload:
    # Where classes are sampled, updating only their rows is PyTorch at its best.
    step = partial(face_steps.pytorch, work, by_rows=work.head.sample_rate < 1)
    peers = [
        _pytorch(partial(step, channels_last=False)),
        _pytorch(partial(step, channels_last=True), ", channels last"),
    ]
    ours = _flow(partial(face_steps.keras_model, work), one_dnn=True)
    return Workload(f"Whole step, {title}", ours, peers, [], [Goal(peers, 1)])


_ALL, _SAMPLED = head_steps.Workload(100_000, 1), head_steps.Workload(1_000_000, 0.1)
_varied = partial(dataclasses.replace, _ALL)

WORKLOADS = {
    "head": _head("100,000 classes", _ALL, faster=2.2, of_floor=1.25),
    "sampled": _head("10% of 1,000,000 classes", _SAMPLED, faster=7, megabytes=4900),
    "4m": _beside(
        "Head, 2.5% of 4,000,000 classes",
        _job(head_steps.Workload(4_000_000, 0.025)),
        _job(_SAMPLED, "10% of 1,000,000"),
        1.2,
    ),
    "batch512": _head("batch 512", _varied(batch=512), of_floor=1.4),
    "batch1024": _head("batch 1,024", _varied(batch=1024), of_floor=1.4),
    "features128": _head("128 features", _varied(features=128), of_floor=1.4),
    "adam": _head("Adam", _varied(adam=True), of_floor=1.4),
    "chain": _chain("100,000 classes", _ALL),
    "sampled-chain": _chain("10% of 1,000,000 classes", _SAMPLED),
    "causal": _causal_softmax(),
    "tril": _one_pass("`fused_scale_tril`", kernel_steps.scale_tril, kernel_steps.ATTENTION),
    "margin": _one_pass("`combined_margin_loss`", kernel_steps.margin, kernel_steps.COSINES),
    "recordio": _recordio(),
    "tiny": _network("Tiny train job", job_steps.TINY, 0.45),
    "convnet": _network("Convnet step", job_steps.CONVNET, 0.85),
    "resnet": _network("ResNet-50, build and first step", job_steps.RESNET50, 1, is_cold=True),
    "r18": _whole_step("r18 and 100,000 classes", face_steps.R18),
    "mbf": _whole_step("mbf and 10% of 1,000,000 classes", face_steps.MBF),
}
