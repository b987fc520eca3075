"""Reading and encoding images: photos with their EXIF data, masks, label maps and depth maps."""

import collections
import contextlib
import functools
import io
import math
import numbers
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import pi_heif
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from jaxtyping import Float, UInt8

from croco_jax.errors import InputError, system_failure

Image = UInt8[np.ndarray, "h w 3"]

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".ppm", ".pgm", ".webp", ".bmp", ".tif", ".tiff"),
    *HEIF_SUFFIXES,
)
_CLOCKWISE_TURNS = {3: 2, 6: 1, 8: 3}  # By EXIF orientation.
_SAMPLED_FOR_BITS = 32
_DEPTH_NAME = re.compile("depth|disp", re.IGNORECASE)
_DECODER_ERRORS = (
    *(OSError, SyntaxError, PIL.Image.DecompressionBombError),  # Pillow's.
    *(EOFError, RuntimeError, ValueError),  # pi-heif's.
)
_UNCHECKED_PIXELS = 2**25  # Up to this many, a header is not checked against the file's size.
_MAX_PIXELS_PER_BYTE = 10_000  # A blank PNG of one bit reaches 8,256.

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class UnreadableImageError(InputError):
    """The error for an image file that is missing, truncated or not an image."""


def _refuse_decompression_bomb(image: PIL.Image.Image, file_bytes: int) -> None:
    """Raises if the header claims more pixels than a file of `file_bytes` can hold.

    Pillow's own limit, 179 million pixels, would let a few bytes cost a gigabyte.
    """
    if image.width * image.height > _MAX_PIXELS_PER_BYTE * file_bytes:
        raise OSError(f"it claims {image.width}x{image.height} pixels in {file_bytes} bytes")


@contextlib.contextmanager
def _opened(source: Path | bytes | PIL.Image.Image) -> Iterator[PIL.Image.Image]:
    # Pillow, because OpenCV fills the rest of a truncated JPEG with grey and says nothing.
    try:
        if isinstance(source, PIL.Image.Image):
            yield source
            return
        with PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > _UNCHECKED_PIXELS:
                _refuse_decompression_bomb(
                    image, len(source) if isinstance(source, bytes) else source.stat().st_size
                )
            yield image
    except _DECODER_ERRORS as error:
        # After a failure of the machine the image may be sound, so nobody must leave it out.
        if isinstance(error, InputError) or system_failure(error):
            raise
        name = source if isinstance(source, Path) else "an image"
        raise UnreadableImageError(f"{name}: cannot be read as an image ({error})") from error


@functools.lru_cache(4096)
def _used_bits(path: Path, stamp: tuple[int, int]) -> int:
    """Returns the bits that a 16-bit grey image needs, or else 0. `stamp` invalidates the cache."""
    with contextlib.suppress(UnreadableImageError), _opened(path) as image:
        if image.mode.startswith("I"):
            return _bits_of(np.asarray(image))
    return 0


def _bits_of(values: np.ndarray) -> int:
    peak = int(values.max())
    if peak > 0 and peak % 257 == 0 and not (values % 257).any():  # 8 bits, stretched to 16.
        return 16
    return next((bits for bits in (8, 10, 12, 14) if peak < 2**bits), 16)


def _name_pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


@functools.lru_cache(256)
def _sampled_names(folder: Path, stamp: int) -> dict[str, list[str]]:
    """Returns evenly spaced names in `folder`, for each suffix and each pattern that many share."""
    groups = collections.defaultdict(list)
    for path in sorted(folder.iterdir(), key=str):
        groups[_name_pattern(path.name)].append(path.name)
        if not _DEPTH_NAME.search(path.name):  # Its values say nothing of a photo beside it.
            groups[path.suffix].append(path.name)
    return {
        key: names[:: math.ceil(len(names) / _SAMPLED_FOR_BITS)]
        for key, names in groups.items()
        if len(names) > 1
    }


def sequence_bits(path: Path) -> int:
    """Returns the bit depth of the sensor that took a 16-bit grey image: 8, 10, 12, 14 or 16.

    Cameras write such values unscaled, and no header says so. One dark frame would not tell, so
    this is the depth that the brightest of a sample of the images named like `path` needs.
    """
    sampled = _sampled_names(path.parent, path.parent.stat().st_mtime_ns)
    bits = 8
    for name in sampled.get(_name_pattern(path.name)) or sampled.get(path.suffix) or [path.name]:
        with contextlib.suppress(FileNotFoundError):
            status = (other := path.with_name(name)).stat()
            bits = max(bits, _used_bits(other, (status.st_size, status.st_mtime_ns)))
        if bits == 16:
            break
    return bits


def read_image(source: Path | bytes, bits: int | None = None) -> Image:
    """Reads RGB pixels as stored, ignoring EXIF orientation, as calibrations refer to those.

    A HEIC photo is upright, since its rotation is a part of its decoding.

    Args:
        source: A file, or its bytes.
        bits: The bit depth of a 16-bit grey image. The default is `sequence_bits` for a file, and
            16 for bytes.
    """
    with _opened(source) as image:
        return _rgb(image, source, bits)


def decode_jpeg(content: bytes, at_least: tuple[int, int]) -> Image:
    """Decodes a JPEG to the same pixels as Pillow, in three quarters of its time.

    Args:
        content: The file's bytes.
        at_least: The (height, width) that is needed. An image of twice that size or more is shrunk
            while it is decoded.
    """
    import simplejpeg

    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(content)
        max_factor = min(height // at_least[0], width // at_least[1])
        factor = next((n for n in (8, 4, 2) if n <= max_factor), 1)  # Only these make it quicker.
        smallest = {"min_height": -(-height // factor), "min_width": -(-width // factor)}
        return simplejpeg.decode_jpeg(content, **smallest)
    except (ValueError, KeyError):  # `pairs` stores, unchanged, any odd file that Pillow reads.
        with contextlib.suppress(UnreadableImageError), _opened(content) as image:
            image.draft("RGB", at_least[::-1])
            return _rgb(image)
    raise InputError("an image in the pair dataset is damaged; copy or make the dataset again")


def _rgb(image: PIL.Image.Image, source: object = None, bits: int | None = None) -> Image:
    if image.mode == "F":
        raise OSError("its pixels are floating-point numbers, whose range is unknown")
    if image.mode.startswith("I"):  # Pillow would clip these at 255 instead of scaling.
        values = np.asarray(image)
        if not bits and isinstance(source, Path):
            bits = max(sequence_bits(source), _bits_of(values))  # The sample may have missed it.
        return from_array((values >> ((bits or 16) - 8)).clip(0, 255).astype(np.uint8))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def from_array(pixels: np.ndarray) -> np.ndarray:
    """Converts 8-bit or 16-bit `pixels` to uint8 RGB, and drops any alpha channel.

    The input is [h, w], [h, w, c] or [b, h, w, c], with 1 to 4 channels.
    """
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise InputError(f"an image must be uint8 or uint16, not {pixels.dtype}")
    shape, pixels = pixels.shape, pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim not in (3, 4) or pixels.shape[-1] > 4 or not pixels.size:
        raise InputError(f"an image must be [h, w], [h, w, c] or [b, h, w, c], not {list(shape)}")
    pixels = pixels if pixels.itemsize == 1 else (pixels >> 8).astype(np.uint8)
    return pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1].repeat(3, axis=-1)


def read_photo(source: Path | PIL.Image.Image, at_least: int | None = None) -> Image:
    """Reads RGB pixels, rotated upright as the EXIF orientation says.

    Args:
        source: A file, or an image that Pillow has opened.
        at_least: Lets a JPEG be shrunk while it is decoded, to sides of this many pixels or more.
    """
    with _opened(source) as image:
        if at_least:
            image.draft("RGB", (at_least, at_least))
        name = getattr(source, "filename", "")  # So an opened file is scaled as its path is.
        if isinstance(name, str) and Path(name).is_file():
            source = Path(name)
        return _rgb(PIL.ImageOps.exif_transpose(image), source)


def read_decoder_turns(path: Path) -> int:
    """Reads how many clockwise 90° rotations decoding applies to the sensor's image, as in HEIC."""
    with _opened(path) as image:
        return _CLOCKWISE_TURNS.get(image.info.get("original_orientation", 1), 0)


def is_16_bit(path: Path) -> bool:
    """Tells from the header whether an image is grey with more than 8 bits."""
    with _opened(path) as image:
        return image.mode.startswith("I")


def read_size(path: Path) -> tuple[int, int]:
    """Reads an image's (height, width) from its header alone."""
    with _opened(path) as image:
        return image.height, image.width


def read_pixel_kind(path: Path) -> Literal["colour", "grey", "values"]:
    """Tells from the header whether an image is 8-bit colour, 8-bit grey, or a map of values.

    Depth maps, and binary and palette images, count as "values".
    """
    with _opened(path) as image:
        if image.mode in ("1", "P", "F") or image.mode.startswith("I"):
            return "values"
        return "grey" if image.mode.startswith("L") else "colour"


def read_exif(path: Path, by_sensor: bool = True) -> tuple[float | None, int]:
    """Reads a photo's focal length and orientation from its EXIF data.

    The focal length comes from the 35 mm equivalent if there is one, which stays valid when the
    photo is resized.

    Args:
        path: The photo.
        by_sensor: Whether to fall back on the focal length in millimetres times the sensor's
            resolution. That is wrong if a program resized the photo and updated only its size tags.

    Returns:
        The focal length in the stored image's pixels, or None if no plausible one is stated; and
        the number of clockwise 90° rotations that make the stored image upright.
    """
    with _opened(path) as image:
        (width, height), exif, tags = image.size, PIL.Image.Exif(), {}
        with contextlib.suppress(SyntaxError, ValueError, struct.error):  # Bad EXIF is ignored.
            exif = image.getexif()
            tags = {
                PIL.ExifTags.TAGS.get(k): v for k, v in exif.get_ifd(PIL.ExifTags.IFD.Exif).items()
            }
    number = collections.defaultdict(
        float, {k: float(v) for k, v in tags.items() if isinstance(v, numbers.Real)}
    )
    mm_per_unit = {2: 25.4, 3: 10, 4: 1}.get(int(number["FocalPlaneResolutionUnit"]), 25.4)
    captured_side = max(number["ExifImageWidth"], number["ExifImageHeight"]) or max(width, height)
    focal_from_sensor = number["FocalLength"] * number["FocalPlaneXResolution"] / mm_per_unit
    focals = (
        number["FocalLengthIn35mmFilm"] * math.hypot(width, height) / math.hypot(36, 24),
        focal_from_sensor * max(width, height) / captured_side if by_sensor else 0,
    )
    focal = next((f for f in focals if 0.1 < f / max(width, height) < 100), None)
    return focal, _CLOCKWISE_TURNS.get(exif.get(PIL.ExifTags.Base.Orientation, 1), 0)


def read_mask(path: Path) -> np.ndarray:
    """Reads a mask as booleans [h, w], which are False for the pixels to ignore.

    Those are the transparent pixels or, in an image without any, the black ones. In a transparent
    layer with only black paint on it, they are the painted pixels.
    """
    with _opened(path) as image:
        if image.has_transparency_data:
            opaque = np.asarray(image.convert("RGBA"))[..., 3] > 127
            if not opaque.all():
                # Black paint on a clear layer hides what is under the paint.
                return opaque if _rgb(image)[opaque].any() else ~opaque
        values = np.asarray(image) if image.mode.startswith("I") else _rgb(image).max(axis=-1)
    peak = values.max()
    is_binary = np.mean((values < 0.1 * peak) | (values > 0.9 * peak)) > 0.95
    return values > (peak / 2 if is_binary else 2)  # Else it is black paint on a frame.


def read_png_text(path: Path) -> dict:
    """Reads the text chunks, and other metadata, that precede a PNG's pixels."""
    with _opened(path) as image:
        return dict(image.info)


def read_values(path: Path) -> np.ndarray:
    """Reads an image's values as they are stored: 8 or 16 bits, or palette indices."""
    with _opened(path) as image:
        return np.asarray(image)


def _require_16_bit(path: Path, image: PIL.Image.Image) -> None:
    if not image.mode.startswith("I"):
        raise InputError(f"{path}: must be a 16-bit grey image, and this one is '{image.mode}'")


def read_depth_size(path: Path) -> tuple[int, int]:
    """Reads a depth map's (height, width) from its header, which must say 16-bit grey."""
    with _opened(path) as image:
        _require_16_bit(path, image)
        return image.height, image.width


def read_16_bit(path: Path) -> np.ndarray:
    """Reads a 16-bit grey image as uint16 [h, w], and refuses any other kind."""
    with _opened(path) as image:
        _require_16_bit(path, image)
        return np.asarray(image).astype(np.uint16, copy=False)


def read_depth(path: Path, units_per_metre: float) -> Float[np.ndarray, "h w"]:
    """Reads depth in metres from a 16-bit image that stores `units_per_metre` for one metre.

    Holes, which sensors mark by 0 or 65535, become 0.
    """
    values = read_16_bit(path)
    return np.where(values == 65535, 0, values).astype(np.float32) / np.float32(units_per_metre)


def _encode(image: Image, kind: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    PIL.Image.fromarray(image).save(buffer, kind, **options)
    return buffer.getvalue()


def encode_jpeg(image: Image) -> bytes:
    """Returns the bytes of `image` as a JPEG of quality 95."""
    return _encode(image, "JPEG", quality=95)


def encode_png(image: Image) -> bytes:
    """Returns the bytes of `image` as a lightly compressed PNG."""
    return _encode(image, "PNG", compress_level=2)  # The default takes several times as long.
