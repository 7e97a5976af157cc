"""Export to ONNX."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.export.onnx_export import export

__all__ = ["export"]
__getattr__ = _fallback(__name__, __all__)
