"""The built-in rooms as labelled datasets. Every fifth room is for testing."""

import functools
from collections.abc import Iterator

import numpy as np

from croco_jax.data.rooms import LAYOUT, furnishing, renderer, viewpoints
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.data.samples import Collection, Entry, Raw, depth_label
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.geometry import rigid
from croco_jax.utils import files

KINDS = ("depth", "stereo", "segmentation", "normal")
_PAIRS_PER_ROOM = 20
_SPREAD = 0.03  # The two views of a pair are about 10 cm apart.
_BASELINE_RANGE = (0.05, 0.35)  # Metres. With a fixed one, a single view would tell the disparity.


@functools.lru_cache(1)
def _renderer(room: int) -> renderer.Renderer:
    return renderer.Renderer(furnishing.furnish(room).mesh)


def _read(kind: str, room: int, size: int, pose: rigid.Pose, baseline: float) -> Raw:
    renderer = _renderer(room)
    raw: Raw = {"first": renderer.image(pose, size)}
    if kind == "segmentation":
        return raw | {"labels": renderer.labels(pose, size)}
    if kind == "normal":
        normals = renderer.normals(pose, size)
        valid = normals.any(axis=-1).astype(np.uint8)
        return raw | {"target": ((normals + 1) * 127.5).round().astype(np.uint8), "valid": valid}
    depth = depth_label(renderer.depth(pose, size))
    if kind == "depth":
        return raw | {"depth": depth}
    right = renderer.image(rigid.pose(np.eye(3), np.array([-baseline, 0, 0])) @ pose, size)
    return raw | {"second": right, "disparity": square_camera(size).fx * baseline / depth}


def _entries(kind: str, room: int, size: int) -> Iterator[Entry]:
    name, rng = f"room-{room:05d}", np.random.default_rng([room, 2])
    sampler = viewpoints.ViewpointSampler(furnishing.walkable(room), _SPREAD, rng)
    for pair in range(_PAIRS_PER_ROOM):
        first = sampler.first()
        ahead = rigid.transform(np.linalg.inv(first), np.array([[0, 0, 3.0]]))[0]
        # Only depth examples are paired, for flow and pose. Other kinds get unrelated views.
        second = sampler.second(first, ahead, jitter=0.5) if kind == "depth" else sampler.first()
        for number, pose in enumerate((first, second)):
            source = kind, room, size, pose, float(rng.uniform(*_BASELINE_RANGE))
            splits = (TEST if room % 5 == 4 else TRAIN,)
            entry = Entry(f"{name}#{2 * pair + number}", splits, _read, source)
            if kind == "depth":
                entry = entry.posed(f"{name}#{pair}", number, renderer.square_camera(size), pose)
            yield entry


def fingerprint(kind: str, rooms: range, size: int) -> str:
    """Returns the fingerprint of `read(kind, rooms, size)`, without generating any room."""
    return files.digest(["rooms", 1, kind, rooms.start, rooms.stop, size])


def read(kind: str, rooms: range, size: int) -> Collection:
    """Lists labelled examples, which are rendered when they are read.

    Reading is quick only room by room, as packing does it.

    Args:
        kind: One of `KINDS`.
        rooms: The numbers of the rooms.
        size: The side of the square images, in pixels.
    """
    entries = [entry for room in rooms for entry in _entries(kind, room, size)]
    classes = [label.name.lower() for label in furnishing.Label] if kind == "segmentation" else []
    return Collection(kind, LAYOUT, entries, fingerprint(kind, rooms, size), classes)
