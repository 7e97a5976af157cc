"""Random jobs, randomly placed, against the same steps in plain TensorFlow."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_flowext as flow
from tests.support import assert_close, keeper, placeholder, seeds, stored, variable

RATE, MOMENTUM, CLIP = 0.125, 0.5, 4.0
# For each: the op on blobs, the op on tensors, and the shape of its variable for an input's shape.
STAGES = {
    "matmul": (flow.matmul, tf.matmul, lambda b, n: (n, 13 - n)),
    "matmul by a transpose": (
        lambda x, w: flow.matmul(x, w, transpose_b=True),
        lambda x, w: tf.matmul(x, w, transpose_b=True),
        lambda b, n: (13 - n, n),
    ),
    "left product": (lambda x, w: flow.matmul(w, x), lambda x, w: w @ x, lambda b, n: (b, b)),
    "bias": (flow.nn.bias_add, lambda x, w: x + w, lambda b, n: (n,)),
    "gate": (
        lambda x, w: flow.math.tanh(x * w),
        lambda x, w: tf.tanh(x * w),
        lambda b, n: (b, n),
    ),
    "softmax": (
        lambda x, w: flow.nn.softmax(x + w),
        lambda x, w: tf.nn.softmax(x + w),
        lambda b, n: (1, n),
    ),
    "centre": (
        lambda x, w: x - flow.math.reduce_mean(x * w, 0, keepdims=True),
        lambda x, w: x - tf.reduce_mean(x * w, 0, keepdims=True),
        lambda b, n: (b, 1),
    ),
    "peak": (
        lambda x, w: x + flow.math.reduce_max(x + w, 1, keepdims=True),
        lambda x, w: x + tf.reduce_max(x + w, 1, keepdims=True),
        lambda b, n: (b, n),
    ),
    "normalise": (
        lambda x, w: flow.math.l2_normalize(x + w, 1),
        lambda x, w: tf.math.l2_normalize(x + w, 1),
        lambda b, n: (n,),
    ),
    "fold": (
        lambda x, w: flow.reshape(flow.transpose(x, [1, 0]), x.shape) * w,
        lambda x, w: tf.reshape(tf.transpose(x), x.shape) * w,
        lambda b, n: (n,),
    ),
    "stock op": (
        lambda x, w: flow.math.add(tf.cumsum(x, 1), w),
        lambda x, w: tf.cumsum(x, 1) + w,
        lambda b, n: (n,),
    ),
}
PLACEMENTS = [
    ("0:0", (1,)),
    ("0:3", (1,)),
    ("0:0-1", (2,)),
    (["0:1", "0:3"], (2,)),
    ("0:1-3", (3,)),
    ("0:0-3", (4,)),
    ("0:0-3", (2, 2)),
]


def random_layout(rng, shape, hierarchy, *others):
    fitting = [f"S({axis})" for axis, size in enumerate(shape) if size >= math.prod(hierarchy)]
    return [str(rng.choice([*fitting, "B", *others])) for _ in hierarchy]


def check(seed, kinds):
    rng = np.random.default_rng(seed)
    batch, width = rng.integers(4, 10, 2).tolist()
    inputs, weights = rng.standard_normal((3, batch, width)), []
    labels = rng.integers(4, size=batch)
    for kind in kinds:
        weights.append(rng.uniform(-1, 1, STAGES[kind][2](batch, width)))
        width = 13 - width if kind.startswith("matmul") else width
    flow.clear_default_session()
    flow.config.cpu_device_num(int(rng.integers(1, 5)))
    seen, plan_seed = {}, rng.integers(2**32)

    @flow.global_function("train")
    def train(x: placeholder(inputs[0]), y: placeholder(labels)) -> flow.typing.Numpy:
        choice = np.random.default_rng(plan_seed)
        for index, (kind, first) in enumerate(zip(kinds, weights, strict=True)):
            home, there = (PLACEMENTS[i] for i in choice.integers(len(PLACEMENTS), size=2))
            there = home if choice.random() < 0.7 else there
            with flow.scope.placement("cpu", *home):
                layout = random_layout(choice, first.shape, home[1])
                w = variable(f"w{index}", first, parallel_distribution=layout)
            with flow.scope.placement("cpu", *there):
                if choice.random() < 0.6:
                    layout = random_layout(choice, x.shape, there[1], "P")
                    x = flow.hierarchical_parallel_cast(x, layout)
                x = STAGES[kind][0](x, w)
            flow.watch_diff(w, keeper(seen, f"w{index}"))
            flow.watch_diff(x, keeper(seen, f"x{index}"))
        loss = flow.nn.sparse_softmax_cross_entropy_with_logits(y, x)
        clipping = flow.optimizer.grad_clipping.by_global_norm(CLIP)
        flow.optimizer.SGD(RATE, momentum=MOMENTUM, grad_clipping=clipping).minimize(loss)
        return loss

    current, velocity = list(map(tf.constant, weights)), [0] * len(weights)
    for array in inputs:
        with tf.GradientTape() as tape:
            tape.watch(current)
            blobs, x = {}, tf.constant(array)
            for index, (kind, w) in enumerate(zip(kinds, current, strict=True)):
                x = STAGES[kind][1](x, w)
                blobs |= {f"w{index}": w, f"x{index}": x}
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)
        gradients = tape.gradient(loss, blobs)
        assert_close(train(array, labels), loss, tf.float64)
        assert seen.keys() == gradients.keys()
        for name, gradient in gradients.items():
            assert_close(seen[name], gradient, tf.float64)
        means = [gradients[f"w{index}"] / batch for index in range(len(kinds))]
        clipped, _ = tf.clip_by_global_norm(means, CLIP)
        velocity = [MOMENTUM * v - RATE * g for v, g in zip(velocity, clipped, strict=True)]
        current = [w + v for w, v in zip(current, velocity, strict=True)]
    for index, w in enumerate(current):
        assert_close(stored(f"w{index}"), w, tf.float64)


stages = st.lists(st.sampled_from(list(STAGES)), min_size=2, max_size=4)


@settings(max_examples=10)
@given(seeds, stages)
def test_any_placement_gives_the_values_gradients_and_weights_of_one_device(seed, kinds):
    check(seed, kinds)


@settings(max_examples=8)
@given(seeds, stages)
def test_eagerly(seed, kinds):
    flow.enable_eager_execution()
    check(seed, kinds)


@pytest.mark.thorough
@settings(max_examples=150)
@given(seeds, stages)
def test_many_more(seed, kinds):
    check(seed, kinds)
