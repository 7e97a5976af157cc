"""Data sets of identities, images and pairs, in the formats of face recognition and retrieval."""

from tf_flowext._src.datasets.identities import Identities, load_identities
from tf_flowext._src.datasets.pair_files import load_pairs
from tf_flowext._src.datasets.pairs import Pairs
from tf_flowext._src.datasets.unlabelled import Images, load_images

__all__ = ["Identities", "Images", "Pairs", "load_identities", "load_images", "load_pairs"]
