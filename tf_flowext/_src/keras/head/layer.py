"""The Partial FC head as a Keras layer."""

from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src.head import stored
from tf_flowext._src.head.config import HeadConfig
from tf_flowext._src.head.replicas import OP
from tf_flowext._src.keras import base
from tf_flowext._src.keras.head import margins
from tf_flowext._src.keras.head.front import Front
from tf_flowext._src.kernels import checks


@base.registered
class PartialFC(Front, keras.layers.Layer):
    """`tf_flowext.PartialFC` as a Keras layer, with the same options and methods.

    Example:
        >>> head = PartialFC(1000, sample_rate=0.1)
        >>> losses = head(tf.ones((4, 8)), tf.constant([7, 7, 500, -1]), training=True)
        >>> tuple(losses.shape), float(losses[3])
        ((4,), 0.0)

    `PartialFCModel` joins it to a backbone, for `fit`. Its `initializer` is one of Keras's, and
    `keras.utils.set_random_seed` fixes the first centers and the samples, as `seed` does.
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
        beyond_pi: str = "held",
        margin_warmup_steps: int = 0,
        sub_centers: int = 1,
        interclass_threshold: float | None = None,
        adaface_margin: float = 0,
        adaface_h: float = 0.333,
        adaface_momentum: float = 0.99,
        initializer: Any = None,
        l2: float = 0,
        exclude_from_clipping: bool = False,
        seed: int | None = None,
        margin: Any = None,
        label_smoothing: float = 0,
        class_names: Any = None,
        precision: str = "exact",
        centers_dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        initializer, margin = keras.initializers.get(initializer), margins.get(margin)
        dtype = checks.compute_dtype(tf.as_dtype(self.dtype or "float32"))
        self._start(HeadConfig.from_arguments(OP, locals()), dtype)
        self._refusal = ""
        self.supports_masking = True

    def build(self, embeddings_shape: Any) -> None:
        """Makes the centers, for embeddings of shape `(batch, features)`."""
        self._create(embeddings_shape)
        self.built = True

    @base.without_autograph
    def call(
        self, embeddings: Any, labels: Any, training: bool | None = None, return_ranks: bool = False
    ) -> Any:
        return self._call_engine(embeddings, labels, bool(training), return_ranks)

    weights = Front.variables
    non_trainable_weights = Front.non_trainable_variables
    trainable_weights = Front.trainable_variables

    def compute_output_shape(self, embeddings_shape: Any) -> Any:
        return tuple(embeddings_shape)[:-1]

    def compute_output_spec(
        self, embeddings: Any, labels: Any, training: Any = None, return_ranks: bool = False
    ) -> Any:
        """The outputs' types for Keras 3, which would take the losses to be in half precision."""
        losses = keras.KerasTensor(embeddings.shape[:-1], self._state.dtype.name)
        return (losses, keras.KerasTensor(losses.shape, "int64")) if return_ranks else losses

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | vars(self._state.config)
        if self.initializer is not None:
            config["initializer"] = keras.initializers.serialize(self.initializer)
        return config | {"margin": margins.serialize(self.margin)}

    def get_build_config(self) -> dict[str, Any] | None:
        return {"input_shape": [None, self._state.features]} if self._state.shards else None

    def save_own_variables(self, store: Any) -> None:
        stored.save(self._state, store)

    def load_own_variables(self, store: Any) -> None:
        # After a failure, Keras 3 tries the head's other, empty places, and reports only the last.
        if self._refusal and not list(store.keys()):
            raise ValueError(self._refusal)
        try:
            stored.restore(self._state, store)
        except ValueError as error:
            self._refusal = str(error)
            raise
        self._refusal = ""

    def __reduce__(self) -> Any:
        # The margin pickles itself, so its class need not be registered with Keras.
        config = self.get_config() | {"margin": self.margin}
        return type(self).from_config, (config,), self._entries()

    def __setstate__(self, entries: dict[str, Any]) -> None:
        super().__setstate__(entries)
        self.built = bool(self._state.shards)
