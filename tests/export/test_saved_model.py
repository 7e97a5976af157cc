"""What `ModelBuilder` writes, as TensorFlow alone sees it."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_flowext as flow
from tests.export.helpers import floats, job_of, launched, save, served
from tests.support import assert_close, plain_sgd, variable

X, W = floats(4, 6), floats(6, 3, seed=1)


def linear(x, **settings):
    return flow.matmul(x, variable("w", W, **settings))


def test_graphs_signatures_and_versions(tmp_path):
    names = {}

    @flow.global_function()
    def score(x=flow.FixedTensorDef((4, 6)), bias=flow.FixedTensorDef((4, 3))):
        hidden = linear(x)
        names.update(x=x.logical_blob_name, hidden=hidden.logical_blob_name)
        return {"total": hidden + bias, "same": x}

    @flow.global_function()
    def weights():
        return variable("w", W)

    model = flow.saved_model.ModelBuilder(tmp_path).ModelName("scorer").Version(1)
    other, graph = model.AddFunction(weights), model.AddFunction(score).AsDefault()
    graph.AddSignature("all")
    inner = graph.AddSignature("inner").Input("Image-1", names["x"]).Output("H/1", names["hidden"])
    assert inner.AsDefault().OwnerGraphBuilder().OwnerModelBuilder() is model
    other.Finish()
    assert other.finished and not graph.finished
    model.Save()
    flow.load_variables({"w": 2 * W})
    model.Version(10).Save()

    assert sorted(os.listdir(tmp_path)) == ["1", "10"]
    for version, w in (("1", W), ("10", 2 * W)):
        loaded = tf.saved_model.load(str(tmp_path / version), tags=["serve"])
        functions = loaded.signatures
        assert {*functions} == {"serving_default", "inner", "all", "weights.default"}
        assert len(loaded.weights) == 1
        assert_close(functions["serving_default"](**{"Image-1": X})["H/1"], X @ w)
        both = functions["all"](x=X[:3], bias=X[:3, :3])
        assert_close(both["total"], X[:3] @ w + X[:3, :3])
        assert_close(both["same"], X[:3])
        assert_close(functions["weights.default"]()["output_0"], w)
    with pytest.raises(tf.errors.InvalidArgumentError, match="must have one batch size"):
        functions["all"](x=X, bias=X[:1, :3])
    contents = json.loads((tmp_path / "10/assets.extra/tf_flowext.json").read_text())
    assert (contents["name"], contents["version"], contents["variables"]) == ("scorer", 10, ["w"])

    # TensorFlow Serving runs the meta graph in a session, and never reads the object graph.
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "1"))
        ends = meta.signature_def["serving_default"]
        assert_close(session.run(ends.outputs["H/1"].name, {ends.inputs["Image-1"].name: X}), X @ W)


def test_a_result_may_have_a_parameters_name(tmp_path):
    model = flow.saved_model.ModelBuilder(tmp_path).Version(1)
    graph = model.AddFunction(job_of(lambda x: {"x0": x + 1}, X))
    graph.AddSignature("s").Input("before", "x0").Output("after", "x0")
    model.Save()
    assert_close(launched(tmp_path).run("job", before=X)[0], X + 1)


BY_BATCH = {
    "reshape": (lambda x: flow.reshape(x, (x.shape[0], 2, -1)), lambda x: x.reshape(-1, 2, 3)),
    "mean": (lambda x: flow.math.reduce_mean(x, [0]), lambda x: x.mean(0)),
    "scaled": (lambda x: x * (3 / x.shape[0]) + x.shape[0], lambda x: x * 3 / len(x) + len(x)),
    "ones": (
        lambda x: tf.concat([x, tf.ones((x.shape[0], 1))], 1),
        lambda x: np.c_[x, x[:, 0] ** 0],
    ),
    "index": (lambda x: x + np.c_[: x.shape[0]].astype("f"), lambda x: x + np.c_[: len(x)]),
    "pairs": (
        lambda x: flow.reshape(flow.matmul(x, x, transpose_b=True), (x.shape[0], 1, x.shape[0])),
        lambda x: (x @ x.T)[:, None],
    ),
    "branch": (
        lambda x: tf.cond(tf.size(x) > 0, lambda t=tf.identity(x): t + 1, lambda t=tf.abs(x): t),
        lambda x: x + 1,
    ),
}


@pytest.mark.parametrize("name", BY_BATCH)
@pytest.mark.parametrize("declared", [4, pytest.param(1, marks=pytest.mark.thorough)])
def test_it_serves_any_batch_size(tmp_path, name, declared):
    function, reference = BY_BATCH[name]
    run = served(job_of(function, X[:declared]), tmp_path)
    for size in (1, 4, 7):
        assert_close(run(floats(size, 6))[0], reference(floats(size, 6)))


@pytest.mark.parametrize(
    "function, reference",
    [
        (lambda x: flow.reshape(x, (4, 2, 3)), X.reshape(4, 2, 3)),
        (lambda x: x * min(x.shape[0], 5), X * 4),
        (lambda x: x if x.shape[0] < 100 else -x, X),
        (lambda x: tf.add_n(tf.unstack(x)), X.sum(0)),
    ],
)
def test_a_job_that_is_tied_to_its_batch_size_keeps_it(tmp_path, caplog, function, reference):
    save(job_of(function, X), tmp_path)
    assert "serves only its declared batch size, because" in caplog.text
    session = flow.serving.InferenceSession()
    session.load_saved_model(tmp_path)
    with pytest.raises(ValueError, match="cannot serve batches of 2"):
        session.set_job_batch_size("job", 2)
    session.set_job_batch_size("job", 4)
    session.launch()
    assert_close(session.run("job", x0=X)[0], reference)
    with pytest.raises(ValueError, match=r"must have shape \(4, 6\), got \(2, 6\); its batch size"):
        session.run("job", x0=X[:2])


def test_split_variables_become_whole_and_no_device_remains(tmp_path):
    flow.config.cpu_device_num(4)
    second = floats(3, 4, seed=2)

    def network(x):
        with flow.scope.placement("cpu", "0:1-3"):
            hidden = linear(x, distribute=flow.distribute.split(1))
        with flow.scope.placement("cpu", "0:0-3", (2, 2)):
            v = variable("v", second, parallel_distribution=["S(0)", "S(1)"])
            return flow.matmul(flow.math.relu(hidden), v)

    job = job_of(network, X)
    job(X)
    assert len({op.device for op in job.graph.get_operations()}) >= 4
    run = served(job, tmp_path)
    assert_close(run(X[:3])[0], np.maximum(X[:3] @ W, 0) @ second)
    content = (tmp_path / "1/saved_model.pb").read_bytes()
    assert not any(word in content for word in (b"CPU:1", b"CPU:2", b"CPU:3", b"/job:"))
    for function in (
        saved_model_pb2.SavedModel.FromString(content).meta_graphs[0].graph_def.library.function
    ):
        if "_traced_" not in function.signature.name:
            assert {node.device for node in function.node_def} <= {""}
    assert_close(job(X).get().numpy(), run(X)[0])


def test_it_is_saved_and_served_inside_a_strategy(tmp_path):
    with tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    ).scope():
        save(job_of(linear, X), tmp_path)
        assert_close(launched(tmp_path).run("job", x0=X[:3])[0], X[:3] @ W)


def test_the_mirrored_view_keeps_its_parts_of_an_array(tmp_path):
    flow.config.cpu_device_num(2)
    config = flow.FunctionConfig()
    config.default_logical_view(flow.scope.mirrored_view())
    job = job_of(lambda x: x - flow.math.reduce_max(x, [0], True), X, config=config)
    expected = np.concatenate([half - half.max(0) for half in np.split(X, 2)])
    assert_close(served(job, tmp_path)(X)[0], expected)


def test_a_list_input_is_one_array_of_any_size(tmp_path):
    flow.config.cpu_device_num(2)

    @flow.global_function()
    def job(x0=flow.MirroredTensorDef((4, 6))):
        return linear(x0)

    assert_close(served(job, tmp_path)(floats(9, 6))[0], floats(9, 6) @ W)


def test_it_holds_keras_weights_plain_variables_and_checks(tmp_path):
    layer, factor, offset = tf.keras.layers.Dense(3), tf.Variable(2.0), tf.constant(floats(300, 3))
    layer(X)

    def network(x):
        tf.debugging.assert_less(tf.reduce_max(x), 50.0, "too large")
        return flow.from_keras(layer)(x) * factor + offset[1]

    run = served(job_of(network, X), tmp_path)
    kernel, bias = layer.get_weights()
    assert_close(run(X[:2])[0], (X[:2] @ kernel + bias) * 2 + offset[1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        run(X + 100)


def test_captured_tensors_do_not_tie_a_job_to_its_batch_size(tmp_path):
    small, large = tf.constant(X[0]), tf.constant(floats(300, 6))
    run = served(job_of(lambda x: (x * small + large[1], tf.identity(small)), X), tmp_path)
    assert_close(run(X[:3])[0], X[:3] * X[0] + floats(300, 6)[1])


def test_it_has_the_trained_weights_and_no_optimizer_state(tmp_path, mode):
    @flow.global_function("train")
    def train():
        flow.optimizer.Adam(flow.optimizer.PiecewiseConstantScheduler([], [0.5])).minimize(
            flow.math.reduce_sum(variable("w", W))
        )

    train()
    trained = flow.get_all_variables()["w"].numpy()
    assert not np.allclose(trained, W)
    assert_close(served(job_of(linear, X), tmp_path)(X)[0], X @ trained)
    assert len(tf.train.list_variables(str(tmp_path / "1/variables/variables"))) == 2


def test_a_failed_save_leaves_nothing_and_a_version_is_never_replaced(tmp_path, monkeypatch):
    job, real = job_of(linear, X), tf.saved_model.save

    def full_disk(*arguments):
        real(*arguments)
        assert not (tmp_path / "1").exists()
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(tf.saved_model, "save", full_disk)
        save(job, tmp_path)
    assert not os.listdir(tmp_path)
    save(job, tmp_path)
    flow.load_variables({"w": 0 * W})
    with pytest.raises(FileExistsError, match="never replaced"):
        save(job, tmp_path)
    assert_close(launched(tmp_path).run("job", x0=X)[0], X @ W)


def test_a_job_that_writes_gets_a_warning(tmp_path, caplog):
    save(job_of(lambda x: flow.assign(variable("last", X), x) or x + 1, X), tmp_path)
    assert "writes 'last', but its export writes nothing" in caplog.text


def trains(x):
    plain_sgd().minimize(flow.math.reduce_sum(linear(x)))


@pytest.mark.parametrize(
    "function, complaint",
    [
        (trains, "trains; pass a predict job"),
        (lambda x: None, "returns nothing"),
        (lambda x: tf.ensure_shape(tf.numpy_function(abs, [x], x.dtype), x.shape), "calls Python"),
    ],
)
def test_a_job_that_cannot_be_exported_is_refused(tmp_path, function, complaint):
    with pytest.raises(ValueError, match=complaint):
        save(job_of(function, X), tmp_path)
    assert not os.listdir(tmp_path)


def test_an_eager_job_must_have_made_its_variables(tmp_path):
    flow.enable_eager_execution()
    with pytest.raises(RuntimeError, match="variable 'w' yet; call it once"):
        save(job_of(linear, X), tmp_path)


@pytest.mark.parametrize(
    "mistake, complaint",
    [
        (lambda m, g: m.Save(), "version is not set"),
        (lambda m, g: m.Version(-1), "at least 0, got -1"),
        (lambda m, g: m.AddFunction(linear), "pass a job"),
        (lambda m, g: m.AddFunction(job_of(linear, X)), "already has the graph 'job'"),
        (lambda m, g: flow.saved_model.GraphBuilder("b", m).Finish(), "'b' has no job"),
        (lambda m, g: flow.saved_model.SignatureBuilder("s", m), "must be a GraphBuilder"),
        (lambda m, g: [g.AddSignature("s") for _ in "12"], "already has the signature 's'"),
        (lambda m, g: g.AddSignature("s").Input("a b", "x0"), "got 'a b'"),
        (lambda m, g: g.AddSignature("s").Output("y", "W/out") and g.Finish(), "mean 'w/out'"),
        (lambda m, g: g.AddSignature("s").Input("y", "w/out") and g.Finish(), "is no parameter"),
        (lambda m, g: g.AddSignature("s").Input("a", "x0").Input("b", "x0") and g.Finish(), "both"),
        (lambda m, g: flow.clear_default_session() or m.Version(1).Save(), "was dropped"),
    ],
)
def test_a_mistake_is_named(tmp_path, mistake, complaint):
    model = flow.saved_model.ModelBuilder(tmp_path)
    graph = model.AddFunction(job_of(linear, X))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
        mistake(model, graph)
