"""Margins: what becomes of an example's cosine to its own class, and of those to the others."""
