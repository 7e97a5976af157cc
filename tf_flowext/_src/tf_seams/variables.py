"""Variables that bypass `tf.Variable`'s creators, and so every strategy and `tf.function`."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_flowext._src.tf_seams.private import Name

_MODULE = "tensorflow.python.ops.resource_variable_ops"
_VARIABLE = Name(f"{_MODULE}:ResourceVariable", "Making the variables of a job or a head")
_UNINITIALIZED = Name(f"{_MODULE}:UninitializedVariable", "Making a variable without a first value")
_CREATOR = Name(f"{_MODULE}:default_variable_creator_v2", "from_keras")
# Keras reads this from each weight. Under another name, its own AttributeError gives that name.
_KERAS_VALUE = Name("keras.Variable._value", "Exporting a layer that holds a head")


def plain_variable(value: tf.Tensor, name: str | None = None) -> tf.Variable:
    """Returns a variable that no enclosing strategy mirrors, and that makes no `tf.function` retrace."""
    return _VARIABLE.require()(value, trainable=False, name=name)


def create_plain_variable(**settings: Any) -> tf.Variable:
    """Returns a `plain_variable`, from what `tf.Variable` passes to a variable creator."""
    return _CREATOR.require()(None, **settings)


def zeroed_variable(
    shape: Sequence[int | None], dtype: tf.DType, name: str, zeros: Callable[..., tf.Tensor]
) -> tf.Variable:
    """Returns a `plain_variable` of `zeros(sizes, dtype, device)`, whose buffer nothing else holds.

    A write would copy a shared buffer. Another machine frees an eager tensor some time after its
    last use, so there must be none.
    """
    if not _UNINITIALIZED.found:
        return plain_variable(zeros(tf.constant(shape, tf.int64), dtype, None), name)
    variable = _UNINITIALIZED.found(shape=shape, dtype=dtype, trainable=False, name=name)

    @tf.function(autograph=False)
    def fill(sizes: tf.Tensor) -> None:
        with tf.device(variable.device):
            variable.assign(zeros(sizes, dtype, variable.device), read_value=False)

    fill.get_concrete_function(tf.TensorSpec([len(shape)], tf.int64))(tf.constant(shape, tf.int64))
    return variable


def empty_variable(spec: tf.TensorSpec) -> tf.Variable:
    """Returns a `plain_variable` whose value is yet to be assigned, and may be any that fits `spec`."""
    if _UNINITIALIZED.found:
        return _UNINITIALIZED.found(shape=spec.shape, dtype=spec.dtype, trainable=False)
    sizes = [size or 0 for size in spec.shape] if spec.shape.rank else []
    return _VARIABLE.require()(
        lambda: tf.zeros(sizes, spec.dtype), shape=spec.shape, trainable=False
    )


def keras_weight(value: tf.Tensor, name: str, path: str, constraint: Any = None) -> tf.Variable:
    """Returns a trainable `plain_variable`, with what Keras 3 reads from each of a layer's weights.

    No open name scope is added to its `name`. Its `handle_reads` counts the reads of its `handle`.
    """
    # The last slash keeps the open scopes out of the name.
    weight = _keras_weight_class(_VARIABLE.require())(
        value, trainable=True, name=f"{name}/", constraint=constraint
    )
    weight.path = path
    return weight


@functools.cache
def _keras_weight_class(resource_variable: Any) -> Any:
    class KerasWeight(resource_variable):
        regularizer = None
        overwrite_with_gradient = False
        handle_reads = 0

        @property
        def handle(self) -> tf.Tensor:
            self.handle_reads += 1
            return super().handle

    setattr(KerasWeight, _KERAS_VALUE.attribute, property(lambda weight: weight))
    return KerasWeight


_ACTS_AS_VARIABLE = Name(
    "tf.Variable._should_act_as_resource_variable", "Explaining how to train a head under a tape"
)
_UNIQUE_ID = Name(
    "tf.Variable._unique_id", "Excluding a sharded head from weight decay by var_list"
)


class AsksForHandle:
    """A mixin for a plain object, so that `tape.gradient(loss, [it])` reads its `handle`."""

    handle: Any
    # The variable that Keras's optimizers take the object for.
    stands_for: tf.Variable
    _should_act_as_resource_variable = True

    @property
    def _unique_id(self) -> Any:
        return _UNIQUE_ID.require_of(self.stands_for)

    def __repr__(self) -> str:
        # A tape that does not know the mark raises a TypeError that quotes this.
        remark = "" if _tapes_know_the_mark() else f" ({_ACTS_AS_VARIABLE.absence})"
        return f"{super().__repr__()}{remark}"


def _tapes_know_the_mark() -> bool:
    with tf.init_scope():
        with tf.GradientTape() as tape:
            one = tf.constant(1.0)
        marked = types.SimpleNamespace(handle=one, **{_ACTS_AS_VARIABLE.attribute: True})
        try:
            tape.gradient(one, [marked])
        except (TypeError, AttributeError):
            return False
    return True
