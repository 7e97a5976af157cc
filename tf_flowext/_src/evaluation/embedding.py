"""Runs a network over images, and over their mirrors."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.base.progress import Progress
from tf_flowext._src.datasets.pairs import Pairs

Function = Callable[[np.ndarray], Any]


def embed(model: Any, images: Any, mirror: bool = True, batch_size: int = 128) -> np.ndarray:
    """The float32 unit embedding of each image, of shape `(images, features)`.

    Args:
        model: A Keras model, a result of `load_model`, or any function from a float32 batch of
            images to their embeddings.
        images: RGB from 0 to 255, of shape `(images, height, width, 3)`.
        mirror: Adds the embedding of each image's left-right mirror before normalising.
        batch_size: How many images the model takes at once.
    """
    return unit(_of_arrays("evaluation.embed", model, [images], mirror, batch_size))


def pair_scores(model: Any, pairs: Pairs, mirror: bool = True, batch_size: int = 128) -> np.ndarray:
    """The cosine between the embeddings of each pair's two images.

    Args:
        model: A Keras model, a result of `load_model`, or any function from a float32 batch of
            images to their embeddings.
        pairs: What `datasets.load_pairs` gives.
        mirror: Adds the embedding of each image's left-right mirror, as the published figures do.
        batch_size: How many images the model takes at once.
    """
    op = "evaluation.pair_scores"
    if len(pairs.first) != len(pairs.second):
        raise ValueError(
            f"{op}: pairs has {len(pairs.first)} first images and {len(pairs.second)} second ones"
        )
    rows = _of_arrays(op, model, [pairs.first, pairs.second], mirror, batch_size)
    return np.einsum("ij,ij->i", *np.split(unit(rows.astype(np.float64)), 2))


def unit(rows: np.ndarray) -> np.ndarray:
    """Scales each row to length 1, in place. A row of zeros stays so."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    rows /= np.where(lengths == 0, 1, lengths)[:, None]
    return rows


def function_of(op: str, model: Any) -> Function:
    """`model` as a function of a float32 batch. A Keras model is traced once for all batch sizes."""
    if not callable(model):
        raise TypeError(
            f"{op}: model must be a Keras model or a function, got {model!r:.80}; open a file with "
            "evaluation.load_model"
        )
    if not isinstance(model, keras.layers.Layer):
        return model
    forward = tf.function(lambda images: model(images, training=False), autograph=False)
    return lambda x: forward.get_concrete_function(tf.TensorSpec([None, *x.shape[1:]]))(x)


def stream(
    op: str, model: Any, batches: Iterable[tuple[Any, Any]], count: int, mirror: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each batch of images and their keys, the embeddings before normalising, and the keys."""
    function = function_of(op, model)
    with Progress("embedding", count, unit=" images") as progress:
        for images, keys in batches:
            if len(images := np.asarray(images, np.float32)):
                rows = _rows(op, function, images)
                if mirror:
                    rows = rows + _rows(op, function, np.ascontiguousarray(images[:, :, ::-1]))
                yield rows, np.asarray(keys)
                progress.advance(len(images))


def collect(
    op: str, model: Any, batches: Iterable[tuple[Any, Any]], count: int, mirror: bool
) -> tuple[np.ndarray, np.ndarray]:
    """All that `stream` gives for at most `count` images, with no second copy in memory."""
    found, keys, filled = np.empty((0, 0), np.float32), np.empty(count, np.int64), 0
    for rows, batch_keys in stream(op, model, batches, count, mirror):
        if not filled:
            found = np.empty((count, rows.shape[1]), np.float32)
        found[filled : filled + len(rows)], keys[filled : filled + len(rows)] = rows, batch_keys
        filled += len(rows)
    return found[:filled], keys[:filled]


def _of_arrays(op: str, model: Any, arrays: list[Any], mirror: bool, batch_size: int) -> np.ndarray:
    size = arguments.integer(op, "batch_size", batch_size, minimum=1)
    arrays = [arguments.numeric_array(f"{op}: images", each) for each in arrays]
    for each in arrays:
        if each.ndim != 4 or not len(each):
            raise ValueError(
                f"{op}: images must have shape (images, height, width, channels), with at least "
                f"one image, got {each.shape}"
            )
    batches = ((each[i : i + size], 0) for each in arrays for i in range(0, len(each), size))
    return collect(op, model, batches, sum(map(len, arrays)), mirror)[0]


def _rows(op: str, function: Function, images: np.ndarray) -> np.ndarray:
    found = function(images)
    is_nested = tf.nest.is_nested(found)
    shape = tf.nest.map_structure(np.shape, found) if is_nested else np.shape(found)
    if is_nested or len(shape) != 2 or shape[0] != len(images):
        raise ValueError(
            f"{op}: the model must give one array of shape ({len(images)}, features), got {shape}"
        )
    return np.asarray(found).astype(np.float32, copy=False)
