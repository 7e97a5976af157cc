"""A backbone and its Partial FC heads as one Keras model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src import tf_seams
from tf_flowext._src.head import calling
from tf_flowext._src.head.replicas import OP as HEAD
from tf_flowext._src.head.scores import class_scores
from tf_flowext._src.head.state import State
from tf_flowext._src.keras import base
from tf_flowext._src.keras.head import files, inputs, step
from tf_flowext._src.keras.head.layer import PartialFC
from tf_flowext._src.keras.head.metrics import OP
from tf_flowext._src.keras.head.objective import Data, Objective
from tf_flowext._src.keras.head.optimizers import Settings
from tf_flowext._src.keras.head.outputs import ONLY, Outputs
from tf_flowext._src.kernels import checks
from tf_flowext._src.native import dispatch
from tf_flowext._src.tf_seams import custom_gradients

_LEGACY = (".h5", ".hdf5")


@dataclasses.dataclass(eq=False)
class _Parts:
    """A model's own state. Keras would track it, and save it, if it were the model's attributes.

    Attributes:
        specs: Those of the inputs, once they are known.
        goes_by_rows: Whether the heads update their centers, and not the compiled optimizer.
        was_training: The latest call's `training`, which Keras 2 does not pass to `compute_loss`.
    """

    heads: dict[str, PartialFC]
    outputs: Outputs
    specs: Any = None
    objective: Objective | None = None
    goes_by_rows: bool = True
    was_training: bool = False
    is_exporting: bool = False

    @property
    def states(self) -> list[State]:
        return list(dict.fromkeys(head._state for head in self.heads.values()))

    @property
    def compiled(self) -> Objective:
        if self.objective is None:
            raise ValueError(f"{OP}: call compile() first")
        return self.objective


@base.registered
class PartialFCModel(keras.Model):
    """`fit(x, labels)` trains a backbone and its head, and `predict(x)` gives the embeddings.

    Example:
        >>> model = PartialFCModel(keras.layers.Dense(8), PartialFC(1000, sample_rate=0.1))
        >>> model.compile(keras.optimizers.SGD(0.1, momentum=0.9), metrics=["accuracy"])
        >>> sorted(model.train_on_batch(tf.eye(4), tf.constant([7, 7, 500, 999]), return_dict=True))
        ['accuracy', 'loss']

    The head is the loss. The centers follow the optimizer row by row, and the head keeps their
    state. So they are among `weights`, but not among `variables` and `trainable_variables`, from
    which Keras builds the optimizer. An optimizer that cannot go by rows has them there too.

    Args:
        backbone: A layer or model whose output has shape `(batch, features)` or
            `(batch, time, features)`, or one with several named outputs.
        head: A `PartialFC`, or for named outputs a dict of them by name.
    """

    def __init__(
        self, backbone: Any, head: PartialFC | Mapping[str, PartialFC], **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(backbone, keras.layers.Layer):
            raise TypeError(f"{OP}: backbone must be a Keras layer or model, got {backbone!r}")
        heads = dict(head) if isinstance(head, Mapping) else {ONLY: head}
        if not (heads and all(isinstance(each, PartialFC) for each in heads.values())):
            raise TypeError(
                f"{OP}: head must be a tf_flowext.keras.PartialFC, or a dict of them, got {head!r}"
            )
        self._parts = _Parts(heads, Outputs(backbone, list(heads)), inputs.declared(backbone))
        self.backbone, self.head = backbone, dict(heads) if isinstance(head, Mapping) else head
        self.supports_masking = True
        if base.IS_KERAS_3:
            # The backbone may want its inputs in full precision.
            self.autocast = False
        if backbone.built and getattr(backbone, "outputs", None):
            outputs = backbone.outputs
            self._build_heads(outputs[0] if len(outputs) == 1 else outputs)
            if base.IS_KERAS_3:
                self.build(tf.nest.map_structure(lambda x: tuple(x.shape), self._parts.specs))
            self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = self.backbone(inputs, training=training)
        self._after_call(inputs, outputs, bool(training))
        return outputs

    def compute_mask(self, *_: Any, **__: Any) -> None:
        """No mask of the model's own: the outputs keep those that the backbone gave them."""

    @dispatch.without_autograph
    def _after_call(self, x: Any, outputs: Any, training: bool) -> None:
        parts = self._parts
        parts.was_training = training
        if parts.specs is None:
            parts.specs = inputs.seen(x)
        if parts.objective:
            parts.objective.forget()
        self._build_heads(outputs)

    def _build_heads(self, outputs: Any) -> None:
        for name, head in self._parts.heads.items():
            embeddings = self._parts.outputs.pick("the backbone", outputs, name)
            if tf.nest.is_nested(embeddings):
                raise ValueError(
                    f"{OP}: a head takes one tensor, got {embeddings!r}. For several outputs, pass "
                    "head={name: PartialFC(...)}"
                )
            if not head.built:
                head.build(tuple(embeddings.shape))

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        *,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        **kwargs: Any,
    ) -> None:
        """Configures training as Keras does, but with no loss for an output that has a head.

        A head's metrics are `"accuracy"` and `SparseTopKCategoricalAccuracy`, of the plain cosines.
        `jit_compile="auto"` leaves XLA off where a head would run its CUDA kernels.
        """
        parts = self._parts
        config = {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics,
            "weighted_metrics": weighted_metrics,
        }
        # XLA would replace the CUDA kernels with the composite.
        if kwargs.get("jit_compile", "auto") == "auto" and any(
            map(_has_cuda_kernels, parts.states)
        ):
            kwargs["jit_compile"] = False
        with self.distribute_strategy.scope():
            optimizer = None if optimizer is None else keras.optimizers.get(optimizer)
            objective = Objective(parts.heads, parts.outputs, config)
            settings = None if optimizer is None else Settings(optimizer)
            for state in parts.states if settings else ():
                settings.admit(state)
            super().compile(optimizer=optimizer, **kwargs)
        parts.objective, parts.goes_by_rows = (
            objective,
            settings is None or settings.rule is not None,
        )
        for state in parts.states if settings else ():
            state.expect(settings.inner)
            if parts.goes_by_rows:
                state.drop_mirror()

    @base.without_autograph
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        """The loss of the embeddings `y_pred`, with the layers' own. A subclass may add to it.

        Without `training` it is in the mode in which the model was last called.
        """
        is_training = self._parts.was_training if training is None else training
        return self._parts.compiled.loss(
            Data(y, y_pred, sample_weight), self.losses, training=is_training
        )

    @base.without_autograph
    def compute_metrics(
        self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Adds a batch to the metrics, and gives their results."""
        self._parts.compiled.record_metrics(Data(y, y_pred, sample_weight))
        return self.get_metrics_result()

    @tf_seams.unconverted
    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        states, batches = self._parts.states, []

        def loss() -> tf.Tensor:
            batches.append(
                Data(y, self(self._after_label_check(x, y), training=True), sample_weight)
            )
            return self._loss_of(x, batches[0], training=True)

        with step.undone_after_bad_label(states, self._layer_state):
            total = step.minimize(self.optimizer, states, loss, lambda: self.trainable_weights)
        return self._end_step(x, batches[0], total)

    @tf_seams.unconverted
    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        # Keras compiles a step as it traces it or not at all, so the native ops need no twins.
        with dispatch.final_graph():
            batch = Data(y, self(x, training=False), sample_weight)
            return self._end_step(x, batch, self._loss_of(x, batch, training=False))

    def _loss_of(self, x: Any, batch: Data, *, training: bool) -> tf.Tensor:
        takes_mode = "training" in inspect.signature(self.compute_loss).parameters
        mode = {"training": training} if takes_mode else {}
        return self.compute_loss(x, *batch, **mode)

    def _end_step(self, x: Any, batch: Data, total: tf.Tensor) -> dict[str, tf.Tensor]:
        self._parts.compiled.record_loss(batch, total)
        results = self.compute_metrics(x, *batch)
        # TensorFlow's all-reduce, which Keras 2's optimizers call even on one device, has a custom
        # gradient. It would keep this graph, and so the centers, for good.
        if not tf.executing_eagerly():
            custom_gradients.adopt_all(tf.compat.v1.get_default_graph())
        return results

    def _layer_state(self) -> list[Any]:
        """The variables that a forward pass may change, such as a batch norm's means."""
        return self._without_centers(super().non_trainable_variables) if self.built else []

    def _after_label_check(self, x: Any, y: Any) -> Any:
        """`x`, once the labels are known to be good, so that a bad one changes no layer's state."""
        is_stock = type(self).compute_loss is PartialFCModel.compute_loss
        if y is None or not (is_stock and self._layer_state()) or tf_seams.compiling_with_xla():
            return x
        checked = []
        for name, head in self._parts.heads.items():
            labels = checks.whole_labels(HEAD, "labels", self._parts.outputs.pick("y", y, name))
            checked.append(checks.labels_in_range(HEAD, tf.reshape(labels, [-1]), head.num_classes))
        with tf.control_dependencies(checked):
            return tf.nest.map_structure(
                lambda t: tf.identity(t) if isinstance(t, tf.Tensor) else t, x
            )

    def make_train_function(self, force: bool = False) -> Any:
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function = self._raising_for_bad_labels(self.train_function)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        if force or self.test_function is None:
            super().make_test_function(force)
            self.test_function = self._raising_for_bad_labels(self.test_function)
        return self.test_function

    def _raising_for_bad_labels(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.jit_compile:
            return function
        return functools.partial(calling.raising_for_bad_labels, self._parts.states, function)

    @property
    def metrics(self) -> list[Any]:
        inherited = [metric for metric in super().metrics if metric.name != "loss"]
        objective = self._parts.objective
        return [*objective.means, *inherited] if objective else inherited

    def get_metrics_result(self) -> dict[str, Any]:
        objective = self._parts.objective
        return super().get_metrics_result() | (objective.ordinary_results() if objective else {})

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self._parts.objective:
            self._parts.objective.reset_ordinary()

    @property
    def variables(self) -> list[Any]:
        return self._without_centers(super().variables)

    @property
    def trainable_weights(self) -> list[Any]:
        parts, found = self._parts, {}
        for weight in super().trainable_weights:
            head = self._head_of(weight)
            if head is None:
                found[id(weight)] = weight
            elif head.trainable and not parts.is_exporting:
                found[id(head)] = (
                    head.centers if parts.goes_by_rows else head._state.whole_variable()
                )
        return list(found.values())

    @property
    def trainable_variables(self) -> list[Any]:
        if not self._parts.goes_by_rows:
            return self.trainable_weights
        for state in self._parts.states:
            state.omissions += 1
        return self._without_centers(self.trainable_weights)

    @property
    def non_trainable_weights(self) -> list[Any]:
        frozen = {
            id(x): x for head in self._parts.heads.values() for x in head.non_trainable_weights
        }
        return [*self._without_centers(super().non_trainable_weights), *frozen.values()]

    @property
    def non_trainable_variables(self) -> list[Any]:
        return self._without_centers(super().non_trainable_variables)

    def _head_of(self, variable: Any) -> PartialFC | None:
        return next((h for h in self._parts.heads.values() if h._state.owns(variable)), None)

    def _without_centers(self, variables: Sequence[Any]) -> list[Any]:
        return [variable for variable in variables if self._head_of(variable) is None]

    def save(self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any) -> None:
        """Saves as Keras does, to a `.keras` file. Its older formats would lose the head's state."""
        path = str(filepath)
        if path.endswith(_LEGACY) or not (base.IS_KERAS_3 or path.endswith(".keras")):
            raise ValueError(
                f"{OP}: only a .keras file holds all of the head, got {path!r}. For serving, use "
                "export()"
            )
        files.write(super().save, ".keras", filepath, overwrite, *args, **kwargs)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, *args: Any, **kwargs: Any
    ) -> None:
        """Saves as Keras does, but not in the older HDF5 format, which would lose the head's state."""
        if (path := str(filepath)).endswith(_LEGACY) and not path.endswith(".weights.h5"):
            raise ValueError(f"{OP}: an HDF5 file's name must end in .weights.h5, got {path!r}")
        files.write(super().save_weights, ".weights.h5", filepath, overwrite, *args, **kwargs)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Exports as Keras does, without the centers. The inputs keep their structure and names."""
        parts = self._parts
        is_backbone = (
            type(self).call is PartialFCModel.call and inputs.declared(self.backbone) is not None
        )
        if base.IS_KERAS_3 and is_backbone:
            # Keras 3 also traces any other model on float32 inputs, whatever it takes.
            return self.backbone.export(filepath, *args, **kwargs)
        parts.is_exporting = True
        try:
            if parts.specs is None:
                return super().export(filepath, *args, **kwargs)
            inputs.trace(self, parts.specs)
            if not base.IS_KERAS_3:
                return inputs.export_keras_2(self, parts.specs, filepath, *args, **kwargs)
            given = {} if args[2:] else {"input_signature": [parts.specs]}
            return super().export(filepath, *args, **(given | kwargs))
        finally:
            parts.is_exporting = False

    def get_config(self) -> dict[str, Any]:
        head = self.head if self._parts.outputs.is_single else self._parts.heads
        parts = {"backbone": self.backbone, "head": head}
        serialized = {name: keras.saving.serialize_keras_object(x) for name, x in parts.items()}
        return keras.layers.Layer.get_config(self) | serialized

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "PartialFCModel":
        parts = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in ("backbone", "head")
        }
        return cls(**(config | parts))

    def get_build_config(self) -> dict[str, Any] | None:
        specs = self._parts.specs
        return super().get_build_config() if specs is None else {"inputs": inputs.to_config(specs)}

    def build_from_config(self, config: dict[str, Any]) -> None:
        if "inputs" in config and self._parts.specs is None:
            self._parts.specs = inputs.from_config(config["inputs"])
            inputs.trace(self, self._parts.specs)
        elif not self.built:
            super().build_from_config(config)

    def get_compile_config(self) -> dict[str, Any] | None:
        config, objective = super().get_compile_config(), self._parts.objective
        if not (config and objective):
            return config
        return config | {
            k: keras.saving.serialize_keras_object(v) for k, v in objective.config.items()
        }

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built and self.optimizer is not None:
            weights = self.trainable_weights
            self.optimizer.build(
                self._without_centers(weights) if self._parts.goes_by_rows else weights
            )


def _has_cuda_kernels(head: State) -> bool:
    """Whether a training step on this machine's GPUs would run the CUDA kernels, outside XLA."""
    is_plain = head.config.interclass_threshold is None and head.config.sub_centers == 1
    return is_plain and dispatch.has_cuda_kernel(class_scores.OP, head.dtype)
