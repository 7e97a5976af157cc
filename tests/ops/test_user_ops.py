import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.docs import pages
from tests.ops.user_library import build_times
from tests.support import keeper, placeholder, plain_sgd, stored, value_and_gradients, variable

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def run(kind, outputs=("y",), attributes=None, **inputs):
    op = flow.consistent_user_op_builder("op").Op(kind)
    for name, x in inputs.items():
        op.Input(name.rstrip("_"), x if isinstance(x, list) else [x])
    for name in outputs:
        op.Output(name)
    for name, value in (attributes or {}).items():
        op.Attr(name, value)
    return op.Build().InferAndTryRun()


def test_an_op_with_two_inputs_and_its_own_gradient(mode):
    flow.register_op(
        "first", lambda x1, x2: x1, gradient=lambda dy, x1, x2: (dy, 2 * tf.ones_like(x2))
    )
    seen = {}

    @flow.global_function("train")
    def job() -> flow.typing.Numpy:
        x1, x2 = variable("x1", X), variable("x2", X[0])
        flow.watch_diff(x1, keeper(seen, "x1"))
        flow.watch_diff(x2, keeper(seen, "x2"))
        loss = run("first", x2=x2, x1=x1).SoleOutputBlob()
        plain_sgd(6).minimize(loss)
        return loss

    np.testing.assert_array_equal(job(), X)
    assert (seen["x1"].tolist(), seen["x2"].tolist()) == ([[1] * 3] * 4, [2] * 3)
    np.testing.assert_allclose(stored("x2"), X[0] - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("sharding", "shard"),
    [
        (None, (4, 3)),
        ("elementwise", (2, 3)),
        ("batch", (2, 3)),
        ("ab->ab", (2, 3)),
        ("_b->_b", None),
    ],
)
def test_the_sharding_says_what_each_device_sees(sharding, shard):
    shapes = []
    flow.register_op("spy", lambda x: shapes.append(tuple(x.shape)) or -x, sharding=sharding)
    flow.config.cpu_device_num(2)

    @flow.global_function()
    def job(x: placeholder(X)) -> flow.typing.Numpy:
        return run("spy", x=x).SoleOutputBlob()

    np.testing.assert_array_equal(job(X), -X)
    assert shapes == ([shard] * 2 if shard else [(4, 2), (4, 1)])


def test_named_outputs_come_in_the_order_asked_for():
    @flow.register_op("sums", outputs=["rows", "all", "columns"], lists=["in"], sharding="ab->a,,b")
    def sums(in_, *, times=1):
        total = times * tf.add_n(in_)
        return tf.reduce_sum(total, 1), tf.reduce_sum(total), tf.reduce_sum(total, 0)

    flow.config.cpu_device_num(2)

    @flow.global_function()
    def job(x: placeholder(X)):
        op = run("sums", ["columns", "rows"], {"times": 3}, in_=[x, x])
        assert op.RemoteBlobDict()["rows"][0] is op.RemoteBlobList()[1]
        return op.RemoteBlobList()

    columns, rows = job(X).get()
    np.testing.assert_array_equal(columns.numpy(), 6 * X.sum(0))
    np.testing.assert_array_equal(rows.numpy(), 6 * X.sum(1))


def test_an_op_without_inputs_gives_blobs():
    flow.register_op("count", lambda *, size: tf.range(size))

    @flow.global_function()
    def job() -> flow.typing.Numpy:
        y = run("count", attributes={"size": 3}).SoleOutputBlob()
        assert isinstance(y, flow.Blob)
        return y

    assert job().tolist() == [0, 1, 2]


def test_the_loss_scale_schedule(mode):
    @flow.global_function()
    def job(count: placeholder(np.int64([0]))):
        run(
            "dynamic_loss_scale_schedule",
            [],
            {"increment_period": 2, "multiplier": 4},
            count_not_finite=count,
            loss_scale=variable("scale", np.float32([2])),
            good_step_counter=variable("good", np.int64([0])),
        )

    for count, expected in [(0, (2, 1)), (0, (8, 0)), (0, (8, 1)), (3, (2, 0)), (1, (1, 0))]:
        job(np.int64([count]))
        assert (stored("scale")[0], stored("good")[0]) == expected


def test_an_op_from_the_users_own_library(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_times()
    library = flow.config.load_library("times.so")
    flow.config.load_library_now(tmp_path / "times.so")
    flow.register_op("double", lambda x: library.vector_times(x), gradient=lambda dy, x: 2 * dy)

    @flow.global_function("train")
    def job():
        x = variable("x", np.float32([1, 2]))
        plain_sgd().minimize(run("double", x=x).SoleOutputBlob())
        settings = ({}, {"times": 5})
        return [run("VectorTimes", ["out"], each, in_=x).SoleOutputBlob() for each in settings]

    assert [y.numpy().tolist() for y in job().get()] == [[2, 4], [5, 10]]
    assert stored("x").tolist() == [0, 1]


def test_a_library_has_its_ops_through_any_link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_times()
    (tmp_path / "alias.so").symlink_to("times.so")
    for name in ("times.so", "alias.so"):
        assert flow.config.load_library(name).vector_times([1.0, 2.0]).numpy().tolist() == [2, 4]


def test_a_file_that_is_no_library(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for name in ("text.so", "missing.so"):
        with pytest.raises(OSError, match=f"load_library: cannot load .*{name}"):
            flow.config.load_library(tmp_path / name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run("split_lik"), "no op type is called 'split_lik'; did you mean 'split_like'"),
        (lambda: run("multi_square_sum", z=X), r"has no input 'z'; it has \['x'\]"),
        (lambda: run("multi_square_sum", ["out"], x=X), "has no output 'out'"),
        (lambda: run("multi_square_sum", [], x=X), "ask for a result with Output"),
        (lambda: run("reduce_sum_like", x=X, like=X), "needs the attribute 'axis'"),
        (lambda: run("fused_cast_scale", x=[X, X], scale_by_tensor=X), "takes one blob, got 2"),
        (lambda: run("reduce_sum_like", "y", {"axis": [0]}, x=X, like=X), r"shape \(1, 3\)"),
        (lambda: run("split_like", ["out"], {"axis": 0}, in_=X, like=X[:3]), "up to 4 but got 3"),
        (lambda: run("split_like", ["out"], {"axis": 0}, in_=X, like=[X[:2]] * 2), "has 2 blobs"),
        (lambda: flow.user_op_builder("op").Build(), "choose the type of 'op'"),
        (lambda: flow.user_op_builder("op").Input("x", X), "must be a non-empty list"),
        (lambda: flow.register_op("split_like", lambda x: x), "'split_like' is built in"),
        (lambda: flow.register_op("f", lambda *xs: xs), "can be passed by name"),
        (lambda: flow.register_op("f", lambda x: x, lists=["y"]), "lists names 'y'"),
        (lambda: flow.register_op("f", lambda x: x, sharding="rows"), "sharding must be"),
        (lambda: flow.register_op("f", lambda x: x, sharding="a,a->a"), "a term for each of"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("gradient", "message"),
    [(lambda dy, x: dy[0], r"of 'x' must have shape \(4, 3\)"), (lambda dy, x: (dy, dy), "gave 2")],
)
def test_a_misshapen_gradient(gradient, message):
    flow.register_op("negate", lambda x: -x, gradient=gradient)
    with pytest.raises(ValueError, match=message):
        value_and_gradients(lambda x: run("negate", x=x).SoleOutputBlob(), [X], X)


def test_the_example_in_the_docs(capsys):
    exec(pages.blocks("docs/user-ops.md")[0][1], {})
    assert capsys.readouterr().out == "[0.5 1.5]\n"
