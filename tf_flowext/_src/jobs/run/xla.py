"""Compiles a job's traced graph with XLA: whole if it can be, and else in clusters on each device.

`jit_compile=True` alone would run a graph of several devices on one of them, and say nothing. It
would also drop assertions, and fail on strings or `tf.py_function`.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src import tf_seams

# XLA accepts these, and then does not do what they say.
_IGNORED = {"Assert", "CheckNumerics", "PrintV2"}
_STRUCTURAL = {"Placeholder", "_Arg", "_Retval"}


class Compiled:
    """Runs a concrete `function` that was traced in `tf_seams.headed_for_xla()`.

    Attributes:
        whole: The `tf.function` that compiles the whole step, if there is one.
    """

    def __init__(self, function: Any, specs: Sequence[tf.TensorSpec], device_count: int) -> None:
        self._clustered = tf_seams.clustering_caller(function)
        left_out = _left_out(function.graph.as_graph_def())
        self._remark = f", and TensorFlow runs {', '.join(left_out)}" if left_out else ""
        self.whole: Any = None
        if not left_out and device_count <= 1:
            self.whole = tf.function(lambda *x: function(*x), autograph=False, jit_compile=True)
            self._call = tf_seams.eager_caller(self.whole.get_concrete_function(*specs))
            # A compiled function runs where it is called, whatever the graph says inside.
            operations = function.graph.get_operations()
            self._device = next((op.device for op in operations if op.device), None)

    def run(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """One step."""
        if not self.whole:
            return self._clustered(tensors)
        try:
            with tf.device(self._device):
                return self._call(tensors)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
            # Compiled code cannot raise these, so it has not run, and no variable has changed.
            cause = error.message.strip().splitlines()[0]
        outputs = self._clustered(tensors)
        self.whole, self._remark = None, f", because the whole step does not compile: {cause}"
        return outputs

    def __str__(self) -> str:
        if self.whole:
            return "XLA compiles the whole step"
        return f"XLA compiles clusters of ops on each device{self._remark}"


def _left_out(graph: Any) -> list[str]:
    functions = {each.signature.name: each for each in graph.library.function}
    nodes, found = list(graph.node), set()
    while nodes:
        node = nodes.pop()
        attributes = node.attr.values()
        for called in (f for value in attributes for f in (value.func, *value.list.func)):
            nodes += functions.pop(called.name).node_def if called.name in functions else []
        has_strings = any(value.type == tf.string.as_datatype_enum for value in attributes)
        if node.op in _IGNORED or not (node.op in _STRUCTURAL or tf_seams.xla_knows(node.op)):
            found.add(node.op)
        elif has_strings:
            found.add("ops on strings")
    return sorted(found)
