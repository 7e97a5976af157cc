"""A margin as an object: changing it, saving it with its state, and what is refused."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests import reference
from tests.head.fronts import Fit, Job, Minimize, batches
from tests.head.margin_formulas import Point
from tests.head.test_margins import CLASSES, MARGINS, Own
from tf_flowext import margins

[(X, Y)] = batches(1, CLASSES)
COSINES = np.linspace(-0.99, 0.99, 8)


class Unregistered(margins.Margin):
    first_state = (0, 0, 0)

    def __init__(self, degrees, **rest):
        self.degrees = np.radians(degrees)

    def update(self, cosines, labels, norms):
        return self.context.state + np.array([1, 2, 3])

    def call(self, cosines, labels, norms):
        return margins.add_angle(cosines, self.degrees) - 0.01 * self.context.state[2]


@dataclasses.dataclass
class Fields(margins.Margin):
    m: float = 0.1
    tunable = ("m",)

    def call(self, cosines, labels, norms):
        return cosines - self.m


def through_json(margin):
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(margin)))
    kinds = {"Unregistered": Unregistered, "Fields": Fields}
    return keras.saving.deserialize_keras_object(config, custom_objects=kinds)


@pytest.mark.parametrize(
    "how", [through_json, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_margin_comes_back_from_its_config(how):
    others = [Unregistered(np.int64(20), note="x"), Fields(0.2), Own(0.7)]
    for margin in [*(margin for margin, _ in MARGINS.values()), *others]:
        twin = how(margin)
        assert type(twin) is type(margin) and repr(twin) == repr(margin)
        np.testing.assert_array_equal(twin(COSINES, Y), margin(COSINES, Y))


def test_the_configs_that_the_first_release_of_margins_wrote_still_load():
    stored = json.loads((Path(__file__).parent.parent / "stored" / "margins-1.json").read_text())
    assert len(stored) == 8
    for config in stored:
        margin = fk.PartialFC.from_config({"num_classes": 2, "margin": config}).margin
        assert type(margin) is getattr(margins, config["class_name"])
        assert margin.get_config().items() >= config["config"].items()


@pytest.mark.quick("quick curricular")
@pytest.mark.parametrize("name", ["quick curricular", "quick adaface", "elastic", "dynamic", "own"])
def test_a_saved_model_resumes_with_its_margin_and_state(name, tmp_path):
    options = {"margin": MARGINS[name][0], "label_smoothing": 0.1, "margin_warmup_steps": 3}
    made, path = Fit({"num_classes": CLASSES, "scale": 8} | options), str(tmp_path / "m.keras")
    made.step(X, Y)
    made.model.save(path)
    resumed = keras.models.load_model(path)
    assert repr(resumed.head.margin) == repr(made.head.margin)
    for model in (made.model, resumed):
        model.train_on_batch(X, Y)
    for found, expected in zip(resumed.get_weights(), made.weights(), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("front", [flow.PartialFC, fk.PartialFC])
def test_a_pickled_head_keeps_an_unregistered_margin_and_its_state(front):
    head = front(CLASSES, scale=8, margin=Unregistered(20))
    for _ in range(2):
        head(X, Y, training=True)
    expected = reference.head(X, head.centers, Y, 8, m2=np.radians(20), m3=0.06)[0]
    np.testing.assert_allclose(pickle.loads(pickle.dumps(head))(X, Y), expected, rtol=1e-5)


def test_weights_load_into_a_head_with_another_margin_whose_state_starts_afresh(tmp_path):
    kinds = [None, margins.AdaFace(momentum=0.1), margins.CurricularFace(momentum=0.1)]
    for before, after in zip(kinds, kinds[1:] + kinds[:1], strict=True):
        old, new, fresh = (flow.PartialFC(CLASSES, margin=m) for m in (before, after, after))
        for head in (old, new):
            head(X, Y, training=True)
        path = tf.train.Checkpoint(head=old).save(str(tmp_path / "head"))
        tf.train.Checkpoint(head=new).restore(path).assert_consumed()
        fresh.build(X.shape)
        fresh.centers.assign(old.centers)
        np.testing.assert_array_equal(new(X, Y), fresh(X, Y))


def test_a_jobs_margin_state_is_a_variable():
    made = Job({"num_classes": CLASSES, "margin": Unregistered(20)})
    for _ in range(2):
        made.step(X, Y)
    assert flow.get_all_variables()["PartialFC-norm_statistics"].numpy().tolist() == [2, 4, 6]


@pytest.mark.parametrize("front", [Minimize, pytest.param(Fit, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("kind, option", [(margins.ArcFace, "m2"), (Fields, "m3")])
def test_a_replaced_margin_holds_with_no_new_trace(front, kind, option, monkeypatch):
    made = front({"num_classes": CLASSES, "scale": 8, "margin": kind(0)}, rate=0.0)
    made.step(X, Y)
    monkeypatch.setattr("tf_flowext._src.head.engine.forward", None)
    made.head.margin = made.head.margin.replace(m=0.3)
    kernel, centers = made.weights()
    expected = reference.head(X @ kernel, centers, Y, 8, **{"m2": 0, option: 0.3})[0].mean()
    if front is Fit:
        made.model.reset_metrics()
    np.testing.assert_allclose(made.step(X, Y), expected, rtol=1e-5)


@pytest.mark.parametrize("front", [flow.PartialFC, fk.PartialFC])
def test_a_change_that_a_traced_step_would_miss_raises(front):
    head = front(CLASSES, margin=margins.ArcFace())
    with pytest.raises(AttributeError, match=r"head.margin = head.margin.replace\(m=\.\.\.\)"):
        head.margin.m = 0.1
    for other in (None, margins.CosFace(), margins.ArcFace(easy_margin=True)):
        with pytest.raises(ValueError, match=r"margin cannot change from ArcFace\(m=0.5"):
            head.margin = other
    with pytest.raises(ValueError, match=r"margin=ArcFace.* replaces m2, which is 0.3"):
        head.m2 = 0.3
    with pytest.raises(ValueError, match="replaces m2, so it cannot be set"):
        head.m2 = 0.5
    with pytest.raises(ValueError, match="label_smoothing cannot be switched on or off"):
        head.label_smoothing = 0.1
    with pytest.raises(ValueError, match=r"margin cannot change from Own\(m=0.3\) to Own\(m=0.1\)"):
        front(CLASSES, margin=Own()).margin = Own(0.1)


@pytest.mark.parametrize("name", ["arcface", "easy", "adaface", "magface", "curricular", "top-k"])
def test_a_margin_follows_its_formula_at_every_angle(name):
    (margin, formula), c = MARGINS[name], np.cos(np.linspace(0, np.pi, 401))
    norms, others = np.resize([0.0, 5, 40, 200], len(c)), np.zeros((len(c), 1))
    p = Point(others, c, np.zeros(len(c), int), norms, others == 0)
    np.testing.assert_allclose(margin(c, norms=norms), formula(p, p), atol=1e-12)


def test_margins_from_counts_and_for_other_classes():
    assert margins.PerClass.from_counts([7, 7, 0]).margins.tolist() == [0.5] * 3
    margin = margins.PerClass.from_counts([256, 0, 16, 1], kind="cos")
    np.testing.assert_allclose(margin.margins, [0.05, 0.5, 0.2, 0.5])
    np.testing.assert_allclose(
        margin.with_classes([2, 0], 1)(np.zeros(3), [0, 1, 2]), [-0.2, -0.05, -0.5]
    )


def subclass(**members):
    return type("Mine", (margins.Margin,), {"call": lambda self, c, *_: c} | members)()


def step(margin, **options):
    return flow.PartialFC(CLASSES, margin=margin, **options)(X, Y, training=True)


def loss(margin, *arguments, **options):
    return flow.ops.margin_softmax_loss(X, X, Y % 8, *arguments, margin=margin, **options)


class Trainable(margins.CosFace):
    def __init__(self):
        self.m = tf.Variable(0.1)


MISTAKES = {
    "such as ArcFace.0.5., got 0.5": lambda: step(0.5),
    "must be an instance of .* got <class": lambda: step(margins.ArcFace),
    "Margin must define call": lambda: step(margins.Margin()),
    "replaces beyond_pi, which is 'clip'": lambda: step(margins.ArcFace(), beyond_pi="clip"),
    "replaces m3": lambda: loss(margins.ArcFace(), m3=tf.constant(0.1)),
    "m is in radians, and must be below π, got 28.6": lambda: margins.ArcFace(28.6),
    "kind must be one of": lambda: margins.ElasticFace(kind="sphere"),
    r"high_norm must be in \(10.0, inf\), got 5": lambda: margins.MagFace(high_norm=5),
    "it has 2 margins, but the head has 40 classes": lambda: step(margins.PerClass([0.1, 0.2])),
    "it has 2 margins, but the head has 8 classes": lambda: loss(margins.PerClass([0.1, 0.2])),
    "got nan for class 1": lambda: margins.PerClass([0.1, np.nan]),
    "counts must be finite and at least 0": lambda: margins.PerClass.from_counts([1, -1]),
    r"label_smoothing must be in \[0, 1\), got 1": lambda: step(None, label_smoothing=1),
    r"label_smoothing must be in \[0, 1\), got -1": lambda: loss(None, label_smoothing=-1),
    "AdaFace keeps running state": lambda: loss(margins.AdaFace()),
    "needs scale to be a number": lambda: loss(subclass(mine=lambda *_: None), tf.constant(8.0)),
    "a job has no strings": lambda: Job({"num_classes": 1, "class_names": ["a"]}).step(X, Y),
    "Trainable.m holds variables": lambda: step(Trainable()),
    "Mine.m, being tunable, must be a number": lambda: step(subclass(tunable=("m",))),
    "Mine.tunable must be a tuple": lambda: step(subclass(tunable="m")),
    "Mine.first_state must be a tuple": lambda: step(subclass(first_state=1)),
    "Mine.call must return floats, got None": lambda: step(subclass(call=lambda *_: None)),
    r"shape \(8,\), got \(8, 1\)": lambda: step(subclass(call=lambda _, c, *__: c[:, None])),
    r"must return \(threshold, a, b\)": lambda: step(subclass(mine=lambda *_: 1)),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_is_named(complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        MISTAKES[complaint]()


@pytest.mark.parametrize("name", ["dynamic", "curricular"])
def test_a_bad_label_raises_and_leaves_the_state(name):
    head = flow.PartialFC(CLASSES, margin=MARGINS[name][0])
    before = head(X, Y)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"labels must be -1 .*but got.*40"):
        tf.function(lambda y: head(X, y, training=True), autograph=False)(np.full(8, 40))
    np.testing.assert_array_equal(head(X, Y), before)
