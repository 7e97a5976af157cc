"""The largest images that the loaders take."""

from tf_flowext._src.data import parts

# A photograph of 64 megapixels fits.
MAX_PIXELS = 1 << 26
MAX_FILE_BYTES = parts.MAX_RECORD_BYTES


def too_many_bytes(count: int) -> str:
    """The reason to skip a file of `count` bytes."""
    return f"it has {count:,} bytes, past the limit of {MAX_FILE_BYTES:,}"
