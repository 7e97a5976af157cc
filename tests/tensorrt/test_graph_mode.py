"""The graph-mode cases, with right tests that pass and wrong ones that must fail."""

import unittest

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorrt import graphs
from tf_flowext import testing as trt_test

pytestmark = graphs.needs_segmenter
STATIC, DYNAMIC = (f"testPartition_FP32_GraphMode_{kind}Engine" for kind in ("Static", "Dynamic"))


def regrouped(x):
    """Two stretches for TensorRT. The second waits for a node, and has a batch size of its own."""
    early = tf.math.erfc(x, name="early")
    x = tf.tanh(tf.abs(x, name="abs"), name="tanh")
    x = tf.reshape(x, [6, 2], name="regroup")
    with tf.control_dependencies([early]):
        x = tf.exp(x, name="exp")
    return tf.identity(tf.sqrt(x, name="sqrt"), name="output_0"), early


ENGINES = {"first": ["abs"], "second": ["exp", "sqrt"]}
CONNECTIONS = {
    "input_0": set(),
    "early": {"input_0"},
    "first": {"input_0"},
    "regroup/shape": set(),
    "regroup": {"first", "regroup/shape"},
    "second": {"regroup", "^early"},
    "output_0": {"second"},
}
CHAIN = {
    "function": lambda x: tf.identity(tf.tanh(tf.abs(x))),
    "outputs": [[3, 4]],
    "ExpectedEnginesToBuild": 1,
}


def case_of(function=regrouped, outputs=([6, 2], [3, 4]), mask=(False, True), **returned):
    def params(self):
        masks = [[True] * len(shape) for shape in outputs]
        return self.BuildParamsWithMask(function, tf.float32, [[3, 4]], outputs, [mask], masks)

    returned = {"ExpectedEnginesToBuild": ENGINES} | returned
    hooks = {name: lambda *_, value=value: value for name, value in returned.items()}
    return type("Case", (trt_test.TrtIntegrationTest,), hooks | {"GetParams": params})


def run(method=STATIC, **settings):
    getattr(case_of(**settings)(method), method)()


def test_right_expectations_pass():
    run(ExpectedConnections=CONNECTIONS, ExpectedMaxBatchSizes=[6, 3])
    run(**CHAIN, GetMaxBatchSize=5, ExpectedMaxBatchSizes=[5])
    run(**CHAIN, ExpectedMaxBatchSizes=[3])
    run(DYNAMIC, **CHAIN, ExpectedMaxBatchSizes=[-1])
    run(DYNAMIC, ExpectedConnections=CONNECTIONS, ExpectedMaxBatchSizes=[3, 6])


def changed(**feeders):
    return {
        "ExpectedConnections": {k: v for k, v in (CONNECTIONS | feeders).items() if v is not None}
    }


WRONG = {
    "feeder": (changed(output_0={"first"}), r"output_0: expected \['first'\], got \['second'\]"),
    "no control": (changed(second={"regroup"}), r"second: .* got \['\^early', 'regroup'\]"),
    "data for control": (changed(second={"regroup", "early"}), "second: expected"),
    "a node left out": (changed(early=None), "early: expected no such node"),
    "a converted node": (changed(tanh={"input_0"}), "tanh: .* got no such node"),
    "swapped engines": (
        changed() | {"ExpectedEnginesToBuild": {"first": ["exp"], "second": ["abs"]}},
        "the connections differ",
    ),
    "a size": ({"ExpectedMaxBatchSizes": [3, 7]}, r"sizes \[3, 7\], got \[3, 6\]"),
    "too few sizes": ({"ExpectedMaxBatchSizes": [3]}, r"sizes \[3\], got \[3, 6\]"),
    "no sizes": ({"ExpectedMaxBatchSizes": []}, r"sizes \[\], got"),
    "the default": (CHAIN | {"GetMaxBatchSize": 5, "ExpectedMaxBatchSizes": [3]}, r"got \[5\]"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_expectation_fails(name):
    mistake, message = WRONG[name]
    with pytest.raises(AssertionError, match=message):
        run(**mistake)


def test_a_static_engine_takes_no_unknown_size_past_axis_0():
    shared = CHAIN | {"mask": (False, False), "GetMaxBatchSize": 3}
    run(DYNAMIC, **shared)
    run(STATIC, **shared | {"ExpectedEnginesToBuild": 0})


def test_only_a_test_that_needs_them_gets_these_cases():
    names = unittest.defaultTestLoader.getTestCaseNames
    assert len(names(case_of())) == 24
    for hook in ("ExpectedConnections", "ExpectedMaxBatchSizes", "GetMaxBatchSize"):
        assert len(names(case_of(**{hook: None}))) == 24 + 7


def test_an_op_s_kind_stands_for_its_nodes():
    method = "testPartition_FP32_ImplicitBatch"
    run(method, ExpectedEnginesToBuild={"a": ["Abs", "Tanh"], "b": ["Exp"]})
    with pytest.raises(AssertionError, match="not in one engine"):
        run(method, ExpectedEnginesToBuild={"a": ["Abs", "Exp"], "b": []})


@pytest.mark.parametrize("shift", [0, 0.01])
def test_channels_first_is_checked_on_any_processor(shift):
    kernel = graphs.sample(1, 1, 2, 3)

    def network(x):
        images = tf.reshape(x, [-1, 2, 2, 1])
        return tf.nn.relu(tf.nn.conv2d(images, kernel, 1, "VALID", "NCHW", dilations=2))

    def reference(self, run_params, inputs):
        images = inputs[0].reshape(3, 2, 2, 1)
        return [np.maximum(np.einsum("nchw,co->nohw", images, kernel[0, 0]), 0) + shift]

    plain = case_of(network, [[3, 3, 2, 1]], ExpectedEnginesToBuild=1)
    plain().testPartition_FP32_DynamicShape()
    case = type("Case", (plain,), {"ExpectedOutputs": reference})()
    if not shift:
        case.testPartition_FP32_DynamicShape()
        return
    with pytest.raises(AssertionError, match="wrong values"):
        case.testPartition_FP32_DynamicShape()


def test_xla_between_the_engines_keeps_the_rounding_of_fake_quantisation():
    def network(x):
        # Halfway between steps of 20 / 255.
        ties = tf.round(x * 100) * 10 + 5
        return tf.quantization.fake_quant_with_min_max_vars(ties * (2 / 255), -10.0, 10.0)

    run(
        "testPartition_FP32_DynamicShape_Xla",
        function=network,
        outputs=[[3, 4]],
        ExpectedEnginesToBuild=1,
    )
