"""Another name for `flow.assign`."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.ops.assignment import system_assign as assign

__all__ = ["assign"]
__getattr__ = _fallback(__name__, __all__)
