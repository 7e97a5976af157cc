"""The base class of every margin, ours and a user's."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.head.margins.context import Context
from tf_flowext._src.kernels import checks

_Self = TypeVar("_Self", bound="Margin")


class _Value(type):
    """Keeps the arguments that each instance was made from, which also marks it as finished."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        made = super().__call__(*args, **kwargs)
        vars(made)["_arguments"] = cls.__signature__.bind(*args, **kwargs)
        return made

    @property
    def __signature__(cls) -> inspect.Signature:
        whole = inspect.signature(cls.__init__)  # type: ignore[misc]
        return whole.replace(parameters=list(whole.parameters.values())[1:])


class Margin(metaclass=_Value):
    """A margin for `PartialFC(margin=)`. A subclass defines `call`.

    Example:
        >>> class Quadratic(Margin):
        ...     def __init__(self, m=0.5):
        ...         self.m = m
        ...
        ...     def call(self, cosines, labels, norms):
        ...         return cosines - self.m * (1 - cosines) ** 2
        >>> Quadratic(0.25)([0.0, 0.5]).numpy().tolist()
        [-0.25, 0.4375]

    A margin never changes once it is made, and its config is its constructor's arguments. Its
    methods see the global batch of all replicas, and the step as `self.context`.

    Attributes:
        tunable: The names of the attributes that may change between steps, with no new trace. They
            must be numbers, and in a step they are scalar tensors.
        neutral: For some of those, the value that gives no margin. The warm-up starts from there.
            If it is empty, the warm-up goes from the plain cosines to `call`'s.
        first_state: The running state before any training, as numbers. `update` moves it on.
        nearest: How many of each example's nearest other classes go through `call_nearest`.
    """

    tunable: ClassVar[Sequence[str]] = ()
    neutral: ClassVar[Mapping[str, float]] = {}
    first_state: Sequence[float] = ()
    nearest: int = 0
    context: Context
    _arguments: inspect.BoundArguments

    def __init__(self) -> None:
        pass

    def call(self, cosines: tf.Tensor, labels: tf.Tensor, norms: tf.Tensor) -> tf.Tensor:
        """Each example's cosine to its own class, with the margin. All have shape `(batch,)`.

        Args:
            cosines: Strictly between -1 and 1, so that `tf.acos` has a finite gradient.
            labels: The int64 classes.
            norms: The embeddings' lengths. Like the cosines, they take a gradient.
        """
        raise NotImplementedError(f"{type(self).__name__} must define call(cosines, labels, norms)")

    def extra_loss(self, cosines: tf.Tensor, labels: tf.Tensor, norms: tf.Tensor) -> Any:
        """A term to add to each example's loss, of shape `(batch,)`, or None."""
        return None

    def update(self, cosines: tf.Tensor, labels: tf.Tensor, norms: tf.Tensor) -> Any:
        """The running state after this batch. A training step calls it first, with no gradient.

        A result that is not finite, such as the mean of no examples, leaves the state as it was.
        """
        return self.context.state

    def mine(self, cosines: tf.Tensor, labels: tf.Tensor, norms: tf.Tensor) -> Any:
        """`(threshold, a, b)`: another class's cosine `c` above `threshold` becomes `c * (a + b * c)`.

        Each is a scalar or has shape `(batch,)`, and takes no gradient. None changes no class.
        """
        return None

    def call_nearest(self, cosines: tf.Tensor) -> tf.Tensor:
        """The cosines to the nearest other classes with their margin, `(batch, nearest)`."""
        return cosines

    def check_classes(self, num_classes: int) -> None:
        """Raises `ValueError` if this margin does not suit a head with that many classes."""

    def with_classes(self, keep: Sequence[int], add: int) -> "Margin":
        """The margin for a head that has the classes `keep` of this one's, and then `add` more."""
        return self

    def __call__(self, cosines: Any, labels: Any = None, norms: Any = None) -> tf.Tensor:
        """`call`, as an untrained head would evaluate it. Labels default to 0, and norms to 1."""
        op = type(self).__name__
        cosines = checks.tensor(op, "cosines", cosines, (tf.float32, tf.float64))
        cosines, dtype = checks.with_rank(op, "cosines", cosines, 1), cosines.dtype
        labels = tf.zeros_like(cosines, tf.int64) if labels is None else labels
        labels = checks.labels_for(op, labels, cosines, "cosines")
        (size,) = checks.shape_of(cosines)
        norms = checks.per_example(op, "norms", 1 if norms is None else norms, size, dtype)
        context = Context(False, tf.constant(self.first_state, dtype), tf.ones_like(labels, bool))
        settings = [tf.constant(value, dtype) for value in settings_of(self)]
        return in_step(self, settings, context).call(cosines, labels, norms + 0 * cosines)

    def replace(self: _Self, **changes: Any) -> _Self:
        """A margin like this one, with some of its constructor's arguments changed."""
        return type(self).from_config(self.get_config() | changes)

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, with arrays as lists."""
        self._arguments.apply_defaults()
        config: dict[str, Any] = {}
        for name, value in self._arguments.arguments.items():
            kind = self._arguments.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                config |= value
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                config[name] = value
            elif value:
                raise TypeError(f"{type(self).__name__}: to be saved, pass its *{name} by name")
        plain = {name: arguments.plain(value) for name, value in config.items()}
        return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in plain.items()}

    @classmethod
    def from_config(cls: type[_Self], config: Mapping[str, Any]) -> _Self:
        """The margin that `get_config` describes."""
        return cls(**config)

    def __reduce__(self) -> Any:
        return type(self).from_config, (self.get_config(),)

    def __repr__(self) -> str:
        shown = (
            f"{name}=[{len(x)} values]" if isinstance(x, list) and x[8:] else f"{name}={x!r}"
            for name, x in self.get_config().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: Any) -> None:
        # A traced step and a saved config would both miss the change.
        if "_arguments" in vars(self):
            raise AttributeError(
                f"{type(self).__name__}: a margin does not change once it is made, so {name} cannot "
                f"be set. Use head.margin = head.margin.replace({name}=...), or for running state "
                "first_state and update"
            )
        super().__setattr__(name, value)


def settings_of(margin: Margin) -> tuple[Any, ...]:
    """The values of a margin's `tunable` attributes."""
    return tuple(getattr(margin, name) for name in margin.tunable)


def in_step(margin: _Self, settings: Sequence[tf.Tensor], context: Context) -> _Self:
    """A copy of `margin` for one step, with tensors for its `tunable` attributes."""
    copy = object.__new__(type(margin))
    vars(copy).update(vars(margin), context=context)
    vars(copy).update(zip(margin.tunable, settings, strict=True))
    return copy


def overrides(margin: Margin, method: str) -> bool:
    """Whether `margin` has its own form of one of `Margin`'s methods."""
    return getattr(type(margin), method) is not getattr(Margin, method)


def checked(op: str, margin: Any, num_classes: int | None) -> Margin:
    """The margin that a user passed to `op`, for a head of `num_classes` if that is known."""
    if not isinstance(margin, Margin):
        raise TypeError(
            f"{op}: margin must be an instance of tf_flowext.margins.Margin, such as ArcFace(0.5), "
            f"got {margin!r}"
        )
    kind = type(margin).__name__
    if not overrides(margin, "call"):
        raise TypeError(f"{op}: {kind} must define call(self, cosines, labels, norms)")
    if "context" in vars(margin):
        raise ValueError(f"{op}: a step sets {kind}.context, so give that attribute another name")
    for name, value in vars(margin).items():
        if hasattr(value, "assign") or hasattr(value, "trainable_variables"):
            raise TypeError(
                f"{op}: {kind}.{name} holds variables, which would be neither trained nor saved. "
                "Use tunable for a schedule, and first_state for running state"
            )
    if isinstance(margin.tunable, str) or not set(margin.neutral) <= set(margin.tunable):
        raise ValueError(
            f"{op}: {kind}.tunable must be a tuple of names, with all of neutral's "
            f"{list(margin.neutral)}, got {margin.tunable!r}"
        )
    for name in margin.tunable:
        arguments.number(op, f"{kind}.{name}, being tunable,", getattr(margin, name, None))
    if not arguments.is_sequence(margin.first_state):
        raise TypeError(f"{op}: {kind}.first_state must be a tuple, got {margin.first_state!r}")
    for value in margin.first_state:
        arguments.number(op, f"each of {kind}.first_state", value)
    arguments.integer(op, f"{kind}.nearest", margin.nearest, 0)
    if num_classes is not None:
        margin.check_classes(num_classes)
    return margin


def share_a_trace(first: Margin, second: Margin) -> bool:
    """Whether two margins differ in nothing but their `tunable` attributes."""
    if type(first) is not type(second) or vars(first).keys() != vars(second).keys():
        return False
    fixed = vars(first).keys() - {"_arguments", *first.tunable}
    pairs = ((vars(first)[name], vars(second)[name]) for name in fixed)
    return all(a is b or np.array_equal(a, b) for a, b in pairs)
