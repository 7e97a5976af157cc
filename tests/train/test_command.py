"""`tf-flowext train` from end to end."""

import dataclasses
import json
import pickle
import random
import re
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.keras.head_support import mirrored
from tests.keras.registry import IS_KERAS_3
from tests.train import runs
from tests.train.runs import train, weights
from tf_flowext import datasets
from tf_flowext._src.cli.train import choices, inheritance, monitor, recipe
from tf_flowext._src.datasets.identities import open_source
from tf_flowext._src.datasets.stream import Stream
from tf_flowext._src.datasets.subset import Subset
from tf_flowext.keras import PartialFC

# Seven steps an epoch, so a round of five ends inside one.
SHORT = {"epochs": 2, "batch_size": 8, "validate_every": 5, "sample_rate": 0.9}


@pytest.fixture(autouse=True)
def unseeded():
    yield
    tf.random.set_seed(None)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return runs.write_identities(tmp_path_factory.mktemp("faces"))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    # Only Keras 3 keeps dropout's state in a variable.
    return runs.write_network(tmp_path_factory.mktemp("network") / "net.keras", 0.2 * IS_KERAS_3)


@pytest.fixture(scope="module")
def finished(data, network, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    train(data, out, "--backbone", network, **SHORT)
    return out


def assert_same_weights(first, second):
    for left, right in zip(weights(first), weights(second), strict=True):
        np.testing.assert_array_equal(left, right)


def test_a_run_holds_its_settings_names_models_logs_and_figure(finished, data):
    settings = json.loads((finished / "settings.json").read_text())
    assert settings.items() >= (SHORT | {"size": 8, "mirror": True, "format": 1}).items()
    names = json.loads((finished / "classes.json").read_text())
    assert len(names) == len(weights(finished)[-1]) == 10
    last = keras.models.load_model(str(finished / "last.keras"), compile=False)
    assert list(last.head.class_names) == names
    assert set(names) < {path.name for path in data.iterdir()}
    assert keras.models.load_model(str(finished / "best.keras")).output_shape == (None, 6)
    events = [
        (event.step, value.tag, float(tf.make_ndarray(value.tensor)))
        for path in sorted((finished / "logs").iterdir())
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
    ]
    losses = dict(sorted((step, value) for step, tag, value in events if tag == "loss"))
    assert list(losses) == [5, 10, 15] and losses[15] < losses[5]
    assert {"held_out_accuracy", "learning_rate", "images_per_second"} < {
        tag for _, tag, _ in events
    }
    with Image.open(finished / "figure.png") as figure:
        assert np.asarray(figure).std() > 10


def failing_at(monkeypatch, step, effect):
    original = monitor.Monitor.on_train_batch_end

    def on_train_batch_end(self, batch, logs=None):
        original(self, batch, logs)
        if self.model.optimizer.iterations.numpy() == step:
            effect(self.model)

    monkeypatch.setattr(monitor.Monitor, "on_train_batch_end", on_train_batch_end)


def test_a_loss_that_is_not_finite_stops_the_run_which_resumes_to_the_same_weights(
    finished, data, network, tmp_path, monkeypatch, capsys
):
    command = (data, tmp_path / "run", "--backbone", network)
    with monkeypatch.context() as patch:
        failing_at(patch, 12, lambda model: model.head.centers.assign(model.head.centers * np.nan))
        with pytest.raises(SystemExit, match=r"the loss is nan at step 13.*last good checkpoint"):
            train(*command, **SHORT)
    assert all(np.isfinite(each).all() for each in weights(tmp_path / "run"))
    train(*command, **SHORT)
    out = capsys.readouterr().out
    assert "of 10 identities\nheld out: 2 more identities\n" in out
    assert "resumed: after step 10" in out
    assert_same_weights(tmp_path / "run", finished)


@pytest.mark.thorough
def test_after_kills_at_any_moment_the_same_command_reaches_the_same_weights(
    data, network, tmp_path
):
    settings, moments = SHORT | {"epochs": 12}, random.Random(0)
    train(data, tmp_path / "whole", "--backbone", network, **settings)
    arguments = runs.arguments(data, tmp_path / "run", "--backbone", network, **settings)
    command, kills = [sys.executable, "-m", "tf_flowext", *arguments], 0
    for _ in range(6):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            if any(line.startswith("step ") for line in process.stderr):
                time.sleep(moments.uniform(0, 0.6))
                process.kill()
                kills += 1
    subprocess.run(command, check=True, capture_output=True)
    assert kills >= 3
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_run_is_never_resumed_with_other_settings_or_data(finished, data, network, tmp_path):
    out = shutil.copytree(finished, tmp_path / "run")
    with pytest.raises(SystemExit, match=r"trained with epochs 2, but got 3.*--init"):
        train(data, out, "--epochs", 3)
    with pytest.raises(SystemExit, match=r"trained on 72 images of 12 .* but got 66 images of 11"):
        train(runs.write_identities(tmp_path / "others", 11), out)
    assert_same_weights(out, finished)


@pytest.mark.thorough
def test_it_starts_from_another_run_and_validates_on_a_folder(finished, data, tmp_path, capsys):
    tiny = {"learning_rate": 1e-9, "l2": 0, "epochs": 1}
    train(data, tmp_path / "run", "--init", finished, "--validate", data, "--no-mirror", **tiny)
    assert "data: 72 images of 12 identities" in capsys.readouterr().out
    np.testing.assert_allclose(weights(tmp_path / "run")[0], weights(finished)[0], atol=1e-6)


def first_centers(run):
    """The unit centers by name, of a run that hardly moved them."""
    head = keras.models.load_model(str(run / "last.keras"), compile=False).head
    return dict(zip(head.class_names, unit(head.centers.numpy()), strict=True))


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def mean_direction(network, folder):
    images = np.array([Image.open(path) for path in folder.iterdir()], np.float32)
    return unit(unit(np.asarray(network(images))).sum(0))


STILL = {"learning_rate": 1e-12, "l2": 0, "epochs": 1, "batch_size": 16}


@pytest.mark.thorough
def test_on_other_data_it_keeps_the_centers_of_known_names_and_imprints_the_rest(
    finished, tmp_path, capsys
):
    known = first_centers(finished)
    last = keras.models.load_model(str(finished / "last.keras"), compile=False).backbone
    others = runs.write_identities(tmp_path / "others", 14)
    shutil.rmtree(others / next(iter(known)))
    train(others, tmp_path / "run", "--init", finished, "--validate", others, **STILL)
    assert re.search(r"centers: 9 kept from .*, 4 imprinted\n", capsys.readouterr().out)
    for name, center in first_centers(tmp_path / "run").items():
        expected = known[name] if name in known else mean_direction(last, others / name)
        np.testing.assert_allclose(center, expected, atol=1e-5)


@pytest.mark.quick("run")
@pytest.mark.parametrize("init", ["run", "run/last.keras", "run/best.keras"])
def test_the_first_network_and_centers_are_of_one_step(init, finished, data, network, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    # As if the best round had been long before the last.
    shutil.copy(network, run / "best.keras")
    last = keras.models.load_model(str(run / "last.keras"), compile=False).backbone
    is_best = init.endswith("best.keras")
    expected = keras.models.load_model(str(network)) if is_best else last
    centers = first_centers(run)
    if is_best:
        centers = {name: mean_direction(expected, data / name) for name in centers}

    _, start = choices.network({"init": str(tmp_path / init)})
    for found, wanted in zip(start.network.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(found, wanted)
    head = PartialFC(len(centers), class_names=list(centers), seed=0)
    head.imprint(np.ones((1, 6), np.float32), [0])
    inheritance.start_centers(head, start, Stream(open_source(data)))
    np.testing.assert_allclose(unit(head.centers.numpy()), list(centers.values()), atol=1e-5)


@pytest.mark.thorough
def test_numbers_are_matched_only_if_they_stand_for_the_same_identities(network, tmp_path, capsys):
    for name, shift in [("first", 0), ("shifted", 1)]:
        root = runs.write_identities(tmp_path / name)
        for number in range(12):
            (root / f"person {number}").rename(root / str(number + shift))
    first, run = tmp_path / "first", tmp_path / "run"
    train(first, run, "--backbone", network, "--validate", first, "--no-augment", epochs=30)
    # As a run whose head has no names of its own.
    model = keras.models.load_model(str(run / "last.keras"), compile=False)
    model.head._state.config = dataclasses.replace(model.head._state.config, class_names=None)
    model.save(str(run / "last.keras"))
    train(first, tmp_path / "same", "--init", run, "--validate", first, "--sub-centers", 2, **STILL)
    assert re.search("12 kept from .*, 0 imprinted\n", capsys.readouterr().out)
    train(tmp_path / "shifted", tmp_path / "other", "--init", run, "--validate", first, **STILL)
    assert re.search(
        " 0 kept .* 12 imprinted; its numbers stand for other", capsys.readouterr().out
    )


@pytest.mark.thorough
@pytest.mark.parametrize("margin", ["curricularface", "dynamic", "elasticface"])
def test_the_head_s_flags_reach_it_and_resume_to_the_same_weights(
    margin, data, network, tmp_path, monkeypatch
):
    flags = [
        "--backbone",
        network,
        "--margin",
        margin,
        "--label-smoothing",
        0.1,
        "--sub-centers",
        2,
    ]
    flags += ["--precision", "fast", "--centers-dtype", "bfloat16"]
    train(data, tmp_path / "whole", *flags, **SHORT)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):
        patch.setattr(monitor.Monitor, "on_epoch_begin", stopping_before_round_2(monitor.Monitor))
        train(data, tmp_path / "run", *flags, **SHORT)
    train(data, tmp_path / "run")
    assert_same_weights(tmp_path / "run", tmp_path / "whole")
    head = keras.models.load_model(str(tmp_path / "run/last.keras"), compile=False).head
    assert (head.precision, head.label_smoothing, head.centers.dtype) == ("fast", 0.1, tf.bfloat16)
    assert head.margin is not None and head.centers.shape == (10, 2, 6)


@pytest.mark.thorough
def test_it_trains_without_the_excluded_images_and_resumes_without_their_list(
    data, network, tmp_path, monkeypatch, capsys
):
    gone = [*(data / "person 3").iterdir(), data / "person 5/1.png"]
    (table := tmp_path / "bad.csv").write_text("path\n" + "\n".join(map(str, gone)))
    fewer = shutil.copytree(data, tmp_path / "fewer")
    for path in gone:
        (fewer / path.relative_to(data)).unlink()
    train(fewer, tmp_path / "whole", "--backbone", network, **SHORT)
    command = (data, tmp_path / "run", "--backbone", network, "--exclude", table)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):
        patch.setattr(monitor.Monitor, "on_epoch_begin", stopping_before_round_2(monitor.Monitor))
        train(*command, **SHORT)
    assert "excluded: 7 image(s)" in capsys.readouterr().out
    table.write_text(str(gone[0]))
    with pytest.raises(SystemExit, match="lists other images now than the 7"):
        train(*command, **SHORT)
    table.unlink()
    train(data, tmp_path / "run")
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


@pytest.mark.thorough
def test_it_trains_and_resumes_on_several_devices_in_mixed_precision(data, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "gpus", lambda: ["/CPU:0", "/CPU:1"])
    strategy = mirrored(2)
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda _: strategy)
    train(data, tmp_path / "whole", "--size", 8, **SHORT)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="stopped"):
        patch.setattr(monitor.Monitor, "on_epoch_begin", stopping_before_round_2(monitor.Monitor))
        train(data, tmp_path / "run", "--size", 8, **SHORT)
    train(data, tmp_path / "run", "--size", 8, **SHORT)
    last = keras.models.load_model(str(tmp_path / "run/last.keras"), compile=False)
    resumed, whole = last.get_weights(), weights(tmp_path / "whole")
    for variable, left, right in zip(last.weights, resumed, whole, strict=True):
        # Keras 2 keeps moving statistics on each replica, and a checkpoint holds their rounded mean.
        is_mean = not IS_KERAS_3 and "moving_" in variable.name
        np.testing.assert_allclose(left, right, rtol=0, atol=is_mean * 1e-6 * np.abs(right).max())
    best = keras.models.load_model(str(tmp_path / "run/best.keras"))
    assert "float16" in {layer.compute_dtype for layer in best.layers}
    assert keras.mixed_precision.global_policy().name == "float32"
    monkeypatch.setattr(recipe, "gpus", list)
    train(data, tmp_path / "run", "--size", 8, **SHORT)
    np.testing.assert_equal(weights(tmp_path / "run"), resumed)


def stopping_before_round_2(kind):
    original = kind.on_epoch_begin
    return lambda self, epoch, logs=None: (
        sys.exit("stopped") if epoch == 2 else original(self, epoch)
    )


@pytest.mark.parametrize(
    "flags, config, complaint",
    [
        (["--backbone", "r51"], {}, r"must be a .keras file or one of r18.*did you mean 'r50'"),
        (["--backbone", "none.keras"], {}, r"none\.keras"),
        (["--init", "none.pth"], {}, r"--init none\.pth does not exist"),
        (["--init", __file__], {}, "name their network with --backbone"),
        (["--batch-size", 61], {}, "to the 60 training images; got 61"),
        (["--margin", "arcface:wide"], {}, "margin must be like arcface or cosface:0.4"),
        (["--margin", "magface:0.4"], {}, "the margin magface takes no size"),
        (["--precision", "half"], {}, "precision must be one of 'exact', 'fast', got 'half'"),
        (["--centers-dtype", "int8"], {}, "centers_dtype must be one of 'float32', 'bfloat16'"),
        (["--label-smoothing", 1], {}, r"label_smoothing must be in \[0, 1\), got 1"),
        (["--exclude", "none.csv"], {}, r"none\.csv"),
        (["--sample-rate", 2], {}, r"sample_rate must be in \(0, 1\], got 2"),
        (["--validate", "none.bin"], {}, r"none\.bin"),
        ([], {"epoch": 3}, "no setting 'epoch'; did you mean 'epochs'"),
        ([], {"mirror": "no"}, "mirror must be true or false, got 'no'"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_is_written(data, tmp_path, flags, config, complaint):
    with pytest.raises(SystemExit, match=complaint):
        train(data, tmp_path / "run", *flags, **config)
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_not_taken_for_a_run(data, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/best.keras").write_text("mine")
    with pytest.raises(SystemExit, match="neither empty nor a run"):
        train(data, tmp_path / "mine")


def test_no_command_trains_over_a_model_or_on_its_own_figure_or_on_nothing(
    finished, data, tmp_path
):
    out = shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(SystemExit, match="has models but no checkpoints"):
        train(data, out)
    faces = runs.write_identities(tmp_path / "faces", 4, 2)
    with pytest.raises(SystemExit, match="would become an identity"):
        train(faces, faces / "run")
    for path in faces.glob("*/*.png"):
        path.write_text("x")
    with pytest.raises(SystemExit, match="none of a sample of the images"):
        train(faces, tmp_path / "other", "--validate", data)


@pytest.mark.thorough
def test_few_pairs_and_another_run_s_settings_and_mirroring(tmp_path):
    faces, first = runs.write_identities(tmp_path / "faces", 12, 2), tmp_path / "first"
    train(faces, first, "--size", 8, "--no-mirror", epochs=1, l2=0.01)
    second = json.loads((first / "settings.json").read_text())
    del second["given"][second["given"].index("mirror")]
    train(faces, tmp_path / "second", "--init", first / "last.keras", "--epochs", 20, **second)
    found = json.loads((tmp_path / "second/settings.json").read_text())
    assert found.items() >= {"backbone": "small", "mirror": False, "l2": 0.01, "size": 8}.items()
    assert (found["learning_rate"], found["warmup_steps"]) == (0.01, 8)


@pytest.mark.thorough
def test_it_validates_on_the_usable_bin_files_beside_recordio(data, network, tmp_path, capsys):
    images = [path.read_bytes() for path in sorted(data.glob("*/*.png"))]
    (root := tmp_path / "emore").mkdir()
    with (root / "train.rec").open("wb") as file:
        for index, image in enumerate(images):
            record = struct.pack("<IfQQ", 0, index // 6, index, 0) + image
            file.write(
                struct.pack("<II", 0xCED7230A, len(record)) + record + bytes(-len(record) % 4)
            )
    pairs = [images[i] for n in range(10) for i in (6 * n, 6 * n + 1, 6 * n, 6 * n + 6)]
    (root / "lfw.bin").write_bytes(pickle.dumps((pairs, [True, False] * 10)))
    (root / "features.bin").write_bytes(bytes(16))
    train(root, root / "run", "--backbone", network, epochs=1)
    out, err = capsys.readouterr()
    assert "72 images of 12 identities" in out and "validation: lfw (20 pairs)\n" in out
    assert "not validating on features.bin" in err


@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 3 wrote it")
def test_a_run_of_format_1_resumes(data, tmp_path, capsys):
    """Never write this folder again. It stands for those that users have."""
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/run-1", tmp_path / "stored")
    with pytest.raises(SystemExit, match="trained with precision 'exact', but got 'fast'"):
        train(data, stored / "run", "--precision", "fast")
    train(data, stored / "run", "--centers-dtype", "float32", "--label-smoothing", 0)
    assert "resumed: after step 10" in capsys.readouterr().out
    with np.load(stored / "finished.npz") as expected:
        for found, wanted in zip(weights(stored / "run"), expected.values(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3)


@pytest.mark.thorough
@pytest.mark.skipif(not IS_KERAS_3, reason="Keras 3 wrote it")
def test_a_stored_run_with_exclusions_and_the_head_s_settings_resumes(data, tmp_path, capsys):
    """Never write this folder again. It stopped after 10 of 15 steps, and keeps one checkpoint."""
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/run-1b", tmp_path / "stored")
    train(data, stored / "run")
    assert re.search(
        "excluded: 2 image.*resumed: after step 10", capsys.readouterr().out, re.DOTALL
    )
    with np.load(stored / "finished.npz") as expected:
        for found, wanted in zip(weights(stored / "run"), expected.values(), strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3)


def test_the_recipe_uses_public_names_only():
    running = Path(recipe.__file__).read_text().partition("if TYPE_CHECKING")
    assert "_src" not in running[0] and running[2].count("_src") == 1
    assert not re.search(r"\w\._[a-z]", running[2].replace("tf_flowext._src", ""))


@pytest.mark.parametrize("left", [0, 1])
def test_excluding_images_holds_out_the_same_identities(data, left):
    whole, source = datasets.load_identities(data), open_source(data)
    for seed in range(5):
        trained, held = choices.held_out(whole, seed)
        label = list(whole.names).index(trained.names[0])
        images = Stream(Subset(source, np.flatnonzero(source.labels == label)[left:]))
        rest, again = choices.held_out_alike(whole, images, seed)
        assert list(again.names) == list(held.names)
        assert list(rest.names) == list(trained.names)[1 - left :]
