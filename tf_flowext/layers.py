"""Ops that own variables."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.layers.batch_norm import (
    batch_normalization,
    batch_normalization_add_relu,
    batch_normalization_relu,
)
from tf_flowext._src.layers.categorical import categorical_ordinal_encoder
from tf_flowext._src.layers.convolution import conv1d, conv2d, conv3d
from tf_flowext._src.layers.dense import dense
from tf_flowext._src.layers.normalization import layer_norm
from tf_flowext._src.layers.partial_fc import partial_fc
from tf_flowext._src.layers.prelu import prelu
from tf_flowext._src.ops.layer_norm import layer_norm_grad, layer_norm_param_grad
from tf_flowext._src.ops.upsampling import upsample_2d

__all__ = [
    "batch_normalization",
    "batch_normalization_add_relu",
    "batch_normalization_relu",
    "categorical_ordinal_encoder",
    "conv1d",
    "conv2d",
    "conv3d",
    "dense",
    "layer_norm",
    "layer_norm_grad",
    "layer_norm_param_grad",
    "partial_fc",
    "prelu",
    "upsample_2d",
]
__getattr__ = _fallback(__name__, __all__)
