"""Each front of the head behind one interface: a dense layer and the head, trained by SGD."""

import keras
import numpy as np
import tensorflow as tf

import tf_flowext as flow
import tf_flowext.keras as fk
from tests.support import placeholder, stored

INPUTS, FEATURES = 5, 6
KERNEL = np.random.default_rng(3).normal(size=(INPUTS, FEATURES)).astype(np.float32)


def batches(count, classes, size=8, seed=0):
    random = np.random.default_rng(seed)
    return [
        (random.standard_normal((size, INPUTS), np.float32), random.integers(classes, size=size))
        for _ in range(count)
    ]


def dense():
    first = keras.initializers.Constant(KERNEL.tolist())
    layer = keras.layers.Dense(FEATURES, use_bias=False, kernel_initializer=first)
    return keras.Sequential([keras.Input((INPUTS,)), layer])


class Fit:
    """`step` gives the mean loss, and `weights` the dense kernel and the centers."""

    def __init__(self, options, rate=0.1, clip=None, xla=False):
        self.head = fk.PartialFC(**options)
        self.model = fk.PartialFCModel(dense(), self.head)
        optimizer = keras.optimizers.SGD(rate, 0.9, global_clipnorm=clip)
        self.model.compile(optimizer, jit_compile=xla)

    def step(self, x, labels):
        return self.model.train_on_batch(x, labels, return_dict=True)["loss"]

    def weights(self):
        return self.model.get_weights()


class Minimize:
    def __init__(self, options, rate=0.1, clip=None, xla=False):
        self.head, self.network = flow.PartialFC(**options), dense()
        self.head.build((None, FEATURES))
        self.optimizer = keras.optimizers.SGD(rate, 0.9, global_clipnorm=clip)
        self.step = tf.function(self.eager_step, jit_compile=xla, autograph=False)

    def loss(self, x, labels):
        return tf.reduce_mean(self.head(self.network(x), labels, training=True))

    def eager_step(self, x, labels):
        return self.head.minimize(self.optimizer, lambda: self.loss(x, labels), self.network)

    def weights(self):
        return [*self.network.get_weights(), self.head.centers.numpy()]


class Tape(Minimize):
    def eager_step(self, x, labels):
        with tf.GradientTape() as tape:
            loss = self.loss(x, labels)
        variables = self.network.trainable_variables
        gradients, rows = tape.gradient(loss, [variables, self.head.trainable_variables])
        self.head.apply_gradients(self.optimizer, rows, zip(gradients, variables, strict=True))
        return loss


class Job:
    def __init__(self, options, rate=0.1, clip=None, xla=False, devices=1):
        flow.clear_default_session()
        flow.config.cpu_device_num(devices)
        config, [(x, labels)] = flow.FunctionConfig(), batches(1, 1)
        config.use_xla_jit(xla)
        clipping = clip and flow.optimizer.grad_clipping.by_global_norm(clip)

        @flow.global_function("train", config)
        def train(a: placeholder(x), b: placeholder(labels)) -> flow.typing.Numpy:
            first = flow.constant_initializer(KERNEL)
            kernel = flow.get_variable("kernel", KERNEL.shape, initializer=first)
            losses = flow.layers.partial_fc(flow.matmul(a, kernel), b, **options)
            flow.optimizer.SGD(rate, momentum=0.9, grad_clipping=clipping).minimize(losses)
            return losses

        self.job = train

    def step(self, x, labels):
        return self.job(x, labels).mean()

    def weights(self):
        return [stored("kernel"), stored("PartialFC-weight")]


FRONTS = {"fit": Fit, "minimize": Minimize, "tape": Tape, "job": Job}


def op_types(function):
    """Those of a concrete function or a job, and of the functions that it calls."""
    graph = function.graph.as_graph_def()
    inner = (node for each in graph.library.function for node in each.node_def)
    return {node.op for node in (*graph.node, *inner)}
