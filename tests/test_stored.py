"""A packed folder and the demo's checkpoint, which the first release wrote. Never write them again.

`packed-1.npy` has the source images, three for each identity. The commands were

    tf-flowext ofrecord pack people packed-1 --parts 2
    tf-flowext demo --data packed-1 --size 8 --batch 4 --steps 5 --checkpoints demo-1

After that run, `demo-1.json` took the SHA-256 of each variable in memory, and `demo-1.npy` the
network's embeddings of the source images.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_flowext as flow
from tf_flowext._src.cli.demo import network
from tf_flowext._src.cli.main import main

STORED = Path(__file__).parent / "stored"
PACKED, IMAGES = STORED / "packed-1", np.load(STORED / "packed-1.npy")
(CHECKPOINT,) = (STORED / "demo-1").iterdir()


def test_a_packed_folder_gives_every_source_image_with_its_label(capsys):
    features = {"encoded": flow.data.ImageFeature(), "label": tf.io.FixedLenFeature((), tf.int32)}
    records = flow.data.OFRecordDataset(PACKED, features).as_numpy_iterator()
    assert sorted((x["label"], x["encoded"].tolist()) for x in records) == sorted(
        (label, image.tolist()) for label, images in enumerate(IMAGES) for image in images
    )
    main(["ofrecord", "inspect", str(PACKED)])
    assert "total: 15 records in 2 files" in capsys.readouterr().out


def test_the_demos_checkpoint_gives_the_same_variables_and_embeddings():
    model = network.Network((4, 8, 8, 3), classes=3, sample_rate=0.1, steps=5)
    values = flow.checkpoint.get(CHECKPOINT)
    assert values.pop("demo-losses").numpy().shape == (5,)
    assert values.pop("demo-setting").numpy().tobytes().startswith(b"--seed 0 and 9 images")
    flow.load_variables(values, ignore_mismatch=False)
    loaded = flow.get_all_variables()
    digests = {name: hashlib.sha256(loaded[name].numpy().tobytes()).hexdigest() for name in values}
    assert digests == json.loads((STORED / "demo-1.json").read_text())
    embeddings = model.embeddings(IMAGES.reshape(-1, 8, 8, 3))
    np.testing.assert_allclose(embeddings, np.load(STORED / "demo-1.npy"), atol=1e-5)


def test_the_demo_resumes_from_its_checkpoint(tmp_path, capsys, monkeypatch):
    run = shutil.copytree(CHECKPOINT.parent, tmp_path / "run")
    monkeypatch.setattr("tf_flowext._src.cli.demo.figure.save", lambda *args: None)
    paths = [f"--data={PACKED}", f"--checkpoints={run}", f"--output={tmp_path / 'x.png'}"]
    try:
        main(["demo", "--size=8", "--batch=4", "--steps=7", *paths])
    finally:
        tf.random.set_seed(None)
    assert re.search("resumed: after step 5, .*\ntrained: 2 steps", capsys.readouterr().out)
    saved = flow.checkpoint.get(max(run.iterdir()))
    assert saved["System-Train-TrainStep-train"].numpy().tolist() == [7]
    losses = saved["demo-losses"].numpy()
    np.testing.assert_array_equal(losses[:5], np.fromfile(CHECKPOINT / "demo-losses/out", "<f4"))
    assert losses.shape == (7,) and np.isfinite(losses).all()
