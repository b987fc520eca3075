"""Stored depth hints, and the dataset of stereo frames with hints that Depth Hints trains on.

`croco-jax hints` stores a 16-bit PNG for each image, under the image's relative path. A value is
the disparity as a fraction of the image's width, times 65535, and 0 means no hint. Each file also
records which images, rig and settings it was made from, so that a wrong or stale one is never used.
The checksums that every PNG has tell a damaged one.
"""

import copy
import io
import logging
import struct
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image
import PIL.PngImagePlugin
import pydantic

from croco_jax.config import Settings
from croco_jax.data import image_ids, packed, splits, stereo_frames
from croco_jax.data.packed_footage import PackedFootage
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.errors import DamagedFileError, InputError, system_failure
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "hints.json"
_SOURCE, _SETTINGS = "croco_jax source", "croco_jax settings"  # Keys of a PNG's text chunks.
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_REMEDY = "run `croco-jax hints` again"
_MAX_CACHED_BYTES = 512e6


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
    except ValueError as error:  # Pillow raises plain ones too, for some damaged headers.
        if system_failure(error):
            raise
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


def read_hint(png: Any) -> np.ndarray:
    """Reads a hint's file or bytes: disparity [h, w] as a fraction of the width, 0 for no hint."""
    return images.read_16_bit(png).astype(np.float32) / 65535


def read_marker(path: Path) -> tuple[HintSettings, list[str]]:
    """Returns the settings and the folders of footage in `path`, a `hints.json`.

    Raises:
        DamagedFileError: If the file is damaged.
    """
    stored = files.read_record(path, _REMEDY)
    if isinstance(version := stored.pop("format", None), int) and version > FORMAT:
        files.check_format(path, {"format": version}, FORMAT)
    try:
        settings, sources = pydantic.TypeAdapter(tuple[HintSettings, list[str]]).validate_python(
            (stored.get("settings"), stored.get("sources", []))
        )
        if version != FORMAT or stored.keys() - {"settings", "sources"}:
            raise ValueError("its keys are not those of its format")
    except ValueError as error:
        raise DamagedFileError(f"{path}: is damaged (a key is wrong); {_REMEDY}") from error
    return settings, sources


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
        self.settings, _ = read_marker(self.folder / MARKER)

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


class FootageFolder:
    """Stereo footage in a local folder, with its hints in another.

    Args:
        path: The footage.
        hints_path: The folder of hints, or empty for none.

    Attributes:
        has_validation: Whether the footage has a validation split.
    """

    def __init__(self, path: str, hints_path: str):
        if buckets.is_bucket_path(path):
            raise InputError(
                f"{path}: footage in a bucket must be packed; run "
                f"`croco-jax pack FOOTAGE --hints=DIR --out={path}`"
            )
        self._path, self._hints_path = path, hints_path
        self._scenes = stereo_frames.open_footage(path)
        self.has_validation = stereo_frames.has_split(self._scenes, splits.VALIDATION)

    def select(self, split: str | None, use: str) -> tuple[str, list[StereoFrame]]:
        """Returns the name and the frames of a split, or of the default one for `use`."""
        return stereo_frames.frames_of(self._path, self._scenes, split, use)

    def open_hints(self, frames: list[StereoFrame], use: str) -> str | None:
        """Returns the hash of the hints' settings or, outside training, None if any is missing."""
        if not self._hints_path:
            if use == TRAIN:
                raise InputError(
                    f"data.hints is not set. Run `croco-jax hints {self._path} --out=DIR` and give "
                    "--config.data.hints=DIR, or set --config.task.hints=random or "
                    "--config.task.hint_loss=none"
                )
            return None
        self._store = HintStore(self._hints_path)
        try:
            self._store.require(frames)
        except InputError as error:
            if use == TRAIN or isinstance(error, DamagedFileError) or system_failure(error):
                raise
            _log.info(
                f"{self._hints_path}: lacks hints of {self._path}, which is scored without any"
            )
            return None
        return self._store.settings.digest

    def prefetched(self, views: Iterable[StereoFrame], hinted: Iterable[StereoFrame]) -> Self:
        """Returns this folder, whose files are read when they are used."""
        return self

    def image_file(self, frame: StereoFrame) -> Path:
        """Returns the stored image of `frame`, before rectification."""
        return frame.files[frame.side]

    def hint_file(self, frame: StereoFrame) -> bytes:
        """Returns the PNG of the hint of `frame`."""
        return self._store.read(frame)

    def source_hash(self, frame: StereoFrame) -> str:
        """Returns the `source_hash` of `frame`."""
        return source_hash(frame)

    def image_id(self, frame: StereoFrame) -> int:
        """Returns the id of the left image of the pair of `frame`."""
        return image_ids.image_id(frame.files[0])

    def ground_truth_reader(
        self, frame: StereoFrame, improved: str
    ) -> Callable[[], np.ndarray] | None:
        """Returns the `stereo_frames.ground_truth_reader` of `frame`."""
        return stereo_frames.ground_truth_reader(frame, improved)


class StereoDataset:
    """One split of stereo footage, in a folder or packed, with its depth hints.

    A record is the pair (dataset, frame), from which a task reads the views that it needs. A small
    dataset stays in memory once it is read.

    Args:
        path: The footage. It may end in `@SPLIT`, which overrides `split`.
        split: A split's name, a folder's name, a split list, or None for the default for `use`.
        use: What the split is for: "train", "validation" or "test".
        size: The (height, width) to which images and hints are resized.
        neighbours: Whether a frame needs a previous and a next one, as monocular supervision does.
            Test frames never do.
        hints_path: The folder of hints, which packed footage does not need. None reads no hints.

    Attributes:
        source: The folder or the packed dataset, which reads the files.
    """

    def __init__(
        self,
        path: str,
        split: str | None,
        use: str,
        size: sampling.Size,
        neighbours: bool,
        hints_path: str | None = None,
    ):
        self.path, split_in_path = splits.parse_path(path)
        root = files.any_path(self.path)
        self.source: PackedFootage | FootageFolder = (
            PackedFootage(self.path, root)
            if packed.is_packed(root)
            else FootageFolder(self.path, hints_path or "")
        )
        self.split, frames = self.source.select(split_in_path or split, use)
        self.has_validation = self.source.has_validation
        if neighbours and use != TEST:
            frames = [frame for frame in frames if 0 < frame.position < len(frame.scene.views) - 1]
            if not frames:
                raise InputError(f"{path}: has no frame with one before and one after it")
        self.frames, self.size, self._neighbours = frames, size, neighbours
        settings = None if hints_path is None else self.source.open_hints(frames, use)
        self._has_hints = bool(settings)
        self._cache: dict[Any, np.ndarray] | None = None
        if len(frames) * size[0] * size[1] * 10 < _MAX_CACHED_BYTES:
            self._cache = {}
        hashes = [self.source.source_hash(frame) for frame in evenly_spaced(frames, 32)]
        self.fingerprint = files.digest([[frame.name for frame in frames], hashes, settings])

    def __len__(self) -> int:
        return len(self.frames)

    def _prefetched(self, frames: list[StereoFrame]) -> Self:
        """Returns a copy that has the files of these examples at hand.

        The pipeline takes records in many threads, and so hides a bucket's latency.
        """
        views = [view for frame in frames for view in frame.pair()]
        if self._neighbours:
            views += [view for frame in frames for view in frame.neighbours()]
        cache, clone = self._cache or {}, copy.copy(self)
        clone.source = self.source.prefetched(
            [view for view in views if ("image", view.name) not in cache],
            [frame for frame in frames if self._has_hints and ("hint", frame.name) not in cache],
        )
        return clone

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            dataset = self._prefetched(self.frames[index])
            return [(dataset, frame) for frame in self.frames[index]]
        return self._prefetched([self.frames[index]]), self.frames[index]

    def image_ids(self) -> set[int]:
        """Returns ids of a sample of stereo pairs, by left image, as training sees both sides."""
        lefts = {frame._replace(side=0) for frame in self.frames}
        subset = image_ids.sample(lefts, lambda frame: frame.name, image_ids.MAX_FILES)
        return set(host.map_in_threads(self.source.image_id, subset))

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

    def full_image(self, frame: StereoFrame) -> images.Image:
        """Returns the rectified image of `frame`, at the size of its rig."""
        return frame.rig.read(self.source.image_file(frame), frame.side)

    def image(self, frame: StereoFrame) -> images.Image:
        """Returns the rectified image of `frame`, at the training size."""
        return self._cached(
            ("image", frame.name), lambda: sampling.resize(self.full_image(frame), self.size)
        )

    def hint(self, frame: StereoFrame) -> np.ndarray:
        """Returns the disparity hint of `frame`, in pixels of the training size, 0 for none."""
        if not self._has_hints:
            return np.zeros(self.size, np.float32)

        def read() -> np.ndarray:
            relative = read_hint(self.source.hint_file(frame))
            return sampling.resize_map(relative, self.size, nearest=True) * self.size[1]

        return self._cached(("hint", frame.name), read)
