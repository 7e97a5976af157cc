"""Applies an optimizer's rule to one variable, shard by shard: densely, by rows, or fused."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.jobs.core import randomness, variables
from tf_flowext._src.jobs.train.optimizers import Optimizer
from tf_flowext._src.kernels import checks, philox
from tf_flowext._src.sharding import layouts
from tf_flowext._src.sharding.sharded import on_each
from tf_flowext._src.storage.store import Variable
from tf_flowext._src.updates import rules, storage
from tf_flowext._src.updates.clipping import square_sum
from tf_flowext._src.updates.regularizers import Regularizer
from tf_flowext._src.updates.storage import Gradient


@dataclasses.dataclass(eq=False)
class Update:
    """One step of one variable.

    Attributes:
        rate: The float64 step size.
        gradients: One for each shard, in the compute type. Empty until the backward pass is done.
        is_done: Whether the head's backward kernel has already made the update.
        rounding: For a head's bfloat16 centers, the stream that rounds them and their slots.
    """

    blob: variables.VariableBlob
    optimizer: Optimizer
    rate: tf.Tensor
    gradients: Sequence[Gradient] = ()
    is_done: bool = False
    rounding: philox.Stream | None = dataclasses.field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.blob.use.by_rows and self.variable.dtype == tf.bfloat16:
            self.rounding = randomness.stream("rounding", philox.key_of(self.variable.name))

    @property
    def variable(self) -> Variable:
        return self.blob.variable

    @property
    def dtype(self) -> tf.DType:
        """The type of the arithmetic, and of the optimizer's state unless there is `rounding`."""
        return checks.compute_dtype(self.variable.dtype)

    def transform(self, function: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """Replaces each gradient's values."""
        self.gradients = self._each(lambda g: Gradient(function(g.values), g.rows), self.gradients)

    def scale(self, factor: tf.Tensor) -> None:
        """Brings the raw gradients to the compute type, and multiplies them."""
        weight = tf.cast(factor, self.dtype)
        self.transform(lambda values: tf.cast(values, self.dtype) * weight)

    def total(self, function: Callable[[tf.Tensor], tf.Tensor], parts: Iterable[Any] = ()) -> Any:
        """The sum of a scalar `function` over distinct shards: of the gradient, or of `parts`."""
        each = self._each(function, list(parts) or [g.values for g in self.gradients])
        return tf.add_n(
            [each[rank] for rank in self.variable.placement.owners(self.variable.layout)]
        )

    def state(self) -> dict[str, Variable]:
        """The optimizer's variables for this one, which the first request creates."""
        variable, rule = self.variable, self.optimizer.rule
        alike = (variable.placement, variable.layout)
        copied = (variable.placement, variable.placement.uniform(layouts.BROADCAST))
        dtype = variable.dtype if self.rounding else self.dtype
        slots = {
            name: variables.state(f"{variable.name}-{name}", variable.shape, dtype, 0, alike)
            for name in rule.slots
        }
        return slots | {
            name: variables.state(
                f"{variable.name}-{name}", (1,), self.dtype, rules.f32(first), copied
            )
            for name, first in rule.scalars.items()
        }

    def regularize(self, regularizer: Regularizer) -> None:
        """Adds a regularizer's penalty to the gradients."""
        if regularizer:
            self.gradients = self._each(
                lambda g, w: Gradient(regularizer.added_to(g.values, w), g.rows),
                self.gradients,
                self._weights(),
            )

    def write(self, after: Any) -> None:
        """Changes the variable and its state, once the ops in `after` are done."""
        rule, state, weights = self.optimizer.rule, self.state(), self._weights()
        ranks = range(len(self.gradients))

        def rows(name: str, rank: int) -> tf.Tensor | None:
            return self.gradients[rank].rows if name in rule.slots else None

        def direction(rank: int) -> tuple[tf.Tensor, rules.State]:
            old = {
                name: tf.cast(storage.read(v.shards[rank], rows(name, rank)), self.dtype)
                for name, v in state.items()
            }
            return rule.direction(self.gradients[rank].values, old)

        halfway = self._each(direction, ranks)
        step = rules.Step(tf.cast(self.rate, self.dtype), self.optimizer.decay(self.variable.name))
        if rule.uses_norms:
            sums = (self.total(square_sum, parts) for parts in (weights, [h[0] for h in halfway]))
            size, length = (tf.cast(tf.sqrt(total), self.dtype) for total in sums)
            step = step._replace(norms=(size, length))

        def finish(rank: int) -> None:
            new, slots = rule.apply(weights[rank], halfway[rank][0], halfway[rank][1], step)
            if constraint := self.blob.use.constraint:
                new = constraint(new)
            stream = self._rounding_of(rank)
            # Only the writes wait. If the rule's constants did, constant folding could merge them
            # into the gradient that they wait for, and make a cycle.
            with tf.control_dependencies(after):
                storage.write(self.variable.shards[rank], self.gradients[rank].rows, new, stream)
                for name, variable in state.items():
                    own = stream and stream.fork(name)
                    storage.write(variable.shards[rank], rows(name, rank), slots[name], own)

        self._each(finish, ranks)

    def fused(
        self,
        factor: tf.Tensor,
        rank: int,
        done: class_scores.ForwardPass,
        d: class_scores.ScoreGradients,
    ) -> tf.Tensor:
        """The head's backward pass on one shard, which scales its gradient by `factor`."""
        self.is_done = True
        regularizer, decay = self.blob.use.regularizer, self.optimizer.decay(self.variable.name)
        l2 = regularizer.l2 + self.blob.use.l2
        step = class_scores.RowStep(
            factor, regularizer.l1, l2, self.rate, decay, self._rounding_of(rank)
        )
        shards = [variable.shards[rank] for variable in (self.variable, *self.state().values())]
        return done.update(d, shards, self.optimizer.rule, step)

    def _rounding_of(self, rank: int) -> philox.Stream | None:
        return self.rounding and self.rounding.fork("shard", rank)

    def _weights(self) -> list[tf.Tensor]:
        def read(shard: tf.Variable, gradient: Gradient) -> tf.Tensor:
            return tf.cast(storage.read(shard, gradient.rows), self.dtype)

        return self._each(read, self.variable.shards, self.gradients)

    def _each(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        return on_each(self.variable.placement, function, *columns)
