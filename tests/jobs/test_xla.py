"""What `use_xla_jit` compiles, read from the HLO and from the executed graph."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.placement import executed
from tests.support import assert_close, keeper, placeholder, plain_sgd, stored, variable
from tests.usage.harness import sample

X, Y, ROW, W = sample(4, 6), sample(4, 6, seed=1), sample(6, low=0.5), sample(6, 8, seed=2)
LABELS = np.int32([0, 7, 3, 3])


def config_of(xla, devices=1):
    config = flow.FunctionConfig()
    config.use_xla_jit(xla)
    config.default_placement_scope(flow.scope.placement("cpu", f"0:0-{devices - 1}"))
    return config


# Each kind of job, with its inputs and an instruction that its HLO must have.
KINDS = {
    "layer_norm_param_grad": (
        lambda *x: flow.layers.layer_norm_param_grad(*x, begin_params_axis=1)[1],
        [Y, X, X[:, 0], ROW[:4]],
        "reduce",
    ),
    "matmul": (lambda x: flow.math.add_n([flow.matmul(x, W), variable("c", W[:4])]), [X], "dot"),
    "reduce_sum": (lambda x: flow.math.reduce_sum(x, [1], keepdims=True), [X], "reduce"),
    "gelu": (flow.math.gelu, [X], "multiply"),
    "gelu_grad": (flow.math.gelu_grad, [X, Y], "exponential"),
    "rsqrt": (flow.math.rsqrt, [ROW], "rsqrt"),
    "scalar_add": (lambda x: flow.math.add(x, 2), [X], "add"),
    "broadcast_min": (flow.math.minimum, [X, ROW], "minimum"),
    "broadcast_add": (flow.math.add, [X, ROW], "add"),
    "broadcast_mul": (flow.math.multiply, [X, ROW], "multiply"),
    "broadcast_div": (flow.math.divide, [X, ROW], "divide"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_predict_job_is_one_compiled_program(kind):
    op, arrays, instruction = KINDS[kind]
    declared = tuple(flow.FixedTensorDef(x.shape) for x in arrays)
    plain, compiled = (
        flow.global_function(config_of(xla))(lambda inputs=declared: op(*inputs))
        for xla in (False, True)
    )
    assert_close(compiled(arrays).get().numpy(), plain(arrays).get().numpy())
    assert plain.explain().acceleration is None
    assert "XLA compiles the whole step" in repr(compiled.explain())
    whole = compiled._built.accelerator.whole
    assert f" {instruction}(" in whole.experimental_get_compiler_ir(*map(tf.constant, arrays))(
        "hlo"
    )


def trained(xla, devices, **settings):
    """The losses of three steps, the weights after them, and the graphs that the first one ran."""
    flow.clear_default_session()

    @flow.global_function("train", config_of(xla, devices))
    def train(x: placeholder(X), labels: placeholder(LABELS)) -> flow.typing.Numpy:
        embeddings = flow.math.tanh(
            flow.nn.bias_add(flow.matmul(x, variable("w", W)), W[0], "NHWC")
        )
        losses = flow.layers.partial_fc(
            embeddings,
            labels,
            9,
            scale=4,
            initializer=flow.constant_initializer(sample(9, 8)),
            name="fc",
        )
        flow.optimizer.SGD(0.1, momentum=0.9, **settings).minimize(losses)
        return losses

    train.explain()
    with executed.partitions() as graphs:
        losses = [train(X, LABELS)]
    losses += [train(X, LABELS) for _ in range(2)]
    return [np.array(losses), stored("w"), stored("fc-weight")], graphs


@pytest.mark.quick("True")
@pytest.mark.parametrize("scaled", [False, True])
def test_a_sharded_train_job_is_compiled_on_each_device(scaled):
    settings = (
        {"loss_scale_policy": flow.optimizer.loss_scale.dynamic_loss_scale(8.0)} if scaled else {}
    )
    (found, graphs), (expected, _) = trained(True, 2, **settings), trained(False, 1, **settings)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)
    nodes = [node for graph in graphs for node in graph.node]
    compiled = [node for node in nodes if node.op == "_XlaRun" or node.attr["_XlaMustCompile"].b]
    assert {executed.device_index(node) for node in compiled} == {0, 1}
    assert [node.name for node in nodes if "MatMul" in node.op] == []


def test_watchers_and_readers_work_around_a_compiled_step():
    seen, batches = {}, tf.data.Dataset.from_tensor_slices([X, Y])

    @flow.global_function("train", config_of(True))
    def train() -> None:
        y = flow.data.dataset_reader(batches) * variable("w", ROW)
        flow.watch(y, keeper(seen, "y"))
        flow.watch_diff(y, keeper(seen, "dy"))
        plain_sgd().minimize(y * y)

    w = ROW
    for x in (X, Y):
        train()
        assert_close(seen["y"], x * w)
        assert_close(seen["dy"], 2 * x * w)
        w = w - (2 * x * x * w).sum(0) / x.size
    assert_close(stored("w"), w)
    assert train.explain().acceleration == "XLA compiles the whole step"


def test_what_xla_cannot_compile_still_runs():
    @flow.global_function("train", config_of(True))
    def train(x: placeholder(X)) -> None:
        tf.debugging.assert_less(x, 50.0, "x is too large")
        doubled = tf.ensure_shape(tf.numpy_function(lambda v: 2 * v, [x], tf.float32), X.shape)
        plain_sgd().minimize(flow.matmul(doubled, variable("w", W)))

    with executed.partitions() as graphs:
        train(X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="x is too large"):
        train(X + 100)
    assert_close(stored("w"), W - 2 * X.sum(0)[:, None] / 32)
    assert "TensorFlow runs Assert, PyFunc" in train.explain().acceleration
    ran = {node.op for graph in graphs for node in graph.node}
    assert "_XlaRun" in ran and not any("MatMul" in op for op in ran)


@pytest.mark.parametrize(
    "body",
    [
        lambda y: tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, tf.tanh(y)), (0, y))[1],
        lambda y: tf.map_fn(tf.tanh, y),
        lambda y: tf.reduce_sum(tf.cond(y[0, 0] > 0, lambda: y[:2], lambda: y[:3])),
    ],
    ids=["loop", "map", "branches"],
)
def test_a_step_that_does_not_compile_whole_is_taken_once(body):
    @flow.global_function("train", config_of(True))
    def train(x: placeholder(X)) -> None:
        plain_sgd().minimize(body(tf.convert_to_tensor(flow.matmul(x, variable("w", W)))))

    w = tf.Variable(W)
    for _ in range(2):
        train(X)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(body(X @ w))
        w.assign_sub(tape.gradient(loss, w))
    assert_close(stored("w"), w)


def test_a_bad_index_gives_nan_or_for_integers_an_error():
    def job_of(table):
        @flow.global_function(config_of(True))
        def look_up(ids: placeholder(LABELS)) -> flow.typing.Numpy:
            return flow.gather(table, ids)

        return look_up

    assert np.isnan(job_of(tf.range(7.0))(LABELS)).all()
    assert job_of(tf.range(8) * 2)(LABELS).tolist() == [0, 14, 6, 6]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"below\W+7\W+but got\W+7"):
        job_of(tf.range(7))(LABELS)
