"""The head among several models, optimizers and strategies: who owns which state."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests.head.fronts import FEATURES, INPUTS, KERNEL, batches, dense
from tests.head.test_defaults import SGD, SMALL, assert_equal, small_model
from tests.keras.head_support import replicas
from tests.keras.registry import IS_KERAS_3

[(X, Y)] = batches(1, 9)


def test_minimize_builds_a_layer_and_respects_its_freezing_and_constraints():
    last = keras.layers.Dense(FEATURES, kernel_constraint="non_neg")
    frozen, head = dense(), flow.PartialFC(**SMALL)
    frozen.trainable, network = False, keras.Sequential([frozen, last])
    head.minimize(SGD(0.1), lambda: tf.reduce_mean(head(network(X), Y, training=True)), network)
    np.testing.assert_array_equal(frozen.get_weights()[0], KERNEL)
    assert last.get_weights()[0].min() == 0 and last.get_weights()[1].all()


@pytest.mark.quick("keras")
@pytest.mark.parametrize("kind", ["keras", "checkpoint"])
def test_a_head_that_another_model_shares_saves_the_state_of_the_one_that_trains(kind, tmp_path):
    model, path = small_model(SGD(0.01, 0.9)), str(tmp_path / "m.keras")
    model.train_on_batch(X, Y)
    fk.PartialFCModel(model.backbone, model.head).compile(SGD(0.01, 0.9))
    if kind == "keras":
        model.save(path)
        resumed = keras.models.load_model(path)
    else:
        model.train_on_batch(X, Y)
        resumed = small_model(SGD(0.01, 0.9))
        resumed.optimizer.build(resumed.trainable_variables)
        tf.train.Checkpoint(resumed).restore(tf.train.Checkpoint(model).save(path))
    for each in (model, resumed):
        each.train_on_batch(X, Y)
    assert_equal(resumed.get_weights(), model.get_weights())


def test_weights_that_are_loaded_after_compile_bring_the_centers_momentum(tmp_path):
    model, resumed = (small_model(SGD(0.01, 0.9)) for _ in range(2))
    model.train_on_batch(X, Y)
    model.save_weights(str(tmp_path / "m.weights.h5"))
    resumed.load_weights(str(tmp_path / "m.weights.h5"))
    for each in (model, resumed):
        each.train_on_batch(X, Y)
    np.testing.assert_array_equal(resumed.head.centers, model.head.centers)


def test_a_keras_that_sums_no_gradients_is_refused_on_several_replicas(monkeypatch):
    with replicas(2):
        monkeypatch.setattr(keras, "__version__", "3.4.1")
        with pytest.raises(RuntimeError, match=r"Keras 3\.4\.1 does not sum .* 2 replicas"):
            small_model(SGD(0.1))
        monkeypatch.setattr(keras, "__version__", "3.40.0")
        small_model(SGD(0.1))


@pytest.mark.quick("mirrored")
@pytest.mark.parametrize("kind", ["mirrored", "one device"])
def test_any_optimizer_trains_under_a_strategy_of_one_replica(kind):
    reduction = tf.distribute.ReductionToOneDevice()
    strategy = tf.distribute.MirroredStrategy(["CPU:0"], reduction)
    with (strategy if kind == "mirrored" else tf.distribute.OneDeviceStrategy("CPU:1")).scope():
        model = small_model(keras.optimizers.Adagrad(0.1))
    plain = small_model(keras.optimizers.Adagrad(0.1))
    for each in (model, plain):
        each.fit(X, Y, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(model.head.centers, plain.head.centers, atol=1e-5)
    np.testing.assert_array_equal(model.get_weights()[-1], model.head.centers)


def test_the_usual_loop_over_an_enclosing_model_raises():
    outer = keras.Sequential([keras.Input((INPUTS,)), inner := small_model()])
    with tf.GradientTape() as tape:
        loss = inner.head(outer(X), Y, training=True)
    with pytest.raises(ValueError, match="would never move"):
        tape.gradient(loss, outer.trainable_variables)


def test_an_optimizer_that_would_ignore_l2_is_refused():
    inputs = [keras.Input((INPUTS,)), keras.Input((), dtype="int64")]
    own = keras.Model(inputs, fk.PartialFC(9, l2=0.1)(*inputs))
    own.compile("sgd", lambda _, losses: losses)
    with pytest.raises(ValueError, match="l2 and exclude_from_clipping do not reach"):
        own.train_on_batch([X, Y], Y)


def test_a_test_step_of_ones_own_logs_the_loss():
    class Own(fk.PartialFCModel):
        def test_step(self, data):
            self.compute_loss(data[0], data[1], self(data[0], training=False))
            return {metric.name: metric.result() for metric in self.metrics}

    found, expected = (
        small_model("sgd", kind).test_on_batch(X, Y) for kind in (Own, fk.PartialFCModel)
    )
    assert found == expected > 0


def test_a_changed_setting_of_the_loss_class_holds_with_no_new_trace():
    loss, cosines = fk.CombinedMarginLoss(), tf.constant([[0.5, 0.1]])
    step = tf.function(lambda: loss(tf.constant([0]), cosines), autograph=False)
    step()
    loss.m2, loss.scale = 0, tf.constant(2.0)
    np.testing.assert_allclose(step(), np.logaddexp(0, -0.8), 1e-5)


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 has no shards")
def test_weights_in_shards(tmp_path):
    model, other = small_model(), small_model()
    model.head.centers.assign(np.ones((9, FEATURES), np.float32))
    model.save_weights(str(tmp_path / "m.weights.h5"), max_shard_size=1)
    other.load_weights(str(tmp_path / "m.weights.json"))
    assert_equal(other.get_weights(), model.get_weights())
