"""The Partial FC head as a `tf.Module`, for plain training loops."""

import functools
from typing import Any

import keras
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.head.config import HeadConfig
from tf_flowext._src.head.replicas import OP
from tf_flowext._src.keras.head.front import Front
from tf_flowext._src.kernels import checks
from tf_flowext._src.native import dispatch


class PartialFC(Front, tf.Module):
    """A margin-softmax head that owns the class centers, and trains on a sample of them.

    Example:
        >>> head, backbone = PartialFC(1000, sample_rate=0.1), keras.layers.Dense(8)
        >>> x, labels, optimizer = tf.eye(4), [7, 7, 500, 999], keras.optimizers.SGD(0.1, 0.9)
        >>> def loss():
        ...     return tf.reduce_mean(head(backbone(x), labels, training=True))
        >>> first_loss = head.minimize(optimizer, loss, backbone)
        >>> tuple(head.centers.shape), int(optimizer.iterations.numpy())
        ((1000, 8), 1)

    The target's logit is `scale * (cos(m1 * θ + m2) - m3)`, unless a `margin` is named. Made in a
    strategy's scope, the head shards the classes over the replicas. Each option is an attribute.
    Those from `scale` to `m3`, the warm-up, the threshold, AdaFace's, `l2`, the smoothing and the
    margin's sizes can be set between steps, with no new trace.

    Args:
        num_classes: The labels are in `[0, num_classes)`, or -1 for an example to ignore.
        sample_rate: The share of each replica's classes in a step, raised if need be to the
            global batch size.
        scale: The factor on the cosines.
        m1: SphereFace's factor.
        m2: ArcFace's angle, in radians.
        m3: CosFace's offset.
        beyond_pi: The formula at wide angles. `"held"` keeps the penalty of θ = 90° from there on.
            The others act where `m1 * θ + m2` passes π: `"cosine"` keeps the formula, `"linear"` is
            `cos(θ) - m2 * sin(m2)`, `"monotonic"` keeps falling, and `"clip"` stays at -1.
        margin_warmup_steps: The training calls over which the margin grows from none.
        sub_centers: The centers of each class. The nearest stands for the class.
        interclass_threshold: In training, another class's cosine above this counts as 0.
        adaface_margin: AdaFace's `m`. It adds to the other margins, so pass `m2=0` with it.
        adaface_h: AdaFace's `h`.
        adaface_momentum: That of the running mean and deviation of the embeddings' norms.
        initializer: For the centers: Keras's, or a `flow.*_initializer()`. The default is normal,
            with a deviation of 0.01.
        l2: Adds `l2 * center` to each sampled row's gradient, as PyTorch's `weight_decay` does.
        exclude_from_clipping: Whether the optimizer's clipping leaves the centers out.
        seed: Fixes the first centers, the samples and a margin's draws.
        margin: One of `tf_flowext.margins`, in place of `m1` to `beyond_pi` and AdaFace's three.
        label_smoothing: The share of the target distribution that is spread over the classes in use.
        class_names: A distinct string for each class, saved with the head. Labels may then be those
            strings, with "" for an example to ignore.
        precision: `"fast"` trains with narrow products and a sampled gradient, within 2% of the
            exact one. Evaluation is always exact.
        centers_dtype: `"bfloat16"` keeps the centers and their optimizer state in 16 bits, and
            rounds each update stochastically.
        dtype: `float32` or `float64`.

    Reference:
        An et al., "Killing Two Birds with One Stone: Efficient and Robust Training of Face
        Recognition CNNs by Partial FC", CVPR 2022.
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
        trainable: bool = True,
        dtype: Any = tf.float32,
        name: str = "partial_fc",
    ) -> None:
        super().__init__(name=name)
        if isinstance(initializer, str):
            initializer = keras.initializers.get(initializer)
        storage = arguments.dtype(OP, dtype)
        checks.require_dtype(OP, "dtype", storage, (tf.float32, tf.float64))
        self.trainable = bool(trainable)
        self._start(HeadConfig.from_arguments(OP, locals()), storage)

    def build(self, embeddings_shape: Any) -> None:
        """Makes the centers, for embeddings of shape `(batch, features)`. The first call does so too."""
        self._create(embeddings_shape)

    @dispatch.without_autograph
    def __call__(
        self, embeddings: Any, labels: Any, training: bool = False, *, return_ranks: bool = False
    ) -> Any:
        """The loss of each example.

        Args:
            embeddings: Floats of shape `(batch, features)` or `(batch, ..., features)`.
            labels: Whole numbers, one for each embedding. A label of -1 gives a loss of 0.
            training: Whether to use the batch's own classes and a sample of the rest, or all.
            return_ranks: Whether to return a pair, with each example's rank: the count of other
                classes in use whose cosine is no smaller than its own class's, or -1 if it is ignored.
        """
        embeddings = checks.tensor(OP, "embeddings", embeddings, checks.FLOATS)
        if not self._state.shards:
            self.build(embeddings.shape)
        return self._call_engine(embeddings, labels, bool(training), return_ranks)

    def __reduce__(self) -> Any:
        state = self._state
        rest = {"trainable": self.trainable, "dtype": state.dtype.name, "name": self.name}
        return functools.partial(type(self), **vars(state.config), **rest), (), self._entries()
