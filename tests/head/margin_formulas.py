"""The papers' margins on a dense matrix of cosines, in float64 NumPy. It shares nothing with the package.

A formula takes the point `p`, and `at`, the point to take the quantities with no gradient from. It
gives the targets' cosines, and may change `p.cosines` and `p.extra`.
"""

import dataclasses

import numpy as np

from tests.reference import wide


@dataclasses.dataclass
class Point:
    """The labelled examples. `history` has the points of the training calls, this one included."""

    cosines: np.ndarray
    c: np.ndarray
    labels: np.ndarray
    norms: np.ndarray
    is_other: np.ndarray
    extra: float = 0
    share: float = 1
    draws: float = 0
    history: tuple = ()


def point(x, centers, labels, rows):
    x, labels = wide(x)[labels >= 0], labels[labels >= 0]
    unit = lambda each: each / np.linalg.norm(each, axis=-1, keepdims=True)
    each = wide(centers).reshape(len(centers), -1, x.shape[1])
    cosines = np.einsum("bf,ckf->bck", unit(x), unit(each)).max(2)
    c, norms = cosines[np.arange(len(x)), labels], np.linalg.norm(x, axis=1)
    return Point(cosines[:, rows], c, labels, norms, labels[:, None] != rows)


def losses(formula, x, centers, labels, rows, at, scale, smoothing=0.0, threshold=2.0):
    p = point(x, centers, labels, rows)
    p.cosines[p.cosines > threshold] = 0
    targets = formula(p, at)
    z = scale * np.where(p.is_other, p.cosines, targets[:, None])
    log_p = z - np.log(np.exp(z).sum(1, keepdims=True))
    wanted = (1 - smoothing) * ~p.is_other + smoothing / len(rows)
    found = np.zeros(len(labels))
    found[labels >= 0] = -(wanted * log_p).sum(1) + p.extra
    return found


def arc(c, m):
    return np.cos(np.arccos(c) + m)


def linear(c, m):
    return np.where(np.arccos(c) + m > np.pi, c - m * np.sin(m), arc(c, m))


def arcface(p, at):
    m = 0.5 * at.share
    return np.where(p.c < 0, p.c - np.sin(m), arc(p.c, m))


def easy(p, at):
    return np.where(p.c > 0, arc(p.c, 0.5 * at.share), p.c)


def cosface(p, at):
    return p.c - 0.35 * at.share


def adaface(p, at, rate=0.01):
    mean, deviation, m = 20, 100, 0.4 * at.share
    for step in at.history:
        norms = step.norms.clip(0.001, 100)
        mean = (1 - rate) * mean + rate * norms.mean()
        deviation = (1 - rate) * deviation + rate * norms.std(ddof=1)
    q = np.clip(0.333 * (at.norms.clip(0.001, 100) - mean) / (deviation + 0.001), -1, 1)
    angle = np.clip(np.arccos(p.c.clip(-0.999, 0.999)) - m * q, 0.001, np.pi - 0.001)
    return np.cos(angle) - m * (1 + q)


def magface(p, at):
    a = p.norms.clip(10, 110)
    p.extra = 35 * (1 / a + a / 110**2)
    return np.where(p.c > 0, arc(p.c, at.share * (0.45 + 0.35 * (a - 10) / 100)), p.c)


def elastic(p, at):
    return arc(p.c, at.share * (0.5 + 0.05 * at.draws))


def elastic_cos_plus(p, at):
    draws = np.empty(len(p.c))
    draws[np.argsort(at.c)] = np.sort(at.draws + 0 * at.c)[::-1]
    return p.c - at.share * (0.35 + 0.025 * draws)


def curricular(p, at, rate=0.01):
    t, m = 0, 0.5 * at.share
    for step in at.history:
        t = (1 - rate) * t + rate * step.c.mean()
    is_hard = p.cosines > arc(at.c, m)[:, None]
    p.cosines = np.where(is_hard, p.cosines * (t + p.cosines), p.cosines)
    return linear(p.c, m)


def inter_top_k(p, at, k=5):
    m = 0.2 * at.share
    penalty = 0.06 * m / 0.2 if m > 0.001 else 0
    order = np.argsort(np.where(p.is_other, -p.cosines, np.inf), axis=1)
    is_near = np.argsort(order, axis=1) < k
    p.cosines = np.where(is_near, arc(p.cosines, -penalty), p.cosines)
    return np.where(np.arccos(p.c) + m > np.pi, p.c - (1 - np.cos(m)), arc(p.c, m))


def dynamic(p, at, counts):
    u = np.asarray(counts) ** -0.25
    m = 0.05 + 0.45 * (u - u.min()) / (u.max() - u.min())
    return linear(p.c, at.share * m[p.labels])


def own(p, at):
    """`tests.head.test_margins.Own`."""
    return p.c - at.share * (0.3 * np.arccos(p.c) * np.tanh(p.norms / 50) + 0.01 * p.labels)


def slopes(function, at):
    """The gradient of a scalar function, by central differences."""
    steps = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([function(at + h) - function(at - h) for h in steps], at.shape) / 2e-6
