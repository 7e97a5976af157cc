"""RecordIO files in every layout, and damaged ones."""

import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.datasets.recordio_files import MAGIC, content, framed, with_header, write
from tf_flowext._src.data import faults
from tf_flowext._src.datasets import ranges, recordio, recordio_index, recordio_records
from tf_flowext._src.datasets.recordio import RecordIO

LABELS = [3, 3, 3, 7, 7, 20, 21, 21]
IMAGES = [
    b"first",
    b"abcd" + MAGIC + b"cut once",
    MAGIC + MAGIC + b"1234" + MAGIC,
    b"x" + MAGIC + b"is not aligned",
    b"ends in zeros\0\0\0",
    b"z",
    bytes(range(256)) * 3,
    b"last" + MAGIC + b"!",
]
PAIRS = list(zip(LABELS, IMAGES, strict=True))
LAYOUTS = {
    "header": with_header(LABELS, IMAGES),
    "header last, vectors": with_header(LABELS, IMAGES, header_last=True, vectors=True),
    "plain": [(key, content(*pair)) for key, pair in enumerate(PAIRS)],
    "two labels": [(key, content([label, 9], x)) for key, (label, x) in enumerate(PAIRS)],
    "five labels": [(key, content([label, *[0.5] * 4], x)) for key, (label, x) in enumerate(PAIRS)],
    "shuffled keys": [(key * 5 % 8, content(*pair)) for key, pair in enumerate(PAIRS)],
    "cut in the header": [(key, content(*pair, 0xCED7230A)) for key, pair in enumerate(PAIRS)],
}


def everything(source):
    images = source.read(tf.range(len(source.labels), dtype=tf.int64)).numpy().tolist()
    return [(int(source.names[label]), x) for label, x in zip(source.labels, images, strict=True)]


def in_a_pipeline(source, order):
    batches = tf.data.Dataset.from_tensor_slices(np.int64(order)).batch(3).map(source.read)
    return [image for batch in batches.as_numpy_iterator() for image in batch]


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr("absl.logging.warning", lambda _, message: said.append(message))
    return said


@pytest.fixture
def as_if_large(monkeypatch):
    """Turns the shortcuts on, and collects the offsets of the heads that are read."""
    read, heads = set(), recordio_records.RecordFile.heads
    monkeypatch.setattr(recordio_index, "MANY_RECORDS", 0)
    monkeypatch.setattr(recordio_index, "_SAMPLE", 8)
    monkeypatch.setattr(
        recordio_records.RecordFile,
        "heads",
        lambda file, starts: read.update(starts.tolist()) or heads(file, starts),
    )
    return read


@pytest.mark.parametrize("index", [True, False], ids=["idx", "scanned"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_exactly(tmp_path, layout, index):
    write(tmp_path, LAYOUTS[layout], index)
    source = RecordIO(tmp_path)
    assert everything(source) == PAIRS
    assert source.labels.dtype == np.int32
    assert source.labels.tolist() == [0, 0, 0, 1, 1, 2, 3, 3]
    assert list(source.names) == ["3", "7", "20", "21"]


def test_the_files_of_mxnet_s_own_writer_read_exactly():
    """MXNet 1.9.1's `MXIndexedRecordIO` wrote `PAIRS` there, with a header record."""
    assert everything(RecordIO(Path(__file__).with_name("mxnet"))) == PAIRS


def test_a_pipeline_reads_in_any_order(tmp_path, implementation):
    write(tmp_path, LAYOUTS["header"])
    order = [7, 0, 2, 5, 4, 3, 1, 1, 6, 2]
    assert in_a_pipeline(RecordIO(tmp_path), order) == [IMAGES[index] for index in order]


def test_ranges_stop_at_the_end_of_their_files(tmp_path, implementation):
    a, b = str(tmp_path / "a"), str(tmp_path / "é")
    (tmp_path / "a").write_bytes(b"012\0\0")
    (tmp_path / "é").write_bytes(b"abcdef")
    found = ranges.read([a, b, b, a, a], [1, 4, 0, 2**62, 0], [4, 2**62, 0, 1, 1])
    assert found.numpy().tolist() == [b"12\0\0", b"ef", b"", b"", b"0"]
    assert ranges.read(b, [1, 0], [2, 1]).numpy().tolist() == [b"bc", b"a"]
    assert ranges.read(a, [], []).shape == (0,)
    with pytest.raises(tf.errors.FailedPreconditionError, match="cannot read .*gone: No such file"):
        ranges.read(str(tmp_path / "gone"), [0], [1])


def test_a_scan_joins_its_stretches(tmp_path, monkeypatch):
    monkeypatch.setattr(recordio_index, "_SCAN_BYTES", 52)
    write(tmp_path, LAYOUTS["header"], index=False)
    assert everything(RecordIO(tmp_path)) == PAIRS


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: "\r\n".join(lines) + "\r\n",
        lambda lines: "\ufeff" + "\n\n".join(lines).replace("\t", "  "),
        lambda lines: "\n".join(sorted(lines)),
    ],
    ids=["crlf", "bom and blanks", "sorted"],
)
def test_an_index_may_be_saved_again(tmp_path, save):
    write(tmp_path, LAYOUTS["header"])
    index = tmp_path / "train.idx"
    index.write_bytes(save(index.read_text().splitlines()).encode())
    assert everything(RecordIO(tmp_path)) == PAIRS


def test_offsets_and_keys_pass_32_bits(tmp_path, implementation):
    offsets = write(tmp_path, LAYOUTS["plain"][:1]) | {2**40: 2**32 + 4}
    patch(tmp_path / "train.rec", 2**32 + 4, framed(content(5, IMAGES[1])))
    (tmp_path / "train.idx").write_text("".join(f"{k}\t{at}\n" for k, at in offsets.items()))
    source = RecordIO(tmp_path)
    assert everything(source) == [(3, IMAGES[0]), (5, IMAGES[1])]
    assert source.describe(1) == f"{tmp_path}/train.rec, record {2**40} (byte {2**32 + 4})"
    (tmp_path / "train.rec").unlink()


def test_an_empty_image_is_left_to_the_decoder_to_count(tmp_path):
    offsets = write(tmp_path, with_header([0, 0, 1], [b"a", b"", b"c"]))
    source = RecordIO(tmp_path)
    assert everything(source) == [(0, b"a"), (0, b""), (1, b"c")]
    assert source.describe(1).endswith(f"train.rec, record 2 (byte {offsets[2]})")


def test_labels_may_be_negative_or_huge(tmp_path, warnings):
    write(tmp_path, enumerate(content(label, b"x") for label in (2**30, -1, 2**30)))
    source = RecordIO(tmp_path)
    assert (source.labels.tolist(), source.names[:]) == ([1, 0, 1], ["-1", str(2**30)])
    assert "has labels above 16777216" in warnings[0]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("label", [0.5, float("nan"), float("inf")])
def test_a_label_must_be_whole(tmp_path, label, index):
    write(tmp_path, enumerate([content(1, b"1234"), content(label, b"x")]), index)
    with pytest.raises(ValueError, match=rf"record 1 \(byte 36\): .* whole number, got {label}"):
        RecordIO(tmp_path)


def test_a_large_sorted_set_is_read_at_the_ends_of_its_identities(tmp_path, as_if_large):
    labels = np.repeat([4, 0, 9, 5], 50).tolist()
    offsets = write(tmp_path, with_header(labels, [b"x"] * 200))
    assert everything(RecordIO(tmp_path)) == [(label, b"x") for label in labels]
    assert len(as_if_large) <= 5 + 8 + 8

    # Bounds that are off, as float32 makes them, change no label.
    patch(tmp_path / "train.rec", offsets[202] + 32, struct.pack("<2f", 52, 99))
    patch(tmp_path / "train.rec", offsets[203] + 32, struct.pack("<2f", 99, 151))
    assert everything(RecordIO(tmp_path)) == [(label, b"x") for label in labels]


def test_a_label_that_a_shortcut_missed_is_named_when_read(tmp_path, as_if_large):
    offsets = write(tmp_path, with_header([1] * 100, [b"x"] * 100))
    RecordIO(tmp_path)
    key = min(key for key, offset in offsets.items() if offset not in as_if_large)
    patch(tmp_path / "train.rec", offsets[key] + 12, struct.pack("<f", 6))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"record {key} .* label is 6, not 1"):
        everything(RecordIO(tmp_path))
    (tmp_path / "train.idx").unlink()
    assert everything(RecordIO(tmp_path))[key - 1] == (6, b"x")


@pytest.mark.parametrize("state", ["same", "longer", "stale", "shorter", "garbage"])
def test_a_large_set_takes_its_labels_from_a_list_that_is_right(tmp_path, as_if_large, state):
    keys = np.random.default_rng(0).permutation(100).tolist()
    write(tmp_path, [(key, content(key // 7, b"x")) for key in keys])
    listed = {"longer": range(110), "shorter": range(99)}.get(state, keys)
    lines = [f"{key}\t{key // 7 + (state == 'stale'):f}\ta b/{key}.jpg\n" for key in listed]
    (tmp_path / "train.lst").write_text("?" if state == "garbage" else "".join(lines))
    assert everything(RecordIO(tmp_path)) == [(key // 7, b"x") for key in keys]
    # The sample, key 0 and the last record.
    assert (len(as_if_large) <= 8 + 2) == (state in ("same", "longer"))


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(("key", "kept"), [(6, 3), (6, 30), (6, 100), (2, 40), (2, 44)])
def test_a_truncated_file_names_the_record(tmp_path, index, key, kept):
    offsets = write(tmp_path, LAYOUTS["plain"], index)
    os.truncate(tmp_path / "train.rec", offsets[key] + kept)
    with pytest.raises(
        ValueError, match=rf"train.rec, record {key} \(byte {offsets[key]}\).*trunc"
    ):
        RecordIO(tmp_path)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda at: at | {4: at[4] + 4}, r"rec, record 4 .*: no record starts there"),
        (lambda at: at | {4: at[4] + 1}, r"rec, record 4 .*: no record starts there"),
        (lambda at: at | {4: 10**12}, r"rec, record 4 \(byte 10+\): the file ends before it"),
        (lambda at: at | {4: at[1]}, r"rec, record 1 .*: train.idx gives record 4 this offset too"),
        (lambda at: at | {"04": at[5] + 4}, r"rec, record 4 .*: train.idx lists this key twice"),
        (
            lambda at: at | {4: -4},
            r"idx, line 4: expected a key, a tab and an offset, got '4\\t-4'",
        ),
        (lambda at: at | {4: 1.5}, r"idx, line 4: expected"),
        (lambda at: at | {4: "8\t8"}, r"idx, line 4: expected"),
        (lambda at: at | {4: ""}, r"idx, line 4: expected"),
        (lambda at: {k: at[k] for k in at if k != 5}, r"counts 8 images, but .* lacks record 5"),
        (
            lambda at: {k: at[k] for k in (1, 2, 3)},
            r"record 3 .* follow it: the index is cut short",
        ),
        (lambda at: {}, r"train.idx lists no records"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, change, text):
    offsets = change(write(tmp_path, LAYOUTS["header"]))
    (tmp_path / "train.idx").write_text("".join(f"{k}\t{at}\n" for k, at in offsets.items()))
    with pytest.raises(ValueError, match=text):
        RecordIO(tmp_path)


def test_damage_after_opening_names_the_record(tmp_path):
    offsets = write(tmp_path, LAYOUTS["shuffled keys"])
    source = RecordIO(tmp_path)
    os.truncate(tmp_path / "train.rec", offsets[6] + 100)
    patch(tmp_path / "train.rec", offsets[4], b"oops")
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        in_a_pipeline(source, [0, 4])
    assert faults.cause(caught.value).startswith(f"{source.describe(4)}: no record starts there")
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 6 .* the file is truncated"):
        source.read([6])


@pytest.mark.parametrize("index", [True, False])
def test_a_record_past_the_limit_is_refused_by_its_length(tmp_path, index):
    write(tmp_path, LAYOUTS["plain"][:1], index)
    patch(tmp_path / "train.rec", 4, struct.pack("<I", 2**29 - 4))
    os.truncate(tmp_path / "train.rec", 2**29 + 4)
    with pytest.raises(ValueError, match="record 0 .* more than the limit of 67108864 bytes"):
        RecordIO(tmp_path)


def test_the_limit_counts_all_the_parts_of_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(recordio_records, "MAX_RECORD_BYTES", 100)
    write(tmp_path, [(0, content(0, (bytes(40) + MAGIC) * 3))])
    with pytest.raises(ValueError, match="record 0 .* more than the limit"):
        RecordIO(tmp_path)


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"", "holds no images"),
        (framed(content([1, 1])), "holds no images"),
        (b"GIF89a" * 9, "is not a RecordIO file"),
        (framed(b"text"), "record 0 .* too short for its labels"),
        (framed(content(0, b"x")) + bytes(16), r"record 1 \(byte 36\): no record starts there"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, data, text):
    (tmp_path / "other.rec").write_bytes(data)
    with pytest.raises(ValueError, match=f"other.rec.*{text}"):
        RecordIO(tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("4,112,112", []),
        ("4,112,112\n9\nshuffled 2020", ["9 images"]),
        ("5,1,1\r\n8", ["5 classes"]),
    ],
)
def test_a_property_file_that_disagrees_is_mentioned(tmp_path, warnings, text, said):
    write(tmp_path, LAYOUTS["plain"], index=False)
    (tmp_path / "property").write_text(text)
    assert everything(RecordIO(tmp_path)) == PAIRS
    assert re.findall(r"counts (\d+ \w+)", " ".join(warnings)) == said


def test_find_takes_a_file_or_a_folder(tmp_path):
    assert recordio.find(tmp_path) is None
    assert recordio.find(tmp_path / "list.txt") is None
    with pytest.raises(FileNotFoundError, match="no RecordIO file at"):
        RecordIO(tmp_path)
    for name in ("a.rec", "._a.rec"):
        (tmp_path / name).touch()
    assert recordio.find(tmp_path) == recordio.find(str(tmp_path / "a.rec")) == tmp_path / "a.rec"
    (tmp_path / "b.rec").touch()
    with pytest.raises(ValueError, match="name one: a.rec, b.rec"):
        recordio.find(tmp_path)
    (tmp_path / "train.rec").touch()
    assert recordio.find(tmp_path) == tmp_path / "train.rec"


@pytest.mark.parametrize("shortcuts", [False, True])
def test_random_damage_is_refused_or_costs_only_what_it_touched(
    tmp_path, monkeypatch, thorough, shortcuts
):
    if shortcuts:
        monkeypatch.setattr(recordio_index, "MANY_RECORDS", 0)
    random, outcomes = np.random.default_rng(int(shortcuts)), set()
    for turn in range(400 if thorough else 20):
        (tmp_path / "train.idx").unlink(missing_ok=True)
        offsets = write(tmp_path, LAYOUTS["header"], index=turn % 4 > 0)
        path = tmp_path / ("train.idx" if turn % 4 == 1 else "train.rec")
        data = bytearray(path.read_bytes())
        near_a_start = random.choice(list(offsets.values())) + random.integers(48)
        data[near_a_start % len(data)] ^= 1 << random.integers(8)
        path.write_bytes(data[: random.integers(len(data))] if turn % 5 == 0 else data)
        try:
            found = everything(RecordIO(tmp_path))
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            assert str(tmp_path) in str(error)
            outcomes.add("refused")
        else:
            # The format has no checksum, so one record can change unnoticed.
            assert len(set(found) - set(PAIRS)) <= 1
            outcomes.add("read")
    assert outcomes == {"refused", "read"}
