"""Writes predict jobs as a TensorFlow SavedModel."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.export.builders import GraphBuilder, ModelBuilder, SignatureBuilder

__all__ = ["GraphBuilder", "ModelBuilder", "SignatureBuilder"]
__getattr__ = _fallback(__name__, __all__)
