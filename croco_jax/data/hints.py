"""Stored depth hints, and the dataset of stereo frames with hints that Depth Hints trains on.

`croco-jax hints` stores a 16-bit PNG for each image, under the image's relative path. A value is
the disparity as a fraction of the image's width, times 65535, and 0 means no hint. Each file also
records which images, rig and settings it was made from, so that a wrong or stale one is never used.
"""

import io
import logging
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pydantic

from croco_jax.config import Settings
from croco_jax.data import image_ids, splits, stereo_frames
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.utils import files, host

_log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "hints.json"
_SOURCE, _SETTINGS = "croco_jax source", "croco_jax settings"  # Keys of a PNG's text chunks.
_MAX_CACHED_BYTES = 512e6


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
    """Returns the `source_hash` that the hint file `path` stores.

    It is empty if the file is missing, truncated, or made with other `settings` than those given.
    """
    try:
        text = images.read_png_text(path)
    except images.UnreadableImageError:
        return ""
    with path.open("rb") as file:
        file.seek(-12, io.SEEK_END)
        complete = b"IEND" in file.read()
    if not complete or (settings and text.get(_SETTINGS) != settings.digest):
        return ""
    return text.get(_SOURCE, "")


def is_foreign(path: Path) -> bool:
    """Tells whether `path` is a file that is not a hint, not even a damaged one."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return len(start.strip(b"\0")) > 64 and _SOURCE.encode() not in start


def read_hint(path: Path) -> np.ndarray:
    """Reads the hint file `path`: disparity [h, w] as a fraction of the width, 0 for no hint."""
    return images.read_16_bit(path).astype(np.float32) / 65535


class HintStore:
    """A folder of hints, which may have been made from a folder above or below the footage's.

    Attributes:
        folder: The folder that `croco-jax hints` wrote.
        settings: The settings that the hints were made with.
    """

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
        """Returns the hint whose hash starts with `source`, at some tail of the image's path."""
        parts = hint_name(frame.scene.root / frame.name).parts
        paths = (self.folder.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        existing = filter(Path.exists, paths)
        return next(
            (p for p in existing if stored_source_hash(p, self.settings).startswith(source)), None
        )

    def seems_to_have(self, frame: StereoFrame) -> bool:
        """Tells whether `frame` has a hint, judging by file sizes without reading the images."""
        return bool(self._find(frame, _quick_hash(frame)))

    def read(self, frame: StereoFrame) -> np.ndarray:
        """Reads the hint of `frame` as `read_hint` does, and refuses a missing or stale one."""
        if not (path := self._find(frame, source_hash(frame))):
            raise InputError(
                f"{self.folder}: has no hint for {frame.scene.root / frame.name} as it and its "
                "calibration are now; run `croco-jax hints` again"
            )
        return read_hint(path)


def _open_hints(frames: list[StereoFrame], path: str, use: str) -> HintStore | None:
    """Opens the hints of `frames`. If any is missing, training fails and other uses get None."""
    store = HintStore(path)
    try:
        present = host.map_in_threads(store.seems_to_have, frames)
        lacking = [frame for frame, has_hint in zip(frames, present, strict=True) if not has_hint]
        for frame in lacking[:1] + evenly_spaced(frames, 8):
            store.read(frame)
    except InputError:
        if use == TRAIN:
            raise
        _log.info(f"{path}: lacks hints of {frames[0].scene.root}, which is scored without any")
        return None
    return store


class StereoDataset:
    """One split of stereo footage, with its depth hints.

    A record is the pair (dataset, frame), from which a task reads the views that it needs. A small
    dataset stays in memory once it is read.

    Args:
        path: The footage. It may end in `@SPLIT`, which overrides `split`.
        split: A split's name, a folder's name, a split list, or None for the default for `use`.
        use: What the split is for: "train", "validation" or "test".
        size: The (height, width) to which images and hints are resized.
        neighbours: Whether a frame needs a previous and a next one, as monocular supervision does.
            Test frames never do.
        hints_path: The folder of hints, or empty for none.
    """

    def __init__(
        self,
        path: str,
        split: str | None,
        use: str,
        size: sampling.Size,
        neighbours: bool,
        hints_path: str = "",
    ):
        self.path, split_in_path = splits.parse_path(path)
        scenes = stereo_frames.open_footage(self.path)
        self.split, frames = stereo_frames.frames_of(self.path, scenes, split_in_path or split, use)
        self.has_validation = stereo_frames.has_split(scenes, splits.VALIDATION)
        if neighbours and use != TEST:
            frames = [frame for frame in frames if 0 < frame.position < len(frame.scene.views) - 1]
            if not frames:
                raise InputError(f"{path}: has no frame with one before and one after it")
        self.frames, self.size = frames, size
        self._store = _open_hints(frames, hints_path, use) if hints_path else None
        self._cache: dict[Any, np.ndarray] | None = None
        if len(frames) * size[0] * size[1] * 10 < _MAX_CACHED_BYTES:
            self._cache = {}
        hashes = [source_hash(frame) for frame in evenly_spaced(frames, 32)]
        settings = self._store and self._store.settings.digest
        self.fingerprint = files.digest([[frame.name for frame in frames], hashes, settings])

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [(self, frame) for frame in self.frames[index]]
        return self, self.frames[index]

    def image_ids(self) -> set[int]:
        """Returns ids of a sample of stereo pairs, by left image, as training sees both sides."""
        pairs = {frame.files[0]: frame.pair()[0].name for frame in self.frames}
        subset = image_ids.sample(pairs, pairs.__getitem__, image_ids.MAX_FILES)
        return set(host.map_in_threads(image_ids.image_id, subset))

    def describe(self) -> dict[str, Any]:
        """Returns the path, layouts and split, for a result."""
        layouts = ", ".join(sorted({frame.scene.layout for frame in self.frames}))
        return {"path": self.path, "layout": layouts, "split": self.split}

    def _cached(self, key: tuple[str, str], read: Any) -> np.ndarray:
        if self._cache is None:
            return read()
        if key not in self._cache:
            self._cache[key] = read()
        return self._cache[key]

    def image(self, frame: StereoFrame) -> images.Image:
        """Returns the rectified image of `frame`, at the training size."""
        path, rig = frame.scene.root / frame.name, frame.rig
        return self._cached(
            ("image", frame.name), lambda: sampling.resize(rig.read(path, frame.side), self.size)
        )

    def hint(self, frame: StereoFrame) -> np.ndarray:
        """Returns the disparity hint of `frame`, in pixels of the training size, 0 for none."""
        if (store := self._store) is None:
            return np.zeros(self.size, np.float32)
        return self._cached(
            ("hint", frame.name),
            lambda: sampling.resize_map(store.read(frame), self.size, nearest=True) * self.size[1],
        )
