"""Loss scaling."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.updates.loss_scale import dynamic_loss_scale, static_loss_scale

__all__ = ["dynamic_loss_scale", "static_loss_scale"]
__getattr__ = _fallback(__name__, __all__)
