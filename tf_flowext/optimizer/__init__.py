"""Optimizers and learning-rate schedules."""

from tf_flowext._src.base.coverage import fallback as _fallback
from tf_flowext._src.jobs.train.optimizer_kinds import (
    LAMB,
    LARS,
    SGD,
    SGDW,
    Adam,
    AdamW,
    LazyAdam,
    RMSProp,
)
from tf_flowext._src.jobs.train.optimizers import CombinedOptimizer, CustomScheduler
from tf_flowext._src.updates.schedules import (
    CosineScheduler,
    ExponentialScheduler,
    InverseTimeScheduler,
    LinearCosineScheduler,
    NaturalExpScheduler,
    PiecewiseConstantScheduler,
    PiecewiseScalingScheduler,
    PolynomialScheduler,
)
from tf_flowext._src.updates.schedules import PolynomialScheduler as PolynomialSchduler
from tf_flowext.optimizer import grad_clipping, loss_scale, warmup

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "SGDW",
    "Adam",
    "AdamW",
    "CombinedOptimizer",
    "CosineScheduler",
    "CustomScheduler",
    "ExponentialScheduler",
    "InverseTimeScheduler",
    "LazyAdam",
    "LinearCosineScheduler",
    "NaturalExpScheduler",
    "PiecewiseConstantScheduler",
    "PiecewiseScalingScheduler",
    "PolynomialSchduler",
    "PolynomialScheduler",
    "RMSProp",
    "grad_clipping",
    "loss_scale",
    "warmup",
]
__getattr__ = _fallback(__name__, __all__)
