"""With default settings, no front gives a wrong result in silence."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests import reference
from tests.head.fronts import FEATURES, FRONTS, INPUTS, Fit, Minimize, batches, dense
from tests.keras.head_support import replicas
from tests.support import placeholder, variable

SGD = keras.optimizers.SGD
SMALL = {"num_classes": 9, "scale": 8, "seed": 1}


def small_model(optimizer=None, kind=fk.PartialFCModel, backbone=dense, **compiling):
    made = kind(backbone(), fk.PartialFC(**SMALL, name="faces"))
    if optimizer:
        made.compile(optimizer, **compiling)
    return made


def assert_equal(first, second):
    for left, right in zip(first, second, strict=True):
        np.testing.assert_array_equal(left, right)


def test_noisy_data_does_not_collapse():
    random = np.random.default_rng(0)
    identities, labels = random.normal(size=(2000, 32)), random.integers(1000, size=8192)
    x = (identities[labels] + 1.25 * random.normal(size=(8192, 32))).astype(np.float32)
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((32,)),
        keras.layers.Dense(128, activation="relu"),
        keras.layers.Dense(64),
    ]
    model = fk.PartialFCModel(keras.Sequential(layers), fk.PartialFC(1000))
    model.compile("adam", steps_per_execution=32)
    model.fit(x, labels, batch_size=128, epochs=20, verbose=0)
    centers = model.head.centers.numpy()
    cosines = np.array(model(x)) @ (centers / np.linalg.norm(centers, axis=1, keepdims=True)).T
    assert (cosines.argmax(1) == labels).mean() > 0.9


def losses_in_a_job(x, centers, labels):
    @flow.global_function()
    def job(a: placeholder(x)) -> flow.typing.Numpy:
        first = flow.constant_initializer(centers)
        return flow.layers.partial_fc(a, labels, len(centers), initializer=first)

    return job(x)


def losses_of_a_head(kind):
    first = lambda centers: keras.initializers.Constant(centers.tolist())
    return lambda x, centers, labels: kind(len(centers), initializer=first(centers))(x, labels)


LOSSES = {
    "module": losses_of_a_head(flow.PartialFC),
    "layer": losses_of_a_head(fk.PartialFC),
    "job": losses_in_a_job,
    "op": flow.ops.margin_softmax_loss,
    "class": lambda x, w, y: fk.CombinedMarginLoss(reduction="none")(y, x @ w.T),
}


@pytest.mark.parametrize("name", LOSSES)
def test_past_a_right_angle_arcface_keeps_its_penalty(name):
    theta = np.radians([30, 89, 91, 120, 160, 178])
    x = np.stack([np.cos(theta), np.sin(theta)], 1).astype(np.float32)
    found = LOSSES[name](x, np.eye(2, dtype=np.float32), np.zeros(6, np.int64))
    target = np.where(theta < np.pi / 2, np.cos(theta + 0.5), np.cos(theta) - np.sin(0.5))
    np.testing.assert_allclose(found, np.logaddexp(0, 64 * (np.sin(theta) - target)), 1e-4)


def test_oneflows_function_and_a_saved_loss_keep_the_papers_formula():
    cosines = np.float32([[-0.9, 0.1]])
    target = np.cos(np.arccos(-0.9) + 0.5)
    np.testing.assert_allclose(
        flow.combined_margin_loss(cosines, [0], 1, 0.5, 0)[0, 0], target, 1e-5
    )
    config = fk.CombinedMarginLoss().get_config()
    assert fk.CombinedMarginLoss.from_config(config).beyond_pi == "held"
    del config["beyond_pi"]
    loss = fk.CombinedMarginLoss.from_config(config)(np.array([0]), cosines)
    np.testing.assert_allclose(loss, 64 * (0.1 - target), 1e-5)


def usual_step(model, optimizer, x, y, variables=None, **mode):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model.head(model(x, training=True), y, **mode))
    variables = variables or model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


class UsualModel(fk.PartialFCModel):
    def train_step(self, data):
        x, y = data[:2]
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred)
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return self.compute_metrics(x, y, y_pred, None)


@pytest.mark.parametrize("how", ["eager", "traced", "listed before", "not training", "train_step"])
def test_the_usual_tape_loop_raises_and_shows_the_right_one(how):
    model, [(x, y)] = small_model(SGD(), UsualModel), batches(1, 9)
    before = model.get_weights()
    step = tf.function(usual_step, autograph=False) if how == "traced" else usual_step
    variables = list(model.trainable_variables) if how == "listed before" else None
    with pytest.raises(ValueError, match=r"(?s)would never move.*head\.minimize\(optimizer, loss"):
        if how == "train_step":
            model.fit(x, y, verbose=0)
        step(model, SGD(), x, y, variables, training=how != "not training")
    assert_equal(model.get_weights(), before)


def test_the_usual_loop_over_the_weights_trains_one_replica_and_raises_on_two():
    model, [(x, y)] = small_model(), batches(1, 9)
    kernel, centers = model.get_weights()
    usual_step(model, SGD(0.01), x, y, model.trainable_weights, training=True)
    expected = centers - 0.01 * reference.head(x @ kernel, centers, y, 8)[2]
    np.testing.assert_allclose(model.head.centers, expected, atol=1e-4)
    with replicas(2):
        model, optimizer = small_model(), SGD()
    with pytest.raises(ValueError, match=r"(?s)sharded over 2 replicas.*head\.minimize"):
        step = lambda: usual_step(model, optimizer, x, y, model.trainable_weights, training=True)
        model.distribute_strategy.run(step)


def test_other_gradients_are_not_taken_for_the_usual_loop():
    model, [(x, y)] = small_model(SGD()), batches(1, 9)
    model.fit(x, y, verbose=0)
    variables, (kernel, centers), x = model.trainable_variables, model.get_weights(), tf.constant(x)
    _, d_x, d_centers = reference.head(x @ kernel, centers, y, 8)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = model.head(model(x), y)
    np.testing.assert_allclose(tape.gradient(loss, x), d_x @ kernel.T, atol=1e-4)
    with tf.GradientTape() as tape:
        loss = model.head(model(x), y, training=True)
    _, [rows] = tape.gradient(loss, [variables, model.head.trainable_variables])
    np.testing.assert_allclose(rows, d_centers, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["compile", "load and compile", "loop"])
def test_a_new_optimizer_starts_afresh(how, tmp_path):
    model, [(x, y)] = small_model(SGD(0.1, 0.9)), batches(1, 9)
    model.train_on_batch(x, y)
    if how == "load and compile":
        model.save(str(tmp_path / "m.keras"))
        model = keras.models.load_model(str(tmp_path / "m.keras"))
    before, idle = model.get_weights(), SGD(0.0, 0.9)
    if how == "loop":
        model.head.minimize(idle, lambda: model.compute_loss(x, y, model(x, training=True)), model)
    else:
        model.compile(idle)
        model.train_on_batch(x, y)
    assert_equal(model.get_weights(), before)


def test_an_optimizer_that_comes_back_has_kept_its_momentum():
    (model, twin), [(x, y)] = (small_model(SGD(0.01, 0.9)) for _ in range(2)), batches(1, 9)
    first = model.optimizer
    for optimizer in (first, SGD(0.0, 0.9), first):
        model.compile(optimizer)
        model.train_on_batch(x, y)
    for _ in range(2):
        twin.train_on_batch(x, y)
    assert_equal(model.get_weights(), twin.get_weights())


@pytest.mark.quick("minimize-False", "fit-True")
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize("front", ["fit", "minimize"])
def test_a_changed_setting_holds_from_the_next_step_with_no_new_trace(front, xla, monkeypatch):
    made, [(x, y)] = FRONTS[front](SMALL | {"m2": 0}, rate=0.0, xla=xla), batches(1, 9)
    made.step(x, y)
    monkeypatch.setattr("tf_flowext._src.head.engine.forward", None)
    made.head.m2, made.head.scale, made.head.m3 = 0.5, np.float32(32), tf.constant(0.125)
    kernel, centers = made.weights()
    expected = reference.head(x @ kernel, centers, y, 32, m2=0.5, m3=0.125)[0].mean()
    if front == "fit":
        made.model.reset_metrics()
    np.testing.assert_allclose(made.step(x, y), expected, rtol=1e-5)


def test_settings_are_saved_in_the_config_and_never_loaded_with_weights(tmp_path):
    model, other = small_model(SGD()), small_model(SGD())
    [(x, y)], model.head.scale = batches(1, 9), 32
    model.save(str(tmp_path / "m.keras"))
    model.save_weights(str(tmp_path / "m.weights.h5"))
    other.load_weights(str(tmp_path / "m.weights.h5"))
    tf.train.Checkpoint(other).restore(tf.train.Checkpoint(model).save(str(tmp_path / "c")))
    kernel, centers = model.get_weights()
    for made, scale in [(keras.models.load_model(str(tmp_path / "m.keras")), 32), (other, 8)]:
        assert made.head.get_config()["scale"] == scale
        expected = reference.head(x @ kernel, centers, y, scale)[0]
        np.testing.assert_allclose(made.head(made(x), y), expected, rtol=1e-4)


@pytest.mark.parametrize("front", [flow.PartialFC, fk.PartialFC])
def test_a_setting_that_cannot_change_raises(front):
    head = front(9)
    for name, value in [("num_classes", 10), ("sample_rate", 0.5), ("beyond_pi", "clip")]:
        with pytest.raises(ValueError, match=f"{name} cannot change from .* to {value!r}"):
            setattr(head, name, value)
    with pytest.raises(ValueError, match="adaface_margin cannot be switched on or off"):
        head.adaface_margin = 0.4
    with pytest.raises(ValueError, match=r"scale must be in \(0, inf\), got -1"):
        head.scale = -1
    assert (head.num_classes, head.scale) == (9, 64)


def with_batch_norm():
    layers = [keras.layers.Dense(FEATURES), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((INPUTS,)), *layers])


def everything(model):
    stored = {}
    model.head.save_own_variables(stored)
    return [*model.get_weights(), *map(np.array, model.optimizer.variables), *stored.values()]


@pytest.mark.quick("True-adam", "False-adam")
@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
@pytest.mark.parametrize("xla", [True, False])
def test_fit_raises_with_a_bad_label_and_no_variable_changes(xla, optimizer):
    model = small_model(optimizer, backbone=with_batch_norm, jit_compile=xla, steps_per_execution=2)
    [(x, y)] = batches(1, 9, size=16)
    model.fit(x, y, batch_size=8, verbose=0)
    before = everything(model)
    for label in (77, -2):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"below\W+9.*got[] []+{label}"):
            model.fit(x, np.r_[label, y[1:]], batch_size=8, shuffle=False, verbose=0)
        assert_equal(everything(model), before)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"got\W+9"):
        model.evaluate(x, np.r_[y[1:], 9], batch_size=8, verbose=0)
    assert np.isfinite(model.fit(x, y, batch_size=8, verbose=0).history["loss"][0])
    assert (model.head.centers.numpy() != before[len(model.weights) - 1]).all()


@pytest.mark.parametrize("front", ["minimize", "tape", "job"])
def test_under_xla_a_bad_label_costs_its_step_and_no_other(front):
    options, (first, second) = SMALL | {"num_classes": 50, "sample_rate": 0.3}, batches(2, 9)
    clean = Minimize(options, rate=0.002)
    clean.step(*first), clean.step(*second)
    made, bad = FRONTS[front](options, rate=0.002, xla=True), np.r_[77, first[1][1:]]
    made.step(*first)
    if front == "job":
        with pytest.raises(tf.errors.InvalidArgumentError, match="77"):
            made.step(first[0], bad)
    else:
        assert np.isnan(made.step(first[0], bad))
    made.step(*second)
    for found, expected in zip(made.weights(), clean.weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def gradients_in_a_job(x, centers, labels):
    @flow.global_function("train")
    def train() -> None:
        first = flow.constant_initializer(centers)
        losses = flow.layers.partial_fc(variable("x", x), labels, len(centers), initializer=first)
        flow.optimizer.SGD(len(x), momentum=0).minimize(losses)

    train()
    after = flow.get_all_variables()
    return np.nan_to_num(x) - np.nan_to_num(after["x"].numpy()), centers - after[
        "PartialFC-weight"
    ].numpy()


def gradients(name, x, centers, labels):
    if name == "job":
        return gradients_in_a_job(x, centers, labels)
    first, x = keras.initializers.Constant(centers.tolist()), tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        if name == "op":
            centers = tf.Variable(centers)
            losses = flow.ops.margin_softmax_loss(x, centers, labels)
        elif name == "class":
            layer = fk.CosineDense(len(centers), first)
            losses, centers = (
                fk.CombinedMarginLoss(reduction="none")(labels, layer(x)),
                layer.centers,
            )
        else:
            head = {"module": flow.PartialFC, "layer": fk.PartialFC}[name](
                len(centers), initializer=first
            )
            losses, centers = head(x, labels, training=True), head.centers
    return tape.gradient(losses, [x, centers])


def rows_problem():
    random = np.random.default_rng(0)
    x, centers = (
        random.standard_normal((5, 4), np.float32),
        random.standard_normal((7, 4), np.float32),
    )
    return x, centers, np.array([0, 1, 2, 2, 6])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["module", "layer", "job", "op"])
def test_an_ignored_example_has_no_effect_at_all(name, value, implementation):
    x, centers, labels = rows_problem()
    _, d_x, d_centers = reference.head(x[1:], centers, labels[1:])
    x[0], labels[0] = value, -1
    found = gradients(name, x, centers, labels)
    np.testing.assert_allclose(found[0], np.r_[np.zeros((1, 4)), d_x], atol=1e-3)
    np.testing.assert_allclose(found[1], d_centers, atol=1e-3)


def test_an_ignored_example_changes_no_mean_and_no_statistic():
    [(x, y)], results = batches(1, 9), []
    for padding in (0, 8):
        head = fk.PartialFC(**SMALL, adaface_margin=0.4, adaface_momentum=0.1)
        model = fk.PartialFCModel(keras.layers.Activation("linear"), head)
        model.compile(SGD(0.01), weighted_metrics=["accuracy"])
        nan = np.full((padding, INPUTS), np.nan, np.float32)
        data = np.r_[x, nan], np.r_[y, [-1] * padding], np.r_[np.ones(8), nan[:, 0]]
        model.train_on_batch(*data)
        found = model.evaluate(*data[:2], sample_weight=data[2], batch_size=8, verbose=0)
        results.append(np.r_[found, head.centers.numpy().ravel()])
    np.testing.assert_allclose(*results, atol=1e-5, equal_nan=False)
    cosines = tf.constant([[0.5, 0.1], [np.nan, np.nan]])
    with tf.GradientTape() as tape:
        tape.watch(cosines)
        loss = fk.CombinedMarginLoss(1, m2=0)(np.array([0, -1]), cosines)
    np.testing.assert_allclose(loss, np.logaddexp(0, -0.4), 1e-6)
    np.testing.assert_array_equal(tape.gradient(loss, cosines)[1], [0, 0])


@pytest.mark.parametrize("name", LOSSES)
def test_a_zero_embedding_passes_no_gradient_and_a_zero_center_an_ordinary_one(name):
    x, centers, labels = rows_problem()
    x[0] = centers[1] = 0
    d_x, d_centers = gradients(name, x, centers, labels)
    assert not np.any(d_x[0]) and 1 < np.linalg.norm(d_centers[1]) < 64 * len(x)
    np.testing.assert_allclose(d_centers, reference.head(x, centers, labels)[2], atol=1e-3)


@pytest.mark.parametrize("kind", [keras.optimizers.AdamW, fk.AdamW, keras.optimizers.Adagrad])
@pytest.mark.parametrize("name", ["faces", "centers", "another"])
def test_the_heads_name_excludes_it_from_weight_decay(kind, name):
    optimizer, [(x, y)] = kind(0.1, weight_decay=0.5), batches(1, 9)
    optimizer.exclude_from_weight_decay(var_names=[name])
    model = small_model(optimizer)
    before = model.head.centers.numpy()
    model.head.minimize(optimizer, lambda: 0 * tf.reduce_sum(model.head(model(x), y)), model)
    np.testing.assert_allclose(
        model.head.centers, before * (0.95 if name == "another" else 1), 1e-6
    )


@pytest.mark.parametrize("labels", [np.int64, np.int32])
def test_the_loss_class_tells_large_labels_apart(labels):
    cosines = np.zeros((1, 2**24 + 2), np.float32)
    cosines[0, -1] = 1
    assert fk.CombinedMarginLoss(m2=0)(np.array([2**24 + 1], labels), cosines) < 1e-6


def test_a_float_label_that_may_have_been_rounded_is_refused():
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="float16 must be whole numbers below 2048"
    ):
        flow.PartialFC(3000)(tf.ones((1, 2)), np.float16([2049]))


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_save_that_fails_leaves_the_older_file(name, tmp_path, monkeypatch):
    model, path = Fit(SMALL).model, tmp_path / name
    save = model.save if name == "m.keras" else model.save_weights
    save(str(path))
    older = path.read_bytes()

    def fail(self, store):
        raise OSError("no space left")

    monkeypatch.setattr(fk.PartialFC, "save_own_variables", fail)
    with pytest.raises(OSError, match="no space left"):
        save(str(path))
    assert path.read_bytes() == older and list(tmp_path.iterdir()) == [path]
