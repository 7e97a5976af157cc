"""Marks for TensorFlow's profiler."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.profiler import nvtx_end, nvtx_start, range_pop, range_push

__all__ = ["nvtx_end", "nvtx_start", "range_pop", "range_push"]
__getattr__ = _fallback(__name__, __all__)
