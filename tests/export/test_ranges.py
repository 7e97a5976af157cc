"""No export takes a quantisation range that was never calibrated."""

import numpy as np
import pytest

import tf_flowext as flow
from tests.export.helpers import floats, job_of, save, served
from tests.support import assert_close, variable

X, W = floats(4, 6), floats(6, 3, seed=1)
NEVER = "ranges that were never calibrated, and are 0: "


def observed(x):
    scale, zero_point = flow.quantization.moving_average_min_max_observer(x, name="seen")
    return flow.quantization.fake_quantization(x, scale, zero_point)


def calibrate(high):
    flow.load_variables({f"seen-moving_{end}": np.float32([high]) for end in ("min", "max")})


def test_the_ranges_of_enable_qat_are_named(tmp_path):
    config = flow.FunctionConfig()
    config.enable_qat()
    job = job_of(lambda x: flow.matmul(x, variable("w", W)), X, config=config)
    names = "'w-in-fake-quant-moving-max', 'w-out-fake-quant-moving-max'"
    with pytest.raises(ValueError, match=NEVER + names):
        save(job, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_calibrated_range_is_exported_and_no_checkpoint_blanks_it(tmp_path):
    job = job_of(observed, X)
    job(X)
    flow.checkpoint.save(tmp_path / "blank")
    with pytest.raises(ValueError, match=f"{NEVER}'seen-moving_max'"):
        flow.tensorrt.convert(job).save(tmp_path / "converted")
    calibrate(127 / 8)
    assert_close(served(job, tmp_path / "model")(X)[0], np.round(X * 8) / 8)

    session = flow.serving.InferenceSession()
    session.load_saved_model(tmp_path / "model")
    with pytest.raises(ValueError, match=f"the checkpoint .* {NEVER}"):
        session.set_checkpoint_path(tmp_path / "blank")
        session.launch()
    pytest.importorskip("tf2onnx")
    with pytest.raises(ValueError, match=NEVER):
        flow.onnx.export(job, tmp_path / "blank", tmp_path / "model.onnx")


def test_a_range_that_a_signature_does_not_need_may_be_blank(tmp_path):
    model = flow.saved_model.ModelBuilder(tmp_path).Version(1)
    graph = model.AddFunction(job_of(lambda x: (x + 1, observed(x)), X))
    graph.AddSignature("plain").Output("y", "output_0")
    model.Save()
