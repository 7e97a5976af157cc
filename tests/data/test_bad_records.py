"""A bad record costs that record, a huge image is refused unread, and a manifest is believed."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tests.data import files
from tests.data.files import BYTES, INT64, framed, numbered, record, write_parts
from tests.data.test_dataset import ID, Dataset, ids, listed
from tests.data.test_readers import id_job, job_of
from tf_flowext._src.data import image_sizes, pixels

PACKED = Path(__file__).parents[1] / "stored" / "packed-1"


@pytest.mark.quick("8-True-None")
@pytest.mark.parametrize("shuffle", [None, 16])
@pytest.mark.parametrize("size, drops", [(None, False), (8, False), (8, True)])
def test_ignore_errors_drops_only_the_bad_records(tmp_path, size, drops, shuffle):
    bad = {*np.random.default_rng(0).integers(150, size=9).tolist(), *range(16, 24), 0, 149}
    records = [b"\xff" if i in bad else numbered(i)[0] for i in range(150)]
    write_parts(tmp_path, records[:70], records[70:])
    with (tmp_path / "part-0").open("ab") as file:
        file.write(framed(b"cut")[:-1])
    settings = {"batch_size": size, "drop_remainder": drops, "shuffle_buffer_size": shuffle}
    batches = ids(Dataset(tmp_path, ID, **settings).ignore_errors())
    found, good = np.hstack(batches).tolist(), sorted({*range(150)} - bad)
    count = len(good) // size * size if drops else len(good)
    assert len({*found} & {*good}) == len(found) == count and (shuffle or found == good[:count])
    assert not drops or {*map(len, batches)} == {size}
    assert len(listed(Dataset(tmp_path).ignore_errors())) == 150


@pytest.mark.thorough
def test_images_stay_with_their_labels_past_bad_records(tmp_path):
    pictures = [files.picture(side, 9 - side) for side in (8, 1, 2, 7, 3, 4, 5)]
    records = files.labelled(pictures)
    records[0] = record(encoded=(BYTES, [files.encoded(pictures[0])]))
    records[3] = record(encoded=(BYTES, [b"?"]), label=(INT64, [3]))
    features = {"encoded": flow.data.ImageFeature(), "label": tf.io.FixedLenFeature((), tf.int32)}
    dataset = Dataset(write_parts(tmp_path, records), features, batch_size=2, drop_remainder=True)
    assert dataset.element_spec["encoded"].shape.as_list() == [2, None, None, 3]
    batches = listed(dataset.ignore_errors())
    assert [batch["label"].tolist() for batch in batches] == [[1, 2], [4, 5]]
    for batch in batches:
        own = [pictures[label] for label in batch["label"]]
        expected = np.zeros((2, *np.max([x.shape for x in own], 0)))
        for room, picture in zip(expected, own, strict=True):
            room[: picture.shape[0], : picture.shape[1]] = picture
        np.testing.assert_array_equal(batch["encoded"], expected)


def declaring(width, height):
    """A PNG file whose header gives this size, and whose pixels are missing."""
    png = files.encoded(files.picture(1, 1))
    chunk = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png[33:]


def test_each_format_declares_its_size():
    picture = files.picture(259, 300)
    encodings = [files.encoded(picture, kind) for kind in ("JPEG", "PNG", "BMP", "GIF", "WEBP")]
    encodings.append(encodings[2][:22] + struct.pack("<i", -259) + encodings[2][26:])
    encodings += [files.encoded(picture, "WEBP", **x) for x in ({"lossless": 1}, {"xmp": b"x"})]
    for encoded in encodings:
        assert image_sizes.declared(tf.constant(encoded)).numpy().tolist() == [259, 300]
    for unknown in (b"", b"text"):
        assert image_sizes.declared(tf.constant(unknown)).numpy().tolist() == [0, 0]


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    sizes = [(13_000, 13_000), (30_000, 30_001), (2**32 - 1, 2**32 - 1), (8193, 8192)]
    write_parts(tmp_path, [record(x=(BYTES, [declaring(*size)])) for size in sizes])
    results = iter(Dataset(tmp_path, {"x": flow.data.ImageFeature(4)}))
    for number, (width, height) in enumerate(sizes):
        message = f"record {number}: .* {width} x {height} pixels, past the limit of 67,108,864"
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            next(results)


def test_a_gif_whose_frame_outgrows_its_header_is_refused(tmp_path):
    gif = files.encoded(files.picture(6, 6), "GIF")
    write_parts(tmp_path, [record(x=(BYTES, [gif[:6] + struct.pack("<HH", 1, 1) + gif[10:]]))])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 0: .* not a whole"):
        listed(Dataset(tmp_path, {"x": flow.data.ImageFeature(max_num_pixels=30)}))


@pytest.mark.thorough
def test_max_num_pixels_holds(tmp_path, mode):
    jpegs = [files.encoded(files.picture(5, width), "JPEG") for width in (6, 7)]
    write_parts(tmp_path, [record(x=(BYTES, [jpeg])) for jpeg in jpegs])

    def read():
        encoded = flow.data.ofrecord_bytes_decoder(flow.data.ofrecord_reader(tmp_path), "x")
        return flow.data.image_decoder_random_crop_resize(encoded, 2, 2, max_num_pixels=30)

    job = job_of(read)
    assert np.shape(job()) == (1, 2, 2, 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 1: .*7 x 5 .*limit of 30 "):
        job()


def test_bgr_is_swapped_once_the_image_is_small(monkeypatch):
    picture, swap = files.picture(8, 12), pixels.swapped
    monkeypatch.setattr(pixels, "swapped", lambda x: swap(tf.ensure_shape(x, [2, 6, 3])))
    decoded = flow.image.decode(tf.constant([files.encoded(picture)]), flow.float32)
    small, scale, _ = flow.image.resize(flow.image.flip(decoded, 1), (6, 2), dtype=flow.float32)
    means = picture.reshape(2, 4, 6, 2, 3).mean((1, 3))
    np.testing.assert_allclose(small[0], means[:, ::-1, ::-1], atol=1e-3)
    assert scale.numpy().tolist() == [[0.5, 0.25]]
    monkeypatch.undo()
    shifted = flow.image.normalize(decoded, [1], [1, 2, 3])
    values = flow.tensor_buffer_to_tensor(shifted, flow.float32, picture.shape)
    np.testing.assert_array_equal(values[0], picture[..., ::-1].astype(int) - [1, 2, 3])


@pytest.fixture(params=["with sizes", "of the first release"])
def packed(request, tmp_path):
    write_parts(tmp_path, numbered(0, 2, 4), numbered(1, 3))
    facts = {"format": "ofrecord", "version": 1, "parts": 2, "records": 5}
    if request.param == "with sizes":
        facts["bytes"] = [len(framed(*numbered(*part))) for part in ((0, 2, 4), (1, 3))]
    (tmp_path / "manifest.json").write_text(json.dumps(facts))
    return tmp_path


@pytest.mark.quick("with sizes")
def test_the_readers_defaults_take_every_packed_part(packed):
    assert id_job(packed, 6)() == [0, 2, 4, 1, 3, 0]
    with pytest.raises(ValueError, match="in 2 parts, so data_part_num=3 would add part-2"):
        id_job(packed, 1, 3)()


@pytest.mark.quick("with sizes-left1", "of the first release-left0", "of the first release-left1")
@pytest.mark.parametrize("left", [(), (1,), (1, 3, 5)])
def test_a_part_of_another_length_is_named(packed, left):
    (packed / "part-1").write_bytes(framed(*numbered(*left)))
    for read in (lambda: listed(Dataset(packed)), id_job(packed, 7)):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="part-1 was packed"):
            read()


def test_a_part_that_was_not_packed_is_named(tmp_path):
    folder = shutil.copytree(PACKED, tmp_path / "packed")
    shutil.copy(folder / "part-0", folder / "part-2")
    with pytest.raises(ValueError, match="part-2 is not one of the 2 parts"):
        Dataset(folder)


def test_a_part_in_place_of_its_folder_is_named():
    with pytest.raises(FileNotFoundError, match=r"expected part-0 in .*part-1, .* no such folder"):
        id_job(PACKED / "part-1")()
