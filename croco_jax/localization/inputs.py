"""What the user tells `localize` about the footage, and opening it as a scene.

Checking every image, and making of each the picture that is matched.
"""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax.data import sources
from croco_jax.data.readers import captures, photos, seven_scenes
from croco_jax.data.scene import FrameSelection, ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import images, tables, trajectories, video
from croco_jax.geometry.cameras import Camera, Distortion, Lens, checked_camera
from croco_jax.localization.settings import ImageSettings
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils import files, host, messages

_log = logging.getLogger(__name__)

_LAYOUTS = (sources.CHALLENGE, sources.KITTI, sources.RGBD, sources.NERFSTUDIO, sources.VIDEO)


def _locate(path: Path) -> sources.SceneLocation:
    """A folder in no other layout is one of photos."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    entries, root = (files.list_folder(path), path) if path.is_dir() else ([], path.parent)
    found = sources.recognize(path, entries, root, _LAYOUTS)
    if not found and not path.is_dir():
        raise InputError(f"{path}: is no folder, video ({' '.join(video.SUFFIXES)}) or CSV file")
    posed = any(entry.name.lower().endswith(".pose.txt") for entry in entries)
    unposed = captures.layout_of(entries) is seven_scenes and not posed
    if not found or (unposed and any(map(photos.is_photo, entries))):
        return sources.SceneLocation(sources.PHOTOS, path, root)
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


class LocalizeInputs(NamedTuple):
    """The flags of `localize` that describe the footage.

    Attributes:
        fisheye: Whether `distortion`, or the one that is to be found, is a fisheye's.
        show: Two frames of whose matches a picture is wanted.
    """

    source: Path
    selection: FrameSelection = FrameSelection()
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
        reading = ReadOptions(self.selection, frames_folder, self.mask, self._amend)
        return sources.open_scenes([_locate(self.source)], reading)[0]


_NAMED = 20  # Unreadable images.


def _fingerprint(view: View) -> str | InputError:
    try:
        view.read_image()
    except images.UnreadableImageError as error:
        return error
    return hashlib.sha256(view.files[0].read_bytes()).hexdigest()


def _fingerprints(views: list[View]) -> list[str]:
    with host.thread_pool() as pool:
        done = pool.map(_fingerprint, views)
        results = list(
            messages.progress_bar("check", "image", iterable=done, total=len(views), delay=3)
        )
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        more = [f"and {len(errors) - _NAMED} more"] * (len(errors) > _NAMED)
        raise InputError("\n".join([*errors[:_NAMED], *more]))
    return [str(result) for result in results]


def _read_mask(path: Path) -> np.ndarray:
    if not (mask := images.read_mask(path)).any():
        raise InputError(f"{path}: is all black, and black is what a mask hides")
    _log.info(f"The mask hides {1 - mask.mean():.0%} of each image")
    return mask


def match_images(scene: Scene, settings: ImageSettings, mask_file: Path | None) -> list[MatchImage]:
    mask = _read_mask(mask_file) if mask_file else None
    of_mask = "" if mask is None else hashlib.sha256(mask.tobytes()).hexdigest()
    fingerprints, made = _fingerprints(scene.views), []
    first_size = images.read_size(scene.views[0].files[0])
    for view, fingerprint in zip(scene.views, fingerprints, strict=True):
        path = view.files[0]
        size, (focal, turns) = images.read_size(path), images.read_exif(path)
        lens = Lens.centred(size, focal, scene.video.pixel_aspect if scene.video else 1)
        lens = lens._replace(distortion=view.distortion)
        if view.camera:
            if size != first_size and view.camera == scene.views[0].camera:
                raise InputError(
                    f"{path}: is {size[1]}x{size[0]} and {scene.views[0].name} is "
                    f"{first_size[1]}x{first_size[0]}, so one set of intrinsics cannot fit both"
                )
            lens = Lens(checked_camera(list(view.camera), size), size, view.distortion)
        if mask is not None and mask.shape != size:
            raise InputError(
                f"{mask_file}: is {mask.shape[1]}x{mask.shape[0]}, and {view.name} is stored as "
                f"{size[1]}x{size[0]}"
            )
        turns = turns if settings.quarter_turns is None else settings.quarter_turns
        key = files.digest([view.name, fingerprint, of_mask])
        made.append(
            MatchImage.of(
                key, view.read_image, lens, mask, turns, settings.crop, settings.longest_side
            )
        )
    return made
