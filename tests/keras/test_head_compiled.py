"""A model's step, compiled in parts where XLA cannot take it whole."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import collective_util, cross_device_ops, cross_device_utils

from tests.keras import head_support as support
from tests.keras.registry import IS_KERAS_3
from tests.support import assert_close
from tf_flowext._src.keras.head import compiling
from tf_flowext._src.native import compiled_parts
from tf_flowext.keras import PartialFC, PartialFCModel

X, LABELS = support.batch(24)
DEVICES = [f"/job:localhost/replica:0/task:0/device:CPU:{index}" for index in range(2)]
# These do no work: they name a value, or the order of other ops.
IDLE = {"Placeholder", "Const", "Identity", "NoOp", "ReadVariableOp"}


def sgd(**settings):
    return keras.optimizers.SGD(0.1, momentum=0.9, **settings)


def plain_run(optimizer, *arrays):
    plain = support.plain_model(optimizer)
    return plain, support.fit(plain, *arrays)


def traced(model):
    """The graph of a training step on 6 examples a replica."""
    strategy = model.distribute_strategy
    data = strategy.experimental_distribute_values_from_function(
        lambda _: (tf.constant(X[:6]), tf.constant(LABELS[:6]))
    )
    step = tf.function(lambda data: strategy.run(model.train_step, (data,)), autograph=False)
    return step.get_concrete_function(data).graph


def uncompiled(graph):
    """The types of the ops that TensorFlow runs itself."""
    busy = (op for op in graph.get_operations() if op.type not in IDLE)
    return {op.type for op in busy if not op.node_def.attr["_XlaMustCompile"].b}


def with_collectives(first_key):
    """A model on two replicas that has the collectives of GPUs, which CPUs lack by default."""
    keys = cross_device_utils.CollectiveKeys(group_key_start=first_key)
    reduction = cross_device_ops.CollectiveAllReduce(DEVICES, 2, collective_util.Options(), keys)
    with tf.distribute.MirroredStrategy(DEVICES, reduction).scope():
        return support.model(sgd(), compiling={"jit_compile": True})


@pytest.mark.thorough
def test_parts_between_collectives_train_as_plain_keras_does():
    model = with_collectives(7200)
    history, (plain, expected) = support.fit(model, X, LABELS), plain_run(sgd(), X, LABELS)
    support.assert_same(model, plain)
    assert_close(history["loss"], expected["loss"])


def test_two_replicas_have_only_compiled_parts_and_collectives():
    model = with_collectives(7100)
    graph = traced(model)
    assert uncompiled(graph) == {"CollectiveReduceV2"}
    parts = compiled_parts.parts_of(graph)
    assert {part.device for part in parts} == set(DEVICES)
    rounds = sum(op.type == "CollectiveReduceV2" for op in graph.get_operations()) // 2
    assert len(parts) <= 2 * (rounds + 1)
    # A part that passed the centers on would copy them.
    shapes = {tuple(spec.shape) for part in parts for spec in part.specs}
    assert (11, support.FEATURES) not in shapes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (lambda: sgd(global_clipnorm=0.5), {}),
        (lambda: keras.optimizers.Adam(0.01), {"steps_per_execution": 2}),
        (lambda: keras.optimizers.Adagrad(0.1), {}),
        (lambda: keras.mixed_precision.LossScaleOptimizer(sgd()), {}),
    ],
    ids=["clipped", "two steps", "whole centers", "loss scale"],
)
def test_replicas_in_parts_train_as_plain_keras_does(optimizer, settings):
    with support.replicas(2):
        model = support.model(optimizer(), compiling={"jit_compile": True} | settings)
    # The last batch is short, and splits unevenly.
    data = X[:17], LABELS[:17]
    support.fit(model, *data)
    plain, _ = plain_run(optimizer(), *data)
    support.assert_same(model, plain, 1e-4)
    if settings:
        assert_close(model.evaluate(X, LABELS, verbose=0), plain.evaluate(X, LABELS, verbose=0))
        assert_close(model.predict(X, verbose=0), plain.layers[0](X))


@pytest.mark.thorough
def test_a_bad_label_changes_nothing_on_any_replica():
    with support.replicas(2):
        layers = [support.backbone(), keras.layers.BatchNormalization()]
        backbone = keras.Sequential([keras.Input((support.INPUTS,)), *layers])
        model = PartialFCModel(backbone, PartialFC(200, 0.5, seed=0))
        model.compile(sgd(), jit_compile=True)
    support.fit(model, X, LABELS)
    before = support.values(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match="below 200, but got 200"):
        support.fit(model, X[:12], np.append(LABELS[:11], 200))
    for pair in zip(support.values(model), before, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.thorough
def test_a_subclass_s_step_and_a_recurrent_backbone_run_in_parts():
    class Doubling(PartialFCModel):
        def train_step(self, data):
            return super().train_step((2 * data[0], data[1]))

    def trained(count, xla):
        keras.utils.set_random_seed(0)
        with support.replicas(count):
            layers = [keras.layers.Reshape((-1, 1)), keras.layers.SimpleRNN(support.FEATURES)]
            backbone = keras.Sequential([keras.Input((support.INPUTS,)), *layers])
            model = Doubling(backbone, PartialFC(support.CLASSES, scale=8, seed=0))
            model.compile(sgd(), jit_compile=xla)
        model.backbone.set_weights([np.full(w.shape, 0.1) + np.eye(6)[0] for w in backbone.weights])
        support.fit(model, X, LABELS)
        return model

    model = trained(2, True)
    support.assert_same(model, trained(1, False), 1e-3)
    assert "MatMul" not in uncompiled(traced(model))


@pytest.mark.thorough
def test_centers_on_another_device_keep_their_kernel_beside_a_compiled_backbone():
    head = PartialFC(support.CLASSES, scale=support.SCALE)
    with tf.device("CPU:1"):
        head.build((None, support.FEATURES))
    head.centers.assign(support.first_centers())
    model = PartialFCModel(support.backbone(), head)
    model.compile(sgd(), jit_compile=True)
    support.fit(model, X, LABELS)
    support.assert_same(model, plain_run(sgd(), X, LABELS)[0])
    graph = traced(model)
    kernels = [op for op in graph.get_operations() if op.type.startswith("Flowext")]
    assert len(kernels) == 2 and all(op.device.endswith("CPU:1") for op in kernels)
    assert uncompiled(graph) <= {"Assert", "DisableCopyOnRead", *(op.type for op in kernels)}
    shapes = [spec.shape for part in compiled_parts.parts_of(graph) for spec in part.specs]
    assert head.centers.shape not in shapes
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"but got\W+99"):
        support.fit(model, X[:12], np.full(12, 99))


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 2 has no jit_compile='auto'")
def test_auto_chooses_parts_on_gpus_unless_a_layer_or_determinism_objects(monkeypatch):
    with support.replicas(2):
        model = support.model(sgd())
    assert model._xla_form() is None
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    assert model._xla_form() is compiling.Form.STOCK
    assert model.get_compile_config()["jit_compile"] == "auto"
    with monkeypatch.context() as patch:
        patch.setattr(compiling.tf_seams, "is_deterministic", lambda: True)
        assert model._xla_form() is None
    model.backbone.layers[0].supports_jit = False
    assert model._xla_form() is None


@pytest.mark.thorough
def test_minimize_in_parts_takes_the_steps_that_it_takes_uncompiled():
    # With a batch of unknown size, the sample's size is unknown too, and the scores are a loop.
    def trained(xla):
        with (strategy := support.mirrored(2)).scope():
            backbone, head, optimizer = support.backbone(), PartialFC(200, 0.5, 8, seed=0), sgd()

        def replica_step(x, labels):
            def loss():
                return tf.reduce_sum(head(backbone(x), labels, training=True)) / 12

            return head.minimize(optimizer, loss, backbone, jit_compile=xla)

        batches = strategy.experimental_distribute_dataset(support.dataset(X, LABELS))
        step = tf.function(
            lambda x: strategy.run(replica_step, x), [batches.element_spec], autograph=False
        )
        losses = [strategy.reduce("SUM", step(batch), None) for batch in batches]
        graph = step.get_concrete_function().graph
        assert bool(uncompiled(graph)) != xla
        return losses, head.centers.numpy(), *backbone.get_weights()

    for found, expected in zip(trained(True), trained(False), strict=True):
        assert_close(found, expected)
