"""The shapes, keywords and names that OneFlow's published programs use."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.fusion import programs
from tests.ops.jobs import differentiated, job_of, normal
from tests.support import assert_close, variable


def test_sigmoid_takes_its_input_by_either_name():
    x = normal(3)
    assert_close(flow.math.sigmoid(input=x), 1 / (1 + np.exp(-x)))
    with pytest.raises(TypeError, match="x and input are one argument"):
        flow.math.sigmoid(x, input=x)


def test_broadcast_add():
    assert flow.broadcast_add([[1], [2]], [10, 20]).numpy().tolist() == [[11, 21], [12, 22]]


def test_the_rank_of_the_indices_decides_a_batch_gather():
    x, positions = normal(2, 4, 3), np.int32([[3, 3], [0, 2]])
    y, dx = differentiated(lambda a, b: flow.gather(a, b, axis=2, batch_dims=2), x, positions)
    assert_close(y, [x[0, [3, 3]], x[1, [0, 2]]])
    assert dx[..., 0].tolist() == [[0, 0, 0, 2], [1, 0, 1, 0]]


def test_nd_sbp_and_an_empty_list_of_layouts():
    def body():
        with flow.scope.placement("cpu", "0:0-3", (2, 2)):
            w = variable("w", normal(4, 4), nd_sbp=["B", "S(1)"])
            y = w + variable("b", normal(4), parallel_distribution=[])
            return flow.hierarchical_parallel_cast(y, nd_sbp=["S(0)", "B"], grad_nd_sbp=["B", "B"])

    job = job_of(body, kind="predict")
    assert_close(job().get().numpy(), normal(4, 4) + normal(4))
    found = job.explain()
    held = [found.variables["w"], found.variables["b"], *found.results]
    assert [each.layout for each in held] == ["(B, S(1))", "(B, B)", "(S(0), B)"]


class WithColumns(programs.Program):
    def body(self, x, labels):
        return super().body(x, flow.reshape(labels, (-1, 1)))


def test_a_column_of_labels_trains_a_fused_head_as_a_vector_does():
    settings = {"is_sampled": True, "devices": 2, "configure": programs.by_rows}
    settings["settings"] = {"distribute": programs.SPLIT(0)}
    _, expected, expected_variables = programs.Program(**settings).run(fuses=False)
    job, results, variables = WithColumns(**settings).run()
    assert [fusion.is_fused for fusion in job.explain().fusions] == [True]
    expected = [[losses, classes[:, None]] for losses, classes in expected]
    programs.assert_same([results, variables], [expected, expected_variables])


def test_a_head_is_fused_in_mixed_precision_and_keeps_float32():
    _, *expected = programs.Program().run(fuses=False)
    job, *actual = programs.Program(configure=lambda c: c.enable_auto_mixed_precision()).run()
    assert programs.has_kernel(job)
    programs.assert_same(actual, expected)


def test_sysconfig_locates_tensorflow_for_an_op_library():
    include, lib = flow.sysconfig.get_include(), flow.sysconfig.get_lib()
    assert Path(include, "tensorflow/core/framework/op.h").is_file()
    assert f"-I{include}" in flow.sysconfig.get_compile_flags()
    assert f"-L{lib}" in flow.sysconfig.get_link_flags()


def test_sync_dynamic_resize_follows_each_calls_size():
    x = normal(4, 3)
    job = job_of(flow.sync_dynamic_resize, x, np.int32([0]), kind="predict")
    for size in (0, 2, 4):
        np.testing.assert_array_equal(job(x, [size]).get().numpy(), x[:size])
    for size in (-1, 5):
        with pytest.raises(tf.errors.InvalidArgumentError, match="size must be from 0 to"):
            job(x, [size])
