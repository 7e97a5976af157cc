"""Checkpoints, in OneFlow's directory layout."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.checkpoints.formats import CheckpointError
from tf_flowext._src.checkpoints.reading import get
from tf_flowext._src.checkpoints.writing import save

__all__ = ["CheckpointError", "get", "save"]
__getattr__ = _fallback(__name__, __all__)
