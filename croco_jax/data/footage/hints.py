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
from croco_jax.data.footage.selection import StereoFrame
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


def _outline(frame: StereoFrame) -> str:
    return files.digest([frame.rig.digest, [path.stat().st_size for path in frame.files]])


def source_of(frame: StereoFrame) -> str:
    """It starts with what can be had without reading the images."""
    sums = [zlib.crc32(path.read_bytes()) for path in frame.files]
    return _outline(frame) + files.digest(sums)


def name_of(image: str | Path) -> Path:
    return Path(image).with_suffix(".png")


def encode(shares: np.ndarray, source: str, settings: HintSettings) -> bytes:
    text, buffer = PIL.PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_SOURCE, source)
    text.add_text(_SETTINGS, settings.digest)
    values = (shares * 65535).round().astype(np.uint16)
    PIL.Image.fromarray(values).save(buffer, "PNG", pnginfo=text, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def stored_source(path: Path, settings: HintSettings | None = None) -> str:
    """Empty if the file is missing, cut short, or made with other `settings`."""
    try:
        notes = images.read_notes(path)
    except images.UnreadableImageError:
        return ""
    with path.open("rb") as file:
        file.seek(-12, io.SEEK_END)
        whole = b"IEND" in file.read()
    return (
        notes.get(_SOURCE, "")
        if whole and (not settings or notes.get(_SETTINGS) == settings.digest)
        else ""
    )


def is_foreign(path: Path) -> bool:
    """Whether something lies there that is no hint, not even a damaged one."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return len(start.strip(b"\0")) > 64 and _SOURCE.encode() not in start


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
        self.settings = HintSettings.checked(stored.get("settings"), f"{self.folder / MARKER}: ")

    def _find(self, frame: StereoFrame, source: str) -> Path | None:
        """Under some end of the image's path."""
        parts = name_of(frame.scene.root / frame.name).parts
        paths = (self.folder.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        found = filter(Path.exists, paths)
        return next((p for p in found if stored_source(p, self.settings).startswith(source)), None)

    def seems_to_have(self, frame: StereoFrame) -> bool:
        return bool(self._find(frame, _outline(frame)))

    def read(self, frame: StereoFrame) -> np.ndarray:
        if not (path := self._find(frame, source_of(frame))):
            raise InputError(
                f"{self.folder}: has no hint for {frame.scene.root / frame.name} as it and its "
                "calibration are now; run `croco-jax hints` again"
            )
        return read_shares(path)
