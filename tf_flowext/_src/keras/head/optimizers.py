"""Translates a Keras optimizer into an update rule, so that the centers can follow it row by row."""

import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head.replicas import OP
from tf_flowext._src.head.state import State
from tf_flowext._src.keras import optimizers
from tf_flowext._src.keras.optimizer_base import RateAndDecay, RuleOptimizer
from tf_flowext._src.updates import rules, variants
from tf_flowext._src.updates.regularizers import Regularizer


def _sgd(optimizer: Any) -> rules.Rule:
    kind = variants.Nesterov if optimizer.nesterov and optimizer.momentum else rules.Sgd
    return kind(float(optimizer.momentum))


def _adam(optimizer: Any) -> rules.Rule:
    constants = (float(optimizer.beta_1), float(optimizer.beta_2), float(optimizer.epsilon))
    return (variants.AmsGrad if optimizer.amsgrad else rules.Adam)(*constants, corrects_bias=True)


def _rms_prop(optimizer: Any) -> rules.Rule | None:
    if optimizer.momentum:
        return None
    return rules.RmsProp(float(optimizer.rho), float(optimizer.epsilon), optimizer.centered)


# By exact class, because a subclass may have another formula.
_RULES: dict[type, Callable[[Any], rules.Rule | None]] = {
    keras.optimizers.SGD: _sgd,
    keras.optimizers.Adam: _adam,
    keras.optimizers.AdamW: _adam,
    keras.optimizers.RMSprop: _rms_prop,
    optimizers.SGDW: _sgd,
    optimizers.LazySGD: _sgd,
    optimizers.AdamW: _adam,
    optimizers.LazyAdam: _adam,
}


class OptimizerSettings:
    """The settings of a Keras optimizer, as they apply to a head's centers.

    Attributes:
        inner: The optimizer without any `LossScaleOptimizer` around it.
        rule: The update rule, or None if only the optimizer itself can update the centers.
        skips_overflow: Whether a step whose gradients are not all finite is to be left out.
    """

    def __init__(self, optimizer: Any) -> None:
        if not (hasattr(optimizer, "apply_gradients") and hasattr(optimizer, "iterations")):
            raise TypeError(f"{OP}: optimizer must be a Keras optimizer, got {optimizer!r}")
        self.optimizer = optimizer
        self.inner = inner = getattr(optimizer, "inner_optimizer", optimizer)
        self.accumulates = bool(getattr(inner, "gradient_accumulation_steps", None))
        goes_by_rows = type(inner) in _RULES and not (self.accumulates or inner.use_ema)
        self.rule = _RULES[type(inner)](inner) if goes_by_rows else None
        self.skips_overflow = inner is not optimizer and getattr(optimizer, "dynamic", True)
        self.clips = any((inner.clipnorm, inner.global_clipnorm, inner.clipvalue))

    def register_head(self, head: State) -> None:
        """Tells the optimizer's patterns of `head`, and raises if it cannot train that head."""
        if head.replicas.count > 1 and re.match(r"3\.[0-4]\.", keras.__version__):
            raise RuntimeError(
                f"{OP}: Keras {keras.__version__} does not sum the gradients of "
                f"{head.replicas.count} replicas, so each would train its own backbone. Upgrade Keras"
            )
        if self.rule is None and self.clips and head.config.exclude_from_clipping:
            raise ValueError(
                f"{OP}: exclude_from_clipping needs an optimizer that the centers follow by rows, "
                f"but this {type(self.inner).__name__} updates them itself, and clips them too"
            )
        if isinstance(self.inner, RuleOptimizer):
            self.inner._plans.other_paths.add(head.path)

    def require_same_decay(self, head: State) -> None:
        """Raises if an exclusion from weight decay names the head's shards, and so misses its mirror."""
        forms = (head.first.centers, head.whole_variable())
        if len({tf_seams.keras_decays(self.inner, each) for each in forms}) > 1:
            raise ValueError(
                f"{OP}: under a strategy this {type(self.inner).__name__} updates a copy of the centers, "
                'so exclude them from weight decay with var_names=["centers"], not with var_list'
            )

    def has_stepped(self) -> bool:
        """Returns whether the optimizer counts any steps, its own or restored ones."""
        with tf.init_scope():
            return bool(tf.convert_to_tensor(self.inner.iterations) > 0)

    def build(self, variables: list[Any]) -> None:
        """Makes the optimizer's state for `variables`, unless it has its state."""
        # Keras 2 has no such flag, and builds only once. Its older optimizers build as they step.
        if not getattr(self.optimizer, "built", False) and hasattr(self.optimizer, "build"):
            with tf.init_scope():
                self.optimizer.build(variables)

    def annealing(self, step: Any) -> tf.Tensor:
        """Returns the float64 factor of cosine annealing at `step`."""
        is_ours = isinstance(self.inner, RuleOptimizer)
        return self.inner._eta_at(step) if is_ours else tf.constant(1, tf.float64)

    def rate(self, step: Any, head: State) -> tf.Tensor:
        """Returns the centers' float64 learning rate, with a schedule taken at `step`."""
        schedule = tf_seams.keras_schedule(self.inner)
        is_schedule = isinstance(schedule, keras.optimizers.schedules.LearningRateSchedule)
        given = schedule(step) if is_schedule else tf.convert_to_tensor(self.inner.learning_rate)
        return (
            tf.cast(given, tf.float64) * self.annealing(step) * self.rate_and_decay(head).multiplier
        )

    def rate_and_decay(self, head: State) -> RateAndDecay:
        """Returns the centers' rate and decay, by the optimizer's patterns and exclusions."""
        decays = tf_seams.keras_decays(self.inner, head.first.centers)
        if isinstance(self.inner, RuleOptimizer):
            return self.inner._rate_and_decay(head.path, decays)
        return RateAndDecay(1.0, decays, Regularizer(), 0.0)

    def decay(self, head: State) -> float:
        """Returns the centers' weight decay, which Keras multiplies by the learning rate."""
        return (self.inner.weight_decay or 0.0) * self.rate_and_decay(head).decays_with_rate

    def gradient_scale(self, dtype: tf.DType) -> tf.Tensor:
        """Returns the loss scale in the gradients that the optimizer takes. On Keras 2 it is 1."""
        scale_loss = getattr(self.optimizer, "scale_loss", lambda loss: loss)
        return tf.cast(scale_loss(tf.ones([])), dtype)

    def backward_scale(self, dtype: tf.DType) -> tf.Tensor:
        """Returns the loss scale in the gradients during the backward pass."""
        if hasattr(self.optimizer, "get_scaled_loss"):
            return self.optimizer.get_scaled_loss(tf.ones([], dtype))
        return self.gradient_scale(dtype)

    def gradients(self, tape: tf.GradientTape, loss: tf.Tensor, sources: list[Any]) -> list[Any]:
        """Returns the gradients of `loss` as the optimizer takes them, by way of any loss scale."""
        found = tape.gradient(loss, sources, self.backward_scale(loss.dtype) * tf.ones_like(loss))
        is_keras_2 = hasattr(self.optimizer, "get_unscaled_gradients")
        return self.optimizer.get_unscaled_gradients(found) if is_keras_2 else found

    def count_step(self, is_finite: tf.Tensor | None) -> None:
        """Advances the optimizer's counters and loss scale, for a step with no gradient."""
        count = self.inner.iterations
        if is_finite is None:
            count.assign_add(1)
        elif hasattr(self.optimizer, "get_scaled_loss"):
            tf_seams.update_keras_2_loss_scale(self.optimizer, is_finite)
            count.assign_add(1)
        else:
            scale, good_steps = self.optimizer.dynamic_scale, self.optimizer.step_counter
            grows = is_finite & tf.equal(good_steps + 1, self.optimizer.dynamic_growth_steps)
            scale.assign(scale * tf.where(grows, 2.0, tf.where(is_finite, 1.0, 0.5)))
            good_steps.assign((good_steps + 1) * tf.cast(is_finite & ~grows, good_steps.dtype))
            count.assign_add(tf.cast(is_finite, count.dtype))
