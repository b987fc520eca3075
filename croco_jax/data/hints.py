"""Stored hints: a 16-bit PNG for each image, under the image's own relative path.

A value is the disparity as a share of the width, times 65535, and 0 is no hint. Each file also says
which images, rig and settings it was made from, so that a wrong or stale one is never used.

Stereo footage as the pipeline reads it.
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
_SOURCE, _SETTINGS = "croco_jax source", "croco_jax settings"


class HintSettings(Settings):
    width: int = pydantic.Field(1024, ge=64, le=4096)
    nearest: pydantic.PositiveFloat | None = None

    @property
    def digest(self) -> str:
        return files.digest([FORMAT, self.model_dump()])


def _outline(frame: StereoFrame) -> str:
    return files.digest([frame.rig.digest, [path.stat().st_size for path in frame.files]])


def source_hash(frame: StereoFrame) -> str:
    """It starts with what can be had without reading the images."""
    sums = [zlib.crc32(path.read_bytes()) for path in frame.files]
    return _outline(frame) + files.digest(sums)


def hint_name(image: str | Path) -> Path:
    return Path(image).with_suffix(".png")


def encode(shares: np.ndarray, source: str, settings: HintSettings) -> bytes:
    text, buffer = PIL.PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_SOURCE, source)
    text.add_text(_SETTINGS, settings.digest)
    values = (shares * 65535).round().astype(np.uint16)
    PIL.Image.fromarray(values).save(buffer, "PNG", pnginfo=text, compress_type=zlib.Z_RLE)
    return buffer.getvalue()


def stored_source_hash(path: Path, settings: HintSettings | None = None) -> str:
    """Empty if the file is missing, cut short, or made with other `settings`."""
    try:
        notes = images.read_png_text(path)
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


def read_hint(path: Path) -> np.ndarray:
    return images.read_16_bit(path).astype(np.float32) / 65535


class HintStore:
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
        parts = hint_name(frame.scene.root / frame.name).parts
        paths = (self.folder.joinpath(*parts[start:]) for start in range(1, len(parts) - 1))
        found = filter(Path.exists, paths)
        return next(
            (p for p in found if stored_source_hash(p, self.settings).startswith(source)), None
        )

    def seems_to_have(self, frame: StereoFrame) -> bool:
        return bool(self._find(frame, _outline(frame)))

    def read(self, frame: StereoFrame) -> np.ndarray:
        if not (path := self._find(frame, source_hash(frame))):
            raise InputError(
                f"{self.folder}: has no hint for {frame.scene.root / frame.name} as it and its "
                "calibration are now; run `croco-jax hints` again"
            )
        return read_hint(path)


_MOST_CACHED_BYTES = 512e6


def _hints_of(frames: list[StereoFrame], path: str, use: str) -> HintStore | None:
    """Training needs all of them. Validation can do without."""
    store = HintStore(path)
    try:
        lacking = [
            s
            for s, has in zip(frames, host.map_in_threads(store.seems_to_have, frames), strict=True)
            if not has
        ]
        for frame in lacking[:1] + evenly_spaced(frames, 8):
            store.read(frame)
    except InputError:
        if use == TRAIN:
            raise
        _log.info(f"{path}: lacks hints of {frames[0].scene.root}, which is scored without any")
        return None
    return store


class StereoDataset:
    """A record is the dataset and a frame, from which a task reads the views that it needs."""

    def __init__(
        self,
        path: str,
        split: str | None,
        use: str,
        size: sampling.Size,
        neighbours: bool,
        hints_path: str = "",
    ):
        self.path, named = splits.parse_path(path)
        scenes = stereo_frames.open_footage(self.path)
        self.split, frames = stereo_frames.frames_of(self.path, scenes, named or split, use)
        self.has_validation = stereo_frames.has_split(scenes, splits.VALIDATION)
        if neighbours and use != TEST:
            frames = [frame for frame in frames if 0 < frame.position < len(frame.scene.views) - 1]
            if not frames:
                raise InputError(f"{path}: has no frame with one before and one after it")
        self.frames, self.size = frames, size
        self._store = _hints_of(frames, hints_path, use) if hints_path else None
        self._cache: dict[Any, np.ndarray] | None = None
        if len(frames) * size[0] * size[1] * 10 < _MOST_CACHED_BYTES:
            self._cache = {}
        some = [source_hash(frame) for frame in evenly_spaced(frames, 32)]
        settings = self._store and self._store.settings.digest
        self.fingerprint = files.digest([[frame.name for frame in frames], some, settings])

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, index: int | slice) -> Any:
        chosen = self.frames[index]
        return (
            (self, chosen)
            if isinstance(chosen, StereoFrame)
            else [(self, frame) for frame in chosen]
        )

    def image_ids(self) -> set[int]:
        """A right view counts as its left one, since training sees both."""
        pairs = {frame.files[0]: frame.pair()[0].name for frame in self.frames}
        some = image_ids.sample(pairs, pairs.__getitem__, image_ids.MOST_FILES)
        return set(host.map_in_threads(image_ids.image_id, some))

    def describe(self) -> dict[str, Any]:
        layouts = ", ".join(sorted({frame.scene.layout for frame in self.frames}))
        return {"path": self.path, "layout": layouts, "split": self.split}

    def _kept(self, key: tuple[str, str], read: Any) -> np.ndarray:
        if self._cache is None:
            return read()
        if key not in self._cache:
            self._cache[key] = read()
        return self._cache[key]

    def image(self, frame: StereoFrame) -> images.Image:
        """Rectified, and at the training size."""
        path, rig = frame.scene.root / frame.name, frame.rig
        return self._kept(
            ("image", frame.name), lambda: sampling.resize(rig.read(path, frame.side), self.size)
        )

    def hint(self, frame: StereoFrame) -> np.ndarray:
        """Disparities in pixels of the training size, and 0 for none."""
        if (store := self._store) is None:
            return np.zeros(self.size, np.float32)
        return self._kept(
            ("hint", frame.name),
            lambda: sampling.resize_map(store.read(frame), self.size, nearest=True) * self.size[1],
        )
