"""`fit` and `evaluate` of a `PartialFCModel` under `MultiWorkerMirroredStrategy`."""

import contextlib
import inspect
import itertools
import secrets
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head.replicas import Replicas
from tf_flowext._src.keras import base
from tf_flowext._src.keras.head.metrics import OP
from tf_flowext._src.keras.head.parts import Parts
from tf_flowext._src.tf_seams import training


class OnWorkers(training.BuildsFromOneReplica, keras.Model):
    """The base of `PartialFCModel` that runs its steps on several workers.

    There Keras 3 fails to average a step's logs, and Keras 2 adds up logs that are already totals.
    """

    _parts: Parts
    train_function: Any
    test_function: Any
    distribute_reduction_method: str

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as Keras does, with arrays shuffled in one order on all workers."""
        replicas = self._parts.states[0].replicas
        if replicas.are_local or not any(hasattr(leaf, "shape") for leaf in tf.nest.flatten(x)):
            return super().fit(x, *args, **kwargs)
        given = inspect.signature(keras.Model.fit).bind(self, x, *args, **kwargs).arguments
        with _common_seed(replicas) if given.get("shuffle", True) else contextlib.nullcontext():
            return super().fit(x, *args, **kwargs)

    def make_train_function(self, force: bool = False) -> Any:
        if (steps := self._steps(self.train_step)) is None:
            return super().make_train_function(force)
        self.train_function = steps
        return steps

    def make_test_function(self, force: bool = False) -> Any:
        if (steps := self._steps(self.test_step)) is None:
            return super().make_test_function(force)
        self.test_function = steps
        return steps

    def _steps(self, step: Callable[[Any], Any]) -> "_Steps | None":
        """Returns the function that runs `step` for Keras, or None if Keras's own will do."""
        if self._parts.states[0].replicas.are_local:
            return None
        if base.IS_KERAS_3:
            return _Steps(self, step, [state.replicas for state in self._parts.states])
        if self.distribute_reduction_method == "auto":
            self.distribute_reduction_method = "first"
        return None


@contextlib.contextmanager
def _common_seed(replicas: Replicas) -> Iterator[None]:
    """Gives unseeded workers one global seed for the block, and raises if their own seeds differ.

    Each worker takes its part of every batch. Keras 2 and earlier releases of Keras 3 shuffle by the
    global seed, so without a common one an epoch would repeat some examples and miss others.
    """
    own = tf_seams.global_seed()
    rows = replicas.of_each([own is not None, (own or 0) % 2**63, secrets.randbits(31)]).tolist()
    seeds = [seed if is_set else None for is_set, seed, _ in rows]
    if len(set(seeds)) > 1:
        raise ValueError(
            f"{OP}: the workers must shuffle alike, but their replicas have the seeds {seeds}. "
            "Call keras.utils.set_random_seed with one seed everywhere, or pass shuffle=False"
        )
    if own is None:
        tf.random.set_seed(rows[0][-1])
    try:
        yield
    finally:
        if own is None:
            tf.random.set_seed(None)


class _Steps:
    """Takes the steps of one execution from an iterator, and gives the last one's logs."""

    def __init__(self, model: Any, step: Callable[[Any], Any], heads: list[Replicas]) -> None:
        self._model, self._step, self._heads, self._replicas = model, step, heads, heads[0]
        self._functions: dict[tuple[str, bool], Callable[[Any], Any]] = {}
        self._latest: tuple[Any, Callable[[Any], Any]] | None = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        if self._latest is None or self._latest[0] is not iterator:
            self._latest = iterator, self._function(getattr(iterator, "element_spec", None))
        batches = itertools.islice(iterator, self._model.steps_per_execution)
        logs = self._latest[1](next(batches))
        for batch in batches:
            logs = self._latest[1](batch)
        return logs

    def _function(self, spec: Any) -> Callable[[Any], Any]:
        """Returns the step for batches of `spec`, which is None in `train_on_batch`."""
        if self._model.run_eagerly:
            return lambda batch: self._run(batch, are_equal=False)
        marks = self._replicas.of_each([zlib.crc32(repr(spec).encode())])
        are_equal = spec is not None and bool((marks == marks[0]).all())
        if (key := (repr(spec), are_equal)) not in self._functions:
            self._functions[key] = tf.function(
                lambda batch: self._run(batch, are_equal=are_equal),
                input_signature=None if spec is None else [spec],
                autograph=False,
                reduce_retracing=True,
            )
        return self._functions[key]

    def _run(self, batch: Any, *, are_equal: bool) -> Any:
        strategy = self._replicas.strategy
        for replicas in self._heads:
            replicas.have_equal_batches = are_equal
        try:
            logs = strategy.run(self._step, (batch,))
        finally:
            for replicas in self._heads:
                replicas.have_equal_batches = False
        return strategy.experimental_local_results(strategy.run(self._averaged, (logs,)))[0]

    @base.without_autograph
    def _averaged(self, logs: Any) -> Any:
        """Returns the mean of the replicas' logs, so that every worker's callbacks decide alike."""
        values = [tf.cast(value, tf.float32) for value in tf.nest.flatten(logs)]
        if not values:
            return logs
        flat = tf.concat([tf.reshape(value, [-1]) for value in values], 0)
        means = self._replicas.total(flat) / self._replicas.count
        parts = tf.split(means, [tf.size(value) for value in values])
        shaped = [tf.reshape(part, tf.shape(x)) for part, x in zip(parts, values, strict=True)]
        return tf.nest.pack_sequence_as(logs, shaped)
