"""The head's forward pass on one replica: the whole batch against its own span of the classes."""

import dataclasses
import math
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.head import margin_variants
from tf_flowext._src.head.margin_softmax import Examples
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.keras.head.replicas import OP
from tf_flowext._src.keras.head.state import Shard, State
from tf_flowext._src.kernels import checks, philox
from tf_flowext._src.kernels.partial_fc_sample import sample_classes
from tf_flowext._src.native import dispatch

# At this scale a log-sum-exp is the largest logit, to within float32's rounding of a cosine.
_SHARP_SCALE = 2.0**24
_LABEL_TYPES = (*checks.INDICES, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32)


class Outcome(NamedTuple):
    """Vectors over this replica's examples.

    Attributes:
        is_nearest: If asked for: whether the example's own class has the largest cosine.
    """

    losses: tf.Tensor
    labels: tf.Tensor
    is_nearest: tf.Tensor | None


@dataclasses.dataclass(frozen=True)
class Forward:
    """A head's checked settings, with its variables."""

    state: State
    margin: margin_variants.MarginSettings
    sample_rate: float
    scale: float
    interclass_threshold: float | None

    def run(
        self,
        embeddings: Any,
        labels: Any,
        *,
        training: bool,
        backward: class_scores.Backward | None,
        with_accuracy: bool = False,
    ) -> Outcome:
        """With no `backward`, the centers get no gradient."""
        state, replicas = self.state, self.state.replicas
        shard, classes = state.current(), state.shape()[0]
        x, labels = self._checked(embeddings, labels)
        place = replicas.place_of(labels)
        # Every replica checks every label, so that none is left waiting for one that has raised.
        all_labels = checks.labels_in_range(OP, replicas.joined(labels), classes)
        step = shard.draws.read_value() if training else None
        quality = self._quality(shard, x, all_labels, training)
        batch = Examples(OP, x, labels, self.scale, self.margin.values(step, quality, state.dtype))
        scaled = replicas.gathered(batch.embeddings, place)

        def merged(scores: class_scores.Scores) -> class_scores.Scores:
            if replicas.count == 1:
                return scores
            own = slice(replicas.current(), replicas.current() + 1)
            each = replicas.gathered(tf.stack(scores[:2])[None], own)[:, :, place]
            return class_scores.Scores(
                tf.reduce_logsumexp(each[:, 0], 0), tf.reduce_sum(each[:, 1], 0)
            )

        with tf.device(shard.centers.device):
            targets, rows = self._sample(shard, all_labels, step)
            centers, is_nearest = shard.centers.read_value(), None
            if with_accuracy:
                sharp = tf.stop_gradient(scaled) * (_SHARP_SCALE / self.scale)
                fixed = tf.stop_gradient(centers)
                best = merged(class_scores.of_rows(sharp, fixed, rows, targets, _frozen))
                is_nearest = best.target > best.others
                # An update in place would copy the centers if that pass still held them.
                with tf.control_dependencies([is_nearest]):
                    scaled = tf.identity(scaled)
            threshold = self.interclass_threshold if training else None
            scores = class_scores.of_rows(
                scaled,
                centers if backward else tf.stop_gradient(centers),
                rows,
                targets,
                backward or _frozen,
                ceiling=None if threshold is None else threshold * self.scale,
            )
        if training:
            shard.draws.assign_add(1)
        losses = batch.losses(merged(scores), classes, self.margin.penalize)
        return Outcome(tf.ensure_shape(losses, labels.shape), labels, is_nearest)

    def has_cuda_kernels(self) -> bool:
        """Whether a training step on this machine's GPUs would run them, outside XLA."""
        is_plain = self.interclass_threshold is None and not self.state.has_sub_centers
        return is_plain and dispatch.has_cuda_kernel(class_scores.OP, self.state.dtype)

    def _checked(self, embeddings: Any, labels: Any) -> tuple[tf.Tensor, tf.Tensor]:
        x = checks.tensor(OP, "embeddings", embeddings, checks.FLOATS)
        x = checks.with_rank(OP, "embeddings", x, 2)
        shape = [checks.shape_of(x)[0], self.state.shape()[-1]]
        x = checks.with_shape(OP, "embeddings", x, shape, "the centers")
        if checks.compute_dtype(x.dtype) != self.state.dtype:
            x = tf.cast(x, self.state.dtype)
        labels = tf.cast(checks.tensor(OP, "labels", labels, _LABEL_TYPES), tf.int64)
        if labels.shape.rank == 2 and labels.shape[1] == 1:
            labels = labels[:, 0]
        return x, checks.labels_for(OP, labels, x, "embeddings")

    def _quality(self, shard: Shard, x: tf.Tensor, all_labels: tf.Tensor, training: bool) -> Any:
        """AdaFace's measure of each example. Its statistics are those of the whole batch."""
        if not self.margin.adaface_margin:
            return None
        norms = margin_variants.adaface_norms(x, self.state.dtype)
        statistics = shard.norm_statistics.read_value()
        if training:
            all_norms = self.state.replicas.joined(norms)
            statistics = self.margin.norm_statistics(statistics, all_norms, all_labels >= 0)
            shard.norm_statistics.assign(statistics)
        return self.margin.quality(norms, statistics)

    def _sample(self, shard: Shard, labels: tf.Tensor, step: tf.Tensor | None) -> tuple[Any, Any]:
        """The labels as indices into this step's rows, and those rows, or None for all."""
        classes, labels = len(shard.span), checks.local_labels(labels, shard.span)
        # Rounding keeps a product such as 0.07 * 100 from being taken up to 8.
        count = max(math.ceil(round(self.sample_rate * classes, 6)), labels.shape[0] or 1)
        if step is None or count >= classes:
            return labels, None
        if labels.shape[0] is None:
            count = tf.clip_by_value(tf.size(labels, tf.int64), count, classes)
        stream = philox.Stream(shard.key.read_value(), step).fork("shard", shard.span.start)
        return sample_classes(labels, classes, count, stream)


def _frozen(done: class_scores.ForwardPass, d: class_scores.ScoreGradients) -> Any:
    return done.gradients(d, for_centers=False)
