"""Checkpoints of all variables, by path or by date."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.checkpoints.managers import CheckPoint, SimpleCheckPointManager

__all__ = ["CheckPoint", "SimpleCheckPointManager"]
__getattr__ = _fallback(__name__, __all__)
