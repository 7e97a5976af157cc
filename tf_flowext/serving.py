"""Runs exported models."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.export.serving import InferenceSession, ModelVersionPolicy, SessionOption

__all__ = ["InferenceSession", "ModelVersionPolicy", "SessionOption"]
__getattr__ = _fallback(__name__, __all__)
