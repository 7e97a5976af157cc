"""Matrix products."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.ops.linalg import matmul

__all__ = ["matmul"]
__getattr__ = _fallback(__name__, __all__)
