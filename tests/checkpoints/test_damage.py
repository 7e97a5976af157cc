"""Damaged files are errors that name the variable, and change nothing."""

import os
import random
import shutil

import numpy as np
import pytest

import tf_flowext as flow
from tests.checkpoints.models import arrays, assert_same, holder
from tf_flowext.checkpoint import CheckpointError

VALUES = {"a": np.arange(1.0, 4), "z": np.arange(1, 25, dtype=np.float32).reshape(4, 6)}


@pytest.fixture
def root(tmp_path):
    flow.checkpoint.save(tmp_path / "saved", VALUES)
    return tmp_path / "saved"


def edit(name, change):
    return lambda root: (root / name).write_bytes(change((root / name).read_bytes()))


def swap(name, old, new):
    return edit(name, lambda data: data.replace(old, new))


def pipe(name):
    return lambda root: ((root / name).unlink(), os.mkfifo(root / name))


def assert_refused(root, complaint):
    holder(**VALUES)
    with pytest.raises(ValueError, match=complaint):
        flow.load_variables(flow.checkpoint.get(root))
    assert not any(array.any() for array in arrays().values())


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize(
    "damage, complaint",
    [
        (edit("z/out", lambda data: data[:-1]), r"has 95 bytes, but float32 \(4, 6\) is 96"),
        (edit("z/out", lambda data: data + b"\0"), "has 97 bytes"),
        (lambda root: (root / "z/out").unlink(), "out is missing"),
        (pipe("z/out"), "not a regular file"),
        (pipe("z/meta"), "not a regular file"),
        (edit("z/meta", lambda data: b""), "has no shape"),
        (edit("z/meta", lambda data: b" " * 100_000), "the limit is"),
        (swap("z/meta", b"4", b"-4"), "impossible"),
        (swap("z/meta", b"4", b"0 dim: 4000000000000000000"), "impossible"),
        (swap("z/meta", b"4", b"4000000000000"), "4000000000000, 6"),
        (swap("z/meta", b"kFloat", b"kOFRecord"), "kOFRecord"),
        (swap("z/meta", b"kFloat", b"kInt32"), "int32"),
        (swap("z/meta", b"dim: 4\n  dim: 6", b"dim: 6\n  dim: 4"), r"\(6, 4\)"),
    ],
)
def test_damage_to_a_variable(root, damage, complaint, has_manifest):
    damage(root)
    if not has_manifest:
        (root / "tf_flowext.json").unlink()
    assert_refused(root, f"'z'.*{complaint}")


def test_one_flipped_bit_is_caught_wherever_the_values_go(root, small_pieces):
    edit("z/out", lambda data: data[:-1] + bytes([data[-1] ^ 1]))(root)
    assert_refused(root, "'z' is damaged.*checksum")
    with pytest.raises(CheckpointError, match="checksum"):
        flow.checkpoint.get(root / "z").numpy()
    with pytest.raises(CheckpointError, match="checksum"):
        flow.checkpoint.save(root.with_name("copy"), flow.checkpoint.get(root))
    assert os.listdir(root.parent) == ["saved"]


def test_a_file_that_is_cut_after_it_was_opened(root):
    values = flow.checkpoint.get(root)
    os.truncate(root / "z" / "out", 8)
    holder(**VALUES)
    with pytest.raises(CheckpointError, match=r"'z'.* has 8 bytes"):
        flow.load_variables(values)
    assert not arrays()["a"].any()


def test_a_lost_variable_is_damage_and_the_rest_can_be_rescued(root):
    shutil.rmtree(root / "z")
    assert_refused(root, "'z' is damaged.*is missing")
    np.testing.assert_array_equal(flow.checkpoint.get(root / "a").numpy(), VALUES["a"])


@pytest.mark.parametrize(
    "change, complaint",
    [
        (lambda data: data[:40], "json is damaged"),
        (lambda data: b"[" * 100_000, "json is damaged"),
        (lambda data: data.replace(b'"version": 1', b'"version": 3'), "version 3.*upgrade"),
        (lambda data: data.replace(b'{"dtype', b'{"folder": "..", "dtype'), "as a path"),
        (lambda data: data.replace(b'{"dtype', b'{"folder": "a/b", "dtype'), "not one directory"),
        (lambda data: data.replace(b'"z"', b'"../z"'), "for '../z', as a path"),
        (lambda data: data.replace(b"float32", b"object"), "'z', the dtype 'object' is unknown"),
    ],
)
def test_damage_to_the_manifest(root, change, complaint):
    edit("tf_flowext.json", change)(root)
    assert_refused(root, complaint)


def mutated(data, rng):
    words = [b"-", b"{", b"}", b"[", b'"', b"\\", b"#", b"\0", b"\xff", b"9" * 25, b"1e9", b"0x"]
    words += [b"dim: 0 ", b"dim: 1 " * 40, b"shape {" * 500, b"[a.b] {", b"null", b"9" * 5000]
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        insert = rng.choice([b"", rng.randbytes(1), rng.choice(words), data[start:][:12]])
        data = data[:start] + insert + data[start + rng.choice([0, 1, 1, 5, len(data)]) :]
    return data


@pytest.mark.parametrize(
    "name, has_manifest", [("z/meta", True), ("z/meta", False), ("tf_flowext.json", True)]
)
def test_mutations_give_an_error_or_the_saved_bytes(root, name, has_manifest, thorough):
    if not has_manifest:
        (root / "tf_flowext.json").unlink()
    rng, original, outcomes = random.Random(0), (root / name).read_bytes(), set()
    for _ in range(10_000 if thorough else 800):
        (root / name).write_bytes(mutated(original, rng))
        try:
            found = arrays(flow.checkpoint.get(root))
        except CheckpointError as error:
            assert "'z'" in str(error) or "tf_flowext.json" in str(error)
            outcomes.add("refused")
        else:
            assert found["z"].tobytes() == VALUES["z"].tobytes()
            if has_manifest:
                assert_same(found, VALUES)
            outcomes.add("read")
    assert outcomes == {"read", "refused"}
