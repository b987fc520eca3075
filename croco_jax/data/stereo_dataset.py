"""The dataset that Depth Hints trains on: stereo frames with hints, in folders or packed."""

import copy
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np

from croco_jax.data import hints, image_ids, packed, splits, stereo_frames
from croco_jax.data.packed_footage import PackedFootage
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Baselines
from croco_jax.errors import DamagedFileError, InputError, system_failure
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)

_MAX_CACHED_BYTES = 512e6


class FootageFolder:
    """Stereo footage in a local folder, with its hints in another.

    Args:
        path: The footage.
        hints_path: The folder of hints, or empty for none.
        baselines: The true baselines of calibrations that are not in metres.

    Attributes:
        has_validation: Whether the footage has a validation split.
    """

    def __init__(self, path: str, hints_path: str, baselines: Baselines | None = None):
        if buckets.is_bucket_path(path):
            raise InputError(
                f"{path}: footage in a bucket must be packed; run "
                f"`croco-jax pack FOOTAGE --hints=DIR --out={path}`"
            )
        self._path, self._hints_path = path, hints_path
        self._scenes = stereo_frames.open_footage(path, baselines)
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
        self._store = hints.HintStore(self._hints_path)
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
        """Returns the `hints.source_hash` of `frame`."""
        return hints.source_hash(frame)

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
        baselines: The true baselines of a folder's calibrations that are not in metres.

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
        baselines: Baselines | None = None,
    ):
        self.path, split_in_path = splits.parse_path(path)
        root = files.any_path(self.path)
        self.source: PackedFootage | FootageFolder = (
            PackedFootage(self.path, root)
            if packed.is_packed(root)
            else FootageFolder(self.path, hints_path or "", baselines)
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
            relative = hints.read_hint(self.source.hint_file(frame))
            return sampling.resize_map(relative, self.size, nearest=True) * self.size[1]

        return self._cached(("hint", frame.name), read)
