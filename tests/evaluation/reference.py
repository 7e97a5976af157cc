"""The protocols as slow, literal loops."""

import numpy as np
from sklearn.metrics import roc_curve
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import KFold


def fold_accuracy(scores, same):
    distances, accuracies, thresholds = 2 - 2 * scores, [], []
    for rest, fold in KFold(10).split(scores):
        grid = np.arange(0, 4, 0.01)
        best = max(grid, key=lambda t, rest=rest: np.mean((distances[rest] < t) == same[rest]))
        accuracies.append(np.mean((distances[fold] < best) == same[fold]))
        thresholds.append(1 - best / 2)
    return np.mean(accuracies), np.std(accuracies), np.mean(thresholds)


def tar_at_nearest_far(scores, same, rates):
    points = [*zip(*roc_curve(same, scores)[:2], strict=True)]
    return [min(points, key=lambda x: (abs(x[0] - rate), -x[1]))[1] for rate in rates]


def retrieval(embeddings, labels):
    firsts, averages = [], []
    for query, cosines in enumerate(cosine_similarity(embeddings)):
        right = [labels[i] == labels[query] for i in np.argsort(-cosines) if i != query]
        if r := sum(right):
            firsts.append(right[0])
            averages.append(sum(np.mean(right[: i + 1]) for i in range(r) if right[i]) / r)
    return {
        "precision_at_1": np.mean(firsts),
        "map_at_r": np.mean(averages),
        "queries": len(firsts),
    }
