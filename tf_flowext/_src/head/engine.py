"""The head's forward pass, which every front calls: a batch against shards of the classes."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.head import margins, sampling
from tf_flowext._src.head.config import PER_EXAMPLE, HeadConfig, Hyperparameters
from tf_flowext._src.head.exchange import Exchange
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.kernels import checks, normalize, philox

# Cosines this close are tied. A dot product rounds by less, in whatever order it is summed.
_TIE = {tf.float32: 2.0**-17, tf.float64: 2.0**-44}


class Batch(NamedTuple):
    """Checked examples.

    Attributes:
        embeddings: Shape `(batch, features)`, in the compute type.
        labels: int64, of shape `(batch,)`. Their range is not yet checked.
        hyper: Tensors of the compute type.
    """

    embeddings: tf.Tensor
    labels: tf.Tensor
    hyper: Hyperparameters

    @classmethod
    def checked(cls, op: str, embeddings: Any, labels: Any, hyper: Hyperparameters) -> "Batch":
        """A batch from what a user passed to `op`."""
        x = checks.tensor(op, "embeddings", embeddings, checks.FLOATS)
        x = checks.with_rank(op, "embeddings", x, 2)
        size, features = checks.shape_of(x)
        complaint = f"{op}: embeddings need at least one feature, got shape"
        if x.shape[1] == 0:
            raise ValueError(f"{complaint} {tuple(x.shape)}")
        if x.shape[1] is None:
            x = checks.require(features > 0, x, complaint, tf.shape(x))
        labels, dtype = (
            checks.labels_for(op, labels, x, "embeddings"),
            checks.compute_dtype(x.dtype),
        )

        def tensor(name: str, value: Any) -> tf.Tensor:
            if name not in PER_EXAMPLE:
                return tf.constant(value, dtype)
            return checks.per_example(op, name, value, size, dtype, positive=name == "scale")

        return cls(tf.cast(x, dtype), labels, Hyperparameters(*map(tensor, hyper._fields, hyper)))


@dataclasses.dataclass(frozen=True)
class Shard:
    """The centers that one device holds.

    Attributes:
        span: Their classes, or None if they are all, and are never sampled.
        backward: The backward pass, which may update them.
        device: Where to use them, unless the exchange says.
    """

    centers: tf.Tensor
    span: range | None
    backward: class_scores.Backward
    device: str | None = None


@dataclasses.dataclass(frozen=True)
class Progress:
    """What a head keeps from one step to the next, besides its centers.

    Attributes:
        stream: In training, the sampler's. Its `call` counts the steps, for the warm-up too.
        norm_statistics: AdaFace's running mean and deviation, if it is in use.
    """

    is_training: bool = False
    stream: philox.Stream | None = None
    norm_statistics: tf.Tensor | None = None


class Outcome(NamedTuple):
    """The result of a forward pass.

    Attributes:
        losses: One for each of the caller's examples. Under XLA, a bad label's is NaN.
        ranks: If asked for, how many other classes in use are as near to each example as its own
            class, or nearer. An ignored example has -1.
        all_labels: Those of the global batch.
        norm_statistics: AdaFace's, after this batch.
    """

    losses: tf.Tensor
    ranks: tf.Tensor | None
    all_labels: tf.Tensor
    norm_statistics: tf.Tensor | None


def forward(
    op: str,
    config: HeadConfig,
    shards: Sequence[Shard],
    batches: Sequence[Batch],
    exchange: Exchange,
    progress: Progress,
    *,
    with_ranks: bool = False,
) -> Outcome:
    """Each example's loss. `batches` holds a copy of the caller's examples for each of its shards."""
    own, classes = batches[0], config.num_classes

    def prepared(batch: Batch) -> Batch:
        labels = exchange.joined(batch.labels)
        # The kernels check the labels that they see, but a shard hides those outside its span.
        # Every replica checks every label, so that none is left waiting for one that has raised.
        if shards[0].span is not None:
            labels = checks.labels_in_range(op, labels, classes)
        # An ignored example may hold NaN, which a zero weight would not remove.
        # This `where` copies whole rows, where the newer one broadcasts, slowly.
        x = tf.compat.v1.where(batch.labels < 0, tf.zeros_like(batch.embeddings), batch.embeddings)
        scaled = normalize.unit_embeddings(x) * batch.hyper.scale[..., None]
        return Batch(exchange.gathered(scaled), labels, batch.hyper)

    whole, thresholds = exchange.each(prepared, batches), None
    if with_ranks:
        targets = exchange.summed(exchange.each(_target_logits, shards, whole))
        thresholds = tf.stop_gradient(targets - own.hyper.scale * _TIE[targets.dtype])
    score = functools.partial(_scores, config, progress, thresholds)
    scores = exchange.merged(exchange.each(score, shards, whole))

    statistics, quality = progress.norm_statistics, None
    if config.adaface_margin:
        norms = margins.adaface_norms(own.embeddings, own.labels >= 0)
        if progress.is_training:
            statistics = margins.adaface_statistics(own.hyper, statistics, exchange.joined(norms))
        quality = margins.adaface_quality(own.hyper, statistics, norms)
    step = progress.stream.call if progress.stream else None
    penalize = functools.partial(
        margins.penalized,
        margins.of_step(own.hyper, step, quality),
        beyond_pi=config.beyond_pi,
        is_adaface=quality is not None,
    )
    losses = cross_entropy(scores, own.hyper.scale, penalize)
    losses = tf.where(own.labels < 0, tf.zeros_like(losses), losses)
    is_bad = checks.out_of_range(own.labels, classes)
    losses = tf.where(is_bad, tf.constant(math.nan, losses.dtype), losses)
    ranks = scores.ranks
    if ranks is not None:
        ranks = tf.where(own.labels < 0, tf.constant(-1, ranks.dtype), ranks)
        ranks = tf.ensure_shape(ranks, own.labels.shape)
    return Outcome(tf.ensure_shape(losses, own.labels.shape), ranks, whole[0].labels, statistics)


def cross_entropy(
    scores: class_scores.Scores, scale: Any, penalize: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """The softmax cross-entropy of each example, once `penalize` has changed its target's cosine."""
    excess = scores.others - scale * penalize(scores.target / scale)
    # `tf.math.softplus` is accurate only to the last place of 1, which loses a small loss.
    is_positive = excess > 0
    rest = tf.math.log1p(tf.exp(tf.where(is_positive, -excess, excess)))
    return tf.where(is_positive, excess, tf.zeros_like(excess)) + rest


def _scores(
    config: HeadConfig, progress: Progress, thresholds: tf.Tensor | None, shard: Shard, batch: Batch
) -> class_scores.Scores:
    with _on_device(shard):
        labels, rows, ceiling = _local_labels(shard, batch), None, None
        if progress.stream and shard.span:
            labels, rows = sampling.sample(config.sample_rate, shard.span, labels, progress.stream)
        if progress.is_training and config.interclass_threshold:
            ceiling = batch.hyper.interclass_threshold * batch.hyper.scale
        noise = None
        if config.precision == "fast" and progress.stream and shard.span:
            noise = progress.stream.fork("gradient", shard.span.start)
        return class_scores.of_rows(
            batch.embeddings,
            shard.centers,
            rows,
            labels,
            shard.backward,
            ceiling=ceiling,
            thresholds=thresholds,
            noise=noise,
        )


def _target_logits(shard: Shard, batch: Batch) -> tf.Tensor:
    """The logit of each example whose class is in `shard`, and 0 for the others."""
    with _on_device(shard):
        labels = _local_labels(shard, batch)
        rows = tf.gather(tf.stop_gradient(shard.centers), tf.maximum(labels, 0))
        units = normalize.unit_centers(rows if rows.shape.rank == 3 else rows[:, None])
        logits = tf.reduce_sum(units * tf.stop_gradient(batch.embeddings)[:, None], 2)
        return tf.where(labels < 0, tf.zeros([], logits.dtype), tf.reduce_max(logits, 1))


def _local_labels(shard: Shard, batch: Batch) -> tf.Tensor:
    return batch.labels if shard.span is None else checks.local_labels(batch.labels, shard.span)


def _on_device(shard: Shard) -> contextlib.AbstractContextManager[Any]:
    return tf.device(shard.device) if shard.device else contextlib.nullcontext()
