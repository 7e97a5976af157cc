"""Where a job's reader has got to. It is kept in a variable, so every checkpoint holds it."""

import itertools
from typing import NamedTuple

import tensorflow as tf
from absl import logging

from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.jobs.core import variables
from tf_flowext._src.kernels import philox
from tf_flowext._src.sharding import layouts
from tf_flowext._src.sharding.resources import Request

_HOST = Request("cpu", ((0, 0),), (1,))
_STEP_COUNTER = "System-Train-TrainStep-"


class Place(NamedTuple):
    """A place in a reader's stream.

    Attributes:
        key: Philox key of the reader's shuffles and random crops.
        passes: How many passes have ended, for a reader that stops between them.
        taken: How many records or elements the job has had since then.
    """

    key: int
    passes: int = 0
    taken: int = 0


class Position:
    """The variable `System-Reader-<job>-<n>`: a `Place`, its data's digest, and whether it trained.

    A reader calls `read` before each batch and `write` after it. If `read` gives anything but what
    was last written, a checkpoint has been loaded, and the reader must go there.

    Args:
        source: Identifies the data by its `repr`. A place in other data is not resumed.
    """

    def __init__(self, op: str, source: object) -> None:
        trace = tracing.require(op)
        self._op, self._job, self._variables = op, trace.job, trace.session.variables
        self._trains, self._digest = trace.is_training, philox.key_of(source)
        # Jobs may share a name, but never a reader.
        names = (f"System-Reader-{trace.job}-{index}" for index in itertools.count())
        name = next(name for name in names if name not in self._variables)
        self._start = Place(philox.fresh_key(name))
        where = trace.session.resources.place(_HOST), (layouts.BROADCAST,)
        first = [*self._start, self._digest, 0]
        self._variable = variables.state(name, (len(first),), tf.int64, first, where)

    def read(self) -> Place:
        """Where the next batch starts."""
        # An eager job that fails drops its new variables, but keeps its readers.
        self._variables.setdefault(self._variable.name, self._variable)
        key, passes, taken, digest, has_trained = self._variable.shards[0].numpy().tolist()
        if digest != self._digest:
            message = "tf_flowext: %s: the checkpoint was of other data, so job %r starts afresh"
            logging.warning(message, self._op, self._job)
            return self._start
        if min(passes, taken) < 0:
            raise ValueError(
                f"{self._op}: {self._variable.name!r} must hold counts, got {passes} and {taken}"
            )
        # A program that only evaluates a training run's checkpoint wants all of its own data.
        return (
            self._start if has_trained and not self._is_in_training() else Place(key, passes, taken)
        )

    def write(self, place: Place) -> None:
        """Notes where the next batch starts."""
        state = [*place, self._digest, int(self._is_in_training())]
        self._variable.shards[0].assign(state, read_value=False)

    def _is_in_training(self) -> bool:
        self._trains = self._trains or any(x.startswith(_STEP_COUNTER) for x in self._variables)
        return self._trains
