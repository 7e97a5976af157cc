"""TF-TRT: which ops TensorRT would run, and running them there."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.run.accelerated import cache_int8_calibration, write_int8_calibration
from tf_flowext._src.tensorrt.api import Converted, analyze, convert
from tf_flowext._src.tensorrt.report import Engine, Rejected, Report
from tf_flowext._src.tensorrt.settings import TensorRTError

__all__ = [
    "Converted",
    "Engine",
    "Rejected",
    "Report",
    "TensorRTError",
    "analyze",
    "cache_int8_calibration",
    "convert",
    "write_int8_calibration",
]
__getattr__ = _fallback(__name__, __all__)
