"""Data sets of identities and of pairs, in the formats of face recognition and retrieval."""
