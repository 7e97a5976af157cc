"""Activations, convolution, pooling, normalisation and losses."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.modules import Module
from tf_flowext._src.layers.normalization import (
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from tf_flowext._src.ops.activations import (
    elu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    mish,
    relu,
    relu6,
    swish,
)
from tf_flowext._src.ops.attention import fused_self_attention_query_mul_key_and_value
from tf_flowext._src.ops.batch_norm import batch_normalization
from tf_flowext._src.ops.convolution import compat_conv2d, conv1d, conv2d, conv3d
from tf_flowext._src.ops.deconvolution import conv2d_transpose, torch_conv2d_transpose
from tf_flowext._src.ops.dropout import (
    dropout,
    fused_bias_add_dropout,
    fused_bias_add_gelu,
    random_mask_like,
)
from tf_flowext._src.ops.layer_norm import layer_norm
from tf_flowext._src.ops.linalg import bias_add
from tf_flowext._src.ops.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    KLDivLoss,
    L1Loss,
    MarginRankingLoss,
    MSELoss,
    TripletMarginLoss,
)
from tf_flowext._src.ops.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tf_flowext._src.ops.reductions import moments
from tf_flowext._src.ops.softmax import (
    logsoftmax,
    sigmoid_cross_entropy_with_logits,
    softmax,
    softmax_cross_entropy_with_logits,
    softmax_grad,
    sparse_cross_entropy,
    sparse_softmax_cross_entropy_with_logits,
)
from tf_flowext._src.ops.softmax import (
    sparse_softmax_cross_entropy_with_logits as distributed_sparse_softmax_cross_entropy_with_logits,
)
from tf_flowext._src.ops.triangles import fused_scale_tril, fused_scale_tril_softmax_dropout, tril
from tf_flowext._src.ops.upsampling import PixelShuffle, PixelShufflev2

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "MarginRankingLoss",
    "Module",
    "PixelShuffle",
    "PixelShufflev2",
    "TripletMarginLoss",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_normalization",
    "bias_add",
    "compat_conv2d",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "distributed_sparse_softmax_cross_entropy_with_logits",
    "dropout",
    "elu",
    "fused_bias_add_dropout",
    "fused_bias_add_gelu",
    "fused_scale_tril",
    "fused_scale_tril_softmax_dropout",
    "fused_self_attention_query_mul_key_and_value",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "layer_norm",
    "leaky_relu",
    "logsoftmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "moments",
    "random_mask_like",
    "relu",
    "relu6",
    "sigmoid_cross_entropy_with_logits",
    "softmax",
    "softmax_cross_entropy_with_logits",
    "softmax_grad",
    "sparse_cross_entropy",
    "sparse_softmax_cross_entropy_with_logits",
    "swish",
    "torch_conv2d_transpose",
    "tril",
]
__getattr__ = _fallback(__name__, __all__)
