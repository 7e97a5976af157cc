"""Learning-rate warmups."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.updates.schedules import constant, linear

__all__ = ["constant", "linear"]
__getattr__ = _fallback(__name__, __all__)
