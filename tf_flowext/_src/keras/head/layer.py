"""The Partial FC head as a Keras layer."""

import dataclasses
import random
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.base import arguments
from tf_flowext._src.head import margin_variants
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.keras import base
from tf_flowext._src.keras.head import saving
from tf_flowext._src.keras.head.forward import Forward
from tf_flowext._src.keras.head.optimizers import Settings
from tf_flowext._src.keras.head.replicas import OP
from tf_flowext._src.keras.head.state import State
from tf_flowext._src.keras.head.update import Update
from tf_flowext._src.kernels import checks, philox
from tf_flowext._src.native import dispatch
from tf_flowext._src.updates.storage import Gradient


@base.registered
class PartialFC(keras.layers.Layer):
    """A margin-softmax head that owns the class centers, and trains on a sample of them.

    `head(embeddings, labels, training=True)` is the loss of each example, against the batch's own
    classes and a random sample of the rest. Without `training` it uses every class. The target's
    logit is `scale * (cos(m1 * θ + m2) - m3)`, and a label of -1 gives a loss of 0. Made in a
    strategy's scope, it shards the classes over the replicas.

    Args:
        num_classes: The labels are in `[0, num_classes)`.
        sample_rate: The share of each replica's classes in a step, raised if need be to the
            global batch size.
        scale: The factor on the cosines.
        m1: SphereFace's factor.
        m2: ArcFace's angle, in radians.
        m3: CosFace's offset.
        beyond_pi: Where `m1 * θ + m2` passes π: `"cosine"` keeps the formula, `"linear"` is
            `cos(θ) - m2 * sin(m2)`, `"monotonic"` keeps falling, and `"clip"` stays at -1.
        margin_warmup_steps: The training calls over which the margin grows from none.
        sub_centers: The centers of each class. The nearest stands for the class.
        interclass_threshold: In training, another class's cosine above this counts as 0.
        adaface_margin: AdaFace's `m`. It adds to the other margins, so pass `m2=0` with it.
        adaface_h: AdaFace's `h`.
        adaface_momentum: That of the running mean and deviation of the embeddings' norms.
        seed: Fixes the first centers and the samples, as `keras.utils.set_random_seed` does.
    """

    def __init__(
        self,
        num_classes: int,
        sample_rate: float = 1,
        scale: float = 64,
        m1: float = 1,
        m2: float = 0.5,
        m3: float = 0,
        *,
        beyond_pi: str = "cosine",
        margin_warmup_steps: int = 0,
        sub_centers: int = 1,
        interclass_threshold: float | None = None,
        adaface_margin: float = 0,
        adaface_h: float = 0.333,
        adaface_momentum: float = 0.99,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.num_classes = arguments.integer(OP, "num_classes", num_classes, minimum=1)
        self.sub_centers = arguments.integer(OP, "sub_centers", sub_centers, minimum=1)
        self.seed = None if seed is None else arguments.integer(OP, "seed", seed)
        margin = margin_variants.MarginSettings(
            arguments.number(OP, "m1", m1),
            arguments.number(OP, "m2", m2),
            arguments.number(OP, "m3", m3),
            arguments.choice(OP, "beyond_pi", beyond_pi, margin_variants.BEYOND_PI),
            arguments.integer(OP, "margin_warmup_steps", margin_warmup_steps, minimum=0),
            arguments.number(OP, "adaface_margin", adaface_margin, "[0, inf)"),
            arguments.number(OP, "adaface_h", adaface_h, "(0, inf)"),
            arguments.number(OP, "adaface_momentum", adaface_momentum, "[0, 1)"),
        )
        if margin.beyond_pi == "linear" and margin.m1 != 1:
            raise ValueError(f'{OP}: beyond_pi="linear" needs m1=1, got {m1}. Use "monotonic"')
        threshold = interclass_threshold
        if threshold is not None:
            threshold = arguments.number(OP, "interclass_threshold", threshold, "(0, 1]")
        key = random.getrandbits(63) if seed is None else philox.key_of(self.seed)
        dtype = checks.compute_dtype(tf.as_dtype(self.dtype or "float32"))
        state = State(self.num_classes, self.sub_centers, dtype, key)
        rate = arguments.number(OP, "sample_rate", sample_rate, "(0, 1]")
        factor = arguments.number(OP, "scale", scale, "(0, inf)")
        self._forward = Forward(state, margin, rate, factor, threshold)
        self._refusal = ""
        # The attribute's name is part of each key in a checkpoint.
        self._stored = tf_seams.Checkpointed(
            lambda: dict(saving.entries(state)), lambda stored: saving.restore(state, stored)
        )

    def build(self, embeddings_shape: Any) -> None:
        """Makes the centers, for embeddings of shape `(batch, features)`."""
        shape = tf.TensorShape(embeddings_shape)
        if shape.rank != 2 or not shape[1]:
            raise ValueError(
                f"{OP}: embeddings must have shape (batch, features) with the features known, "
                f"got {shape}"
            )
        self._forward.state.create(shape[1])
        self.built = True

    @dispatch.without_autograph
    def call(self, embeddings: Any, labels: Any, training: bool | None = None) -> tf.Tensor:
        backward = class_scores.ForwardPass.gradients if self.trainable else None
        return self._forward.run(
            embeddings, labels, training=bool(training), backward=backward
        ).losses

    @dispatch.without_autograph
    def apply_gradients(
        self, optimizer: Any, gradients: Any, others: Iterable[tuple[Any, Any]] | None = None
    ) -> None:
        """Updates the rows of the centers that have a gradient, as `optimizer` would.

        Args:
            optimizer: A Keras optimizer. The head keeps the centers' share of its state.
            gradients: `tape.gradient(loss, head.trainable_variables)`, scaled or not as
                `optimizer.apply_gradients` would take them.
            others: Pairs of a gradient and a variable, for `optimizer` to apply in the same step.
                They then share a global norm and a dynamic loss scale with the centers. Without
                them `optimizer` is only read, and a schedule follows the head's own updates.
        """
        settings, state = Settings(optimizer), self._forward.state
        if others is None and settings.skips_overflow:
            raise ValueError(
                f"{OP}: a dynamic loss scale skips a step for all variables or none, so pass the "
                "rest as others=zip(gradients, variables)"
            )
        given = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
        if len(given) != len(self.trainable_variables) or any(g is None for g in given):
            raise ValueError(
                f"{OP}: gradients must be tape.gradient(loss, head.trainable_variables), for a loss "
                f"that the head computed under the tape; got {gradients!r}"
            )
        update = Update(state, settings, steps_optimizer=others is not None)
        update.apply(self._by_rows(given[0]) if given else None, list(others or ()))

    def _by_rows(self, gradient: Any) -> Gradient:
        centers = self._forward.state.current().centers
        if isinstance(gradient, tf.IndexedSlices):
            found, shape = Gradient.summing(gradient), [None, *centers.shape[1:]]
        else:
            found, shape = Gradient(tf.convert_to_tensor(gradient, centers.dtype)), centers.shape
        if not found.values.shape.is_compatible_with(shape):
            raise ValueError(
                f"{OP}: the gradient must have shape {tuple(shape)}, got {found.values.shape}"
            )
        return found

    @property
    def centers(self) -> Any:
        """All the centers: `(classes, features)`, or `(classes, sub_centers, features)`.

        On one replica this is the variable. On several it has `shape`, `numpy()` and `assign()`.
        """
        state = self._forward.state
        centers = state.first.centers
        return centers if state.replicas.count == 1 else state.table()

    @property
    def weights(self) -> list[tf.Variable]:
        """The shards of the centers: the replica's own inside `strategy.run`, else all here."""
        state = self._forward.state
        replica = state.replicas.running()
        return [s.centers for index, s in state.shards.items() if replica in (None, index)]

    @property
    def trainable_weights(self) -> list[tf.Variable]:
        return self.weights if self.trainable else []

    @property
    def non_trainable_weights(self) -> list[tf.Variable]:
        return [] if self.trainable else self.weights

    variables = weights
    trainable_variables = trainable_weights
    non_trainable_variables = non_trainable_weights

    def compute_output_shape(self, embeddings_shape: Any) -> Any:
        return tuple(embeddings_shape)[:1]

    def compute_output_spec(self, embeddings: Any, labels: Any, training: Any = None) -> Any:
        """For Keras 3, which would take the losses to be in half precision."""
        return keras.KerasTensor(embeddings.shape[:1], self._forward.state.dtype.name)

    def get_config(self) -> dict[str, Any]:
        forward = self._forward
        return {
            **super().get_config(),
            **dataclasses.asdict(forward.margin),
            "num_classes": self.num_classes,
            "sample_rate": forward.sample_rate,
            "scale": forward.scale,
            "sub_centers": self.sub_centers,
            "interclass_threshold": forward.interclass_threshold,
            "seed": self.seed,
        }

    def get_build_config(self) -> dict[str, Any] | None:
        state = self._forward.state
        return {"input_shape": [None, state.shape()[-1]]} if state.shards else None

    def save_own_variables(self, store: Any) -> None:
        for name, value in saving.entries(self._forward.state):
            store[name] = value.numpy()

    def load_own_variables(self, store: Any) -> None:
        # After a failure, Keras 3 tries the head's other, empty places, and reports only the last.
        if self._refusal and not list(store.keys()):
            raise ValueError(self._refusal)
        try:
            saving.restore(self._forward.state, store)
        except ValueError as error:
            self._refusal = str(error)
            raise
        self._refusal = ""

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel":
            # A SavedModel restores inside a graph, where only variables can be assigned.
            children.pop("_stored", None)
            for index, shard in self._forward.state.shards.items():
                for name in ("centers", "key", "draws", "norm_statistics"):
                    children[f"{name}_{index}"] = getattr(shard, name)
        return children
