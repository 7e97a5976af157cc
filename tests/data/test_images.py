"""The image ops, against NumPy and Pillow."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tf_flowext as flow
from tests.data import files
from tests.ops.jobs import job_of

PICTURES = [files.picture(8, 12), files.picture(12, 6), files.picture(6, 6)]


def read(folder, pictures, function, calls=1):
    """The results of a job that applies `function` to a reader's RGB images and labels."""
    files.write_parts(folder, files.labelled(pictures))

    @flow.global_function()
    def job() -> flow.typing.Bundle[flow.typing.ListNumpy]:
        reader = flow.data.ofrecord_image_classification_reader
        return function(*reader(folder, "encoded", "label", len(pictures), color_space="RGB"))

    results = [[x[0] for x in job()] for _ in range(calls)]
    return results if calls > 1 else results[0]


def padded(pictures, height, width):
    return [np.pad(x, [(0, height - len(x)), (0, width - x.shape[1]), (0, 0)]) for x in pictures]


def weights(kind, given, size):
    """The matrix that resizes one axis, by OpenCV's definitions."""
    matrix, scale = np.zeros((size, given)), given / size
    for i in range(size):
        center = (i + 0.5) * scale - 0.5
        for j in range(-2, given + 2):
            d = abs(j - center)
            cubic = (
                1.25 * d**3 - 2.25 * d**2 + 1 if d < 1 else -0.75 * (d - 1) * (d - 2) ** 2 * (d < 2)
            )
            matrix[i, np.clip(j, 0, given - 1)] += {
                "nearest_neighbor": j == i * given // size,
                "bilinear": max(1 - d, 0),
                "bicubic": cubic,
                "area": max(min(j + 1, (i + 1) * scale) - max(j, i * scale), 0) / scale,
            }[kind]
    return matrix


def resized(x, height, width, kind="auto"):
    if kind == "auto":
        kind = "bilinear" if height * width >= x[..., 0].size else "area"
    rows, columns = weights(kind, len(x), height), weights(kind, x.shape[1], width)
    return np.einsum("ih,jw,hwc->ijc", rows, columns, x)


@pytest.mark.parametrize("kind", ["auto", "bilinear", "nearest_neighbor", "bicubic", "area"])
def test_resize(tmp_path, kind):
    def function(images, _):
        result, scale, size = flow.image.Resize(images, (9, 5), interpolation_type=kind)
        assert result.shape == (3, 5, 9, 3) and result.dtype == flow.uint8 and size is None
        return result, scale

    result, scale = read(tmp_path, PICTURES, function)
    expected = [resized(x, 5, 9, kind).clip(0, 255) for x in PICTURES]
    np.testing.assert_allclose(result, expected, atol=0.501)
    np.testing.assert_allclose(scale, [(9 / 12, 5 / 8), (9 / 6, 5 / 12), (9 / 6, 5 / 6)], rtol=1e-6)


@pytest.mark.parametrize(
    "settings, sizes",
    [
        ({"max_size": 7}, [(6, 4), (4, 7), (4, 4)]),
        ({"resize_side": "longer", "min_size": 3}, [(4, 3), (3, 6), (4, 4)]),
    ],
)
def test_target_resize_and_batch_align(tmp_path, settings, sizes):
    def function(images, _):
        images, size, scale = flow.image_target_resize(images, 4, **settings)
        batch = flow.image_batch_align(images, (15, 16, 3), flow.float, 4)
        assert batch.is_dynamic and batch.shape == (3, 16, 16, 3)
        return batch, size, scale

    batch, size, scale = read(tmp_path, PICTURES, function)
    assert size.tolist() == [list(x) for x in sizes]
    np.testing.assert_allclose(scale, size / [x.shape[1::-1] for x in PICTURES], rtol=1e-6)
    expected = [resized(x, h, w) for x, (w, h) in zip(PICTURES, sizes, strict=True)]
    np.testing.assert_allclose(
        batch, padded(expected, 8, 8 if "max_size" in settings else 4), atol=0.501
    )


@pytest.mark.quick("lazy-2", "eager-1")
@pytest.mark.parametrize("devices", [1, 2])
def test_crop_mirror_normalize_and_flip_follow_their_flags(tmp_path, mode, devices):
    flow.config.cpu_device_num(devices)
    mean, std = [1, 2, 3], [2]

    def function(images, labels):
        coins = flow.random.coin_flip(3, seed=3)
        window = {"crop_h": 5, "crop_w": 3, "crop_pos_y": 1, "mean": mean, "std": std}
        flipped = flow.image_flip(images, flow.gather(tf.constant([17, 1, 16]), labels))
        return (
            flow.image.CropMirrorNormalize(images, coins, "RGB", **window),
            coins,
            flow.image.batch_align(flipped, (12, 12, 3), flow.uint8, 1),
        )

    for result, coins, flipped in read(tmp_path, PICTURES, function, calls=2):
        for x, coin, actual in zip(PICTURES, coins, result, strict=True):
            window = x[-5:, (x.shape[1] - 3) // 2 :][:, :3][:, :: -1 if coin else 1]
            np.testing.assert_allclose(actual, ((window - np.float32(mean)) / 2).transpose(2, 0, 1))
        expected = [np.flip(x, axes) for x, axes in zip(PICTURES, [(0, 1), 1, 0], strict=True)]
        np.testing.assert_array_equal(flipped, padded(expected, 12, 12))


def test_the_older_spellings_and_dense_input():
    x = np.stack([files.picture(6, 6, seed) for seed in range(2)])
    small = flow.image_resize(x, color_space="RGB", resize_x=3, resize_y=2, interp_type="NN")
    np.testing.assert_array_equal(small, x[:, ::3, ::2])
    shorter = flow.image.resize(x, resize_shorter=3, interp_type="NN")
    np.testing.assert_array_equal(
        flow.tensor_buffer_to_tensor(shorter, tf.uint8, (3, 3, 3)), x[:, ::2, ::2]
    )
    result = flow.image.crop_mirror_normalize(x, [1, 0], output_layout="NHWC", crop_h=2, crop_w=4)
    np.testing.assert_array_equal(result, [x[0, 2:4, 4:0:-1], x[1, 2:4, 1:5]])


@pytest.mark.parametrize("space", ["BGR", "GRAY"])
def test_decode_agrees_with_pillow_and_normalizes(space):
    smooth = np.asarray(Image.fromarray(files.picture(2, 2)).resize((16, 8)))
    encoded = [files.encoded(smooth, kind) for kind in ("JPEG", "PNG", "BMP", "GIF")]
    encoded += [files.encoded(smooth[..., 0]), files.encoded(np.dstack([smooth, smooth[..., 0]]))]
    opened = [Image.open(io.BytesIO(x)).convert("L" if space == "GRAY" else "RGB") for x in encoded]
    expected = np.stack([np.atleast_3d(x)[..., ::-1] for x in opened])
    images = flow.image_normalize(flow.image_decode(encoded, flow.float, space), [4], [10])
    result = flow.tensor_buffer_to_tensor(images, flow.float, expected.shape[1:])
    np.testing.assert_allclose(result * 4 + 10, expected, atol=1)


def test_decode_takes_vectors_of_bytes():
    data = np.frombuffer(files.encoded(PICTURES[0]) + bytes(5), np.int8)[None]

    def function(x):
        images = flow.image.decode(flow.tensor_to_tensor_buffer(x, 1), color_space="RGB")
        return flow.tensor_buffer_to_tensor(flow.image.flip(images, 16), flow.uint8, (8, 12, 3))

    result = job_of(function, data, kind="predict")(data).get().numpy()
    np.testing.assert_array_equal(result, [PICTURES[0][::-1]])


def grid(height, width):
    """An image whose pixels hold their row, their column and 1."""
    return np.dstack([*np.indices((height, width)), np.ones((height, width))]).astype(np.uint8)


def windows(batch):
    """The top, left, height and width of each padded window of a `grid`."""
    found = [(*x[0, 0, :2].tolist(), int(x[:, 0, 2].sum()), int(x[0, :, 2].sum())) for x in batch]
    for x, (top, left, height, width) in zip(batch, found, strict=True):
        np.testing.assert_array_equal(
            x[:height, :width], grid(99, 99)[top:, left:][:height, :width]
        )
    return found


def test_random_crops_keep_their_bounds_and_differ(tmp_path):
    files.write_parts(tmp_path, files.labelled([grid(60, 80)] * 99 + [grid(4, 80)]))

    @flow.global_function()
    def job() -> flow.typing.ListNumpy:
        records = flow.data.ofrecord_reader(tmp_path, 100)
        crop = flow.data.OFRecordImageDecoderRandomCrop
        images = crop(records, "encoded", "RGB", 10, 1, [0.2, 0.5], [0.5, 2])
        return flow.image.batch_align(images, (60, 80, 3), flow.uint8, 1)

    first, second = windows(job()[0]), windows(job()[0])
    assert len({*first, *second}) > 190 and first[-1][2:] == (4, 8)
    top, left, height, width = np.transpose(first[:-1] + second[:-1])
    share, ratio = height * width / 4800, width / height
    assert 0.19 < share.min() < 0.23 and 0.47 < share.max() < 0.52
    assert 0.5 <= ratio.min() < 0.6 and 1.8 < ratio.max() <= 2
    assert (top.min(), left.min(), max(top + height), max(left + width)) == (0, 0, 60, 80)


def test_a_seeded_crop_of_a_blob_is_the_same_on_any_devices():
    x = np.stack([grid(20, 30)] * 4)

    def crops(devices):
        flow.clear_default_session()
        flow.config.cpu_device_num(devices)
        function = lambda x: flow.image_resize(flow.image_random_crop(x, seed=2), (3, 3))[0]
        job = job_of(function, x, kind="predict")
        return np.concatenate([job(x).get().numpy() for _ in range(2)])

    result = crops(1)
    np.testing.assert_array_equal(crops(2), result)
    assert len(np.unique(result, axis=0)) == 8


def test_decode_crop_and_resize_at_once_gives_rgb():
    encoded = [files.encoded(PICTURES[2])]
    whole = {"random_area": (1, 1), "random_aspect_ratio": (1, 1)}
    result = flow.data.ImageDecoderRandomCropResize(encoded, 4, 9, **whole)
    np.testing.assert_allclose(result, [resized(PICTURES[2], 9, 4, "bilinear")], atol=0.501)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_tensor_goes_through_a_buffer(dynamic):
    x = np.arange(48.0).reshape(2, 3, 2, 4)

    def function(x):
        buffer = flow.tensor_to_tensor_buffer(x, 2)
        assert buffer.shape == (2, 3)
        return flow.tensor_buffer_to_tensor(buffer, flow.double, (2, 4))

    result = job_of(function, x, kind="predict", dynamic=dynamic)([x] if dynamic else x).get()
    np.testing.assert_array_equal(result.numpy_list()[0], x)


@pytest.mark.parametrize(
    "function, complaint",
    [
        (
            lambda x: flow.image.crop_mirror_normalize(x, crop_h=7, crop_w=6),
            r"record 2: each image must have room for the window \(7, 6\), got shape \(6, 6, 3\)",
        ),
        (
            lambda x: flow.image.batch_align(x, (8, 12, 3), flow.uint8, 1),
            "is too small for a batch",
        ),
        (lambda x: flow.image.resize(flow.image.flip(x, [0, 2, 0]), (1, 1))[0], "16 or 17, got 2"),
    ],
)
def test_an_image_that_does_not_fit_is_an_error(tmp_path, function, complaint):
    with pytest.raises(tf.errors.InvalidArgumentError, match=complaint):
        read(tmp_path, PICTURES, lambda images, _: [function(images)])


@pytest.mark.parametrize(
    "function, complaint",
    [
        (lambda x: flow.image.resize(x, 4), r"must be \(width, height\), got 4"),
        (lambda x: flow.image.resize(x, (4, 4), channels=1), "have 3 channels, got channels=1"),
        (lambda x: flow.image.target_resize(x, 4, max_size=3), "max_size must be at least 4"),
        (lambda x: flow.image.flip(x, 2), "flip_code must be 0, 1, 16 or 17, got 2"),
        (lambda x: flow.image.flip(x, [0, 1]), r"flip_code must have shape \(1,\)"),
        (lambda x: flow.image.normalize(x, [1], [0]), "must hold floats, got uint8"),
        (lambda x: flow.image.random_crop(x, random_area=[0.5, 0.1]), "ascending"),
        (lambda x: flow.image.crop_mirror_normalize(x, std=[0]), "std must not be 0"),
        (lambda x: flow.image.crop_mirror_normalize(x, mean=[1, 2]), "1 or 3 entries"),
        (lambda x: flow.image.crop_mirror_normalize(flow.image.random_crop(x)), "need crop_h"),
        (lambda x: flow.image.decode(flow.tensor_to_tensor_buffer(x, 3)), "must hold image files"),
        (lambda x: flow.tensor_to_tensor_buffer(x, 4), "instance_dims must be below"),
        (
            lambda x: flow.tensor_buffer_to_tensor(
                flow.tensor_to_tensor_buffer(x, 1), tf.uint8, [2]
            ),
            r"the items are uint8 \(3,\), got uint8 \(2,\)",
        ),
    ],
)
def test_bad_arguments_are_named(function, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        function(PICTURES[0][None])
