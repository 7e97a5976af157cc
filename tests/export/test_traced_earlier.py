"""A function that was traced before it is saved runs native kernels, and saves only stock ops."""

import gc

import numpy as np
import pytest
import tensorflow as tf

from tests.kernels import test_execution_modes as modes
from tests.kernels.test_execution_modes import LABELS, W, X

BAD = np.int32([0, 1, 77, 2, 3])


def concrete(case):
    return modes.traced(case, (X.shape, W.shape, LABELS.shape)).get_concrete_function()


@pytest.mark.quick("margin")
@modes.every_case
def test_a_saved_model_and_a_graph_def_hold_only_stock_ops(case, tmp_path):
    module = tf.Module()
    module.run = concrete(case)
    module.run(*map(tf.constant, (X, W, LABELS)))
    tf.saved_model.save(module, str(tmp_path))
    assert b"Flowext" not in (tmp_path / "saved_model.pb").read_bytes()
    assert b"Flowext" not in module.run.graph.as_graph_def().SerializeToString()
    modes.check(tf.saved_model.load(str(tmp_path)).run(*map(tf.constant, (X, W, LABELS))), case)


def test_the_kernel_outlives_the_function_that_traced_it():
    outer = concrete(lambda *inputs: concrete(modes.margin)(*inputs))
    gc.collect()
    # Only the native kernel knows which label was bad.
    with pytest.raises(tf.errors.InvalidArgumentError, match="got 77 at index 2"):
        outer(*map(tf.constant, (X, W, BAD)))
