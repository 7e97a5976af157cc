"""The image loader gives what a viewer shows, and says why a file is unreadable."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, features

from tf_flowext._src.datasets import alignment, headers, images, limits, pillow

SIDE = 16
RANDOM = np.random.default_rng(0)
COLOUR = RANDOM.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
RAMP = np.arange(SIDE * SIDE, dtype=np.uint8).reshape(SIDE, SIDE)
# What a viewer does for each EXIF orientation.
TURNS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x, -1),
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: np.rot90,
}


def saved(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def shown(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def grey(levels):
    return np.dstack([levels] * 3)


def exif(orientation, order):
    entries = struct.pack(f"{order}HHIHH", 0x0100, 3, 1, 6, 0)
    entries += struct.pack(f"{order}HHIHH", 0x0112, 3, 1, orientation, 0)
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, 2)
    return b"Exif\0\0" + start + entries + bytes(4)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def jpegs_and_pngs():
    """Each case's file, and the pixels that it should give."""
    colour, cases = Image.fromarray(COLOUR), {}
    for name, data in {
        "jpeg": saved(COLOUR, "JPEG"),
        "progressive": saved(COLOUR, "JPEG", progressive=True),
        "grey jpeg": saved(RAMP, "JPEG"),
        "cmyk": saved(colour.convert("CMYK"), "JPEG"),
        "long comment": saved(COLOUR, "JPEG", comment=b"\xff\xc0Exif\0\0" * 5000),
        "broken exif": saved(COLOUR, "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\xff", dpi=(1, 1)),
        "palette": saved(colour.quantize(7), "PNG"),
        "one bit": saved(RAMP > 99, "PNG"),
    }.items():
        cases[name] = data, shown(data)
    plain = shown(saved(COLOUR, "JPEG"))
    for number, turn in TURNS.items():
        for order in "<>":
            tag = exif(number, order)
            cases[f"jpeg {number}{order}"] = saved(COLOUR, "JPEG", exif=tag), turn(plain)
            cases[f"png {number}{order}"] = saved(COLOUR, "PNG", exif=tag), turn(COLOUR)
    blended = (COLOUR * (grey(RAMP) / 255) + 255 - grey(RAMP)).round()
    palette = colour.quantize(3)
    keyed = np.where(grey(np.asarray(palette)) == 1, 255, np.asarray(palette.convert("RGB")))
    doubled = COLOUR.repeat(2, 0).repeat(3, 1)
    return cases | {
        "png": (saved(COLOUR, "PNG"), COLOUR),
        "larger": (saved(doubled, "PNG"), COLOUR),
        "larger and turned": (saved(doubled, "PNG", exif=exif(6, "<")), TURNS[6](COLOUR)),
        "16 bits": (saved(RAMP.astype(np.uint16) * 257, "PNG"), grey(RAMP)),
        "alpha": (saved(np.dstack([COLOUR, RAMP]), "PNG"), blended),
        "dark ink": (saved(np.dstack([0 * RAMP, RAMP]), "PNG"), grey(255 - RAMP)),
        "white ink": (saved(np.dstack([0 * COLOUR + 255, RAMP]), "PNG"), grey(RAMP)),
        "keyed palette": (saved(palette, "PNG", transparency=1), keyed),
        "keyed grey": (saved(RAMP, "PNG", transparency=7), grey(np.where(RAMP == 7, 255, RAMP))),
    }


def other_formats():
    with_gap = np.where(RAMP == 9, np.nan, RAMP / 255).astype("f4")
    cases = {
        "bmp": (saved(COLOUR, "BMP"), COLOUR),
        "gif": (
            saved(RAMP, "GIF", save_all=True, append_images=[Image.fromarray(~RAMP)]),
            grey(RAMP),
        ),
        "webp": (saved(COLOUR, "WEBP", lossless=True, exif=exif(8, ">")), TURNS[8](COLOUR)),
        "jpeg 2000": (saved(COLOUR, "JPEG2000"), COLOUR),
        "turned tiff": (saved(COLOUR, "TIFF", tiffinfo={0x0112: 6}), TURNS[6](COLOUR)),
        "cmyk tiff": (saved(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR),
        "ink in tiff": (saved(np.dstack([0 * COLOUR, RAMP]), "TIFF"), grey(255 - RAMP)),
        "16-bit tiff": (saved(RAMP.astype("u2") * 257, "TIFF"), grey(RAMP)),
        "16-bit pgm": (b"P5 16 16 65535\n" + (RAMP.astype("u2") * 257).tobytes(), grey(RAMP)),
        "unit floats": (saved((RAMP // 2 / 255).astype("f4"), "TIFF"), grey(RAMP // 2)),
        "floats with a gap": (saved(with_gap, "TIFF"), grey(np.where(RAMP == 9, 0, RAMP))),
        "signed floats": (saved(RAMP.astype("f4") / 50 - 2, "TIFF"), grey(RAMP)),
        "small int32": (saved(RAMP.astype("i4") // 2, "TIFF"), grey(RAMP // 2)),
        "large int32": (saved(RAMP.astype("i4") * 70_000, "TIFF"), grey(RAMP)),
        "png with no end": (saved(COLOUR, "PNG")[:-12], COLOUR),
    }
    if features.check("avif"):
        cases["avif"] = saved(COLOUR, "AVIF"), shown(saved(COLOUR, "AVIF"))
    return cases


def mismatches(cases, decoded):
    pairs = zip(cases.items(), decoded, strict=True)
    return [name for (name, (_, wanted)), got in pairs if not np.array_equal(got, wanted)]


def test_jpeg_and_png_are_shown_rightly_with_no_python(monkeypatch):
    monkeypatch.setattr(pillow, "_open", lambda data: pytest.fail("Pillow was asked"))
    cases = jpegs_and_pngs()
    decoded, unreadable = images.decode_all([data for data, _ in cases.values()], SIDE)
    assert unreadable == {} and mismatches(cases, decoded) == []


def test_other_formats_are_shown_rightly_and_bad_files_cost_no_other():
    jpeg, png = saved(COLOUR, "JPEG"), saved(COLOUR, "PNG")
    frame = jpeg.index(b"\xff\xc0") + 5
    huge_header = chunk(b"IHDR", struct.pack(">IIBBBBB", 2**31 - 1, 2**31 - 1, 8, 2, 0, 0, 0))
    bad = {
        b"": "it is empty or missing",
        b"words": "not an image in a known format",
        b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n": "not an image in a known format",
        jpeg[:-60]: "truncated",
        png[:200]: "truncated",
        jpeg[:frame]
        + struct.pack(">HH", 8192, 8193)
        + jpeg[frame + 4 :]: "8,193 x 8,192, past the",
        png[:8] + huge_header + png[33:]: "past the limit of 67,108,864 pixels",
    }
    if "HEIF" not in pillow._formats():
        bad[b"\0\0\0\x18ftypheic" + bytes(40)] = "pip install pillow-heif"
    cases = other_formats() | jpegs_and_pngs()
    decoded, unreadable = images.decode_all([*bad, *(data for data, _ in cases.values())], SIDE)
    assert mismatches(cases, decoded[len(bad) :]) == [] and not decoded[: len(bad)].any()
    assert list(unreadable) == list(range(len(bad)))
    assert [x for x, y in zip(unreadable.values(), bad.values(), strict=True) if y not in x] == []


def test_without_pillow_the_reason_names_it(monkeypatch):
    data = saved(COLOUR, "BMP")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert pillow.decode(data)[1].endswith("pip install pillow")


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_are_decoded_or_refused_and_spare_their_neighbours(thorough):
    random = np.random.default_rng(1)
    sound = [data for data, _ in (jpegs_and_pngs() | other_formats()).values()]
    files = []
    for index in random.integers(len(sound), size=20_000 if thorough else 400):
        data = bytearray(sound[index])
        for at in random.integers(min(len(data), random.choice([40, 250, 9999])), size=2):
            data[at : at + random.integers(3)] = random.choice([b"\xff", b"\x01", random.bytes(1)])
        files += [bytes(data[: random.choice([len(data), random.integers(len(data))])]), sound[0]]
    decoded, unreadable = images.decode_all(files, SIDE)
    assert (decoded[1::2] == shown(sound[0])).all()
    assert 0.2 < 2 * len(unreadable) / len(files) < 0.95
    assert all(pillow.decode(files[index])[1] for index in unreadable)


def test_headers_give_the_sides_that_pillow_finds():
    sides = np.random.default_rng(2).integers(1, 600, (20, 2)).tolist()
    files = [saved(Image.new("L", (w, h)), kind) for kind in ("JPEG", "PNG") for h, w in sides]
    found = headers.read(tf.constant(files))
    assert np.stack([found.height, found.width], 1).tolist() == sides * 2 and all(found.is_known)
    starts = [data[:end] for data in (files[0], files[-1]) for end in range(41)]
    assert not any(headers.read(tf.constant(starts)).is_known)


@pytest.mark.parametrize(
    "size, scale, shift", [(112, 1, 0), (224, 2, 0), (128, 1, 8), (56, 0.5, 0)]
)
def test_alignment_is_umeyamas_transform_with_a_black_border(size, scale, shift):
    from scipy import ndimage

    xs, ys = (
        (38.2946, 73.5318, 56.0252, 41.5493, 70.7299),
        (51.6963, 51.5014, 71.7366, 92.3655, 92.2041),
    )
    template = np.stack([xs, ys], 1) * scale + [shift, 0]
    points = np.array([(20, 31), (51, 18), (44, 42), (36, 63), (62, 50)], np.float32)
    photo = np.random.default_rng(3).integers(256, size=(80, 70, 3), dtype=np.uint8)

    source, target = points - points.mean(0, np.float64), template - template.mean(0)
    u, singular, v = np.linalg.svd(target.T @ source)
    forward = u @ v * singular.sum() / (source**2).sum()
    grid = np.stack(np.meshgrid(np.arange(size), np.arange(size)), -1)
    x, y = ((grid - template.mean(0)) @ np.linalg.inv(forward).T + points.mean(0)).transpose(
        2, 0, 1
    )
    planes = photo.astype(float).transpose(2, 0, 1)
    wanted = np.dstack(
        [ndimage.map_coordinates(p, [y, x], order=1, mode="grid-constant") for p in planes]
    )
    assert (wanted == 0).all(-1).any()
    np.testing.assert_allclose(alignment.align(photo, points, size), wanted, atol=0.52)


@pytest.mark.thorough
def test_files_past_the_limits_are_refused_under_a_cap_on_memory(tmp_path):
    side, deflate = 30_000, zlib.compressobj(1)
    rows = b"".join(deflate.compress(bytes(side // 8 + 1)) for _ in range(side)) + deflate.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0))
    bomb = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    (tmp_path / "bomb.png").write_bytes(bomb)
    (tmp_path / "sound.png").write_bytes(saved(COLOUR, "PNG"))
    with open(tmp_path / "sparse.jpg", "wb") as file:
        file.truncate(16 * limits.MAX_FILE_BYTES)
    program = f"""
import re, resource
import tf_flowext as flow
batches = flow.datasets.load_images({str(tmp_path)!r}).dataset(4)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30),) * 2)
assert [x.numpy().tolist() for _, x in batches] == [[1]]
"""
    errors = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stderr
    assert "bomb.png: it is past the limit of 67,108,864 pixels" in errors
    assert "sparse.jpg: it has 4,294,967,296 bytes, past the limit of 268,435,456" in errors
