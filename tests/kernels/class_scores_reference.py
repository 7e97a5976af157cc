"""The head's class scores in NumPy and float64, with all the logits at once."""

import numpy as np

from tests.reference import f32, wide


def normalized(centers, epsilon=None):
    """The normalised centers, their divisors, and whether each divisor is a constant."""
    squares = (wide(centers) ** 2).sum(-1, keepdims=True)
    if epsilon is None:
        is_short = squares <= 1e-12
        norms = np.sqrt(np.where(is_short, 1, squares))
    else:
        is_short, norms = squares < f32(epsilon), np.sqrt(np.maximum(squares, f32(epsilon)))
    return wide(centers) / norms, norms, is_short


def logits_of(x, centers, epsilon=None):
    """With sub-centers, each class's largest."""
    logits = np.einsum("bf,c...f->bc...", wide(x), normalized(centers, epsilon)[0])
    return logits.max(2) if logits.ndim == 3 else logits


def ranks(x, centers, labels, thresholds):
    is_other = np.arange(len(centers)) != labels[:, None]
    return (is_other & ~(logits_of(x, centers) < wide(thresholds)[:, None])).sum(1)


def scores(x, centers, labels, epsilon=None, ceiling=np.inf):
    """`(others, target)`."""
    logits, is_own = logits_of(x, centers, epsilon), np.arange(len(centers)) == labels[:, None]
    others = np.where(is_own, -np.inf, np.where(logits > ceiling, 0, logits))
    return np.logaddexp.reduce(others, 1), np.where(is_own, logits, 0).sum(1)


def gradients(x, centers, labels, epsilon=None):
    """The gradients of `sum(others - 2 * target)` by the embeddings and by the centers."""
    units, norms, is_short = normalized(centers, epsilon)
    others, _ = scores(x, centers, labels, epsilon)
    shares = np.exp(logits_of(x, centers, epsilon) - others[:, None])
    d_logits = np.where(np.arange(len(centers)) == labels[:, None], -2, shares)
    d_units = d_logits.T @ wide(x)
    along = np.where(is_short, 0, (d_units * units).sum(1, keepdims=True))
    return d_logits @ units, (d_units - along * units) / norms


def nesterov(w, g, state, lr, t, momentum=0.0, decay=0.0):
    """One step, with the arguments of `reference.sgd`."""
    state[0][...] = f32(momentum) * state[0] - f32(lr) * g
    return w + f32(momentum) * state[0] - f32(lr) * (g + f32(decay) * w)
