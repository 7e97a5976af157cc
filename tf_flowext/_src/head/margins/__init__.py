"""Margins: what becomes of an example's cosine to its own class, and of those to the others."""

from tf_flowext._src.head.margins.angles import penalized

__all__ = ["penalized"]
