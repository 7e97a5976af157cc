"""The config and variables of a head that owns its centers, on the replicas of a strategy."""

import contextvars
import functools
import random
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head import sampling
from tf_flowext._src.head.config import HeadConfig, Hyperparameters
from tf_flowext._src.head.replicas import OP, Replicas
from tf_flowext._src.head.shard import ShardVariables, Slots, small_variable
from tf_flowext._src.head.table import MINIMIZE_HINT, Table
from tf_flowext._src.kernels import philox
from tf_flowext._src.kernels.zeros import zeros
from tf_flowext._src.sharding import layouts
from tf_flowext._src.storage import keras_initializers, store

# Whether the optimizer that is running was called by a head.
in_head_step = contextvars.ContextVar("in_head_step", default=False)


def _require_head_step(centers: tf.Variable) -> tf.Variable:
    """Raises if an optimizer alone updates `centers`. It is their variable's constraint."""
    if not in_head_step.get():
        raise ValueError(
            f"{OP}: l2 and exclude_from_clipping do not reach an optimizer that trains the centers as "
            f"a weight, nor does the rounding that bfloat16 centers need. Use PartialFCModel. "
            f"{MINIMIZE_HINT}"
        )
    return centers


class State:
    """A head's shards in this process, by replica id. There are none until the features are known.

    Attributes:
        dtype: The type in which the head computes.
        storage_dtype: The type of the centers and of their slots.
        variables: The shards' centers, in a list that lasts as long as the head.
        slots: The state of the latest optimizer, which is the one that is saved.
        slots_by_optimizer: The state of each optimizer that still exists.
        omissions: How often a model has listed its trainable variables without these centers.
        has_run_under_xla: Whether a step may have set `ShardVariables.bad_label`.
        keeps_bad_label: Whether a caller clears `bad_label`, once it has raised for it.
        assets_to_write: The assets folder of the `.keras` file that is being written, if any.
        assets_to_read: The assets folder of the latest file to be read, on disk or in the archive.
    """

    def __init__(self, config: HeadConfig, dtype: tf.DType, path: str, name: str) -> None:
        """Starts with no shards. `path` and `name` name the centers for an optimizer's patterns."""
        self.replicas = Replicas()
        if config.num_classes < self.replicas.count:
            raise ValueError(
                f"{OP}: num_classes must be at least the {self.replicas.count} replicas, "
                f"got {config.num_classes}"
            )
        if config.centers_dtype and dtype != tf.float32:
            raise ValueError(
                f'{OP}: centers_dtype="{config.centers_dtype}" needs a float32 head, got {dtype.name}'
            )
        self.config, self.dtype, self.path, self._name = config, dtype, path, name
        self.storage_dtype = tf.as_dtype(config.centers_dtype or dtype)
        self.assets_to_write: Path | None = None
        self.assets_to_read: Path | zipfile.Path | None = None
        self.features: int | None = None
        self.shards: dict[int, ShardVariables] = {}
        self.variables: list[tf.Variable] = []
        self.slots = Slots()
        self.omissions = 0
        self.has_run_under_xla = self.keeps_bad_label = False
        key = sampling.key_of(config)
        # Every replica computes the whole batch's random margins, so all need one key.
        self._key = (
            int(self.replicas.of_each([random.getrandbits(63)])[0, 0]) if key is None else key
        )
        self.slots_by_optimizer: weakref.WeakKeyDictionary[Any, Slots] = weakref.WeakKeyDictionary()

    @property
    def first(self) -> ShardVariables:
        """A shard to read the shared variables from."""
        if not self.shards:
            raise ValueError(f"{OP}: it has no centers yet. Call it, or build((None, features))")
        return next(iter(self.shards.values()))

    @property
    def is_rounded(self) -> bool:
        """Whether the centers are stored in a narrower type than the head computes in."""
        return self.storage_dtype != self.dtype

    def current(self) -> ShardVariables:
        """Returns the shard of the replica that runs this code."""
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
        initializer = self.config.initializer
        if self.is_rounded:
            # Keras's would draw a whole float32 array, twice the size of the centers.
            initializer = keras_initializers.in_pieces(initializer, shape) or initializer
        with tf.init_scope():
            unbound = sampling.CenterInitializer(initializer, sampling.key_of(self.config))
            first = unbound.bound_to(self.path, shape, self.dtype)
        key = (
            philox.key_of(self._key, "centers") if first.seed is None else philox.key_of(first.seed)
        )

        def draw(start: int, count: int) -> tf.Tensor:
            values = first.elements(philox.Stream(key), self.dtype, start, count)
            return tf.cast(values, self.storage_dtype)

        is_plain = not (self.config.l2 or self.config.exclude_from_clipping or self.is_rounded)
        shards, constraint = {}, None if is_plain else _require_head_step
        for replica, device in self.replicas.devices.items():
            span = layouts.balanced(range(shape[0]), self.replicas.count, replica)
            with tf_seams.eagerly_on(device):
                sizes = (len(span), *shape[1:])
                first_value = zeros(sizes, self.storage_dtype, device)
                centers = tf_seams.keras_weight(first_value, self._name, self.path, constraint)
                del first_value
                store.fill(centers, draw, shape, (span, *[None] * len(sizes[1:])))
                shards[replica] = ShardVariables(
                    span,
                    centers,
                    key=small_variable(self._key),
                    step=small_variable(0),
                    norm_statistics=small_variable(self.config.first_margin_state, self.dtype),
                    hyperparameters=small_variable(self.config.hyperparameters.flat(), self.dtype),
                    bad_label=small_variable(-1),
                    usage=tf_seams.plain_variable(tf.zeros(sizes[:2])) if len(shape) == 3 else None,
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
        """Returns this replica's hyperparameters, as tensors."""
        return Hyperparameters.from_flat(tf.unstack(self.current().hyperparameters.read_value()))

    @functools.cached_property
    def table(self) -> Table:
        """The centers of all the shards, as one array."""
        _ = self.first
        return self.table_of(self.variables)

    def slot_table(self, name: str) -> Table:
        """Returns a slot of the latest optimizer over all the shards, as one array."""
        return self.table_of(
            [self.slots.of(shard).variables[name] for shard in self.shards.values()]
        )

    @property
    def usage_table(self) -> Table:
        """The votes for each sub-center over all the shards: `(classes, sub_centers)`."""
        return self.table_of([shard.usage for shard in self.shards.values()])

    def table_of(self, parts: Sequence[tf.Variable]) -> Table:
        """Returns `parts`, a variable of each shard in their order, as one array."""
        shape = (self.config.num_classes, *parts[0].shape[1:])
        return Table(self.replicas, shape, [shard.span for shard in self.shards.values()], parts)

    def owns(self, variable: Any) -> bool:
        """Returns whether `variable` is the centers: a shard, their table or their mirror."""
        forms = (*self.variables, self.table, self.table.mirror) if self.shards else ()
        return any(variable is form for form in forms)

    def trained_variable(self) -> tf.Variable:
        """Returns the variable that this replica reads its centers from: the mirror or its shard."""
        return self.current().centers if self.table.mirror is None else self.table.mirror

    def read_centers(self) -> tf.Tensor:
        """Reads this replica's span of the centers from `trained_variable`."""
        shard, mirror = self.current(), self.table.mirror
        if mirror is None:
            return shard.centers.read_value()
        return mirror[shard.span.start : shard.span.stop]

    def whole_variable(self) -> tf.Variable:
        """Returns all the centers as one variable, for an optimizer that cannot go by rows.

        Under a strategy it is a mirror: a copy on each replica, which they read from then on.
        """
        if self.is_rounded:
            raise ValueError(
                f"{OP}: {self.storage_dtype.name} centers need an optimizer that goes by rows, such "
                "as SGD or Adam. Any other would round its small steps away"
            )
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
        mirror.regularizer, mirror.path, mirror.overwrite_with_gradient = None, self.path, False
        self.table.mirror = mirror

    def drop_mirror(self) -> None:
        """Copies the mirror back into the shards, and frees it."""
        if self.shards and self.table.mirror is not None:
            value, self.table.mirror = self.table.numpy(), None
            self.table.assign(value)

    def expect_optimizer(self, optimizer: Any) -> None:
        """Makes the state of a newly compiled `optimizer` the one that is saved and restored."""
        known = self.slots_by_optimizer
        # State that was restored before any optimizer came waits for `claim_slots`.
        if optimizer in known or not self.slots.is_restored or self.slots in known.values():
            self.slots = known.setdefault(optimizer, Slots())

    def select_optimizer(self, optimizer: Any) -> None:
        """Makes the state of `optimizer` the one that is saved and restored, if it has stepped."""
        if (slots := self.slots_by_optimizer.get(optimizer)) and slots.is_claimed:
            self.slots = slots

    def claim_slots(self, optimizer: Any, names: Sequence[str], *, resumes: bool) -> Slots:
        """Returns the slots of `optimizer` for a step. A new optimizer starts afresh.

        Args:
            resumes: Whether a new optimizer has taken steps before, and so gets the restored state.
        """
        if optimizer not in self.slots_by_optimizer:
            is_its_own = resumes and self.slots.is_restored
            self.slots_by_optimizer[optimizer] = self.slots if is_its_own else Slots()
        self.slots = self.slots_by_optimizer[optimizer]
        self.slots.is_claimed, self.slots.is_restored = True, False
        self.slots.keep(names)
        return self.slots
