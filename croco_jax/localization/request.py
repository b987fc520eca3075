"""What the user tells `localize` about the footage, and opening it as a scene."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax import files
from croco_jax.data import sources
from croco_jax.data.readers import captures, photos, seven_scenes
from croco_jax.data.scene import Reading, Scene, Selection
from croco_jax.errors import InputError
from croco_jax.formats import images, tables, trajectories, video
from croco_jax.geometry.cameras import Camera, Distortion, checked_camera

_LAYOUTS = (sources.CHALLENGE, sources.KITTI, sources.RGBD, sources.NERFSTUDIO, sources.VIDEO)


def _locate(path: Path) -> sources.Location:
    """A folder in no other layout is one of photos."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    entries, root = (files.listing(path), path) if path.is_dir() else ([], path.parent)
    found = sources.recognize(path, entries, root, _LAYOUTS)
    if not found and not path.is_dir():
        raise InputError(f"{path}: is no folder, video ({' '.join(video.SUFFIXES)}) or CSV file")
    posed = any(entry.name.lower().endswith(".pose.txt") for entry in entries)
    unposed = captures.layout_of(entries) is seven_scenes and not posed
    if not found or (unposed and any(map(photos.is_photo, entries))):
        return sources.Location(sources.PHOTOS, path, root)
    return found


def _with_ground_truth(scene: Scene, path: Path) -> Scene:
    """KITTI's rows, or TUM's, which are told apart by their length."""
    lengths = [len(row.fields) for row in tables.read_fields(path)]
    if lengths.count(8) <= lengths.count(12):
        return scene.with_kitti_poses(path)
    times = scene.times or [view.index for view in scene.views]
    poses = trajectories.read_tum_poses(path, np.array(times, float))
    if all(pose is None for pose in poses):
        raise InputError(f"{path}: has no pose at the time of any frame; give their --times")
    return scene.with_each("cam_from_world", poses)


def _for_the_frames(scene: Scene, camera: Camera, distortion: Distortion) -> Scene:
    """Intrinsics may be of the stored image or of the upright one, which their centre tells."""
    path = scene.views[0].files[0]
    try:
        size, turns = images.read_size(path), images.read_exif(path)[1]
    except images.UnreadableImageError:  # All such images are named later.
        return scene.with_camera(camera, distortion)
    other = size[::-1]
    if scene.video and (turns := scene.video.quarter_turns):  # Its frames are read upright.
        if turns == 2 or not camera.fits_rotated(other):
            camera = camera.rotated(turns, other if turns % 2 else size)
            distortion = distortion.rotated(turns)
    elif turns % 2 and camera.fits_rotated(size):  # Photos are read as stored.
        camera, distortion = camera.rotated(-turns, other), distortion.rotated(-turns)
    return scene.with_camera(checked_camera(list(camera), size), distortion)


class Request(NamedTuple):
    """The flags of `localize` that describe the footage.

    Attributes:
        fisheye: Whether `distortion`, or the one that is to be found, is a fisheye's.
        show: Two frames of whose matches a picture is wanted.
    """

    source: Path
    selection: Selection = Selection()
    intrinsics: Sequence[float] | None = None
    distortion: tuple[float, ...] | None = None
    fisheye: bool = False
    times: Path | None = None
    truth: Path | None = None
    mask: Path | None = None
    show: Sequence[str] | None = None

    def _require_motion(self, scene: Scene) -> None:
        if not scene.consecutive():
            total = len(scene.listed or scene.views)
            chosen = f"{len(scene.views)} of its " if total > len(scene.views) else ""
            advice = f". Photos ({' '.join(photos.SUFFIXES)}) must lie in the folder itself"
            raise InputError(
                f"{self.source}: gives {chosen}{total} frames, and a motion needs two"
                + (advice if self.source.is_dir() and not chosen else "")
            )

    def _amend(self, scene: Scene) -> Scene:
        self._require_motion(scene)
        own = scene.views[0]
        if self.distortion and not (self.intrinsics or own.camera):
            raise InputError("--distortion: needs --intrinsics, to which it refers")
        if self.fisheye and len(self.distortion or ()) > 4:
            raise InputError("--distortion: a fisheye has the four terms k1,k2,k3,k4")
        distortion = Distortion(self.distortion or (), self.fisheye)
        if self.intrinsics:
            scene = _for_the_frames(scene, Camera(*self.intrinsics), distortion)
        elif self.distortion or (self.fisheye and not own.distortion.fisheye):
            scene = scene.with_each("distortion", [distortion] * len(scene.views))
        if not scene.metric:  # Another reconstruction's poses are no ground truth.
            unposed = scene.with_each("cam_from_world", [None] * len(scene.views))
            scene = dataclasses.replace(unposed, metric=True)
        scene = scene.with_times(self.times) if self.times else scene
        return _with_ground_truth(scene, self.truth) if self.truth else scene

    def open(self, frames_folder: Path) -> Scene:
        """A video's frames are first saved in `frames_folder`."""
        reading = Reading(self.selection, frames_folder, self.mask, self._amend)
        return sources.open_scenes([_locate(self.source)], reading)[0]
