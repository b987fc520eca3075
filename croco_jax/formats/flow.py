"""Optical flow and disparity files. Values are in pixels, with NaN where they are unknown."""

import math
import re
import tokenize
from pathlib import Path

import cv2
import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.utils import files

_FLO_MAGIC = b"PIEH"
_PFM_HEADER = re.compile(rb"P([fF])\s+(\d{1,9})\s+(\d{1,9})\s+([-+]?\d[\d.eE+-]*)[ \t\r]*\n")
# Larger values are unknown: `.flo` marks those by 1e9, and FlyingThings3D has stray ones.
_MAX_VALID = 1e4


def _decode_floats(path: Path, content: bytes, order: str, shape: tuple[int, ...]) -> np.ndarray:
    if min(shape) < 1 or len(content) < 4 * math.prod(shape):
        raise InputError(f"{path}: is cut short, or its size of {shape[1]}x{shape[0]} is wrong")
    return np.frombuffer(content, f"{order}f4", math.prod(shape)).reshape(shape)


def _read_flo(path: Path) -> np.ndarray:
    content = path.read_bytes()
    if not content.startswith(_FLO_MAGIC) or len(content) < 12:
        raise InputError(f"{path}: is no .flo file")
    width, height = np.frombuffer(content, "<i4", 2, 4).tolist()
    return _decode_floats(path, content[12:], "<", (height, width, 2))


def read_pfm(path: Path) -> np.ndarray:
    """Reads a PFM file as float32 [h, w, channels]."""
    # OpenCV's reader would refuse the trailing spaces in SceneFlow's headers.
    content = path.read_bytes()
    if not (header := _PFM_HEADER.match(content)):
        raise InputError(f"{path}: is no PFM file")
    shape = int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1
    order = "<" if header[4].startswith(b"-") else ">"
    return _decode_floats(path, content[header.end() :], order, shape)[::-1]


def _read_kitti_flow(path: Path) -> np.ndarray:
    images.read_size(path)  # Pillow has no 16-bit RGB, but refuses what is no image or too large.
    stored = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None or stored.dtype != np.uint16 or stored.ndim != 3:
        raise InputError(f"{path}: flow in a PNG must be 16-bit RGB, as KITTI's is")
    return np.where(stored[..., :1] > 0, (stored[..., 2:0:-1] - 32768.0) / 64, np.nan)


def map_npy(path: Path) -> np.ndarray:
    """Maps a 2D or 3D NumPy array of numbers into memory, in its stored type."""
    try:
        with files.NUMPY_LOAD_LOCK:
            values = np.load(path, mmap_mode="r")
    except (ValueError, EOFError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InputError(f"{path}: is cut short, or no NumPy array of numbers") from error
    if values.ndim not in (2, 3) or values.dtype.kind not in "fiu":
        raise InputError(f"{path}: holds {values.dtype}{list(values.shape)}, which is no map")
    return values


def read_npy(path: Path) -> np.ndarray:
    """Reads a 2D or 3D NumPy array as float32 [h, w, channels]."""
    return np.atleast_3d(map_npy(path)).astype(np.float32)


def read_flow(path: Path) -> np.ndarray:
    """Reads flow as float32 [h, w, 2] from a .flo, .pfm, .npy or KITTI .png file."""
    read = {".flo": _read_flo, ".pfm": read_pfm, ".png": _read_kitti_flow, ".npy": read_npy}
    flow = read[path.suffix.lower()](path)[..., :2].astype(np.float32)
    if flow.shape[-1] != 2:
        raise InputError(f"{path}: has one channel, and flow needs two")
    flow[~((np.abs(flow[..., 0]) < _MAX_VALID) & (np.abs(flow[..., 1]) < _MAX_VALID))] = np.nan
    return flow


def read_disparity(path: Path, units_per_pixel: float = 256) -> np.ndarray:
    """Reads disparity as float32 [h, w, 1]. Values that are not positive count as unknown.

    Args:
        path: A .pfm or .npy file, or a 16-bit PNG.
        units_per_pixel: The value that a PNG stores for one pixel of disparity.
    """
    read = {".pfm": read_pfm, ".npy": read_npy}.get(path.suffix.lower())
    values = read(path)[..., :1] if read else images.read_16_bit(path)[..., None] / units_per_pixel
    return np.where((values > 0) & (values < _MAX_VALID), values, np.nan).astype(np.float32)


def encode_flo(flow: np.ndarray) -> bytes:
    """Returns the bytes of a Middlebury .flo file for `flow` [h, w, 2]."""
    return _FLO_MAGIC + np.array(flow.shape[1::-1], "<i4").tobytes() + flow.astype("<f4").tobytes()
