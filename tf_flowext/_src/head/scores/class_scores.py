"""The heavy part of the head: every example against every class, reduced to two numbers each.

`target` is an example's logit for its own class, and `others` is the log-sum-exp of the rest. Any
margin's loss is a function of those two, and shards of the classes combine by exchanging them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_flowext._src.head.scores import composite, cuda
from tf_flowext._src.kernels import normalize
from tf_flowext._src.native import dispatch, library
from tf_flowext._src.tf_seams.custom_gradients import custom_gradient
from tf_flowext._src.updates import storage
from tf_flowext._src.updates.rules import Rule

OP = composite.OP


class Scores(NamedTuple):
    """Vectors with a value for each example.

    Attributes:
        ranks: If thresholds were given, the int64 count of other classes whose logit is not below
            the example's threshold. A NaN on either side counts.
    """

    others: tf.Tensor
    target: tf.Tensor
    ranks: tf.Tensor | None = None


class ScoreGradients(NamedTuple):
    """The loss's gradients by `Scores.others` and `Scores.target`."""

    others: tf.Tensor
    target: tf.Tensor


class RowStep(NamedTuple):
    """The scalars of one in-kernel update, which `updates/rules.py` defines."""

    gradient_scale: Any
    l1: Any
    l2: Any
    rate: Any
    decay: Any


def merge(shards: Sequence[Scores]) -> Scores:
    """The scores over all classes, from those over disjoint sets of them."""
    if len(shards) == 1:
        return shards[0]
    others, targets, ranks = zip(*shards, strict=True)
    total = None if ranks[0] is None else tf.add_n(ranks)
    return Scores(tf.reduce_logsumexp(tf.stack(others), 0), tf.add_n(targets), total)


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """What the backward pass needs. `rows` is None when `centers` holds just the classes in use."""

    route: dispatch.Route
    embeddings: tf.Tensor
    centers: tf.Tensor
    rows: tf.Tensor | None
    labels: tf.Tensor
    others: tf.Tensor
    logits: tf.Tensor
    ceiling: float | None = None

    @property
    def can_update(self) -> bool:
        """Whether `update` is available."""
        return self.route is dispatch.Route.NATIVE and library.require().updates_in_place

    def gradients(
        self, d_scores: ScoreGradients, *, for_centers: bool = True
    ) -> tuple[tf.Tensor, Any]:
        """The gradients of the embeddings and of the centers, or None for the second."""

        def native(embeddings: tf.Tensor, centers: tf.Tensor, *rest: tf.Tensor) -> Any:
            inputs = (embeddings, centers, _row_input(self.rows), *rest)
            flags = {"sampled": int(self.rows is not None), "for_centers": int(for_centers)}
            return tuple(dispatch.native_op("margin_softmax_grad", *inputs, **flags))

        def backward(embeddings: tf.Tensor, centers: tf.Tensor, *d: tf.Tensor) -> Any:
            inputs = (embeddings, centers, self.labels, self.others, self.logits, *d)
            on_gpu = _on_gpu(cuda.backward, self.route, self.rows, for_centers=for_centers)
            return self.route.run(native, stock, *inputs, cuda=on_gpu)

        def stock(*inputs: tf.Tensor) -> Any:
            return composite.backward(*inputs, for_centers=for_centers, ceiling=self.ceiling)

        def plain(embeddings: tf.Tensor, centers: tf.Tensor, *d: tf.Tensor) -> Any:
            centers = centers if self.rows is None else tf.gather(centers, self.rows)
            others, _, logits = composite.forward(embeddings, centers, self.labels, self.ceiling)
            return stock(embeddings, centers, self.labels, others, logits, *d)

        d_embeddings, d_centers = dispatch.differentiate_as(
            plain, backward, self.embeddings, self.centers, *d_scores
        )
        d_embeddings.set_shape(self.embeddings.shape)
        if not for_centers:
            return d_embeddings, None
        if self.rows is None:
            d_centers.set_shape(self.centers.shape)
            return d_embeddings, d_centers
        d_centers.set_shape([self.rows.shape[0], self.centers.shape[1]])
        whole = tf.shape(self.centers, out_type=tf.int64)
        return d_embeddings, tf.IndexedSlices(d_centers, self.rows, whole)

    def update(
        self, d_scores: ScoreGradients, variables: Sequence[tf.Variable], rule: Rule, step: RowStep
    ) -> tf.Tensor:
        """Updates each row while its gradient is in cache, and returns the embeddings' gradient.

        Args:
            d_scores: The gradients of the scores.
            variables: The centers, then the state of SGD (none), momentum (one) or Adam (two).
            rule: One that has `native_constants`.
        """
        values = (*step, *(rule.native_constants or ()))
        hyper = tf.stack(
            [
                tf.cast(tf.convert_to_tensor(x, dtype_hint=tf.float64), self.embeddings.dtype)
                for x in values
            ]
        )
        handles = [variable.handle for variable in variables]
        inputs = (self.embeddings, _row_input(self.rows), self.labels, self.others, self.logits)
        d_embeddings = dispatch.native_op(
            "margin_softmax_update",
            *(handles, *inputs, *d_scores, hyper),
            sampled=int(self.rows is not None),
        )
        for variable in variables:
            storage.share_reads(variable)
        d_embeddings.set_shape(self.embeddings.shape)
        return d_embeddings


# Gives the gradients of the embeddings and of the centers, as `ForwardPass.gradients` does.
Backward = Callable[[ForwardPass, ScoreGradients], tuple[tf.Tensor, Any]]


def of_tensor(embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor) -> Scores:
    """Scores of normalised, scaled `embeddings` against all of the raw `centers`."""
    return of_rows(embeddings, centers, None, labels, ForwardPass.gradients)


def of_rows(
    embeddings: tf.Tensor,
    centers: tf.Tensor,
    rows: tf.Tensor | None,
    labels: tf.Tensor,
    backward: Backward,
    *,
    ceiling: Any = None,
    thresholds: tf.Tensor | None = None,
) -> Scores:
    """Scores against some distinct `rows` of `centers`, or all. `labels` index those rows.

    `composite` describes sub-centers and the `ceiling`.
    """
    is_variant = ceiling is not None or centers.shape.rank == 3
    if is_variant and dispatch.setting() == "native":
        raise RuntimeError(
            f'{OP}: the "native" implementation was asked for, but it has no sub-centers and no '
            "inter-class filtering"
        )
    route = dispatch.Route.COMPOSITE if is_variant else dispatch.choose(OP, centers)
    if rows is not None and route not in (dispatch.Route.NATIVE, dispatch.Route.CUDA):
        centers, rows = tf.gather(centers, rows), None
    scores = _scores(route, embeddings, centers, rows, labels, backward, ceiling)
    if thresholds is None:
        return scores
    used = tf.stop_gradient(centers if rows is None else tf.gather(centers, rows))
    units = normalize.unit_centers(tf.reshape(used, [-1, used.shape[-1]]))
    logits = tf.matmul(tf.stop_gradient(embeddings), units, transpose_b=True)
    if used.shape.rank == 3:
        logits = tf.reduce_max(tf.reshape(logits, [-1, tf.shape(used)[0], used.shape[1]]), 2)
    is_other = tf.range(tf.shape(used, tf.int64)[0]) != labels[:, None]
    above = is_other & ~(logits < thresholds[:, None])
    return scores._replace(ranks=tf.reduce_sum(tf.cast(above, tf.int64), 1))


def _row_input(rows: tf.Tensor | None) -> tf.Tensor:
    return tf.zeros([0], tf.int64) if rows is None else rows


def _on_gpu(
    stages: dispatch.TensorFunction, route: dispatch.Route, rows: tf.Tensor | None, **rest: Any
) -> dispatch.TensorFunction:
    # On an open route the two passes may land on different devices, whose logits are not alike.
    return functools.partial(stages, rows=rows, keeps_logits=route is dispatch.Route.CUDA, **rest)


def _scores(
    route: dispatch.Route,
    embeddings: tf.Tensor,
    centers: tf.Tensor,
    rows: tf.Tensor | None,
    labels: tf.Tensor,
    backward: Backward,
    ceiling: float | None,
) -> Scores:
    def native(embeddings: tf.Tensor, centers: tf.Tensor, labels: tf.Tensor) -> Any:
        inputs = (embeddings, centers, _row_input(rows), labels)
        return tuple(dispatch.native_op("margin_softmax", *inputs, sampled=int(rows is not None)))

    @custom_gradient
    def differentiable(embeddings: tf.Tensor, centers: tf.Tensor) -> Any:
        stock = functools.partial(composite.forward, ceiling=ceiling)
        on_gpu = _on_gpu(cuda.forward, route, rows)
        inputs = (embeddings, centers, labels)
        others, target, logits = route.run(native, stock, *inputs, cuda=on_gpu)
        others.set_shape(embeddings.shape[:1])
        target.set_shape(embeddings.shape[:1])
        done = ForwardPass(route, embeddings, centers, rows, labels, others, logits, ceiling)
        return (others, target), lambda *d: backward(
            done, ScoreGradients(*map(tf.convert_to_tensor, d))
        )

    return Scores(*differentiable(embeddings, centers))
