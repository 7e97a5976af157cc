"""`decode_ofrecord`, against the pixels and numbers that were written."""

import numpy as np
import pytest
import tensorflow as tf

import tf_flowext as flow
from tf_flowext import data

RGB = np.random.default_rng(0).integers(256, size=(16, 4, 6, 3), dtype=np.uint8)
MEAN, STD = (10.0, 20.0, 30.0), (2.0, 4.0, 8.0)


@pytest.fixture
def folder(tmp_path):
    with data.OFRecordWriter(tmp_path / "part-0") as writer:
        for index, image in enumerate(RGB):
            encoded = tf.io.encode_png(image).numpy()
            writer.write({"encoded": encoded, "label": index, "short": [index, 1]})
    return tmp_path


def image_conf(*steps, dtype=flow.float, preprocessors=None):
    return data.BlobConf("encoded", (4, 6, 3), dtype, data.ImageCodec(steps), preprocessors)


def test_each_conf_gives_its_blob(folder):
    to_rgb, mirror = data.ImagePreprocessor("bgr2rgb"), data.ImagePreprocessor("Mirror")
    confs = [
        data.BlobConf("label", (), flow.int32, data.RawCodec()),
        data.BlobConf("short", (3,), flow.float, data.RawCodec(auto_zero_padding=True)),
        image_conf(dtype=flow.uint8),
        image_conf(to_rgb, preprocessors=[data.NormByChannelPreprocessor(MEAN, STD, "NCHW")]),
        image_conf(to_rgb, mirror),
        image_conf(to_rgb, data.ImageResizePreprocessor(width=3, height=2)),
    ]
    tf.random.set_seed(0)

    @flow.global_function()
    def job() -> flow.typing.Bundle[flow.typing.Numpy]:
        return data.decode_ofrecord(folder, confs, batch_size=16)

    labels, short, bgr, normal, mirrored, small = job()
    assert labels.tolist() == list(range(16))
    assert short.tolist() == [[index, 1, 0] for index in range(16)]
    np.testing.assert_array_equal(bgr, RGB[..., ::-1], strict=True)
    np.testing.assert_allclose(normal, ((RGB - MEAN) / STD).transpose(0, 3, 1, 2), atol=1e-5)
    kept, flipped = ((mirrored == x).all((1, 2, 3)) for x in (RGB, RGB[:, :, ::-1]))
    assert (kept | flipped).all() and kept.any() and flipped.any()
    np.testing.assert_allclose(small, RGB.reshape(16, 2, 2, 3, 2, 3).mean((2, 4)), atol=0.51)


def test_the_loader_shuffles(folder):
    @flow.global_function()
    def job() -> flow.typing.Numpy:
        records = data.ofrecord_loader(folder, 64, shuffle=True, shuffle_buffer_size=8)
        return data.ofrecord_raw_decoder(records, "label", (), flow.int32)

    labels = job().tolist()
    assert {*labels} == {*range(16)} and labels != [*range(16)] * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.ImagePreprocessor("crop"), "must be one of 'bgr2rgb', 'mirror', got 'crop'"),
        (lambda: data.ImageCodec(["mirror"]), "must be a list of ImagePreprocessor"),
        (lambda: data.BlobConf("x", (), flow.float, None), "codec must be an ImageCodec"),
        (lambda: data.BlobConf("x", (4,), flow.float, data.ImageCodec()), r"got \(4,\)"),
        (lambda: data.NormByChannelPreprocessor(MEAN, STD, "last"), "got 'last'"),
        (lambda: data.decode_ofrecord(".", ["label"]), "blobs must be a list of BlobConf"),
    ],
)
def test_a_bad_conf_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
