"""Depth maps: 16-bit and 32-bit images, float TIFF, PFM and NumPy arrays."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from croco_jax.errors import InputError
from croco_jax.formats import flow, images

_IMAGES, _ARRAYS = (".png", ".tif", ".tiff", ".pgm"), (".npy", ".pfm")
SUFFIXES = (*_IMAGES, *_ARRAYS, ".exr")  # The last is recognised, so that it is refused by name.


def _stored(path: Path) -> np.ndarray:
    """Returns the values [h, w] in their stored type."""
    suffix = path.suffix.lower()
    if suffix not in (*_IMAGES, *_ARRAYS):
        name = "OpenEXR" if suffix == ".exr" else f"a '{suffix}' file"
        raise InputError(
            f"{path}: depth is not read from {name}; save it as 16-bit PNG, float TIFF or .npy"
        )
    if suffix == ".png":
        return images.read_16_bit(path)
    read = {".npy": flow.map_npy, ".pfm": flow.read_pfm}.get(suffix, images.read_values)
    values = np.atleast_3d(read(path))
    if values.shape[2] != 1 or values.itemsize == 1:
        raise InputError(
            f"{path}: holds {values.dtype}{list(values.shape)}, and depth needs one channel of 16 "
            "bits or more"
        )
    return values[..., 0]


def read_size(path: Path) -> tuple[int, int]:
    """Returns a depth map's (height, width), and refuses a file that cannot hold depth."""
    if path.suffix.lower() == ".png":
        return images.read_depth_size(path)
    if path.suffix.lower() in _IMAGES:
        return images.read_size(path)
    height, width = _stored(path).shape
    return height, width


def is_float(path: Path) -> bool:
    """Tells whether a depth map holds floating-point numbers, and not integers."""
    return path.suffix.lower() != ".png" and _stored(path).dtype.kind == "f"


def read(
    path: Path, integer_scale: float | None, float_scale: float = 1
) -> Float[np.ndarray, "h w"]:
    """Reads depth in metres. Holes become 0: they are 0, negative, not finite, or 65535 in 16 bits.

    Args:
        path: The depth map.
        integer_scale: The stored units per metre if it holds integers, or None if that is unknown.
        float_scale: The stored units per metre if it holds floating-point numbers.
    """
    values = _stored(path)
    holes = ~((values > 0) & (values < np.inf))
    scale = float_scale if values.dtype.kind == "f" else integer_scale
    if scale is None:
        raise InputError(f"{path}: holds integers, whose depth_scale is not given")
    if values.dtype.kind != "f" and (values.itemsize == 2 or values.max() == 65535):
        holes |= values == 65535
    return np.where(holes, 0, values).astype(np.float32) / np.float32(scale)
