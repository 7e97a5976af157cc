"""Batch norm over the last axis, in NumPy and float64."""

import numpy as np

from tests.reference import wide

EPSILON = 1e-3


def moments(x):
    rows = wide(x).reshape(-1, x.shape[-1])
    return rows.mean(0), rows.var(0)


def forward(x, gamma, beta, addend=0.0, relu=False):
    mean, variance = moments(x)
    y = (wide(x) - mean) / np.sqrt(variance + EPSILON) * wide(gamma) + wide(beta) + wide(addend)
    return np.maximum(y, 0) if relu else y


def backward(x, gamma, dy):
    """The gradients of x, gamma and beta, by the chain rule through the mean and the variance."""
    (mean, variance), axes = moments(x), tuple(range(x.ndim - 1))
    centered, spread, dy = wide(x) - mean, variance + EPSILON, wide(dy)
    d_unit, count = dy * wide(gamma), x.size // x.shape[-1]
    d_variance = (d_unit * centered).sum(axes) * -0.5 * spread**-1.5
    d_centered = d_unit / np.sqrt(spread) + 2 * centered * d_variance / count
    d_gamma = (dy * centered).sum(axes) / np.sqrt(spread)
    return d_centered - d_centered.mean(axes), d_gamma, dy.sum(axes)
