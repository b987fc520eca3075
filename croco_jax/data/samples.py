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

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data.scene import View, evenly_spaced
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Camera
from croco_jax.geometry.rigid import Pose
from croco_jax.utils import files

Sample = dict[str, np.ndarray]
# A sample whose images may still be files or their bytes, and whose other fields functions.
Raw = dict[str, Any]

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


class Entry(NamedTuple):
    """An example, without its pixels, which `read(*source)` gives.

    Attributes:
        name: Its path within the dataset.
        splits: Every name that selects it, such as "train" and "clean".
        group: Results are also given for each of these: a scene, or Sintel's pass.
        view: Its place in a posed scene, if it has one.
    """

    name: str
    splits: tuple[str, ...]
    read: Callable[..., Raw]
    source: tuple
    group: str = ""
    view: View | None = None

    def read_field(self, field: str) -> np.ndarray:
        """Reads an image, or a depth map [h, w] with 0 in holes."""
        value = decode_sample(self.name, {field: self.read(*self.source)[field]})[field]
        return np.nan_to_num(value[..., 0]) if field == "depth" else value

    def posed(self, sequence: str, index: int, camera: Camera, pose: Pose | None) -> "Entry":
        """Returns this depth example as a view of a scene. `camera` is for its own size."""
        image, depth = (functools.partial(self.read_field, name) for name in ("first", "depth"))
        known: dict[str, Any] = {"camera": camera, "depth_camera": camera, "cam_from_world": pose}
        return self._replace(view=View(self.name, index, image, depth, sequence=sequence, **known))


def paths_in(entry: Entry) -> Sequence[Path]:
    return [part for part in entry.source if isinstance(part, Path)]


class Collection(NamedTuple):
    """The examples of one kind in a dataset.

    Attributes:
        layout: The name of the publisher's layout.
        fingerprint: Stays when the dataset is moved or packed.
        classes: Names, where labels are classes.
        files_of: What an entry is read from.
        depth_scales: The stored units a metre of depth maps that are not of a validated scene.
        camera: The intrinsics and size that all its images have, if its entries have no views.
    """

    kind: str
    layout: str
    entries: list[Entry]
    fingerprint: str
    classes: Sequence[str] = ()
    files_of: Callable[[Entry], Sequence[Path]] = paths_in
    depth_scales: Sequence[float] = ()
    camera: tuple[Camera, tuple[int, int]] | None = None


def _glimpse(path: Path) -> str:
    """A hash of the middle of a file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _GLIMPSE) // 2)
        return hashlib.sha256(file.read(_GLIMPSE)).hexdigest()


def collection_of_files(
    kind: str,
    layout: str,
    entries: list[Entry],
    classes: Sequence[str] = (),
    files_of: Callable[[Entry], Sequence[Path]] = paths_in,
) -> Collection:
    """Its fingerprint has all names and splits, and of some entries their numbers and files."""
    some = evenly_spaced(entries, 500)
    frames = [e.view for e in some if e.view and e.view.cam_from_world is not None]
    described = [
        [(entry.name, entry.splits) for entry in entries],
        list(classes),
        [part for entry in some for part in entry.source if isinstance(part, int | float)],
        [(f.camera, np.round(np.asarray(f.cam_from_world), 6).tolist()) for f in frames],
        [path.stat().st_size for entry in some for path in files_of(entry)],
        [_glimpse(path) for entry in evenly_spaced(entries, 8) for path in files_of(entry)],
    ]
    return Collection(kind, layout, entries, files.digest(described), classes, files_of)


def decode_sample(name: str, raw: Raw) -> Sample:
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


def depth_label(depth: np.ndarray) -> np.ndarray:
    """A sample's depth, from a map [h, w] with 0 in holes."""
    return np.where((depth > 0) & (depth < np.inf), depth, np.nan).astype(np.float32)[..., None]
