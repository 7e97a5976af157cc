"""The optimizers. `Optimizer` describes the arguments that they share."""

from tf_flowext._src.base import arguments
from tf_flowext._src.jobs.train.optimizers import Names, Optimizer, Patterns, Schedule
from tf_flowext._src.updates import rules
from tf_flowext._src.updates.clipping import Clipping
from tf_flowext._src.updates.loss_scale import LossScale


class SGD(Optimizer):
    """Gradient descent: `m = momentum * m - lr * g`, then `w += m`."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        loss_scale_factor: float | None = None,
        momentum: float = 0.9,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Sgd(_share("SGD", "momentum", momentum))
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        super().__init__(rule, lr_scheduler, *shared)


class SGDW(Optimizer):
    """`SGD` with decoupled weight decay."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        loss_scale_factor: float | None = None,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Sgd(_share("SGDW", "momentum", momentum))
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        decay = (weight_decay, weight_decay_includes, weight_decay_excludes)
        super().__init__(rule, lr_scheduler, *shared, *decay)


class Adam(Optimizer):
    """Adam. Unlike Keras's, it has no bias correction unless asked."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        do_bias_correction: bool = False,
        loss_scale_factor: float | None = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Adam(*_moments("Adam", beta1, beta2, epsilon), bool(do_bias_correction))
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        super().__init__(rule, lr_scheduler, *shared)


class AdamW(Optimizer):
    """`Adam` with decoupled weight decay, which bias correction scales too."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        do_bias_correction: bool = False,
        loss_scale_factor: float | None = None,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Adam(*_moments("AdamW", beta1, beta2, epsilon), bool(do_bias_correction))
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        decay = (weight_decay, weight_decay_includes, weight_decay_excludes)
        super().__init__(rule, lr_scheduler, *shared, *decay)


class LazyAdam(Optimizer):
    """`Adam` with bias correction. Like the others, it is dense unless the job asks for rows."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        loss_scale_factor: float | None = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Adam(*_moments("LazyAdam", beta1, beta2, epsilon), corrects_bias=True)
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        super().__init__(rule, lr_scheduler, *shared)


class LAMB(Optimizer):
    """Adam's direction `u`, with each variable's rate scaled by `|w| / |u|`."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        loss_scale_factor: float | None = None,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Lamb(*_moments("LAMB", beta1, beta2, epsilon))
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        decay = (weight_decay, weight_decay_includes, weight_decay_excludes)
        super().__init__(rule, lr_scheduler, *shared, *decay)


class LARS(Optimizer):
    """Momentum SGD, with each variable's rate scaled by about `lars_coefficient * |w| / |g|`."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        momentum_beta: float = 0.9,
        epsilon: float = 1e-9,
        lars_coefficient: float = 0.0001,
        loss_scale_factor: float | None = None,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.Lars(
            _share("LARS", "momentum_beta", momentum_beta),
            _size("LARS", "epsilon", epsilon),
            _size("LARS", "lars_coefficient", lars_coefficient),
        )
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        decay = (weight_decay, weight_decay_includes, weight_decay_excludes)
        super().__init__(rule, lr_scheduler, *shared, *decay)


class RMSProp(Optimizer):
    """Divides the gradient by its running root mean square, or if `centered` its deviation."""

    def __init__(
        self,
        lr_scheduler: Schedule | float,
        decay_rate: float = 0.99,
        epsilon: float = 1e-8,
        centered: bool = False,
        loss_scale_factor: float | None = None,
        grad_clipping: Clipping | None = None,
        train_step_lbn: str | None = None,
        loss_scale_policy: LossScale | None = None,
        variables: Names = None,
    ) -> None:
        rule = rules.RmsProp(
            _share("RMSProp", "decay_rate", decay_rate),
            _size("RMSProp", "epsilon", epsilon),
            bool(centered),
        )
        shared = (loss_scale_factor, grad_clipping, train_step_lbn, loss_scale_policy, variables)
        super().__init__(rule, lr_scheduler, *shared)


def _share(op: str, name: str, value: float) -> float:
    return arguments.number(op, name, value, "[0, 1)")


def _size(op: str, name: str, value: float) -> float:
    return arguments.number(op, name, value, "[0, inf)")


def _moments(op: str, beta1: float, beta2: float, epsilon: float) -> tuple[float, float, float]:
    return _share(op, "beta1", beta1), _share(op, "beta2", beta2), _size(op, "epsilon", epsilon)
