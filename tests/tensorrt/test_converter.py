"""The GPU path, on the real `TrtGraphConverterV2`. Only the GPU and TensorRT are stand-ins."""

import functools
import os
import types

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import assert_close, variable
from tests.tensorrt import graphs
from tests.tensorrt.graphs import W, X, dense, trt_config, trt_job, warnings_in
from tf_flowext._src.tensorrt import graphs as frozen
from tf_flowext._src.tf_seams import tf_trt

pytestmark = graphs.in_process


@pytest.fixture
def gpu(monkeypatch):
    """Engines run as their segments. They fail, as TF-TRT's do, while `gpu.broken` is set."""
    from tensorflow.python.compiler.tensorrt import trt_convert

    state = types.SimpleNamespace(broken=False, tables=True, calibrations=0, freed=[])
    construct, runner = trt_convert._construct_function_from_graph_def, frozen.runner

    def on_cpu(function, definition, *rest):
        calls = frozen.with_segments_as_calls(frozen.Graph(definition, [], [], []))
        return construct(function, calls.definition, *rest)

    def engines_runner(graph, *rest):
        run = runner(frozen.with_segments_as_calls(graph), *rest)

        def checked(tensors):
            switch = os.environ.get("TF_TRT_ALLOW_ENGINE_NATIVE_SEGMENT_EXECUTION")
            if state.broken and switch == "false":
                raise tf.errors.AbortedError(
                    None, None, "disallowed engine native segment execution"
                )
            return run(tensors)

        return checked

    def save_table(node):
        state.calibrations += 1
        node.attr["calibration_data"].s = b"table" * state.tables

    def nothing_cached(**_):
        raise tf.errors.NotFoundError(None, None, "no engine")

    on_gpu = types.SimpleNamespace(zeros=lambda _: types.SimpleNamespace(device="/device:GPU:0"))
    for name, value in {
        "_check_trt_version_compatibility": lambda: None,
        "_construct_function_from_graph_def": on_cpu,
        "_save_calibration_table": save_table,
        "array_ops": on_gpu,
        "gen_trt_ops": types.SimpleNamespace(serialize_trt_resource=nothing_cached),
    }.items():
        monkeypatch.setattr(trt_convert, name, value)
    monkeypatch.setattr(tf_trt, "missing_for_engines", lambda: None)
    monkeypatch.setattr(tf_trt, "free_engines", lambda names, _: state.freed.extend(names))
    monkeypatch.setattr(frozen, "runner", engines_runner)
    return state


@pytest.mark.parametrize(
    ("precision", "dynamic"), [("FP16", False), ("INT8", False), ("INT8", True)]
)
def test_the_converter_gets_each_input_and_gives_each_output(gpu, precision, dynamic, tmp_path):
    def function(z, a):
        return {"y": dense(z, W) - a, "b": tf.cumsum(a, 1, name="cut")}

    arguments = {"z": tf.constant(X), "a": tf.constant(2 * X)}
    converted = flow.tensorrt.convert(
        function, [X, X], precision=precision, dynamic_shape=dynamic, examples=[(X, X)], strict=True
    )
    report = converted.report
    assert (report.mode, report.reason, len(report.engines)) == ("engines", None, 1)
    assert report.rejected == [("cut", "Cumsum", "Op type Cumsum is not supported.")]
    assert gpu.calibrations == (precision == "INT8")
    converted.save(tmp_path / "model")
    saved = tf.saved_model.load(str(tmp_path / "model"))
    for result in (converted(**arguments), saved.signatures["serving_default"](**arguments)):
        assert_close(result["y"], dense(X, W, np) - 2 * X)
        assert_close(result["b"], np.cumsum(2 * X, 1))


def test_a_fallback_is_reported_or_raised(gpu, caplog):
    lenient, strict = (trt_job(lambda x: dense(x, W), trt_config(strict=s)) for s in (False, True))
    assert_close(strict(X), lenient(X))
    assert "mode: engines" in str(lenient.explain()) and not warnings_in(caplog)
    gpu.broken = True
    assert_close([lenient(X), lenient(X)], [dense(X, W, np)] * 2)
    assert "mode: partitioned" in str(lenient.explain()) and len(warnings_in(caplog)) == 1
    with pytest.raises(
        flow.tensorrt.TensorRTError, match=r"built or run for inputs of shape \(4, 3\)"
    ):
        strict(X)


def test_new_weights_free_the_engines_and_calibrate_again(gpu):
    def body(x):
        calls = variable("calls", np.float32([0]))
        flow.assign(calls, calls + 1)
        return dense(x, variable("w", W)) + calls

    job = trt_job(body, trt_config(use_int8=True, strict=True))
    job(X)
    flow.tensorrt.cache_int8_calibration()
    job(X)
    flow.load_variables({"w": -W})
    gpu.freed.clear()
    assert_close(job(X), dense(X, -W, np) + 2)
    assert gpu.calibrations == 2 and gpu.freed


def test_strict_convert_tries_the_engines_on_its_examples(gpu):
    gpu.broken = True
    with pytest.raises(flow.tensorrt.TensorRTError, match="could not be built"):
        flow.tensorrt.convert(lambda x: dense(x, W), [X], examples=[X], strict=True)


def test_a_failed_calibration_is_not_called_engines(gpu):
    gpu.tables = False
    converted = flow.tensorrt.convert(lambda x: dense(x, W), [X], precision="INT8", examples=[X])
    assert converted.report.mode == "partitioned" and "no table" in converted.report.reason
    assert_close(converted(X), dense(X, W, np))


def test_the_harness_runs_its_engine_tests_and_forbids_falling_back(gpu):
    class Case(flow.testing.TrtIntegrationTest):
        def GetParams(self):
            return self.BuildParams(lambda x: dense(x, W), tf.float32, [[4, 3]], [[4, 3]])

        def ExpectedEnginesToBuild(self, run_params):
            return {"TRTEngineOp_000": ["Tanh"]}

    Case().testEngines_FP32_ImplicitBatch()
    gpu.broken = True
    with pytest.raises(AssertionError, match="could not be built"):
        Case().testEngines_FP32_ImplicitBatch()


@pytest.mark.parametrize("rows", [(4, 1), (0, 0)])
def test_shapes_that_tf_trt_refuses_in_silence_are_reported_or_raised(gpu, rows, caplog):
    def function(a, b):
        return dense(a + b, W)

    specs = [tf.TensorSpec([None, 3])] * 2
    convert = functools.partial(flow.tensorrt.convert, function, specs, minimum_segment_size=1)
    lenient, strict = convert(), convert(strict=True)
    assert_close(strict(X, X), lenient(X, X))
    assert lenient.report.mode == "engines" and not warnings_in(caplog)
    a, b = (X[:count] for count in rows)
    assert_close(lenient(a, b), dense(a + b, W, np))
    assert lenient.report.mode == "partitioned" and len(warnings_in(caplog)) == 1
    with pytest.raises(flow.tensorrt.TensorRTError, match=r"TRTEngineOp_00\d refuses .* implicit"):
        strict(a, b)
    dynamic = convert(dynamic_shape=True, strict=True)
    assert_close(dynamic(X, X[:1]), dense(X + X[:1], W, np))


def test_the_engines_that_saving_deletes_are_built_again(gpu, tmp_path):
    converted = flow.tensorrt.convert(
        lambda x: dense(x, W), [X], precision="INT8", examples=[X], strict=True
    )
    converted.save(tmp_path / "first")
    (deleted,) = gpu.freed
    assert_close(converted(X), dense(X, W, np))
    assert converted.report.mode == "engines" and gpu.calibrations == 2
    converted.save(tmp_path / "second")
    # The first SavedModel may be loaded by now, and its engine has the old name.
    assert len(gpu.freed) == 2 and gpu.freed[1] != deleted
