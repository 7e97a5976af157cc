"""Keeps Python code that a step waits for from waiting for that step in turn.

TensorFlow runs a `py_function` in a thread of its own, which would queue for the session's lock like
any other. So the thread is told apart by the token that names its function in the graph.
"""

import dataclasses
import weakref

import tensorflow as tf

from tf_flowext._src.tf_seams import steps

_CALLBACK_OPS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
_IGNORE_EXTERNAL_STATE = 1


@dataclasses.dataclass
class _Awaited:
    """The job that waits for a graph or a dataset, and the tokens in that once they are needed."""

    job: str
    source: weakref.ref[tf.Graph | tf.data.Dataset]
    tokens: set[str] | None = None


_awaited: dict[int, _Awaited] = {}


def register(job: str, source: tf.Graph | tf.data.Dataset) -> None:
    """Notes that each step of `job` waits for the callbacks in `source`, while that exists."""
    key = id(source)
    _awaited[key] = _Awaited(job, weakref.ref(source, lambda _: _awaited.pop(key, None)))


def refuse_reentry() -> None:
    """Raises if a job's step is waiting for this thread."""
    if not (running := steps.running_callbacks()):
        return
    for awaited in _awaited.copy().values():
        if awaited.tokens is None and (source := awaited.source()) is not None:
            awaited.tokens = _tokens(source)
        if running & (awaited.tokens or set()):
            raise RuntimeError(
                f"job {awaited.job!r} waits for this py_function or generator, so that cannot call "
                "a job or reach the session's variables; do so between the calls, or in flow.watch"
            )


def _tokens(source: tf.Graph | tf.data.Dataset) -> set[str]:
    if isinstance(source, tf.Graph):
        graph = source.as_graph_def()
    else:
        try:
            serialised = tf.raw_ops.DatasetToGraphV2(
                input_dataset=tf.data.experimental.to_variant(source),
                external_state_policy=_IGNORE_EXTERNAL_STATE,
            )
        except tf.errors.OpError:  # Not every kind of dataset can describe itself.
            return set()
        graph = tf.compat.v1.GraphDef.FromString(serialised.numpy())
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return {node.attr["token"].s.decode() for node in nodes if node.op in _CALLBACK_OPS}
