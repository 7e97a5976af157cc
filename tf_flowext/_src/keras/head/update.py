"""One optimizer step: of a replica's centers by rows, and of other variables along with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.jobs.train.update import square_sum
from tf_flowext._src.keras.head.optimizers import Settings
from tf_flowext._src.keras.head.state import State
from tf_flowext._src.updates import rules, storage
from tf_flowext._src.updates.storage import Gradient


class Update:
    """Make it before the optimizer takes its step, because it reads the optimizer's state."""

    def __init__(self, state: State, settings: Settings, *, steps_optimizer: bool) -> None:
        """Without `steps_optimizer`, a schedule follows the head's own count of updates."""
        self._state, self._settings, self._shard = state, settings, state.current()
        self._dtype, self._steps_optimizer = state.dtype, steps_optimizer
        self._step = settings.inner.iterations if steps_optimizer else self._shard.updates

    def backward(self, done: class_scores.ForwardPass, d: class_scores.ScoreGradients) -> Any:
        """The head's backward pass. Unless the whole gradient is needed first, it updates the rows."""
        settings, shard = self._settings, self._shard
        constants = settings.rule.native_constants
        needs_whole = settings.clips or settings.skips_overflow
        if (
            needs_whole
            or settings.treatment(shard.centers).decay
            or not (constants and done.can_update)
        ):
            return done.gradients(d)
        rate, step_size = self._rates()
        # The kernel multiplies the decay by the step size, but Keras by the learning rate.
        decay = settings.decay(shard.centers) * tf.math.divide_no_nan(rate, step_size)
        step = class_scores.RowStep(1 / settings.gradient_scale(tf.float64), 0, 0, step_size, decay)
        variables = [shard.centers, *(shard.slots[name] for name in settings.rule.slots)]
        d_embeddings = done.update(d, variables, settings.rule, step)
        shard.updates.assign_add(1)
        return d_embeddings, None

    def apply(self, gradient: Gradient | None, others: Sequence[tuple[Any, Any]]) -> None:
        """Applies the centers' gradient, if one is left to apply, and steps the optimizer."""
        settings, replicas = self._settings, self._state.replicas
        pairs = [(g, variable) for g, variable in others if g is not None]
        rest, scale = [g for g, _ in pairs], settings.gradient_scale(self._dtype)
        own = tf.zeros([0], self._dtype) if gradient is None else gradient.values
        is_finite = self._is_finite([own, *rest]) if settings.skips_overflow else None
        if settings.clips:
            own, rest = self._clipped(own, rest, scale)
        if gradient is not None:
            with tf.device(self._shard.centers.device):
                self._write(Gradient(own / scale, gradient.rows), is_finite)
        if rest and is_finite is not None:
            # This is how the optimizer learns of an overflow in the centers or on another replica.
            mark = tf.where(is_finite, 1.0, math.nan)
            rest[0] = _mapped(lambda g: g * tf.cast(mark, g.dtype), rest[0])
        if rest:
            settings.optimizer.apply_gradients(zip(rest, (v for _, v in pairs), strict=True))
        elif self._steps_optimizer:
            # Keras counts no step that has no gradients, which would stall a schedule.
            count = settings.inner.iterations
            if replicas.count == 1:
                count.assign_add(1)
            else:
                tf.distribute.get_replica_context().merge_call(
                    lambda _: (count.assign_add(1), ())[1]
                )

    def _rates(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Makes the slots, and gives the learning rate and the rule's step size."""
        rule = self._settings.rule
        self._state.keep_slots(rule.slots)
        self._state.slots_in_use = rule.slots
        rate = self._settings.rate(self._step, self._shard.centers)
        return rate, rule.rate(rate, self._shard.updates.read_value())

    def _write(self, gradient: Gradient, is_finite: tf.Tensor | None) -> None:
        rule, shard, rows = self._settings.rule, self._shard, gradient.rows
        rate, step_size = (tf.cast(value, self._dtype) for value in self._rates())
        weights = storage.read(shard.centers, rows)
        slots = {name: storage.read(shard.slots[name], rows) for name in rule.slots}
        decay = self._settings.decay(shard.centers)
        decayed = weights - rate * decay * weights if decay else weights
        if own := self._settings.treatment(shard.centers).decay:
            eta = tf.cast(self._settings.annealing(self._step), self._dtype)
            decayed -= eta * own.added_to(tf.zeros([], self._dtype), weights)
        new, after = rule.apply(
            decayed, *rule.direction(gradient.values, slots), rules.Step(step_size)
        )
        changes = [(shard.slots[name], slots[name], after[name]) for name in slots]
        for variable, old, value in [(shard.centers, weights, new), *changes]:
            storage.write(
                variable, rows, value if is_finite is None else tf.where(is_finite, value, old)
            )
        shard.updates.assign_add(1 if is_finite is None else tf.cast(is_finite, tf.int64))

    def _is_finite(self, gradients: Sequence[Any]) -> tf.Tensor:
        each = [tf.reduce_all(tf.math.is_finite(_values(g))) for g in gradients]
        return tf.equal(self._state.replicas.total(tf.cast(~tf.reduce_all(each), tf.float32)), 0)

    def _clipped(self, own: tf.Tensor, rest: list[Any], scale: tf.Tensor) -> tuple[Any, list[Any]]:
        """Clips as one replica would, with the centers as one of the optimizer's variables.

        The optimizer's own clipping then has nothing left to do. It would leave the centers out of
        the global norm, and Keras 3 would clip each replica's gradients before summing them.
        """
        inner, replicas = self._settings.inner, self._state.replicas
        if rest and replicas.count > 1:
            rest = tf.distribute.get_replica_context().all_reduce("SUM", rest)
        gradients = [own, *map(_without_repeats, rest)]
        limit = tf.cast(scale, tf.float64) * (
            inner.clipnorm or inner.global_clipnorm or inner.clipvalue
        )
        if inner.clipvalue:
            clipped = [_mapped(lambda x: _within(x, tf.cast(limit, x.dtype)), g) for g in gradients]
        else:
            squares = [replicas.total(square_sum(own))]
            squares += [square_sum(_values(g)) for g in gradients[1:]]
            if inner.global_clipnorm:
                squares = [tf.add_n(squares)] * len(squares)
            factors = (limit / tf.maximum(tf.sqrt(total), limit) for total in squares)
            clipped = list(map(_times, gradients, factors))
        # The optimizer will sum the replicas' gradients again.
        return clipped[0], [
            _times(g, tf.constant(1 / replicas.count, tf.float64)) for g in clipped[1:]
        ]


def _values(gradient: Any) -> tf.Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _mapped(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(function(gradient.values), gradient.indices, gradient.dense_shape)
    return function(gradient)


def _times(gradient: Any, factor: tf.Tensor) -> Any:
    return _mapped(lambda values: values * tf.cast(factor, values.dtype), gradient)


def _within(values: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(values, -limit, limit)


def _without_repeats(gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    values, rows = Gradient.summing(gradient)
    return tf.IndexedSlices(values, tf.cast(rows, gradient.indices.dtype), gradient.dense_shape)
