"""The embedding networks of face recognition, in Keras."""
