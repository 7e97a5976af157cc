"""Tests in each of TF-TRT's styles, and proof that the harness can fail."""

import unittest

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorrt import graphs
from tests.tensorrt.graphs import CHAIN_INPUTS, CHAIN_OUTPUT, IMAGES
from tf_flowext import testing as trt_test
from tf_flowext._src.base import graph_defs
from tf_flowext._src.tensorrt import graphs as frozen


class UnaryChainsTest(trt_test.TfTrtIntegrationTestBase):
    def GraphFn(self, x1, x2):
        noise = tf.constant(np.random.randn(), tf.float32)
        return tf.identity(graphs.unary_chains(x1 + noise, x2), name="output_0")

    def GetParams(self):
        return self.BuildParams(self.GraphFn, tf.float32, CHAIN_INPUTS, [CHAIN_OUTPUT])

    def ExpectedEnginesToBuild(self, run_params):
        return ["TRTEngineOp_000"] + ["TRTEngineOp_001"] * (not run_params.dynamic_shape)


def chains_graph(output):
    with tf.Graph().as_default() as graph:
        pairs = zip(CHAIN_INPUTS, ["input", "input_2"], strict=True)
        inputs = [tf.compat.v1.placeholder(tf.float32, *pair) for pair in pairs]
        tf.identity(graphs.unary_chains(*inputs), name=output)
    return {
        "gdef": graph.as_graph_def(),
        "input_names": ["input", "input_2"],
        "input_dims": CHAIN_INPUTS,
    }


class Float32Only(trt_test.TrtIntegrationTest):
    def ShouldRunTest(self, run_params):
        return run_params.precision_mode == "FP32" and not run_params.xla, "one case is enough"


class NamedOutputsTest(Float32Only):
    def GetParams(self):
        return trt_test.TfTrtIntegrationTestParams(
            **chains_graph("last"), output_names=["last"], expected_output_dims=[CHAIN_OUTPUT]
        )

    def ExpectedEnginesToBuild(self, run_params):
        return ["my_trt_op_0"]


class OldestFormTest(Float32Only):
    def GetParams(self):
        return trt_test.TfTrtIntegrationTestParams(
            **chains_graph(self.output_name),
            num_expected_engines=1,
            expected_output_dims=tuple(CHAIN_OUTPUT),
            allclose_atol=1e-3,
            allclose_rtol=1e-3,
        )


ENGINES = {f"TRTEngineOp_00{i}": [f"conv{i}", f"shift{i}", f"relu{i}"] for i in range(2)}


def run_case(method="testPartition_FP32_ImplicitBatch", engines=ENGINES, size=1, **hooks):
    def params(self):
        mask, shapes = [[False, True, True, True]], [[3, size, size, 2]]
        return self.BuildParamsWithMask(
            graphs.cut_net,
            tf.float32,
            [IMAGES.shape],
            shapes,
            mask,
            mask,
            [[[1, 5, 5, 2]]],
            [[[1, 1, 1, 2]]],
        )

    hooks = {"GetParams": params, "ExpectedEnginesToBuild": lambda *_: engines} | hooks
    case = type("Case", (trt_test.TrtIntegrationTest,), hooks)(method)
    case.setUp()
    getattr(case, method)()


def reference(shift):
    return lambda self, run_params, inputs: [graphs.cut_net_reference(*inputs) + shift]


@graphs.needs_segmenter
def test_a_right_test_passes():
    run_case(ExpectedOutputs=reference(0))
    run_case(ExpectedOutputs=reference(0.1), ExpectedAbsoluteTolerance=lambda *_: 0.2)
    run_case(setUp=lambda self: self.DisableNonTrtOptimizers())

    def larger_segments(self, run_params):
        usual = trt_test.TrtIntegrationTest.GetConversionParams(self, run_params)
        return usual._replace(minimum_segment_size=9)

    run_case(engines=[], GetConversionParams=larger_segments)


@graphs.needs_segmenter
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"engines": 5}, "expected 5 engines, got 2"),
        ({"engines": ["TRTEngineOp_000"]}, "expected 1 engines, got 2"),
        ({"engines": {"a": ["conv0", "relu1"], "b": []}}, "not in one engine"),
        ({"engines": {"a": ["cut"], "b": []}}, "not in one engine"),
        ({"engines": {"a": ["conv0"], "b": ["relu0"]}}, "share TRTEngineOp_000"),
        ({"engines": {"a": ["conv9"], "b": []}}, "should hold 'conv9'"),
        ({"size": 2}, "shapes differ"),
        ({"ExpectedOutputs": reference(1e-3)}, "wrong values"),
    ],
)
def test_a_wrong_expectation_fails(mistake, message):
    with pytest.raises(AssertionError, match=message):
        run_case(**mistake)


@graphs.needs_segmenter
def test_a_segment_that_computes_wrong_values_fails(monkeypatch):
    as_calls = frozen.with_segments_as_calls

    def spoilt(graph):
        graph = as_calls(graph)
        for node in graph_defs.all_nodes(graph.definition):
            node.op = node.op.replace("Relu", "Elu")
        return graph

    monkeypatch.setattr(frozen, "with_segments_as_calls", spoilt)
    with pytest.raises(AssertionError, match="wrong values"):
        run_case()


def test_what_cannot_be_checked_is_a_skip_with_its_reason(without_tf_trt):
    with pytest.raises(unittest.SkipTest, match=r"TensorRT cannot run: .* no TF-TRT"):
        run_case("testEngines_INT8_DynamicShape_Xla")
    with pytest.raises(unittest.SkipTest, match="TF_FLOWEXT_TRT_PYTHON"):
        run_case()
    with pytest.raises(unittest.SkipTest, match="not today"):
        run_case(ShouldRunTest=lambda *_: (False, "not today"))


def test_the_cases_cover_precision_shapes_and_xla():
    names = unittest.defaultTestLoader.getTestCaseNames
    assert len(names(UnaryChainsTest)) == 2 * 3 * 2 * 2 and not names(Float32Only)
