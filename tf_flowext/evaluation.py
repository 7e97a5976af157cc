"""Scores an embedding network by the published protocols, and exports it."""

from tf_flowext._src.evaluation.curves import Accuracy, fold_accuracy, roc, tar_at_nearest_far
from tf_flowext._src.evaluation.embedding import embed, pair_scores
from tf_flowext._src.evaluation.exporting import export
from tf_flowext._src.evaluation.ijb import ijb_scores
from tf_flowext._src.evaluation.ijb_files import IJB, load_ijb
from tf_flowext._src.evaluation.models import Model, load_model
from tf_flowext._src.evaluation.neighbours import nearest, retrieval_metrics

__all__ = [
    "IJB",
    "Accuracy",
    "Model",
    "embed",
    "export",
    "fold_accuracy",
    "ijb_scores",
    "load_ijb",
    "load_model",
    "nearest",
    "pair_scores",
    "retrieval_metrics",
    "roc",
    "tar_at_nearest_far",
]
