"""Hints for the ops in a block."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.utilities import scope_config as config

__all__ = ["config"]
__getattr__ = _fallback(__name__, __all__)
