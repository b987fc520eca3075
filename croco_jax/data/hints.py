"""The format of stored depth hints, and finding the hint of a frame.

`croco-jax hints` stores a 16-bit PNG for each image, under the image's relative path. A value is
the disparity as a fraction of the image's width, times 65535, and 0 means no hint. Each file also
records which images, rig and settings it was made from, so that a wrong or stale one is never used.
The checksums that every PNG has tell a damaged one.
"""

import io
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pydantic

from croco_jax.config import Settings
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Baselines
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.formats import images
from croco_jax.utils import buckets, files, host

FORMAT = 1
MARKER = "hints.json"
_SOURCE, _SETTINGS = "croco_jax source", "croco_jax settings"  # Keys of a PNG's text chunks.
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_REMEDY = "run `croco-jax hints` again"


class DamagedHintError(DamagedFileError, images.UnreadableImageError):
    """The error for a damaged hint, which training leaves out as it does an unreadable image."""


class HintSettings(Settings):
    """The settings of the stereo matching that makes hints.

    Attributes:
        width: Wider images are shrunk to this many pixels for matching.
        nearest: The depth of the nearest object in metres, which bounds the disparity. None derives
            it from the baseline.
    """

    width: int = pydantic.Field(1024, ge=64, le=4096)
    nearest: pydantic.PositiveFloat | None = None

    @property
    def digest(self) -> str:
        """Returns a hash of the settings and the format, which each hint file stores."""
        return files.digest([FORMAT, self.model_dump()])


def _quick_hash(frame: StereoFrame) -> str:
    """Returns a hash of the rig and of the sizes of the two image files."""
    return files.digest([frame.rig.digest, [path.stat().st_size for path in frame.files]])


def source_hash(frame: StereoFrame) -> str:
    """Returns a hash of what the hint of `frame` is made from: its rig and both image files.

    It starts with a hash of the rig and the file sizes, which can be checked without reading the
    images.
    """
    checksums = [zlib.crc32(path.read_bytes()) for path in frame.files]
    return _quick_hash(frame) + files.digest(checksums)


def hint_name(image: str | Path) -> Path:
    """Returns the path of an `image`'s hint, which differs only in its suffix."""
    return Path(image).with_suffix(".png")


def encode(disparity: np.ndarray, source: str, settings: HintSettings) -> bytes:
    """Returns the PNG file of a hint.

    Args:
        disparity: [h, w], as a fraction of the image's width, with 0 for no hint.
        source: The frame's `source_hash`.
        settings: The settings that the hint was made with.
    """
    text, buffer = PIL.PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_SOURCE, source)
    text.add_text(_SETTINGS, settings.digest)
    values = (disparity * 65535).round().astype(np.uint16)
    PIL.Image.fromarray(values).save(buffer, "PNG", pnginfo=text, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def stored_source_hash(path: Path, settings: HintSettings | None = None) -> str:
    """Returns the `source_hash` that the hint file `path` stores, without reading its pixels.

    It is empty if the file is missing, truncated, or made with other `settings` than those given.
    """
    try:
        text = images.read_png_text(path)
    except images.UnreadableImageError:
        return ""
    with path.open("rb") as file:
        file.seek(-len(_PNG_END), io.SEEK_END)
        complete = file.read() == _PNG_END
    if not complete or (settings and text.get(_SETTINGS) != settings.digest):
        return ""
    return text.get(_SOURCE, "")


def is_intact(png: bytes) -> bool:
    """Tells whether all chunks of `png` match their checksums, which Pillow does not ask."""
    start = len(_PNG_START)
    while start + 12 <= len(png):
        end = start + 8 + struct.unpack_from(">I", png, start)[0]
        if png[end : end + 4] != struct.pack(">I", zlib.crc32(png[start + 4 : end])):
            return False
        start = end + 4
    return start == len(png) and png.startswith(_PNG_START) and png.endswith(_PNG_END)


def is_marked(path: Path) -> bool:
    """Tells whether the file `path` has one of a hint's two marks, as a damaged hint still does."""
    with path.open("rb") as file:
        start = file.read(256)
    return _SOURCE.encode() in start or _SETTINGS.encode() in start


def is_foreign(path: Path) -> bool:
    """Tells whether `path` is a file that is not a hint, not even a damaged one."""
    if not path.exists() or is_marked(path):
        return False
    with path.open("rb") as file:
        return len(file.read(256).strip(b"\0")) > 64


def read_hint(png: Path | bytes) -> np.ndarray:
    """Reads a hint's file or bytes: disparity [h, w] as a fraction of the width, 0 for no hint."""
    file: Any = png  # Pillow opens either.
    return images.read_16_bit(file).astype(np.float32) / 65535


class Marker(NamedTuple):
    """The content of `hints.json`.

    Attributes:
        settings: The settings that the hints were made with.
        sources: The folders of footage that they were made from.
        baselines: The calibrations that `--baseline` has rescaled, as in `Baselines.known`.
    """

    settings: HintSettings
    sources: list[str]
    baselines: list[tuple[pydantic.PositiveFloat, pydantic.PositiveFloat]]


def read_marker(path: Path) -> Marker:
    """Reads the `hints.json` at `path`.

    Raises:
        DamagedFileError: If the file is damaged.
    """
    stored = files.read_record(path, _REMEDY)
    if isinstance(version := stored.pop("format", None), int) and version > FORMAT:
        files.check_format(path, {"format": version}, FORMAT)
    try:
        marker = pydantic.TypeAdapter(Marker).validate_python(
            (stored.get("settings"), stored.get("sources", []), stored.get("baselines", []))
        )
        if version != FORMAT or stored.keys() - set(Marker._fields):
            raise ValueError("its keys are not those of its format")
    except ValueError as error:
        raise DamagedFileError(f"{path}: is damaged (a key is wrong); {_REMEDY}") from error
    return marker


def stored_baselines(folder: str | None) -> Baselines:
    """Returns the baselines that the hints in `folder` were made with, if it names any."""
    if not folder or buckets.is_bucket_path(folder):
        return Baselines()
    marker = files.local_path(folder) / MARKER
    return Baselines(read_marker(marker).baselines if marker.is_file() else ())


class HintStore:
    """A folder of hints, which may have been made from a folder above or below the footage's.

    Args:
        path: The folder that `croco-jax hints` wrote.
        key: The config key or the flag that names it, for messages.

    Attributes:
        folder: That folder.
        settings: The settings that the hints were made with.
    """

    def __init__(self, path: str, key: str = "data.hints"):
        self.folder = files.local_path(path)
        if not (self.folder / MARKER).is_file():
            raise InputError(
                f"{key}={path}: holds no hints, or has lost its {MARKER}; make them with "
                f"`croco-jax hints SOURCE --out={path}`"
            )
        self.settings = read_marker(self.folder / MARKER).settings

    def _find(self, frame: StereoFrame, source: str) -> Path | None:
        """Returns the hint whose hash starts with `source`, at some tail of the image's path."""
        parts = hint_name(frame.scene.root / frame.name).parts
        paths = (self.folder.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        existing = list(filter(Path.is_file, paths))
        for path in existing:
            if stored_source_hash(path, self.settings).startswith(source):
                return path
        for path in existing:
            if not is_foreign(path):
                self._intact(path)
        return None

    @staticmethod
    def _intact(path: Path) -> bytes:
        if not is_intact(png := path.read_bytes()):
            raise DamagedHintError(f"{path}: is damaged; {_REMEDY}")
        return png

    def have(self, frames: list[StereoFrame]) -> list[bool]:
        """Tells which `frames` have a hint, judging by file sizes without reading the images."""
        return host.map_in_threads(
            lambda frame: bool(self._find(frame, _quick_hash(frame))), frames
        )

    def read(self, frame: StereoFrame, source: str | None = None) -> bytes:
        """Returns the PNG of the hint of `frame`, and refuses a missing, stale or damaged one.

        Args:
            frame: The view whose hint is wanted.
            source: Its `source_hash`, if the caller has it already.
        """
        if not (path := self._find(frame, source or source_hash(frame))):
            raise InputError(
                f"{self.folder}: has no hint for {frame.scene.root / frame.name} as it and its "
                f"calibration are now; {_REMEDY}"
            )
        return self._intact(path)

    def require(self, frames: list[StereoFrame]) -> None:
        """Refuses the folder if one of `frames` lacks its hint. Only a few hints are read whole."""
        lacking = [frame for frame, has in zip(frames, self.have(frames), strict=True) if not has]
        for frame in lacking[:1] + evenly_spaced(frames, 8):
            self.read(frame)
