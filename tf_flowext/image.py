"""Ops on batches of images."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.data.batching import batch_align, crop_mirror_normalize, resize, target_resize
from tf_flowext._src.data.images import decode, flip, normalize, random_crop

CropMirrorNormalize = crop_mirror_normalize
Resize = resize

__all__ = [
    "CropMirrorNormalize",
    "Resize",
    "batch_align",
    "crop_mirror_normalize",
    "decode",
    "flip",
    "normalize",
    "random_crop",
    "resize",
    "target_resize",
]
__getattr__ = _fallback(__name__, __all__)
