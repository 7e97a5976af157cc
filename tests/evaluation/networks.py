"""Small networks with random weights and statistics."""

import json

import keras
import numpy as np

from tests.keras.head_support import policy


def network(shape=(8, 8, 3), precision="float32", seed=0):
    """It tells left from right and red from blue, and scales its own input."""
    with policy(precision):
        images = keras.Input(shape)
        x = keras.layers.Rescaling(1 / 127.5, -1)(images)
        x = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, strides=2)(x))
        x = keras.layers.Dropout(0.5)(keras.layers.PReLU(shared_axes=[1, 2])(x))
        x = (keras.layers.Flatten() if shape[0] else keras.layers.GlobalAveragePooling2D())(x)
        model = keras.Model(images, keras.layers.Dense(6)(x))
    random = np.random.default_rng(seed)
    model.set_weights(
        [random.normal(0, 0.3, x.shape) + ("variance" in x.name) * 2 for x in model.weights]
    )
    return model


def pictures(count, shape=(8, 8, 3)):
    return np.random.default_rng(count).integers(0, 256, (count, *shape)).astype(np.float32)


def write_run(folder, model, **settings):
    folder.mkdir()
    model.save(str(folder / "best.keras"))
    (folder / "settings.json").write_text(json.dumps({"format": 1, "mirror": True} | settings))
    return folder
