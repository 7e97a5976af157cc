"""A job: a Python function, traced once into one graph with its backward pass and update."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.base import arguments, notices
from tf_flowext._src.jobs.core import callbacks, env, session
from tf_flowext._src.jobs.core import trace as tracing
from tf_flowext._src.jobs.core.function_config import FunctionConfig
from tf_flowext._src.jobs.core.options import Options
from tf_flowext._src.jobs.io import inputs
from tf_flowext._src.jobs.run import forward, stepping, tensorrt, xla
from tf_flowext._src.jobs.run.explanation import Explanation, explained
from tf_flowext._src.native import dispatch
from tf_flowext._src.sharding import connection, notes, strategies, traffic
from tf_flowext._src.tf_seams import steps


@dataclasses.dataclass(frozen=True)
class _Built:
    scope: tracing.Scope
    function: Any
    notes: list[notes.Note]
    run: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]
    delivery: stepping.Delivery
    # What compiles or converts the step, if anything. Its text is for `explain()`.
    accelerator: Any

    def step(self, tensors: Sequence[tf.Tensor]) -> tuple[Sequence[tf.Tensor], stepping.Delivery]:
        for prepare in self.delivery.preparations:
            prepare()
        return self.run(tensors), self.delivery


class Job:
    """What `global_function` makes of a function. Call it with an array for each parameter."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        is_training: bool,
        options: Options,
    ) -> None:
        functools.update_wrapper(self, function)
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self._function, self._is_training, self._options = function, is_training, options
        self._parameters = inputs.Parameters.of(self.name, signature)
        self._annotation = signature.return_annotation
        self._micro_batches = options.accumulation_steps if is_training else 1
        if self._micro_batches > 1 and signature.parameters:
            raise ValueError(
                f"job {self.name!r} accumulates gradients, so it must make its own data, but it has "
                f"the parameters {', '.join(signature.parameters)}"
            )
        self._strategy = strategies.enclosing(self.name)
        self._built: _Built | None = None
        self._session = session.default()
        with session.locked(self._session):
            self._session.pending.pop(self.name, None)
            self._session.pending[self.name] = self._build

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with session.locked(self._session):
            self._require_callable()
            if session.eager_execution_enabled():
                tensorrt.refuse_eager(self.name, self._options)
                scope = self._scope()
                run: Callable[..., Any] = functools.partial(self._run_eagerly, scope)
            else:
                built = self._ready()
                scope, run = built.scope, built.step
            tensors = self._parameters.tensors(args, kwargs, scope.placement)
            feeds = [tensors] if self._micro_batches == 1 else self._micro_batch_feeds()
            values, delivery = _fetched(run, feeds)
        for arrays in values:
            for notify, array in zip(delivery.watchers, arrays, strict=False):
                notify(array)
        rest = [arrays[len(delivery.watchers) :] for arrays in values]
        if len(rest) == 1:
            return delivery.result(rest[0])
        return delivery.result(
            [np.concatenate([*map(np.atleast_1d, x)]) for x in zip(*rest, strict=True)]
        )

    @property
    def graph(self) -> tf.Graph:
        """The TensorFlow graph of one step."""
        with session.locked(self._session):
            self._require_callable()
            return self._ready().function.graph

    def explain(self) -> Explanation:
        """Where each variable and result lies, and what passes between ranks. It runs no step."""
        with session.locked(self._session):
            self._require_callable()
            built, variables = self._ready(), self._session.variables.values()
            return explained(
                self.name, built.function, built.notes, variables, built.delivery, built.accelerator
            )

    def _scope_for_retracing(self, op: str) -> tracing.Scope:
        """A predict job's outermost scope, once the pending jobs have made their variables."""
        if self._is_training:
            raise ValueError(f"{op}: job {self.name!r} trains; pass a predict job")
        with session.locked(self._session):
            self._require_callable()
            if self._session.pending:
                session.build_pending(self._session, self._build)
            return self._scope()

    @contextlib.contextmanager
    def _portable(self, op: str) -> Iterator[tuple[Callable[..., Any], dict[str, tf.TensorSpec]]]:
        """Gives the job's forward pass to trace again, since its own graph may hold native ops."""
        with session.locked(self._session):
            scope = self._scope_for_retracing(op)
            options = dataclasses.replace(self._options, xla=False)

            def new_trace() -> tracing.Trace:
                graph = tf.compat.v1.get_default_graph()
                return tracing.Trace(self.name, False, options, self._session, [scope], graph, None)

            with self._dropping_new_variables_on_error():
                yield forward.forward_pass(op, new_trace, self._function, self._parameters)

    def _build(self) -> _Built:
        """Traces the job's function, once. If that fails, the variables that it made are dropped."""
        return self._built or self._build_in(self._scope())

    @connection.watched
    def _build_in(self, scope: tracing.Scope) -> _Built:
        deliveries = []

        def step(*tensors: tf.Tensor) -> list[tf.Tensor]:
            marking = tf_seams.headed_for_xla if self._options.xla else contextlib.nullcontext
            stock_ops = tensorrt.tracing_for(self._options, self._is_training)
            with dispatch.final_graph(), marking(), stock_ops:
                outputs, delivery = self._trace(scope, tensors, None)
            deliveries.append(delivery)
            return outputs

        specs = self._parameters.specs(scope.placement)
        specs += [tf.TensorSpec([], tf.int64)] * (self._micro_batches > 1)
        function = tf.function(step, autograph=False)
        with self._dropping_new_variables_on_error(), notes.recording() as noted:
            with self._kernels():
                concrete = function.get_concrete_function(*specs)
            if connection.current:
                traffic.require_deliverable(f"job {self.name!r}", concrete.graph, noted)
        own = {id(x.handle) for each in self._session.variables.values() for x in each.shards}
        foreign = [each for each in concrete.trainable_variables if id(each.handle) not in own]
        if self._is_training and foreign:
            notices.warn_once(
                f"job {self.name!r} does not train the tf.Variable {foreign[0].name!r}; an "
                "optimizer updates only variables from flow.get_variable and flow.from_keras"
            )
        accelerator: Any = None
        if self._options.xla:
            devices = {note.device for note in noted if isinstance(note, notes.Rank)}
            accelerator = xla.Compiled(concrete, specs, len(devices))
        if self._options.tensorrt.enabled:
            trains, fed = self._is_training or deliveries[-1].trains, deliveries[-1].fed
            accelerator = tensorrt.accelerator(
                self.name, concrete, self._options, trains, fed, accelerator
            )
        run = accelerator.run if accelerator else tf_seams.eager_caller(concrete)
        if self._options.is_deterministic:
            run = steps.deterministic_kernels()(run)
            if connection.current:
                notices.warn_once(
                    f"job {self.name!r} asks for deterministic kernels, which other machines use "
                    "only if their workers were started with TF_DETERMINISTIC_OPS=1"
                )
        callbacks.register(self.name, concrete.graph)
        self._built = _Built(scope, concrete, noted, run, deliveries[-1], accelerator)
        self._session.releases.append(functools.partial(setattr, self, "_built", None))
        return self._built

    def _require_callable(self) -> None:
        if self._session is not session.default():
            raise RuntimeError(
                f"job {self.name!r} was dropped by clear_default_session(); define it again"
            )
        if tracing.current() or not tf.executing_eagerly():
            raise RuntimeError(
                f"job {self.name!r} cannot be called inside another job or a TensorFlow graph; "
                "put the shared code in a plain function"
            )

    def _ready(self) -> _Built:
        if self._session.pending:
            session.build_pending(self._session, self._build)
        return self._build()

    def _scope(self) -> tracing.Scope:
        env.join()
        resources, options = self._session.resources, self._options
        if options.placement:
            placement = resources.place(options.placement)
        elif self._strategy:
            placement = strategies.placement_of(self._strategy)
        else:
            placement = resources.default()
        return tracing.Scope(placement, options.is_mirrored)

    def _micro_batch_feeds(self) -> list[list[tf.Tensor]]:
        return [[tf.constant(index, tf.int64)] for index in range(self._micro_batches)]

    def _kernels(self) -> contextlib.AbstractContextManager[None]:
        """Op determinism, if it was asked for. A row-wise update is traced otherwise under it."""
        is_deterministic = self._options.is_deterministic
        return steps.deterministic_kernels() if is_deterministic else contextlib.nullcontext()

    def _run_eagerly(self, scope: tracing.Scope, tensors: Sequence[tf.Tensor]) -> Any:
        with self._dropping_new_variables_on_error(), self._kernels():
            return self._trace(scope, tensors, tf.GradientTape(watch_accessed_variables=False))

    @contextlib.contextmanager
    def _dropping_new_variables_on_error(self) -> Iterator[None]:
        variables = self._session.variables
        before = set(variables)
        try:
            yield
        except BaseException:
            for name in variables.keys() - before:
                del variables[name]
            raise

    def _trace(
        self, scope: tracing.Scope, tensors: Sequence[tf.Tensor], tape: tf.GradientTape | None
    ) -> tuple[list[tf.Tensor], stepping.Delivery]:
        graph = None if tape else tf.compat.v1.get_default_graph()
        options = dataclasses.replace(self._options, accumulation_steps=self._micro_batches)
        trace = tracing.Trace(
            self.name, self._is_training, options, self._session, [scope], graph, tape
        )
        return stepping.recorded(
            trace, self._function, self._parameters, self._annotation, self._strategy, tensors
        )


@connection.watched
def _fetched(
    run: Callable[..., Any], feeds: Sequence[Sequence[tf.Tensor]]
) -> tuple[list[list[np.ndarray]], stepping.Delivery]:
    runs = [run(feed) for feed in feeds]
    return [[output.numpy() for output in outputs] for outputs, _ in runs], runs[-1][1]


def global_function(
    type: str | FunctionConfig = "predict", function_config: FunctionConfig | None = None
) -> Callable[[Callable[..., Any]], Job]:
    """Turns a function of blobs into a job, which is called with arrays.

    The first call of any job traces all that are defined by then, once, in order. Each parameter
    is declared by a `flow.typing` placeholder as its annotation, or by a `FixedTensorDef` or
    `MirroredTensorDef` as its default. The return annotation says what a call gives; without one
    it gives a future.

    Args:
        type: `"train"` or `"predict"`. Dropout and batch statistics act only in train jobs. In the
            older form this is the config, and the job trains if that has a `train` setting.
        function_config: The job keeps a copy.

    Example:
        >>> import tf_flowext as flow
        >>> @flow.global_function()
        ... def double(x: flow.typing.Numpy.Placeholder((2,))) -> flow.typing.Numpy:
        ...     return 2 * x
        >>> double([1, 2]).tolist()
        [2.0, 4.0]
    """
    op = "global_function"
    if isinstance(type, FunctionConfig) and function_config is None:
        trains = type.options.train or type.options.accumulation_steps > 1
        return global_function("train" if trains else "predict", type)
    if callable(type):
        raise TypeError(f"{op}: write the decorator with parentheses, as @flow.global_function()")
    is_training = arguments.choice(op, "type", type, ("train", "predict")) == "train"
    if not isinstance(function_config, FunctionConfig | None):
        raise TypeError(f"{op}: function_config must be a FunctionConfig, got {function_config!r}")
    options = (function_config or FunctionConfig()).options.copy()

    def decorate(function: Callable[..., Any]) -> Job:
        # Postponed annotations may name the local variables of the code that defines the job.
        names = dict(sys._getframe(1).f_locals)
        return Job(
            function, inspect.signature(function, locals=names, eval_str=True), is_training, options
        )

    return decorate
