"""A small set of identities, a tiny network, and the command line for training on them."""

import json

import keras
import numpy as np
from PIL import Image

from tf_flowext._src.cli.main import main

SIZE = 8


def write_identities(root, count=12, each=6):
    """Each identity is a pattern of its own, under noise."""
    random = np.random.RandomState(0)
    for identity in range(count):
        (folder := root / f"person {identity}").mkdir(parents=True)
        pattern = random.uniform(40, 215, (SIZE, SIZE, 3))
        for index in range(each):
            pixels = (pattern + random.normal(0, 15, pattern.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return root


def write_network(path, dropout=0.0):
    keras.utils.set_random_seed(5)
    layers = [
        keras.Input((SIZE, SIZE, 3)),
        keras.layers.Rescaling(1 / 127.5, -1),
        keras.layers.Flatten(),
        keras.layers.Dropout(dropout),
        keras.layers.Dense(6),
        keras.layers.BatchNormalization(momentum=0.5),
    ]
    keras.Sequential(layers).save(str(path))
    return path


def arguments(data, out, /, *flags, **config):
    """The command's arguments. `config` goes into a file beside `out`."""
    (path := out.with_suffix(".json")).write_text(json.dumps(config))
    return ["train", *map(str, [data, "--out", out, "--config", path, *flags])]


def train(*given, **config):
    main(arguments(*given, **config))


def weights(run):
    return keras.models.load_model(str(run / "last.keras"), compile=False).get_weights()
