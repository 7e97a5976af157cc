import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tf_flowext._src.cli.demo import digits, folders
from tf_flowext._src.cli.main import main
from tf_flowext._src.native import library


@pytest.fixture(autouse=True)
def unseeded():
    yield
    tf.random.set_seed(None)


def accuracy(output):
    last = output.splitlines()[-1]
    return float(re.fullmatch(r"rank-1 accuracy on unseen classes: (\d\.\d{3})", last)[1])


def test_info(capsys):
    main(["info"])
    facts = dict(re.findall(r"(.+?): +(.*)", capsys.readouterr().out))
    assert facts["TensorFlow"] == tf.__version__
    assert facts["native library"].startswith("loaded")
    assert facts["instruction set"].startswith(library.require().instruction_set)
    assert "CPU:3" in facts["devices"] and int(facts["threads"]) >= 1


@pytest.mark.parametrize(
    "steps, bar", [(300, 0.5), pytest.param(2000, 0.88, marks=pytest.mark.thorough)]
)
def test_the_demo_learns_on_the_native_head(tmp_path, capsys, steps, bar):
    main(["demo", f"--steps={steps}", f"--output={tmp_path / 'demo.png'}"])
    output = capsys.readouterr().out
    assert "implementation: native" in output and "sample rate 0.1" in output
    assert accuracy(output) > bar
    with Image.open(tmp_path / "demo.png") as figure:
        assert np.asarray(figure).std() > 10


def test_no_digit_image_is_shared_by_training_gallery_and_probes():
    def tiles(images):
        return {tile.tobytes() for part in np.split(images, 4, axis=2) for tile in part}

    task = digits.task(np.random.default_rng(0))
    groups = [tiles(x) for x in (task.batch(4000)[0], task.gallery, task.probes)]
    assert len(set.union(*groups)) == sum(map(len, groups))


def test_the_demo_takes_an_untidy_folder(tmp_path, capsys):
    rng, root = np.random.default_rng(0), tmp_path / "people"
    for identity in range(20):
        folder = root / f"person {identity}"
        folder.mkdir(parents=True)
        face = rng.uniform(40, 215, (5, 5))
        for name, mode in {"a.JPG": "RGB", "b.png": "RGBA", "c.pgm": "L", "d.jpeg": "L"}.items():
            image = Image.fromarray((face + rng.normal(0, 8, face.shape)).astype(np.uint8))
            image.resize(tuple(rng.integers(20, 60, 2))).convert(mode).save(folder / name)
    (root / "README.txt").write_text("stray")
    (root / "empty").mkdir()
    (root / "person 0" / "notes.txt").write_text("stray")
    (root / "person 1" / "broken.png").write_text("not an image")
    main(["demo", f"--data={root}", "--steps=40", "--batch=16", f"--output={tmp_path / 'x.png'}"])
    printed = capsys.readouterr()
    assert "64 images of 16 identities to train on, 4 others" in printed.out
    assert "broken.png" in printed.err and "notes.txt" not in printed.err
    assert accuracy(printed.out) > 0.6


def test_sixteen_bit_images_are_scaled(tmp_path):
    (tmp_path / "one").mkdir()
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(tmp_path / "one" / "deep.png")
    np.testing.assert_array_equal(folders.read(tmp_path, 8)[0], np.full((1, 8, 8, 1), 0x80))


@pytest.mark.parametrize(
    "flag, complaint",
    [
        ("--data={}/missing", "there is no file or folder .*missing"),
        ("--data={}", "has no folder with an image"),
        ("--output={}/missing/x.png", "cannot write the figure"),
    ],
)
def test_bad_paths_are_named(tmp_path, monkeypatch, flag, complaint):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=complaint):
        main(["demo", flag.format(tmp_path)])


def test_too_few_identities_are_counted(tmp_path):
    (tmp_path / "one").mkdir()
    (tmp_path / "one" / "broken.png").write_text("not an image")
    with pytest.raises(SystemExit, match=r"4 or more identities.*found 0"):
        main(["demo", f"--data={tmp_path}", f"--output={tmp_path / 'x.png'}"])


@pytest.mark.parametrize("flag", ["--sample-rate=0", "--sample-rate=nan", "--steps=0", "--size=7"])
def test_bad_flags_are_named(capsys, flag):
    with pytest.raises(SystemExit):
        main(["demo", flag])
    assert re.search("{}: must be .* got {}".format(*flag.split("=")), capsys.readouterr().err)


def test_missing_packages_go_by_the_names_that_pip_knows(monkeypatch):
    for module in ("PIL", "sklearn"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=r"run pip install pillow scikit-learn$"):
        main(["demo"])


def test_ctrl_c_is_one_line(tmp_path, monkeypatch, capsys):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(digits, "task", interrupted)
    with pytest.raises(SystemExit, match=r"^130$"):
        main(["demo", f"--output={tmp_path / 'x.png'}"])
    assert capsys.readouterr().err == "tf-flowext: interrupted\n"
