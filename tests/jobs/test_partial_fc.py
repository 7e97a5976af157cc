import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_flowext as flow
from tests import reference
from tests.support import assert_close, keeper, placeholder, seeds, stored, variable
from tf_flowext._src.native import library

tp = flow.typing
RATE = 0.05
OPTIMIZERS = {
    "sgd": (
        lambda **k: flow.optimizer.SGDW(RATE, momentum=0, weight_decay=0.1, **k),
        [],
        reference.sgd,
        {"decay": 0.1},
    ),
    "momentum": (
        lambda **k: flow.optimizer.SGDW(RATE, weight_decay=0.1, **k),
        ["momentum"],
        reference.sgd,
        {"momentum": 0.9, "decay": 0.1},
    ),
    "adam": (
        lambda **k: flow.optimizer.AdamW(
            RATE, epsilon=1e-3, do_bias_correction=True, weight_decay=0.1, **k
        ),
        ["m", "v"],
        reference.adam,
        {"epsilon": 1e-3, "correct": True, "decay": 0.1},
    ),
}


def make_job(x, labels, centers, optimizer, seen, config=None, **head):
    @flow.global_function("train", config)
    def train(a: placeholder(x), b: placeholder(labels)) -> tp.Numpy:
        a = a + variable("zero", np.zeros(1, x.dtype), trainable=True) * 0
        flow.watch_diff(a, keeper(seen, "dx"))
        first = flow.constant_initializer(centers)
        loss = flow.layers.partial_fc(a, b, len(centers), scale=8, initializer=first, **head)
        optimizer.minimize(loss)
        return loss

    return train


def check_steps(seed, batch, features, classes, rate, kind, dtype=np.float32, config=None, **extra):
    """Three steps. The sample is read off the rows that moved, which decay makes all of them."""
    rng = np.random.default_rng(seed)
    make, slots, rule, constants = OPTIMIZERS[kind]
    centers = rng.standard_normal((classes, features)).astype(dtype)
    x, labels, seen = np.zeros((batch, features), dtype), np.zeros(batch, np.int32), {}
    penalty = flow.regularizers.l1_l2(0.01, 0.02)
    job = make_job(
        x, labels, centers, make(**extra), seen, config, sample_rate=rate, regularizer=penalty
    )
    names = ["PartialFC-weight", *(f"PartialFC-weight-{slot}" for slot in slots)]
    samples = []
    for t in range(3):
        before = (
            [stored(name) for name in names]
            if t
            else [centers, *[np.zeros_like(centers)] * len(slots)]
        )
        x, labels = rng.standard_normal(x.shape).astype(dtype), rng.integers(-1, classes, batch)
        losses = job(x, labels)
        after = [stored(name) for name in names]
        rows = np.flatnonzero((after[0] != before[0]).any(1))
        samples.append(rows)
        assert set(labels) - {-1} <= set(rows)

        w, *state = (reference.wide(each[rows]) for each in before)
        mapped = np.where(labels < 0, -1, np.searchsorted(rows, labels))
        expected, dx, dw = reference.head(x, w, mapped, scale=8)
        g = dw / batch + reference.f32(0.01) * np.sign(w) + reference.f32(0.02) * w
        new = rule(w, g, state or [np.zeros_like(w)], RATE, t, **constants)
        tolerance = tf.as_dtype(dtype)
        assert_close(losses, expected, tolerance)
        assert_close(seen["dx"], dx * extra.get("loss_scale_factor", 1), tolerance)
        for actual, old, wanted in zip(after, before, [new, *state], strict=True):
            assert_close(actual[rows], wanted, tolerance)
            assert np.delete(actual, rows, 0).tobytes() == np.delete(old, rows, 0).tobytes()
    return job, samples


def op_types(job):
    return {op.type for op in job.graph.get_operations()}


@settings(max_examples=5)
@given(
    seeds,
    st.integers(1, 35),
    st.integers(2, 37),
    st.integers(1, 300),
    st.sampled_from([1, 0.3]),
    st.sampled_from(list(OPTIMIZERS)),
    st.sampled_from([np.float32, np.float64]),
)
def test_steps_match_numpy_and_leave_other_rows_alone(
    backend, seed, batch, features, classes, rate, kind, dtype
):
    flow.clear_default_session()
    _, samples = check_steps(seed, batch, features, classes, rate, kind, dtype)
    assert {len(rows) for rows in samples} == {
        min(classes, max(batch, int(np.ceil(rate * classes - 1e-9))))
    }


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_rule_is_fused_where_tensorflow_allows(kind):
    job, samples = check_steps(0, 9, 17, 211, 0.2, kind, loss_scale_factor=4)
    fused = library.require().updates_in_place
    assert ("FlowextMarginSoftmaxUpdate" in op_types(job)) == fused
    assert set(samples[0]) - set(samples[1]) and len(set(np.concatenate(samples))) > 90


def test_without_in_place_updates_rows_are_scattered(monkeypatch):
    monkeypatch.setattr(library.require(), "updates_in_place", False)
    job, _ = check_steps(1, 9, 17, 211, 0.2, "momentum")
    assert {"FlowextMarginSoftmaxGrad", "ResourceScatterUpdate"} <= op_types(job)


def test_clipping_keeps_the_update_row_wise():
    clipping = flow.optimizer.grad_clipping.by_global_norm(1e6)
    job, _ = check_steps(2, 9, 17, 211, 0.2, "adam", grad_clipping=clipping)
    assert "FlowextMarginSoftmaxUpdate" not in op_types(job)


@pytest.mark.quick("native-3-0.2", "tensorflow-2-1")
@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize("devices", [2, 3])
def test_split_over_devices(implementation, devices, rate):
    flow.config.cpu_device_num(devices)
    check_steps(3, 7, 5, 211, rate, "momentum")
    sizes = [
        shard.shape[0] for shard in flow.get_all_variables()["PartialFC-weight-momentum"].shards
    ]
    assert sizes == {2: [106, 105], 3: [71, 70, 70]}[devices]


def test_under_xla():
    config = flow.FunctionConfig()
    config.use_xla_jit()
    job, _ = check_steps(4, 9, 17, 211, 0.2, "momentum", config=config)
    assert not any(kind.startswith("Flowext") for kind in op_types(job))


def test_eagerly():
    flow.enable_eager_execution()
    check_steps(5, 9, 17, 211, 0.2, "momentum")


def test_a_bad_label_raises_and_changes_nothing(implementation):
    x, centers = np.ones((2, 3), np.float32), np.eye(50, 3, dtype=np.float32)
    job = make_job(x, np.zeros(2, np.int64), centers, flow.optimizer.SGD(1.0), {}, sample_rate=0.1)
    job(x, [0, 1])
    before = {name: each.numpy() for name, each in flow.get_all_variables().items()}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"partial_fc: labels.*50.*77"):
        job(x, [1, 77])
    assert all(stored(name).tobytes() == old.tobytes() for name, old in before.items())
    assert np.isfinite(job(x, [2, 3])).all()


def test_degenerate_inputs_stay_finite(implementation):
    centers = np.array([[1, 0], [-1, 0], [0, 0], [0, 3]], np.float32)
    x = np.array([[2, 0], [2, 0], [0, 0], [1, 1]], np.float32)

    @flow.global_function("train")
    def train() -> tp.Numpy:
        first = flow.constant_initializer(centers)
        loss = flow.layers.partial_fc(variable("x", x), [0, 1, 3, 2], 4, initializer=first)
        flow.optimizer.SGD(0.1).minimize(loss)
        return loss

    assert_close(train(), reference.head(x, centers, [0, 1, 3, 2])[0])
    assert all(np.isfinite(each.numpy()).all() for each in flow.get_all_variables().values())


def test_predict_jobs_do_not_sample_and_margins_can_be_blobs():
    rng = np.random.default_rng(6)
    x, m2 = rng.standard_normal((3, 4), np.float32), np.array([0.1, 0.2, 0.3], np.float32)

    @flow.global_function()
    def evaluate(
        a: placeholder(x), margin: placeholder(m2), s: tp.Numpy.Placeholder((1,))
    ) -> tp.Numpy:
        return flow.layers.partial_fc(a, [5, 0, 99], 100, 0.1, scale=s, m2=margin)

    losses = evaluate(x, m2, [16])
    assert_close(losses, reference.head(x, stored("PartialFC-weight"), [5, 0, 99], 16, m2=m2)[0])
    assert list(flow.get_all_variables()) == ["PartialFC-weight"]


def test_another_use_of_the_centers_adds_its_gradient():
    rng = np.random.default_rng(7)
    x, centers = rng.standard_normal((3, 4), np.float32), rng.standard_normal((6, 4), np.float32)

    @flow.global_function("train")
    def train() -> None:
        loss = flow.layers.partial_fc(
            x, [0, 1, 5], 6, initializer=flow.constant_initializer(centers)
        )
        extra = flow.math.reduce_sum(flow.get_variable("PartialFC-weight"))
        flow.optimizer.SGD(0.5, momentum=0).minimize(loss + extra)

    train()
    gradient = reference.head(x, centers, [0, 1, 5])[2] / 3 + 1
    assert_close(stored("PartialFC-weight"), centers - 0.5 * gradient)


def test_frozen_centers_still_pass_the_gradient():
    rng = np.random.default_rng(8)
    x, centers, seen = (
        rng.standard_normal((3, 4), np.float32),
        np.eye(6, 4, dtype=np.float32) + 1,
        {},
    )
    labels = np.array([0, 1, 5])
    make_job(x, labels, centers, flow.optimizer.SGD(1.0), seen, trainable=False)(x, labels)
    assert_close(seen["dx"], reference.head(x, centers, labels, scale=8)[1])
    np.testing.assert_array_equal(stored("PartialFC-weight"), centers)


def test_a_step_does_not_copy_the_centers(implementation):
    x, labels = np.ones((2, 64), np.float32), np.array([0, 1])
    job = make_job(
        x, labels, np.ones((5000, 64), np.float32), flow.optimizer.SGD(0.1), {}, sample_rate=0.01
    )

    def addresses():
        shards = (
            flow.get_all_variables()[f"PartialFC-weight{s}"].shards[0] for s in ("", "-momentum")
        )
        return [np.asarray(memoryview(shard.read_value())).ctypes.data for shard in shards]

    job(x, labels)
    before = addresses()
    job(x, labels)
    assert addresses() == before


def test_a_seed_repeats_the_centers_and_the_samples():
    def run():
        flow.clear_default_session()

        @flow.global_function("train")
        def train() -> None:
            loss = flow.layers.partial_fc(np.eye(2, 3, dtype="f"), [3, 4], 500, 0.05, seed=11)
            flow.optimizer.SGD(0.1).minimize(loss)

        train(), train()
        return stored("PartialFC-weight")

    np.testing.assert_array_equal(run(), run())
