"""`evaluate` and `embed`, against the protocols applied by hand to the network's own output."""

import json
import os
import pickle
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from tests.evaluation import reference
from tests.evaluation.networks import network, write_run
from tests.support import run_python
from tf_flowext import applications
from tf_flowext._src.cli.main import main

THOROUGH = pytest.mark.thorough
STORED = Path(__file__).parents[1] / "stored"
LABELS = np.repeat(np.arange(5), [4, 4, 4, 5, 1])
PATHS = [f"people/{label}/{'old/' * (i == 3)}{i:02}.png" for i, label in enumerate(LABELS)]
_random = np.random.default_rng(0)
IMAGES = (
    _random.integers(0, 100, (5, 8, 8, 3))[LABELS] + _random.integers(0, 156, (18, 8, 8, 3))
).astype("u1")
PAIRS = np.array([(i, j) for i in range(18) for j in range(i) if i - j < 4])
SAME = LABELS[PAIRS[:, 0]] == LABELS[PAIRS[:, 1]]


@pytest.fixture(scope="module")
def expected():
    """The unit embeddings of `IMAGES`, without mirrors and with them."""
    model = network()
    plain, mirrored = (np.asarray(model(x.astype("f4"))) for x in (IMAGES, IMAGES[:, :, ::-1]))
    return {False: normalize(plain), True: normalize(plain + mirrored)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_run(folder / "run", network())
    for path, image in zip(PATHS, IMAGES, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / path)
    encoded = [(folder / PATHS[i]).read_bytes() for i in PAIRS.flat]
    (folder / "lfw.bin").write_bytes(pickle.dumps((encoded, SAME.tolist())))
    lines = [
        f"{PATHS[i]} {PATHS[j]} {x:d}\n" for (i, j), x in zip(PAIRS, SAME.tolist(), strict=True)
    ]
    (folder / "my_pairs.txt").write_text("".join(lines))
    (folder / "list.csv").write_text("".join(map("{},{}\n".format, PATHS, LABELS)))
    return folder


@pytest.fixture(autouse=True)
def here(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))


def evaluate(capsys, *words):
    main(["evaluate", *words, "--json", "--batch-size=7"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("words", "setting", "mirror"),
    [
        (["run", "lfw.bin"], True, True),
        (["run", "my_pairs.txt"], False, False),
        (["run/best.keras", "lfw.bin", "--no-mirror"], True, False),
    ],
)
def test_pairs_get_the_published_figures(words, setting, mirror, expected, capsys):
    Path("run/settings.json").write_text(json.dumps({"format": 1, "mirror": setting}))
    report = evaluate(capsys, *words)
    (result,), scores = report["results"], cosine_similarity(expected[mirror])[tuple(PAIRS.T)]
    assert (report["mirror"], result["protocol"], result["pairs"]) == (mirror, "pairs", len(PAIRS))
    found = [result[key] for key in ("accuracy", "deviation", "threshold")]
    assert found == pytest.approx(reference.fold_accuracy(scores, SAME))
    assert result["auc"] == pytest.approx(roc_auc_score(SAME, scores))
    far, tar, _ = roc_curve(SAME, scores, drop_intermediate=False)
    assert result["tar_at_far"] == {x: tar[far <= float(x)].max() for x in ("1e-3", "1e-2", "1e-1")}


def test_identities_get_retrieval_figures_and_the_first_threshold_is_kept(expected, capsys):
    Path("people/0/broken.png").write_text("no image")
    report = evaluate(capsys, "run", "people", "list.csv")
    wanted = reference.retrieval(expected[True], LABELS)
    for result, skipped in zip(report["results"], (1, 0), strict=True):
        assert {key: result[key] for key in wanted} == pytest.approx(wanted)
        assert [result[x] for x in ("identities", "images", "skipped", "pairs")] == [
            5,
            18,
            skipped,
            56,
        ]
    kept = json.loads(Path(report["threshold"]["path"]).read_text())
    assert (kept["data"], kept["cosine"]) == ("people", report["results"][0]["threshold"])


@pytest.mark.thorough
def test_the_table_has_percentages(expected, capsys):
    main(["evaluate", "run", "lfw.bin", "people"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    mean, deviation, _ = reference.fold_accuracy(
        cosine_similarity(expected[True])[tuple(PAIRS.T)], SAME
    )
    assert lines[2:5] == [
        "lfw skipped 0",
        f"pairs {len(PAIRS)}",
        f"accuracy {mean:.2%} +- {deviation:.2%}",
    ]
    assert f"MAP@R {reference.retrieval(expected[True], LABELS)['map_at_r']:.2%}" in lines


@pytest.mark.thorough
def test_a_read_only_model_is_still_scored(capsys, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tf_flowext._src.base.drafts.replacing", refuse)
    main(["evaluate", "run", "lfw.bin", "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["threshold"] is None and "give embed --threshold=" in err


def test_embed_names_and_counts_what_it_skips(expected, capfd):
    Path("people/1/broken.jpg").write_text("no image")
    main(["embed", "run", "people", "--out=out/x.npz", "--batch-size=4"])
    out, err = capfd.readouterr()
    assert "18 embedded, 1 skipped" in out and "people/1/broken.jpg" in err
    with np.load("out/x.npz", allow_pickle=False) as saved:
        assert saved["paths"].tolist() == PATHS
        assert saved["skipped"].tolist() == ["people/1/broken.jpg"]
        np.testing.assert_allclose(saved["embeddings"], expected[True], atol=1e-5)
    assert os.listdir("out") == ["x.npz"]


@pytest.mark.quick("False")
@pytest.mark.parametrize("is_given", [False, True])
def test_a_gallery_gives_the_best_match_or_none(is_given, expected, capsys):
    cosines = cosine_similarity(expected[True], expected[True][4:8])
    threshold = evaluate(capsys, "run", "lfw.bin")["threshold"]["cosine"]
    threshold = 0.9999 if is_given else threshold
    flags = [f"--threshold={threshold}"] * is_given
    main(["embed", "run", "people", "--gallery=people/1", "--out=x.npz", *flags])
    wanted = [PATHS[4 + row.argmax()] if row.max() >= threshold else "" for row in cosines]
    assert "" in wanted
    with np.load("x.npz", allow_pickle=False) as saved:
        assert saved["matches"].tolist() == wanted
        np.testing.assert_allclose(saved["cosines"], cosines.max(1), atol=1e-5)
    shown = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:19]]
    assert shown == [[path, match or "none"] for path, match in zip(PATHS, wanted, strict=True)]


def test_a_threshold_is_used_only_as_it_was_found(capsys):
    def refused(reason, *flags):
        with pytest.raises(
            SystemExit, match=f"{reason}.*--threshold, or run `tf-flowext evaluate run"
        ):
            main(["embed", "run", "people", "--gallery=people", *flags])

    refused("has no threshold yet")
    path = Path(evaluate(capsys, "run", "lfw.bin")["threshold"]["path"])
    refused("was found with mirrors", "--no-mirror")
    network(seed=1).save("run/best.keras")
    refused("has changed since")
    path.write_text('{"format": 2}')
    refused("has format 2")
    path.write_text('{"format": 1')
    refused("is damaged")


def test_the_stored_threshold_still_serves(capsys):
    """`thresholds.write` made it in format 1, for a model that flattens. Never write it again."""
    main(["embed", str(STORED / "recogniser-1.onnx"), PATHS[0], "--gallery=people"])
    assert "matched: 1, at a cosine of 0.315 or more (found on lfw)" in capsys.readouterr().out


@pytest.mark.thorough
def test_a_face_network_says_when_it_is_given_photographs(capsys):
    applications.MobileFaceNet((16, 16, 3)).save("faces.keras")
    Image.new("RGB", (40, 30)).save("photo.png")
    main(["embed", "faces.keras", "photo.png", "--out=x.npz"])
    assert "expects aligned face crops of 16 x 16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate nowhere lfw.bin", "no model at nowhere"),
        ("evaluate people lfw.bin", "people has no best.keras"),
        ("evaluate lfw.bin lfw.bin", "is not a run.*name their backbone: r18"),
        ("evaluate lfw.bin lfw.bin --backbone=r51", "backbone must be one of .*got 'r51'"),
        ("evaluate run/best.keras lfw.bin --backbone=r18", "leave out the backbone"),
        ("evaluate text.keras lfw.bin", "text.keras is not a .keras file"),
        ("evaluate text.onnx lfw.bin", "text.onnx does not load as an ONNX model"),
        ("evaluate run nowhere", "no data at nowhere"),
        ("evaluate run run/best.keras", "best.keras is not text"),
        pytest.param("evaluate run people/0", "must have two identities", marks=THOROUGH),
        pytest.param("evaluate run one_pair.txt", "10 pairs or more", marks=THOROUGH),
        ("embed run people", "give --out"),
        ("embed run people --out=x.npz --threshold=0.5", "needs --gallery"),
        ("embed run people --out=run/best.keras", "must name an .npz file"),
        ("embed run people --out=lfw.bin/x.npz", "lfw.bin is a file"),
        ("embed run nowhere --out=x.npz", "no file or folder nowhere"),
        pytest.param(
            "embed run text.keras --out=x.npz", "no image in text.keras can", marks=THOROUGH
        ),
    ],
)
def test_mistakes_are_one_line(line, message, capsys):
    for name in ("text.keras", "text.onnx"):
        Path(name).write_text("some text")
    Path("one_pair.txt").write_text(f"{PATHS[0]} {PATHS[1]} 1\n{PATHS[0]} {PATHS[9]} 0\n")
    with pytest.raises(SystemExit, match=f"^tf-flowext: {line.split()[0]}: .*{message}.*$"):
        main(line.split())
    assert not capsys.readouterr().out


@pytest.mark.thorough
def test_a_diverged_model_is_named():
    layers = [keras.layers.Flatten(), keras.layers.Rescaling(1e38), keras.layers.Dense(2)]
    keras.Sequential([keras.Input((8, 8, 3)), *layers]).save("nan.keras")
    for line in ("evaluate nan.keras people", "embed nan.keras people --out=x.npz"):
        with pytest.raises(SystemExit, match=r"nan\.keras gives .*not finite"):
            main(line.split())


@pytest.mark.thorough
def test_the_help_loads_none_of_the_commands_packages():
    run_python("""
import re, sys
from tf_flowext._src.cli import main
heavy = r"onnx|tf2onnx|tf_flowext.*[.](evaluation|applications|datasets|keras)"
loaded = [name for name in sys.modules if re.match(heavy, name)]
assert not loaded, loaded
""")
