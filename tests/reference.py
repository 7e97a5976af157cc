"""The maths in float64 NumPy, written from the formulas and sharing nothing with the package."""

import numpy as np


def wide(x):
    return np.asarray(x).astype(np.float64)


def margin(cosines, labels, m1=1.0, m2=0.0, m3=0.0):
    """The logits, and their elementwise derivative."""
    logits, slopes = wide(cosines), np.ones(np.shape(cosines))
    m1, m2, m3 = (np.broadcast_to(wide(m), len(labels)) for m in (m1, m2, m3))
    for i, label in enumerate(labels):
        if label < 0:
            continue
        c = logits[i, label]
        if m1[i] == 1 and m2[i] == 0:
            logits[i, label] = c - m3[i]
            continue
        theta = np.arccos(np.clip(c, -1, 1))
        logits[i, label] = np.cos(m1[i] * theta + m2[i]) - m3[i]
        slopes[i, label] = (
            m1[i] * np.sin(m1[i] * theta + m2[i]) / np.sin(theta) if abs(c) < 1 else 0
        )
    return logits, slopes


def held_margin(cosines, labels, m1=1.0, m2=0.0, m3=0.0):
    """`margin` made monotonic up to 90°. From there on its penalty stays as it is."""
    logits, slopes = wide(cosines), np.ones(np.shape(cosines))
    m1, m2, m3 = (np.broadcast_to(wide(m), len(labels)) for m in (m1, m2, m3))
    for i in np.flatnonzero(np.asarray(labels) >= 0):
        c = logits[i, labels[i]]
        [[value]], [[slope]] = margin([[max(c, 0)]], [0], m1[i], m2[i])
        turns = max(np.floor((m1[i] * np.arccos(np.clip(c, 0, 1)) + m2[i]) / np.pi), 0)
        logits[i, labels[i]] = (-1) ** turns * value - 2 * turns - m3[i] + min(c, 0)
        slopes[i, labels[i]] = 1 if c < 0 else (-1) ** turns * slope
    return logits, slopes


def _unit(x, factor_of_zero):
    """The unit rows, and a function that takes their gradient back. A tiny row is only scaled."""
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    is_tiny = norms <= 1e-6
    factor = np.where(is_tiny, factor_of_zero, 1 / np.maximum(norms, 1e-6))
    units = x * factor
    return units, lambda d: (d - ~is_tiny * units * (d * units).sum(1, keepdims=True)) * factor


def head(
    embeddings, centers, labels, scale=64.0, m1=1.0, m2=0.5, m3=0.0, weights=1.0, beyond_pi="held"
):
    """The losses, and the gradients of `sum(weights * losses)` by the embeddings and centers."""
    labels = np.asarray(labels)
    x, back_x = _unit(wide(embeddings), 0)
    w, back_w = _unit(wide(centers), 1)
    formula = {"held": held_margin, "cosine": margin}[beyond_pi]
    logits, slopes = formula(x @ w.T, labels, m1, m2, m3)
    scale = np.reshape(wide(scale), (-1, 1))
    logits = scale * logits
    logits -= logits.max(1, keepdims=True, initial=-np.inf)
    log_p = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    one_hot = labels[:, None] == np.arange(len(w))
    counted = np.reshape(wide(weights) * (labels >= 0), (-1, 1))
    d_cosines = counted * (np.exp(log_p) - one_hot) * scale * slopes
    return -(log_p * one_hot).sum(1), back_x(d_cosines @ w), back_w(d_cosines.T @ x)


def tril(x, diagonal, fill, scale):
    kept = np.tri(*x.shape[-2:], k=diagonal, dtype=bool)
    return np.where(kept, scale * x, fill)


def floyd(labels, classes, words):
    """The sample that Floyd's algorithm takes with these random words, one step at a time."""
    positives = sorted({int(label) for label in labels if label >= 0})
    negatives = [c for c in range(classes) if c not in positives]
    ranks = []
    for i, word in enumerate(words[len(positives) :]):
        limit = classes - len(words) + i
        draw = (int(word) & (2**63 - 1)) % (limit + 1)
        ranks.append(limit if draw in ranks else draw)
    return positives + [negatives[rank] for rank in ranks]


def f32(value):
    """Hyperparameters are float32, whatever the variable's dtype."""
    return float(np.float32(value))


def sgd(w, g, state, lr, t, momentum=0.0, decay=0.0):
    state[0][...] = f32(momentum) * state[0] - f32(lr) * g
    return w + state[0] - f32(lr) * f32(decay) * w


def adam(w, g, state, lr, t, beta1=0.9, beta2=0.999, epsilon=1e-8, correct=False, decay=0.0):
    beta1, beta2, lr = f32(beta1), f32(beta2), f32(lr)
    state[0][...] = beta1 * state[0] + (1 - beta1) * g
    state[1][...] = beta2 * state[1] + (1 - beta2) * g * g
    if correct:
        lr *= np.sqrt(1 - beta2 ** (t + 1)) / (1 - beta1 ** (t + 1))
    return w - lr * (state[0] / (np.sqrt(state[1]) + f32(epsilon)) + f32(decay) * w)
