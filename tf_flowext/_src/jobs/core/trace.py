"""The record of one run of a job's Python function."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tf_flowext._src.sharding.placement import Placement
from tf_flowext._src.tf_seams import custom_gradients

if TYPE_CHECKING:
    from tf_flowext._src.jobs.core.blob import Blob
    from tf_flowext._src.jobs.core.calls import Call
    from tf_flowext._src.jobs.core.function_config import Options
    from tf_flowext._src.jobs.core.session import Session
    from tf_flowext._src.jobs.core.variables import VariableBlob
    from tf_flowext._src.jobs.io.watch import Watcher
    from tf_flowext._src.jobs.train.optimizers import Training


@dataclasses.dataclass(frozen=True)
class Scope:
    """What the enclosing `flow.scope` blocks have set."""

    placement: Placement
    is_mirrored: bool = False
    namespace: tuple[str, ...] = ()
    allows_qat: bool = True


@dataclasses.dataclass(eq=False)
class Trace:
    """What the function has asked for so far. Nothing is written until it has returned.

    Attributes:
        scopes: The job's own scope, and then each one that is open.
        graph: The job's graph, or None when it runs eagerly. Then `tape` records it.
        written: The tensors that `writes` will store.
        writes: For the name of each variable that an op writes, a function that does it.
        penalties: For each Keras layer, its losses. Like regularizers, they only add to gradients.
        preparations: What to call before each run of the graph, such as a reader's next batch.
        fed: The variables that `preparations` fill.
        named: The blobs that can be found by their op's name.
        calls: The `flow.*` ops that have returned, if there is a graph.
        memo: Whatever else an op keeps for the length of the trace.
    """

    job: str
    is_training: bool
    options: Options
    session: Session
    scopes: list[Scope]
    graph: tf.Graph | None
    tape: tf.GradientTape | None
    variables: dict[str, VariableBlob] = dataclasses.field(default_factory=dict)
    writes: dict[str, Callable[[], None]] = dataclasses.field(default_factory=dict)
    written: list[tf.Tensor] = dataclasses.field(default_factory=list)
    preparations: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    fed: list[tf.Variable] = dataclasses.field(default_factory=list)
    losses: list[Blob] = dataclasses.field(default_factory=list)
    penalties: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)
    training: Training | None = None
    watchers: list[Watcher] = dataclasses.field(default_factory=list)
    diff_watchers: list[Watcher] = dataclasses.field(default_factory=list)
    named: dict[str, Blob] = dataclasses.field(default_factory=dict)
    calls: list[Call] = dataclasses.field(default_factory=list)
    memo: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def scope(self) -> Scope:
        return self.scopes[-1]

    def full_name(self, name: str) -> str:
        """`name` behind the open namespaces."""
        return "-".join((*self.scope.namespace, name))

    def count(self, kind: str) -> int:
        """0 the first time that the job asks for `kind`, then 1, and so on."""
        counts = self.memo.setdefault("counts", {})
        counts[kind] = counts.get(kind, -1) + 1
        return counts[kind]

    def write(self, op: str, variable: str, function: Callable[[], None]) -> None:
        """Has `function` write `variable` once everything else in the step has read it."""
        if variable in self.writes:
            raise ValueError(f"{op}: job {self.job!r} writes the variable {variable!r} twice")
        self.writes[variable] = function

    def find(self, op: str, logical_blob_name: str) -> Blob:
        """The blob called `"<op's name>/out"`."""
        if (blob := self.named.get(logical_blob_name.rsplit("/", 1)[0])) is None:
            raise ValueError(
                f"{op}: job {self.job!r} has no blob {logical_blob_name!r}; "
                "pass a blob's logical_blob_name"
            )
        return blob

    def outermost(self) -> contextlib.AbstractContextManager[Any]:
        """Leaves any `tf.cond` or loop, for making a tensor that the whole job may use."""
        return self.graph.as_default() if self.graph else contextlib.nullcontext()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the trace that ops record into."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if self.graph:
                custom_gradients.adopt_all(self.graph)


_current: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


def current() -> Trace | None:
    """The job being traced by this thread, if any."""
    return _current.get()


def require(op: str) -> Trace:
    """The job being traced, for an op that means nothing outside one."""
    if (trace := current()) is None:
        raise RuntimeError(f"{op}: call this inside a function decorated with flow.global_function")
    return trace


def require_unconditional(op: str) -> Trace:
    """`require`, for an op that takes effect after the trace, where no branch can hold it back."""
    trace = require(op)
    if trace.graph and tf.compat.v1.get_default_graph() is not trace.graph:
        raise ValueError(
            f"{op}: this acts once in every call of job {trace.job!r}, so it cannot be inside "
            "tf.cond, a loop or another tf.function; apply it to that block's result"
        )
    return trace


def is_predicting() -> bool:
    """Whether this is a predict job. Outside any job, it is not."""
    trace = current()
    return trace is not None and not trace.is_training
