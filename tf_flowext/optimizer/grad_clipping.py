"""Gradient clipping."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.updates.clipping import by_global_norm, by_root_mean_square, by_value

__all__ = ["by_global_norm", "by_root_mean_square", "by_value"]
__getattr__ = _fallback(__name__, __all__)
