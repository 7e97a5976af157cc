import types

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_flowext.keras as fk


def pairs(count, digits):
    random = np.random.default_rng(0)
    same = random.random(count) < 0.4
    return (same + random.standard_normal(count)).round(digits), same


@pytest.mark.parametrize("digits", [0, 1, 12])
def test_the_roc_is_scikit_learn_s(digits):
    metrics = pytest.importorskip("sklearn.metrics")
    scores, same = pairs(503, digits)
    found = fk.verification_metrics(scores, same, far=[0, 0.01, 0.25])
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(same, scores))
    far, tar, _ = metrics.roc_curve(same, scores, drop_intermediate=False)
    for rate in (0, 0.01, 0.25):
        assert found[f"tar_at_far_{rate}"] == pytest.approx(tar[far <= rate].max())


@pytest.mark.parametrize("digits", [0, 12])
def test_each_fold_uses_the_threshold_of_the_others(digits):
    (scores, same), accuracies = pairs(120, digits), []
    for fold in range(10):
        held = np.arange(120) // 12 == fold
        known = np.unique(scores[~held])[::-1]
        options = [np.inf, *(known[1:] + known[:-1]) / 2, -np.inf]
        best = max(options, key=lambda t: np.sum((scores[~held] > t) == same[~held]))
        accuracies.append(np.mean((scores[held] > best) == same[held]))
    assert fk.verification_metrics(scores, same)["accuracy"] == pytest.approx(np.mean(accuracies))


def test_a_diverged_network_scores_nan():
    assert np.isnan([*fk.verification_metrics([np.nan, 1], [0, 1], folds=2).values()]).all()


def test_the_callback_logs_to_the_history_and_to_tensorboard(tmp_path):
    angles = np.array([0.1, 0.2, 0.3, 1.0, 0.4, 2.0])
    first, second = np.tile([5.0, 0], (6, 1)), np.stack([np.cos(angles), np.sin(angles)], 1)
    second *= np.arange(1, 7)[:, None]
    settings = {"far": [0, 0.5], "folds": 2, "log_dir": tmp_path, "name": "lfw"}
    callback = fk.Verification(first, second, [1, 0, 1, 0, 1, 0], **settings)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, None, False, "identity")])
    model.compile(fk.SGDW(0.0), "mse")
    history = model.fit(first, first, epochs=2, callbacks=[callback], verbose=0).history

    # The second pair outranks two of the three true ones. Each fold's threshold errs once.
    wanted = {"auc": 7 / 9, "tar_at_far_0": 1 / 3, "tar_at_far_0.5": 1, "accuracy": 2 / 3}
    assert callback.evaluate(lambda x: x) == pytest.approx(wanted)
    logged = {}
    for record in tf.data.TFRecordDataset(sorted(map(str, (tmp_path / "lfw").iterdir()))):
        event = tf.compat.v1.Event.FromString(record.numpy())
        for value in event.summary.value:
            assert value.metadata.plugin_data.plugin_name == "scalars"
            logged[value.tag, event.step] = float(tf.make_ndarray(value.tensor))
    for key, value in wanted.items():
        assert history[f"lfw_{key}"] == pytest.approx([value] * 2)
        assert [logged[f"verification/{key}", n] for n in (0, 1)] == pytest.approx([value] * 2)


@pytest.mark.parametrize("mirror", [False, True])
def test_pairs_alone_are_named_and_mirrored(mirror):
    random = np.random.default_rng(0)
    first, second = random.integers(256, size=(2, 60, 2, 3, 3), dtype="u1")
    same, kernel = np.arange(60) % 2 == 0, random.normal(size=(18, 4)).astype("f")
    model = keras.Sequential(
        [keras.Input((2, 3, 3)), keras.layers.Flatten(), keras.layers.Dense(4)]
    )
    model.set_weights([kernel, np.zeros(4)])
    a, b = (
        (x + mirror * x[:, :, [2, 1, 0]]).reshape(60, 18) @ kernel for x in (first / 1, second / 1)
    )
    cosines = np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    wanted = fk.verification_metrics(cosines, same)

    lfw, logs = types.SimpleNamespace(first=first, second=second, same=same, name="lfw"), {}
    fk.Verification(lfw, mirror=mirror, embed=model).on_epoch_end(0, logs)
    assert logs == pytest.approx({f"lfw_{key}": value for key, value in wanted.items()})
    assert fk.Verification(lfw, name="other").name == "other"
    batches = [tf.data.Dataset.from_tensor_slices(x).batch(30) for x in (first, second)]
    callback = fk.Verification(*batches, same=same, mirror=mirror)
    assert (callback.name, callback.evaluate(model)) == ("verification", pytest.approx(wanted))


def test_bad_input():
    x = np.ones((4, 2))
    with pytest.raises(TypeError, match="either a Pairs alone, or first, second and same; got str"):
        fk.Verification("lfw.bin")
    with pytest.raises(ValueError, match=r"mirror needs images of shape .* got \(4, 2\)"):
        fk.Verification(x, x, [1, 0, 1, 0], folds=2, mirror=True)
    with pytest.raises(ValueError, match="both true and false"):
        fk.Verification(x, x, [1, 1, 1, 1], folds=2)
    with pytest.raises(ValueError, match="10 folds need as many pairs, got 4"):
        fk.Verification(x, x, [1, 0, 1, 0])
    with pytest.raises(ValueError, match=r"there are 4 pairs, got shape \(3, 2\)"):
        fk.Verification(x, x[:3], [1, 0, 1, 0], folds=2)
    with pytest.raises(ValueError, match=r"embeddings must have shape \(4, features\)"):
        fk.Verification(x, x, [1, 0, 1, 0], folds=2).evaluate(lambda x: [x, x])
