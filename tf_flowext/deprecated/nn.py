"""The older `nn.Module`, for `flow.find_or_create_module`."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.modules import NamedModule as Module

__all__ = ["Module"]
__getattr__ = _fallback(__name__, __all__)
