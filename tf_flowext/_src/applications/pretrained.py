"""Gives a network the weights in a file."""

from pathlib import Path

import keras


def load(op: str, model: keras.Model, path: Path) -> None:
    """Assigns the weights in `path`."""
    model.load_weights(str(path))
