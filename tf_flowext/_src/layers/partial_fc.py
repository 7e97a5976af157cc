"""The Partial FC head."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import arguments, notices
from tf_flowext._src.head.margin_softmax import Examples
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.jobs.core import blob, distribute, operands, randomness
from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.jobs.core.apply import Value, public
from tf_flowext._src.jobs.core.variables import VariableBlob
from tf_flowext._src.kernels import checks, philox
from tf_flowext._src.kernels.partial_fc_sample import sample_classes
from tf_flowext._src.layers import common
from tf_flowext._src.sharding import layouts, notes, transfer
from tf_flowext._src.sharding.placement import Placement
from tf_flowext._src.sharding.sharded import Sharded, on_each
from tf_flowext._src.storage import initializers
from tf_flowext._src.updates.regularizers import Regularizer

_OP = "partial_fc"


@public
def partial_fc(
    embeddings: Value,
    labels: Value,
    num_classes: int,
    sample_rate: float = 1,
    scale: Any = 64,
    m1: Any = 1,
    m2: Any = 0.5,
    m3: Any = 0,
    name: str | None = "PartialFC",
    *,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
    trainable: bool = True,
    seed: int | None = None,
) -> Value:
    """The margin-softmax loss of each example, against class centers that the layer owns.

    It is `ops.margin_softmax_loss` over the batch's own classes and a random sample of the others.
    Only the sampled centers and their optimizer state are read or written, so a step's cost
    follows the sample. The classes are split over the devices of the current placement.

    Args:
        embeddings: Floats of shape `(batch, features)`, of any length.
        labels: Class ids of shape `(batch,)`. A label of -1 gives a loss of 0.
        num_classes: The centers are the variable `<name>-weight`, `(num_classes, features)`.
        sample_rate: The share of each device's classes in a step, raised if need be to the batch
            size. A predict job does not sample.
        scale: Like each margin, a number, or a blob of shape `(1,)` or `(batch,)`.
        m1: SphereFace's factor.
        m2: ArcFace's angle, in radians.
        m3: CosFace's offset.
        initializer: For the centers. The default is normal, with a deviation of 0.01.
        regularizer: Acts on the sampled centers.
        trainable: Whether this job updates the centers.
        seed: Fixes the first centers and the sequence of samples.

    Returns:
        The losses, of shape `(batch,)`: float64 for float64 embeddings, else float32.
    """
    trace = tracing.require(_OP)
    x = blob.as_blob(_OP, "embeddings", operands.floats(_OP, "embeddings", embeddings, 2))
    labels = operands.integers(_OP, "labels", labels)
    classes = arguments.integer(_OP, "num_classes", num_classes, minimum=1)
    rate = arguments.number(_OP, "sample_rate", sample_rate, "(0, 1]")
    if operands.is_mirrored(x):
        raise ValueError(
            f"{_OP}: on several devices it needs the consistent view, not the mirrored"
        )
    centers = common.parameter(
        name or "PartialFC",
        "weight",
        shape=(classes, common.size_of(_OP, x, 1)),
        dtype=checks.compute_dtype(x.dtype),
        initializer=common.given(initializer, initializers.random_normal_initializer(0, 0.01)),
        regularizer=regularizer,
        trainable=trainable,
        random_seed=seed,
        distribute=distribute.split(0),
    )
    placement, layout = centers.variable.placement, centers.variable.layout
    if layout != placement.uniform(layouts.Split(0)):
        raise ValueError(
            f"{_OP}: an earlier job laid {centers.variable.name!r} out as {layouts.describe(layout)}; "
            "give it distribute=flow.distribute.split(0) there"
        )
    if len(placement) < len(trace.scope.placement):
        notices.warn_once(
            f"{_OP} in job {trace.job!r} runs on {placement}, not on {trace.scope.placement}, because "
            f"an earlier job put {centers.variable.name!r} there; define the wider job first"
        )
    centers.use.by_rows = True

    def examples(rows: tf.Tensor, ids: tf.Tensor, factor: Any, *margins: Any) -> Examples:
        return Examples(
            _OP, rows, tf.cast(ids, tf.int64), _setting(factor), (*map(_setting, margins),)
        )

    with notes.because(_OP), placement.on(0):
        # Each rank prepares the whole batch, which is cheap. Then none relays it for the others.
        copies = (_on_all(value, placement) for value in (x, labels, scale, m1, m2, m3))
        batches = on_each(placement, examples, *copies)
        is_sampled = trace.is_training and rate < 1
        stream = randomness.stream(_OP, seed) if is_sampled else None
        shards = _Shards(centers, rate, max(x.shape[0] or classes, 1), stream)
        scores = on_each(placement, shards.scores, range(len(placement)), batches)
        losses = batches[0].losses(class_scores.merge(scores), classes)
    whole = Sharded.of(placement.only(0), (layouts.BROADCAST,), [losses])
    bound = x.value.bound and x.value.bound[:1]
    return blob.Blob(dataclasses.replace(whole, bound=bound))


@dataclasses.dataclass(frozen=True)
class _Shards:
    centers: VariableBlob
    rate: float
    largest_batch: int
    stream: philox.Stream | None

    def scores(self, rank: int, batch: Examples) -> class_scores.Scores:
        """Each example against one device's sample of its own classes."""
        use, value, rows = self.centers.use, self.centers.value, None
        span = value.boxes[rank][0]
        labels = checks.labels_in_range(_OP, batch.labels, value.dims[0])
        labels = checks.local_labels(labels, span) if span else labels
        classes = value.shards[rank].shape[0]
        # Rounding keeps a product such as 0.07 * 100 from being taken up to 8.
        count = max(math.ceil(round(self.rate * classes, 6)), self.largest_batch)
        if self.stream and count < classes:
            labels, rows = sample_classes(labels, classes, count, self.stream.fork("shard", rank))

        backward = functools.partial(use.head_backward, rank)
        return class_scores.of_rows(batch.embeddings, value.shards[rank], rows, labels, backward)


def _on_all(x: Any, placement: Placement) -> Sequence[Any]:
    if not isinstance(x, blob.Blob):
        return [x] * len(placement)
    return transfer.move(x.value, placement, placement.uniform(layouts.BROADCAST)).shards


def _setting(value: Any) -> Any:
    """A job has no scalars, so a blob of shape `(1,)` stands for one."""
    return tf.reshape(value, []) if tf.is_tensor(value) and value.shape == (1,) else value
