"""The files of a TensorFlow checkpoint, written a few tensors at a time and read one at a time."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

# One op writes each file, from tensors that are all in memory.
FILE_BYTES = 1 << 26


def write(prefix: tf.Tensor, entries: Iterable[tuple[str, tf.Tensor]]) -> list[tf.Tensor]:
    """Writes tensors under their keys, and gives the prefixes of the files, for the saver to merge."""
    prefixes: list[tf.Tensor] = []
    held: dict[str, tf.Tensor] = {}

    def flush() -> None:
        with tf.device("CPU:0"):
            # The merge moves the files out of this folder, and deletes it.
            part = tf.strings.join([prefix, f"_temp/part-{len(prefixes)}"])
            written = tf.raw_ops.SaveV2(
                prefix=part,
                tensor_names=list(held),
                shape_and_slices=[""] * len(held),
                tensors=list(held.values()),
            )
            with tf.control_dependencies([] if written is None else [written]):
                prefixes.append(tf.identity(part))
        held.clear()

    for key, tensor in entries:
        held[key] = tensor
        if sum(x.shape.num_elements() * x.dtype.size for x in held.values()) >= FILE_BYTES:
            flush()
    if held:
        flush()
    return prefixes


class Entries(Mapping[str, np.ndarray]):
    """The tensors of a checkpoint whose keys begin with `start`, by the rest of their keys."""

    def __init__(self, prefix: tf.Tensor, start: str) -> None:
        self._reader, self._start = tf.train.load_checkpoint(prefix.numpy().decode()), start
        keys = self._reader.get_variable_to_shape_map()
        self._names = [key.removeprefix(start) for key in keys if key.startswith(start)]

    def __getitem__(self, name: str) -> np.ndarray:
        if not self._reader.has_tensor(self._start + name):
            raise KeyError(name)
        return self._reader.get_tensor(self._start + name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
