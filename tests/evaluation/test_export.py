"""Each format, in its own runtime, against the Keras network."""

import os

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from sklearn.preprocessing import normalize

import tf_flowext as flow
from tests.evaluation.networks import network, pictures, write_run
from tests.keras.head_support import policy
from tests.support import assert_close
from tf_flowext import evaluation
from tf_flowext._src.cli.main import main
from tf_flowext._src.evaluation import exporting
from tf_flowext.keras import PartialFC, PartialFCModel

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(str(path))
    return session.run(["embeddings"], {"images": images.transpose(0, 3, 1, 2)})[0]


def run_saved_model(path, images):
    with flow.serving.InferenceSession() as session:
        session.load_saved_model(path)
        session.launch()
        assert session.list_outputs() == ("embeddings",)
        return session.run("embed", images=images)[0]


def run_tflite(path, images):
    return tf.lite.Interpreter(str(path)).get_signature_runner()(images=images)["embeddings"]


RUNNERS = {"onnx": run_onnx, "saved_model": run_saved_model, "tflite": run_tflite}


@pytest.mark.quick("mixed_float16-True")
@pytest.mark.parametrize(
    ("precision", "is_unit"),
    [("float32", False), ("mixed_float16", True), ("mixed_bfloat16", False)],
)
def test_every_format_gives_the_float32_embeddings(precision, is_unit, tmp_path, capsys):
    shape = (9, 12, 3)
    run = write_run(tmp_path / "run", network(shape, precision))
    flags = [f"--{kind.replace('_', '-')}={tmp_path / kind}" for kind in RUNNERS]
    main(["export", str(run), *flags, *["--normalize"] * is_unit])
    written = [tmp_path / name for name in ("onnx", "saved_model/1", "tflite")]
    assert capsys.readouterr().out.splitlines() == [f"exported and checked: {x}" for x in written]
    images = pictures(5, shape)
    expected = np.asarray(network(shape)(images))
    for kind, runner in RUNNERS.items():
        found = runner(tmp_path / kind, images)
        assert found.dtype == np.float32
        assert_close(found, normalize(expected) if is_unit else expected)


def test_onnx_has_what_insightface_looks_for(tmp_path):
    model, path = network((112, 112, 3)), tmp_path / "model.onnx"
    assert evaluation.export(PartialFCModel(model, PartialFC(9)), onnx=path) == {"onnx": path}
    session, names = onnxruntime.InferenceSession(str(path)), onnx.load(path).graph.node[:8]
    assert [x.shape for x in session.get_inputs()] == [["batch", 3, 112, 112]]
    assert [x.shape for x in session.get_outputs()] == [["batch", 6]]
    # With both of these, the package feeds 0 to 255.
    assert {"Sub", "Mul"} <= {node.name[:3] for node in names}
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert "PRelu" in kinds and "Relu" not in kinds and kinds.count("Transpose") <= 1
    images = pictures(2, (112, 112, 3))
    assert_close(run_onnx(path, images), model(images))
    assert_close(evaluation.load_model(path)(images), model(images))


def test_an_optimized_onnx_file_keeps_what_insightface_looks_for(tmp_path):
    model, images, path = network(), pictures(2), tmp_path / "optimized.onnx"
    evaluation.export(model, onnx=tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(str(tmp_path / "model.onnx"), options)
    assert {"Sub", "Mul"} <= {node.name[:3] for node in onnx.load(path).graph.node[:8]}
    assert_close(run_onnx(path, images), model(images))


def test_onnx_remembers_a_run_without_mirrors(tmp_path):
    run = write_run(tmp_path / "run", network((None, None, 3)), mirror=False, size=10)
    evaluation.export(run, onnx=tmp_path / "model.onnx")
    loaded = evaluation.load_model(tmp_path / "model.onnx")
    assert (loaded.mirror, loaded.shape) == (False, (10, 10, 3))


@pytest.mark.thorough
def test_onnx_past_the_limit_of_one_file_has_external_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("tf_flowext._src.export.onnx_files._MESSAGE_LIMIT", 100)
    model, images = network((16, 16, 3)), pictures(2, (16, 16, 3))
    evaluation.export(model, onnx=tmp_path / "model.onnx")
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    loaded = evaluation.load_model(tmp_path / "model.onnx")
    assert_close(loaded(images), model(images))
    (tmp_path / "model.onnx.data").write_bytes(bytes((tmp_path / "model.onnx.data").stat().st_size))
    assert evaluation.load_model(tmp_path / "model.onnx").sha256 != loaded.sha256


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.flatten, self.dense = keras.layers.Flatten(), keras.layers.Dense(4)

    def call(self, images):
        return self.dense(self.flatten(images))


def test_a_subclassed_backbone_exports_in_float32_under_a_mixed_policy(tmp_path):
    images = pictures(2)
    with policy("mixed_float16"):
        model = PartialFCModel(Subclassed(), PartialFC(9))
        model(tf.constant(images))
        evaluation.export(model, saved_model=tmp_path)
        assert keras.mixed_precision.global_policy().name == "mixed_float16"
    assert model.backbone.dense.compute_dtype == "float16"
    kernel, bias = model.backbone.get_weights()
    assert_close(run_saved_model(tmp_path, images), images.reshape(2, -1) @ kernel + bias)


def test_a_strategys_network_becomes_the_next_version(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = network()
    (tmp_path / "7").mkdir()
    assert evaluation.export(model, saved_model=tmp_path) == {"saved_model": tmp_path / "8"}
    assert_close(run_saved_model(tmp_path, pictures(2)), network()(pictures(2)))


@pytest.mark.quick("onnx", "saved_model")
@pytest.mark.parametrize("kind", RUNNERS)
def test_an_export_that_differs_is_not_kept(kind, tmp_path, monkeypatch):
    images = pictures(3)
    wrong = np.asarray(network()(images)) * [[1], [1], [1.01]]
    monkeypatch.setattr(exporting._Source, "examples", (images, wrong))
    (earlier := tmp_path / "earlier").write_text("earlier")
    with pytest.raises(ValueError, match="was not written, because the export differs"):
        evaluation.export(network(), **{kind: tmp_path if kind == "saved_model" else earlier})
    assert os.listdir(tmp_path) == ["earlier"] and earlier.read_text() == "earlier"


def test_a_diverged_network_is_not_exported(tmp_path):
    model = network()
    model.set_weights([np.full_like(x, np.nan) for x in model.get_weights()])
    with pytest.raises(ValueError, match="embeddings that are not finite"):
        evaluation.export(model, saved_model=tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "at least one of --onnx"),
        (["--onnx=run"], "onnx must name a file"),
        (["--saved-model=run/best.keras"], "saved_model must name a folder"),
        (["--tflite=run/best.keras/x"], "best.keras is a file"),
        (["--onnx=x", "--tflite=x"], "two formats"),
        (["--tflite=run/best.keras"], "would replace the model itself"),
        (["--tflite=x", "--size=9"], "takes images of 8 x 8, got the size 9"),
    ],
)
def test_bad_arguments_are_one_line(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", network())
    with pytest.raises(SystemExit, match=f"^tf-flowext: export: .*{message}.*$"):
        main(["export", "run", *flags])
    assert os.listdir() == ["run"]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "tf2onnx" or None)
    with pytest.raises(SystemExit, match=r"export: ONNX needs .*pip install tf2onnx$"):
        main(["export", "run", "--onnx=x"])
