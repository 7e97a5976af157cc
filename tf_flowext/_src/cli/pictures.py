"""A user's image files, in one folder for each identity. This needs Pillow."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tf_flowext._src.cli.errors import CommandError

_SUFFIXES = ".bmp .gif .jfif .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp"
_ORIENTATION = 0x0112
# What Pillow raises for a file that it cannot read.
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def by_identity(root: Path) -> dict[str, list[Path]]:
    """The image files at any depth below each folder of `root`, by the folder's name, sorted."""

    def is_hidden(path: Path) -> bool:
        return any(x.startswith(".") or x == "__MACOSX" for x in path.relative_to(root).parts)

    def is_image(path: Path) -> bool:
        return path.suffix.lower() in _SUFFIXES.split() and not (path.is_dir() or is_hidden(path))

    try:
        folders = sorted(path for path in root.iterdir() if path.is_dir() and not is_hidden(path))
    except OSError as error:
        raise CommandError(f"cannot read the folder {root}: {error.strerror}") from error
    return {folder.name: sorted(filter(is_image, folder.rglob("*"))) for folder in folders}


def contents(path: Path) -> bytes:
    """The bytes of a file. A pipe is refused, since reading it could wait for ever."""
    if not path.is_file():
        raise OSError("not a regular file")
    return path.read_bytes()


def upright(data: bytes) -> tuple[Image.Image, bool]:
    """An image in RGB as a viewer shows it, and whether TensorFlow decodes the file to the same."""
    try:
        file = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise OSError("not an image in a known format") from None
    with file:
        is_plain = file.format in ("JPEG", "PNG") and file.mode in ("L", "RGB")
        is_plain = is_plain and file.getexif().get(_ORIENTATION, 1) == 1
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):
            # Pillow would clip 16-bit samples to 255 rather than scale them.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        return image.convert("RGBA").convert("RGB"), is_plain
