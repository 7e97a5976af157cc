"""IJB's 1:1 protocol on a made-up set, against a literal loop."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.evaluation import reference
from tests.evaluation.networks import network
from tf_flowext import evaluation
from tf_flowext._src.cli.main import main
from tf_flowext._src.evaluation import ijb

POINTS = np.array(
    [38.2946, 51.6963, 73.5318, 51.5014, 56.0252, 71.7366, 41.5493, 92.3655, 70.7299, 92.2041]
).reshape(5, 2)
_random = np.random.default_rng(0)
FACES = _random.integers(0, 256, (20, 112, 112, 3), np.uint8)
# Sparse ids, out of order, with media that several templates share.
TEMPLATES = _random.permutation(np.repeat([907, 3, 41, 180000, 42, 5], [1, 6, 4, 4, 3, 2]))
MEDIA, WEIGHTS = _random.choice([7, 70, 9], 20), _random.uniform(0.1, 1, 20).round(3)
PAIRS = [(a, b, (a + b) % 2) for a in (41, 3, 907, 5) for b in (180000, 42, 3, 5) if a != b]


@pytest.fixture
def folder(tmp_path):
    for name in ("meta", "loose_crop"):
        (tmp_path / name).mkdir()
    faces, media = [], []
    for i, face in enumerate(FACES):
        # The face lies 5 pixels down and i to the right, so aligning it is cutting it out.
        Image.fromarray(np.pad(face, [(5, 3), (i, 2), (0, 0)])).save(
            tmp_path / f"loose_crop/{i}.png"
        )
        faces.append((f"{i}.png", *(POINTS + np.array([i, 5])).round(4).flat, WEIGHTS[i]))
        media.append((f"{i}.png", TEMPLATES[i], MEDIA[i]))
    tables = {"name_5pts_score": faces, "face_tid_mid": media, "template_pair_label": PAIRS}
    for name, rows in tables.items():
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (tmp_path / f"meta/ijbc_{name}.txt").write_text(text)
    return tmp_path


def literal_scores(model, mirror, without=None):
    faces, templates = FACES.astype(np.float32), {}
    rows = np.asarray(model(faces)) + mirror * np.asarray(model(faces[:, :, ::-1]))
    for template in set(TEMPLATES):
        own = [i for i in range(20) if TEMPLATES[i] == template and i != without]
        total = sum(
            np.mean([rows[i] * WEIGHTS[i] for i in own if MEDIA[i] == medium], 0)
            for medium in set(MEDIA[own])
        )
        templates[template] = total / np.linalg.norm(total)
    return [templates[a] @ templates[b] for a, b, _ in PAIRS]


@pytest.mark.parametrize(
    ("mirror", "lost"), [(True, None), (False, np.flatnonzero(TEMPLATES == 3)[0])]
)
def test_scores_follow_the_published_steps(mirror, lost, folder, monkeypatch):
    monkeypatch.setattr(ijb, "_BLOCK", 3)
    (folder / f"loose_crop/{lost}.png").unlink(missing_ok=True)
    model = lambda x: x[:, 10:100:30, 10:100:40].reshape(len(x), -1) - 128
    scores, skipped = evaluation.ijb_scores(model, evaluation.load_ijb(folder), mirror, 7)
    np.testing.assert_allclose(scores, literal_scores(model, mirror, lost), atol=1e-5)
    assert skipped == (lost is not None)


def test_the_command_gives_the_published_rates(folder, capsys):
    (model := network((112, 112, 3))).save(str(folder / "x.keras"))
    main(["evaluate", str(folder / "x.keras"), str(folder / "meta"), "--json"])
    report = json.loads(capsys.readouterr().out)
    (result,), rates = report["results"], [f"1e-{x}" for x in range(6, 0, -1)]
    scores, same = literal_scores(model, True), [x[2] for x in PAIRS]
    wanted = reference.tar_at_nearest_far(scores, same, [*map(float, rates)])
    assert result["tar_at_far"] == dict(zip(rates, wanted, strict=True))
    assert (result["name"], result["templates"], report["threshold"]) == ("IJB-C", 6, None)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("template_pair_label", lambda x: [*x, "3 4 1"], "line 15: .* has no template 4"),
        ("template_pair_label", lambda x: ["3 5 2", *x], "line 1: .*1 or 0, got '3 5 2'"),
        ("template_pair_label", lambda x: [*x, "3 5"], "line 15: expected two template ids"),
        ("template_pair_label", lambda x: x[:1], "both kinds, got 1 of 1"),
        ("face_tid_mid", lambda x: x[1:], "has 19 images and .* 20"),
        ("face_tid_mid", sorted, "line 3: .*'2.png' here, got '10.png'"),
        ("face_tid_mid", lambda x: [], "is empty"),
        ("name_5pts_score", lambda x: ["0.png" + " nan" * 11, *x[1:]], "line 1: .*five points"),
    ],
)
def test_a_wrong_meta_file_is_named(name, edit, message, folder):
    path = folder / f"meta/ijbc_{name}.txt"
    path.write_text("\n".join(edit(path.read_text().splitlines())))
    with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
        evaluation.load_ijb(folder)


def test_a_folder_with_both_sets_needs_a_file_to_choose(folder):
    (folder / "meta/ijbb_face_tid_mid.txt").touch()
    with pytest.raises(ValueError, match="both IJB-B and IJB-C"):
        evaluation.load_ijb(folder)
    with pytest.raises(FileNotFoundError, match=r"IJB-B also needs .*ijbb_name_5pts_score"):
        evaluation.load_ijb(folder / "meta/ijbb_face_tid_mid.txt")
    assert evaluation.load_ijb(folder / "meta/ijbc_face_tid_mid.txt").name == "IJB-C"
