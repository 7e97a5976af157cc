"""Losses for the older training configuration."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.train.optimizers import add_loss

__all__ = ["add_loss"]
__getattr__ = _fallback(__name__, __all__)
