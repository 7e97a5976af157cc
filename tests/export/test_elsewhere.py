"""Jobs that have run give the same results in a process without this package."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.export.helpers import floats, in_onnx, job_of, save
from tests.support import assert_close, run_python
from tf_flowext._src.cli.demo import network
from tf_flowext._src.cli.main import main

PLAIN = """
import sys
sys.modules["tf_flowext"] = None
import numpy as np, tensorflow as tf
for name in ("demo", "native"):
    model = tf.saved_model.load(f"{name}/1")
    results = model.signatures["serving_default"](**np.load(f"{name}.npz"))
    np.savez(f"{name}-results.npz", **{key: x.numpy() for key, x in results.items()})
"""


@pytest.mark.thorough
def test_the_demo_and_a_native_job_in_plain_tensorflow_and_onnxruntime(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    made, real = [], network.Network
    monkeypatch.setattr(network, "Network", lambda *a: made.append(real(*a)) or made[0])
    monkeypatch.chdir(tmp_path)
    main(["demo", "--steps=20", "--batch=64", "--export=demo"])
    tf.random.set_seed(None)
    images = np.random.default_rng(0).integers(256, size=(5, 8, 32, 1), dtype=np.uint8)
    embeddings = made[0].embeddings(images)
    assert_close(in_onnx(made[0].predict, tmp_path, dynamic_batch=True)(images)[0], embeddings)
    np.savez("demo.npz", images=images)

    flow.clear_default_session()
    flow.config.cpu_device_num(3)
    x, labels = floats(6, 4, 4), np.array([0, 49, 7, -1, 20, 20])

    def native(x, labels):
        weights = flow.nn.fused_scale_tril_softmax_dropout(x, fill_value=-1e4, scale=0.5)
        return flow.layers.partial_fc(flow.flatten(weights, 1), labels, 50)

    job = job_of(native, x, labels)
    losses = job(x, labels).get().numpy()
    kinds = {op.type for op in job.graph.get_operations()}
    assert {"FlowextCausalSoftmax", "FlowextMarginSoftmax"} <= kinds
    assert b"Flowext" not in (save(job, tmp_path / "native") / "saved_model.pb").read_bytes()
    assert_close(in_onnx(job, tmp_path)(x, labels)[0], losses)
    np.savez("native.npz", x0=x[:5], x1=labels[:5])

    run_python(PLAIN, cwd=tmp_path)
    assert_close(np.load("demo-results.npz")["embeddings"], embeddings)
    assert_close(np.load("native-results.npz")["output_0"], losses[:5])


def test_the_demo_checks_its_export_path_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="cannot write the model"):
        main(["demo", f"--output={tmp_path}/x.png", f"--export={tmp_path}/file/model"])
