"""Scores an embedding network by the published protocols, and exports it."""

from tf_flowext._src.evaluation.curves import Accuracy, fold_accuracy, roc, tar_at_nearest_far
from tf_flowext._src.evaluation.embedding import embed, pair_scores
from tf_flowext._src.evaluation.neighbours import nearest, retrieval_metrics

__all__ = [
    "Accuracy",
    "embed",
    "fold_accuracy",
    "nearest",
    "pair_scores",
    "retrieval_metrics",
    "roc",
    "tar_at_nearest_far",
]
