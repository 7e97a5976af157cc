"""Fake quantisation, and the observers that choose its scale."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.ops.observers import min_max_observer, moving_average_min_max_observer
from tf_flowext._src.ops.quantization import fake_quantization

__all__ = ["fake_quantization", "min_max_observer", "moving_average_min_max_observer"]
__getattr__ = _fallback(__name__, __all__)
