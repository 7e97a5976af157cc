"""Annotations for a job's parameters and results."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.io.results import Bundle, Callback, ListNumpy, Numpy

__all__ = ["Bundle", "Callback", "ListNumpy", "Numpy"]
__getattr__ = _fallback(__name__, __all__)
