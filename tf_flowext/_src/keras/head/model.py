"""A backbone and a Partial FC head as one Keras model."""

from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.keras import base
from tf_flowext._src.keras.head.layer import PartialFC
from tf_flowext._src.keras.head.metrics import OP, Metrics
from tf_flowext._src.keras.head.optimizers import Settings
from tf_flowext._src.keras.head.update import Update
from tf_flowext._src.kernels import checks
from tf_flowext._src.native import dispatch
from tf_flowext._src.tf_seams import custom_gradients
from tf_flowext._src.updates.storage import Gradient

_LEGACY = (".h5", ".hdf5")


@base.registered
class PartialFCModel(keras.Model):
    """`fit(x, labels)` trains a backbone and its head, and `predict(x)` gives the embeddings.

    Compile it with an optimizer and no loss. The centers follow that optimizer row by row, and
    the head keeps their state. So they are among `weights`, but not among `variables` and
    `trainable_variables`, from which Keras builds the optimizer and an export.

    Args:
        backbone: A layer or model whose output has shape `(batch, features)`.
        head: A `PartialFC`.
    """

    def __init__(self, backbone: Any, head: PartialFC, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(backbone, keras.layers.Layer):
            raise TypeError(f"{OP}: backbone must be a Keras layer or model, got {backbone!r}")
        if not isinstance(head, PartialFC):
            raise TypeError(f"{OP}: head must be a PartialFC, got {head!r}")
        self.backbone, self.head = backbone, head
        self._means: Metrics | None = None
        if base.IS_KERAS_3:
            # The backbone may want its inputs in full precision.
            self.autocast = False
        if backbone.built and getattr(backbone, "outputs", None):
            self._build_head(
                backbone.outputs[0] if len(backbone.outputs) == 1 else backbone.outputs
            )
            if base.IS_KERAS_3:
                self.build(backbone.input_shape)
            self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        embeddings = self.backbone(inputs, training=training)
        self._build_head(embeddings)
        return embeddings

    def _build_head(self, embeddings: Any) -> None:
        if tf.nest.is_nested(embeddings):
            raise ValueError(f"{OP}: the backbone must give one tensor, got {embeddings!r}")
        if not self.head.built:
            self.head.build(tuple(embeddings.shape))

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: None = None,
        *,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        """As Keras's, but with no loss. The one metric is `"accuracy"`, from the plain cosines.

        `jit_compile="auto"` leaves XLA off where the head would run its CUDA kernels.
        """
        if loss is not None or kwargs.get("loss_weights") is not None:
            raise ValueError(f"{OP}: the head is the loss, so compile without one; got {loss!r}")
        # XLA would replace the CUDA kernels with the composite.
        if kwargs.get("jit_compile", "auto") == "auto" and self.head._forward.has_cuda_kernels():
            kwargs["jit_compile"] = False
        with self.distribute_strategy.scope():
            optimizer, means = keras.optimizers.get(optimizer), Metrics(metrics, weighted_metrics)
            if optimizer is not None:
                Settings(optimizer)
            super().compile(optimizer=optimizer, **kwargs)
        self._means = means

    @dispatch.without_autograph
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, labels, weights = _unpacked(data)
        settings, state = Settings(self.optimizer), self.head._forward.state
        # Keras compiles a step as it traces it or not at all, so the native ops need no twins.
        with dispatch.final_graph():
            with tf.GradientTape() as tape:
                embeddings = self(x, training=True)
                update = Update(state, settings, steps_optimizer=True)
                backward = update.backward if self.head.trainable else None
                loss = self._loss(embeddings, labels, weights, training=True, backward=backward)
            variables = self.trainable_variables
            *gradients, rows = settings.gradients(tape, loss, [*variables, state.current().centers])
        if isinstance(rows, tf.IndexedSlices):
            rows = Gradient(rows.values, rows.indices)
        elif rows is not None:
            rows = Gradient(rows)
        update.apply(rows, list(zip(gradients, variables, strict=True)))
        return self._end_step()

    @dispatch.without_autograph
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, labels, weights = _unpacked(data)
        with dispatch.final_graph():
            self._loss(self(x, training=False), labels, weights, training=False, backward=None)
        return self._end_step()

    def _end_step(self) -> dict[str, tf.Tensor]:
        results = self.get_metrics_result()
        # TensorFlow's all-reduce, which Keras 2's optimizers call even on one device, has a custom
        # gradient. It would keep this graph, and so the centers, for good.
        if not tf.executing_eagerly():
            custom_gradients.adopt_all(tf.compat.v1.get_default_graph())
        return results

    def _loss(
        self,
        embeddings: tf.Tensor,
        labels: Any,
        weights: Any,
        *,
        training: bool,
        backward: class_scores.Backward | None,
    ) -> tf.Tensor:
        """This replica's share of the global batch's mean loss. It also records the metrics."""
        if self._means is None:
            raise ValueError(f"{OP}: call compile() first")
        forward, with_accuracy = self.head._forward, self._means.need_accuracy
        outcome = forward.run(
            embeddings, labels, training=training, backward=backward, with_accuracy=with_accuracy
        )
        dtype, batch = outcome.losses.dtype, checks.shape_of(outcome.labels)
        if weights is None:
            weights = tf.ones_like(outcome.losses)
        else:
            weights = tf.reshape(tf.cast(weights, dtype), [-1])
            weights = checks.with_shape(OP, "sample_weight", weights, batch, "the labels")
        penalty = sum((tf.reduce_sum(tf.cast(x, dtype)) for x in self.losses), tf.zeros([], dtype))
        size = self._means.record(forward.state.replicas, outcome, weights, penalty)
        total = tf.reduce_sum(outcome.losses * weights) + tf.cast(batch[0], dtype) * penalty
        return tf.math.divide_no_nan(total, size)

    @property
    def metrics(self) -> list[Any]:
        inherited = [metric for metric in super().metrics if metric.name != "loss"]
        return [*self._means.means, *inherited] if self._means else inherited

    @property
    def variables(self) -> list[Any]:
        return self._without_centers(super().variables)

    @property
    def trainable_variables(self) -> list[Any]:
        return self._without_centers(super().trainable_variables)

    def _without_centers(self, variables: list[Any]) -> list[Any]:
        centers = {id(shard) for shard in self.head.weights}
        return [variable for variable in variables if id(variable) not in centers]

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As Keras's, to a `.keras` file. Its older formats would lose the head's state."""
        path = str(filepath)
        if path.endswith(_LEGACY) or not (base.IS_KERAS_3 or path.endswith(".keras")):
            raise ValueError(
                f"{OP}: only a .keras file holds all of the head, got {path!r}. For serving, use "
                "export()"
            )
        super().save(filepath, *args, **kwargs)

    def save_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As Keras's, but not in the older HDF5 format, which would lose the head's state."""
        if (path := str(filepath)).endswith(_LEGACY) and not path.endswith(".weights.h5"):
            raise ValueError(f"{OP}: an HDF5 file's name must end in .weights.h5, got {path!r}")
        super().save_weights(filepath, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {"backbone": self.backbone, "head": self.head}
        serialized = {name: keras.saving.serialize_keras_object(x) for name, x in parts.items()}
        return keras.layers.Layer.get_config(self) | serialized

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PartialFCModel":
        parts = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in ("backbone", "head")
        }
        return cls(**(config | parts))

    def build_from_config(self, config: dict[str, Any]) -> None:
        if not self.built:
            super().build_from_config(config)

    def get_compile_config(self) -> dict[str, Any] | None:
        config = super().get_compile_config()
        return config | self._means.config if config and self._means else config

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)


def _unpacked(data: Any) -> tuple[Any, Any, Any]:
    x, labels, weights = keras.utils.unpack_x_y_sample_weight(data)
    if labels is None:
        raise ValueError(f"{OP}: fit and evaluate need integer labels, as y or in (x, y) batches")
    return x, labels, weights
