"""`PartialFCModel` and custom loops, against a head that Keras trains densely."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests.keras import head_support as support
from tests.keras.head_support import CLASSES, FEATURES, assert_same, batch, fit, model
from tf_flowext.keras import PartialFC, PartialFCModel

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam
LossScale = keras.mixed_precision.LossScaleOptimizer


def falling():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 3, 0.5)


def sparing_the_centers():
    optimizer = SGD(0.1, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["centers"])
    return optimizer


RESTARTS = {"use_cosine_annealing": True, "total_iterations": 4, "eta_min": 0.1}
OPTIMIZERS = {
    "momentum": lambda: SGD(falling(), 0.9, weight_decay=0.05),
    "nesterov": lambda: SGD(0.1, 0.9, nesterov=True, global_clipnorm=0.5),
    "nesterov in the kernel": lambda: SGD(falling(), 0.9, nesterov=True, weight_decay=0.05),
    "l2": lambda: fk.SGDW(0.1, 0.9, l2=0.05),
    "adamw": lambda: keras.optimizers.AdamW(falling(), weight_decay=0.1),
    "scaled": lambda: LossScale(Adam(0.05, clipnorm=0.3)),
    "spared": sparing_the_centers,
    "amsgrad": lambda: Adam(0.05, beta_2=0.5, amsgrad=True),
    "clipvalue": lambda: SGD(0.1, 0.5, clipvalue=0.05),
    "rmsprop": lambda: keras.optimizers.RMSprop(0.01, centered=True),
    "annealed": lambda: fk.LazySGD(
        0.1, 0.9, weight_decay=0.05, lr_multipliers={"centers": 2}, **RESTARTS
    ),
    "own decays": lambda: fk.AdamW(0.05, weight_decays={"centers": (0.01, 0.1)}, **RESTARTS),
}


@pytest.mark.quick("momentum", "adamw")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ten_steps_match_a_plain_head(name, caplog):
    x, y = batch(115)
    weights = np.linspace(0, 2, 115, dtype=np.float32)
    ours, plain = model(OPTIMIZERS[name]()), support.plain_model(OPTIMIZERS[name]())
    losses = [fit(each, x, y, weights)["loss"] for each in (ours, plain)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert_same(ours, plain, 1e-4)
    assert "matches no weight" not in caplog.text


@pytest.mark.quick("jit_compile", "run_eagerly")
@pytest.mark.parametrize("mode", ["jit_compile", "run_eagerly", "stock ops", "steps_per_execution"])
def test_every_way_to_run_takes_the_same_sampled_steps(mode):
    x, y = batch(8, classes=200)
    compiling = {} if mode == "stock ops" else {mode: 2 if mode == "steps_per_execution" else True}
    first, second = (
        model(OPTIMIZERS["adamw"](), 200, options, sample_rate=0.1) for options in ({}, compiling)
    )
    fit(first, x, y, size=4)
    with flow.ops.implementation("tensorflow" if mode == "stock ops" else "auto"):
        fit(second, x, y, size=4)
    assert_same(first, second, 1e-4)


@pytest.mark.parametrize("rate, touched", [(0.1, 20), (0.01, 12)])
def test_a_step_touches_only_its_sample(rate, touched):
    x, y = batch(classes=200)
    made = model(SGD(0.1, 0.9, weight_decay=0.1), 200, sample_rate=rate)
    samples = []
    for _ in range(2):
        before = made.head.centers.numpy()
        fit(made, x, y)
        samples.append(set(np.flatnonzero((made.head.centers.numpy() != before).any(1))))
        assert len(samples[-1]) == touched and samples[-1] >= set(y)
    assert samples[0] != samples[1] or len(set(y)) == touched


def test_evaluation_uses_every_class_and_changes_nothing():
    x, y = batch(40)
    y[:4] = -1
    weights = np.linspace(0, 2, 40, dtype=np.float32)
    compiling = {"metrics": ["accuracy"], "weighted_metrics": ["accuracy"]}
    made, twin = (model(SGD(0.1), compiling=compiling, sample_rate=0.2) for _ in range(2))
    cosines = support.plain_model("sgd")(x).numpy()
    y[4:20] = cosines[4:20].argmax(1)
    found = made.evaluate(x, y, sample_weight=weights, batch_size=16, verbose=0, return_dict=True)
    losses = support.plain_loss(y[4:], cosines[4:]).numpy()
    penalty = 0.01 * np.square(made.backbone.get_weights()[0]).sum()
    hits = cosines[4:].argmax(1) == y[4:]
    expected = {
        "loss": (losses * weights[4:]).sum() / 36 + penalty,
        "accuracy": hits.mean(),
        "weighted_accuracy": np.average(hits, weights=weights[4:]),
    }
    assert found == pytest.approx(expected, rel=1e-5)
    for each in (made, twin):
        fit(each, x, y, size=4)
    assert_same(made, twin, 0)


def test_it_learns_from_arrays_with_validation_and_callbacks():
    keras.utils.set_random_seed(0)
    y = np.arange(400, dtype=np.uint16) % 20
    x = (np.eye(20)[y] + np.random.default_rng(0).normal(0, 0.05, (400, 20))).astype("float32")
    made = PartialFCModel(keras.layers.Dense(16), PartialFC(20, 0.5, scale=16))
    made.compile(Adam(0.03), metrics=["accuracy"])
    best = keras.callbacks.EarlyStopping(restore_best_weights=True, patience=9)
    history = made.fit(
        x, y[:, None], 8, epochs=3, verbose=0, validation_split=0.2, callbacks=[best]
    ).history
    assert history["val_accuracy"][-1] == 1 and history["loss"][-1] < history["loss"][0] / 4
    np.testing.assert_allclose(made.predict(x[:3], verbose=0), made.backbone(x[:3]), atol=1e-6)
    np.testing.assert_array_equal(made.get_weights()[-1], made.head.centers)
    assert made.count_params() == 21 * 16 + 20 * 16
    made.summary(print_fn=lambda *_, **__: None)


@pytest.mark.quick("backbone")
@pytest.mark.parametrize("frozen", ["backbone", "head"])
def test_either_part_can_be_frozen(frozen):
    ours, plain = model("sgd"), support.plain_model("sgd")
    getattr(ours, frozen).trainable = plain.layers[frozen == "head"].trainable = False
    ours.compile(OPTIMIZERS["momentum"]())
    plain.compile(OPTIMIZERS["momentum"](), support.plain_loss)
    for each in (ours, plain):
        fit(each, *batch(48))
    assert_same(ours, plain)


@pytest.mark.quick("mixed_float16")
@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_follows_float32(name):
    x, y = batch(36)
    x[0] = 0
    y[0] = -1
    with support.policy(name):
        mixed = model(SGD(0.05, 0.9), sample_rate=0.6, compiling={"metrics": ["accuracy"]})
    if name == "mixed_float16":
        mixed.compile(LossScale(SGD(0.05, 0.9), initial_scale=256.0))
    full = model(SGD(0.05, 0.9), sample_rate=0.6)
    losses = [fit(each, x, y)["loss"] for each in (mixed, full)]
    np.testing.assert_allclose(*losses, rtol=2e-2)
    assert_same(mixed, full, 2e-2)


def test_an_overflow_skips_the_centers_too():
    with support.policy("mixed_float16"):
        made = model(
            LossScale(SGD(0.1, 0.9, weight_decay=0.1), initial_scale=2.0**30), adaface_margin=0.4
        )
    before = support.values(made)
    made.train_on_batch(*batch())
    for old, new in zip(before, support.values(made), strict=True):
        np.testing.assert_array_equal(old, new)
    fit(made, *batch(360))
    centers = made.head.centers.numpy()
    assert np.isfinite(centers).all() and (centers != before[-1]).all()


@pytest.mark.quick("eager", "together")
@pytest.mark.parametrize("how", ["eager", "together", "xla"])
def test_a_custom_loop_matches_fit(how):
    x, y = batch(36, classes=100)
    name = "nesterov" if how == "together" else "adamw"
    fitted, looped = (model(OPTIMIZERS[name](), 100, sample_rate=0.2) for _ in range(2))
    fit(fitted, x, y)
    head, network, optimizer = looped.head, looped.backbone, looped.optimizer
    optimizer.build(network.trainable_variables)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(head(network(x), y, training=True)) + sum(network.losses)
        before = head.centers + 0
        gradients, rows = tape.gradient(
            loss, [network.trainable_variables, head.trainable_variables]
        )
        assert isinstance(rows[0], tf.IndexedSlices)
        unchanged = tf.reduce_all(head.centers == before)
        pairs = zip(gradients, network.trainable_variables, strict=True)
        if how == "together":
            head.apply_gradients(optimizer, rows, pairs)
        else:
            optimizer.apply_gradients(pairs)
            head.apply_gradients(optimizer, rows)
        return unchanged

    step = step if how == "eager" else tf.function(step, jit_compile=how == "xla", autograph=False)
    assert all(step(*each) for each in support.dataset(x, y))
    assert_same(fitted, looped, 1e-4)


def test_repeated_rows_are_summed():
    head = PartialFC(4)
    head.build((None, 2))
    head.centers.assign(np.zeros((4, 2)))
    head.apply_gradients(SGD(1.0, 0.9), tf.IndexedSlices(tf.ones([3, 2]), tf.constant([2, 0, 2])))
    np.testing.assert_array_equal(head.centers, [[-1, -1], [0, 0], [-2, -2], [0, 0]])


def test_in_a_model_of_ones_own_keras_trains_the_centers():
    x, y = keras.Input((support.INPUTS,)), keras.Input((), dtype="int64")
    head = PartialFC(CLASSES, scale=support.SCALE)
    own = keras.Model([x, y], head(support.backbone()(x), y))
    head.centers.assign(support.first_centers())
    own.compile(SGD(0.1, 0.9), lambda _, losses: losses)
    plain, (x, y) = support.plain_model(SGD(0.1, 0.9)), batch(24)
    fit(own, (x, y), y)
    fit(plain, x, y)
    assert_same(own, plain)


@pytest.mark.parametrize(
    "settings, complaint",
    [
        (lambda: {"loss": "mse"}, "compile without one; got 'mse'"),
        (lambda: {"metrics": ["top_k_categorical_accuracy"]}, "only metric.*top_k"),
    ],
)
def test_compile_refuses_by_name(settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        model("sgd").compile(**settings())


def test_bad_batches_are_refused_and_change_nothing():
    made, (x, y) = model("sgd"), batch()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"PartialFC: labels must be.*23"):
        made.train_on_batch(x, np.full(12, CLASSES))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"must be whole numbers.*2.5"):
        made.train_on_batch(x, np.r_[y[1:], 2.5].astype("float32"))
    with pytest.raises(TypeError, match="labels can be strings only if the head has class_names"):
        made.head(made.backbone(x), tf.constant(["cat"] * 12))
    with pytest.raises(ValueError, match=r"labels must have shape \(12,\)"):
        made.train_on_batch(x, np.eye(CLASSES, dtype="int32")[y])
    with pytest.raises(ValueError, match="need integer labels"):
        made.fit(x, verbose=0)
    with pytest.raises(ValueError, match=rf"embeddings must have shape \(12, {FEATURES}\)"):
        made.head(x, y)
    with pytest.raises(ValueError, match=r"gradients must be tape.gradient"):
        made.head.apply_gradients(SGD(), [None])
    with pytest.raises(ValueError, match="others=zip"):
        made.head.apply_gradients(LossScale(SGD()), [tf.zeros([CLASSES, FEATURES])])
    assert_same(made, model("sgd"), 0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_clipping_sums_the_repeated_rows_of_a_sparse_backbone(jit_compile):
    tokens = np.array([[0, 3], [3, 3], [1, 0], [3, 1]])
    labels, first = np.array([2, 5, 5, 7]), support.first_centers(6, 3)

    def backbone(layer):
        made = keras.Sequential([keras.Input((2,), dtype="int32"), *layer, keras.layers.Flatten()])
        made.set_weights([first])
        return made

    ours = PartialFCModel(
        backbone([keras.layers.Embedding(6, 3)]), PartialFC(CLASSES, scale=support.SCALE)
    )
    ours.head.centers.assign(support.first_centers())
    ours.compile(SGD(0.1, global_clipnorm=0.5), jit_compile=jit_compile)
    # The same table as a matrix product, whose gradient is dense.
    one_hot = keras.layers.Lambda(lambda x: tf.one_hot(x, 6), output_shape=(2, 6))
    dense = backbone([one_hot, keras.layers.Dense(3, use_bias=False)])
    plain = keras.Sequential([dense, support.PlainHead()])
    plain.compile(SGD(0.1, global_clipnorm=0.5), support.plain_loss)
    for each in (ours, plain):
        fit(each, tokens.astype(np.int32), labels, epochs=2)
    assert_same(ours, plain)
