"""Margins beyond the combined one: the choices past an angle of π, a warm-up, and AdaFace."""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from tf_flowext._src.kernels.margins import Margins

BEYOND_PI = ("cosine", "linear", "monotonic", "clip")
# AdaFace's running mean and deviation of the norms. So wide a start adapts little at first.
FIRST_NORM_STATISTICS = (20.0, 100.0)
_NORM_RANGE = (1e-3, 100.0)
_DEVIATION_FLOOR = 1e-3


@dataclasses.dataclass(frozen=True)
class MarginSettings:
    """The checked arguments of `keras.PartialFC` that shape the target's logit."""

    m1: float
    m2: float
    m3: float
    beyond_pi: str
    margin_warmup_steps: int
    adaface_margin: float
    adaface_h: float
    adaface_momentum: float

    def values(self, step: tf.Tensor | None, quality: Any, dtype: tf.DType) -> tuple[Any, ...]:
        """`(m1, m2, m3)` at a training `step`, or in full for None."""
        m1, m2, m3 = self.m1, self.m2, self.m3
        if self.adaface_margin:
            m2, m3 = m2 - self.adaface_margin * quality, m3 + self.adaface_margin * (1 + quality)
        if step is None or not self.margin_warmup_steps:
            return m1, m2, m3
        share = tf.minimum(tf.cast(step, dtype) / self.margin_warmup_steps, 1)
        return 1 + share * (m1 - 1), share * m2, share * m3

    def penalize(self, margins: Margins, cosines: tf.Tensor) -> tf.Tensor:
        """The targets' cosines with the margin."""
        plain = margins.apply(cosines)
        if self.beyond_pi == "cosine" and not self.adaface_margin:
            return plain
        angles = margins.angles(cosines)
        if self.adaface_margin:
            # Its angular margin can be negative. Below 0 the cosine would fall as θ improves.
            plain = tf.where(angles < 0, 1 - margins.m3, plain)
        if self.beyond_pi == "cosine":
            return plain
        if self.beyond_pi == "linear":
            beyond = cosines - margins.m2 * tf.sin(margins.m2)
        elif self.beyond_pi == "monotonic":
            turns = tf.stop_gradient(tf.floor(angles / math.pi))
            beyond = (1 - 2 * (turns % 2)) * tf.cos(angles) - 2 * turns
        else:
            beyond = -tf.ones_like(cosines)
        return tf.where(angles > math.pi, beyond - margins.m3, plain)

    def norm_statistics(self, old: tf.Tensor, norms: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
        """AdaFace's running `[mean, deviation]`, after a batch whose `counted` norms are given."""
        counted &= tf.math.is_finite(norms)
        zeros, count = tf.zeros_like(norms), tf.reduce_sum(tf.cast(counted, norms.dtype))
        mean = tf.reduce_sum(tf.where(counted, norms, zeros)) / count
        squares = tf.reduce_sum(tf.where(counted, tf.square(norms - mean), zeros))
        batch = tf.stack([mean, tf.sqrt(squares / (count - 1))])
        return tf.where(count > 1, batch + self.adaface_momentum * (old - batch), old)

    def quality(self, norms: tf.Tensor, statistics: tf.Tensor) -> tf.Tensor:
        """AdaFace's measure of each example, in [-1, 1]."""
        score = self.adaface_h * (norms - statistics[0]) / (statistics[1] + _DEVIATION_FLOOR)
        return tf.where(tf.math.is_nan(norms), tf.zeros_like(score), tf.clip_by_value(score, -1, 1))


def adaface_norms(embeddings: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The embeddings' lengths, with no gradient. One that has overflowed is NaN."""
    norms = tf.norm(tf.cast(tf.stop_gradient(embeddings), dtype), axis=1)
    usable = tf.math.is_finite(norms)
    return tf.where(usable, tf.clip_by_value(norms, *_NORM_RANGE), tf.constant(math.nan, dtype))
