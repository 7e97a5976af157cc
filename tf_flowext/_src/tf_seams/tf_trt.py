"""The private TensorFlow APIs behind freezing and TF-TRT's converter. Each loads on first use."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tf_flowext._src.tf_seams import tf_trt_segmenter


def missing_for_engines() -> str | None:
    """What keeps TensorRT from running in this process, or None."""
    if not tf_trt_segmenter.is_built_in():
        return f"TensorFlow {tf.__version__} has no TF-TRT (its Linux GPU builds to 2.17 have it)"
    from tensorflow.compiler.tf2tensorrt import _pywrap_py_utils

    missing = [] if tf.config.get_visible_devices("GPU") else ["there is no GPU"]
    # Asking for the loaded version instead would abort the process.
    if not _pywrap_py_utils.is_tensorrt_enabled():
        major = _pywrap_py_utils.get_linked_tensorrt_version()[0]
        missing.append(f"the libraries of TensorRT {major} were not found")
    return " and ".join(missing) or None


def read_only_inputs(function: Any) -> list[tf.Tensor]:
    """The resource inputs that a concrete function never writes, even in a branch or a call."""
    from tensorflow.python.framework import auto_control_deps_utils

    indices = auto_control_deps_utils.get_read_only_resource_input_indices_graph(function.graph)
    return [function.graph.inputs[index] for index in indices]


def frozen_graph(function: Any, spared: Collection[str]) -> Any:
    """A `GraphDef` with its calls inlined, and constants for all captures but the `spared` nodes."""
    from tensorflow.python.framework import convert_to_constants

    data = convert_to_constants._FunctionConverterDataInEager(
        func=function,
        lower_control_flow=False,
        aggressive_inlining=False,
        variable_names_denylist=set(spared),
    )
    return convert_to_constants._replace_variables_by_constants(converter_data=data)[0]


def without_default_attributes(graph: Any) -> Any:
    """A copy that an older TensorFlow can read, though the ops have gained attributes since."""
    from tensorflow.python.framework import meta_graph

    holder = tf.compat.v1.MetaGraphDef(graph_def=graph)
    meta_graph.strip_graph_default_valued_attrs(holder)
    return holder.graph_def


def new_converter(saved_model: str, simplify: bool, **settings: Any) -> Any:
    """A `TrtGraphConverterV2`."""
    from tensorflow.python.compiler.tensorrt import trt_convert

    converter = trt_convert.TrtGraphConverterV2(input_saved_model_dir=saved_model, **settings)
    converter._test_only_disable_non_trt_optimizers = not simplify
    return converter


def converted_graph(converter: Any) -> tuple[Any, list[str], list[str]]:
    """The converter's `GraphDef`, and its inputs and outputs in the order of their signature keys.

    The function that `convert()` returns will not do: `build()` calibrates another.
    """
    function = converter._converted_func
    names = [[tensor.name for tensor in ends] for ends in (function.inputs, function.outputs)]
    return converter._converted_graph_def, names[0], names[1]


def free_engines(names: Sequence[str], device: str) -> None:
    """Engines belong to the device, so they outlive the function that built them."""
    from tensorflow.python.compiler.tensorrt import trt_convert

    for name in names:
        with contextlib.suppress(tf.errors.NotFoundError), tf.device(device):
            handle = trt_convert._get_resource_handle(name.rpartition("/")[2], device)
            tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


def is_stateful(op: str) -> bool:
    """Whether an op of this type may give another result, or have an effect, when it runs again."""
    definition = op_def_registry.get(op)
    return definition is not None and definition.is_stateful
