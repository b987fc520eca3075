"""Stereo footage as the pipeline reads it."""

import logging
from typing import Any

import numpy as np

from croco_jax import files, pools
from croco_jax.data import image_ids, splits
from croco_jax.data.footage import hints, selection
from croco_jax.data.footage.selection import StereoFrame
from croco_jax.data.scene import spread
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry import sampling

_log = logging.getLogger(__name__)

_MOST_CACHED_BYTES = 512e6


def _hints_of(frames: list[StereoFrame], path: str, use: str) -> hints.Store | None:
    """Training needs all of them. Validation can do without."""
    store = hints.Store(path)
    try:
        lacking = [
            s
            for s, has in zip(frames, pools.for_each(store.seems_to_have, frames), strict=True)
            if not has
        ]
        for frame in lacking[:1] + spread(frames, 8):
            store.read(frame)
    except InputError:
        if use == TRAIN:
            raise
        _log.info(f"{path}: lacks hints of {frames[0].scene.root}, which is scored without any")
        return None
    return store


class Footage:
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
        self.path, named = splits.of_path(path)
        scenes = selection.open_footage(self.path)
        self.split, frames = selection.frames_of(self.path, scenes, named or split, use)
        self.has_validation = selection.has_split(scenes, splits.VALIDATION)
        if neighbours and use != TEST:
            frames = [frame for frame in frames if 0 < frame.position < len(frame.scene.views) - 1]
            if not frames:
                raise InputError(f"{path}: has no frame with one before and one after it")
        self.frames, self.size = frames, size
        self._store = _hints_of(frames, hints_path, use) if hints_path else None
        self._cache: dict[Any, np.ndarray] | None = None
        if len(frames) * size[0] * size[1] * 10 < _MOST_CACHED_BYTES:
            self._cache = {}
        some = [hints.source_of(frame) for frame in spread(frames, 32)]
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
        return set(pools.for_each(image_ids.of_image, some))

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
