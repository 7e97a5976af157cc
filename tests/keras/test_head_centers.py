"""The centers at work: scores, names, the exported classifier, and heads made from other heads."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tf_flowext as flow
from tests.keras import head_support as support
from tests.keras.head_support import CLASSES, FEATURES, batch, first_centers, replicas
from tf_flowext.keras import PartialFC, PartialFCModel

NAMES = [f"person {index}" for index in range(CLASSES)]


def unit(rows):
    rows = np.asarray(rows).astype(np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def expected_cosines(x, centers):
    centers = unit(centers).reshape(len(centers), -1, centers.shape[-1])
    return np.einsum("...f,ckf->...ck", unit(x), centers).max(-1)


def head_on(count, classes=CLASSES, **options):
    with replicas(count):
        head = flow.PartialFC(classes, scale=8, seed=1, **options)
        head.build((None, FEATURES))
    head.centers.assign(tf.cast(first_centers(*head.centers.shape), head.centers.dtype))
    return head


def embeddings(*leading, seed=0):
    return np.random.default_rng(seed).standard_normal((*leading, FEATURES), np.float32)


def assert_top_k(found, cosines, k):
    np.testing.assert_array_equal(found[1], np.argsort(-cosines, -1)[..., :k])
    np.testing.assert_allclose(found[0], -np.sort(-cosines, -1)[..., :k], atol=1e-6)


@given(
    st.sampled_from([1, 3]),
    st.integers(3, 40),
    st.integers(1, 3),
    st.sampled_from([(0,), (1,), (7,), (2, 3)]),
    st.sampled_from([None, "bfloat16"]),
    st.data(),
)
def test_scores_match_numpy(count, classes, sub_centers, leading, dtype, data):
    head = head_on(count, classes, sub_centers=sub_centers, centers_dtype=dtype)
    x, k = embeddings(*leading), data.draw(st.integers(1, classes))
    cosines = expected_cosines(x, head.centers.numpy())
    np.testing.assert_allclose(head.cosines(x), cosines, atol=1e-6)
    assert_top_k(head.top_k(x, k), cosines, k)


@pytest.mark.quick("None")
@pytest.mark.parametrize("xla", [None, True])
def test_top_k_of_many_classes_in_a_graph(xla):
    head, x = head_on(1, 9000), embeddings(5)
    spec = [tf.TensorSpec([None, FEATURES])]
    found = tf.function(lambda x: head.top_k(x, 4), spec, jit_compile=xla)(x)
    assert_top_k(found, expected_cosines(x, first_centers(9000, FEATURES)), 4)


def test_each_replica_gets_the_scores_and_the_gradient_of_its_own_examples():
    head, x, weights = head_on(3), embeddings(6), first_centers(6, CLASSES)
    strategy, parts = head._state.replicas.strategy, [slice(0, 4), slice(4, 4), slice(4, 6)]

    def step(x, weights):
        with tf.GradientTape() as tape:
            tape.watch(x)
            cosines = head.cosines(x)
        return cosines, tape.gradient(cosines, x, weights), *head.top_k(x, 9)

    def shares(context):
        return [tf.constant(each[parts[context.replica_id_in_sync_group]]) for each in (x, weights)]

    results = strategy.run(step, strategy.experimental_distribute_values_from_function(shares))
    cosines, gradient, *best = (np.concatenate(each.values) for each in results)
    expected = expected_cosines(x, first_centers())
    np.testing.assert_allclose(cosines, expected, atol=1e-6)
    assert_top_k(best, expected, 9)
    pull = weights @ unit(first_centers())
    pull -= unit(x) * (pull * unit(x)).sum(1, keepdims=True)
    np.testing.assert_allclose(gradient, pull / np.linalg.norm(x, axis=1)[:, None], atol=1e-5)


def test_an_embedding_that_is_not_finite_has_no_class_and_bad_arguments_are_named():
    head, x = head_on(3), embeddings(2)
    x[0, 1] = np.nan
    cosines, classes = (each.numpy() for each in head.top_k(x, 2))
    assert np.isnan(cosines[0]).all() and classes[0].tolist() == [-1, -1] and classes[1].min() >= 0
    with pytest.raises(ValueError, match="k must be at most the 23 classes, got 24"):
        head.top_k(x, 24)
    with pytest.raises(ValueError, match=r"must have shape \(2, 6\) to match the centers"):
        head.cosines(x[:, :5])
    with pytest.raises(ValueError, match="no centers yet"):
        flow.PartialFC(3).top_k(x)


@pytest.mark.parametrize(
    "names, complaint",
    [
        (["a", "b"], "must have 3 names, got 2"),
        (["a", "b", "a"], "'a' occurs 2 times"),
        (["a", 1, "b"], "must be strings, got 1 at index 1"),
        (["a", "", "b"], 'has "" at index 1'),
        ("abc", "must list a string for each class"),
        ({"a", "b", "c"}, "must list a string for each class"),
    ],
)
def test_bad_names_are_refused(names, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        flow.PartialFC(3, class_names=names)


def test_names_as_labels_give_the_losses_of_their_classes():
    head, x = head_on(1, class_names=np.array(NAMES)), embeddings(3)
    expected, labels = head(x, [4, -1, 22]), ["person 4", "", "person 22"]
    in_graph = tf.function(lambda labels: head(x, labels), [tf.TensorSpec([None], tf.string)])
    for form in (labels, np.array(labels), np.array(labels, object)[:, None], tf.constant(labels)):
        np.testing.assert_array_equal(head(x, form), expected)
    np.testing.assert_allclose(in_graph(labels), expected, rtol=1e-6)
    for other in (pickle.loads(pickle.dumps(head)), copy.deepcopy(head)):
        np.testing.assert_array_equal(other(x, labels), expected)
    with pytest.raises(tf.errors.InvalidArgumentError, match="'Person 4'; did you mean 'person 4'"):
        head(x, ["Person 4", "", ""])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"23 class_names, but got.*nobody"):
        in_graph(["", "nobody", ""])
    with pytest.raises(TypeError, match="all strings or all numbers, got 3"):
        head(x, ["person 4", 3, ""])
    with pytest.raises(TypeError, match="only if the head has class_names"):
        head_on(1)(x, labels)


@pytest.mark.quick("arrays-1-False")
@pytest.mark.parametrize(
    "form, count, xla",
    [
        ("arrays", 1, False),
        ("arrays", 1, True),
        ("dataset", 1, True),
        ("dataset", 3, False),
        ("generator", 1, False),
    ],
)
def test_fit_and_evaluate_take_names(form, count, xla):
    x, classes = batch()
    results, models = [], []
    for labels in (classes, np.array(NAMES)[classes]):
        with replicas(count):
            compiling = {"jit_compile": xla, "metrics": ["accuracy"]}
            model = support.model(keras.optimizers.SGD(0.1), class_names=NAMES, compiling=compiling)

        def data(labels=labels):
            if form == "generator":
                return (((x, tf.constant(labels)) for _ in range(1)),)
            return (x, labels) if form == "arrays" else (support.dataset(x, labels),)

        validation = data() if form == "arrays" else data()[0]
        history = model.fit(*data(), validation_data=validation, shuffle=False, verbose=0).history
        results.append([*np.ravel([*history.values()]), *model.evaluate(*data(), verbose=0)])
        models.append(model)
    np.testing.assert_allclose(*results, rtol=1e-6)
    support.assert_same(*models)
    with pytest.raises(tf.errors.InvalidArgumentError, match="but got 'nobody'"):
        model.train_on_batch(x[:1], ["nobody"])


@pytest.mark.quick("checkpoint")
@pytest.mark.parametrize("form", ["model.keras", "model.weights.h5", "checkpoint"])
def test_names_and_the_use_of_sub_centers_are_saved(form, tmp_path):
    names, path = ["é\n,", "\udcff", *NAMES[2:]], str(tmp_path / form)
    model = support.model("sgd", class_names=names, sub_centers=3)
    model.head(embeddings(40), np.arange(40) % CLASSES, training=True)

    def loaded(**options):
        other = support.model("sgd", sub_centers=3, **options)
        if form == "checkpoint":
            tf.train.Checkpoint(model=other).read(path).expect_partial()
        else:
            other.load_weights(path)
        return other

    if form == "checkpoint":
        tf.train.Checkpoint(model=model).write(path)
    else:
        (model.save if form == "model.keras" else model.save_weights)(path)
    with replicas(3):
        head = (keras.models.load_model(path) if form == "model.keras" else loaded()).head
    assert list(head.class_names) == names and head.classes_of(names[1::-1]).numpy().tolist() == [
        1,
        0,
    ]
    np.testing.assert_array_equal(
        head.dominant_centers().centers.numpy(), model.head.dominant_centers().centers.numpy()
    )
    with pytest.raises(ValueError, match="in the file, but 'person 0' in this head"):
        loaded(class_names=NAMES)


def test_a_head_can_be_named_once():
    head = head_on(1)
    head.class_names = NAMES
    assert head.classes_of(["person 2"]).numpy().tolist() == [2]
    with pytest.raises(ValueError, match="class_names cannot change"):
        head.class_names = NAMES[::-1]


@pytest.mark.quick("3-True")
@pytest.mark.parametrize("count, is_named", [(3, True), (1, False)])
def test_the_exported_classifier_has_stock_ops_and_gives_the_best_classes(
    count, is_named, tmp_path
):
    with replicas(count):
        model = support.model("sgd", class_names=NAMES if is_named else None, sub_centers=2)
    with flow.ops.implementation("native"):
        model.export_classifier(tmp_path / "classifier", 3)
    x, _ = batch()
    kernel, bias = model.backbone.get_weights()
    cosines = expected_cosines(x @ kernel + bias, first_centers(CLASSES, 2, FEATURES))
    loaded = tf.saved_model.load(str(tmp_path / "classifier"))
    for found in (loaded.serve(x), loaded.signatures["serving_default"](tf.constant(x))):
        assert_top_k((found["cosines"], found["indices"]), cosines, 3)
        labels = np.array(NAMES, "S") if is_named else np.arange(CLASSES)
        assert found["classes"].numpy().tolist() == labels[found["indices"]].tolist()
    assert b"Flowext" not in (tmp_path / "classifier/saved_model.pb").read_bytes()
    with pytest.raises(FileExistsError, match="not an empty folder"):
        model.export_classifier(tmp_path / "classifier")


@pytest.mark.thorough
def test_several_heads_take_their_own_names_and_export_their_own_classes(tmp_path):
    inputs = {"x": keras.Input((FEATURES,), name="x")}
    outputs = {name: keras.layers.Identity(name=name)(inputs["x"]) for name in ("face", "pose")}
    heads = {"face": PartialFC(2, class_names=["ada", "bo"]), "pose": PartialFC(3)}
    model = PartialFCModel(keras.Model(inputs, outputs), heads)
    x, y = {"x": embeddings(2)}, {"face": np.array(["bo", "ada"]), "pose": np.array([2, 0])}
    for name, head in heads.items():
        head.imprint(x["x"], y[name])
    model.compile(keras.optimizers.SGD(1e-6), metrics={"face": ["accuracy"]})
    assert model.fit(x, y, verbose=0).history["face_accuracy"] == [1]
    model.export_classifier(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    found = loaded.serve(x)
    assert found["face_classes"].numpy().tolist() == [[b"bo"], [b"ada"]]
    assert found["pose_classes"].numpy().tolist() == [[2], [0]]


@pytest.mark.thorough
def test_a_saved_model_of_a_loss_takes_names(tmp_path):
    module, x = tf.Module(), embeddings(1)
    module.head = head_on(1, class_names=NAMES)
    module.loss = tf.function(lambda y: module.head(x, y), [tf.TensorSpec([1], tf.string)])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.loss(["person 3"]), module.head(x, [3]), rtol=1e-5)


def pushed(head, optimizer, gradient):
    """The centers after a step with this gradient."""

    def step():
        span = head._state.current().span
        head.apply_gradients(optimizer, [tf.constant(gradient[span.start : span.stop])])

    head._state.replicas.strategy.run(step)
    return head.centers.numpy()


@pytest.mark.parametrize("count", [1, 3])
def test_kept_classes_keep_their_centers_and_the_same_optimizer_s_momentum(count):
    head, optimizer = head_on(count, class_names=NAMES), keras.optimizers.SGD(0.1, 0.9)
    gradient, kept = embeddings(CLASSES), [20, 3, 11, 4]
    before = pushed(head, optimizer, gradient)
    new = head.with_classes([NAMES[i] for i in kept], add=["ada", "bo"])
    assert new.class_names == (*(NAMES[i] for i in kept), "ada", "bo") and new.scale == 8
    assert new._state.replicas.count == count
    start, still = new.centers.numpy(), np.zeros((6, FEATURES), np.float32)
    np.testing.assert_array_equal(start[:4], before[kept])
    np.testing.assert_allclose(
        np.linalg.norm(start[4:], axis=1), np.linalg.norm(before, axis=1).mean(), rtol=1e-5
    )
    np.testing.assert_array_equal(pushed(new, keras.optimizers.SGD(0.1, 0.9), still), start)
    start[:4] -= 0.9 * 0.1 * gradient[kept]
    np.testing.assert_allclose(pushed(new, optimizer, still), start, atol=1e-6)
    np.testing.assert_array_equal(head.centers.numpy(), before)


@pytest.mark.thorough
@pytest.mark.parametrize("count, dtype", [(1, None), (3, None), (1, "bfloat16")])
def test_a_model_goes_on_with_its_optimizer_as_if_its_head_had_not_changed(count, dtype):
    x, y = batch()
    options = {"sample_rate": 0.6, "centers_dtype": dtype, "margin": flow.margins.CurricularFace()}
    with replicas(count):
        whole, first = (support.model(keras.optimizers.Adam(0.05), **options) for _ in range(2))
    support.fit(whole, x, y, epochs=4)
    support.fit(first, x, y, epochs=2)
    head = first.head.with_classes()
    with first.distribute_strategy.scope():
        second = PartialFCModel(first.backbone, head)
        second.compile(first.optimizer)
    support.fit(second, x, y, epochs=2)
    for found, expected in zip(support.values(second), support.values(whole), strict=True):
        np.testing.assert_allclose(found.astype(float), expected.astype(float), atol=1e-6)


def test_added_classes_never_repeat_a_center_and_kept_ones_keep_their_margins():
    head = flow.PartialFC(6, seed=1, margin=flow.margins.PerClass([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]))
    head.build((None, 64))
    x = first_centers(3, 64)
    np.testing.assert_allclose(
        head.with_classes([5, 4, 3, 2, 1, 0])(x, [0, 2, 4]), head(x, [5, 3, 1]), rtol=1e-5
    )
    for _ in range(3):
        head = head.with_classes(np.arange(6) >= 3, add=3)
        assert np.abs(np.triu(head.cosines(head.centers.numpy()), 1)).max() < 0.6


@pytest.mark.parametrize(
    "names, given, complaint",
    [
        (None, {"keep": [1, 1]}, "lists the class 1 more than once"),
        (None, {"keep": [23]}, r"classes in \[0, 23\), got 23"),
        (None, {"keep": [-1]}, r"classes in \[0, 23\), got -1"),
        (None, {"keep": [True]}, "mask must have 23 entries, got 1"),
        (None, {"keep": 3}, "must be a list of classes or a mask, got 3"),
        (None, {"keep": []}, "num_classes must be at least 1"),
        (None, {"add": -1}, "add must be at least 0"),
        (None, {"add": ["ada"]}, "no class_names, so add must be a count"),
        (NAMES, {"add": 2}, "add must list the new names, got 2"),
        (NAMES, {"add": ["person 1"]}, "'person 1' occurs 2 times"),
    ],
)
def test_with_classes_refuses(names, given, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        head_on(1, class_names=names).with_classes(**given)


@pytest.mark.parametrize("count", [1, 3])
def test_the_dominant_sub_center_is_the_one_that_most_examples_are_nearest_to(count):
    head, centers = head_on(count, 5, sub_centers=3), first_centers(5, 3, FEATURES)
    with pytest.raises(ValueError, match=r"dominant_centers\(embeddings, labels\)"):
        head.dominant_centers()
    # Two examples of each class lie on its favourite, and one on the next.
    labels, favourites = np.tile(np.arange(5), 3), np.array([2, 0, 1, 2, 1])
    x = centers[labels, (favourites[labels] + (np.arange(15) < 5)) % 3]
    strategy = head._state.replicas.strategy
    shares = strategy.experimental_distribute_values_from_function(
        lambda context: [
            tf.constant(a[context.replica_id_in_sync_group :: count]) for a in (x, labels)
        ]
    )
    strategy.run(lambda x, labels: head(x, labels, training=True), shares)
    new = head.dominant_centers()
    assert new.sub_centers == 1
    np.testing.assert_array_equal(new.centers.numpy(), centers[range(5), favourites])
    np.testing.assert_array_equal(
        head.with_classes([4, 0, 1]).dominant_centers().centers.numpy(),
        new.centers.numpy()[[4, 0, 1]],
    )
    favourites[3] = 0
    given = head.dominant_centers(centers[3, [0, 0, 1, 1, 1]], [3, 3, 3, -1, -1])
    np.testing.assert_array_equal(given.centers.numpy(), centers[range(5), favourites])


@pytest.mark.parametrize("count, sub_centers", [(1, 1), (3, 2)])
def test_imprinted_classes_point_at_their_examples_and_stay_there(count, sub_centers):
    head, optimizer = head_on(count, sub_centers=sub_centers), keras.optimizers.SGD(0.1, 0.9)
    gradient = first_centers(*head.centers.shape)[::-1]
    expected = pushed(head, optimizer, gradient)
    x, labels = (
        embeddings(6) * np.arange(1, 7, dtype="f")[:, None],
        np.array([22, 2, 22, -1, 9, 22]),
    )
    x[3] = np.nan
    head.imprint(x, labels)
    for label in (2, 9, 22):
        lengths = np.linalg.norm(expected[label], axis=-1, keepdims=True)
        expected[label] = lengths * unit(unit(x[labels == label]).mean(0))
    np.testing.assert_allclose(head.centers.numpy(), expected, atol=1e-6)
    moved = np.abs(pushed(head, optimizer, 0 * gradient) - expected).reshape(CLASSES, -1).max(1)
    assert np.flatnonzero(moved < 1e-5).tolist() == [2, 9, 22]
    with pytest.raises(ValueError, match="finite, but the one at index 3"):
        head.imprint(x, [0] * 6)
    with pytest.raises(ValueError, match="class 4 have no mean direction"):
        head.imprint(np.stack([x[0], -x[0]]), [4, 4])
    with pytest.raises(RuntimeError, match="call imprint between steps"):
        tf.function(lambda: head.imprint(x, labels), autograph=False)()


@pytest.mark.thorough
def test_the_centers_work_while_an_optimizer_trains_them_whole_on_several_replicas():
    with replicas(3):
        model = support.model(keras.optimizers.Adagrad(0.1))
    support.fit(model, *batch())
    head, x = model.head, embeddings(2)
    head.imprint(x, [1, 20])
    np.testing.assert_allclose(unit(head.centers.numpy()[[1, 20]]), unit(x), atol=1e-6)
    assert_top_k(head.top_k(x, 3), expected_cosines(x, head.centers.numpy()), 3)
    np.testing.assert_array_equal(
        head.with_classes(add=1).centers.numpy()[:-1], head.centers.numpy()
    )


@pytest.mark.quick("True-2", "False-2")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("trainable", [True, False])
def test_a_step_takes_the_gradient_of_the_cosines_beside_the_loss(count, trainable):
    x, labels, weights = embeddings(4), np.arange(4), first_centers(4, CLASSES)
    sources = [tf.Variable(x), tf.Variable(first_centers())]
    with tf.GradientTape() as tape:
        cosines = tf.matmul(*(tf.math.l2_normalize(each, 1) for each in sources), transpose_b=True)
        plain = tf.reduce_sum(support.plain_loss(labels, cosines)) + tf.reduce_sum(
            cosines * weights
        )
    d_x, d_centers = tape.gradient(plain, sources)
    with replicas(count):
        head = flow.PartialFC(CLASSES, scale=support.SCALE, trainable=trainable)
        head.build((None, FEATURES))
        moved, optimizer = tf.Variable(x), keras.optimizers.SGD(1.0)
    head.centers.assign(first_centers())

    def loss():
        losses = head(moved, labels, training=True)
        return (tf.reduce_sum(losses) + tf.reduce_sum(head.cosines(moved) * weights)) / count

    head._state.replicas.strategy.run(lambda: head.minimize(optimizer, loss, [moved]))
    np.testing.assert_allclose(x - moved.numpy(), d_x, atol=1e-4)
    change = first_centers() - head.centers.numpy()
    np.testing.assert_allclose(change, d_centers.numpy() * trainable, atol=1e-4)


def test_fit_trains_a_backbone_against_frozen_centers_on_several_replicas():
    models = []
    for count in (1, 2):
        with replicas(count):
            models.append(support.model(keras.optimizers.SGD(0.1), trainable=False))
        support.fit(models[-1], *batch())
    support.assert_same(*models)
    np.testing.assert_array_equal(models[1].head.centers.numpy(), first_centers())


def test_a_margin_s_state_goes_on_unless_its_length_changes():
    class Counting(flow.margins.Margin):
        def __init__(self, classes):
            self.first_state = (0.0,) * classes

        def update(self, cosines, labels, norms):
            return self.context.state + 0.25

        def call(self, cosines, labels, norms):
            return cosines - tf.gather(self.context.state, labels)

        def with_classes(self, keep, add):
            return Counting(len(keep) + add)

    head, x, labels = head_on(1, margin=Counting(CLASSES)), embeddings(2), [0, 1]
    head(x, labels, training=True)
    for add, m in [(0, 0.25), (1, 0)]:
        new = head.with_classes(add=add)
        expected = flow.ops.margin_softmax_loss(x, new.centers.numpy(), labels, 8, m2=0, m3=m)
        np.testing.assert_allclose(new(x, labels), expected, rtol=1e-5)


def test_a_model_keeps_its_head_and_bfloat16_centers_need_float32():
    model = support.model(keras.optimizers.SGD(0.1))
    model.head = head = model.head
    with pytest.raises(AttributeError, match=r"Make PartialFCModel\(model.backbone, head\)"):
        model.head = head.with_classes(add=1)
    assert model.head is head
    with pytest.raises(ValueError, match="needs a float32 head, got float64"):
        flow.PartialFC(3, dtype="float64", centers_dtype="bfloat16")
