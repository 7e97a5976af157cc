"""A job folds the sum and the ReLU after a batch norm into it, and nothing else changes."""

import collections
import inspect

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from benchmarks import job_steps
from tests.kernels import batch_norm_reference as reference
from tests.ops.jobs import differentiated, job_of, normal
from tests.support import assert_close, keeper, plain_sgd, stored, variable
from tf_flowext._src import tf_seams
from tf_flowext._src.native import cuda_library
from tf_flowext._src.sharding import traffic

X, OTHER, DY = (normal(4, 3, 2, 5, seed=seed) for seed in range(3))
ONES, ZEROS = np.ones(5), np.zeros(5)
norm, relu = flow.layers.batch_normalization, flow.nn.relu
SPELLINGS = {
    "layer": flow.layers.batch_normalization_add_relu,
    "left": lambda x, other: relu(norm(x) + other),
    "right": lambda x, other: relu(other + norm(x)),
    "add_n": lambda x, other: relu(flow.math.add_n([norm(x), other])),
    "tensorflow": lambda x, other: flow.identity(x * 0) + tf.nn.relu(tf.add(norm(x), other)),
}


def evaluated(job):
    return list(traffic._evaluated(job.graph))


def counts(job):
    return collections.Counter(op.type for op in evaluated(job))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_op_each_way(spelling):
    def step(_):
        y = SPELLINGS[spelling](variable("x", X), variable("other", OTHER))
        plain_sgd(X.size).minimize(y * DY)
        return y * 1

    job = job_of(step, X)
    expected = reference.forward(X, ONES, ZEROS, OTHER, relu=True)
    assert_close(job(X).get().numpy(), expected)
    passed = DY * (expected > 0)
    d_x, d_gamma, d_beta = reference.backward(X, ONES, passed)
    assert_close(stored("x"), X - d_x)
    assert_close(stored("other"), OTHER - passed)
    assert_close(stored("BatchNorm-gamma"), 1 - d_gamma)
    assert_close(stored("BatchNorm-beta"), -d_beta)
    found = counts(job)
    assert found["FlowextBatchNorm"] == found["FlowextBatchNormGrad"] == 1
    assert found["Relu"] == found["ReluGrad"] == 0


def test_the_blobs_in_between_keep_their_values_and_gradients(mode):
    seen = {}

    def block(x, other):
        y = norm(x)
        total = y + other
        result = relu(total) + 2 * y
        flow.watch(total, keeper(seen, "total"))
        flow.watch_diff(total, keeper(seen, "d_total"))
        flow.watch_diff(y, keeper(seen, "d_y"))
        return result

    value, d_x, d_other = differentiated(block, X, OTHER, upstream=DY)
    y = reference.forward(X, ONES, ZEROS)
    passed = DY * (y + OTHER > 0)
    assert_close(value, np.maximum(y + OTHER, 0) + 2 * y)
    assert_close(seen["total"], y + OTHER)
    assert_close(seen["d_total"], passed)
    assert_close(d_other, passed)
    assert_close(seen["d_y"], passed + 2 * DY)
    assert_close(d_x, reference.backward(X, ONES, passed + 2 * DY)[0])


def penalized(x, other):
    """A loss with a gradient in it."""
    with tf.GradientTape() as tape:
        tape.watch(t := tf.convert_to_tensor(x))
        y = tf.convert_to_tensor(relu(norm(x) + other)) ** 2
    return other * tape.gradient(y, t) ** 2


@pytest.mark.quick("broadcast", "twice")
@pytest.mark.parametrize(
    "block",
    [
        lambda x, other: relu(norm(x, name="a") + norm(other, name="b")),
        lambda x, other: relu(norm(x) + flow.math.reduce_mean(other, [0], keepdims=True)),
        lambda x, other: relu((y := norm(x * other)) + y),
        lambda x, other: relu(norm(relu(norm(x, name="a")), axis=1, name="b") + other),
        lambda x, other: relu(norm(x, center=False, scale=False) + x) * other,
        penalized,
    ],
    ids=["two norms", "broadcast", "twice", "chain", "its own input", "second order"],
)
def test_other_blocks_agree_with_stock_ops_on_two_devices(block):
    devices = 1 if block is penalized else 2
    found = differentiated(block, X, OTHER, upstream=DY)
    # Float64 takes neither the native op nor TensorFlow's fused one.
    wide = (array.astype(np.float64) for array in (X, OTHER))
    expected = differentiated(block, *wide, upstream=DY, devices=devices)
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


def test_each_device_of_a_mirrored_job_keeps_its_own_ops():
    flow.config.cpu_device_num(2)

    def step(x):
        with flow.scope.mirrored_view():
            x = flow.identity(x)
            y = relu(norm(x) + x) * 1
        plain_sgd(0).minimize(y)
        return y

    job = job_of(step, X)
    halves = [reference.forward(x, ONES, ZEROS, x, relu=True) for x in np.split(X, 2)]
    assert_close(job(X).get().numpy(), np.concatenate(halves))
    assert len({op.device for op in evaluated(job) if op.type == "FlowextBatchNormGrad"}) == 2
    assert not [t for t in job.explain().transfers if t.is_backward and len(t.shape) == 4]


@pytest.mark.parametrize(
    ("how", "obstacle"),
    [("auto", "xla"), ("tensorflow", None), ("native", "xla"), ("native", "gpu")],
)
def test_stock_ops_stand_in(how, obstacle, monkeypatch):
    """Asking for the head's kernels must not make its backbone an error."""
    config = flow.FunctionConfig()
    config.use_xla_jit(obstacle == "xla")
    if obstacle == "gpu":
        monkeypatch.setattr(cuda_library, "DEVICE", "CPU")

    @flow.global_function("train", config)
    def job(x=flow.FixedTensorDef(X.shape)) -> flow.typing.Numpy:
        y = relu(norm(x) + x)
        plain_sgd().minimize(y)
        return y

    with flow.ops.implementation(how):
        assert_close(job(X), reference.forward(X, ONES, ZEROS, X, relu=True))
    assert not [kind for kind in counts(job) if kind.startswith("Flowext")]


def test_a_residual_network_in_nchw_transposes_only_its_input_and_filters(monkeypatch):
    monkeypatch.setattr(tf_seams, "uses_onednn", lambda: True)
    step = job_steps.flow_job(job_steps.Workload((2, 3, 16, 16), 4, widths=(8,), depths=(2,)))
    job = inspect.getclosurevars(step).nonlocals["train"]
    found = counts(job)
    assert found["Transpose"] == 1 + 2 * found["Conv2D"]
    assert found["FlowextBatchNorm"] == found["FlowextBatchNormGrad"] == found["Conv2D"] == 9
    assert found["Relu"] == found["ReluGrad"] == 0
