"""True depth of stereo footage, for scoring only: [h, w] in metres, NaN where it is unknown."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from croco_jax import files
from croco_jax.data.footage import sequences
from croco_jax.data.footage.selection import Shot
from croco_jax.errors import InputError
from croco_jax.formats import displacements, images, kitti


def _improved(path: Path) -> np.ndarray:
    depth = images.read_depth(path, 256)
    return np.where(depth > 0, depth, np.nan)


def _of_disparity(path: Path, shot: Shot) -> np.ndarray:
    rig = shot.clip.rig
    return rig.camera.fx * rig.baseline / displacements.read_disparity(path)[..., 0]


def reader(shot: Shot, improved: str) -> Callable[[], np.ndarray] | None:
    """None if the shot has no truth. `improved` is the folder of KITTI's accumulated depth."""
    clip, image = shot.clip, shot.clip.root / shot.name
    if clip.layout == sequences.SCENE_FLOW:
        path = Path(re.sub(r"/frames_\w+pass\w*/", "/disparity/", str(image))).with_suffix(".pfm")
        return functools.partial(_of_disparity, path, shot) if path.exists() else None
    if clip.layout != sequences.KITTI:
        return None
    if improved:
        root, end = (
            files.local_path(improved),
            f"proj_depth/groundtruth/image_0{2 + shot.side}/{image.stem}.png",
        )
        if not root.is_dir():
            raise InputError(f"task.improved_truth={improved}: no such folder")
        above = "", "train", "val", clip.folder.parent.name
        paths = (root / folder / clip.folder.name / end for folder in above)
        return next((functools.partial(_improved, p) for p in paths if p.exists()), None)
    scan = clip.folder / "velodyne_points/data" / f"{image.stem}.bin"
    if not scan.exists():
        return None
    cameras, scanner = (
        sequences.kitti_file(clip.folder, n) for n in (sequences.CAMERAS, sequences.SCANNER)
    )
    return functools.partial(kitti.lidar_depth, scan, cameras, scanner, 2 + shot.side)
