"""Embedding networks for Keras 3 and Keras 2, in the manner of `keras.applications`."""

from tf_flowext._src.applications.crops import check_crops
from tf_flowext._src.applications.networks import (
    BACKBONES,
    IResNet18,
    IResNet34,
    IResNet50,
    IResNet100,
    IResNet200,
    MobileFaceNet,
    SmallNet,
)

__all__ = [
    "BACKBONES",
    "IResNet18",
    "IResNet34",
    "IResNet50",
    "IResNet100",
    "IResNet200",
    "MobileFaceNet",
    "SmallNet",
    "check_crops",
]
