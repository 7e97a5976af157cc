"""What `onnx.export` writes, as onnxruntime runs it."""

import math
import os

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import tf_flowext as flow
from tests import reference
from tests.export.helpers import floats, in_onnx, job_of, runtime
from tests.support import assert_close, variable

onnx = pytest.importorskip("onnx")
from tf_flowext._src.export import onnx_files

X, W = floats(4, 6), floats(6, 300, seed=1)
LABELS = np.array([2, -1, 0, 5])


def linear(x):
    return flow.matmul(x, variable("w", W))


def gelu(x):
    return x * special.ndtr(x)


def with_margin(cosines, labels):
    hits = labels[:, None] == np.arange(cosines.shape[1])
    return np.where(hits, np.cos(np.arccos(cosines) + 0.5), cosines)


def test_the_composites_and_exact_gelu(tmp_path):
    def network(x, cosines, labels):
        return (
            flow.math.gelu(x * 3),
            flow.math.fused_scale_tril(x, 1, -2, 0.5),
            flow.ops.causal_softmax(x, 0.5, -1),
            flow.combined_margin_loss(cosines, labels, m2=0.5),
        )

    x, cosines = floats(4, 5, 5), np.tanh(X)
    run = in_onnx(job_of(network, x, cosines, LABELS), tmp_path, dynamic_batch=True)
    x, cosines, labels = x[:3], cosines[:3], LABELS[:3]
    weights = np.tril(np.exp(x / 2), -1)
    expected = [
        gelu(x * 3),
        np.where(np.tri(5, k=1), x / 2, -2),
        weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30),
        with_margin(cosines, labels),
    ]
    for actual, wanted in zip(run(x, cosines, labels), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-6)


@pytest.mark.parametrize("classes", [7, 5000])
def test_the_margin_softmax_loss_in_one_chunk_and_in_a_loop(tmp_path, classes):
    centers, labels = floats(classes, 6, seed=2), np.array([classes - 1, -1, 0, 3])
    job = job_of(lambda x, y: flow.ops.margin_softmax_loss(x, variable("c", centers), y), X, labels)
    run = in_onnx(job, tmp_path, dynamic_batch=True)
    losses = reference.head(X, centers, labels)[0]
    assert_close(run(X[:3], labels[:3])[0], losses[:3])


def test_an_nchw_network_has_no_transposes_between_its_layers(tmp_path):
    def network(x):
        for name in "ab":
            normal = flow.random_normal_initializer(stddev=0.3)
            x = flow.layers.conv2d(x, 4, 3, padding="SAME", kernel_initializer=normal, name=name)
            x = flow.layers.batch_normalization(x, axis=1, name=f"{name}-norm")
            x = flow.nn.max_pool2d(flow.math.gelu(x), 2, 2, "VALID")
        return flow.reshape(x, (x.shape[0], -1))

    x = floats(4, 3, 8, 8)
    job = job_of(network, x)
    run = in_onnx(job, tmp_path, shape_override={"x0": [-1, 3, 8, 8]})
    assert_close(run(x[:3])[0], job(x).get().numpy()[:3])
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert "Transpose" not in [node.op_type for node in graph.node]


def test_order_and_small_arguments_survive(tmp_path):
    x = np.array([[1, np.nan, np.inf, 1], [-np.inf, 0, 3, 3]], np.float32)
    small = np.array([1e-20, -1e-6, 0.09, -0.11, 3], np.float32)

    def network(x, small):
        ordered = flow.argsort(x), flow.math.argmax(x), flow.math.argmax(x, 0)
        return *ordered, flow.math.log1p(small), flow.math.expm1(small)

    results = in_onnx(job_of(network, x, small), tmp_path)(x, small)
    exact = [np.argsort(x, kind="stable"), x.argmax(1), x.argmax(0)]
    for actual, wanted in zip(results, [*exact, np.log1p(small), np.expm1(small)], strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=2e-6)


@pytest.mark.parametrize("external", [False, True])
def test_a_checkpoints_weights_inside_or_beside_the_file(tmp_path, monkeypatch, external):
    monkeypatch.setattr(onnx_files, "_LARGEST_CONSTANT", W.nbytes - 1)
    flow.config.cpu_device_num(2)

    def network(x):
        w = variable("w", W, distribute=flow.distribute.split(1))
        return flow.matmul(x, w) + variable("b", W[:1])

    job, path = job_of(network, X), tmp_path / "out/model.onnx"
    flow.checkpoint.save(tmp_path / "saved")
    flow.load_variables({"w": 0 * W})
    flow.onnx.export(job, str(tmp_path / "saved"), str(path), opset=13, external_data=external)
    assert sorted(os.listdir(path.parent)) == ["model.onnx", "model.onnx.data"][: 1 + external]
    assert (path.stat().st_size < W[:1].nbytes) == external
    onnx.checker.check_model(path, full_check=True)
    assert_close(runtime(path)(X)[0], X @ W + W[0])


def test_a_keras_model(tmp_path):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [tf.keras.Input((6,)), layers.Dense(3, "gelu"), layers.Dropout(0.5)]
    )
    kernel, bias = model.get_weights()
    assert_close(in_onnx(model, tmp_path)(X)[0], gelu(X @ kernel + bias))
    headed = flow.keras.PartialFCModel(model, flow.keras.PartialFC(10))
    assert_close(in_onnx(headed, tmp_path)(X)[0], gelu(X @ kernel + bias))
    assert flow.tensorrt.convert(headed)(X).shape == (len(X), 3)


@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("nest", [dict, lambda inputs: [*inputs.values()]])
def test_a_keras_model_with_nested_inputs(tmp_path, nest, names):
    inputs = {name: tf.keras.Input((6,), name=name) for name in names}
    model = tf.keras.Model(nest(inputs), inputs["a"] - 3 * inputs[names[-1]])
    arrays = dict(zip(names, (X, X * X), strict=False))
    expected = X - 3 * arrays[names[-1]]
    assert_close(in_onnx(model, tmp_path)(*arrays.values())[0], expected)
    given = nest(arrays) if nest is dict or len(names) > 1 else X
    assert_close(flow.tensorrt.convert(model)(given), expected)


def test_a_function_that_has_run_its_native_op(tmp_path):
    spec = tf.TensorSpec([None, None])
    function = tf.function(lambda x: {"y": flow.ops.fused_scale_tril(x, scale=2)})
    function(X)
    for source, specs in ((function, [spec]), (function.get_concrete_function(spec), None)):
        assert_close(in_onnx(source, tmp_path, input_signature=specs)(X)[0], np.tril(2 * X))
        graph = onnx.load(tmp_path / "model.onnx").graph
        assert (graph.input[0].name, graph.output[0].name) == ("x", "y")


def test_an_unknown_op_is_named_and_the_old_file_stays(tmp_path, caplog):
    job, path = job_of(flow.math.lgamma, X), tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(ValueError, match="no form in ONNX at opset 17: Lgamma"):
        flow.onnx.export(job, None, path)
    assert path.read_text() == "old"
    flow.onnx.export(job, None, path, continue_on_error=True)
    assert "will not run as it is" in caplog.text and onnx.load(path).graph.node


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"opset": 99}, "opset must be from 10 to .* got 99"),
        ({"extra_opset": 3}, "got 3"),
        ({"shape_override": {"x": [1, 6]}}, "no input 'x'"),
        ({"shape_override": {"x0": [6]}}, "must have the rank"),
        ({"shape_override": {"x0": [4, None]}}, "must be an integer, got None"),
        ({"dynamic_batch": True}, "cannot have a dynamic batch size, because"),
        ({"onnx_filename": "."}, "must name a file"),
        ({"model_save_dir": "empty"}, "lacks the variable 'w'"),
        ({"job_func": 3}, "pass a job, a Keras model or a tf.function"),
        ({"job_func": math.sin}, "pass input_signature"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, settings, complaint):
    monkeypatch.chdir(tmp_path)
    flow.checkpoint.save("empty")
    job = job_of(lambda x: linear(flow.reshape(x, (4, 6))), X)
    given = {"job_func": job, "model_save_dir": None, "onnx_filename": "model.onnx"} | settings
    with pytest.raises((TypeError, ValueError), match=complaint):
        flow.onnx.export(**given)
    assert os.listdir() == ["empty"]


def test_the_older_select_keeps_infinities_apart(tmp_path):
    def both(x):
        zeros = tf.zeros_like(x)
        return [tf.raw_ops.Select(condition=c, x=x, y=zeros) for c in (x > 0, x[:, 0] > 0)]

    x = np.float32([[-np.inf, 2], [1, -np.inf]])
    run = in_onnx(tf.function(both), tmp_path, input_signature=[tf.TensorSpec([None, 2])])
    assert [y.tolist() for y in run(x)] == [[[0, 2], [1, 0]], [[0, 0], [1, -np.inf]]]
