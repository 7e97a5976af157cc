"""The networks' constructors, in the manner of `keras.applications`."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence

import keras

from tf_flowext._src.applications import blocks, iresnet, mobilefacenet, pretrained, small
from tf_flowext._src.applications.blocks import Node
from tf_flowext._src.base import arguments

Weights = str | os.PathLike[str] | None


def IResNet18(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `r18`. The arguments are those of `IResNet50`."""
    embed = functools.partial(iresnet.embed, (2, 2, 2, 2))
    return _network("IResNet18", embed, input_shape, embedding_size, weights, name)


def IResNet34(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `r34`. The arguments are those of `IResNet50`."""
    embed = functools.partial(iresnet.embed, (3, 4, 6, 3))
    return _network("IResNet34", embed, input_shape, embedding_size, weights, name)


def IResNet50(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `r50`: a Keras model from RGB images in 0 to 255 to float32 embeddings.

    Args:
        input_shape: An image's `(height, width, channels)`.
        embedding_size: The length of an embedding.
        weights: None for random weights, or the path of a Keras weights file, or of arcface_torch's
            `backbone.pth`, `model.pt` or `checkpoint_gpu_0.pt`.
        name: The model's name.

    The network is from Deng et al., "ArcFace: Additive Angular Margin Loss for Deep Face
    Recognition" (2019).
    """
    embed = functools.partial(iresnet.embed, (3, 4, 14, 3))
    return _network("IResNet50", embed, input_shape, embedding_size, weights, name)


def IResNet100(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `r100`. The arguments are those of `IResNet50`."""
    embed = functools.partial(iresnet.embed, (3, 13, 30, 3))
    return _network("IResNet100", embed, input_shape, embedding_size, weights, name)


def IResNet200(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `r200`. The arguments are those of `IResNet50`."""
    embed = functools.partial(iresnet.embed, (6, 26, 60, 6))
    return _network("IResNet200", embed, input_shape, embedding_size, weights, name)


def MobileFaceNet(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """arcface_torch's `mbf`. The arguments are those of `IResNet50`."""
    return _network(
        "MobileFaceNet", mobilefacenet.embed, input_shape, embedding_size, weights, name
    )


def SmallNet(
    input_shape: Sequence[int] = (112, 112, 3),
    embedding_size: int = 512,
    weights: Weights = None,
    name: str | None = None,
) -> keras.Model:
    """A plain convolutional network that trains quickly on a CPU, for small sets of any subject.

    The arguments are those of `IResNet50`.
    """
    return _network("SmallNet", small.embed, input_shape, embedding_size, weights, name)


BACKBONES: Mapping[str, Callable[..., keras.Model]] = {
    "r18": IResNet18,
    "r34": IResNet34,
    "r50": IResNet50,
    "r100": IResNet100,
    "r200": IResNet200,
    "mbf": MobileFaceNet,
    "small": SmallNet,
}


def _network(
    op: str,
    embed: Callable[[Node, int], Node],
    input_shape: Sequence[int],
    embedding_size: int,
    weights: Weights,
    name: str | None,
) -> keras.Model:
    if not arguments.is_sequence(input_shape) or len(input_shape) != 3 or None in list(input_shape):
        raise ValueError(
            f"{op}: input_shape must be (height, width, channels), all known, got {input_shape!r}"
        )
    shape = arguments.integers(op, "input_shape", input_shape, minimum=1)
    embedding_size = arguments.integer(op, "embedding_size", embedding_size, minimum=1)
    if not isinstance(weights, str | os.PathLike | None):
        raise TypeError(f"{op}: weights must be None or a file's path, got {weights!r}")
    path = None if weights is None else arguments.local_path(op, "weights", weights)
    if path is not None and not path.is_file():
        raise FileNotFoundError(f"{op}: weights must be None or a file, and {path} is not a file")
    images = keras.Input(shape, name="images", dtype="float32")
    model = keras.Model(
        images, embed(blocks.scaled(images), embedding_size), name=name or op.lower()
    )
    if path is not None:
        pretrained.load(op, model, path)
    return model
