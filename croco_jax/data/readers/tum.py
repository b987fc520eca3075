"""The reader of TUM RGB-D: `rgb.txt`, `depth.txt` and `groundtruth.txt`, joined by timestamp."""

from pathlib import Path

import numpy as np
import scipy.spatial

from croco_jax.data.readers import rgbd
from croco_jax.data.scene import View
from croco_jax.errors import InputError
from croco_jax.formats import tables, trajectories
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

NAME = "TUM"
_LISTS = ("rgb.txt", "depth.txt", "groundtruth.txt")
# What the dataset's authors recommend for its registered, distorted images.
_CAMERA = Camera(525.0, 525.0, 319.5, 239.5)
_MAX_TIME_OFFSET = 0.02  # Seconds between an image and its depth map.


def recognizes(entries: list[Path]) -> bool:
    """Tells whether a folder with these `entries` is a TUM RGB-D sequence."""
    return sum(entry.name.lower() in _LISTS for entry in entries) >= 2


def _read_list(path: Path) -> tuple[np.ndarray, list[Path]]:
    rows = tables.read_rows(path, 2, "timestamp filename")
    stamped = sorted({(row.numbers(1)[0], row.fields[1].replace("\\", "/")) for row in rows})
    times = np.array([time for time, _ in stamped])
    if not np.isfinite(times).all():
        raise InputError(f"{path}: has a timestamp that is not finite")
    return times, [path.parent / name for _, name in stamped]


def read(folder: Path, root: Path) -> list[View]:
    """Returns the views of the sequence in `folder`, with names relative to `root`.

    A frame's number is the rank of its timestamp in `rgb.txt`.
    """
    entries = files.by_lowercase_name(folder)
    for name in _LISTS:
        if name not in entries:
            raise InputError(f"{folder}: is in the TUM layout but has no {name}")
    times, colors = _read_list(entries["rgb.txt"])
    depth_times, depths = _read_list(entries["depth.txt"])
    gaps, nearest = scipy.spatial.KDTree(depth_times[:, None]).query(times[:, None])
    poses = trajectories.read_tum_poses(entries["groundtruth.txt"], times)
    frames = [
        rgbd.view(index, colors[index], depths[nearest[index]], poses[index], times[index])
        for index in np.flatnonzero(gaps <= _MAX_TIME_OFFSET).tolist()
    ]
    if not any(frame.cam_from_world is not None for frame in frames):
        raise InputError(
            f"{folder}: no image has a depth map and a pose within {_MAX_TIME_OFFSET} s; are the "
            "timestamps of all three lists in seconds, on one clock?"
        )
    camera = rgbd.depth_camera(folder, frames, file := rgbd.intrinsics_file(folder), _CAMERA)
    # The published lists name their recording in a comment.
    published = b"freiburg" in entries["rgb.txt"].read_bytes()[:200]
    return rgbd.completed(frames, root, camera, camera, 5000, assumed=not (file or published))
