"""Every use of a private TensorFlow API. A test keeps them out of the other files."""

import abc
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2
from tensorflow.python.eager import context, forwardprop_util
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import kernels, ops
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable import base as trackable
from tensorflow.python.training.saving import saveable_object
from tensorflow.python.util import _pywrap_util_port

_xla_graph: contextvars.ContextVar[Any] = contextvars.ContextVar("xla_graph", default=None)


def compiling_with_xla() -> bool:
    """Whether the graph being traced is known to be headed for XLA."""
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    return _is_within(graph, _xla_graph.get()) or control_flow_util.GraphOrParentsInXlaContext(
        graph
    )


def _is_within(graph: tf.Graph, outer: tf.Graph | None) -> bool:
    while outer is not None and graph is not outer and graph.building_function:
        graph = graph.outer_graph
    return graph is outer


@contextlib.contextmanager
def headed_for_xla() -> Iterator[None]:
    """Marks the ops that the block adds to the current graph as ones for XLA to cluster."""
    token = _xla_graph.set(tf.compat.v1.get_default_graph())
    try:
        with xla_scope():
            yield
    finally:
        _xla_graph.reset(token)


def xla_scope() -> contextlib.AbstractContextManager[Any]:
    """In `headed_for_xla`, marks the ops of a branch or a loop too, which do not inherit that."""
    if _xla_graph.get() is None or not compiling_with_xla():
        return contextlib.nullcontext()
    value = tf.compat.v1.AttrValue
    marks = {"_XlaCompile": value(b=True), "_XlaScope": value(s=b"job")}
    marks["_XlaSeparateCompiledGradients"] = value(b=False)
    return tf.compat.v1.get_default_graph()._attr_scope(marks)


@functools.cache
def xla_knows(op: str) -> bool:
    """Whether XLA has a kernel for ops of this type."""
    _register_xla_kernels()
    found = kernels.get_registered_kernels_for_op(op).kernel
    return any(kernel.device_type == "XLA_CPU_JIT" for kernel in found)


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow does so when it first compiles something."""
    with eagerly_on("/device:CPU:0"):
        tf.function(lambda: tf.constant(0), autograph=False, jit_compile=True)()


def clustering_caller(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """`flat_caller`, without the rewrites that would replace marked ops by unmarked ones."""
    call, before = flat_caller(function), context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(before.config_proto_serialized)
    rewrites = config.graph_options.rewrite_options
    rewrites.remapping = rewrites.arithmetic_optimization = rewrites.layout_optimizer = rewrites.OFF
    options = context.FunctionCallOptions(config_proto=config)

    def run(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        own = context.context()
        before, own.function_call_options = own.function_call_options, options
        try:
            return call(tensors)
        finally:
            own.function_call_options = before

    return run


def saving() -> bool:
    """Whether the graph being traced is going into a SavedModel."""
    return save_context.in_save_context()


def differentiating_forward() -> bool:
    """Whether a `tf.autodiff.ForwardAccumulator` is open."""
    for_each_accumulator, _ = forwardprop_util.pack_tangents([])
    return bool(for_each_accumulator)


def have_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether an open `tf.autodiff.ForwardAccumulator` follows any of `tensors`."""
    _, tangents = forwardprop_util.pack_tangents([x for x in tensors if tf.is_tensor(x)])
    return bool(tangents)


def uses_onednn() -> bool:
    """Whether oneDNN's kernels replace TensorFlow's own on this machine's CPU."""
    return _pywrap_util_port.IsMklEnabled()


def global_seed() -> int | None:
    """The seed given to `tf.random.set_seed`, if any."""
    return context.global_seed()


def flat_caller(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """Calls a concrete function on tensors already known to match, without checking them again."""
    captured = function.captured_inputs
    return lambda tensors: function._call_flat(list(tensors), captured) or ()


def eager_caller(function: Any) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
    """A quicker `flat_caller`, for eager calls whose results no tape needs to differentiate."""
    atomic, captured = function._inference_function, list(function.captured_inputs)
    name, count = atomic.name, len(function.outputs)

    def run(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        # This names the line of Python that made a failing op.
        with atomic_function.InterpolateRuntimeError(atomic):
            return context.context().call_function(name, [*tensors, *captured], count) or ()

    return run


def host_tensor(array: np.ndarray) -> tf.Tensor:
    """An eager tensor that may share the array's memory. Unlike `tf.constant`, it runs no op."""
    context.ensure_initialized()
    return ops.EagerTensor(array, "/device:CPU:0")


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes the ops that read `old` read `new`, which must not depend on them."""
    for op in old.consumers():
        for index, tensor in enumerate(list(op.inputs)):
            if tensor is old:
                replace_input(op, index, new)


def plain_variable(value: tf.Tensor, name: str | None = None) -> tf.Variable:
    """A variable that no enclosing strategy mirrors, and that makes no `tf.function` retrace."""
    return resource_variable_ops.ResourceVariable(value, trainable=False, name=name)


class Checkpointed(tf.__internal__.tracking.Trackable):
    """Gives a `tf.train.Checkpoint` tensors to write, and takes those that it reads.

    The names must never vary. The shapes may.
    """

    def __init__(
        self, save: Callable[[], dict[str, Any]], restore: Callable[[dict[str, Any]], None]
    ) -> None:
        self._save, self._restore = save, restore

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return self._save()

    def _restore_from_tensors(self, restored_tensors: dict[str, Any]) -> None:
        self._restore(restored_tensors)


class KerasWeight(resource_variable_ops.ResourceVariable):
    """A `plain_variable` with what Keras 3 reads from each of a layer's weights."""

    regularizer = None

    @property
    def path(self) -> str:
        return self.name.removesuffix(":0").rpartition("/")[2]

    @property
    def _value(self) -> tf.Variable:
        return self


def keras_sublayers(layer: Any) -> list[Any]:
    """The layers inside `layer`, at any depth, in the order of their attributes."""
    return list(layer._flatten_layers(include_self=False))


def keras_schedule(optimizer: Any) -> Any:
    """What a Keras optimizer has as its learning rate, before any schedule is evaluated."""
    return optimizer._learning_rate


def keras_decays(optimizer: Any, variable: tf.Variable) -> bool:
    """Whether `exclude_from_weight_decay` leaves `variable` to be decayed."""
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return not optimizer._is_excluded_from_weight_decay(variable)
    return optimizer._use_weight_decay(variable)


def create_plain_variable(**settings: Any) -> tf.Variable:
    """A `plain_variable`, from what `tf.Variable` passes to a variable creator."""
    return resource_variable_ops.default_variable_creator_v2(None, **settings)


def zeroed_variable(
    shape: Sequence[int | None], dtype: tf.DType, name: str, zeros: Callable[..., tf.Tensor]
) -> tf.Variable:
    """A `plain_variable` of `zeros(sizes, dtype, device)`, whose buffer nothing else holds.

    A write would copy a shared buffer. Another machine frees an eager tensor some time after its
    last use, so there must be none.
    """
    variable = resource_variable_ops.UninitializedVariable(
        shape=shape, dtype=dtype, trainable=False, name=name
    )

    @tf.function(autograph=False)
    def fill(sizes: tf.Tensor) -> None:
        with tf.device(variable.device):
            variable.assign(zeros(sizes, dtype, variable.device), read_value=False)

    fill.get_concrete_function(tf.TensorSpec([len(shape)], tf.int64))(tf.constant(shape, tf.int64))
    return variable


def empty_variable(spec: tf.TensorSpec) -> tf.Variable:
    """A `plain_variable` with no value yet, which takes any tensor that fits `spec`."""
    return resource_variable_ops.UninitializedVariable(
        shape=spec.shape, dtype=spec.dtype, trainable=False
    )


@contextlib.contextmanager
def eagerly_on(device: str | None) -> Iterator[None]:
    """Runs the block now, whatever graph or tape is open: on `device`, or if None where it is."""
    with tf.init_scope(), contextlib.ExitStack() as stack:
        if device:
            stack.enter_context(context.device(None))
            stack.enter_context(context.device(device))
        yield


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    """Gives an op of a graph that is still being traced another input of the same type and shape."""
    op._update_input(index, tensor)


def is_eager_dataset(dataset: tf.data.Dataset) -> bool:
    """Whether `dataset` was made outside any graph, so that Python can iterate over it."""
    return not tf.is_symbolic_tensor(dataset._variant_tensor)


def has_default_reduction(strategy: tf.distribute.Strategy) -> bool:
    """Whether a `MirroredStrategy` was given no `cross_device_ops`."""
    return strategy.extended._cross_device_ops is strategy.extended._collective_ops


def slice_spec(shape: Sequence[int], region: Sequence[range]) -> str:
    """How a TensorFlow checkpoint names one block of a tensor. The whole of it has no name."""
    if tuple(map(len, region)) == tuple(shape):
        return ""
    return " ".join([*map(str, shape), ":".join(f"{span.start},{len(span)}" for span in region)])


def object_graph(keys: Mapping[str, str]) -> bytes:
    """The entry that makes a checkpoint object-based, for variables with these names and keys."""
    graph = trackable_object_graph_pb2.TrackableObjectGraph()
    graph.nodes.add().has_checkpoint_values.value = True
    for name, key in keys.items():
        graph.nodes[0].children.add(node_id=len(graph.nodes), local_name=name)
        node = graph.nodes.add()
        node.has_checkpoint_values.value = True
        node.attributes.add(name=trackable.VARIABLE_VALUE_KEY, full_name=name, checkpoint_key=key)
    return graph.SerializeToString()


class SavedInSlices(trackable.Trackable):
    """A tensor in shards that `tf.train.Checkpoint` stores as one, to restore in any layout."""

    shape: Any

    @abc.abstractmethod
    def slices(self) -> Mapping[tuple[range, ...], Sequence[tf.Variable]]:
        """For each distinct block of the tensor, the variables that hold a copy of it."""

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        # The newer `_serialize_to_tensors` restores only the first slice of a key.
        return {trackable.VARIABLE_VALUE_KEY: lambda name: _Slices(self, name)}


class _Slices(saveable_object.SaveableObject):
    def __init__(self, tensor: SavedInSlices, name: str) -> None:
        self._copies = tensor.slices()
        specs = [
            saveable_object.SaveSpec(
                first.read_value, slice_spec(tensor.shape, region), name, first.dtype, first.device
            )
            for region, (first, *_) in self._copies.items()
        ]
        super().__init__(tensor, specs, name)

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> Any:
        writes = []
        for copies, value in zip(self._copies.values(), restored_tensors, strict=True):
            for variable in copies:
                with tf.device(variable.device):
                    writes.append(variable.assign(value, read_value=False))
        return None if tf.executing_eagerly() else tf.group(writes)

class _W(KerasWeight):
    handle_reads = 0
    @property
    def handle(self):
        self.handle_reads += 1
        return super().handle
    path = None
def keras_weight(v, name): return _W(v, name=name+"/")
class AsksForHandle:
    _should_act_as_resource_variable = True
class SavedModelChildren:
    def _trackable_children(self, save_type="checkpoint", **kwargs):
        children = dict(super()._trackable_children(save_type, **kwargs))
        return self.saved_model_children(children) if save_type == "savedmodel" else children
def unconverted(f):
    f.autograph_info__ = None
    return f
def update_keras_2_loss_scale(optimizer, is_finite):
    optimizer._loss_scale.update([tf.where(is_finite, 0.0, float("nan"))])
