"""Each margin against its formula in NumPy, with gradients by finite differences."""

import numpy as np
import pytest
import tensorflow as tf

from tests.keras import head_support as support
from tf_flowext._src.head.scores import composite
from tf_flowext.keras import PartialFC

SCALE, CLASSES, FEATURES = 8.0, 7, 3
LABELS = np.array([0, 1, 2, 3, -1, 3, 6, 5])


def expected_losses(x, centers, quality=0.0, share=1.0, **settings):
    unit = lambda rows: rows / np.linalg.norm(rows, axis=-1, keepdims=True)
    cosines = np.einsum("bf,ckf->bck", unit(x), unit(centers.reshape(CLASSES, -1, FEATURES))).max(2)
    own = np.arange(len(x)), LABELS
    adaptive = settings.get("adaface_margin", 0)
    m1 = 1 + share * (settings.get("m1", 1) - 1)
    m2 = share * (settings.get("m2", 0.5) - adaptive * quality)
    m3 = share * (settings.get("m3", 0) + adaptive * quality + adaptive)
    beyond_pi, theta = settings.get("beyond_pi", "held"), np.arccos(cosines[own])
    obtuse = np.minimum(cosines[own], 0) if beyond_pi == "held" else 0
    angle = np.maximum(
        m1 * (np.minimum(theta, np.pi / 2) if beyond_pi == "held" else theta) + m2, 0
    )
    k = np.floor(angle / np.pi)
    beyond = {
        "cosine": np.cos(angle),
        "linear": cosines[own] - m2 * np.sin(m2),
        "monotonic": (-1) ** k * np.cos(angle) - 2 * k,
        "clip": -1,
    }[beyond_pi.replace("held", "monotonic")]
    cosines[cosines > settings.get("interclass_threshold", 2)] = 0
    cosines[own] = np.where(angle > np.pi, beyond, np.cos(angle)) - m3 + obtuse
    losses = np.log(np.exp(SCALE * cosines).sum(1)) - SCALE * cosines[own]
    return np.where(LABELS < 0, 0, losses)


def slopes(function, at):
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([function(at + h) - function(at - h) for h in steps], at.shape) / 2e-6


def problem(**settings):
    """One example is nearly opposite its center, and one nearly on it."""
    head = PartialFC(CLASSES, scale=SCALE, dtype="float64", **settings)
    head.build((None, FEATURES))
    random = np.random.default_rng(0)
    centers, x = random.normal(size=head.centers.shape), random.normal(size=(8, FEATURES))
    rows = centers.reshape(CLASSES, -1, FEATURES)[:, 0]
    x[0], x[1] = 0.05 * x[0] - rows[0], 0.02 * x[1] + rows[1]
    head.centers.assign(centers)
    return head, x, centers


def check(head, x, centers, expected):
    weights, watched = np.linspace(1, 2, len(x)), tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(watched)
        losses = head(watched, LABELS, training=True)
    d_x, d_centers = tape.gradient(losses, [watched, head.centers], tf.constant(weights))
    np.testing.assert_allclose(losses, expected(x, centers), atol=1e-9)
    np.testing.assert_allclose(d_x, slopes(lambda v: expected(v, centers) @ weights, x), atol=1e-5)
    by_centers = slopes(lambda v: expected(x, v) @ weights, centers)
    np.testing.assert_allclose(d_centers, by_centers, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"beyond_pi": "cosine"},
        {"m1": 4, "m2": 0},
        {"m2": 0, "m3": 0.35},
        {"m1": 4, "m2": 0, "beyond_pi": "monotonic"},
        {"m1": 1.2, "m2": 0.3, "m3": 0.2},
        {"beyond_pi": "linear", "m3": 0.1},
        {"beyond_pi": "clip"},
        {"sub_centers": 3},
        {"interclass_threshold": 0.4},
        {"sub_centers": 2, "interclass_threshold": 0.6},
    ],
    ids=str,
)
@pytest.mark.parametrize("chunk", [3, 4096])
def test_a_margin_matches_its_formula(settings, chunk, monkeypatch):
    monkeypatch.setattr(composite, "CHUNK_CLASSES", chunk)
    check(*problem(**settings), lambda x, centers: expected_losses(x, centers, **settings))


def test_the_margin_warms_up_in_training_only():
    margins = {"m1": 1.2, "m2": 0.3, "m3": 0.2}
    head, x, centers = problem(margin_warmup_steps=2, **margins)
    for share in (0, 0.5, 1, 1):
        np.testing.assert_allclose(
            head(x, LABELS), expected_losses(x, centers, **margins), atol=1e-9
        )
        expected = expected_losses(x, centers, share=share, **margins)
        np.testing.assert_allclose(head(x, LABELS, training=True), expected, atol=1e-9)


def test_adaface_follows_the_norms():
    settings = {"m2": 0, "adaface_margin": 0.4, "beyond_pi": "clip"}
    head, x, centers = problem(adaface_momentum=0.1, adaface_h=0.9, **settings)
    x[1] *= 8
    norms, mean, deviation = np.linalg.norm(x, axis=1), 20, 100
    for _ in range(4):
        mean = 0.1 * mean + 0.9 * norms[LABELS >= 0].mean()
        deviation = 0.1 * deviation + 0.9 * norms[LABELS >= 0].std(ddof=1)
        quality = np.clip(0.9 * (norms - mean) / (deviation + 1e-3), -1, 1)
        check(head, x, centers, lambda x, c, q=quality: expected_losses(x, c, q, **settings))
    assert quality[1] == 1
    head(100 * x, LABELS)
    expected = expected_losses(x, centers, quality, **settings)
    np.testing.assert_allclose(head(x, LABELS), expected, atol=1e-9)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32])
@pytest.mark.parametrize(
    "settings",
    [{}, {"m1": 4, "beyond_pi": "monotonic"}, {"adaface_margin": 0.4, "sub_centers": 2}],
    ids=str,
)
def test_extreme_embeddings_stay_finite(dtype, settings):
    head = PartialFC(3, **settings)
    head.build((None, 3))
    head.centers.assign(np.repeat(np.eye(3), head.sub_centers, 0).reshape(head.centers.shape))
    x = tf.constant([[1, 0, 0], [0, -1, 0], [0, 0, 0], [6e4, 6e4, 6e4]], dtype)
    with tf.GradientTape() as tape:
        tape.watch(x)
        losses = head(x, np.array([0, 1, 2, 0]), training=True)
    assert losses.dtype == tf.float32
    for value in (losses, *tape.gradient(losses, [x, head.centers])):
        assert np.isfinite(tf.cast(value, tf.float32)).all()


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_sampled_sub_centers_take_their_gradient_in_fit(xla):
    settings = {"sample_rate": 0.2, "sub_centers": 2, "interclass_threshold": 0.6}
    made = support.model("sgd", 100, {"jit_compile": xla, "metrics": ["accuracy"]}, **settings)
    twin, (x, y) = support.model("sgd", 100, **settings), support.batch(classes=100)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(twin.head(twin.backbone(x), y, training=True))
    gradient = tf.convert_to_tensor(tape.gradient(loss, twin.head.centers))
    support.fit(made, x, y)
    np.testing.assert_allclose(made.head.centers, twin.head.centers - 0.01 * gradient, atol=1e-6)


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"num_classes": 0}, "num_classes must be at least 1, got 0"),
        ({"sample_rate": 1.5}, r"sample_rate must be in \(0, 1\], got 1.5"),
        ({"scale": -1}, "scale must be in"),
        ({"m2": float("nan")}, "m2 must be finite"),
        ({"beyond_pi": "easy"}, "beyond_pi must be one of"),
        ({"beyond_pi": "linear", "m1": 2}, "needs m1=1, got 2"),
        ({"sub_centers": 0}, "sub_centers must be at least 1"),
        ({"interclass_threshold": 0}, "interclass_threshold must be in"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(ValueError, match=f"PartialFC: .*{complaint}"):
        PartialFC(**{"num_classes": 5} | settings)
