"""Stored hints: a 16-bit PNG for each image, under the image's own relative path.

A value is the disparity as a share of the width, times 65535, and 0 is no hint. Each file also says
which images, rig and settings it was made from, so that a wrong or stale one is never used.
"""

import io
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pydantic

from croco_jax import files
from croco_jax.config import Settings
from croco_jax.data.footage.selection import Shot
from croco_jax.data.footage.sequences import Clip
from croco_jax.errors import InputError
from croco_jax.formats import images

FORMAT = 1
MARKER = "hints.json"
_SOURCE, _SETTINGS = "croco_jax source", "croco_jax settings"


class HintSettings(Settings):
    width: int = pydantic.Field(1024, ge=64, le=4096)
    nearest: pydantic.PositiveFloat | None = None

    @property
    def digest(self) -> str:
        return files.digest([FORMAT, self.model_dump()])


def source_of(clip: Clip, position: int) -> str:
    return files.digest(
        [clip.rig.digest, [zlib.crc32(p.read_bytes()) for p in clip.paths(position)]]
    )


def name_of(image: str | Path) -> Path:
    return Path(image).with_suffix(".png")


def encode(shares: np.ndarray, source: str, settings: HintSettings) -> bytes:
    text, buffer = PIL.PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_SOURCE, source)
    text.add_text(_SETTINGS, settings.digest)
    values = (shares * 65535).round().astype(np.uint16)
    PIL.Image.fromarray(values).save(buffer, "PNG", pnginfo=text, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def is_current(path: Path, source: str, settings: HintSettings) -> bool:
    try:
        notes = images.read_notes(path)
    except images.UnreadableImageError:
        return False
    return (notes.get(_SOURCE), notes.get(_SETTINGS)) == (source, settings.digest)


def read_shares(path: Path) -> np.ndarray:
    return images.read_16_bit(path).astype(np.float32) / 65535


class Store:
    """A folder of hints, which may have been made from a folder above or below the footage's."""

    def __init__(self, path: str):
        self.folder = files.local_path(path)
        if not (self.folder / MARKER).is_file():
            raise InputError(
                f"data.hints={path}: holds no hints; make them with "
                f"`croco-jax hints SOURCE --out={path}`"
            )
        stored = files.read_json(self.folder / MARKER)
        files.check_format(self.folder / MARKER, stored, FORMAT)
        self.settings = HintSettings.checked(stored["settings"], f"{self.folder / MARKER}: ")

    def find(self, shot: Shot) -> Path | None:
        """By the longest end of the image's path that is here."""
        parts = name_of(shot.clip.root / shot.name).parts
        paths = (self.folder.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        return next(filter(Path.exists, paths), None)

    def read(self, shot: Shot) -> np.ndarray:
        path = self.find(shot)
        if not path or not is_current(path, source_of(shot.clip, shot.position), self.settings):
            raise InputError(
                f"{self.folder}: has no hint for {shot.clip.root / shot.name} as it and its "
                "calibration are now; run `croco-jax hints` again"
            )
        return read_shares(path)
