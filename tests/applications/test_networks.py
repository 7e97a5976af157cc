import functools
import itertools
import json
import warnings
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.applications import reference
from tests.applications.torch_writer import save
from tests.keras.head_support import policy
from tests.support import run_python
from tf_flowext._src.keras.normalization import NativeBatchNormalization
from tf_flowext.applications import BACKBONES, IResNet18, MobileFaceNet, SmallNet, check_crops

# The sides meet a stride of 2 as even and even, even and odd, and odd and odd.
SHAPE, FEATURES = (20, 34, 3), 8
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, *SHAPE)).astype("f4")
KINDS = ["r18", "mbf", "small"]


@functools.cache
def published(kind, dtype=np.float32):
    """A state dict, and the embeddings that it gives."""
    network = reference.Network(dtype)
    embeddings = getattr(network, kind)(IMAGES, FEATURES)
    return network.state, embeddings


@functools.cache
def full_size(kind):
    return BACKBONES[kind]()


def assert_same_embeddings(actual, expected, tolerance=1e-5):
    errors = np.linalg.norm(np.asarray(actual) - expected, axis=1)
    np.testing.assert_array_less(errors, tolerance * np.linalg.norm(expected, axis=1))


# arcface_torch's counts, which for iResNet include the 512 frozen scales.
COUNTS = {"r18": 24_025_600, "r34": 34_139_328, "r50": 43_590_848, "r100": 65_156_160}
COUNTS |= {"r200": 118_833_920, "mbf": 2_059_520}


@pytest.mark.quick("r18", "mbf")
@pytest.mark.parametrize("kind", COUNTS)
def test_has_the_published_number_of_parameters(kind):
    network = full_size(kind) if kind in KINDS else BACKBONES[kind]()
    count = sum(np.prod(weight.shape) for weight in network.trainable_weights)
    assert count == COUNTS[kind] - (0 if kind == "mbf" else 512)
    assert (network.input_shape, network.output_shape) == ((None, 112, 112, 3), (None, 512))


@pytest.mark.parametrize(
    ("kind", "layer", "deviation"),
    [
        ("r18", "layer3_0_conv1", 0.1),
        ("r18", "fc", (3 * 25088) ** -0.5),
        ("mbf", "even_layers_0_layers_0", (2 / 9 / 128) ** 0.5),
        ("mbf", "odd_layers_1_layers_0", (2 / 9 / 128) ** 0.5),
        ("mbf", "layers_6_layers_1_layers_0", (2 / 9 / 512) ** 0.5),
        ("mbf", "conv_sep_layers_0", (2 / 512) ** 0.5),
        ("mbf", "features_layers_0_layers_0", (2 / 49 / 512) ** 0.5),
        ("mbf", "features_layers_2", (2 / 512) ** 0.5),
    ],
)
def test_kernels_start_as_in_pytorch(kind, layer, deviation):
    kernel = full_size(kind).get_layer(layer).get_weights()[0]
    assert kernel.std() == pytest.approx(deviation, rel=6 / np.sqrt(2 * kernel.size))


@pytest.mark.parametrize("kind", ["r18", "mbf"])
def test_norms_and_slopes_have_the_constants_of_pytorch(kind):
    layers = full_size(kind).layers
    norms = [x for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    assert {(norm.momentum, norm.epsilon) for norm in norms} == {(0.9, 1e-5)}
    slopes = [x.get_weights()[0].ravel() for x in layers if isinstance(x, keras.layers.PReLU)]
    assert set(np.concatenate(slopes)) == {0.25}


@pytest.mark.parametrize("kind", ["r18", "mbf"])
def test_a_state_dict_gives_the_reference_embeddings(tmp_path, kind):
    state, expected = published(kind)
    network = BACKBONES[kind](SHAPE, FEATURES, save(state, tmp_path / "backbone.pth"))
    assert_same_embeddings(network(IMAGES), expected)


def test_reads_a_checkpoint_in_half_precision_with_a_prefix(tmp_path):
    state, expected = published("mbf", np.float16)
    content = {"epoch": 2, "state_dict_backbone": {f"module.{k}": v for k, v in state.items()}}
    path = save(content, tmp_path / "checkpoint_gpu_0.pt")
    assert_same_embeddings(MobileFaceNet(SHAPE, FEATURES, str(path))(IMAGES), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv_sep.layers.2.weight": None}, "has no tensor 'conv_sep.layers.2.weight'"),
        (
            {"features.layers.2.weight": np.ones((9, 512), "f4")},
            r"'features.layers.2.weight' of shape \(9, 512\), but the network needs \(8, 512\)",
        ),
        ({"layers.8.weight": np.ones(1, "f4")}, "lacks, such as 'layers.8.weight'"),
    ],
)
def test_names_the_tensor_that_does_not_fit(tmp_path, change, message):
    state = {k: v for k, v in (published("mbf")[0] | change).items() if v is not None}
    with pytest.raises(ValueError, match=f"MobileFaceNet: .*model.pt .*{message}"):
        MobileFaceNet(SHAPE, FEATURES, save(state, tmp_path / "model.pt"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input_shape": (112, 112)}, ValueError, r"input_shape .* got \(112, 112\)"),
        ({"input_shape": (None, None, 3)}, ValueError, "all known"),
        ({"input_shape": (0, 8, 3)}, ValueError, "input_shape"),
        ({"embedding_size": 0}, ValueError, "embedding_size"),
        ({"weights": "imagenet"}, FileNotFoundError, "imagenet"),
        ({"weights": True}, TypeError, "weights must be None or a file's path, got True"),
    ],
)
def test_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"IResNet18: .*{message}"):
        IResNet18(**arguments)


@pytest.mark.parametrize("shape", [(1, 1, 1), (28, 28, 1), (41, 112, 3)])
def test_small_net_takes_any_size(shape):
    assert SmallNet(shape, 5, name="mine")(np.zeros((2, *shape), "f4")).shape == (2, 5)


@pytest.mark.quick("small")
@pytest.mark.parametrize("kind", KINDS)
def test_is_saved_and_loaded(tmp_path, kind):
    network = BACKBONES[kind](SHAPE, FEATURES)
    expected = np.asarray(network(IMAGES))
    network.save(str(tmp_path / "a.keras"))
    network.save_weights(str(tmp_path / "a.weights.h5"))
    with zipfile.ZipFile(tmp_path / "a.keras") as archive:
        layers = json.loads(archive.read("config.json"))["config"]["layers"]
    ours = {layer["class_name"] for layer in layers if layer["module"] != "keras.layers"}
    assert ours == ({"NativeBatchNormalization"} if kind == "r18" else set())
    assert_same_embeddings(keras.models.load_model(str(tmp_path / "a.keras"))(IMAGES), expected)
    for name in "a.keras", "a.weights.h5":
        assert_same_embeddings(BACKBONES[kind](SHAPE, FEATURES, tmp_path / name)(IMAGES), expected)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("options", [{}, {"scale": False}, {"axis": 1}, {"trainable": False}])
def test_the_native_batch_norm_trains_as_that_of_keras(options, is_traced):
    def results(kind, dtype):
        x, upstream = (tf.cast(each / 50, dtype) for each in (IMAGES[:2, :3], IMAGES[2:, :3]))
        layer = kind(momentum=0.9, epsilon=1e-5, beta_initializer="ones", dtype=dtype, **options)
        layer(x)

        def step():
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, training=True)
            return [y, *tape.gradient(y, [x, *layer.trainable_weights], upstream)]

        return (tf.function(step) if is_traced else step)(), [*layer.get_weights(), layer(x)]

    # Keras 2's float32 gradients can be off by more than the tolerance. Its float64 layer is not
    # fused, and so leaves Bessel's correction out of the moving variance.
    trained, _ = results(keras.layers.BatchNormalization, "float64")
    _, state = results(keras.layers.BatchNormalization, "float32")
    ours = itertools.chain(*results(NativeBatchNormalization, "float32"))
    for actual, expected in zip(ours, trained + state, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_trains(kind, xla=False):
    keras.utils.set_random_seed(0)
    network = BACKBONES[kind](SHAPE, FEATURES)
    model = flow.keras.PartialFCModel(network, flow.keras.PartialFC(4, scale=8))
    optimizer = flow.keras.SGDW(1e-3, momentum=0.9, global_clipnorm=5)
    if model.compute_dtype == "float16":
        # Keras's first scale would take more than these few steps to fall to one that fits.
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=4.0)
    model.compile(optimizer, jit_compile=xla)
    first = network.get_weights()[0]
    losses = model.fit(IMAGES, np.arange(4), epochs=6, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert (network.get_weights()[0] != first).any()
    return network


@pytest.mark.quick("small-plain")
@pytest.mark.parametrize("way", ["plain", "xla", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_trains(kind, way):
    with policy(way if way.startswith("mixed") else "float32"):
        network = assert_trains(kind, xla=way == "xla")
    assert network(IMAGES).dtype == tf.float32


@pytest.mark.thorough
@pytest.mark.parametrize("one_dnn", ["0", "1"])
def test_trains_with_and_without_one_dnn(one_dnn):
    code = f"import {__name__} as t\nfor kind in t.KINDS: t.assert_trains(kind)"
    run_python(code, TF_ENABLE_ONEDNN_OPTS=one_dnn)


@pytest.mark.parametrize("kind", KINDS)
def test_mixed_precision_leaves_the_top_in_float32(kind):
    with policy("mixed_float16"):
        layers = [layer for layer in BACKBONES[kind](SHAPE, FEATURES).layers if layer.weights]
    assert [x.compute_dtype for x in layers] == ["float16"] * (len(layers) - 2) + ["float32"] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_exports_to_onnx_and_tflite(tmp_path, kind):
    runtime = pytest.importorskip("onnxruntime")
    weights = None if kind == "small" else save(published(kind)[0], tmp_path / "model.pt")
    network = BACKBONES[kind](SHAPE, FEATURES, weights)
    expected = np.asarray(network(IMAGES))
    flow.onnx.export(network, None, tmp_path / "a.onnx")
    session = runtime.InferenceSession(str(tmp_path / "a.onnx"))
    assert_same_embeddings(session.run(None, {session.get_inputs()[0].name: IMAGES})[0], expected)
    lite = tf.lite.Interpreter(
        model_content=tf.lite.TFLiteConverter.from_keras_model(network).convert()
    )
    index = lite.get_input_details()[0]["index"]
    lite.resize_tensor_input(index, IMAGES.shape)
    lite.allocate_tensors()
    lite.set_tensor(index, IMAGES)
    lite.invoke()
    assert_same_embeddings(lite.get_tensor(lite.get_output_details()[0]["index"]), expected)


@pytest.mark.parametrize("kind", ["r18", "mbf"])
def test_a_face_network_warns_of_photographs(kind):
    with pytest.warns(UserWarning, match="112 x 112 pixels, but 1 of 2 .* such as 480 x 640"):
        check_crops(full_size(kind), [(112, 112), (480, 640)])
    small = full_size("small")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_crops(full_size(kind), [(112, 112), (224, 224)])
        check_crops(small, [(480, 640)])
