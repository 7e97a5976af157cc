"""`tf-flowext ofrecord`, and the demo on what it packs."""

import json

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_flowext as flow
from tests.data import files
from tests.data.files import BYTES, FLOAT, numbered, record
from tf_flowext._src.cli.demo import folders
from tf_flowext._src.cli.main import main

FACE = files.picture(4, 6)


def run(*words):
    main(["ofrecord", *map(str, words)])


@pytest.fixture
def people(tmp_path):
    root, turned = tmp_path / "people", Image.Exif()
    turned[0x0112] = 6
    contents = {
        "Ann Lée/a.PNG": files.encoded(FACE),
        "Ann Lée/more/b.tiff": files.encoded(FACE, "TIFF"),
        "Ann Lée/notes.txt": b"stray",
        "Ann Lée/._a.png": b"resource fork",
        "bad.csv": b"Bad/only.jpg,0",
        "Bad/only.jpg": b"not an image",
        "Cy/a.jpg": files.encoded(FACE, "JPEG")[:-40],
        "Cy/turned.png": files.encoded(np.rot90(FACE[::-1]).copy(), exif=turned),
    }
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def test_pack_keeps_the_pixels_and_labels_the_identities(people, tmp_path, capsys):
    run("pack", people, packed := tmp_path / "packed", "--parts=2")
    printed = capsys.readouterr()
    assert "3 images of 2 identities in 2 parts; 2 skipped" in printed.out
    assert printed.err.count("skipping") == 2 and "only.jpg" in printed.err
    assert json.loads((packed / "manifest.json").read_text()) == {
        "format": "ofrecord",
        "version": 1,
        "parts": 2,
        "records": 3,
        "bytes": [len((packed / f"part-{index}").read_bytes()) for index in range(2)],
        "identities": ["Ann Lée", "Cy"],
    }
    features = {"encoded": flow.data.ImageFeature(), "label": tf.io.FixedLenFeature((), tf.int32)}
    records = flow.data.OFRecordDataset(packed, features).as_numpy_iterator()
    found = sorted((x["label"], x["encoded"].tolist()) for x in records)
    assert found == [(0, FACE.tolist()), (0, FACE.tolist()), (1, FACE[::-1].tolist())]

    (packed / "part-1").write_bytes(b"")
    with pytest.raises(SystemExit, match=r"part-1 was packed with \d+ bytes, but has 0"):
        run("inspect", packed)
    (packed / "part-1").unlink()
    with pytest.raises(SystemExit, match=r"expected part-0 to part-1 .* part-1 is missing"):
        run("inspect", packed)
    (packed / "manifest.json").write_text('{"format": "ofrecord", "version": 2}')
    with pytest.raises(SystemExit, match="has version 2"):
        run("inspect", packed)


@pytest.mark.thorough
def test_the_demo_reads_the_same_images_from_packed_records(people, tmp_path):
    run("pack", people, tmp_path / "packed", "--size=8")
    packed, loose = folders.read(tmp_path / "packed", 8), folders.read(people, 8)
    assert [x.shape for x in packed] == [(2, 8, 8, 3), (1, 8, 8, 3)]
    assert [x.tolist() for x in packed] == [x.tolist() for x in loose]
    files.write_parts(tmp_path / "packed", numbered(0))
    (tmp_path / "packed" / "manifest.json").unlink()
    with pytest.raises(SystemExit, match=r"part-0, record 0: the feature `.*` is missing"):
        main(["demo", f"--data={tmp_path / 'packed'}", f"--output={tmp_path / 'x.png'}"])


@pytest.mark.parametrize(
    "words, complaint",
    [
        (["people", "people"], "people exists and is not an empty folder"),
        (["missing", "out"], "there is no file or folder missing"),
        (["people/Bad", "out"], "has no folder with an image"),
        (["people/bad.csv", "out"], "bad.csv has no readable image"),
        (["people", "out", "--parts=4"], "at most the number of images, 3; got 4"),
    ],
)
def test_a_failed_pack_leaves_nothing(people, monkeypatch, words, complaint):
    monkeypatch.chdir(people.parent)
    with pytest.raises(SystemExit, match=complaint):
        run("pack", *words)
    assert list(people.parent.iterdir()) == [people]


def test_inspect_sums_up_the_features(tmp_path, capsys):
    odd = [record(x=(FLOAT, [1] * 5)), record(id=(BYTES, [b"a", b"b"]), x=(FLOAT, []))]
    run("inspect", files.write_parts(tmp_path, numbered(3), odd), "--show=1")
    assert capsys.readouterr().out.splitlines()[2:] == [
        "total: 3 records in 2 files",
        "feature 'id': missing in 1 record",
        "feature 'id': 1 int64 in 1 record",
        "feature 'id': 2 strings in 1 record",
        "feature 'x': 0 to 5 float in 3 records",
        f"{tmp_path}/part-0, record 0",
        "  id: 3",
        "  x: 3.0, 1.5",
    ]


def test_inspect_sends_no_control_character_to_the_terminal(tmp_path, capsys):
    odd = record(**{"\x1b[2Jé\n": (BYTES, [b"\x1b\x07"])})
    run("inspect", files.write_parts(tmp_path, [odd]), "--show=1")
    lines = capsys.readouterr().out.split("\n")
    assert all(map(str.isprintable, lines)) and lines[-2] == r"  \x1b[2Jé\n: b'\x1b\x07'"


@pytest.mark.parametrize(
    "data, complaint",
    [
        (files.framed(*numbered(0, 1))[:-1], r"record 1 \(byte \d+\): .* the file is truncated$"),
        (files.framed(b"\xff"), "record 0: it is not an OFRecord message$"),
        (files.framed(*numbered(0), b"\xff"), "record 1: it is not an OFRecord message$"),
    ],
    ids=range(3),
)
def test_inspect_reports_a_fault_in_one_line(tmp_path, data, complaint):
    (tmp_path / "records").write_bytes(data)
    with pytest.raises(SystemExit, match=f"^tf-flowext: inspect: {tmp_path}/records, {complaint}"):
        run("inspect", tmp_path / "records")
