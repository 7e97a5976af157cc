"""`flow.saved_model`: says what goes into a SavedModel, with OneFlow's method names."""

import os
import re
from typing import Any

from tf_flowext._src.base import arguments
from tf_flowext._src.export import saving
from tf_flowext._src.jobs.run import portable
from tf_flowext._src.jobs.run.job import Job


class ModelBuilder:
    """Writes predict jobs and their variables to `<save_path>/<version>`, as a SavedModel.

    It holds stock TensorFlow ops and no device, so it loads anywhere without this package.
    """

    def __init__(self, save_path: str | os.PathLike[str]) -> None:
        self._path = arguments.local_path("ModelBuilder", "save_path", save_path)
        self._name = self._path.name
        self._version: int | None = None
        self._graphs: dict[str, GraphBuilder] = {}
        self._default: str | None = None

    def ModelName(self, model_name: str) -> "ModelBuilder":
        """A name to record. The default is the directory's."""
        self._name = _text("ModelName", "model_name", model_name)
        return self

    def Version(self, version: int) -> "ModelBuilder":
        """The number of the directory that `Save` makes."""
        self._version = arguments.integer("Version", "version", version, minimum=0)
        return self

    def AddFunction(self, func: Job) -> "GraphBuilder":
        """Adds a predict job as a graph. This traces the job, so its blobs have their names."""
        if not isinstance(func, Job):
            raise TypeError(f"AddFunction: pass a job from flow.global_function, got {func!r}")
        job = portable.Standalone("AddFunction", func)
        # `GraphBuilder(name, model)` may have come first.
        graph = self._graphs.get(func.name)
        if graph is None or graph._job is not None:
            graph = GraphBuilder(func.name, self)
        graph._job = job
        return graph

    def Save(self, save_model_before_graph_complete: bool = True) -> None:
        """Writes the version with the variables' current values. It appears whole or not at all.

        After another `Version`, it can be called again. The argument changes nothing.
        """
        op = "ModelBuilder.Save"
        if self._version is None:
            raise ValueError(f"{op}: the version is not set; call Version(1) first")
        if self._default is None:
            raise ValueError(f"{op}: the model has no graph; call AddFunction(job) first")
        plans = {name: graph._plan(op) for name, graph in self._graphs.items()}
        saving.save(op, self._path, self._name, self._version, plans, self._default)
        for graph in self._graphs.values():
            graph._finished = True


class GraphBuilder:
    """One job of a model, from `ModelBuilder.AddFunction`.

    With no signature it gets one called `default`, of all its parameters and results.
    """

    def __init__(self, name: str, model_builder: ModelBuilder | None = None) -> None:
        op = "GraphBuilder"
        self._name = _text(op, "name", name)
        self._owner = _owner(op, "model_builder", model_builder, ModelBuilder)
        self._job: portable.Standalone | None = None
        self._signatures: dict[str, SignatureBuilder] = {}
        self._default: str | None = None
        self._finished = False
        if model_builder is not None:
            _register(op, "the model", "graph", model_builder._graphs, name, self)
            model_builder._default = model_builder._default or name

    @property
    def name(self) -> str:
        """The job's name."""
        return self._name

    @property
    def finished(self) -> bool:
        """Whether `Finish` or `Save` has checked it."""
        return self._finished

    def AddSignature(self, signature_name: str) -> "SignatureBuilder":
        """Adds a choice of inputs and outputs. The first is the default."""
        return SignatureBuilder(signature_name, self)

    def Finish(self) -> None:
        """Checks now that the job has the signatures' blobs, as `Save` would."""
        op = "GraphBuilder.Finish"
        plan = self._plan(op)
        with plan.job.paused():
            plan.resolved(op)
        self._finished = True

    def OwnerModelBuilder(self) -> ModelBuilder | None:
        """The model that it belongs to."""
        return self._owner

    def AsDefault(self) -> "GraphBuilder":
        """Makes it the model's default graph, in place of the first."""
        if self._owner is not None:
            self._owner._default = self._name
        return self

    def _plan(self, op: str) -> saving.Plan:
        if self._job is None:
            raise ValueError(
                f"{op}: the graph {self._name!r} has no job; pass it to ModelBuilder.AddFunction"
            )
        signatures = {name: each._choice for name, each in self._signatures.items()}
        return saving.Plan(
            self._job, signatures or {"default": saving.Choice()}, self._default or "default"
        )


class SignatureBuilder:
    """Named inputs and outputs of a graph, from `GraphBuilder.AddSignature`.

    With no output it has the job's results. A parameter that the outputs need and that no `Input`
    names keeps its own name.
    """

    def __init__(self, name: str, graph_builder: GraphBuilder | None = None) -> None:
        op = "SignatureBuilder"
        self._name = _text(op, "name", name)
        self._owner = _owner(op, "graph_builder", graph_builder, GraphBuilder)
        self._choice = saving.Choice()
        if graph_builder is not None:
            graph = f"the graph {graph_builder.name!r}"
            _register(op, graph, "signature", graph_builder._signatures, name, self)
            graph_builder._default = graph_builder._default or name

    @property
    def name(self) -> str:
        """The signature's name."""
        return self._name

    def Input(self, input_name: str, lbn: str) -> "SignatureBuilder":
        """Names a parameter, given by its `logical_blob_name` or by its name in the job."""
        if not re.fullmatch(r"[A-Za-z][\w.-]*", _text("Input", "input_name", input_name), re.ASCII):
            raise ValueError(
                "Input: input_name must be a letter and then letters, digits, '_', '.' or '-', "
                f"got {input_name!r}"
            )
        return self._bind("Input", self._choice.inputs, input_name, lbn)

    def Output(self, output_name: str, lbn: str) -> "SignatureBuilder":
        """Names any blob, given by its `logical_blob_name`, or a result such as `"output_0"`."""
        name = _text("Output", "output_name", output_name)
        return self._bind("Output", self._choice.outputs, name, lbn)

    def OwnerGraphBuilder(self) -> GraphBuilder | None:
        """The graph that it belongs to."""
        return self._owner

    def AsDefault(self) -> "SignatureBuilder":
        """Makes it the graph's default signature, in place of the first."""
        if self._owner is not None:
            self._owner._default = self._name
        return self

    def _bind(self, op: str, bound: dict[str, str], name: str, lbn: str) -> "SignatureBuilder":
        _register(
            op, f"the signature {self._name!r}", op.lower(), bound, name, _text(op, "lbn", lbn)
        )
        return self


def _text(op: str, name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{op}: {name} must be a non-empty string, got {value!r}")
    return value


def _owner(op: str, name: str, value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{op}: {name} must be a {kind.__name__} or None, got {value!r}")
    return value


def _register(op: str, owner: str, kind: str, members: dict[str, Any], name: str, new: Any) -> None:
    if name in members:
        raise ValueError(f"{op}: {owner} already has the {kind} {name!r}")
    members[name] = new
