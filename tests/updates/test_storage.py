"""Row-wise writes in the form that a GPU takes under op determinism."""

import numpy as np
import pytest
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.updates import storage


@pytest.fixture(autouse=True)
def deterministic_gpu(monkeypatch):
    monkeypatch.setenv("TF_FLOWEXT_TRACE_FOR", "gpu")
    monkeypatch.setattr(tf_seams, "is_deterministic", lambda: True)


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(("dtype", "shape"), [(tf.float32, (7, 3)), (tf.bfloat16, (7, 2, 3))])
def test_rows_are_written_and_an_earlier_read_keeps_its_values(xla, dtype, shape):
    first = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    table, rows = tf.Variable(tf.cast(first, dtype)), [5, 0, 2]
    held = table.read_value()

    @tf.function(autograph=False, jit_compile=xla)
    def negate(rows):
        before = table.read_value()
        storage.write(table, rows, -storage.read(table, rows))
        return before, table.read_value()

    before, after = negate(tf.constant(rows, tf.int64))
    expected = first.copy()
    expected[rows] *= -1
    for found, wanted in ((held, first), (before, first), (after, expected), (table, expected)):
        np.testing.assert_array_equal(np.float32(found.numpy()), wanted)
    graph = negate.get_concrete_function(tf.constant(rows, tf.int64)).graph
    scatters = [op for op in graph.get_operations() if "Scatter" in op.type]
    assert all(op.inputs[1].shape == [0] for op in scatters)
