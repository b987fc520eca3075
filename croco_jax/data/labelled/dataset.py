"""Labelled examples as the pipeline reads them."""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax import files, pools
from croco_jax.data import image_ids, splits, validation, warps
from croco_jax.data.labelled.collection import Collection, Entry, Raw, Sample, decoded
from croco_jax.data.labelled.discovery import Source
from croco_jax.data.rooms import naming
from croco_jax.data.scene import spread
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera

_MOST_CACHED_BYTES = 512e6
_CHECKED = 8  # Examples.


def check_examples(path: str, collection: Collection, entries: Sequence[Entry]) -> None:
    """Reads a few, which refuses labels of another size. Scenes were validated when opened."""
    some = [decoded(entry.name, entry.read(*entry.source)) for entry in spread(entries, _CHECKED)]
    if collection.kind == "depth" and collection.depth_scales:
        median = validation.check_depth(path, [sample["depth"] for sample in some])
        validation.report_depth(path, validation.depth_unit(collection.depth_scales), median)


def _folders(entry: Entry) -> list[str]:
    return f"{entry.group}/{entry.name}".lower().split("/")[:-1]


def _in_split(entries: Sequence[Entry], split: str) -> list[Entry]:
    """A split is names, folders or ranges of frames, joined by +, that all must hold."""
    for word in split.lower().split("+"):
        if frames := re.fullmatch(r"(\d+)-(\d+)", word):
            first, last = int(frames[1]), int(frames[2])
            entries = [e for e in entries if e.view and first <= e.view.index <= last]
        elif word != splits.ALL:
            name = splits.split_named(word) or word
            tagged = [e for e in entries if name in e.splits]
            is_folder = not tagged and not splits.split_named(word)
            entries = [e for e in entries if word in _folders(e)] if is_folder else tagged
    return list(entries)


def _image_id(entry: Entry) -> int:
    return image_ids.of_image(entry.read(*entry.source)["first"])


class Record(NamedTuple):
    """`load()` decodes it. Its arrays may be shared, and must not be changed."""

    name: str
    group: str
    classes: Sequence[str]
    load: Callable[[], Sample]


class Labelled:
    """A split of a dataset. A small one stays in memory once it is read.

    A sample from a capture also has its "camera": fx, fy, cx, cy.

    Attributes:
        collection: All splits.
        short_side: Larger samples are shrunk to it.
    """

    def __init__(
        self,
        path: str,
        collection: Collection,
        split: str,
        entries: list[Entry],
        short_side: int | None,
    ):
        self.path, self.collection, self.split, self.entries = path, collection, split, entries
        self.short_side, self._cache = short_side, dict[int, Sample]()
        self.has_validation = any(splits.VALIDATION in e.splits for e in collection.entries)
        self.fingerprint = files.digest([collection.fingerprint, [e.name for e in entries]])

    @classmethod
    def open(
        cls,
        path: str,
        kinds: Sequence[str],
        split: str | None,
        use: str,
        short_side: int | None,
        room_size: int,
    ) -> "Labelled":
        """Takes the first of `kinds` that `path` has."""
        path, own = splits.of_path(path)
        collection = Source(path, room_size).first_of(kinds)
        known = (name for entry in collection.entries for name in entry.splits)
        members = functools.partial(_in_split, collection.entries)
        split, entries = splits.select(path, members, known, own or split, use)
        check_examples(path, collection, entries)
        return cls(path, collection, split, entries, short_side)

    def __getstate__(self) -> dict[str, Any]:
        """A loader process needs neither the other splits nor what has been read."""
        bare = Collection(*self.collection[:2], [], *self.collection[3:5])
        return vars(self) | {"collection": bare, "_cache": {}}

    def at_size(self, short_side: int | None) -> "Labelled":
        return Labelled(self.path, self.collection, self.split, self.entries, short_side)

    def describe(self) -> dict[str, Any]:
        layout = self.collection.layout
        return {"path": self.path, "layout": layout, "split": self.split, "examples": len(self)}

    def image_ids(self) -> set[int]:
        if self.collection.layout == naming.LAYOUT:  # Other views of a room are not held out.
            return {image_ids.of_name(entry.name.partition("#")[0]) for entry in self.entries}
        some = image_ids.sample(self.entries, lambda entry: entry.name, image_ids.MOST_FILES)
        names = {image_ids.of_name(self.collection.fingerprint, entry.name) for entry in some}
        is_file = isinstance(some[0].read(*some[0].source)["first"], Path)
        return names | set(
            pools.for_each(_image_id, some if is_file else some[: image_ids.MOST_RECORDS])
        )

    def cameras(self) -> list[tuple[Camera, tuple[int, int]]]:
        """Returns the intrinsics and image size of the known cameras, the commonest first."""
        seen = collections.defaultdict(list)
        for entry in self.entries:
            if entry.view and entry.view.camera:
                seen[entry.view.camera].append(entry)
        common = sorted(seen, key=lambda camera: -len(seen[camera]))[:_CHECKED]
        shapes = (seen[camera][0].read_field("first").shape for camera in common)
        found = [(camera, (s[0], s[1])) for camera, s in zip(common, shapes, strict=True)]
        return found or ([self.collection.camera] if self.collection.camera else [])

    def __len__(self) -> int:
        return len(self.entries)

    def _load(self, index: int, raw: Raw | None) -> Sample:
        if raw is None:
            return self._cache[index]
        entry = self.entries[index]
        sample = decoded(entry.name, raw)
        if entry.view:
            sample["camera"] = np.array(entry.view.camera)
        size = sample["first"].shape[:2]
        if self.short_side and self.short_side < min(size):
            sample = warps.resized(sample, sampling.with_short_side(size, self.short_side))
        if sum(array.nbytes for array in sample.values()) * len(self) < _MOST_CACHED_BYTES:
            self._cache[index] = sample
        return sample

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(*index.indices(len(self)))]
        entry = self.entries[index]
        raw = None if index in self._cache else entry.read(*entry.source)
        return Record(
            entry.name,
            entry.group,
            self.collection.classes,
            functools.partial(self._load, index, raw),
        )
