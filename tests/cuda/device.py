"""The real glue and kernels on an emulated device, for the tests that use the `raw` fixture."""

import functools

import numpy as np
import tensorflow as tf

from tests.cuda import building
from tf_flowext import ops
from tf_flowext._src.native import cuda_library


@functools.cache
def emulated_library():
    loaded = tf.load_op_library(str(building.emulated_library()))
    return cuda_library.CudaLibrary(loaded, cuda_library.Stamp.current("emulation"))


def nodes_in(concrete):
    graph = concrete.graph.as_graph_def()
    return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]


def kernels_in(concrete):
    return {node.op for node in nodes_in(concrete) if node.op.startswith("Flowext")}


def address_of(variable):
    """Where a variable's buffer is. It moves when a step copies the variable."""
    return np.asarray(memoryview(variable.read_value())).ctypes.data


def on_the_device(case):
    def placed(*inputs):
        with tf.device("CPU:0"), ops.implementation("native"):
            return case(*inputs)

    return placed
