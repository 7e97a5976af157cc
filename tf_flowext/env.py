"""The machines that jobs run on."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.core.env import ctrl_port, init, machine, timeout
from tf_flowext._src.sharding.connection import MachineError

__all__ = ["MachineError", "ctrl_port", "init", "machine", "timeout"]
__getattr__ = _fallback(__name__, __all__)
