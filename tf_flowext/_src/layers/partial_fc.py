"""The Partial FC head in a job."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.base import notices
from tf_flowext._src.head import engine, sampling
from tf_flowext._src.head.config import PER_EXAMPLE, HeadConfig
from tf_flowext._src.head.exchange import PlacementExchange
from tf_flowext._src.jobs.core import blob, distribute, operands, randomness, variables
from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.jobs.core.apply import Value, public
from tf_flowext._src.kernels import checks, philox
from tf_flowext._src.layers import common
from tf_flowext._src.sharding import layouts, notes, transfer
from tf_flowext._src.sharding.placement import Placement
from tf_flowext._src.sharding.sharded import Sharded, on_each
from tf_flowext._src.storage.store import Variable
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
    beyond_pi: str = "held",
    margin_warmup_steps: int = 0,
    sub_centers: int = 1,
    interclass_threshold: float | None = None,
    adaface_margin: float = 0,
    adaface_h: float = 0.333,
    adaface_momentum: float = 0.99,
    initializer: Any = None,
    l2: float = 0,
    exclude_from_clipping: bool = False,
    regularizer: Regularizer | None = None,
    trainable: bool = True,
    seed: int | None = None,
    margin: Any = None,
    label_smoothing: float = 0,
    class_names: Any = None,
    precision: str = "exact",
    centers_dtype: Any = None,
    return_ranks: bool = False,
) -> Any:
    """The margin-softmax loss of each example, against class centers that the layer owns.

    It is `tf_flowext.PartialFC` in a job, and takes the same options. Only the sampled centers and
    their optimizer state are read or written, so a step's cost follows the sample. The classes are
    split over the devices of the current placement. A predict job does not sample.

    Args:
        embeddings: Floats of shape `(batch, features)`, of any length.
        labels: Class ids of shape `(batch,)`. A label of -1 gives a loss of 0.
        num_classes: The centers are the variable `<name>-weight`, `(num_classes, features)`.
        scale: Like `m1`, `m2` and `m3`, a number, or a blob of shape `(1,)` or `(batch,)`.
        class_names: Must be None. A job's labels are numbers, and its checkpoint holds no names.
        centers_dtype: `"bfloat16"` is then the type of that variable and of its optimizer state.
        regularizer: Acts on the sampled centers, before any clipping. `l2` acts after it.
        trainable: Whether this job updates the centers.
        return_ranks: Whether to return each example's rank too.

    Returns:
        The losses, of shape `(batch,)`: float64 for float64 embeddings, else float32. With
        `return_ranks`, a pair of the losses and the int64 ranks.
    """
    trace = tracing.require(_OP)
    if class_names is not None:
        raise ValueError(f"{_OP}: a job has no strings, so class_names need tf_flowext.PartialFC")
    config = HeadConfig.from_arguments(_OP, locals(), tensors=True)
    x = blob.as_blob(_OP, "embeddings", operands.floats(_OP, "embeddings", embeddings, 2))
    labels = operands.integers(_OP, "labels", labels)
    if operands.is_mirrored(x):
        raise ValueError(
            f"{_OP}: on several devices it needs the consistent view, not the mirrored"
        )
    centers = _centers(config, name or "PartialFC", x, regularizer, trainable)
    value, placement = centers.value, centers.variable.placement

    def batch(rows: tf.Tensor, ids: tf.Tensor, *settings: Any) -> engine.Batch:
        given = dict(zip(PER_EXAMPLE, map(_setting, settings), strict=True))
        own = dataclasses.replace(config, **given)
        checked = engine.Batch.checked(_OP, rows, tf.cast(ids, tf.int64), own)
        if not tf_seams.compiling_with_xla():
            return checked
        # A job runs an assertion outside its compiled clusters, and before any update.
        ids = checks.labels_in_range(_OP, checked.labels, config.num_classes, despite_xla=True)
        return checked._replace(labels=ids)

    def shard(rank: int) -> engine.Shard:
        span = common.given(value.boxes[rank][0], range(config.num_classes))
        return engine.Shard(
            value.shards[rank], span, functools.partial(centers.use.head_backward, rank)
        )

    shards = [shard(rank) for rank in range(len(placement))]
    state = _margin_state(config, centers)
    with notes.because(_OP), placement.on(0):
        # Each rank prepares the whole batch, which is cheap. Then none relays it for the others.
        copies = (_on_all(each, placement) for each in (x, labels, scale, m1, m2, m3))
        batches = on_each(placement, batch, *copies)
        before = state.shards[0].read_value() if state else None
        progress = engine.Progress(trace.is_training, _stream(config), before)
        outcome = engine.forward(
            _OP,
            config,
            shards,
            batches,
            PlacementExchange(placement),
            progress,
            with_ranks=return_ranks,
        )
    if state and trace.is_training:
        tracing.require_unconditional(_OP).written.append(outcome.margin_state)
        assign = functools.partial(state.shards[0].assign, read_value=False)
        trace.write(_OP, state.name, lambda: assign(outcome.margin_state))

    def result(vector: tf.Tensor) -> blob.Blob:
        whole = Sharded.of(placement.only(0), (layouts.BROADCAST,), [vector])
        return blob.Blob(dataclasses.replace(whole, bound=x.value.bound and x.value.bound[:1]))

    return (
        (result(outcome.losses), result(outcome.ranks)) if return_ranks else result(outcome.losses)
    )


def _centers(
    config: HeadConfig, name: str, x: blob.Blob, regularizer: Regularizer | None, trainable: bool
) -> variables.VariableBlob:
    trace = tracing.require(_OP)
    features, dtype = common.size_of(_OP, x, 1), checks.compute_dtype(x.dtype)
    if config.centers_dtype and dtype == tf.float64:
        raise TypeError(f"{_OP}: {config.centers_dtype} centers cannot take float64 embeddings")
    centers = common.parameter(
        name,
        "weight",
        shape=config.centers_shape(features),
        dtype=tf.as_dtype(config.centers_dtype or dtype),
        initializer=sampling.FirstCenters(config.initializer, sampling.key_of(config)),
        regularizer=regularizer,
        trainable=trainable,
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
    use = centers.use
    use.by_rows, use.is_clipped, use.l2 = True, not config.exclude_from_clipping, config.l2
    return centers


def _margin_state(config: HeadConfig, centers: variables.VariableBlob) -> Variable | None:
    if not (first := config.first_margin_state):
        return None
    name = f"{centers.variable.name.removesuffix('-weight')}-norm_statistics"
    return variables.state(name, (len(first),), checks.compute_dtype(centers.dtype), first)


def _stream(config: HeadConfig) -> philox.Stream | None:
    """The stream of the head's draws. A job that needs none keeps no count of its calls."""
    may_draw = config.sample_rate < 1 or config.precision == "fast" or config.margin is not None
    needs_count = may_draw or config.margin_warmup_steps
    if not (tracing.require(_OP).is_training and needs_count):
        return None
    stream, key = randomness.stream(_OP, config.seed), sampling.key_of(config)
    return stream if key is None else philox.Stream(key, stream.call)


def _on_all(x: Any, placement: Placement) -> Sequence[Any]:
    if not isinstance(x, blob.Blob):
        return [x] * len(placement)
    return transfer.move(x.value, placement, placement.uniform(layouts.BROADCAST)).shards


def _setting(value: Any) -> Any:
    """A job has no scalars, so a blob of shape `(1,)` stands for one."""
    return tf.reshape(value, []) if tf.is_tensor(value) and value.shape == (1,) else value
