"""The native kernels, on plain tensors: eagerly, in `tf.function`, under XLA or in a v1 graph."""

from tf_flowext._src.head.loss import margin_softmax_loss
from tf_flowext._src.kernels.causal_softmax import causal_softmax
from tf_flowext._src.kernels.combined_margin_loss import combined_margin_loss
from tf_flowext._src.kernels.fused_scale_tril import fused_scale_tril
from tf_flowext._src.kernels.partial_fc_sample import partial_fc_sample
from tf_flowext._src.native.dispatch import implementation

__all__ = [
    "causal_softmax",
    "combined_margin_loss",
    "fused_scale_tril",
    "implementation",
    "margin_softmax_loss",
    "partial_fc_sample",
]
