"""The protocols, against scikit-learn and literal loops."""

import tracemalloc

import keras
import numpy as np
import pytest
from sklearn.metrics import roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from tests.evaluation import reference
from tf_flowext import evaluation
from tf_flowext._src.datasets.pairs import Pairs
from tf_flowext._src.evaluation import curves, neighbours


def scored(count, decimals, share=0.3):
    random = np.random.default_rng(count)
    same = random.random(count) < share
    same[:2] = True, False
    return np.clip(random.normal(0.4 * same, 0.2), -1, 1).round(decimals), same


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("band", [1, 7, 10**6])
@pytest.mark.parametrize(("count", "decimals"), [(2, 9), (300, 0), (300, 2), (301, 9)])
def test_the_roc_has_scikit_learns_points(count, decimals, band, monkeypatch):
    monkeypatch.setattr(curves, "_BAND", band)
    scores, same = scored(count, decimals)
    np.testing.assert_array_equal(evaluation.roc(scores, same), roc_curve(same, scores)[:2])


@pytest.mark.parametrize("decimals", [2, 9])
def test_tar_is_that_of_the_nearest_point(decimals):
    scores, same = scored(3000, decimals, share=0.02)
    rates = [0, 1e-4, *np.geomspace(1e-3, 1, 30)]
    expected = reference.tar_at_nearest_far(scores, same, rates)
    assert evaluation.tar_at_nearest_far(scores, same, rates) == expected


def test_the_roc_needs_little_more_than_one_copy_of_the_scores(monkeypatch):
    monkeypatch.setattr(curves, "_BAND", 2**12)
    scores, same = scored(200_000, 15, share=0.002)
    assert peak_bytes(evaluation.roc, scores, same) < 1.5 * scores.nbytes


@pytest.mark.parametrize(("count", "decimals"), [(10, 9), (127, 9), (200, 2)])
def test_fold_accuracy_follows_the_published_loop(count, decimals):
    scores, same = scored(count, decimals)
    expected = reference.fold_accuracy(scores, same)
    assert evaluation.fold_accuracy(scores, same) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("mirror", [True, False])
def test_pair_scores_add_the_raw_mirror_before_normalising(mirror):
    random = np.random.default_rng(0)
    first, second = random.integers(0, 256, (2, 7, 4, 4, 3), np.uint8)
    layers = [keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(5)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    raw = lambda x: x.reshape(7, -1) @ model.get_weights()[0].astype(np.float64)
    left, right = (normalize(raw(x) + mirror * raw(np.flip(x, 2))) for x in (first, second))
    scores = evaluation.pair_scores(model, Pairs(first, second, np.ones(7, bool)), mirror, 3)
    np.testing.assert_allclose(scores, (left * right).sum(1), atol=1e-5)
    np.testing.assert_allclose(evaluation.embed(model, first, mirror), left, atol=1e-5)


@pytest.mark.parametrize("k", [1, 3, 40])
def test_nearest_is_a_full_sort(k, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK", 1)
    probes, gallery = np.split(np.random.default_rng(0).normal(size=(77, 6)), [37])
    cosines = cosine_similarity(probes, gallery)
    indices, found = evaluation.nearest(probes, gallery, k)
    np.testing.assert_array_equal(indices, np.argsort(-cosines)[:, :k])
    np.testing.assert_allclose(found, -np.sort(-cosines)[:, :k], atol=1e-6)


def test_the_earlier_neighbour_wins_a_tie():
    gallery = np.tile([[0, 1], [1, 0], [0, 0]], (30, 1))
    assert evaluation.nearest([[1, 0]], gallery, 4)[0].tolist() == [[1, 4, 7, 10]]


def test_retrieval_follows_its_definition(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK", 1)
    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat(np.arange(8), [1, 2, 9, 1, 20, 3, 3, 14]))
    embeddings = random.normal(size=(8, 5))[labels] + random.normal(size=(len(labels), 5))
    found = evaluation.retrieval_metrics(embeddings, [f"person {x}" for x in labels])
    assert found == pytest.approx(reference.retrieval(embeddings, labels))
    assert found["queries"] == 51


def test_retrieval_never_holds_all_the_cosines(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK", 2**16)
    embeddings = np.random.default_rng(0).normal(size=(3000, 4))
    peak = peak_bytes(evaluation.retrieval_metrics, embeddings, np.arange(3000) // 3)
    assert peak < 3000**2 * 4 / 20


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("roc", ([1, 2], [1, 1]), r"both true and false.*\[1\]"),
        ("roc", ([1, 2, 3], [1, 0, -1]), r"both true and false.*\[-1, 0, 1\]"),
        ("roc", ([1, np.nan], [1, 0]), "finite, got nan for pair 1"),
        ("roc", ([1], [1, 0]), r"shape \(2,\), got \(1,\)"),
        ("tar_at_nearest_far", ([1, 0], [1, 0], [2]), r"far must be in \[0, 1\], got 2"),
        ("fold_accuracy", ([1, 0], [1, 0]), "10 folds need as many pairs, got 2"),
        ("fold_accuracy", ([64, 0], [1, 0], 2), "must be cosines.*64"),
        ("nearest", ([[1, 0]], [[1, 0]], 2), "gallery's 1 rows, got 2"),
        ("nearest", ([[1, 0]], [[1, 0, 0]]), "2 features, and the gallery 3"),
        ("nearest", ([[1], [np.inf]], [[1]]), "row 1 is not"),
        ("retrieval_metrics", (np.eye(3), [0, 1, 2]), "must occur twice"),
        ("retrieval_metrics", (np.eye(3), [0, 0]), r"shape \(3,\), got \(2,\)"),
        ("embed", (np.sqrt, np.ones((2, 4, 4, 3))), r"\(2, features\), got \(2, 4, 4, 3\)"),
        ("embed", (np.sqrt, np.ones((4, 4, 3))), r"got \(4, 4, 3\)"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=f"evaluation.{name}: .*{message}"):
        getattr(evaluation, name)(*arguments)
