"""What the conformance suite leaves out: settings, state over several steps, and errors."""

import json

import keras
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests.keras.head_support import mirrored
from tests.keras.registry import IS_KERAS_3, dropping
from tests.support import assert_close


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def values(weights):
    return [np.array(weight.numpy()) for weight in weights]


@pytest.mark.parametrize("margins", [(1, 0.5, 0), (1, 0, 0.35), (1.35, 0, 0), (0.9, 0.4, 0.15)])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_the_margin_loss_is_the_papers(margins, shape):
    cosines, labels = np.tanh(normal(4, 6)), np.array([5, 0, -1, 2])
    logits, (m1, m2, m3) = cosines.astype(np.float64), margins
    logits[range(4), labels] = np.cos(m1 * np.arccos(logits[range(4), labels]) + m2) - m3
    expected = -scipy.special.log_softmax(30 * logits, 1)[range(4), labels] * (labels >= 0)
    loss = fk.CombinedMarginLoss(30, *margins, beyond_pi="cosine", reduction="none")
    loss = keras.losses.deserialize(keras.losses.serialize(loss))
    assert_close(loss(labels.reshape(shape), cosines), expected)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_small_head_learns(xla):
    labels = np.arange(24) % 3
    x = 3 * np.eye(3, 5, dtype=np.float32)[labels] + 0.1 * normal(24, 5)
    model = keras.Sequential([keras.Input((5,)), fk.CosineDense(3)])
    metrics = ["sparse_categorical_accuracy"]
    model.compile(fk.AdamW(0.1), fk.CombinedMarginLoss(16), metrics=metrics, jit_compile=xla)
    assert model.fit(x, labels, 8, epochs=15, verbose=0).history[metrics[0]][-1] == 1


def test_renormalisation_follows_its_schedule_of_limits():
    settings = {"max_r": 2, "max_d": 1, "warmup_steps": 2, "ramp_steps": 2, "epsilon": 1e-5}
    layer = fk.BatchRenormalization(axis=1, momentum=0.9, **settings)
    mean, deviation = np.zeros((3, 1)), np.ones((3, 1))
    for step, (max_r, max_d) in enumerate([(1, 0), (1, 0), (1.5, 0.5), (2, 1), (2, 1)]):
        x = normal(6, 3, 2, seed=step) * np.float32([[5], [1], [0.1]]) + np.float32(
            [[4], [0], [-4]]
        )
        m, s = x.mean((0, 2))[:, None], np.sqrt(x.var((0, 2)) + 1e-5)[:, None]
        r = np.clip(s / deviation, 1 / max_r, max_r)
        d = np.clip((m - mean) / deviation, -max_d, max_d)
        assert_close(layer(x, training=True), (x - m) / s * r + d)
        mean, deviation = mean + 0.1 * (m - mean), deviation + 0.1 * (s - deviation)
    layer(x[:0], training=True)
    assert_close(layer(x), (x - mean) / deviation)
    layer.trainable = False
    assert_close(layer(x, training=True), (x - mean) / deviation)


def test_instance_norm_on_another_axis_without_weights():
    x, layer = normal(2, 3, 4, 5), fk.InstanceNorm(1, 1e-5, center=False, scale=False)
    mean, variance = x.mean((2, 3), keepdims=True), x.var((2, 3), keepdims=True)
    assert_close(layer(x), (x - mean) / np.sqrt(variance + 1e-5))
    assert not layer.weights


def test_batch_norm_add_relu_needs_no_addend():
    x = normal(6, 3)
    expected = np.maximum((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-3), 0)
    assert_close(fk.BatchNormAddRelu()(x, training=True), expected)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((6, 3), {"center": False, "scale": False}), ((4, 2, 3, 5), {"dtype": "mixed_float16"})],
)
@pytest.mark.parametrize("traced", [False, True])
def test_batch_norm_add_relu_on_the_kernel_is_keras_own(shape, settings, traced):
    ours = fk.BatchNormAddRelu(momentum=0.5, **settings)
    theirs = keras.layers.BatchNormalization(momentum=0.5, **settings)
    dtype = tf.as_dtype(ours.compute_dtype)
    x, addend, dy = (tf.cast(normal(*shape, seed=seed), dtype) for seed in range(3))
    ours.build([shape, shape])
    theirs.build(shape)

    def step(layer, call):
        with tf.GradientTape() as tape:
            tape.watch([x, addend])
            y = call()
        return y, *tape.gradient(y, [x, addend, *layer.trainable_weights], dy)

    run = tf.function(lambda: step(ours, lambda: ours([x, addend], training=True)), autograph=False)
    found = run() if traced else run.python_function()
    expected = step(theirs, lambda: tf.nn.relu(theirs(x, training=True) + addend))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, dtype)
    called = [each.graph for each in run.get_concrete_function().graph._functions.values()]
    called += [twin.graph for each in called for twin in getattr(each, "flowext_twins", ())]
    assert "FlowextBatchNormGrad" in {op.type for each in called for op in each.get_operations()}
    ours([x[:0], addend[:0]], training=True)
    for actual, wanted in zip(values(ours.weights), values(theirs.weights), strict=True):
        assert_close(actual, wanted)


def test_batch_norm_add_relu_compiles_where_native_kernels_are_asked_for():
    x, layer = tf.constant(normal(6, 3)), fk.BatchNormAddRelu()
    expected = tf.nn.relu(keras.layers.BatchNormalization()(x, training=True))
    layer.build(x.shape)
    with flow.ops.implementation("native"):
        assert_close(tf.function(lambda: layer(x, training=True), jit_compile=True)(), expected)


def test_batch_norm_add_relu_has_forward_derivatives_in_a_graph():
    x, tangent = tf.constant(normal(6, 3)), tf.constant(normal(6, 3, seed=1))
    ours, theirs = fk.BatchNormAddRelu(), keras.layers.BatchNormalization()
    ours.build(x.shape)

    def slope(call):
        with tf.autodiff.ForwardAccumulator(primal := tf.identity(x), tangent) as accumulator:
            y = call(primal)
        return accumulator.jvp(y)

    found = tf.function(lambda: slope(lambda t: ours(t, training=True)), autograph=False)()
    assert_close(found, slope(lambda t: tf.nn.relu(theirs(t, training=True))))


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_add_relu_names_a_wrong_number_of_channels(training):
    layer = fk.BatchNormAddRelu()
    layer.build((6, 3))
    with pytest.raises(ValueError, match=r"value 3.*\(6, 4\)"):
        layer(normal(6, 4), training=training)


RANDOM = {
    "causal": lambda: fk.CausalSoftmax(diagonal=64, rate=0.5, seed=1),
    "flow": lambda: fk.FlowLayer(dropping),
}


@pytest.mark.parametrize("kind", RANDOM)
def test_masks_differ_by_call_and_replica_and_resume_from_the_weights(kind):
    x, strategy = tf.ones((1, 16, 64)), mirrored(2)
    with strategy.scope():
        layer = RANDOM[kind]()
        whole = layer(x).numpy()

    step = tf.function(lambda: strategy.run(lambda: layer(x, training=True)), autograph=False)
    first, other = values(strategy.experimental_local_results(step()))
    restored = RANDOM[kind]()
    restored(x)
    restored.set_weights(layer.get_weights())
    second, _ = values(strategy.experimental_local_results(step()))

    assert_close(first, 2 * whole * (first > 0))
    for mask in (np.zeros_like(first), other, second):
        assert 0.4 < np.mean((first > 0) == (mask > 0)) < 0.6
    assert_close(restored(x, training=True), second)


def test_a_config_is_strict_json():
    config = json.loads(json.dumps(fk.CausalSoftmax().get_config(), allow_nan=False))
    assert fk.CausalSoftmax.from_config(config).fill_value == -np.inf


def look_up(ids, weights):
    first, penalty = (
        flow.constant_initializer(np.arange(8).reshape(4, 2)),
        flow.regularizers.l2(0.5),
    )
    with flow.scope.namespace("words"):
        table = flow.get_variable("table", (4, 2), initializer=first, regularizer=penalty)
    calls = flow.get_variable("calls", (1,), flow.int32, flow.zeros_initializer())
    flow.assign(calls, calls + 1)
    return {"rows": flow.gather(table, ids) * weights}


def test_a_flow_layer_with_integer_inputs_state_and_a_regularizer():
    inputs = [tf.constant([3, 1]), tf.constant([[1.0], [2.0]])]
    layer = fk.FlowLayer(look_up)
    for _ in range(2):
        assert layer(inputs)["rows"].numpy().tolist() == [[6, 7], [4, 6]]
    assert values(layer.non_trainable_weights) == [2]
    (table,) = layer.trainable_weights
    assert "words-table" in table.name
    with tf.GradientTape() as tape:
        penalty = sum(layer.losses)
    assert_close(tape.gradient(penalty, table), 0.5 * np.arange(8).reshape(4, 2))
    assert not flow.get_all_variables()

    with pytest.raises(ValueError, match="Keras does not know the function 'look_up'"):
        fk.FlowLayer.from_config(layer.get_config())
    with keras.saving.custom_object_scope({"look_up": look_up}):
        again = fk.FlowLayer.from_config(layer.get_config())
    again.build([[None], [None, 1]])
    assert again(inputs)["rows"].numpy().tolist() == [[6, 7], [4, 6]]


def test_a_flow_layer_convolves_channels_first_in_a_sequential_model():
    def network(x):
        y = flow.layers.conv2d(x, 2, 3, padding="SAME", kernel_initializer=flow.ones_initializer())
        return flow.flatten(flow.nn.max_pool2d(y, 2, 2, "VALID"), start_dim=1)

    model = keras.Sequential([keras.Input((1, 4, 4)), fk.FlowLayer(network), keras.layers.ReLU()])
    assert_close(model.predict(np.ones((3, 1, 4, 4)), verbose=0), np.full((3, 8), 9.0))


def minimizing(x):
    flow.optimizer.SGD(0.1).minimize(x)
    return x


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: fk.CosineDense(0), "CosineDense: units must be at least 1, got 0"),
        (lambda: fk.CausalSoftmax(rate=1), r"CausalSoftmax: rate must be in \[0, 1\), got 1"),
        (lambda: fk.InstanceNorm()(normal(2, 3)), "InstanceNorm: inputs must have rank 3 or more"),
        (lambda: fk.InstanceNorm(0)(normal(2, 3, 4)), "not be the batch"),
        (lambda: fk.BatchRenormalization(max_r=0.5), r"max_r must be in \[1, inf\), got 0.5"),
        (lambda: fk.BatchNormAddRelu()([normal(2, 3), normal(1, 3)]), "addend must have shape"),
        (lambda: fk.CombinedMarginLoss()(np.eye(3), normal(3, 3)), "one class number for each"),
        (lambda: fk.CombinedMarginLoss()(np.array([0.5]), normal(1, 3)), "whole numbers"),
        (lambda: fk.CombinedMarginLoss()(np.array([3]), normal(1, 3)), "labels must be .* 3"),
        (lambda: fk.FlowLayer(3), "FlowLayer: function must be callable, got 3"),
        (lambda: fk.FlowLayer(lambda x: x).get_config(), "only a function with a name"),
        (lambda: fk.FlowLayer(minimizing)(normal(2, 3)), "calls minimize"),
    ],
)
def test_bad_input(act, message):
    errors = (ValueError, TypeError, NotImplementedError, tf.errors.InvalidArgumentError)
    with pytest.raises(errors, match=message):
        act()


def test_batch_norm_add_relu_on_a_replica_with_no_examples():
    with mirrored(2).scope():
        layer = fk.BatchNormAddRelu(momentum=0.5)
        model = keras.Sequential([keras.Input((2, 1)), layer])
        model.compile("sgd", "mse")
    x = np.float32([[[2], [6]], [[2], [6]], [[0], [8]]])
    model.fit(tf.data.Dataset.from_tensor_slices((x, x)).batch(2), verbose=0, shuffle=False)
    # The mean is 4 in each step. In the second, the other replica reports the moving mean, 2.
    # Keras 2 averages the replicas, and Keras 3 keeps the first one's.
    assert_close(layer.norm.moving_mean.numpy(), [3 if IS_KERAS_3 else 2.5])
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
