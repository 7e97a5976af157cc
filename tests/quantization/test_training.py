"""`enable_qat` on a whole network, against the same one quantised by hand in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.export.helpers import in_onnx
from tests.quantization import network
from tests.quantization.network import BATCHES, WEIGHTS, assert_same, configured, jobs, ranges
from tests.quantization.reference import Quantizer
from tests.support import stored

AFFINE = {"symmetric": False, "per_channel": True, "momentum": 0.5}


def check(train, predict, quantizer):
    for x in BATCHES[:2]:
        assert_same(train(x), quantizer.network(x, WEIGHTS, training=True))
    quantizer.is_observing = False
    expected = quantizer.network(BATCHES[2], WEIGHTS, training=False)
    assert_same(predict(BATCHES[2]), expected)
    return expected


@pytest.mark.parametrize(
    "settings", [{}, AFFINE, {"backend": "tensorrt"}, {"backend": "cambricon"}], ids=str
)
def test_each_setting(settings, mode):
    check(*jobs(configured(**settings)), Quantizer(**settings))


def test_channels_last():
    check(*jobs(configured(**AFFINE), layout="NHWC"), Quantizer(**AFFINE))


@pytest.mark.parametrize("split", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_several_devices(split):
    flow.config.cpu_device_num(2)
    check(*jobs(configured(**AFFINE), split=split), Quantizer(**AFFINE))


@pytest.mark.thorough
@pytest.mark.parametrize("devices", [1, 2])
def test_xla(devices):
    flow.config.cpu_device_num(devices)
    config = configured(**AFFINE)
    config.use_xla_jit()
    train, predict = jobs(config)
    check(train, predict, Quantizer(**AFFINE))
    assert devices > 1 or "XLA compiles the whole step" in str(train.explain())


@pytest.mark.thorough
def test_an_export_is_quantised(tmp_path):
    x = BATCHES[2].astype(np.float32)
    train, predict = jobs(configured(), like=x)
    train(x)
    expected, before = predict(x), ranges()
    model = flow.saved_model.ModelBuilder(tmp_path).Version(1)
    model.AddFunction(predict)
    model.Save()
    loaded = tf.saved_model.load(str(tmp_path / "1"))
    for found in (
        loaded.signatures["default"](x=x[:4])["output_0"],
        in_onnx(predict, tmp_path)(x)[0],
    ):
        np.testing.assert_allclose(found[:4], expected[:4], rtol=1e-5)
    # The results lie on the grid of the last range.
    steps = expected / (before["c-weight-bias"] / 127)
    np.testing.assert_allclose(steps, steps.round(), atol=1e-3)
    assert ranges() == before


def test_the_ranges_are_named_after_weights_and_no_transpose_runs_between_layers():
    _, predict = jobs(configured())
    assert set(ranges()) == {
        "a-weight-in",
        "a-weight-relu",
        "b-weight-bias",
        "b-weight-sum-relu",
        "b-weight-pool-out",
        "c-weight-bias",
    }
    pending, used = [y.op for y in predict.graph.outputs], set()
    while pending:
        used.add(op := pending.pop())
        pending += {x.op for x in op.inputs} - used
    images = [op for op in used if op.type == "Transpose" and op.inputs[0].shape[0] == 6]
    assert len(images) == 2


@pytest.mark.thorough
def test_training_resumes_exactly_from_a_checkpoint(tmp_path):
    config = configured(momentum=0.5)
    config.qat.moving_min_max_stop_update_after_iters(1)
    train, _ = jobs(config, rate=0.01)
    train(BATCHES[0])
    flow.checkpoint.save(tmp_path / "saved")
    first = ranges()
    expected = [train(BATCHES[1])]
    second = ranges()
    expected.append(train(BATCHES[2]))
    assert first != second == ranges()
    assert not np.array_equal(stored("a-weight"), WEIGHTS["a-weight"])

    flow.clear_default_session()
    train, _ = jobs(config, rate=0.01)
    flow.load_variables(flow.checkpoint.get(tmp_path / "saved"), ignore_mismatch=False)
    assert_same([train(x) for x in BATCHES[1:3]], expected)


def test_a_predict_job_warns_of_ranges_that_were_never_observed(caplog):
    _, predict = jobs(configured())
    assert np.isfinite(predict(BATCHES[0])).all()
    assert caplog.text.count("leaves a blob unquantised") == 1
    assert not any(ranges().values())


def test_mixed_precision():
    config, x = configured(), BATCHES[0].astype(np.float32)
    config.enable_auto_mixed_precision()
    train, _ = jobs(config, rate=0.01, like=x)
    y, expected = train(x), Quantizer().network(BATCHES[0], WEIGHTS, training=True)
    np.testing.assert_allclose(y, expected, atol=0.04 * abs(expected).max())
    levels = y / (ranges()["c-weight-bias"] / 127)
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-3)
    assert not np.allclose(stored("a-weight"), WEIGHTS["a-weight"], atol=1e-5)


def test_without_the_switch_nothing_is_quantised():
    config = configured()
    config.enable_qat(False)
    job = network.single(network.forward, config, BATCHES[0])
    assert not ranges() and "Round" not in {op.type for op in job.graph.get_operations()}
