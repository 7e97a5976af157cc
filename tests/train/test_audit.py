"""`tf-flowext audit`, and the tables that `train --exclude` reads."""

import csv
import shutil
import unicodedata
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.train import runs
from tf_flowext._src.cli.audit import findings, places, spreadsheets
from tf_flowext._src.cli.main import main
from tf_flowext._src.datasets.identities import open_source

STORED = Path(__file__).parents[1] / "stored"


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def excluded(path, data):
    source = open_source(data)
    indices = places.read_exclusions(path, source, data)
    return [str(Path(x).relative_to(data)) for x in places.paths_of(source, data, indices)]


@pytest.fixture(scope="module")
def pixels(tmp_path_factory):
    """A network whose embedding is the image."""
    path = tmp_path_factory.mktemp("pixels") / "pixels.keras"
    layers = [keras.layers.Rescaling(1 / 127.5, -1), keras.layers.Flatten()]
    keras.Sequential([keras.Input((runs.SIZE, runs.SIZE, 3)), *layers]).save(str(path))
    return path


def test_it_lists_the_wrong_labels_and_the_doubled_identity(pixels, tmp_path):
    data, out = runs.write_identities(tmp_path / "faces", 6), tmp_path / "audit"
    (data / "person 0").rename(data / "=1+1")
    (data / "person 1").rename(data / "007")
    (data / "=1+1/0.png").rename(data / "007/stray é.png")
    (data / "twin").mkdir()
    for number in range(3):
        (data / f"person 4/{number}.png").rename(data / f"twin/{number}.png")
    (data / "person 2/broken.png").write_text("x")
    main(["audit", str(pixels), str(data), "--out", str(out), "--no-mirror"])

    def unit(paths):
        rows = np.array([np.ravel(Image.open(path)) / 127.5 - 1 for path in paths])
        mean = (rows / np.linalg.norm(rows, axis=1, keepdims=True)).sum(0)
        return mean / np.linalg.norm(mean)

    (row,), stray = table(out / "examples.csv"), data / "007/stray é.png"
    distance = 1 - unit([stray]) @ unit((data / "007").glob("?.png"))
    assert float(row.pop("score")) == pytest.approx(distance, abs=1e-4)
    assert row == {"path": str(stray), "label": "'007", "suggested": "'=1+1"}
    pair = table(out / "classes.csv")[0]
    cosine = unit((data / "twin").iterdir()) @ unit((data / "person 4").iterdir())
    assert float(pair.pop("cosine")) == pytest.approx(cosine, abs=1e-4)
    assert pair == {"first": "person 4", "second": "twin"}
    with Image.open(out / "examples-1.png") as sheet, Image.open(stray) as image:
        shown = np.asarray(sheet)[28 : 28 + 96, 14 : 14 + 96][6::12, 6::12]
        assert np.abs(shown.astype(int) - image).mean() < 10
    assert (out / "classes-1.png").is_file()
    assert excluded(out / "examples.csv", shutil.copytree(data, tmp_path / "moved")) == [
        "007/stray é.png"
    ]


@pytest.mark.thorough
def test_it_replaces_its_own_results_and_never_an_edited_file(pixels, tmp_path):
    data, out = runs.write_identities(tmp_path / "faces"), tmp_path / "audit"
    command = ["audit", str(pixels), str(data), "--out", str(out)]
    main([*command, "--top=21"])
    assert len(list(out.glob("examples-*.png"))) == 2
    main([*command, "--top=5", "--sheets=0"])
    assert len(table(out / "examples.csv")) == 5 and not list(out.glob("*.png"))
    (out / "examples.csv").write_text("path\n")
    with pytest.raises(SystemExit, match=r"examples\.csv is not as audit wrote it"):
        main(command)
    assert (out / "examples.csv").read_text() == "path\n"
    with pytest.raises(SystemExit, match="would become an identity"):
        main([*command, "--out", str(data / "audit")])


@pytest.mark.thorough
def test_records_go_by_their_position(pixels, tmp_path):
    data = STORED / "packed-1"
    main(["audit", str(pixels), str(data), "--out", str(tmp_path), "--top=4", "--sheets=0"])
    rows, source = table(tmp_path / "examples.csv"), open_source(data)
    positions = [int(row["path"].removeprefix(f"{data}#")) for row in rows]
    assert [row["label"] for row in rows] == [source.names[source.labels[i]] for i in positions]
    found = places.read_exclusions(tmp_path / "examples.csv", source, data)
    assert found.tolist() == sorted(positions)
    for cell in ("packed-1#15", "other#1"):
        (path := tmp_path / "bad.csv").write_text(f"path\n{cell}")
        with pytest.raises(ValueError, match=f"line 2: .* has no image '{cell}'"):
            places.read_exclusions(path, source, data)


@given(st.integers(0, 99), st.integers(2, 9))
def test_each_image_is_judged_by_the_other_images(seed, classes):
    random = np.random.default_rng(seed)
    labels = np.append(np.arange(classes), random.integers(classes, size=12))
    rows = np.eye(classes, 12)[labels] + random.normal(0, 0.02, (len(labels), 12))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    examples, pairs = findings.examine(rows.astype(np.float32), labels)
    sums = np.eye(classes)[labels].T @ rows
    rest, means = sums[labels] - rows, sums / np.linalg.norm(sums, axis=1, keepdims=True)
    is_alone = np.bincount(labels)[labels] == 1
    own = (rows * rest).sum(1) / np.where(is_alone, np.nan, np.linalg.norm(rest, axis=1))
    others = rows @ means.T - 9 * np.eye(classes)[labels]
    np.testing.assert_allclose([examples.own, examples.other], [own, others.max(1)], atol=1e-5)
    np.testing.assert_allclose(
        pairs.cosine, (means @ means.T)[pairs.first, pairs.second], atol=1e-5
    )
    assert not len(examples.worst(None)) and (pairs.first < pairs.second).all()


@pytest.mark.parametrize(
    "name",
    "=A1 +1 -x @x 'a #N/A 007 1E5 1.10 1,5 1-2 3/4 12:30 5% $3 MAR1 2-Sep TRUE 123456789012".split(),  # noqa: SIM905
)
def test_a_name_that_a_spreadsheet_would_change_gets_an_apostrophe(name):
    assert spreadsheets.text(name) == f"'{name}"


def test_other_names_stay_as_they_are():
    for name in ("ada", "12", "0", "Maria1", "May", "e1", "faces/007/1.png", "/data/a.png"):
        assert spreadsheets.text(name) == name
    assert spreadsheets.text("a\nb\udcff") == r"a\nb\udcff"


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    root = tmp_path_factory.mktemp("people")
    for name in ("a b/1.png", "a b/2.png", "José, Jr./1.png", "c/1.png", "=c/1.png", "c/x\n.png"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    "text",
    [
        'path,label,score\n"old/a b/2.png",7,0.5\n"old/José, Jr./1.png",x,0.1\n',
        "\ufeffLabel;Path;Score\r\n7;old/a b/2.png;0,5\r\n;;\r\nx;José, Jr./1.png;0,1\r\n",
        "Checked in May\n\npath\tlabel\tnote\n a b/2.png \t7\tdim\n\t\tsee\nJosé, Jr./1.png\tx\t\n",
        'sep=,\nPATH\nC:\\data\\a b\\2.png\n"C:\\data\\José, Jr.\\1.png"\n',
        unicodedata.normalize("NFD", 'a b/2.png\n"José, Jr./1.png"\na b/2.png\n'),
        '0,"a b/2.png",7\n1,"José, Jr./1.png",x\n',
        'path,note\na b/2.png,"dim,\nand ""small""\n"\n"José, Jr./1.png",\n',
        'file,label\na b/2.png,7\n"José, Jr./1.png",x\n',
    ],
)
def test_a_table_as_people_save_it(people, tmp_path, text):
    (path := tmp_path / "table.csv").write_text(text, "utf-8")
    assert excluded(path, people) == ["José, Jr./1.png", "a b/2.png"]


def test_odd_paths_come_back_and_an_emptied_table_excludes_nothing(people, tmp_path):
    path, odd = tmp_path / "table.csv", ["=c/1.png", "c/x\n.png"]
    spreadsheets.write(path, ["path", "score"], [(each, 0.5) for each in odd])
    assert excluded(path, people) == odd
    spreadsheets.write(path, ["path", "score"], [])
    assert excluded(path, people) == []


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("path,label\nc/1.png,c\nc/9.png,c\n", r"line 3: .* has no image 'c/9\.png'"),
        ("c/9.png\nc/1.png\n", r"line 1: .* has no image 'c/9\.png'"),
        ("first,second,cosine\nc,a b,0.9\n", "must have a column `path`.*line 1 has"),
        ("", "it is empty"),
    ],
)
def test_a_table_that_names_no_image_is_refused(people, tmp_path, text, complaint):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        excluded(path, people)


def write_noisy_numbers(root, identities=150, each=20):
    """Handwritten numbers of four digits, with a tenth of the labels swapped and five split in two.

    Returns:
        The paths of the swapped images, and the pairs of names that are one number.
    """
    digits, random = pytest.importorskip("sklearn.datasets").load_digits(), np.random.RandomState(0)
    pools = [digits.images[digits.target == digit] * (255 / 16) for digit in range(10)]
    numbers = [f"{number:04}" for number in random.choice(10_000, identities, replace=False)]
    pairs = {(f"n{number}", f"n{number}b") for number in numbers[:5]}
    names = sorted({f"n{number}" for number in numbers} | {second for _, second in pairs})
    wrong, swapped = set(random.permutation(identities * each)[: identities * each // 10]), set()
    for index, number in enumerate(np.repeat(numbers, each)):
        name = f"n{number}" + "b" * (number in numbers[:5] and index % 2)
        if index in wrong:
            name = random.choice([other for other in names if number not in other])
            swapped.add(str(root / name / f"{index}.png"))
        a, b, c, d = (pools[int(x)][random.randint(len(pools[int(x)]))] for x in number)
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.block([[a, b], [c, d]]).astype(np.uint8)).save(
            root / name / f"{index}.png"
        )
    return swapped, pairs


@pytest.mark.thorough
def test_after_training_on_noisy_labels_it_finds_the_swaps_and_the_splits(tmp_path):
    data, run = tmp_path / "numbers", tmp_path / "run"
    swapped, pairs = write_noisy_numbers(data)
    try:
        main(["train", str(data), "--out", str(run), "--size=16", "--no-mirror"])
    finally:
        tf.random.set_seed(None)
    main(["audit", str(run), str(data)])
    listed = [row["path"] for row in table(run / "audit/examples.csv")]
    ranked = [(row["first"], row["second"]) for row in table(run / "audit/classes.csv")]
    share = len(swapped & {*listed[: 3000 * 12 // 100]}) / len(swapped)
    ranks = [rank for rank, pair in enumerate(ranked, 1) if pair in pairs]
    print(f"{share:.1%} of the swaps in the top 12%; {len(listed)} listed; the pairs rank {ranks}")
    assert share >= 0.9 and pairs <= {*ranked[:10]}
    assert len(listed) < 3000 * 0.15
