"""OFRecord files as a `tf.data.Dataset`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_flowext._src.base import arguments
from tf_flowext._src.data import faults, framing, items, parts, pixels
from tf_flowext._src.data.features import Parser
from tf_flowext._src.native import dispatch

_OP = "OFRecordDataset"
# The records that are decoded together when no batch is asked for.
_GROUP = 64


@dataclasses.dataclass(frozen=True)
class ImageFeature:
    """For `OFRecordDataset`: a JPEG, PNG, BMP or GIF file, decoded to uint8 pixels.

    Attributes:
        size: The (height, width) to scale it to. Without one, a batch is padded with zeros.
        color_space: `"RGB"`, `"BGR"` or `"GRAY"`.
    """

    size: tuple[int, ...] | None = None
    color_space: str = "RGB"

    def __post_init__(self) -> None:
        op = "ImageFeature"
        space = arguments.choice(op, "color_space", self.color_space, pixels.CHANNELS)
        object.__setattr__(self, "color_space", space)
        if self.size is not None:
            object.__setattr__(self, "size", arguments.per_axis(op, "size", self.size, 2))


def OFRecordDataset(
    filenames: Any,
    features: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    drop_remainder: bool = False,
    shuffle_buffer_size: int | None = None,
    seed: int | None = None,
    max_record_bytes: int = parts.MAX_RECORD_BYTES,
) -> tf.data.Dataset:
    """One pass over OFRecord files, prefetched. An error names the file and the record.

    Args:
        filenames: A file, a folder of parts, or a list of these.
        features: For each name, a `tf.io.FixedLenFeature` or an `ImageFeature`. Each element is
            then a dict of tensors. Without it, each is a serialised record.
        batch_size: Batches the records before they are decoded, which is faster than `.batch()`.
        drop_remainder: Whether to leave out a last, short batch.
        shuffle_buffer_size: Shuffles the files, and the records through a buffer of this many,
            anew in each pass.
        seed: Fixes the shuffle.
        max_record_bytes: A record that declares more is an error.
    """
    limit = arguments.integer(_OP, "max_record_bytes", max_record_bytes, 1)
    size = _GROUP if batch_size is None else arguments.integer(_OP, "batch_size", batch_size, 1)
    seed = None if seed is None else arguments.integer(_OP, "seed", seed)
    if features is not None and not (isinstance(features, Mapping) and features):
        raise TypeError(f"{_OP}: features must be a dict of one or more, got {features!r}")
    files = framing.Files(_OP, parts.listed(_OP, filenames), limit)
    drops = bool(drop_remainder) and batch_size is not None

    order = tf.data.Dataset.range(len(files.paths))
    if shuffle_buffer_size is None:
        batches = files.read(order).rebatch(size, drops)
    else:
        held = arguments.integer(_OP, "shuffle_buffer_size", shuffle_buffer_size, 1)
        records = files.read(order.shuffle(len(files.paths), seed)).unbatch()
        batches = records.shuffle(held, seed).batch(size, drops)
    if features is None:
        batches = batches.map(dispatch.without_autograph(lambda records, _: records))
    else:
        batches = _decoded(batches, features, files, size if drops else None)
    if batch_size is None:
        singles = batches.prefetch(2).unbatch()
        return singles.map(_unpadded) if _unsized(features) else singles
    return (batches.map(_padded) if _unsized(features) else batches).prefetch(2)


def _decoded(
    batches: tf.data.Dataset, features: Mapping[str, Any], files: framing.Files, size: int | None
) -> tf.data.Dataset:
    parsers = {key: Parser.of(_OP, key, files.describe) for key in features}
    for key, feature in features.items():
        _require_supported(key, feature)
    images = {key: x for key, x in features.items() if isinstance(x, ImageFeature)}

    @dispatch.without_autograph
    def parse(records: tf.Tensor, origins: tf.Tensor) -> dict[str, tf.Tensor]:
        return {
            key: parsers[key].strings(records, origins)
            if key in images or x.dtype == tf.string
            else parsers[key].numbers(records, origins, x.shape, tf.as_dtype(x.dtype), pads=False)
            for key, x in features.items()
        }

    @dispatch.without_autograph
    def decode(records: tf.Tensor, origins: tf.Tensor) -> tf.data.Dataset:
        parsed = parse(records, origins)
        columns = {
            key: picture(key, x, origins) if key in images else tf.data.Dataset.from_tensors(x)
            for key, x in parsed.items()
        }
        return tf.data.Dataset.zip(columns)

    def picture(key: str, encoded: tf.Tensor, origins: tf.Tensor) -> tf.data.Dataset:
        wanted = images[key].size

        def finish(image: tf.Tensor, _: Any) -> Any:
            if wanted is None:
                return image, tf.shape(image)
            return tf.ensure_shape(pixels.resize(image, wanted, "auto"), [*wanted, None])

        def batched(result: Any) -> Any:
            return tf.nest.map_structure(lambda x: tf.ensure_shape(x, [size, *x.shape[1:]]), result)

        decoding = items.Decoding(_OP, faults.feature(key), images[key].color_space)
        columns = {"data": encoded, "origin": origins}
        results = items.computed(columns, decoding, [finish], files.describe, beside_others=True)
        return results.map(dispatch.without_autograph(batched))

    ahead = batches.prefetch(2)
    return items.for_each_batch(ahead, decode) if images else ahead.map(parse)


def _require_supported(key: str, feature: Any) -> None:
    if isinstance(feature, ImageFeature):
        return
    if not isinstance(feature, tf.io.FixedLenFeature) or feature.default_value is not None:
        raise TypeError(
            f"{_OP}: features[{key!r}] must be an ImageFeature, or a tf.io.FixedLenFeature with no "
            f"default_value, got {feature!r}"
        )
    shape = arguments.integers(_OP, f"the shape of {key!r}", feature.shape, 0)
    if feature.dtype != tf.string:
        arguments.dtype(_OP, feature.dtype)
    elif shape:
        raise ValueError(f"{_OP}: the string feature {key!r} must have shape (), got {shape}")


def _unsized(features: Mapping[str, Any] | None) -> bool:
    """Whether some images come as `(padded, shape)`."""
    return any(isinstance(x, ImageFeature) and not x.size for x in (features or {}).values())


@dispatch.without_autograph
def _padded(batch: dict[str, Any]) -> dict[str, tf.Tensor]:
    return {key: x[0] if isinstance(x, tuple) else x for key, x in batch.items()}


@dispatch.without_autograph
def _unpadded(record: dict[str, Any]) -> dict[str, tf.Tensor]:
    return {k: x[0][: x[1][0], : x[1][1]] if isinstance(x, tuple) else x for k, x in record.items()}
