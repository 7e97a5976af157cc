"""The config and variables of a head that owns its centers, on the replicas of a strategy."""

import contextvars
import functools
import random
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head import sampling
from tf_flowext._src.head.config import HeadConfig, Hyperparameters
from tf_flowext._src.head.replicas import OP, Replicas
from tf_flowext._src.head.shard import ShardVariables, Slots, small_variable
from tf_flowext._src.head.table import RIGHT_LOOP, Table
from tf_flowext._src.kernels import philox
from tf_flowext._src.kernels.zeros import zeros
from tf_flowext._src.sharding import layouts
from tf_flowext._src.storage import store

# Whether the optimizer that is running was called by a head.
in_a_head_s_step = contextvars.ContextVar("in_a_head_s_step", default=False)


def _require_a_head_s_step(centers: tf.Variable) -> tf.Variable:
    """The constraint of centers whose options an optimizer alone would ignore. It calls this."""
    if not in_a_head_s_step.get():
        raise ValueError(
            f"{OP}: l2 and exclude_from_clipping do not reach an optimizer that trains the centers as "
            f"a weight. Use PartialFCModel. {RIGHT_LOOP}"
        )
    return centers


class State:
    """A head's shards in this process, by replica id. There are none until the features are known.

    Attributes:
        variables: The shards' centers, in a list that lasts as long as the head.
        slots: The state of the latest optimizer, which is the one that is saved.
        omissions: How often a model has listed its trainable variables without these centers.
        has_run_under_xla: Whether a step may have set `ShardVariables.bad_label`.
        keeps_bad_label: Whether a caller clears that label, once it has raised for it.
    """

    def __init__(self, config: HeadConfig, dtype: tf.DType, path: str, name: str) -> None:
        """`path` and `name` are those of the centers' variable, which optimizers' patterns see."""
        self.replicas = Replicas()
        if config.num_classes < self.replicas.count:
            raise ValueError(
                f"{OP}: num_classes must be at least the {self.replicas.count} replicas, "
                f"got {config.num_classes}"
            )
        self.config, self.dtype, self.path, self._name = config, dtype, path, name
        self.features: int | None = None
        self.shards: dict[int, ShardVariables] = {}
        self.variables: list[tf.Variable] = []
        self.slots = Slots()
        self.omissions = 0
        self.has_run_under_xla = self.keeps_bad_label = False
        key = sampling.key_of(config)
        self._key = random.getrandbits(63) if key is None else key
        self._slots_by_optimizer: weakref.WeakKeyDictionary[Any, Slots] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def first(self) -> ShardVariables:
        """A shard to read the shared variables from."""
        if not self.shards:
            raise ValueError(f"{OP}: it has no centers yet. Call it, or build((None, features))")
        return next(iter(self.shards.values()))

    def current(self) -> ShardVariables:
        """The shard of the replica that runs this code."""
        return self.shards[self.replicas.current()]

    def create(self, features: int) -> None:
        """Makes the shards, unless they exist. The centers do not depend on the replica count."""
        if self.shards:
            if features != self.features:
                raise ValueError(
                    f"{OP}: the centers have {self.features} features, but got {features}"
                )
            return
        shape = self.config.centers_shape(features)
        with tf.init_scope():
            unbound = sampling.FirstCenters(self.config.initializer, sampling.key_of(self.config))
            first = unbound.bound_to(self.path, shape, self.dtype)
        key = (
            philox.key_of(self._key, "centers") if first.seed is None else philox.key_of(first.seed)
        )
        draw = functools.partial(first.elements, philox.Stream(key), self.dtype)
        is_plain = not (self.config.l2 or self.config.exclude_from_clipping)
        shards, constraint = {}, None if is_plain else _require_a_head_s_step
        for replica, device in self.replicas.devices.items():
            span = layouts.balanced(range(shape[0]), self.replicas.count, replica)
            with tf_seams.eagerly_on(device):
                sizes = (len(span), *shape[1:])
                first_value = zeros(sizes, self.dtype, device)
                centers = tf_seams.keras_weight(first_value, self._name, self.path, constraint)
                del first_value
                store.fill(centers, draw, shape, (span, *[None] * len(sizes[1:])))
                shards[replica] = ShardVariables(
                    span,
                    centers,
                    key=small_variable(self._key),
                    draws=small_variable(0),
                    norm_statistics=small_variable(self.config.first_margin_state, self.dtype),
                    hyperparameters=small_variable(self.config.hyperparameters.flat(), self.dtype),
                    bad_label=small_variable(-1),
                )
        self.features, self.shards = features, shards
        self.variables += [shard.centers for shard in shards.values()]

    def configure(self, name: str, value: Any) -> None:
        """Changes one option, from the next step on."""
        self.config = self.config.changed(OP, name, value)
        for shard in self.shards.values():
            with tf_seams.eagerly_on(shard.centers.device):
                shard.hyperparameters.assign(self.config.hyperparameters.flat())

    def hyperparameters(self) -> Hyperparameters:
        """This replica's hyperparameters, as tensors."""
        return Hyperparameters.from_flat(tf.unstack(self.current().hyperparameters.read_value()))

    @functools.cached_property
    def table(self) -> Table:
        """The centers over all the shards."""
        _ = self.first
        return self._table(self.variables)

    def slot_table(self, name: str) -> Table:
        """A slot of the latest optimizer over all the shards."""
        return self._table([self.slots.of(shard).variables[name] for shard in self.shards.values()])

    def _table(self, parts: Sequence[tf.Variable]) -> Table:
        shape = (self.config.num_classes, *parts[0].shape[1:])
        return Table(self.replicas, shape, [shard.span for shard in self.shards.values()], parts)

    def owns(self, variable: Any) -> bool:
        """Whether `variable` is the centers, in any of their forms."""
        forms = (*self.variables, self.table, self.table.mirror) if self.shards else ()
        return any(variable is form for form in forms)

    def trained_variable(self) -> tf.Variable:
        """The variable that this replica reads its centers from: the mirror, or else its shard."""
        return self.current().centers if self.table.mirror is None else self.table.mirror

    def read_centers(self) -> tf.Tensor:
        """This replica's span of the centers, from `trained_variable`."""
        shard, mirror = self.current(), self.table.mirror
        if mirror is None:
            return shard.centers.read_value()
        return mirror[shard.span.start : shard.span.stop]

    def whole_variable(self) -> tf.Variable:
        """All the centers as one variable, for an optimizer that cannot go by rows.

        Under a strategy it is a mirror: a copy on each replica, which they read from then on.
        """
        if not self.replicas.has_strategy:
            return self.first.centers
        if self.table.mirror is None:
            self.replicas.across(self._make_mirror)
        return self.table.mirror

    def _make_mirror(self) -> None:
        with tf.init_scope():
            value = self.table.read_value()
            with self.replicas.strategy.scope():
                only_first = tf.VariableAggregation.ONLY_FIRST_REPLICA
                mirror = tf.Variable(value, name=f"{self._name}/", aggregation=only_first)
        # Keras 3 reads these from each weight.
        mirror.regularizer, mirror.path = None, self.path
        self.table.mirror = mirror

    def drop_mirror(self) -> None:
        """Goes back to the shards alone."""
        if self.shards and self.table.mirror is not None:
            value, self.table.mirror = self.table.numpy(), None
            self.table.assign(value)

    def expect(self, optimizer: Any) -> None:
        """Makes the state of a newly compiled `optimizer` the one that is saved and restored."""
        known = self._slots_by_optimizer
        # State that was restored before any optimizer came waits for `claim`.
        if optimizer in known or not self.slots.is_restored or self.slots in known.values():
            self.slots = known.setdefault(optimizer, Slots())

    def return_to(self, optimizer: Any) -> None:
        """Makes the state of `optimizer` the one that is saved and restored, if it has stepped."""
        if (slots := self._slots_by_optimizer.get(optimizer)) and slots.is_claimed:
            self.slots = slots

    def claim(self, optimizer: Any, names: Sequence[str], *, resumes: bool) -> Slots:
        """The state of `optimizer`, for a step. A new one starts afresh.

        Args:
            resumes: Whether a new optimizer has taken steps before, and so gets the restored state.
        """
        if optimizer not in self._slots_by_optimizer:
            is_its_own = resumes and self.slots.is_restored
            self._slots_by_optimizer[optimizer] = self.slots if is_its_own else Slots()
        self.slots = self._slots_by_optimizer[optimizer]
        self.slots.is_claimed, self.slots.is_restored = True, False
        self.slots.keep(names)
        return self.slots
