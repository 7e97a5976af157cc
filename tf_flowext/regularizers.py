"""Penalties on weights."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.updates.regularizers import l1, l1_l2, l2

__all__ = ["l1", "l1_l2", "l2"]
__getattr__ = _fallback(__name__, __all__)
