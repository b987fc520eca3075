"""What every reader of a labelled dataset gives.

A sample is a dict of arrays, all [h, w, ...] at the size of the image "first":

| Kind | Further fields |
|---|---|
| flow | "second", and "flow" [h, w, 2] in pixels |
| stereo | "second", and "disparity" [h, w, 1] in pixels |
| depth | "depth" [h, w, 1] in metres |
| segmentation | "labels" [h, w], from 1, with 0 for ignored |
| a Taskonomy target's name | "target" [h, w, c] in its stored integers, and "valid" [h, w] |
| classes | "class", an index |

Unknown flow, disparity and depth are NaN.
"""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax import files
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose

Sample = dict[str, np.ndarray]
# A sample whose images may still be files or their bytes, and whose other fields functions.
Raw = dict[str, Any]

TRAIN, VALIDATION, TEST = "train", "validation", "test"
VIEWS = ("first", "second")
TASKONOMY = (
    "principal_curvature",
    "depth_zbuffer",
    "edge_texture",
    "keypoints2d",
    "keypoints3d",
    "normal",
    "edge_occlusion",
    "reshading",
)
KINDS = ("flow", "stereo", "depth", "segmentation", "classes", *TASKONOMY)

_GLIMPSE = 2**20  # Bytes.
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


def split_named(word: str) -> str | None:
    return _SPLIT_NAMES.get(word.lower())


def split_in(path: str) -> str | None:
    """What the innermost folder with a name like "train", "val2017" or "nyu_test" says."""
    words = (re.sub(r".*[_-](?=\D)|[_-]?\d+$", "", name) for name in reversed(path.split("/")))
    return next(filter(None, map(split_named, words)), None)


class Frame(NamedTuple):
    """The place of an image in a capture. `camera` is for its own size."""

    sequence: str
    number: int
    camera: Camera
    cam_from_world: Pose | None


class Entry(NamedTuple):
    """An example, without its pixels, which `read(*source)` gives.

    Attributes:
        name: Its path within the dataset.
        splits: Every name that selects it, such as "train" and "clean".
        group: Results are also given for each of these: a scene, or Sintel's pass.
    """

    name: str
    splits: tuple[str, ...]
    read: Callable[..., Raw]
    source: tuple
    group: str = ""
    frame: Frame | None = None


def paths_in(entry: Entry) -> Sequence[Path]:
    return [part for part in entry.source if isinstance(part, Path)]


class Collection(NamedTuple):
    """The examples of one kind in a dataset.

    Attributes:
        layout: The name of the publisher's layout.
        fingerprint: Stays when the dataset is moved or packed.
        classes: Names, where labels are classes.
        files_of: What an entry is read from.
    """

    kind: str
    layout: str
    entries: list[Entry]
    fingerprint: str
    classes: Sequence[str] = ()
    files_of: Callable[[Entry], Sequence[Path]] = paths_in


def _glimpse(path: Path) -> str:
    """A hash of the middle of a file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _GLIMPSE) // 2)
        return hashlib.sha256(file.read(_GLIMPSE)).hexdigest()


def of_files(
    kind: str,
    layout: str,
    entries: list[Entry],
    classes: Sequence[str] = (),
    files_of: Callable[[Entry], Sequence[Path]] = paths_in,
) -> Collection:
    """Its fingerprint has all names and splits, and of some entries their numbers and files."""
    some = spread(entries, 500)
    frames = [e.frame for e in some if e.frame and e.frame.cam_from_world is not None]
    described = [
        [(entry.name, entry.splits) for entry in entries],
        list(classes),
        [part for entry in some for part in entry.source if isinstance(part, int | float)],
        [(f.camera, np.round(np.asarray(f.cam_from_world), 6).tolist()) for f in frames],
        [path.stat().st_size for entry in some for path in files_of(entry)],
        [_glimpse(path) for entry in spread(entries, 8) for path in files_of(entry)],
    ]
    return Collection(kind, layout, entries, files.digest(described), classes, files_of)


def spread(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count`, evenly spaced."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def decoded(name: str, raw: Raw) -> Sample:
    sample = {}
    for field, value in raw.items():
        try:
            value = images.read_image(value) if isinstance(value, Path | bytes) else value
        except images.UnreadableImageError as error:
            raise (error if isinstance(value, Path) else InputError(f"{name}: {error}")) from None
        sample[field] = np.asarray(value() if callable(value) else value)
    sizes = {field: array.shape[:2] for field, array in sample.items() if array.ndim > 1}
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{field} is {w}x{h}" for field, (h, w) in sizes.items())
        raise InputError(f"{name}: its images and labels differ in size: {found}")
    return sample


def metres(depth: np.ndarray) -> np.ndarray:
    """A sample's depth, from a map [h, w] with 0 in holes."""
    return np.where((depth > 0) & (depth < np.inf), depth, np.nan).astype(np.float32)[..., None]
