"""The Keras optimizers. `RuleOptimizer` documents the keyword arguments that they share."""

from typing import Any

from tf_flowext._src.base import arguments
from tf_flowext._src.keras import base
from tf_flowext._src.keras.optimizer_base import RuleOptimizer
from tf_flowext._src.updates import rules, variants


class _Sgd(RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        momentum = arguments.number(type(self).__name__, "momentum", momentum, "[0, 1]")
        rule = (variants.Nesterov if nesterov and momentum else rules.Sgd)(momentum)
        own = {"momentum": momentum, "nesterov": bool(nesterov)}
        super().__init__(rule, own, learning_rate, **kwargs)


class _Adam(RuleOptimizer):
    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        own = _moment_settings(type(self).__name__, beta_1, beta_2, epsilon)
        kind = variants.AmsGrad if amsgrad else rules.Adam
        rule = kind(own["beta_1"], own["beta_2"], own["epsilon"], corrects_bias=True)
        super().__init__(rule, own | {"amsgrad": bool(amsgrad)}, learning_rate, **kwargs)


@base.registered
class SGDW(_Sgd):
    """Keras's SGD, with per-layer rates, per-layer weight decays and warm restarts."""


@base.registered
class LazySGD(_Sgd):
    """`SGDW` that updates, and decays, only the rows that a sparse gradient names."""

    is_lazy = True


@base.registered
class AdamW(_Adam):
    """Keras's Adam, with per-layer rates, per-layer weight decays and warm restarts."""


@base.registered
class LazyAdam(_Adam):
    """`AdamW` that updates, and decays, only the rows that a sparse gradient names."""

    is_lazy = True


@base.registered
class NadamW(RuleOptimizer):
    """Nadam, with per-layer rates, per-layer weight decays and warm restarts.

    The momentum at step `t` is `beta_1 * (1 - 0.96 ** (t * schedule_decay) / 2)`. Keras's own
    Nadam has a `schedule_decay` of 1.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        schedule_decay: float = 0.004,
        **kwargs: Any,
    ) -> None:
        own = _moment_settings("NadamW", beta_1, beta_2, epsilon)
        decay = arguments.number("NadamW", "schedule_decay", schedule_decay, "[0, inf)")
        rule = variants.Nadam(own["beta_1"], own["beta_2"], own["epsilon"], schedule_decay=decay)
        super().__init__(rule, own | {"schedule_decay": decay}, learning_rate, **kwargs)


def _moment_settings(op: str, beta_1: Any, beta_2: Any, epsilon: Any) -> dict[str, float]:
    return {
        "beta_1": arguments.number(op, "beta_1", beta_1, "[0, 1)"),
        "beta_2": arguments.number(op, "beta_2", beta_2, "[0, 1)"),
        "epsilon": arguments.number(op, "epsilon", epsilon, "(0, inf)"),
    }
