"""The frames of stereo footage: selecting a split, and reading their ground-truth depth.

A split is all frames, those below a folder, or those in a list such as the Eigen split's. Ground
truth is used for evaluation only.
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
from croco_jax.data.readers import manifest, manifest_scenes, stereo_footage
from croco_jax.data.scene import ReadOptions, Scene
from croco_jax.data.splits import TRAIN, split_in, split_named
from croco_jax.data.stereo_rig import Baselines, Rig
from croco_jax.errors import InputError
from croco_jax.formats import flow, images, kitti, tables
from croco_jax.utils import files

_log = logging.getLogger(__name__)

_SIDES = {"l": 0, "r": 1, "2": 0, "3": 1}  # In a split list: a letter, or KITTI's camera number.


class StereoFrame(NamedTuple):
    """A reference to one view of a stereo scene.

    Attributes:
        scene: The stereo sequence.
        position: The view's position in the sequence.
        side: 0 for the left camera and 1 for the right.
    """

    scene: Scene
    position: int
    side: int

    @property
    def name(self) -> str:
        """Returns the image's path relative to the scene's root."""
        return (self.scene.right_views if self.side else self.scene.views)[self.position].name

    @property
    def rig(self) -> Rig:
        """Returns the stereo rig of the scene."""
        assert self.scene.rig
        return self.scene.rig

    @property
    def files(self) -> tuple[Path, Path]:
        """Returns the left and the right image file of this frame's stereo pair."""
        return self.scene.stereo_files(self.position)

    def pair(self) -> list["StereoFrame"]:
        """Returns the left and the right frame of this frame's stereo pair."""
        return [self._replace(side=side) for side in (0, 1)]

    def neighbours(self) -> list["StereoFrame"]:
        """Returns this camera's previous and next frame. At an end, this frame stands in."""
        last = len(self.scene.views) - 1
        return [self._replace(position=min(max(self.position + n, 0), last)) for n in (-1, 1)]


def open_footage(path: str, baselines: Baselines | None = None) -> list[Scene]:
    """Opens and validates all stereo sequences in a manifest, or in and below a folder."""
    root = files.local_path(path).resolve()
    options = ReadOptions(baselines=baselines or Baselines())
    if manifest.is_manifest(root):
        sequences = manifest_scenes.stereo_sequences(manifest.read(files.local_path(path)))
        read = manifest_scenes.read_stereo
        return sources.open_scenes(
            [sources.listed_scene(rows, read) for rows in sequences], options
        )
    locations = list(sources.find_scenes(root, [sources.STEREO]))
    if not locations:
        raise InputError(
            f"{root}: holds no stereo footage: left/ and right/ (or cam0/ and cam1/) with a "
            f"calibration, or KITTI's image_02/data and image_03/data. {manifest.advice(root)}"
        )
    if aside := stereo_footage.side_folders([location.path for location in locations], root):
        _log.info(
            f"{root}: left out {len(aside)} stereo folders that seem to be no sequences, such as "
            f"{min(aside)}; name their cameras' folders left and right to use them"
        )
    # The order of the examples is part of what a run resumes with.
    locations.sort(key=lambda location: (*location.path.parts, "left"))
    return sources.open_scenes([one for one in locations if one.path not in aside], options)


def _is_frame(row: tables.Row) -> bool:
    return len(row.fields) == 3 and row.fields[1].isdecimal() and row.fields[2].lower() in _SIDES


def _listed(path: Path, scenes: list[Scene]) -> list[StereoFrame]:
    """Returns the frames in a split list, whose rows are `<date>/<drive> <frame> <l|r>`."""
    known = collections.defaultdict(list)
    for scene in scenes:
        for position, view in enumerate(scene.views):
            if (stem := Path(view.name).stem).isdecimal():
                known[scene.path.name.lower(), int(stem)].append((scene, position))
    name_counts = collections.Counter(scene.path.name.lower() for scene in scenes)
    listed, absent = [], []
    for row in tables.skip_titles(tables.read_fields(path), _is_frame):
        if not _is_frame(row):
            raise InputError(f"{row.place}: is not '<date>/<drive> <frame> <l|r>'")
        folder, number, side = (field.lower() for field in row.fields)
        folder = "/" + folder.replace("\\", "/").removeprefix("./").strip("/")
        frames = known.get((folder.rpartition("/")[2], int(number)), [])
        if name_counts[folder.rpartition("/")[2]] > 1:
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
    """Tells whether any of `scenes` is in `split`, by the names of its folders."""
    return any(_in_split(scene, split) for scene in scenes)


def select(path: str, split: str | None, use: str) -> tuple[str, str, list[StereoFrame]]:
    """Opens stereo footage, and returns its folder, the split's name and the split's frames.

    Args:
        path: The footage. It may end in `@SPLIT`, which overrides `split`.
        split: A split's name, a folder's name, a split list, or None for the default for `use`.
        use: What the split is for: "train", "validation" or "test".
    """
    path, split_in_path = splits.parse_path(path)
    return path, *frames_of(path, open_footage(path), split_in_path or split, use)


def frames_of(
    path: str, scenes: list[Scene], split: str | None, use: str
) -> tuple[str, list[StereoFrame]]:
    """Returns the split's name and its frames, among the `scenes` that were opened from `path`.

    `split` and `use` are as for `select`. Without a split list, only training includes right views.
    """
    if split and split.lower().endswith(splits.LISTS):
        return split, _listed(files.any_path(split), scenes)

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


def _read_improved_depth(path: Path) -> np.ndarray:
    depth = images.read_depth(path, 256)
    return np.where(depth > 0, depth, np.nan)


def _depth_from_disparity(path: Path, frame: StereoFrame) -> np.ndarray:
    rig = frame.rig
    return rig.camera.fx * rig.baseline / flow.read_disparity(path)[..., 0]


def ground_truth_reader(frame: StereoFrame, improved: str) -> Callable[[], np.ndarray] | None:
    """Returns a function that reads a frame's ground-truth depth, or None if it has none.

    The depth is [h, w] in metres, with NaN where it is unknown. It comes from SceneFlow's disparity
    or from KITTI's LiDAR scan.

    Args:
        frame: The view whose depth is wanted.
        improved: The folder of KITTI's improved ground truth (accumulated scans), which is then
            used instead of the single scan. May be empty.
    """
    scene, image = frame.scene, frame.scene.root / frame.name
    if scene.layout == stereo_footage.SCENE_FLOW:
        path = Path(re.sub(r"/frames_\w+pass\w*/", "/disparity/", str(image))).with_suffix(".pfm")
        return functools.partial(_depth_from_disparity, path, frame) if path.exists() else None
    if scene.layout != stereo_footage.KITTI:
        return None
    if improved:
        root = files.local_path(improved)
        end = f"proj_depth/groundtruth/image_0{2 + frame.side}/{image.stem}.png"
        if not root.is_dir():
            raise InputError(f"task.improved_truth={improved}: no such folder")
        above = "", "train", "val", scene.path.parent.name
        paths = (root / folder / scene.path.name / end for folder in above)
        return next((functools.partial(_read_improved_depth, p) for p in paths if p.exists()), None)
    scan = scene.path / "velodyne_points/data" / f"{image.stem}.bin"
    if not scan.exists():
        return None
    cameras, scanner = (
        stereo_footage.kitti_file(scene.path, n)
        for n in (stereo_footage.CAMERAS, stereo_footage.SCANNER)
    )
    return functools.partial(kitti.lidar_depth, scan, cameras, scanner, 2 + frame.side)
