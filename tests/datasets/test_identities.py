"""`load_identities` and `load_images`, from the files to the batches."""

import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.data import files
from tests.datasets import recordio_files
from tf_flowext._src.cli.main import main
from tf_flowext._src.datasets import alignment
from tf_flowext.datasets import load_identities, load_images

STORED = Path(__file__).parents[1] / "stored"
SIZES = {".38 Special": 3, "Ann Lée": 1, "Bo": 4, "Cy": 2, "Di": 2}
LABELS = np.repeat(np.arange(5), list(SIZES.values()))


@pytest.fixture
def people(tmp_path):
    """Image number n is of one grey, n + 1."""
    for index, label in enumerate(LABELS):
        path = tmp_path / "people" / list(SIZES)[label] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 4 + index), index + 1).save(path)
    return tmp_path / "people"


def numbers(images):
    return (np.asarray(images)[:, 0, 0, 0].astype(int) - 1).tolist()


def test_folders_are_searched_as_a_person_would(people, tmp_path, caplog):
    image = people / "Cy" / "08.png"
    kept = [".09.png", "deep/er/x.JPG", "img.001", "no_extension", os.fsdecode(b"\xe9.png")]
    for name in [*kept, "._08.png", ".ipynb_checkpoints/08.png", "../__MACOSX/x.png", "../.git/x"]:
        (people / "Di" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, people / "Di" / name)
    (people / "Di" / "notes.txt").write_text("stray")
    (people / "Di" / "loop").symlink_to(people)
    (people / "Di" / "knot").symlink_to("knot")
    (people / "Ed").symlink_to(people / "Cy")
    (people / "empty").mkdir()
    os.mkfifo(people / "Di" / "pipe")
    found = load_identities(people)
    assert found.names == [*SIZES, "Ed"] and (found.num_classes, found.num_examples) == (6, 19)
    assert np.bincount(found.labels).tolist() == [3, 1, 4, 2, 7, 2]
    assert "files left out as not images: 3" in caplog.text
    inside = {os.path.relpath(x, people / "Di") for x in load_images(people).paths if "/Di/" in x}
    assert inside == {"10.png", "11.png", *kept}


def test_an_unreadable_image_shortens_its_own_batch_only(people, monkeypatch, capsys):
    monkeypatch.chdir(people.parent)
    found = load_identities("people")
    dataset = found.dataset(5, 8, seed=3, epoch=1)
    monkeypatch.chdir("/")
    before = [numbers(images) for images, _ in dataset]
    assert (
        len(dataset) == 3
        and sorted(np.concatenate(before)) == list(range(12)) != np.concatenate(before).tolist()
    )

    (people / "Bo" / "04.png").unlink()
    (people / "Bo" / "05.png").write_text("words")
    for _ in range(2):
        after = [(numbers(images), labels.numpy().tolist()) for images, labels in dataset]
        assert [x for x, _ in after] == [[n for n in x if n not in (4, 5)] for x in before]
        assert all(LABELS[x].tolist() == labels for x, labels in after)
    assert found.skipped == {
        "people/Bo/04.png": "No such file or directory",
        "people/Bo/05.png": "not an image in a known format",
    }
    assert capsys.readouterr().err.count("skipping people/Bo/0") == 2


def test_keras_fits_on_a_workers_share(people):
    dataset = load_identities(people).dataset(
        2, 8, seed=0, shard=(1, 2), skip=1, drop_remainder=True
    )
    layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.Flatten(),
        keras.layers.Dense(5, "softmax"),
    ]
    model = keras.Sequential([keras.Input((8, 8, 3)), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy")
    assert np.isfinite(model.fit(dataset, epochs=2, verbose=0).history["loss"]).all()
    assert int(model.optimizer.iterations.numpy()) == 4


def test_held_out_identities_are_apart_and_give_balanced_pairs(people):
    whole = load_identities(people)
    rest, held = whole.hold_out(3, seed=0)
    assert sorted(rest.names + held.names) == whole.names and "Ann Lée" in rest.names
    assert held.names == whole.hold_out(3, seed=0)[1].names and not held.is_aligned_here
    assert np.bincount(held.labels).tolist() == [SIZES[name] for name in held.names]
    assert set(held.hold_out(1, seed=0)[1].names) < set(held.names)
    ((images, labels),) = rest.dataset(99, 4, shuffle=False)
    assert labels.numpy().tolist() == rest.labels.tolist()
    assert [rest.names[x] for x in labels] == [whole.names[x] for x in LABELS[numbers(images)]]

    pairs = held.pairs(8, 4, seed=0)
    first, second = LABELS[numbers(pairs.first)], LABELS[numbers(pairs.second)]
    assert pairs.same.tolist() == (first == second).tolist() == [True, False] * 4
    assert {whole.names[x] for x in (*first, *second)} <= set(held.names)
    with pytest.raises(ValueError, match=r"cannot hold out 5 of 5 .* 4 have two images or more"):
        whole.hold_out(5)


def test_images_come_with_their_indices_and_a_batch_may_be_empty(people):
    os.mkfifo(people / "pipe.png")
    paths = [people / "Cy" / "09.png", people / "gone.png", people / "pipe.png", people]
    photos = load_images([*paths, people / "Bo" / "04.png"])
    batches = [(numbers(images), indices.numpy().tolist()) for images, indices in photos.dataset(2)]
    assert batches == [([9], [0]), ([], []), ([4], [4])]
    assert list(photos.skipped.values()) == [
        "No such file or directory",
        *["not a regular file"] * 2,
    ]
    assert photos.image_shapes(9) == [(13, 6), (8, 6)]


@pytest.mark.thorough
def test_a_lists_landmarks_align_its_images_also_when_packed(tmp_path):
    points = np.random.default_rng(0).uniform(0, 30, (2, 5, 2)).astype("f4")
    photo, rows = files.picture(30, 40), []
    for label, (name, each) in enumerate(zip(("a.png", "b.bmp"), points, strict=True)):
        Image.fromarray(photo).save(tmp_path / name)
        rows.append(" ".join(map(str, [name, label, *each.ravel()])))
    (tmp_path / "list").write_text("\n".join(rows))
    wanted = [alignment.align(photo, each, 112) for each in points]
    found = load_identities(tmp_path / "list")
    ((images, _),) = found.dataset(2, shuffle=False)
    assert found.is_aligned_here and np.array_equal(images, wanted)

    (tmp_path / "list.txt").write_text("\n".join(rows))
    ((images, _),) = load_images(tmp_path / "list.txt").dataset(2)
    assert np.array_equal(images, wanted)

    main(["ofrecord", "pack", str(tmp_path / "list"), str(tmp_path / "packed")])
    ((images, labels),) = load_identities(tmp_path / "packed").dataset(2, shuffle=False)
    assert np.array_equal(images, np.array(wanted)[labels])


@pytest.mark.quick("native")
def test_the_first_releases_packed_folder_is_read_in_any_order(implementation):
    found = load_identities(STORED / "packed-1")
    assert found.names == ["Ann Lée", "Bo", "Cy", "Di", "Ed"]
    source = np.load(STORED / "packed-1.npy")
    records = found.dataset(4, source.shape[2], seed=0).unbatch().as_numpy_iterator()
    assert sorted((label, image.tolist()) for image, label in records) == sorted(
        (label, image.tolist()) for label, images in enumerate(source) for image in images
    )


def test_recordio_is_found_and_its_labels_are_kept_once(tmp_path):
    pictures = [files.picture(4, 4, seed) for seed in range(3)]
    encoded = [files.encoded(x) for x in pictures]
    recordio_files.write(tmp_path, recordio_files.with_header([2, 2, 7], encoded))
    found = load_identities(tmp_path)
    assert found.names == ["2", "7"]
    assert np.shares_memory(found._stream.labels.array, found._stream.source._labels.array)
    ((images, labels),) = found.dataset(3, 4, shuffle=False)
    assert np.array_equal(images, pictures) and labels.numpy().tolist() == [0, 0, 1]


@pytest.mark.thorough
def test_records_with_no_manifest_may_have_gaps_empty_parts_and_bad_images(tmp_path):
    def record(data, label):
        return files.record(encoded=(files.BYTES, [data]), label=(files.INT64, [label]))

    sound = files.encoded(files.picture(4, 4))
    files.write_parts(tmp_path, [record(sound, 70)], [], [record(sound, 9), record(b"x", 70)])
    found = load_identities(tmp_path)
    assert found.names == ["9", "70"] and found.labels.tolist() == [1, 0, 1]
    assert found.image_shapes(3) == [(4, 4)] * 2
    assert list(found.skipped) == [f"{tmp_path}/part-2, record 1"]
    assert load_identities(tmp_path / "part-0").names == ["70"]


def test_damaged_packed_records_are_named(tmp_path):
    packed = shutil.copytree(STORED / "packed-1", tmp_path / "packed")
    manifest = json.loads((packed / "manifest.json").read_text())
    (packed / "manifest.json").write_text(json.dumps(manifest | {"identities": ["one"]}))
    with pytest.raises(ValueError, match=r"labels from 0 to 4, but its manifest\.json does not"):
        load_identities(packed)
    os.truncate(packed / "part-1", (packed / "part-1").stat().st_size - 1)
    with pytest.raises(ValueError, match=r"part-1, record 6 .* the file is truncated"):
        load_identities(packed)
    os.truncate(packed / "part-1", 0)
    with pytest.raises(ValueError, match="part-1 was packed with 7 records, but is empty"):
        load_identities(packed)


@pytest.mark.thorough
def test_mutated_packed_records_are_read_or_refused_by_name(tmp_path):
    random, sound = np.random.default_rng(0), (STORED / "packed-1" / "part-0").read_bytes()
    refused = []
    for _ in range(60):
        data = np.frombuffer(sound, np.uint8).copy()
        data[random.integers(random.choice([50, len(data)]))] = random.integers(256)
        (tmp_path / "part-0").write_bytes(data.tobytes())
        try:
            source = load_identities(tmp_path)._stream.source
            assert len(source.read(tf.range(8, dtype=tf.int64))) == 8
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            refused.append(str(error))
    assert refused and all("part-0, record" in message for message in refused)


@pytest.mark.parametrize(
    "call, complaint",
    [
        (lambda x: load_identities(x / "gone"), "there is no file or folder .*gone"),
        (lambda x: load_identities(x / "Bo"), "Bo has no folder with an image in it"),
        (lambda x: load_identities(x / "Bo" / "04.png"), "04.png is not text"),
        (lambda x: load_identities("gs://bucket/x"), "must be on a mounted file system"),
        (lambda x: load_identities(3), "path must be a path, got 3"),
        (lambda x: load_images([]), "there is no image in"),
        (lambda x: load_images([x, 3]), "must be a path or a list of paths, got 3"),
        (lambda x: load_images(x, np.ones((2, 5, 2))), r"must have shape \(12, 5, 2\)"),
        (lambda x: load_images([x], np.ones((1, 5, 2))), r"landmarks\[0\] must be finite and not"),
        (lambda x: load_images(x).dataset(2, size=0), "size must be at least 1, got 0"),
    ],
    ids=range(10),
)
def test_bad_arguments_are_named(people, call, complaint):
    with pytest.raises((OSError, TypeError, ValueError), match=complaint):
        call(people)
