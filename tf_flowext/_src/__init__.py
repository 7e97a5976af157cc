"""The implementation. Nothing under here is public."""

import tensorflow as tf

# The metadata sets no lower bound, because pip would upgrade a project's TensorFlow to meet it.
if tuple(map(int, tf.__version__.split(".")[:2])) < (2, 15):
    raise ImportError(f"tf_flowext needs TensorFlow 2.15 or newer, but found {tf.__version__}")
