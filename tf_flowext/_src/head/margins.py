"""The target's cosine with its margin: the choices at wide angles, the warm-up, and AdaFace."""

import math

import tensorflow as tf

from tf_flowext._src.head.config import Hyperparameters
from tf_flowext._src.kernels.margins import Margins

# AdaFace's running mean and deviation of the norms. So wide a start adapts little at first.
FIRST_NORM_STATISTICS = (20.0, 100.0)
_NORM_RANGE = (1e-3, 100.0)
_DEVIATION_FLOOR = 1e-3


def of_step(hyper: Hyperparameters, step: tf.Tensor | None, quality: tf.Tensor | None) -> Margins:
    """The margins of a training `step`, or the full ones for None.

    Args:
        quality: AdaFace's measure of each example, if it is in use.
    """
    m1, m2, m3 = hyper.m1, hyper.m2, hyper.m3
    if quality is not None:
        m2, m3 = m2 - hyper.adaface_margin * quality, m3 + hyper.adaface_margin * (1 + quality)
    if step is None:
        return Margins(m1, m2, m3)
    done, length = tf.cast(step, m1.dtype), hyper.margin_warmup_steps
    share = tf.where(done < length, done / length, tf.ones_like(done))
    return Margins(1 + share * (m1 - 1), share * m2, share * m3)


def penalized(
    margins: Margins, cosines: tf.Tensor, beyond_pi: str, *, is_adaface: bool = False
) -> tf.Tensor:
    """The targets' cosines with the margin."""
    if beyond_pi == "held":
        # Past 90° an angular margin costs ever less, which draws embeddings away from their centers.
        acute = tf.where(cosines < 0, tf.zeros_like(cosines), cosines)
        return penalized(margins, acute, "monotonic", is_adaface=is_adaface) + (cosines - acute)
    plain, angles = margins.apply(cosines), margins.angles(cosines)
    if is_adaface:
        # Its angular margin can be negative. Below 0 the cosine would fall as θ improves.
        plain = tf.where(angles < 0, 1 - margins.m3, plain)
    if beyond_pi == "cosine":
        return plain
    if beyond_pi == "linear":
        beyond = cosines - margins.m2 * tf.sin(margins.m2)
    elif beyond_pi == "monotonic":
        turns = tf.stop_gradient(tf.floor(angles / math.pi))
        beyond = (1 - 2 * (turns % 2)) * tf.cos(angles) - 2 * turns
    else:
        beyond = -tf.ones_like(cosines)
    return tf.where(angles > math.pi, beyond - margins.m3, plain)


def adaface_norms(embeddings: tf.Tensor, is_labelled: tf.Tensor) -> tf.Tensor:
    """The embeddings' lengths, with no gradient. One that is ignored or has overflowed is NaN."""
    norms = tf.norm(tf.stop_gradient(embeddings), axis=1)
    usable, nan = is_labelled & tf.math.is_finite(norms), tf.constant(math.nan, norms.dtype)
    return tf.where(usable, tf.clip_by_value(norms, *_NORM_RANGE), nan)


def adaface_statistics(hyper: Hyperparameters, old: tf.Tensor, norms: tf.Tensor) -> tf.Tensor:
    """AdaFace's running `[mean, deviation]`, after a batch with these `adaface_norms`."""
    counted = tf.math.is_finite(norms)
    zeros, count = tf.zeros_like(norms), tf.reduce_sum(tf.cast(counted, norms.dtype))
    mean = tf.reduce_sum(tf.where(counted, norms, zeros)) / count
    squares = tf.reduce_sum(tf.where(counted, tf.square(norms - mean), zeros))
    batch = tf.stack([mean, tf.sqrt(squares / (count - 1))])
    return tf.where(count > 1, batch + hyper.adaface_momentum * (old - batch), old)


def adaface_quality(hyper: Hyperparameters, statistics: tf.Tensor, norms: tf.Tensor) -> tf.Tensor:
    """AdaFace's measure of each example, in [-1, 1]."""
    score = hyper.adaface_h * (norms - statistics[0]) / (statistics[1] + _DEVIATION_FLOOR)
    return tf.where(tf.math.is_nan(norms), tf.zeros_like(score), tf.clip_by_value(score, -1, 1))
