"""True depth of stereo footage, for scoring only: [h, w] in metres, NaN where it is unknown."""

import functools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from croco_jax import files
from croco_jax.data.footage.selection import StereoFrame
from croco_jax.data.readers import stereo_footage
from croco_jax.errors import InputError
from croco_jax.formats import displacements, images, kitti


def _improved(path: Path) -> np.ndarray:
    depth = images.read_depth(path, 256)
    return np.where(depth > 0, depth, np.nan)


def _of_disparity(path: Path, frame: StereoFrame) -> np.ndarray:
    rig = frame.rig
    return rig.camera.fx * rig.baseline / displacements.read_disparity(path)[..., 0]


def reader(frame: StereoFrame, improved: str) -> Callable[[], np.ndarray] | None:
    """None if the frame has no truth. `improved` is the folder of KITTI's accumulated depth."""
    scene, image = frame.scene, frame.scene.root / frame.name
    if scene.layout == stereo_footage.SCENE_FLOW:
        path = Path(re.sub(r"/frames_\w+pass\w*/", "/disparity/", str(image))).with_suffix(".pfm")
        return functools.partial(_of_disparity, path, frame) if path.exists() else None
    if scene.layout != stereo_footage.KITTI:
        return None
    if improved:
        root, end = (
            files.local_path(improved),
            f"proj_depth/groundtruth/image_0{2 + frame.side}/{image.stem}.png",
        )
        if not root.is_dir():
            raise InputError(f"task.improved_truth={improved}: no such folder")
        above = "", "train", "val", scene.path.parent.name
        paths = (root / folder / scene.path.name / end for folder in above)
        return next((functools.partial(_improved, p) for p in paths if p.exists()), None)
    scan = scene.path / "velodyne_points/data" / f"{image.stem}.bin"
    if not scan.exists():
        return None
    cameras, scanner = (
        stereo_footage.kitti_file(scene.path, n)
        for n in (stereo_footage.CAMERAS, stereo_footage.SCANNER)
    )
    return functools.partial(kitti.lidar_depth, scan, cameras, scanner, 2 + frame.side)
