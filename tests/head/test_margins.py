"""Each named margin's loss and gradients against NumPy: on each kernel, sampled and sharded."""

import dataclasses
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_flowext as flow
from tests.head import margin_formulas as formulas
from tests.head.fronts import FRONTS, Job, batches, op_types
from tests.keras import head_support
from tests.reference import wide
from tests.support import seeds, stored
from tf_flowext import margins

CLASSES, FEATURES, SIZE, SCALE = 40, 4, 9, 8.0
COUNTS = np.arange(1, CLASSES + 1) ** 2
WEIGHTS = np.linspace(1, 2, SIZE, dtype=np.float32)


@keras.saving.register_keras_serializable("tests")
class Own(margins.Margin):
    def __init__(self, m=0.3):
        self.m = m

    def call(self, cosines, labels, norms):
        by_label = 0.01 * tf.cast(labels, cosines.dtype)
        return cosines - self.m * tf.acos(cosines) * tf.tanh(norms / 50) - by_label


class Draws(margins.Margin):
    """Its loss is the draws: the target is so far ahead that the cross-entropy is 0."""

    def call(self, cosines, labels, norms):
        return cosines + 100

    def extra_loss(self, cosines, labels, norms):
        return self.context.normal()


MARGINS = {
    "arcface": (margins.ArcFace(), formulas.arcface),
    "easy": (margins.ArcFace(easy_margin=True), formulas.easy),
    "cosface": (margins.CosFace(), formulas.cosface),
    "adaface": (margins.AdaFace(), formulas.adaface),
    "quick adaface": (margins.AdaFace(momentum=0.1), functools.partial(formulas.adaface, rate=0.9)),
    "magface": (margins.MagFace(), formulas.magface),
    "elastic": (margins.ElasticFace(), formulas.elastic),
    "elastic+": (margins.ElasticFace(kind="cos", plus=True), formulas.elastic_cos_plus),
    "curricular": (margins.CurricularFace(), formulas.curricular),
    "quick curricular": (
        margins.CurricularFace(momentum=0.1),
        functools.partial(formulas.curricular, rate=0.9),
    ),
    "top-k": (margins.InterTopK(), formulas.inter_top_k),
    "top-all": (margins.InterTopK(k=50), functools.partial(formulas.inter_top_k, k=50)),
    "dynamic": (
        margins.PerClass.from_counts(COUNTS),
        functools.partial(formulas.dynamic, counts=COUNTS),
    ),
    "own": (Own(), formulas.own),
}
# Every other option that a margin must work with.
BUSY = {
    "sample_rate": 0.5,
    "label_smoothing": 0.1,
    "margin_warmup_steps": 2,
    "sub_centers": 2,
    "interclass_threshold": 0.9,
}


def problem(seed, shape):
    """One example is nearly opposite its center, one nearly on it, and one ignored and NaN."""
    random = np.random.default_rng(seed)
    centers, labels = random.normal(size=shape), random.integers(CLASSES, size=SIZE)
    x, rows = random.normal(size=(SIZE, FEATURES)), centers.reshape(CLASSES, -1, FEATURES)
    rows[labels[0]] = rows[labels[0], 0] + 0.02 * rows[labels[0]]
    unit = lambda vector: vector / np.linalg.norm(vector)
    for index, angle in enumerate([np.pi - 0.15, 0.15]):
        along = unit(rows[labels[index], 0])
        across = unit(x[index] - along * (x[index] @ along))
        x[index] = np.cos(angle) * along + np.sin(angle) * across
    x *= (
        random.permutation(np.geomspace(3, 150, SIZE))[:, None] / np.linalg.norm(x, axis=1)[:, None]
    )
    x[4], labels[4] = np.nan, -1
    return x.astype(np.float32), centers.astype(np.float32), labels


class Head:
    """A head on some replicas, which get parts of the batch of different sizes."""

    def __init__(self, replicas, **options):
        self.strategy = (
            head_support.mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()
        )
        self.cuts = [0, 2, 6, SIZE] if replicas > 1 else [0, SIZE]
        with self.strategy.scope():
            self.head = flow.PartialFC(CLASSES, scale=SCALE, seed=3, **options)
            self.head.build((None, FEATURES))

    def __call__(self, x, labels, training=True):
        """The losses, the gradients of their weighted sum, and the classes in use."""

        def step(x, labels, weights):
            with tf.GradientTape() as tape:
                tape.watch(x)
                losses = self.head(x, labels, training=training)
            d_x, [d] = tape.gradient(losses, [x, self.head.trainable_variables], weights)
            used = getattr(d, "indices", tf.range(self.head.trainable_variables[0].shape[0]))
            dense = tf.convert_to_tensor(d)
            return losses, d_x, dense, tf.reduce_sum(tf.one_hot(used, dense.shape[0]), 0)

        def part(context):
            index = context.replica_id_in_sync_group
            own = slice(*self.cuts[index : index + 2])
            return tuple(tf.constant(each[own]) for each in (x, labels, WEIGHTS))

        parts = self.strategy.experimental_distribute_values_from_function(part)
        results = self.strategy.experimental_local_results(self.strategy.run(step, parts))
        *found, used = map(np.concatenate, zip(*results, strict=True))
        return *found, np.flatnonzero(used)


def check(name, replicas=1, seed=0, **options):
    """Two training calls, then an evaluation."""
    margin, formula = MARGINS[name]
    made, probe, history = Head(replicas, margin=margin, **options), Head(1, margin=Draws()), ()
    for index, training in enumerate([True, True, False]):
        x, centers, labels = problem(seed + index, made.head.centers.shape)
        made.head.centers.assign(centers)
        losses, d_x, d_centers, rows = made(x, labels, training)
        assert (len(rows) < CLASSES) == (training and "sample_rate" in options)

        at = formulas.point(x, centers, labels, rows)
        history += (at,) if training else ()
        at = dataclasses.replace(at, history=history)
        if training and "margin_warmup_steps" in options:
            at.share = index / options["margin_warmup_steps"]
        if training and "elastic" in name:
            at.draws = wide(probe.head(x, labels, training=True))[labels >= 0]
        expected = functools.partial(
            formulas.losses,
            formula,
            labels=labels,
            rows=rows,
            at=at,
            scale=SCALE,
            smoothing=options.get("label_smoothing", 0),
            threshold=options.get("interclass_threshold", 2) if training else 2,
        )
        assert_matches(expected, wide(x), wide(centers), losses, d_x, d_centers)


def assert_matches(expected, x, centers, losses, d_x, d_centers):
    np.testing.assert_allclose(losses, expected(x, centers), rtol=1e-5, atol=5e-5)
    by_x = formulas.slopes(lambda v: expected(v, centers) @ WEIGHTS, x)
    np.testing.assert_allclose(d_x, by_x, rtol=1e-3, atol=2e-5)
    by_centers = formulas.slopes(lambda v: expected(x, v) @ WEIGHTS, centers)
    np.testing.assert_allclose(d_centers, by_centers, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", MARGINS)
def test_a_margin_matches_its_paper(name, implementation):
    check(name)


@pytest.mark.quick("quick curricular-native", "top-k-native", "own-tensorflow")
@pytest.mark.parametrize("kernel", ["native", "tensorflow"])
@pytest.mark.parametrize("name", MARGINS)
def test_a_margin_works_with_every_other_option(name, kernel):
    with flow.ops.implementation(kernel):
        check(name, **BUSY)


@pytest.mark.quick("magface-plain", "elastic+-plain", "quick curricular-busy")
@pytest.mark.parametrize("options", [{}, BUSY], ids=["plain", "busy"])
@pytest.mark.parametrize("name", MARGINS)
def test_a_margin_matches_on_three_replicas(name, options):
    check(name, replicas=3, **options)


@settings(max_examples=3)
@given(seeds, st.sampled_from(list(MARGINS)), st.sets(st.sampled_from(list(BUSY))))
def test_a_margin_matches_on_random_problems(seed, name, options):
    check(name, seed=seed, **{option: BUSY[option] for option in options})


def test_draws_are_standard_normal_and_new_in_each_step_and_pass_over_ignored_examples():
    x, labels = np.ones((4000, 2), np.float32), np.zeros(4000, np.int64)
    head, twin, other = (flow.PartialFC(2, margin=Draws(), seed=seed) for seed in (1, 1, 2))
    first, second = (head(x, labels, training=True).numpy() for _ in range(2))
    quantiles = np.quantile(first, [0.0228, 0.1587, 0.5, 0.8413, 0.9772])
    np.testing.assert_allclose(quantiles, [-2, -1, 0, 1, 2], atol=0.12)
    unrelated = [first, second, other(x, labels, training=True), np.roll(first, 1)]
    np.testing.assert_allclose(np.corrcoef(unrelated), np.eye(4), atol=0.06)
    assert not head(x, labels).numpy().any()
    found = twin(x[:4], [0, -1, 0, 0], training=True)
    np.testing.assert_allclose(found, [first[0], 0, first[1], first[2]], atol=1e-6)


@pytest.mark.quick("native-magface", "tensorflow-top-k", "native-own", "native-elastic")
@pytest.mark.parametrize("name", ["arcface", "magface", "top-k", "dynamic", "own", "elastic"])
def test_margin_softmax_loss_takes_a_margin_and_smoothing(name, implementation):
    (margin, formula), rows = MARGINS[name], np.arange(CLASSES)
    x, centers, labels = problem(0, (CLASSES, FEATURES))
    loss, watched = flow.ops.margin_softmax_loss, [tf.constant(x), tf.constant(centers)]
    with tf.GradientTape() as tape:
        tape.watch(watched)
        losses = loss(*watched, labels, SCALE, margin=margin, label_smoothing=0.2, seed=5)
    at = formulas.point(x, centers, labels, rows)
    at.draws = wide(loss(x, centers, labels, margin=Draws(), seed=5))[labels >= 0]
    assert at.draws.std() > 0.3
    expected = functools.partial(
        formulas.losses, formula, labels=labels, rows=rows, at=at, scale=SCALE, smoothing=0.2
    )
    gradients = tape.gradient(losses, watched, tf.constant(WEIGHTS))
    assert_matches(expected, wide(x), wide(centers), losses, *gradients)


def trained(front, options, **how):
    made = front({"num_classes": CLASSES, "scale": SCALE, "seed": 1} | options, rate=0.002, **how)
    return [[float(made.step(*each)) for each in batches(3, CLASSES)], *made.weights()]


def assert_alike(results):
    for other in results[1:]:
        for found, expected in zip(other, results[0], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MARGINS)
def test_every_front_trains_alike_with_a_margin(name):
    options = {"margin": MARGINS[name][0], "sample_rate": 0.5, "label_smoothing": 0.1}
    assert_alike([trained(front, options) for front in FRONTS.values()])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["elastic+", "own", "quick adaface", "quick curricular", "top-k"])
def test_a_job_on_three_devices_trains_as_on_one(name):
    options = {"margin": MARGINS[name][0], "label_smoothing": 0.1}
    assert_alike([trained(Job, options), trained(Job, options, devices=3)])


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["elastic+", "own", "quick adaface", "quick curricular", "top-k"])
def test_fit_on_three_replicas_trains_as_on_one(name):
    options, made = {"margin": MARGINS[name][0], "label_smoothing": 0.1}, []
    for count in (1, 3):
        with head_support.replicas(count):
            made.append(head_support.model("sgd", CLASSES, **options))
        # The last batch leaves a replica with no example.
        head_support.fit(made[-1], *head_support.batch(26, classes=CLASSES))
    head_support.assert_same(*made)


@pytest.mark.thorough
@pytest.mark.parametrize("front", ["fit", "job"])
@pytest.mark.parametrize("name", ["elastic+", "own", "quick curricular", "top-k", "dynamic"])
def test_a_margin_trains_alike_under_xla(name, front):
    options = {"margin": MARGINS[name][0], "sample_rate": 0.5, "label_smoothing": 0.1}
    assert_alike([trained(FRONTS[front], options, xla=xla) for xla in (False, True)])


@pytest.mark.parametrize("name", MARGINS)
def test_extreme_embeddings_stay_finite(name):
    head = flow.PartialFC(CLASSES, margin=MARGINS[name][0], label_smoothing=0.1)
    head.build((None, 3))
    head.centers.assign(np.resize(np.eye(3, dtype=np.float32), (CLASSES, 3)))
    x = tf.constant([[1, 0, 0], [0, -1, 0], [0, 0, 0], [6e4, 6e4, 6e4], [1e30, 0, 0]])
    for labels in ([0, 1, 2, 0, 0], [-1] * 5, [0, -1, -1, -1, -1]):
        with tf.GradientTape() as tape:
            tape.watch(x)
            losses = head(x, labels, training=True)
        for value in (losses, *tape.gradient(losses, [x, head.centers])):
            assert np.isfinite(value).all()


@pytest.mark.quick("quick curricular")
@pytest.mark.parametrize("name", ["own", "quick curricular", "top-k", "magface", "elastic"])
def test_a_margin_runs_on_the_native_kernel(name):
    made = Job({"num_classes": CLASSES, "margin": MARGINS[name][0], "label_smoothing": 0.1})
    made.step(*batches(1, CLASSES)[0])
    assert any(op.startswith("FlowextMarginSoftmax") for op in op_types(made.job))


def test_a_job_keeps_bfloat16_centers_and_trains_them_as_float32_ones():
    options = {"sample_rate": 0.5, "initializer": flow.random_normal_initializer(0, 1)}
    exact = trained(Job, options)
    narrow = trained(Job, options | {"centers_dtype": "bfloat16"})
    assert stored("PartialFC-weight").dtype == tf.bfloat16.as_numpy_dtype
    np.testing.assert_allclose(narrow[0], exact[0], rtol=0.01)
    np.testing.assert_allclose(wide(narrow[2]), exact[2], rtol=0.03, atol=1e-3)


def test_a_fast_job_draws_the_noise_and_margins_that_a_plain_loop_does():
    options = {"precision": "fast", "initializer": flow.random_normal_initializer(0, 1)}
    options["margin"] = margins.ElasticFace()
    assert_alike([trained(FRONTS[front], options) for front in ("minimize", "job")])
