"""Images that are labelled by identity, for training."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.data import parts
from tf_flowext._src.datasets import (
    folders,
    label_lists,
    order,
    packed,
    pair_drawing,
    recordio,
    stream,
)
from tf_flowext._src.datasets.columns import Column
from tf_flowext._src.datasets.files import Files
from tf_flowext._src.datasets.pairs import Pairs
from tf_flowext._src.datasets.source import Source
from tf_flowext._src.native import dispatch

_OP = "load_identities"


def load_identities(path: str | os.PathLike[str]) -> "Identities":
    """Opens a data set of identities. It decodes no image.

    Args:
        path: An MXNet RecordIO file or its folder; packed OFRecords; a folder that has a folder of
            images for each identity; or a list of path, label and, optionally, five landmarks.
    """
    return Identities(stream.Stream(open_source(path)))


def open_source(path: str | os.PathLike[str]) -> Source:
    """The reader of the format that `path` has."""
    where = parts.path_of(_OP, "path", path)
    if not parts.is_local(where) or not os.fspath(path):
        raise ValueError(f"{_OP}: path must be on a mounted file system, got {os.fspath(path)!r}")
    where = os.path.expanduser(os.fsdecode(path))
    if not os.path.exists(where):
        raise FileNotFoundError(f"{_OP}: there is no file or folder {where}")
    if records := recordio.find(where):
        return recordio.RecordIO(records)
    if packed.is_packed(where):
        return packed.Packed(where)
    return _in_folders(where) if os.path.isdir(where) else label_lists.read(where)


def _in_folders(root: str) -> Files:
    """The images in `root`, which has a folder for each identity."""
    found = folders.by_identity(root)
    if not found:
        raise ValueError(
            f"{root} has no folder with an image in it; expected a folder of images for each "
            "identity, a .rec file, or packed OFRecords"
        )
    labels = np.repeat(np.arange(len(found), dtype=np.int32), [len(x) for x in found.values()])
    return Files([path for paths in found.values() for path in paths], labels, list(found))


class Identities:
    """Images with a class each, as `load_identities` gives them."""

    def __init__(self, images: stream.Stream, classes: np.ndarray | None = None) -> None:
        """`classes` are the source's classes to keep, in ascending order."""
        self._stream, self._classes = images, classes
        if classes is not None:
            table = np.full(len(images.source.names), -1, np.int32)
            table[classes] = np.arange(len(classes))
            self._relabelling = Column(table)
            is_member = (table >= 0)[images.source.labels]
            self._membership = Column(np.flatnonzero(is_member).astype("i4"))
            self._new_labels, self._members = self._relabelling.array, self._membership.array

    def __repr__(self) -> str:
        return f"<Identities: {self.num_examples:,} images of {self.num_classes:,} classes>"

    @property
    def num_classes(self) -> int:
        """The number of identities."""
        return len(self._stream.source.names if self._classes is None else self._classes)

    @property
    def num_examples(self) -> int:
        """The number of images, with any that will turn out to be unreadable."""
        return len(self._stream.source.labels if self._classes is None else self._members)

    @property
    def names(self) -> list[str]:
        """Each class's name in the data set, as text."""
        names: Sequence[str] = self._stream.source.names
        return list(names) if self._classes is None else [names[i] for i in self._classes.tolist()]

    @property
    def labels(self) -> np.ndarray:
        """Each image's class as int32, in the order of `dataset(shuffle=False)`."""
        labels = self._stream.source.labels
        return labels if self._classes is None else self._new_labels[labels[self._members]]

    @property
    def skipped(self) -> dict[str, str]:
        """The images found unreadable so far: the reason for each, by its path or record."""
        labels = self._stream.source.labels
        return {
            place: reason
            for index, (place, reason) in self._stream.skipped().items()
            if self._classes is None or self._new_labels[labels[index]] >= 0
        }

    @property
    def is_aligned_here(self) -> bool:
        """Whether the images have landmarks, by which `dataset` aligns them."""
        return self._stream.source.landmarks is not None

    def dataset(
        self,
        batch_size: int,
        size: int = 112,
        shuffle: bool = True,
        seed: int | None = None,
        *,
        epoch: int = 0,
        epochs: int = 1,
        skip: int = 0,
        shard: tuple[int, int] | None = None,
        drop_remainder: bool = False,
    ) -> tf.data.Dataset:
        """One epoch of uint8 RGB images, of shape `(batch, size, size, 3)`, and int32 labels.

        An unreadable image leaves its own batch shorter, and moves no other.

        Args:
            batch_size: The images in a batch of this worker.
            size: The side that images are scaled or aligned to.
            shuffle: Whether to permute the whole set.
            seed: With `epoch`, fixes the order. Without it, each pass has a new order.
            epoch: The epoch's number.
            epochs: How many epochs to give, from that one on.
            skip: The number of batches to leave out at the start, which are not read.
            shard: `(index, count)` of this worker. The workers' nth batches together are the nth
                batch of `count * batch_size` images that one worker would get.
            drop_remainder: Whether to leave out a last, short batch. Every worker then has the same
                number of batches.
        """

        @dispatch.without_autograph
        def in_source(positions: tf.Tensor) -> tf.Tensor:
            return tf.cast(tf.gather(self._membership, positions), tf.int64)

        @dispatch.without_autograph
        def labelled(images: tf.Tensor, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            labels = tf.gather(self._stream.labels, indices)
            return images, labels if self._classes is None else tf.gather(self._relabelling, labels)

        batches = order.batches(
            self.num_examples, batch_size, shuffle, seed, epoch, skip, shard, drop_remainder, epochs
        )
        known = tf.data.experimental.assert_cardinality(batches.cardinality())
        if self._classes is not None:
            batches = batches.map(in_source)
        result = self._stream.squares(batches, size).map(labelled).apply(known).prefetch(2)
        options = tf.data.Options()
        if shard is not None:
            # A strategy would otherwise divide this worker's share again.
            options.experimental_distribute.auto_shard_policy = (
                tf.data.experimental.AutoShardPolicy.OFF
            )
        return result.with_options(options)

    def hold_out(self, count: int, seed: int | None = None) -> tuple["Identities", "Identities"]:
        """Splits off `count` random identities that have two images or more.

        Returns:
            The rest, and those held out. Each part has labels from 0, with no gaps.
        """
        count = arguments.integer("hold_out", "count", count, 1)
        testable = np.flatnonzero(np.bincount(self.labels) > 1)
        if count > len(testable) or count >= self.num_classes:
            raise ValueError(
                f"hold_out: cannot hold out {count:,} of {self.num_classes:,} identities: one must "
                f"remain, and {len(testable):,} have two images or more"
            )
        is_held = np.zeros(self.num_classes, bool)
        is_held[_random("hold_out", seed).choice(testable, count, replace=False)] = True
        classes = np.arange(self.num_classes) if self._classes is None else self._classes
        rest, held = (Identities(self._stream, classes[x]) for x in (~is_held, is_held))
        return rest, held

    def pairs(self, count: int, size: int = 112, seed: int | None = None) -> Pairs:
        """Draws up to `count` distinct pairs, which are in turn of one identity and of two.

        There are fewer if the set has too few of either kind, or if some images are unreadable.
        """
        count = arguments.integer("pairs", "count", count, 2)
        drawn = self._in_source(pair_drawing.draw(self.labels, count // 2, _random("pairs", seed)))
        wanted = np.unique(drawn)
        batches = self._stream.squares(stream.in_groups(wanted), size)
        images = np.empty((len(wanted), size, size, 3), np.uint8)
        is_read = np.zeros(len(wanted), bool)
        for batch, indices in batches.as_numpy_iterator():
            rows = np.searchsorted(wanted, indices)
            images[rows], is_read[rows] = batch, True
        rows = np.searchsorted(wanted, drawn)
        same, different = (kind[is_read[kind].all(1)] for kind in rows)
        half = min(len(same), len(different))
        if not half:
            raise ValueError(f"pairs: too few images are readable; {len(self.skipped):,} are not")
        first, second = np.stack([same[:half], different[:half]], 1).reshape(-1, 2).T
        return Pairs(images[first], images[second], np.tile([True, False], half))

    def image_shapes(self, count: int) -> list[tuple[int, int]]:
        """The (height, width) of up to `count` images from all over the set, before any scaling."""
        return self._stream.listed_shapes(self._in_source(stream.spread(self.num_examples, count)))

    def _in_source(self, positions: np.ndarray) -> np.ndarray:
        return positions if self._classes is None else self._members[positions]


def _random(op: str, seed: Any) -> np.random.RandomState:
    """NumPy keeps this generator's draws from release to release, so a resumed run keeps its split."""
    seed = None if seed is None else arguments.integer(op, "seed", seed, 0)
    return np.random.RandomState(np.random.MT19937(seed))
