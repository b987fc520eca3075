"""Which frames of some footage are used: all, a folder's, or those of an Eigen split list.

True depth of stereo footage, for scoring only: [h, w] in metres, NaN where it is unknown.
"""

import collections
import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax.data import sources, splits
from croco_jax.data.readers import stereo_footage
from croco_jax.data.scene import Scene
from croco_jax.data.splits import TRAIN, split_in, split_named
from croco_jax.data.stereo_rig import Rig
from croco_jax.errors import InputError
from croco_jax.formats import flow, images, kitti, tables
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_SIDES = {"l": 0, "r": 1, "2": 0, "3": 1}


class StereoFrame(NamedTuple):
    """Points to one view of a stereo scene. Side 0 is the left and 1 the right."""

    scene: Scene
    position: int
    side: int

    @property
    def name(self) -> str:
        return (self.scene.right_views if self.side else self.scene.views)[self.position].name

    @property
    def rig(self) -> Rig:
        assert self.scene.rig
        return self.scene.rig

    @property
    def files(self) -> tuple[Path, Path]:
        """The left and the right image of its pair."""
        return self.scene.stereo_files(self.position)

    def pair(self) -> list["StereoFrame"]:
        return [self._replace(side=side) for side in (0, 1)]


def open_footage(path: str) -> list[Scene]:
    root = files.local_path(path).resolve()
    found = list(sources.find_scenes(root, [sources.STEREO]))
    if not found:
        raise InputError(
            f"{root}: holds no stereo footage: left/ and right/ folders with a calibration, or "
            "KITTI's image_02/data and image_03/data"
        )
    # The order of the examples is part of what a run resumes with.
    return sources.open_scenes(sorted(found, key=lambda one: (*one.path.parts, "left")))


def _is_frame(row: tables.Row) -> bool:
    return len(row.fields) == 3 and row.fields[1].isdecimal() and row.fields[2].lower() in _SIDES


def _listed(path: Path, scenes: list[Scene]) -> list[StereoFrame]:
    """Rows are `<date>/<drive> <frame> <l|r>`."""
    known = collections.defaultdict(list)
    for scene in scenes:
        for position, view in enumerate(scene.views):
            if (stem := Path(view.name).stem).isdecimal():
                known[scene.path.name.lower(), int(stem)].append((scene, position))
    namesakes = collections.Counter(scene.path.name.lower() for scene in scenes)
    listed, absent = [], []
    for row in tables.skip_titles(tables.read_fields(path), _is_frame):
        if not _is_frame(row):
            raise InputError(f"{row.place}: is not '<date>/<drive> <frame> <l|r>'")
        folder, number, side = (field.lower() for field in row.fields)
        folder = "/" + folder.replace("\\", "/").removeprefix("./").strip("/")
        frames = known.get((folder.rpartition("/")[2], int(number)), [])
        if namesakes[folder.rpartition("/")[2]] > 1:
            frames = [f for f in frames if f[0].path.as_posix().lower().endswith(folder)]
        if len(frames) > 1:
            raise InputError(f"{row.place}: fits {frames[0][0].path} and {frames[1][0].path}")
        if frames:
            listed.append(StereoFrame(*frames[0], _SIDES[side]))
        else:
            absent.append(row.place)
    if not listed:
        raise InputError(
            f"{path}: lists no frame that {scenes[0].root} has, as '<date>/<drive> <frame> <l|r>'"
        )
    if absent:
        _log.warning(
            f"{len(absent)} of {len(absent) + len(listed)} listed frames are missing, such as "
            f"that of {absent[0]}"
        )
    return listed


def _in_split(scene: Scene, split: str) -> bool:
    folder = scene.path.relative_to(scene.root).as_posix().lower()
    if named := split_named(split):
        return (split_in(folder) or TRAIN) == named
    return split == splits.ALL or split.lower() in folder.split("/")


def has_split(scenes: list[Scene], split: str) -> bool:
    return any(_in_split(scene, split) for scene in scenes)


def select(path: str, split: str | None, use: str) -> tuple[str, str, list[StereoFrame]]:
    """Returns the folder, the split's name and its frames."""
    path, own = splits.parse_path(path)
    return path, *frames_of(path, open_footage(path), own or split, use)


def frames_of(
    path: str, scenes: list[Scene], split: str | None, use: str
) -> tuple[str, list[StereoFrame]]:
    """Returns the split's name and its frames. Without a list, only training has right views."""
    if split and split.lower().endswith(splits.LISTS):
        return split, _listed(files.local_path(split), scenes)

    def members(name: str) -> list[Scene]:
        return [scene for scene in scenes if _in_split(scene, name)]

    known = (name for name in (TRAIN, splits.VALIDATION, splits.TEST) if members(name))
    name, chosen = splits.select(path, members, known, split, use)
    if not split and len(chosen) < len(scenes):
        _log.info(
            f"{path}: {len(chosen)} of its {len(scenes)} sequences are for '{name}', by their "
            "folders' names"
        )
    sides = (0, 1) if use == TRAIN else (0,)
    return name, [
        StereoFrame(s, n, side) for s in chosen for n in range(len(s.views)) for side in sides
    ]


def _improved(path: Path) -> np.ndarray:
    depth = images.read_depth(path, 256)
    return np.where(depth > 0, depth, np.nan)


def _of_disparity(path: Path, frame: StereoFrame) -> np.ndarray:
    rig = frame.rig
    return rig.camera.fx * rig.baseline / flow.read_disparity(path)[..., 0]


def ground_truth_reader(frame: StereoFrame, improved: str) -> Callable[[], np.ndarray] | None:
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
