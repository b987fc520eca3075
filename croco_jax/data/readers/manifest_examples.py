"""The examples of flow, stereo, segmentation and classes in a manifest.

Depth examples are the frames of its scenes (`manifest_scenes.py`), as in any RGB-D capture.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from croco_jax.data.readers import ade, flow, manifest, stereo
from croco_jax.data.readers.manifest import Manifest, Row
from croco_jax.data.samples import Collection, Entry, Raw, collection_of_files
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError

# The columns that each kind of example needs besides `image`, of which the last is ground truth.
COLUMNS = {
    "flow": ("second", "flow"),
    "stereo": ("second", "disparity"),
    "depth": ("depth",),
    "segmentation": ("labels",),
    "classes": ("class",),
}
_READERS: dict[str, Callable[..., Raw]] = {
    "flow": flow.read_example,
    "stereo": stereo.read_example,
    "segmentation": ade.read_example,
}
_SUFFIXES = {"flow": (".flo", ".pfm", ".png", ".npy"), "disparity": (".pfm", ".png", ".npy")}


def _read_class(image: Path, number: int) -> Raw:
    return {"first": image, "class": np.int64(number)}


def _file(row: Row, column: str) -> Path:
    path = row.file(column)
    if column in _SUFFIXES and path.suffix.lower() not in _SUFFIXES[column]:
        raise InputError(
            f"{row.place}: its {column} {path.name} must be one of {', '.join(_SUFFIXES[column])}"
        )
    return path


def _entry(row: Row, read: Callable[..., Raw], source: tuple) -> Entry:
    partner = f"#{row.cells['second'].rpartition('/')[2]}" if "second" in row.cells else ""
    return Entry(row.name + partner, (row.split or TRAIN,), read, source, row.scene)


def read(listed: Manifest, kind: str) -> Collection:
    """Returns the examples of `kind`, other than depth, in the rows that have its ground truth."""
    columns = ("image", *COLUMNS[kind])
    listed = listed.having(columns[-1])
    rows = (listed if "second" in columns else listed.single_images()).rows
    if kind != "classes":
        entries = [_entry(r, _READERS[kind], tuple(_file(r, c) for c in columns)) for r in rows]
        return collection_of_files(kind, manifest.NAME, entries)
    classes = sorted({row.cells["class"] for row in rows})
    numbers = {name: number for number, name in enumerate(classes)}
    entries = [_entry(r, _read_class, (r.file("image"), numbers[r.cells["class"]])) for r in rows]
    return collection_of_files(kind, manifest.NAME, entries, classes)


def needs(listed: Manifest, kinds: list[str]) -> str:
    """Returns the message for a manifest that has the columns of none of `kinds`."""
    wanted = [" and ".join(COLUMNS[kind]) for kind in kinds if kind in COLUMNS]
    if not wanted:
        return f"{listed.path}: a manifest has no column for {' or '.join(kinds)}"
    filled = ", ".join(column for column in listed.headings if listed.has(column))
    return f"{listed.path}: has the columns {filled}, and needs {', or '.join(wanted)}"
