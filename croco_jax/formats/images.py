"""Photos and depth maps."""

import collections
import contextlib
import io
import math
import numbers
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from jaxtyping import Float, UInt8

from croco_jax.errors import InputError

Image = UInt8[np.ndarray, "h w 3"]

SUFFIXES = (".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".webp", ".bmp", ".tif", ".tiff")
_ALWAYS_BELIEVED = 2**25  # Pixels.
_MOST_PIXELS_A_BYTE = 10_000  # A blank PNG of one bit reaches 8,256.


class UnreadableImageError(InputError):
    """A file is missing, cut short or no image."""


def _require_room(image: PIL.Image.Image, size: int) -> None:
    """Pillow's own limit, 179 million pixels, would let a few bytes cost a gigabyte."""
    if image.width * image.height > _MOST_PIXELS_A_BYTE * size:
        raise OSError(f"it claims {image.width}x{image.height} pixels in {size} bytes")


@contextlib.contextmanager
def _opened(source: Path | bytes | PIL.Image.Image) -> Iterator[PIL.Image.Image]:
    # Pillow, because OpenCV fills the rest of a truncated JPEG with grey and says nothing.
    try:
        if isinstance(source, PIL.Image.Image):
            yield source
            return
        with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > _ALWAYS_BELIEVED:
                _require_room(
                    image, len(source) if isinstance(source, bytes) else source.stat().st_size
                )
            yield image
    except (OSError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        name = source if isinstance(source, Path) else "an image"
        raise UnreadableImageError(f"{name}: cannot be read as an image ({error})") from error


def read_image(source: Path | bytes) -> Image:
    """RGB pixels as stored, which is what a calibration refers to."""
    with _opened(source) as image:
        return _rgb(image)


def decode_jpeg(content: bytes, at_least: tuple[int, int]) -> Image:
    """Pillow's pixels in three quarters of its time.

    An image of twice the (height, width) `at_least`, or more, is shrunk while it is decoded.
    """
    import simplejpeg

    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        spare = min(height // at_least[0], width // at_least[1])
        factor = next((n for n in (8, 4, 2) if n <= spare), 1)  # Only these make it quicker.
        smallest = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        return simplejpeg.decode_jpeg(content, **smallest)
    except (ValueError, KeyError):  # `pairs` stores, unchanged, any odd file that Pillow reads.
        with contextlib.suppress(UnreadableImageError), _opened(content) as image:
            image.draft("RGB", at_least[::-1])
            return _rgb(image)
    raise InputError("an image in the pair dataset is damaged; copy or make the dataset again")


def _rgb(image: PIL.Image.Image) -> Image:
    if image.mode == "F":
        raise OSError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip these at 255 instead of scaling.
        return from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def from_array(pixels: np.ndarray) -> np.ndarray:
    """uint8 RGB from 8 or 16 bits of grey ([h, w]) or of 1 to 4 channels. Alpha is dropped."""
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InputError(f"an image must be uint8 or uint16, not {pixels.dtype}")
    shape, pixels = pixels.shape, pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim not in (3, 4) or pixels.shape[-1] > 4 or not pixels.size:
        raise InputError(f"an image must be [h, w], [h, w, c] or [b, h, w, c], not {list(shape)}")
    pixels = pixels if pixels.itemsize == 1 else (pixels >> 8).astype(np.uint8)
    return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, axis=-1)


def read_photo(source: Path | PIL.Image.Image, at_least: int | None = None) -> Image:
    """RGB, turned as its EXIF tag says. A JPEG may come shrunk, to sides of `at_least` or more."""
    with _opened(source) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        return _rgb(PIL.ImageOps.exif_transpose(image))


def read_size(path: Path) -> tuple[int, int]:
    """(height, width), from the header alone."""
    with _opened(path) as image:
        return image.height, image.width


def read_pixel_kind(path: Path) -> Literal["colour", "grey", "values"]:
    """Tells from the header whether it has 8-bit pixels, or other values, as a depth map does."""
    with _opened(path) as image:
        if image.mode in ("1", "P", "F") or image.mode.startswith("I"):
            return "values"
        return "grey" if image.mode.startswith("L") else "colour"


def read_exif(path: Path, by_sensor: bool = True) -> tuple[float | None, int]:
    """The focal length in pixels, if it is stated, and the quarter turns (clockwise) to upright.

    The 35 mm equivalent survives a resize. What follows `by_sensor`'s resolution may not.
    """
    with _opened(path) as image:
        (width, height), exif, tags = image.size, PIL.Image.Exif(), {}
        with contextlib.suppress(SyntaxError, ValueError, struct.error):  # The pixels still serve.
            exif = image.getexif()
            tags = {
                PIL.ExifTags.TAGS.get(k): v for k, v in exif.get_ifd(PIL.ExifTags.IFD.Exif).items()
            }
    number = collections.defaultdict(
        float, {k: float(v) for k, v in tags.items() if isinstance(v, numbers.Real)}
    )
    millimetres = {2: 25.4, 3: 10, 4: 1}.get(int(number["FocalPlaneResolutionUnit"]), 25.4)
    captured = max(number["ExifImageWidth"], number["ExifImageHeight"]) or max(width, height)
    on_sensor = number["FocalLength"] * number["FocalPlaneXResolution"] / millimetres
    focals = (
        number["FocalLengthIn35mmFilm"] * math.hypot(width, height) / math.hypot(36, 24),
        on_sensor * max(width, height) / captured if by_sensor else 0,
    )
    focal = next((f for f in focals if 0.1 < f / max(width, height) < 100), None)
    return focal, {3: 2, 6: 1, 8: 3}.get(exif.get(PIL.ExifTags.Base.Orientation, 1), 0)


def read_mask(path: Path) -> np.ndarray:
    """False where the image is transparent or, if it nowhere is, where it is black."""
    with _opened(path) as image:
        if image.has_transparency_data:
            opaque = np.asarray(image.convert("RGBA"))[..., 3] > 127
            if not opaque.all():
                # Black paint on a clear layer hides what is under the paint.
                return opaque if _rgb(image)[opaque].any() else ~opaque
        values = np.asarray(image) if image.mode.startswith("I") else _rgb(image).max(axis=-1)
    top = values.max()
    two_toned = np.mean((values < 0.1 * top) | (values > 0.9 * top)) > 0.95
    return values > (top / 2 if two_toned else 2)  # Else it was painted on a frame.


def read_png_text(path: Path) -> dict:
    """The text that a PNG has before its pixels."""
    with _opened(path) as image:
        return dict(image.info)


def read_values(path: Path) -> np.ndarray:
    """The numbers as they are stored: 8 or 16 bits, or a palette's indices."""
    with _opened(path) as image:
        return np.asarray(image)


def _require_16_bit(path: Path, image: PIL.Image.Image) -> None:
    if not image.mode.startswith("I"):
        raise InputError(f"{path}: must be a 16-bit grey image, and this one is '{image.mode}'")


def read_depth_size(path: Path) -> tuple[int, int]:
    """(height, width), from the header alone, which must be that of a depth map."""
    with _opened(path) as image:
        _require_16_bit(path, image)
        return image.height, image.width


def read_16_bit(path: Path) -> np.ndarray:
    with _opened(path) as image:
        _require_16_bit(path, image)
        return np.asarray(image).astype(np.uint16, copy=False)


def read_depth(path: Path, units_per_metre: float) -> Float[np.ndarray, "h w"]:
    """Metres from a 16-bit image, with 0 for holes, which sensors mark by 0 or 65535."""
    values = read_16_bit(path)
    return np.where(values == 65535, 0, values).astype(np.float32) / np.float32(units_per_metre)


def _encode(image: Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    PIL.Image.fromarray(image).save(buffer, kind, **options)
    return buffer.getvalue()


def encode_jpeg(image: Image) -> bytes:
    return _encode(image, "JPEG", quality=95)


def encode_png(image: Image) -> bytes:
    return _encode(image, "PNG", compress_level=2)  # The default takes several times as long.
