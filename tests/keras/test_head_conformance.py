"""Whatever a plain Keras model can do, `PartialFCModel` can: each thing runs on both, and is compared.

The twin ends in a dense head, and is trained by Keras alone.
"""

import copy
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.keras import head_support as support
from tests.keras.head_support import CLASSES, FEATURES, INPUTS, SCALE, batch, replicas
from tests.keras.registry import IS_KERAS_3
from tf_flowext.keras import PartialFC, PartialFCModel

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam
LossScale = keras.mixed_precision.LossScaleOptimizer
FIRST = keras.initializers.Constant(support.first_centers().tolist())


class DenseHead(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, shape):
        self.centers = self.add_weight(name="centers", shape=(CLASSES, FEATURES), initializer=FIRST)

    def call(self, x):
        units = [tf.math.l2_normalize(rows, -1) for rows in (x, self.centers + 0)]
        return tf.einsum("...f,cf->...c", *units)


class ArcFace(keras.losses.SparseCategoricalCrossentropy):
    def __init__(self):
        super().__init__(from_logits=True, ignore_class=-1)

    def call(self, labels, cosines):
        labels = tf.reshape(tf.cast(labels, tf.int32), tf.shape(cosines)[:-1])
        labels = tf.ensure_shape(labels, cosines.shape[:-1])
        own = tf.one_hot(labels, CLASSES) > 0
        penalized = support.arcface(tf.where(own, cosines, 0.0))
        return super().call(labels, SCALE * tf.where(own, penalized, cosines))


def head(**options):
    return PartialFC(CLASSES, scale=SCALE, initializer=FIRST, **options)


def ours(optimizer, backbone=support.backbone, kind=PartialFCModel, **compiling):
    made = kind(backbone(), head())
    made.compile(optimizer, **compiling)
    return made


def twin(optimizer, backbone=support.backbone, kind=keras.Model, **compiling):
    network = backbone()
    x = keras.Input(network.input_shape[1:], dtype=network.inputs[0].dtype)
    made = kind(x, DenseHead()(network(x)))
    made.compile(optimizer, loss=ArcFace(), **compiling)
    return made


def assert_alike(first, second, tolerance=1e-4):
    """Compares two nests of numbers, such as histories and lists of weights."""
    tf.nest.assert_same_structure(first, second)
    for left, right in zip(tf.nest.flatten(first), tf.nest.flatten(second), strict=True):
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance, equal_nan=False)


def trained(model, *arrays, **settings):
    return [support.fit(model, *arrays, **settings), model.get_weights()]


@pytest.mark.quick("float32", "column")
@pytest.mark.parametrize("form", ["float32", "float64", "uint8", "int16", "column", "list"])
def test_labels_in_any_form_of_a_sparse_loss(form):
    x, y = batch(24)
    special = {"column": y[:, None].astype("float32"), "list": y.tolist()}
    labels = special[form] if form in special else y.astype(form)
    assert_alike(trained(ours(SGD(0.1)), x, labels), trained(twin(SGD(0.1)), x, labels))


@keras.saving.register_keras_serializable("tests")
class Halved(SGD):
    def update_step(self, gradient, *rest):
        super().update_step(gradient / 2, *rest)


OPTIMIZERS = {
    "ema": lambda: SGD(0.1, 0.9, use_ema=True, ema_momentum=0.5),
    "ema overwriting": lambda: Adam(0.05, use_ema=True, ema_overwrite_frequency=2),
    "lion": lambda: keras.optimizers.Lion(0.01, weight_decay=0.1),
    "adafactor": lambda: keras.optimizers.Adafactor(0.05),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, momentum=0.5, global_clipnorm=0.5),
    "subclass": lambda: Halved(0.1, 0.9),
    "scaled": lambda: LossScale(keras.optimizers.Adagrad(0.1, clipnorm=0.3)),
}
if IS_KERAS_3:
    OPTIMIZERS["accumulation"] = lambda: Adam(0.05, gradient_accumulation_steps=2)
    OPTIMIZERS["lamb"] = lambda: keras.optimizers.Lamb(0.05)


@pytest.mark.quick(
    "1-ema", "2-adafactor", "1-subclass", "1-accumulation" if IS_KERAS_3 else "1-lion"
)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("count", [1, 2])
def test_any_optimizer(count, name):
    if count > 1 and name == "accumulation":
        pytest.skip("under this strategy Keras fails to accumulate for the twin too")
    with replicas(count):
        model = ours(OPTIMIZERS[name]())
    x, y = batch(60)
    assert_alike(trained(model, x, y), trained(twin(OPTIMIZERS[name]()), x, y))


@pytest.mark.quick("1-1")
@pytest.mark.parametrize("after", [1, 2])
@pytest.mark.parametrize("before", [1, 2])
def test_any_optimizer_resumes_from_a_file_and_hands_over_to_another(before, after, tmp_path):
    (x, y), path, plain = batch(24), str(tmp_path / "m.keras"), twin(OPTIMIZERS["lion"]())
    with replicas(before):
        model = ours(OPTIMIZERS["lion"]())
    trained(model, x, y), trained(plain, x, y)
    model.save(path)
    with replicas(after):
        model, following = keras.models.load_model(path), SGD(0.1, 0.9)
    assert_alike(trained(model, x, y), trained(plain, x, y))
    model.compile(following)
    plain.compile(SGD(0.1, 0.9), ArcFace())
    assert_alike(trained(model, x, y), trained(plain, x, y))


def test_the_mean_loss_leaves_out_ignored_examples():
    x, y = batch(24)
    y[::2], weights = -1, np.linspace(0, 2, 24, dtype=np.float32)
    assert_alike(trained(ours(SGD(0.1)), x, y, weights), trained(twin(SGD(0.1)), x, y, weights))


def sequence_backbone(is_masked):
    first = keras.initializers.Constant(
        np.random.default_rng(1).normal(size=(9, FEATURES)).tolist()
    )
    layer = keras.layers.Embedding(9, FEATURES, embeddings_initializer=first, mask_zero=is_masked)
    return keras.Sequential([keras.Input((4,), dtype="int32"), layer])


@pytest.mark.quick("1-mask")
@pytest.mark.parametrize("padding", ["labels", "mask"])
@pytest.mark.parametrize("count", [1, 2])
def test_sequences(count, padding):
    random = np.random.default_rng(0)
    tokens, y = random.integers(1, 9, (24, 4), np.int32), random.integers(CLASSES, size=(24, 4))
    weights = random.uniform(size=(24, 4)).astype("float32")
    if padding == "mask":
        tokens[::2, 2:] = 0
    else:
        y[::2, 2:] = -1
    backbone = functools.partial(sequence_backbone, padding == "mask")
    with replicas(count):
        model = ours(SGD(0.1), backbone)
    plain = twin(SGD(0.1), backbone)
    assert_alike(trained(model, tokens, y, weights), trained(plain, tokens, y, weights))


def test_accuracy_and_top_k():
    def metrics():
        top_3 = keras.metrics.SparseTopKCategoricalAccuracy(3, name="top_3")
        plain = ["sparse_categorical_accuracy", "sparse_top_k_categorical_accuracy", top_3]
        weighted = [keras.metrics.SparseCategoricalAccuracy("fair")]
        return {"metrics": plain, "weighted_metrics": weighted}

    (x, y), weights = batch(60), np.linspace(0, 2, 60, dtype=np.float32)
    models = [make(SGD(0.5), **metrics()) for make in (ours, twin)]
    assert_alike(*(trained(model, x, y, weights, epochs=2) for model in models))
    scored = (model.evaluate(x, y, verbose=0, return_dict=True) for model in models)
    assert_alike(*scored)


def test_an_overridden_compute_loss_gets_the_embeddings():
    class Ours(PartialFCModel):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return super().compute_loss(x, y, y_pred, sample_weight) + tf.reduce_mean(y_pred**2)

    class Twin(keras.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            extra = tf.reduce_mean(self.layers[1](x) ** 2)
            return super().compute_loss(x, y, y_pred, sample_weight) + extra

    (x, y), model, plain = batch(24), ours(SGD(0.1), kind=Ours), twin(SGD(0.1), kind=Twin)
    assert_alike(trained(model, x, y)[1], trained(plain, x, y)[1])
    expected = plain.compute_loss(x, tf.constant(y), plain(x))
    assert_alike(model.evaluate(x, y, verbose=0), float(expected))


def test_an_overridden_train_step():
    class Ours(PartialFCModel):
        def train_step(self, data):
            (x, y), outputs = data, []

            def loss():
                outputs.append(self(x, training=True))
                return self.compute_loss(x, y, outputs[0])

            self.head.minimize(self.optimizer, loss, self.trainable_variables)
            return self.compute_metrics(x, y, outputs[0])

    (x, y), metrics = batch(24), ["sparse_categorical_accuracy"]
    model, plain = (
        ours(SGD(0.1, 0.9), kind=Ours, metrics=metrics),
        twin(SGD(0.1, 0.9), metrics=metrics),
    )
    assert_alike(trained(model, x, y), trained(plain, x, y))


@pytest.mark.quick("1")
@pytest.mark.parametrize("count", [1, 2])
def test_a_frozen_backbone_with_a_loss_scale_that_overflows(count):
    def frozen():
        backbone = support.backbone()
        backbone.trainable = False
        return backbone

    def optimizer():
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5)
        return LossScale(SGD(rate, 0.9), initial_scale=2.0**127, dynamic_growth_steps=2)

    def state(model):
        scale = model.optimizer.dynamic_scale if IS_KERAS_3 else model.optimizer.loss_scale
        return [np.log2(scale.numpy()), model.optimizer.inner_optimizer.iterations.numpy()]

    # One weight overflows in either head, and the others in neither.
    (x, y), weights = batch(96), np.r_[np.inf, np.full(95, 2.0**-8)].astype("float32")
    with replicas(count):
        model = ours(optimizer(), frozen)
    plain, weights[12:24] = twin(optimizer(), frozen), np.inf
    found, expected = (
        [trained(each, x[:36], y[:36], weights[:36])[1], state(each)] for each in (model, plain)
    )
    assert_alike(found, expected, 1e-6)
    assert found[1][0] == 125 and (found[0][-1] != support.first_centers()).any()
    found, expected = (
        [trained(each, x[36:72], y[36:72], weights[36:72])[1], state(each)]
        for each in (model, plain)
    )
    assert_alike(found, expected, 1e-6)


def test_weights_go_from_three_replicas_to_one_and_back():
    with replicas(3):
        three = ours("sgd")
    one, plain = ours("sgd"), twin("sgd")
    assert_alike(three.get_weights(), plain.get_weights())
    assert three.count_params() == plain.count_params()
    three.summary(print_fn=lambda *_, **__: None)
    three.set_weights([2 * each for each in plain.get_weights()])
    one.set_weights(three.get_weights())
    assert_alike(one.get_weights(), [2 * each for each in plain.get_weights()], 0)


def test_a_deep_copy_and_a_clone():
    (x, y), model, plain = batch(24), ours(SGD(0.1, 0.9)), twin(SGD(0.1, 0.9))
    trained(model, x, y), trained(plain, x, y)
    assert_alike(trained(copy.deepcopy(model), x, y), trained(plain, x, y))
    clone = PartialFCModel.from_config(model.get_config())
    assert_alike(clone.get_weights(), twin("sgd").get_weights(), 0)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_that_calls_the_head_reloads(by_name, tmp_path):
    inputs, (x, y) = [keras.Input((INPUTS,)), keras.Input((), dtype="int64")], batch()
    embeddings = support.backbone()(inputs[0])
    losses = head()(embeddings, labels=inputs[1]) if by_name else head()(embeddings, inputs[1])
    keras.Model(inputs, losses).save(str(tmp_path / "m.keras"))
    loaded = keras.models.load_model(str(tmp_path / "m.keras"))
    assert_alike(loaded([x, y]), support.plain_loss(y, twin("sgd")(x)))


def test_a_layer_of_ones_own_may_branch_on_a_tensor():
    class Branching(keras.layers.Layer):
        def call(self, x):
            if IS_KERAS_3:
                return tf.cond(tf.reduce_sum(x) > 0, lambda: x, lambda: -x)
            if tf.reduce_sum(x) > 0:
                return x
            return -x

    backbone, (x, y) = (
        lambda: keras.Sequential([keras.Input((INPUTS,)), support.backbone(), Branching()]),
        batch(24),
    )
    assert_alike(trained(ours("sgd", backbone), x, y), trained(twin("sgd", backbone), x, y))


@keras.saving.register_keras_serializable("tests")
class Merging(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table, self.dense = keras.layers.Embedding(5, FEATURES), keras.layers.Dense(FEATURES)

    def call(self, inputs):
        return self.table(inputs["id"]) + self.dense(inputs["x"])


def dict_backbone():
    inputs = {
        "x": keras.Input((INPUTS,), name="x"),
        "id": keras.Input((), dtype="int32", name="id"),
    }
    table, dense = keras.layers.Embedding(5, FEATURES), keras.layers.Dense(FEATURES)
    return keras.Model(inputs, table(inputs["id"]) + dense(inputs["x"]))


def string_backbone():
    text = keras.Input((1,), dtype="string", name="text")
    counts = keras.layers.TextVectorization(output_mode="count", vocabulary=["a", "b"])(text)
    return keras.Model(
        text, keras.layers.Dense(FEATURES)(tf.cast(counts, "float32") if not IS_KERAS_3 else counts)
    )


BY_NAME = {"x": batch(3)[0], "id": np.int32([0, 4, 2])}
EXPORTED = {
    "layer": (lambda: keras.layers.Dense(FEATURES), BY_NAME["x"], None),
    "dict": (dict_backbone, BY_NAME, {"x", "id"}),
    "subclass": (Merging, BY_NAME, {"x", "id"}),
    "string": (string_backbone, np.array([["a b"], ["b b"], ["c"]]), {"text"}),
}


@pytest.mark.quick("dict", "string")
@pytest.mark.parametrize("name", EXPORTED)
def test_an_export_straight_after_loading_keeps_the_inputs(name, tmp_path):
    make, x, names = EXPORTED[name]
    x, model = tf.nest.map_structure(tf.constant, x), PartialFCModel(make(), head())
    model.compile(OPTIMIZERS["lion"]() if name == "dict" else "sgd")
    model.fit(tf.data.Dataset.from_tensors((x, [0, 1, 2])), verbose=0, shuffle=False)
    model.save(str(tmp_path / "m.keras"))
    keras.models.load_model(str(tmp_path / "m.keras")).export(str(tmp_path / "export"))
    served = tf.saved_model.load(str(tmp_path / "export"))
    assert_alike(served.serve(x), model.backbone(x))
    specs = served.signatures["serving_default"].structured_input_signature[1]
    assert names in (None, set(specs)) and all(spec.shape[0] is None for spec in specs.values())
    assert [specs[key].dtype for key in sorted(specs)] == [t.dtype for t in tf.nest.flatten(x)]
    stored = tf.train.list_variables(str(tmp_path / "export/variables/variables"))
    assert [CLASSES, FEATURES] not in [shape for _, shape in stored]


def tasks(with_dense_heads, as_dict):
    """Two outputs for heads, and two ordinary ones."""
    x, outputs = keras.Input((INPUTS,)), {}
    shared = support.backbone()(x)
    for index, (name, units) in enumerate(
        [("age", 1), ("face", FEATURES), ("sex", 2), ("voice", FEATURES)]
    ):
        first = np.random.default_rng(index).normal(size=(FEATURES, units)).tolist()
        is_last = units != FEATURES or not with_dense_heads
        first, activation = keras.initializers.Constant(first), "softmax" if name == "sex" else None
        layer = keras.layers.Dense(
            units, activation, kernel_initializer=first, name=name if is_last else None
        )
        outputs[name] = layer(shared) if is_last else DenseHead(name=name)(layer(shared))
    return keras.Model(x, outputs if as_dict else list(outputs.values()))


@pytest.mark.quick("1-dict")
@pytest.mark.parametrize("form", ["dict", "list"])
@pytest.mark.parametrize("count", [1, 2])
def test_several_tasks(count, form, tmp_path):
    (x, face), voice = batch(24), batch(24, seed=1)[1]
    y = {"age": x[:, :1] * 3, "face": face, "sex": face % 2, "voice": voice}
    y = y if form == "dict" else tuple(y.values())
    losses = {"age": "mse", "sex": keras.losses.SparseCategoricalCrossentropy()}
    compiling = lambda: {
        "optimizer": SGD(0.02, 0.9),
        "loss_weights": {"age": 0.1, "face": 1, "sex": 1, "voice": 0.5},
        "metrics": {"age": ["mae"], "sex": ["accuracy"], "face": ["sparse_categorical_accuracy"]},
    }
    with replicas(count):
        model = PartialFCModel(tasks(False, form == "dict"), {"face": head(), "voice": head()})
        model.compile(loss=losses, **compiling())
    plain = tasks(True, form == "dict")
    plain.compile(loss=losses | {"face": ArcFace(), "voice": ArcFace()}, **compiling())
    assert_alike(*(support.fit(each, x, y, epochs=2) for each in (model, plain)))
    model.save(str(tmp_path / "m.keras"))
    loaded = keras.models.load_model(str(tmp_path / "m.keras"))
    assert_alike(*(support.fit(each, x, y) for each in (loaded, plain)))
    assert_alike(*(each.evaluate(x, y, verbose=0, return_dict=True) for each in (loaded, plain)))
    for name in ("face", "voice"):
        assert_alike(loaded.head[name].centers.numpy(), plain.get_layer(name).centers.numpy())


def test_tasks_that_do_not_match_the_outputs_are_refused_by_name():
    backbone, (x, y) = tasks(False, True), batch()
    with pytest.raises(ValueError, match=r"head names the output 'faces'.*did you mean 'face'"):
        PartialFCModel(backbone, {"faces": head()})
    with pytest.raises(ValueError, match="a head takes one tensor"):
        PartialFCModel(backbone, head())
    model = PartialFCModel(backbone, {"face": head()})
    with pytest.raises(ValueError, match="the head is the loss of 'face', but got 'mse'"):
        model.compile("sgd", {"face": "mse"})
    model.compile("sgd", {"age": "mse"})
    with pytest.raises(ValueError, match="y has nothing for the output 'age'"):
        model.train_on_batch(x, {"face": y})
