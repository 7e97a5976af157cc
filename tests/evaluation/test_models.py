"""Each kind of model file gives its network's embeddings."""

import keras
import numpy as np
import onnx
import pytest
from sklearn.preprocessing import normalize

from tests.applications import reference, torch_writer
from tests.evaluation.networks import network, pictures, write_run
from tests.support import assert_close
from tf_flowext import datasets, evaluation
from tf_flowext._src.evaluation import recognisers
from tf_flowext.keras import PartialFC, PartialFCModel


def test_a_whole_model_of_a_run_gives_its_backbone_in_float32(tmp_path):
    run = write_run(tmp_path / "run", network(seed=1), mirror=False)
    PartialFCModel(network(precision="mixed_float16"), PartialFC(9)).save(str(run / "last.keras"))
    model = evaluation.load_model(run / "last.keras")
    assert (model.mirror, model.shape) == (False, (8, 8, 3))
    assert_close(model(pictures(3)), network()(pictures(3)))
    with pytest.raises(ValueError, match=r"shape \(8, 8, 3\), got \(8, 8, 3\)"):
        model(pictures(3)[0])


@pytest.mark.thorough
def test_arcface_torchs_weights_are_loaded_and_exported(tmp_path):
    images, published = pictures(4, (20, 20, 3)), reference.Network()
    expected = published.mbf(images, 512)
    torch_writer.save(published.state, tmp_path / "model.pt")
    model = evaluation.load_model(tmp_path, backbone="mbf", size=20)
    assert_close(model(images), expected)
    evaluation.export(model, onnx=tmp_path / "x.onnx")
    assert_close(evaluation.load_model(tmp_path / "x.onnx")(images), expected)


def write_flattener(path, shape, names):
    """An ONNX file that gives back what it is fed, through nodes with these names."""
    make = onnx.helper
    nodes = [make.make_node("Flatten", [f"x{i}"], [f"x{i + 1}"], x) for i, x in enumerate(names)]
    given = make.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, shape)
    result = make.make_tensor_value_info(f"x{len(names)}", onnx.TensorProto.FLOAT, None)
    graph = make.make_graph(nodes, "flattener", [given], [result])
    onnx.save(make.make_model(graph, ir_version=7, opset_imports=[make.make_opsetid("", 11)]), path)
    return path


@pytest.mark.parametrize(
    ("names", "batch", "is_raw"),
    [
        (["Conv_0", "Mul_1"], "None", False),
        (["_minusscalar0", "_mulscalar0"], 1, True),
        (["Sub_0", *"abcdef", "Mul_7"], 2, True),
        (["Sub_0", *"abcdefg", "Mul_8"], 4, False),
    ],
)
def test_a_recogniser_is_fed_as_insightface_feeds_it(names, batch, is_raw, tmp_path):
    model = evaluation.load_model(write_flattener(tmp_path / "x.onnx", [batch, 3, 8, 8], names))
    fed = pictures(3).transpose(0, 3, 1, 2).reshape(3, -1)
    assert_close(model(pictures(3)), fed if is_raw else fed / 127.5 - 1)


def test_an_export_that_lost_its_first_nodes_is_still_fed_0_to_255(tmp_path):
    model = onnx.load(write_flattener(tmp_path / "x.onnx", ["batch", 3, 8, 8], ["a"]))
    recognisers.declare(model, "images", mirror=True)
    del model.graph.node[:2]
    model.graph.node[0].input[0] = "images"
    onnx.save(model, tmp_path / "x.onnx")
    found = evaluation.load_model(tmp_path / "x.onnx")(pictures(3))
    assert_close(found, pictures(3).transpose(0, 3, 1, 2).reshape(3, -1))


def test_a_run_that_trained_without_mirrors_is_embedded_without_them(tmp_path):
    images, trained = pictures(2), network()
    model = evaluation.load_model(write_run(tmp_path / "run", trained, mirror=False))
    plain, flipped = (np.asarray(trained(x)) for x in (images, images[:, :, ::-1].copy()))
    assert_close(evaluation.embed(model, images), normalize(plain))
    assert_close(evaluation.embed(model, images, mirror=True), normalize(plain + flipped))
    pairs = datasets.Pairs(images[:1], images[1:], np.array([False]))
    assert_close(evaluation.pair_scores(model, pairs), [normalize(plain).prod(0).sum()])


def test_other_onnx_models_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"no recogniser.*\[1, 8, 8, 3\]"):
        evaluation.load_model(write_flattener(tmp_path / "x.onnx", [1, 8, 8, 3], ["a"]))
    free = write_flattener(tmp_path / "x.onnx", [1, 3, "h", "w"], ["a"])
    with pytest.raises(ValueError, match="give their size"):
        evaluation.load_model(free)
    assert evaluation.load_model(free, size=5)(np.zeros((1, 5, 5, 3))).shape == (1, 75)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((4,), r"one input of shape .* got \(None, 4\)"),
        ((4, 4, 3), r"one output .*\(None, 4, 4, 2\)"),
    ],
)
def test_a_network_must_take_images_to_vectors(shape, message, tmp_path):
    keras.Sequential([keras.Input(shape), keras.layers.Dense(2)]).save(str(tmp_path / "x.keras"))
    with pytest.raises(ValueError, match=message):
        evaluation.load_model(tmp_path / "x.keras")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is damaged"),
        ('{"format": 1, "mirror": "no"}', "got 'no'"),
        ('{"format": 2}', "upgrade"),
    ],
)
def test_a_runs_settings_are_checked(text, message, tmp_path):
    (tmp_path / "best.keras").touch()
    (tmp_path / "settings.json").write_text(text)
    with pytest.raises(ValueError, match=rf"settings\.json .*{message}"):
        evaluation.load_model(tmp_path)
