"""The Keras optimizers against NumPy and against Keras's own."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext.keras as fk
from tests.keras import head_support
from tests.support import assert_close

FIRST = np.random.default_rng(0).standard_normal((5, 3)).astype(np.float32)
ROWS = [[0, 3, 0], [1, 3, 3], [0, 1, 1], [3, 0, 1], [1, 1, 1], [0, 3, 1]]
VALUES = np.random.default_rng(1).standard_normal((6, 3, 3)).astype(np.float32)
VALUES[3:] *= 0.01


def sgd(g, s, t, rate, nesterov=False):
    s[0] = 0.9 * s[0] - rate * g
    return 0.9 * s[0] - rate * g if nesterov else s[0]


def adam(g, s, t, rate, amsgrad=False):
    s[0], s[1] = 0.9 * s[0] + 0.1 * g, 0.9 * s[1] + 0.1 * g**2
    s[2] = np.maximum(s[1], s[2]) if amsgrad else s[1]
    return -rate * np.sqrt(1 - 0.9**t) / (1 - 0.9**t) * s[0] / (np.sqrt(s[2]) + 1e-7)


def nadam(g, s, t, rate):
    s[0], s[1] = 0.9 * s[0] + 0.1 * g, 0.9 * s[1] + 0.1 * g**2
    mu = 0.9 * (1 - 0.5 * 0.96 ** (0.004 * np.arange(1, t + 2)))
    m = mu[-1] * s[0] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return -rate * m / (np.sqrt(s[1] / (1 - 0.9**t)) + 1e-7)


KINDS = {
    "SGDW": (fk.SGDW, {"momentum": 0.9}, sgd),
    "nesterov": (fk.SGDW, {"momentum": 0.9, "nesterov": True}, functools.partial(sgd, nesterov=1)),
    "LazySGD": (fk.LazySGD, {"momentum": 0.9}, sgd),
    "AdamW": (fk.AdamW, {"beta_2": 0.9}, adam),
    "amsgrad": (fk.AdamW, {"beta_2": 0.9, "amsgrad": True}, functools.partial(adam, amsgrad=1)),
    "LazyAdam": (fk.LazyAdam, {"beta_2": 0.9}, adam),
    "NadamW": (fk.NadamW, {"beta_2": 0.9}, nadam),
}


def dense(step):
    gradient = np.zeros_like(FIRST)
    np.add.at(gradient, ROWS[step], VALUES[step])
    return gradient


def trained(optimizer, names=("w",), sparse=False, wrap=lambda f: f):
    variables = [tf.Variable(FIRST, name=name) for name in names]
    optimizer.build(variables)

    @wrap
    def apply(values, rows):
        slices = tf.IndexedSlices(values, rows, tf.constant(FIRST.shape))
        gradient = slices if sparse else tf.convert_to_tensor(slices)
        optimizer.apply_gradients([(gradient, variable) for variable in variables])

    for values, rows in zip(VALUES, ROWS, strict=True):
        apply(tf.constant(values), tf.constant(rows))
    return [variable.numpy() for variable in variables]


def expected(change, rate, lazy=False, etas=(1,) * 6, l1=0, l2=0):
    w, state = FIRST.astype(np.float64), np.zeros((3, *FIRST.shape))
    for step, eta in enumerate(etas):
        rows = np.unique(ROWS[step]) if lazy else slice(None)
        own = state[:, rows]
        moved = change(dense(step)[rows], own, step + 1, eta * rate)
        w[rows] += moved - eta * (l1 * np.sign(w[rows]) + l2 * w[rows])
        state[:, rows] = own
    return w


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_multipliers_decays_and_restarts(kind, sparse):
    make, own, change = KINDS[kind]
    optimizer = make(
        0.1,
        **own,
        weight_decay=0.3,
        lr_multipliers={"^slow": 0.5, "slow|fast": 2},
        weight_decays={"slow": (0.02, 0.1), "bias": 1},
        use_cosine_annealing=True,
        total_iterations=4,
        eta_min=0.2,
    )
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    slow, fast, bias = trained(optimizer, ["slow", "fast", "bias"], sparse)
    shared = {"lazy": sparse and kind.startswith("Lazy"), "etas": [1, 0.8, 0.4, 0.2, 1, 0.8]}
    assert_close(slow, expected(change, 0.05, l1=0.01, l2=0.05, **shared))
    assert_close(fast, expected(change, 0.2, l2=0.3 * 0.2, **shared))
    assert_close(bias, expected(change, 0.1, **shared))


@pytest.mark.parametrize("xla", [False, True])
def test_row_updates_in_a_graph(xla):
    wrap = functools.partial(tf.function, jit_compile=xla, autograph=False)
    (found,) = trained(fk.LazyAdam(0.1, beta_2=0.9), sparse=True, wrap=wrap)
    assert_close(found, expected(adam, 0.1, lazy=True))


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (fk.SGDW, "SGD", {"momentum": 0.5, "nesterov": True, "clipnorm": 1.0}),
        (fk.AdamW, "AdamW", {"amsgrad": True}),
        (functools.partial(fk.NadamW, schedule_decay=1), "Nadam", {}),
    ],
)
def test_without_the_extras_they_are_keras_s_own(ours, theirs, settings):
    def result(make):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
        return trained(make(schedule, weight_decay=0.1, **settings))[0]

    assert_close(result(ours), result(getattr(keras.optimizers, theirs)))


@pytest.mark.parametrize(
    ("settings", "progress"),
    [
        ({"period_multiplier": 3}, [*np.linspace(0, 1, 3), *np.linspace(0, 1, 9), 0, 1 / 26]),
        ({"autorestart": False}, [0, 0.5, 1, 1, 1]),
    ],
)
def test_periods(settings, progress):
    optimizer = fk.SGDW(use_cosine_annealing=True, total_iterations=3, eta_max=2, **settings)
    for step, share in enumerate(progress):
        optimizer.iterations.assign(step)
        assert float(optimizer.eta) == pytest.approx(1 + np.cos(np.pi * share), abs=1e-6)


def embedding_model(optimizer):
    first = keras.initializers.Constant(1.0)
    table = keras.layers.Embedding(6, 2, embeddings_initializer=first, name="table")
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table])
    model.compile(optimizer, "mse")
    return model


def fit(model, ids):
    model.fit(np.array(ids)[:, None], np.zeros((len(ids), 1, 2)), shuffle=False, verbose=0)
    return model.get_weights()[0][:, 0]


@pytest.mark.parametrize("replicas", [1, 2])
def test_fit_touches_only_the_rows_of_the_batch(replicas):
    with head_support.replicas(replicas):
        optimizer = fk.LazySGD(0.25, 0.5, weight_decay=0.5, lr_multipliers={"table/": 2})
        model = embedding_model(optimizer)
    # A row's gradient is its value, times twice its share of the batch, over two columns.
    assert_close(fit(model, [0, 1, 0, 2]), [0.5, 0.625, 0.625, 1, 1, 1])
    assert_close(fit(model, [0, 3]), [0.5 - 0.125 - 0.125 - 0.125, 0.625, 0.625, 0.5, 1, 1])


def test_training_resumes_from_a_file_and_from_a_checkpoint(tmp_path):
    def make():
        annealing = {"use_cosine_annealing": True, "total_iterations": 3}
        return embedding_model(fk.NadamW(0.1, weight_decays={"table": 0.1}, **annealing))

    model, restored = make(), make()
    fit(model, [0, 1])
    model.save(str(tmp_path / "model.keras"))
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(tmp_path / "state")
    restored.optimizer.build(restored.trainable_weights)
    tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).restore(path)
    wanted = fit(model, [1, 2])
    assert_close(fit(keras.models.load_model(str(tmp_path / "model.keras")), [1, 2]), wanted)
    assert_close(fit(restored, [1, 2]), wanted)


def test_a_pattern_that_matches_nothing_is_reported(caplog):
    fk.AdamW(lr_multipliers={"kernal": 2}).build([tf.Variable([1.0], name="kernel")])
    assert "AdamW: the pattern 'kernal' matches no weight" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_cosine_annealing": True}, "total_iterations must be an integer, got None"),
        ({"weight_decays": {"a": (1, 2, 3)}}, r"must be l2 or \(l1, l2\)"),
        ({"lr_multipliers": {"(": 1}}, "not a regular expression"),
        ({"lr_multipliers": {"a": -1}}, r"lr_multipliers\['a'\] must be in"),
        ({"beta_1": 1}, r"beta_1 must be in \[0, 1\)"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=f"AdamW: .*{message}"):
        fk.AdamW(**settings)


def test_exclusions_are_keras_s_own_and_end_at_build():
    def result(make):
        variables = [tf.Variable(FIRST, name=name) for name in ("kernel", "a_bias", "listed")]
        optimizer = make(0.1, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        optimizer.exclude_from_weight_decay(variables[2:], ["gamma", "bi.s"])
        optimizer.apply_gradients([(tf.constant(dense(0)), each) for each in variables])
        with pytest.raises(ValueError, match="before the optimizer is built"):
            optimizer.exclude_from_weight_decay(var_names=["kernel"])
        return variables

    assert_close(result(fk.SGDW), result(keras.optimizers.SGD))
