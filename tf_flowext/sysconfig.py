"""What the installed TensorFlow was built with."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.compat.utilities import with_cuda, with_xla

__all__ = ["with_cuda", "with_xla"]
__getattr__ = _fallback(__name__, __all__)
