"""The user's own images, in one folder for each identity or in packed records."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from tf_flowext._src.base.progress import Progress
from tf_flowext._src.cli import ofrecord, pictures
from tf_flowext._src.cli.demo.task import Task
from tf_flowext._src.cli.errors import CommandError
from tf_flowext._src.data import parts
from tf_flowext._src.data.dataset import ImageFeature, OFRecordDataset

_HELD_OUT_SHARE = 0.2


def task(root: Path, size: int, random: np.random.Generator) -> Task:
    """Holds out a fifth of the identities, among those that have two images or more."""
    identities = read(root, size)
    testable = [index for index, images in enumerate(identities) if len(images) > 1]
    count = min(max(round(_HELD_OUT_SHARE * len(identities)), 2), len(testable))
    if count < 2 or len(identities) - count < 2:
        raise CommandError(
            f"{root} needs a folder of images for each of 4 or more identities, 2 of them with 2 or "
            f"more images; found {len(identities)} and {len(testable)}"
        )
    held_out = set(random.choice(testable, count, replace=False))
    test = [random.permutation(identities[index]) for index in sorted(held_out)]
    training = [images for index, images in enumerate(identities) if index not in held_out]
    images = np.concatenate(training)
    labels = np.repeat(np.arange(len(training)), [len(each) for each in training])

    def batch(wanted: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = random.integers(len(images), size=wanted)
        return _shifted(images[chosen], random), labels[chosen]

    return Task(
        f"{len(images):,} images of {len(training):,} identities to train on, {count:,} others to match",
        len(training),
        batch,
        gallery=np.stack([each[0] for each in test]),
        probes=np.concatenate([each[1:] for each in test]),
        answers=np.repeat(np.arange(count), [len(each) - 1 for each in test]),
    )


def read(root: Path, size: int) -> list[np.ndarray]:
    """Each identity's images, as squares. They have three channels only if some have colour."""
    is_packed = root.is_file() or parts.numbers_in(str(root))
    identities = _from_records(root, size) if is_packed else list(_from_folders(root, size))
    if any((images != images[..., :1]).any() for images in identities):
        return identities
    return [images[..., :1].copy() for images in identities]


def _from_folders(root: Path, size: int) -> Iterator[np.ndarray]:
    folders = pictures.by_identity(root)
    progress = Progress("reading", len(folders), items=folders.values(), unit=" folders")
    for paths in progress:
        images = []
        for path in paths:
            try:
                image, _ = pictures.upright(pictures.contents(path))
                images.append(np.asarray(image.resize((size, size))))
            except pictures.UNREADABLE as error:
                progress.note(f"skipping {path}: {error}")
        if images:
            yield np.stack(images)


@ofrecord.reporting()
def _from_records(root: Path, size: int) -> list[np.ndarray]:
    features = {
        ofrecord.IMAGE: ImageFeature((size, size)),
        ofrecord.LABEL: tf.io.FixedLenFeature((), tf.int64),
    }
    dataset = OFRecordDataset(root, features, batch_size=256).as_numpy_iterator()
    if not (batches := list(Progress("reading", items=dataset, unit=" batches"))):
        return []
    images, labels = (np.concatenate([batch[key] for batch in batches]) for key in features)
    order = np.argsort(labels, kind="stable")
    return np.split(images[order], np.flatnonzero(np.diff(labels[order])) + 1)


def _shifted(images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Moves each image by up to a sixteenth of its side, so that a small set goes further."""
    count, size = images.shape[:2]
    reach = max(size // 16, 1)
    moves = random.integers(-reach, reach + 1, (2, count, 1))
    rows, columns = np.clip(np.arange(size) + moves, 0, size - 1)
    return images[np.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
