"""`analyze` and `convert` with the real segmenter, in this process or in the second interpreter."""

import json
import os
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.support import assert_close, variable
from tests.tensorrt import graphs
from tests.tensorrt.graphs import IMAGES, MODE, W, X, cut_net, dense, sample
from tf_flowext._src.tf_seams import tf_trt_segmenter
from tf_flowext.tensorrt import Converted, Engine, Rejected, Report, analyze, convert

pytestmark = graphs.needs_segmenter
ROWS = tf.TensorSpec([None, 3])


def test_the_segmenter_is_this_process_or_the_named_one():
    segmenter = analyze(cut_net, [IMAGES]).segmenter
    inside = tf_trt_segmenter.is_built_in()
    assert segmenter.endswith("this process" if inside else os.environ["TF_FLOWEXT_TRT_PYTHON"])


@pytest.mark.parametrize(("dynamic_shape", "count"), [(False, 2), (True, 1)])
def test_unary_chains(dynamic_shape, count):
    specs = [tf.TensorSpec([None, *shape[1:]]) for shape in graphs.CHAIN_INPUTS]
    converted = convert(graphs.unary_chains, specs, dynamic_shape=dynamic_shape)
    assert isinstance(converted, Converted) and len(converted.report.engines) == count
    assert [each.op for each in converted.report.rejected] == ["RealDiv"] * (count - 1)
    arrays = [sample(*shape) for shape in graphs.CHAIN_INPUTS]
    assert_close(converted(*arrays), graphs.unary_chains(*arrays, np))


def test_cumsum_cuts_a_conv_net_in_two(tmp_path):
    report = analyze(cut_net, [tf.TensorSpec([None, 5, 5, 2])])
    assert isinstance(report, Report) and report.mode == "partitioned"
    assert report.engines == [
        Engine(
            f"TRTEngineOp_00{i}",
            {f"conv{i}": "Conv2D", f"shift{i}": "AddV2", f"relu{i}": "Relu"},
            [[None, side, side, 2]],
        )
        for i, side in enumerate([5, 3])
    ]
    assert report.rejected == [Rejected("cut", "Cumsum", "Op type Cumsum is not supported.")]
    assert report.share_converted == 6 / 7
    for text in ("mode: partitioned", "6 of 7 ops (86%)", "Conv2D, AddV2, Relu", "cut  "):
        assert text in str(report)
    stored = json.loads(report.to_json())
    assert (stored["mode"], stored["rejected"][0]["op"]) == ("partitioned", "Cumsum")

    path = ["x", "TRTEngineOp_000", "cut", "TRTEngineOp_001"]
    assert set(report.edges) == {tuple(path[i : i + 2]) for i in range(3)}
    report.draw(tmp_path / "net.dot")
    assert '"cut" -> "TRTEngineOp_001"' in (tmp_path / "net.dot").read_text()
    report.draw(tmp_path / "net.svg")
    boxes = ElementTree.parse(tmp_path / "net.svg").findall(".//{*}g[@class]")
    heights = {box: float(text.get("y")) for box in boxes for text in box.findall("{*}text")}
    classes = [box.get("class").split() for box in sorted(heights, key=heights.get)]
    from_the_top = [names[1] for names in classes if names[0] == "node"]
    assert from_the_top == ["input", "engine", "rejected", "engine"]
    with pytest.raises(ValueError, match=r"\.svg or \.dot"):
        report.draw(tmp_path / "net.bmp")


def test_nodes_of_one_kind_each_get_their_own_reason():
    def net(x, fed):
        for name, kernel in {"a": fed, "b": graphs.FILTERS[0], "c": fed}.items():
            x = tf.cumsum(tf.nn.conv2d(x, kernel, 1, "SAME", name=name), 1)
        wide = graphs.FILTERS[0].astype(np.float64)
        return tf.nn.conv2d(tf.cast(x, tf.float64), wide, 1, "SAME", name="d")

    reasons = {node: why for node, _, why in analyze(net, [IMAGES, graphs.FILTERS[0]]).rejected}
    assert reasons["a"] == reasons["c"] == 'The input "filter" for Conv2D must be a constant'
    assert "minimum_segment_size is 3" in reasons["b"]
    assert "double" in reasons["d"]


def test_the_minimum_segment_size_counts():
    assert not analyze(cut_net, [IMAGES], minimum_segment_size=9).engines


@pytest.mark.parametrize("kind", ["function", "concrete", "keras", "folder", "loaded", "job"])
def test_each_kind_of_source_converts_and_saves(kind, tmp_path):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.serve = tf.function(lambda x: dense(x, module.w), input_signature=[ROWS])
    source = module.serve.get_concrete_function() if kind == "concrete" else module.serve
    if kind == "keras":
        layers = [
            keras.layers.Dense(3, "tanh"),
            keras.layers.Dropout(0.5),
            keras.layers.Rescaling(2),
        ]
        source = keras.Sequential([keras.Input((3,)), *layers])
        source.set_weights([W, np.full(3, 0.5)])
    elif kind == "job":
        source = graphs.trt_job(lambda x: dense(x, variable("w", W)), flow.FunctionConfig())
    elif kind in ("folder", "loaded"):
        tf.saved_model.save(module, str(tmp_path / "model"))
        source = tmp_path / "model"
        source = source if kind == "folder" else tf.saved_model.load(str(source))
    converted = convert(source)
    (engine,) = converted.report.engines
    assert converted.report.mode == MODE and {"MatMul", "Tanh"} <= set(engine.ops)
    assert_close(tf.nest.flatten(converted(X))[0], dense(X, W, np))

    converted.save(tmp_path / "converted")
    again = tf.saved_model.load(str(tmp_path / "converted"))
    assert_close(again.signatures["serving_default"](tf.constant(X))["output_0"], dense(X, W, np))
    with pytest.raises(FileExistsError, match="not an empty folder"):
        converted.save(tmp_path / "converted")


def test_an_export_gives_its_latest_version(tmp_path):
    for version in (9, 10):
        flow.clear_default_session()
        job = graphs.trt_job(lambda x, n=version: dense(x, n * W), flow.FunctionConfig())
        model = flow.saved_model.ModelBuilder(tmp_path).Version(version)
        model.AddFunction(job)
        model.Save()
    assert_close(convert(tmp_path)(X)["output_0"], dense(X, 10 * W, np))


def test_a_converted_function_keeps_its_nesting_and_follows_its_variables(loaded):
    w = tf.Variable(W)

    def function(pair, table):
        return {"sum": dense(pair[0], w) + pair[1], "rest": [table["k"]]}

    converted = convert(function, [(ROWS, ROWS), {"k": ROWS}])
    for weight in (W, W, -W):
        w.assign(weight)
        result = converted((X, X), table={"k": X[:1]})
        assert_close(result["sum"], dense(X, weight, np) + X)
        assert_close(result["rest"][0], X[:1])
    assert len(loaded) == 2
    with pytest.raises(ValueError, match=r"pair must have shape \(None, 3\), got \(3, 4\)"):
        converted((X, X.T), {"k": X})
    with pytest.raises(TypeError, match="takes pair, table"):
        converted((X, X))


def test_a_native_op_is_converted_as_its_composite():
    def function(x):
        return flow.ops.fused_scale_tril(dense(x, W), scale=3)

    traced = tf.function(function).get_concrete_function(ROWS)
    for source in (traced, tf.function(function, input_signature=[ROWS])):
        converted = convert(source)
        assert converted.report.engines and "Flowext" not in converted.report.to_json()
        assert_close(converted(X), 3 * np.tril(dense(X, W, np)))


def test_weights_in_branches_and_gathers_are_frozen_too():
    w = tf.Variable(W)

    def function(x):
        y = dense(x, w) + tf.gather(w, [1])
        return tf.cond(x[0, 0] > 0, lambda: y @ w, lambda: y)

    converted = convert(function, [X])
    assert converted.report.engines
    w.assign(2 * W)
    assert_close(converted(abs(X)), (dense(abs(X), 2 * W, np) + 2 * W[1]) @ (2 * W))


def test_what_cannot_be_frozen_still_runs_and_says_why():
    total = tf.Variable(0.0)
    converted = convert(lambda x: dense(x, W) + total.assign_add(1.0), [X])
    assert converted.report.mode == "unavailable" and "within a call" in converted.report.reason
    assert_close([converted(X), converted(X)], [dense(X, W, np) + 1, dense(X, W, np) + 2])


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"function_or_saved_model": 5}, TypeError, "got 5"),
        ({"function_or_saved_model": "nowhere"}, FileNotFoundError, "no SavedModel in 'nowhere'"),
        ({"input_signature": None}, ValueError, "pass input_signature"),
        ({"input_signature": [(3, 4)]}, TypeError, "TensorSpecs or arrays, got 3"),
        ({"precision": "FP8"}, ValueError, "FP8"),
        ({"precision": "int8"}, ValueError, "INT8 needs examples"),
        ({"minimum_segment_size": 0}, ValueError, "minimum_segment_size"),
        ({"signature_key": "k"}, ValueError, "only for a SavedModel"),
        ({"strict": True, "minimum_segment_size": 9}, flow.tensorrt.TensorRTError, "no engine"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        convert(**{"function_or_saved_model": cut_net, "input_signature": [IMAGES]} | arguments)
