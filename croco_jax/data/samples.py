"""The types that every reader of a labelled dataset returns: samples, entries and collections.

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
# A sample before decoding: an image may be a path or bytes, and any other field a function.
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

_HASHED_BYTES = 2**20  # Of each sampled file, for a fingerprint.


class Entry(NamedTuple):
    """One example of a dataset, listed without reading its pixels.

    Attributes:
        name: The example's path within the dataset.
        splits: Every split name that selects it, such as "train" and "clean".
        read: `read(*source)` returns the sample, still to be decoded. Loader processes unpickle it,
            so it must be a module-level function.
        source: The arguments of `read`, usually paths.
        group: A subset for which results are also reported, such as a scene or Sintel's pass.
        view: The example's camera and pose, if it is a frame of a posed scene.
    """

    name: str
    splits: tuple[str, ...]
    read: Callable[..., Raw]
    source: tuple
    group: str = ""
    view: View | None = None

    def read_field(self, field: str) -> np.ndarray:
        """Reads one `field` of the sample: an image, or a depth map [h, w] with 0 in holes."""
        value = decode_sample(self.name, {field: self.read(*self.source)[field]})[field]
        return np.nan_to_num(value[..., 0]) if field == "depth" else value

    def posed(self, sequence: str, index: int, camera: Camera, pose: Pose | None) -> "Entry":
        """Returns this depth example as a frame of a posed scene.

        Args:
            sequence: The name of the frame's sequence.
            index: The frame's number in that sequence.
            camera: The intrinsics, in pixels of the stored image.
            pose: `cam_from_world`, or None if it is unknown.
        """
        image, depth = (functools.partial(self.read_field, name) for name in ("first", "depth"))
        known: dict[str, Any] = {"camera": camera, "depth_camera": camera, "cam_from_world": pose}
        return self._replace(view=View(self.name, index, image, depth, sequence=sequence, **known))


def paths_in(entry: Entry) -> Sequence[Path]:
    """Returns the paths among the arguments that `entry` is read from."""
    return [part for part in entry.source if isinstance(part, Path)]


class Collection(NamedTuple):
    """The examples of one kind in a dataset, in all its splits.

    Attributes:
        kind: One of `KINDS`.
        layout: The name of the publisher's layout.
        entries: The examples.
        fingerprint: A hash of the content, which stays the same when the dataset is moved or
            packed.
        classes: The class names, if the labels are classes.
        files_of: Returns the files that an entry is read from.
        depth_scales: The stored units per metre of the depth maps. Empty for depth from scenes,
            which are validated when they are opened.
        camera: The intrinsics and (height, width) that all images share, if the entries have no
            views.
    """

    kind: str
    layout: str
    entries: list[Entry]
    fingerprint: str
    classes: Sequence[str] = ()
    files_of: Callable[[Entry], Sequence[Path]] = paths_in
    depth_scales: Sequence[float] = ()
    camera: tuple[Camera, tuple[int, int]] | None = None


def _hash_of_middle(path: Path) -> str:
    """Returns a hash of the middle of a file."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _HASHED_BYTES) // 2)
        return hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()


def collection_of_files(
    kind: str,
    layout: str,
    entries: list[Entry],
    classes: Sequence[str] = (),
    files_of: Callable[[Entry], Sequence[Path]] = paths_in,
) -> Collection:
    """Returns a `Collection` with these fields, and computes its fingerprint.

    The fingerprint covers the names and splits of all entries. To stay quick, it covers numeric
    arguments, cameras, poses and file sizes of 500 entries, and file contents of 8.
    """
    subset = evenly_spaced(entries, 500)
    frames = [e.view for e in subset if e.view and e.view.cam_from_world is not None]
    described = [
        [(entry.name, entry.splits) for entry in entries],
        list(classes),
        [part for entry in subset for part in entry.source if isinstance(part, int | float)],
        [(f.camera, np.round(np.asarray(f.cam_from_world), 6).tolist()) for f in frames],
        [path.stat().st_size for entry in subset for path in files_of(entry)],
        [_hash_of_middle(path) for entry in evenly_spaced(entries, 8) for path in files_of(entry)],
    ]
    return Collection(kind, layout, entries, files.digest(described), classes, files_of)


def decode_sample(name: str, raw: Raw) -> Sample:
    """Decodes all fields of `raw`, which must agree in size. Errors call the example `name`."""
    sample = {}
    for field, value in raw.items():
        try:
            value = images.read_image(value) if isinstance(value, Path | bytes) else value
        except images.UnreadableImageError as error:
            if isinstance(value, Path):  # The message names the file already.
                raise error from None
            raise InputError(f"{name}: {error}") from None
        sample[field] = np.asarray(value() if callable(value) else value)
    sizes = {field: array.shape[:2] for field, array in sample.items() if array.ndim > 1}
    if len(set(sizes.values())) > 1:
        listing = ", ".join(f"{field} is {w}x{h}" for field, (h, w) in sizes.items())
        raise InputError(f"{name}: its images and labels differ in size: {listing}")
    return sample


def depth_label(depth: np.ndarray) -> np.ndarray:
    """Converts a depth map [h, w] with 0 in holes to a sample's [h, w, 1] with NaN in holes."""
    return np.where((depth > 0) & (depth < np.inf), depth, np.nan).astype(np.float32)[..., None]
