"""Verification pairs from pickles and from lists."""

import io
import os
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from tf_flowext._src.datasets import pair_lists, pair_pickles
from tf_flowext.datasets import load_pairs

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype="u1")
SAME = [True, False, True]


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


FILES = [png(pixels) for pixels in PIXELS]
ARRAYS = [np.frombuffer(file, "u1").copy() for file in FILES]


def python_2(with_numpy):
    """What Python 2 writes at protocol 2, less its memo."""

    def text(data):
        return b"T" + struct.pack("<i", len(data)) + data

    def array(data):
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        dtype = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        shape = b"M" + struct.pack("<H", len(data)) + b"K\1\x86"
        return empty + b"(K\1" + shape + dtype + b"\x89" + text(data) + b"tb"

    return (
        b"\x80\2](" + b"".join(map(array if with_numpy else text, FILES)) + b"e](\x88\x89\x88e\x86."
    )


PICKLES = {
    "python 2": python_2(False),
    "python 2, numpy": python_2(True),
    **{f"bytes, {n}": pickle.dumps([FILES, [1, 0, 1]], n) for n in (0, 2, 4)},
    **{f"columns, {n}": pickle.dumps(([x[:, None] for x in ARRAYS], SAME), n) for n in (2, 3, 5)},
    **{f"rows, {n}": pickle.dumps((ARRAYS, list(np.array(SAME))), n) for n in (2, 4, 5)},
    "arrays": pickle.dumps((np.array(FILES, object), np.array(SAME, ">i4"))),
}


def saved(folder, data, name="lfw.bin"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


def listed(folder, text):
    return [pair[:3] for pair in pair_lists.read(saved(folder, text, "pairs.txt"))]


@pytest.mark.parametrize("variant", PICKLES)
def test_every_variant_of_pickle_reads_exactly(tmp_path, variant):
    files, pairs, same = pair_pickles.read(saved(tmp_path, PICKLES[variant]))
    assert (files, pairs.tolist(), same.tolist()) == (FILES, [[0, 1], [2, 3], [4, 5]], SAME)


def test_a_pair_with_an_unreadable_image_is_named_and_left_out(tmp_path, caplog):
    files = [*FILES[:3], b"", *FILES[4:], FILES[0], FILES[5]]
    path = saved(tmp_path, pickle.dumps((files, [*SAME, False]), 2))
    pairs = load_pairs(path, size=8)
    np.testing.assert_array_equal(pairs.first, PIXELS[[0, 4, 0]])
    np.testing.assert_array_equal(pairs.second, PIXELS[[1, 5, 5]])
    assert (pairs.name, pairs.same.tolist()) == ("lfw", [True, True, False])
    assert list(pairs.skipped) == [f"{path}, pair 1"]
    assert "left out 1 of the 4 pairs" in caplog.text and f"{path}, pair 1: " in caplog.text
    with pytest.raises(ValueError, match="no pair has two readable images"):
        load_pairs(saved(tmp_path, pickle.dumps(([b"?", b"!"], [1]))), size=8)


def test_a_pickle_runs_no_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match=r"lfw.bin .* it asks for \w+.mkdir"):
        load_pairs(saved(tmp_path, pickle.dumps(([Call(), b""], [True]))))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ({"a": 1}, r"expected \(images, same\), got dict"),
        ((FILES, SAME, 0), "got tuple of 3"),
        ((FILES[:5], SAME), "two images for each of its 3 pairs, got 5"),
        (([], []), "its 0 pairs"),
        ((FILES, "abc"), "same must be a list, got str"),
        ((FILES, [1, 0, 2]), r"same\[2\] must be 0 or 1, got 2"),
        ((["a.jpg", "b.jpg"], [1]), "image 0 must be an encoded file, got str"),
        ((list(PIXELS), SAME), r"got an array of shape \(8, 8, 3\)"),
        (([np.ones(3)] * 2, [1]), "image 0 must be an array of uint8, got float64"),
        ((FILES[:1] * 20_000, [1] * 10_000), "images has 20,000 items, past 16,384"),
    ],
)
def test_another_content_is_refused(tmp_path, content, text):
    with pytest.raises(ValueError, match=f"cannot read .*lfw.bin as a pickle of pairs: .*{text}"):
        load_pairs(saved(tmp_path, pickle.dumps(content)))


def test_a_pickle_past_the_limit_is_not_read(tmp_path):
    os.truncate(saved(tmp_path, b""), 2**31 + 1)
    with pytest.raises(ValueError, match="past the limit of 2,147,483,648"):
        load_pairs(tmp_path / "lfw.bin")


LFW = "Al\t1\t12\nAl\t2\tBo_B\t3\n"
LFW_PAIRS = [("Al/Al_0001", "Al/Al_0012", True), ("Al/Al_0002", "Bo_B/Bo_B_0003", False)]
BY_PATHS = [("a/1.jpg", "a/2.jpg", True), ("a/1.jpg", "b/1.jpg", False)]
LISTS = [
    ("2\t1\n" + LFW * 2, LFW_PAIRS * 2),
    ("1\n" + LFW, LFW_PAIRS),
    (LFW, LFW_PAIRS),
    ("\ufeff1,1,,\r\nAl,1.0,12,\r\nAl,2,Bo_B,3\r\n", LFW_PAIRS),
    ("a/1.jpg a/2.jpg 1\na/1.jpg b/1.jpg 0", BY_PATHS),
    ("first;second;same\na/1.jpg;a/2.jpg;TRUE\na/1.jpg;b/1.jpg;-1", BY_PATHS),
    ("1 a/1.jpg a/2.jpg\n0 a/1.jpg b/1.jpg", BY_PATHS),
    ("a/1.jpg 7\na/2.jpg 7\na/1.jpg 0\nb/1.jpg 0\n", BY_PATHS),
    ("a/1.jpg 0\nb/1.jpg 0\na/1.jpg 1\na/2.jpg 1\n", BY_PATHS[::-1]),
]


@pytest.mark.parametrize(("text", "pairs"), LISTS)
def test_every_form_of_list_reads_exactly(tmp_path, text, pairs):
    assert listed(tmp_path, text) == pairs


def test_cplfw_s_folds_take_a_block_from_each_half(tmp_path):
    text = "".join(f"{n}a.jpg {int(n < 20)}\n{n}b.jpg {int(n < 20)}\n" for n in range(40))
    order = [n for k in range(0, 20, 2) for n in (k, k + 1, k + 20, k + 21)]
    assert listed(tmp_path, text) == [(f"{n}a.jpg", f"{n}b.jpg", n < 20) for n in order]


def test_agedb_s_splits_are_read(tmp_path):
    matlab = pytest.importorskip("scipy.io")
    splits = np.empty((2, 1), object)
    for fold in range(2):
        images = [[{"name": f"{fold}{side}{n}", "age": 30} for n in range(3)] for side in "ab"]
        splits[fold, 0] = {"pairs": np.array(images, object), "labels": [[1, -1, 1]]}
    matlab.savemat(tmp_path / "agedb.mat", {"splits": splits})
    wanted = [(f"{fold}a{n}", f"{fold}b{n}", n != 1) for fold in range(2) for n in range(3)]
    assert [pair[:3] for pair in pair_lists.read(tmp_path / "agedb.mat")] == wanted
    with pytest.raises(ValueError, match="cannot read .*bad.mat as AgeDB's splits"):
        load_pairs(saved(tmp_path, b"?" * 200, "bad.mat"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", " lists no pairs"),
        ("10\t300\n" + LFW, ", line 1: it promises 3000 pairs of each kind, but 1 of one"),
        (LFW + "Al\t1\tBo\n", ", line 3: expected `name i j`.* got 'Al 1 Bo'"),
        (LFW + "Al\t0\t1\n", ", line 3: .* numbers from 1"),
        ("a.jpg b.jpg maybe\na.jpg b.jpg 1\n", ", line 1: expected two paths, and 1 or 0"),
        ("a.jpg b.jpg 1\na.jpg b.jpg 2\n", ", line 2: expected two paths"),
        ("a.jpg 1\nb.jpg 0\n", ", line 2: expected the other image of line 1"),
        ("a.jpg 1\nb.jpg 1\nc.jpg 0\n", ", line 3: expected two lines for each pair"),
        ("a.jpg\nb.jpg\n", ", line 1: expected `name i j`, "),
        (LFW * 3, " is past the limit of 5 pairs"),
        (LFW * 99, " is past the limit of 5 pairs"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_list_names_its_line(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(pair_lists, "MAX_PAIRS", 5)
    with pytest.raises(ValueError, match=f"pairs.txt{message}"):
        listed(tmp_path, text)


def test_a_list_finds_its_images(tmp_path):
    folder = tmp_path / "lfw"
    for index, name in enumerate(["A.B/A.B_0001.png", "A.B/A.B_0002.jpg", "C/C_0001.png"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        saved(folder, FILES[index], name)
    path = saved(tmp_path, "A.B 1 2\nA.B 1 9\nA.B 2 C 1\n", "pairs.txt")
    pairs = load_pairs(path, images=folder, size=8)
    np.testing.assert_array_equal([pairs.first, pairs.second], PIXELS[[[0, 1], [1, 2]]])
    assert pairs.same.tolist() == [True, False]
    missing = f"{folder}/A.B/A.B_0009.jpg: No such file or directory"
    assert pairs.skipped == {f"{path}, line 2": missing}

    beside = load_pairs(saved(folder, "C\\C_0001.jpg A.B/A.B_0001.png 0", "own.txt"), size=8)
    np.testing.assert_array_equal([beside.first, beside.second], PIXELS[[[2], [0]]])
    with pytest.raises(
        FileNotFoundError, match="none of the images .* Give their folder as images"
    ):
        load_pairs(path)


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no file .*gone.bin"):
        load_pairs(tmp_path / "gone.bin")
    with pytest.raises(ValueError, match="is not a file"):
        load_pairs(tmp_path)
    with pytest.raises(ValueError, match="images is for a list of pairs"):
        load_pairs(saved(tmp_path, b""), images=tmp_path)
    with pytest.raises(FileNotFoundError, match="images must be a folder"):
        load_pairs(saved(tmp_path, LFW, "pairs.txt"), images=tmp_path / "gone")


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
@pytest.mark.parametrize(
    ("read", "samples"),
    [
        (pair_pickles.read, list(PICKLES.values())),
        (pair_lists.read, [x.encode() for x, _ in LISTS]),
    ],
    ids=["pickles", "lists"],
)
def test_random_damage_is_read_or_refused_by_name(tmp_path, thorough, read, samples):
    random, outcomes = np.random.default_rng(0), set()
    for turn in range(30_000 if thorough else 1000):
        data = bytearray(samples[turn % len(samples)])
        for _ in range(random.integers(1, 4)):
            at, other = random.integers(len(data) + 1, size=2)
            noise = random.bytes(1) if turn % 2 else data[other : other + random.integers(9)]
            data[at : at + random.integers(3)] = noise
        try:
            read(saved(tmp_path, data, "damaged"))
            outcomes.add("read")
        except ValueError as error:
            assert "damaged" in str(error) and str(tmp_path) in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
