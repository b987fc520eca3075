"""Photos and depth maps."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from jaxtyping import Float, UInt8

from croco_jax.errors import InputError

Image = UInt8[np.ndarray, "h w 3"]

SUFFIXES = (".jpg", ".jpeg", ".png")


class UnreadableImageError(InputError):
    """A file is missing, cut short or no image."""


@contextlib.contextmanager
def _opened(source: Path | bytes) -> Iterator[PIL.Image.Image]:
    # Pillow, because OpenCV fills the rest of a truncated JPEG with grey and says nothing.
    try:
        with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            yield image
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        name = "a stored image" if isinstance(source, bytes) else source
        raise UnreadableImageError(f"{name}: cannot be read as an image ({error})") from error


def read_image(source: Path | bytes, at_least: tuple[int, int] | None = None) -> Image:
    """RGB pixels as stored, which is what a calibration refers to.

    Args:
        source: A file or its content.
        at_least: A (height, width) that is enough. A JPEG that is twice as large or more is then
            shrunk while it is decoded, which is quicker.
    """
    with _opened(source) as image:
        if at_least:
            image.draft("RGB", at_least[::-1])
        if image.mode.startswith("I;16"):  # Pillow would clip these at 255 instead of scaling.
            grey = (np.asarray(image) >> 8).astype(np.uint8)
            return np.repeat(grey[..., None], 3, axis=-1)
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_size(path: Path) -> tuple[int, int]:
    """(height, width), from the header alone."""
    with _opened(path) as image:
        return image.height, image.width


def read_depth(path: Path, units_per_metre: float) -> Float[np.ndarray, "h w"]:
    """Metres from a 16-bit image, with 0 for holes, which sensors mark by 0 or 65535."""
    with _opened(path) as image:
        mode, values = image.mode, np.asarray(image)
    if not mode.startswith("I"):
        raise InputError(f"{path}: depth must be a 16-bit grey image, and this one is '{mode}'")
    return np.where(values == 65535, 0, values).astype(np.float32) / np.float32(units_per_metre)


def resize(image: Image, size: tuple[int, int]) -> Image:
    """To (height, width), averaging when it shrinks so that fine detail does not alias."""
    if image.shape[:2] == size:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[0] else cv2.INTER_CUBIC
    return cv2.resize(image, size[::-1], interpolation=method)


def _encode(image: Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    PIL.Image.fromarray(image).save(buffer, kind, **options)
    return buffer.getvalue()


def encode_jpeg(image: Image) -> bytes:
    return _encode(image, "JPEG", quality=95)


def encode_png(image: Image) -> bytes:
    return _encode(image, "PNG")
