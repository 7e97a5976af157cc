"""Reads a Keras optimizer's settings, so that the centers can follow it row by row."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.keras import optimizers
from tf_flowext._src.keras.head.replicas import OP
from tf_flowext._src.keras.optimizer_base import RuleOptimizer, Treatment
from tf_flowext._src.updates import rules, variants
from tf_flowext._src.updates.regularizers import Regularizer

# The centers' name, for an optimizer's patterns.
PATH = "centers"


def _sgd(optimizer: Any) -> rules.Rule:
    kind = variants.Nesterov if optimizer.nesterov and optimizer.momentum else rules.Sgd
    return kind(float(optimizer.momentum))


def _adam(optimizer: Any) -> rules.Rule:
    constants = (float(optimizer.beta_1), float(optimizer.beta_2), float(optimizer.epsilon))
    return (variants.AmsGrad if optimizer.amsgrad else rules.Adam)(*constants, corrects_bias=True)


def _rms_prop(optimizer: Any) -> rules.Rule:
    if optimizer.momentum:
        raise ValueError(
            f"{OP}: the centers cannot follow RMSprop with momentum={optimizer.momentum}"
        )
    return rules.RmsProp(float(optimizer.rho), float(optimizer.epsilon), optimizer.centered)


# By exact class, because a subclass may have another formula.
_RULES: dict[type, Callable[[Any], rules.Rule]] = {
    keras.optimizers.SGD: _sgd,
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.RMSprop: _rms_prop,
    optimizers.SGDW: _sgd,
    optimizers.LazySGD: _sgd,
    optimizers.AdamW: _adam,
    optimizers.LazyAdam: _adam,
}


class Settings:
    """What an optimizer would do to the centers. It raises for one that they cannot follow.

    Attributes:
        inner: The optimizer without any `LossScaleOptimizer` around it.
        skips_overflow: Whether a step whose gradients are not all finite is to be left out.
    """

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.inner = inner = getattr(optimizer, "inner_optimizer", optimizer)
        kind = type(inner)
        if kind not in _RULES:
            raise ValueError(
                f"{OP}: the centers cannot follow {kind.__name__} (from {kind.__module__}). "
                f"Use one of {', '.join(dict.fromkeys(known.__name__ for known in _RULES))}"
            )
        for option in ("use_ema", "gradient_accumulation_steps"):
            if value := getattr(inner, option, None):
                raise ValueError(
                    f"{OP}: the centers cannot follow {kind.__name__} with {option}={value}"
                )
        self.rule = _RULES[kind](inner)
        self.skips_overflow = inner is not optimizer and getattr(optimizer, "dynamic", True)
        self.clips = any((inner.clipnorm, inner.global_clipnorm, inner.clipvalue))
        if isinstance(inner, RuleOptimizer):
            inner._plans.other_paths.add(PATH)

    def annealing(self, step: Any) -> tf.Tensor:
        """The float64 factor of cosine annealing at `step`."""
        is_ours = isinstance(self.inner, RuleOptimizer)
        return self.inner._eta_at(step) if is_ours else tf.constant(1, tf.float64)

    def rate(self, step: Any, centers: tf.Variable) -> tf.Tensor:
        """The centers' float64 learning rate, with a schedule taken at `step`."""
        schedule = tf_seams.keras_schedule(self.inner)
        is_schedule = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
        given = schedule(step) if is_schedule else tf.convert_to_tensor(self.inner.learning_rate)
        multiplier = self.treatment(centers).multiplier
        return tf.cast(given, tf.float64) * self.annealing(step) * multiplier

    def treatment(self, centers: tf.Variable) -> Treatment:
        """What the optimizer's patterns and exclusions say of the centers."""
        decays = tf_seams.keras_decays(self.inner, centers)
        if isinstance(self.inner, RuleOptimizer):
            return self.inner._treatment(PATH, decays)
        return Treatment(1.0, decays, Regularizer())

    def decay(self, centers: tf.Variable) -> float:
        """The weight decay, which Keras multiplies by the learning rate."""
        return (self.inner.weight_decay or 0.0) * self.treatment(centers).decays_with_rate

    def gradient_scale(self, dtype: tf.DType) -> tf.Tensor:
        """The factor in the gradients that the optimizer is given. Keras 2 takes them unscaled."""
        scale_loss = getattr(self.optimizer, "scale_loss", lambda loss: loss)
        return tf.cast(scale_loss(tf.ones([])), dtype)

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, variables: Any) -> list[Any]:
        """The gradients of `loss` as the optimizer takes them, by way of any loss scale."""
        if not hasattr(self.optimizer, "get_scaled_loss"):
            return tape.gradient(loss, variables, self.gradient_scale(loss.dtype))
        scale = self.optimizer.get_scaled_loss(tf.ones_like(loss))
        return self.optimizer.get_unscaled_gradients(tape.gradient(loss, variables, scale))
