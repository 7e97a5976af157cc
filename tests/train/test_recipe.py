"""The defaults of `train`, its schedule, and what it does to images."""

import json

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.train import runs
from tf_flowext import datasets, margins
from tf_flowext._src.cli.train import recipe, settings


def test_the_defaults_for_ms1m_on_eight_gpus_are_arcface_torch_s():
    found = settings.completed({}, 5_179_510, 93_431, 8)
    published = {"backbone": "r50", "size": 112, "embedding_size": 512, "epochs": 20}
    published |= {"batch_size": 1024, "learning_rate": 0.1, "l2": 5e-4, "clip_norm": 5}
    published |= {"scale": 64, "sample_rate": 1, "warmup_steps": 0, "validate_every": 2000}
    assert vars(found).items() >= (published | {"mirror": True, "augment": False}).items()
    assert recipe.margin_options(found.margin, []) == {"m2": 0.5}
    assert settings.completed({}, 5_179_510, 93_431, 1).learning_rate == 0.02
    large = settings.completed({"batch_size": 4096, "backbone": "mbf"}, 42_474_557, 2_059_906, 8)
    assert (large.learning_rate, large.sample_rate, large.l2) == (0.4, 0.2, 1e-4)
    assert large.warmup_steps == 2 * (42_474_557 // 4096)


@given(st.integers(16, 10**8), st.integers(1, 8))
def test_the_rounds_cover_the_epochs_with_less_than_a_step_each_to_spare(images, devices):
    found = settings.completed({}, images, 2, devices)
    rounds, length = found.rounds(images)
    assert 0 <= rounds * length - found.epochs * (images // found.batch_size) < rounds
    assert length <= found.validate_every and found.batch_size % devices == 0


@pytest.mark.parametrize(
    "text, options",
    [
        ("CosFace", {"m2": 0, "m3": 0.4}),
        ("cosface:0.35", {"m2": 0, "m3": 0.35}),
        (0.3, {"m2": 0.3}),
        ("adaface", {"m2": 0, "adaface_margin": 0.4}),
        ("arcface_easy:0.3", {"margin": margins.ArcFace(0.3, easy_margin=True)}),
        ("MagFace", {"margin": margins.MagFace()}),
        ("elasticface", {"margin": margins.ElasticFace(0.5)}),
        ("elasticface-cos", {"margin": margins.ElasticFace(0.35, kind="cos")}),
        ("curricularface", {"margin": margins.CurricularFace()}),
        ("intertopk", {"margin": margins.InterTopK()}),
        ("dynamic:0.4", {"margin": margins.PerClass.from_counts([1, 2], high=0.4)}),
    ],
)
def test_margins_by_name(text, options):
    found = recipe.margin_options(settings.checked({"margin": text})["margin"], [0, 1, 1])
    assert repr(found) == repr(options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "c.json").write_text(json.dumps({"--Batch-Size": 4}), encoding)
    assert settings.read_config(path) == {"batch_size": 4}


def test_the_rate_rises_and_falls_in_lines():
    rates = [recipe.RiseAndFall(0.8, 3, 7)(step) for step in range(9)]
    np.testing.assert_allclose(rates, [0.2, 0.4, 0.6, 0.8, 0.6, 0.4, 0.2, 0, 0], atol=1e-7)


def test_a_batch_depends_on_its_step_alone(tmp_path):
    identities = datasets.load_identities(runs.write_identities(tmp_path, 4, 4))
    chosen = settings.completed({"size": runs.SIZE, "batch_size": 5}, 16, 4, 1)
    whole, later = (
        list(recipe.batches(chosen, identities, x, 8).as_numpy_iterator()) for x in (0, 4)
    )
    assert len(whole) >= 8 and len(later) == len(whole) - 4
    np.testing.assert_equal(later, whole[4:])
    assert not np.array_equal(whole[0][1], whole[3][1])


def test_each_image_is_mirrored_and_varied_on_its_own():
    ramp = np.linspace(60, 190, 16).astype(np.uint8)
    images, seed = tf.constant(np.tile(ramp[None, None, :, None], (200, 16, 1, 3))), [1, 2]
    rows = recipe.mirrored(images, seed).numpy()[:, 0, :, 0]
    is_kept, is_mirrored = (rows == ramp).all(1), (rows == ramp[::-1]).all(1)
    assert (is_kept | is_mirrored).all() and 70 < is_kept.sum() < 130
    varied = recipe.augmented(images, seed).numpy().astype(int)
    assert len({each.tobytes() for each in varied}) > 190 and (np.diff(varied, axis=2) >= 0).all()
    assert abs(varied.mean() - ramp.mean()) < 5


def test_a_batch_of_unreadable_images_becomes_two_ignored_ones(tmp_path):
    for path in runs.write_identities(tmp_path, 2, 2).glob("*/*.png"):
        path.write_bytes(path.read_bytes()[:40])
    chosen = settings.completed({"size": runs.SIZE, "batch_size": 4}, 4, 2, 1)
    images, labels = next(iter(recipe.batches(chosen, datasets.load_identities(tmp_path), 0, 1)))
    assert images.shape == (2, runs.SIZE, runs.SIZE, 3) and labels.numpy().tolist() == [-1, -1]
