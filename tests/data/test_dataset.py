"""`OFRecordDataset`, on the native ops and on stock ones."""

import re
import struct

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.data import files
from tests.data.files import (
    BYTES,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    framed,
    numbered,
    record,
    write_parts,
)
from tf_flowext._src.data import framing, record_pb2

Dataset, Fixed = flow.data.OFRecordDataset, tf.io.FixedLenFeature
ID = {"id": Fixed((), tf.int64)}


def listed(dataset):
    return list(dataset.as_numpy_iterator())


def ids(dataset):
    return [x["id"].tolist() for x in listed(dataset)]


@pytest.mark.parametrize("block", [64, framing.BLOCK_BYTES])
def test_records_of_any_size_cross_blocks(tmp_path, implementation, monkeypatch, block):
    monkeypatch.setattr(framing, "BLOCK_BYTES", block)
    rng = np.random.default_rng(0)
    sizes = [[1, 200, 1, 57, 1, 56, 55, 3, 129, *rng.integers(1, 90, 40)], [], [56, 56], [5]]
    parts = [[rng.bytes(size) for size in part] for part in sizes]
    assert listed(Dataset(write_parts(tmp_path, *parts))) == [x for part in parts for x in part]


@pytest.mark.quick("native")
def test_every_kind_of_list_is_cast(tmp_path, implementation):
    values = {
        "float": (FLOAT, [1.5, -2.75]),
        "double": (DOUBLE, [0.1, -1e300]),
        "int32": (INT32, [-1, 2**31 - 1]),
        "int64": (INT64, [-(2**63), 2**62 + 1]),
        "bytes": (BYTES, [b"\x01\xff"]),
    }
    loose = {key: (*value, False) for key, value in values.items()}
    write_parts(
        tmp_path, [record(**values, text=(BYTES, [b"a\0"])), record(text=(BYTES, [b""]), **loose)]
    )
    dtypes = {
        "float": tf.int32,
        "double": tf.float64,
        "int32": tf.int64,
        "int64": tf.int64,
        "bytes": tf.half,
    }
    features = {key: Fixed((2,), dtype) for key, dtype in dtypes.items()}
    (batch,) = listed(Dataset(tmp_path, features | {"text": Fixed((), tf.string)}, batch_size=2))
    expected = {key: x for key, (_, x) in values.items()} | {"float": [1, -2], "bytes": [1, -1]}
    assert batch.pop("text").tolist() == [b"a\0", b""]
    assert {key: x.tolist() for key, x in batch.items()} == {k: [x, x] for k, x in expected.items()}
    assert {key: x.dtype for key, x in batch.items()} == dtypes


def test_batches_run_across_files_and_parts_go_by_number(tmp_path):
    write_parts(tmp_path, *(numbered(i) for i in range(11)))
    assert ids(Dataset(tmp_path, ID, batch_size=4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10]]
    whole = Dataset([tmp_path / "part-3", tmp_path], ID, batch_size=5, drop_remainder=True)
    assert ids(whole) == [[3, 0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert whole.element_spec == {"id": tf.TensorSpec([5], tf.int64)}


def test_each_pass_is_shuffled_anew_and_a_seed_fixes_them(tmp_path):
    write_parts(tmp_path, numbered(*range(20)), numbered(*range(20, 40)))
    make = lambda: Dataset(tmp_path, ID, shuffle_buffer_size=16, seed=1)
    first, second = np.reshape(ids(make().repeat(2)), (2, 40)).tolist()
    assert sorted(first) == sorted(second) == list(range(40)) != first != second
    assert ids(make().repeat(2)) == first + second


def test_images_keep_their_size_or_are_padded_or_scaled(tmp_path):
    pictures = [files.picture(4, 6), files.picture(8, 2)]
    write_parts(tmp_path, files.labelled(pictures))
    features = {"encoded": flow.data.ImageFeature(), "label": Fixed((), tf.int32)}
    singles = listed(Dataset(tmp_path, features))
    assert [(x["label"], x["encoded"].tolist()) for x in singles] == [
        (i, x.tolist()) for i, x in enumerate(pictures)
    ]
    padded = np.zeros((2, 8, 6, 3))
    padded[0, :4], padded[1, :, :2] = pictures
    np.testing.assert_array_equal(
        listed(Dataset(tmp_path, features, batch_size=2))[0]["encoded"], padded
    )
    small = {"encoded": flow.data.ImageFeature((2, 2), "BGR")}
    dataset = Dataset(tmp_path, small, batch_size=2, drop_remainder=True)
    assert dataset.element_spec["encoded"].shape == (2, 2, 2, 3)
    means = [x.reshape(2, len(x) // 2, 2, -1, 3).mean((1, 3))[..., ::-1] for x in pictures]
    np.testing.assert_allclose(listed(dataset)[0]["encoded"], means, atol=0.501)


def test_keras_trains_on_it(tmp_path):
    write_parts(tmp_path, numbered(1, 2, 3, 4))
    features = {"x": Fixed((2,), tf.float32), "id": Fixed((1,), tf.float32)}
    dataset = Dataset(tmp_path, features, batch_size=2).map(lambda x: (x["x"], x["id"]))
    model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(tf.keras.optimizers.SGD(0.0), "mse")
    assert model.fit(dataset, verbose=0).history["loss"] == [7.5]


def test_a_bad_length_names_its_record_and_ends_only_its_file(tmp_path, implementation):
    good = framed(b"one", b"two")
    tails = {
        b"\x05\0\0": "the file is truncated, within the length of the record",
        framed(b"three")[:-1]: "its length is given as 5 but 4 bytes remain",
        struct.pack("<q", 0) + good: "its length is given as 0: the file is damaged",
        struct.pack("<q", -7) + good: "its length is given as -7: the file is damaged",
        struct.pack("<q", 2**62)
        + good: f"its length is given as {2**62}, past the limit of 20 bytes",
        framed(bytes(21)): "its length is given as 21, past the limit of 20 bytes",
    }
    for index, tail in enumerate(tails):
        (tmp_path / f"part-{index}").write_bytes(good + tail)
    records = iter(Dataset(tmp_path, batch_size=1, max_record_bytes=20))
    for index, complaint in enumerate(tails.values()):
        assert [next(records).numpy().tolist() for _ in range(2)] == [[b"one"], [b"two"]]
        message = f"{tmp_path}/part-{index}, record 2 (byte 22): {complaint}"
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            next(records)
    assert not list(records)


def test_a_bad_feature_names_its_record(tmp_path, implementation):
    bad = {
        record(other=(INT64, [1])): "is missing",
        record(id=(INT64, [1, 2])): "has 2 values, but shape () takes 1",
        record(id=(BYTES, [b"a", b"b"])): "must hold 1 string, got 2",
        files.field(1, files.field(1, b"id")): "holds no list",
        record(id=(INT64, [1]))[:-1]: "cannot be read, because the record is not an OFRecord",
    }
    write_parts(tmp_path, *([*numbered(0), x] for x in bad))
    batches = iter(Dataset(tmp_path, ID, batch_size=2))
    for index, complaint in enumerate(bad.values()):
        message = f"part-{index}, record 1: the feature `id` {complaint}"
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            next(batches)
        assert next(batches)["id"].numpy().tolist() == [0]


def test_a_corrupt_image_names_its_record(tmp_path):
    png, jpeg = (files.encoded(files.picture(40, 40), kind) for kind in ("PNG", "JPEG"))
    batches = [[png, png[:200]], [jpeg[:-300], jpeg], [b"", b"text"], [png, jpeg]]
    write_parts(tmp_path, [record(image=(BYTES, [x])) for batch in batches for x in batch])
    results = iter(Dataset(tmp_path, {"image": flow.data.ImageFeature(4)}, batch_size=2))
    for number, is_followed_by_one in {1: True, 2: True, 4: False, 5: False}.items():
        message = f"part-0, record {number}: the feature `image` is not a whole JPEG"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            next(results)
        assert not is_followed_by_one or next(results)["image"].shape == (1, 4, 4, 3)
    assert next(results)["image"].shape == (2, 4, 4, 3)


def test_a_file_that_shrinks_or_vanishes_is_an_error_and_no_hang(tmp_path, implementation):
    dataset = Dataset(write_parts(tmp_path, numbered(1, 2), numbered(3)), batch_size=1)
    (tmp_path / "part-0").write_bytes(framed(*numbered(1)))
    with pytest.raises(tf.errors.OpError, match="part-0"):
        listed(dataset)
    (tmp_path / "part-0").unlink()
    assert [x[0] for x in listed(dataset.ignore_errors())] == numbered(3)


def test_other_file_systems_are_read_and_written():
    tf.io.gfile.makedirs("ram://records")
    with flow.data.OFRecordWriter("ram://records/part-0") as writer:
        writer.write(b"one")
    assert listed(Dataset("ram://records")) == [b"one"]
    tf.io.gfile.rmtree("ram://records")


def test_missing_files_say_what_was_expected_and_found(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"expected nowhere in .* but found nothing"):
        Dataset(tmp_path / "nowhere")
    write_parts(tmp_path, *[numbered(0)] * 3, name="part-{:05}")
    (tmp_path / "part-00001").unlink()
    message = (
        "expected part-00000 to part-00002 .* part-00001 is missing: found part-00000, part-00002"
    )
    with pytest.raises(FileNotFoundError, match=message):
        Dataset(tmp_path)


@pytest.mark.parametrize(
    "settings, complaint",
    [
        ({"features": {}}, "features must be a dict"),
        ({"features": {"x": tf.io.VarLenFeature(tf.int64)}}, "must be an ImageFeature, or"),
        ({"features": {"x": Fixed((), tf.int64, 3)}}, "no default_value"),
        ({"features": {"x": Fixed((2,), tf.string)}}, r"must have shape \(\)"),
        ({"batch_size": 0}, "batch_size must be at least 1, got 0"),
    ],
)
def test_bad_arguments_are_named(tmp_path, settings, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Dataset(write_parts(tmp_path, numbered(0)), **settings)


def test_every_legal_encoding_of_a_feature_is_read(tmp_path, implementation):
    field, feature = files.field, files.feature
    key, wanted = field(1, b"x"), feature(INT64, [1, 2, 3])

    def entry(value):
        return field(1, key + field(2, value))

    encodings = {
        "unpacked": entry(feature(INT64, [1, 2, 3], packed=False)),
        "packed in part": entry(field(INT64, field(1, b"\1", wire=0) + field(1, b"\2\3"))),
        "an empty pack at the end": entry(field(INT64, field(1, b"\1\2\3") + field(1, b""))),
        "the value before its key": field(1, field(2, wanted) + key),
        "a repeated key": record(x=(FLOAT, [9]), y=(INT32, [8])) + entry(wanted),
        "a later list of another kind": entry(feature(INT64, [9]) + feature(FLOAT, [1, 2, 3])),
    }
    write_parts(tmp_path, encodings.values())
    for name, encoding in encodings.items():
        parsed = record_pb2.OFRecord.FromString(encoding).feature["x"]
        assert getattr(parsed, parsed.WhichOneof("kind")).value == [1, 2, 3], name
    (batch,) = listed(Dataset(tmp_path, {"x": Fixed((3,), tf.int64)}, batch_size=len(encodings)))
    assert batch["x"].tolist() == [[1, 2, 3]] * len(encodings)
