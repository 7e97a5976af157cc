"""Settings for the whole session."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.checkpoints.managers import enable_legacy_model_io, legacy_model_io_enabled
from tf_flowext._src.jobs.core.config import (
    compute_thread_pool_size,
    cpu_device_num,
    enable_tensor_float_32_compute,
    gpu_device_num,
    machine_num,
)
from tf_flowext._src.jobs.core.env import ctrl_port
from tf_flowext._src.ops.user_op_libraries import load_library
from tf_flowext._src.ops.user_op_libraries import load_library as load_library_now

__all__ = [
    "compute_thread_pool_size",
    "cpu_device_num",
    "ctrl_port",
    "enable_legacy_model_io",
    "enable_tensor_float_32_compute",
    "gpu_device_num",
    "legacy_model_io_enabled",
    "load_library",
    "load_library_now",
    "machine_num",
]
__getattr__ = _fallback(__name__, __all__)
