"""Scalars for TensorBoard."""

from collections.abc import Mapping

import tensorflow as tf


def write_scalars(folder: str, scalars: Mapping[str, float], step: int) -> None:
    """Adds the values of one step to the run in `folder`."""
    # `tf.summary.scalar` would need TensorBoard itself, which TensorFlow no longer installs.
    metadata = tf.compat.v1.SummaryMetadata()
    metadata.plugin_data.plugin_name = "scalars"
    writer = tf.summary.create_file_writer(folder)
    with writer.as_default():
        for name, value in scalars.items():
            tf.summary.write(name, tf.constant(float(value)), step, metadata)
    writer.close()
