"""The input of `localize`: opening the footage as a scene, and preparing its frames."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from croco_jax.data import sources
from croco_jax.data.readers import captures, manifest, nerfstudio, photos
from croco_jax.data.scene import FrameSelection, ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import images, tables, trajectories, video
from croco_jax.geometry.cameras import Camera, Distortion, Lens, checked_camera
from croco_jax.localization.settings import ImageSettings
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils import files, host, messages

_log = logging.getLogger(__name__)

_LAYOUTS = (sources.CHALLENGE, sources.KITTI, sources.RGBD, sources.NERFSTUDIO, sources.VIDEO)
_MAX_ERRORS_LISTED = 20


def _locate(path: Path) -> sources.SceneLocation:
    """Recognises the layout of the source. A folder in no other layout is a folder of photos."""
    if sources.names_manifest(path):
        listed = manifest.read_named(str(path))
        assert listed
        return sources.listed_scene(listed.without("depth").single_images())
    if not (path := nerfstudio.project_folder(path)).exists():
        raise InputError(f"{path}: no such file or folder")
    entries, root = (files.list_folder(path), path) if path.is_dir() else ([], path.parent)
    location = sources.recognize(path, entries, root, _LAYOUTS)
    if not location and not path.is_dir():
        raise InputError(f"{path}: is no folder, video ({' '.join(video.SUFFIXES)}) or CSV file")
    if not location or (
        not location.layout.from_plugin and captures.is_unposed_seven_scenes(entries)
    ):
        return sources.SceneLocation(sources.PHOTOS, path, root)
    return location


def _with_ground_truth(scene: Scene, path: Path) -> Scene:
    """Adds the poses of a KITTI or TUM trajectory, whose rows have 12 or 8 values."""
    lengths = [len(row.fields) for row in tables.read_fields(path)]
    if lengths.count(8) <= lengths.count(12):
        return scene.with_kitti_poses(path)
    times = scene.times or [view.index for view in scene.views]
    poses = trajectories.read_tum_poses(path, np.array(times, float))
    if all(pose is None for pose in poses):
        raise InputError(f"{path}: has no pose at the time of any frame; give their --times")
    return scene.with_each("cam_from_world", poses)


def _with_camera(scene: Scene, camera: Camera, distortion: Distortion) -> Scene:
    """Gives every frame the user's camera, rotated if need be to suit the frames as they are read.

    The intrinsics may describe the stored or the upright image. The principal point tells which.
    """
    path = scene.views[0].files[0]
    try:
        size, quarter_turns = images.read_size(path), images.read_exif(path)[1]
        applied = scene.video.quarter_turns if scene.video else images.read_decoder_turns(path)
    except images.UnreadableImageError:  # `prepare_images` names all such images.
        return scene.with_camera(camera, distortion)
    swapped = size[::-1]
    if applied:  # Videos and HEIC photos are read upright.
        quarter_turns = applied
        if quarter_turns == 2 or not camera.fits_rotated(swapped):
            camera = camera.rotated(quarter_turns, swapped if quarter_turns % 2 else size)
            distortion = distortion.rotated(quarter_turns)
    elif quarter_turns % 2 and camera.fits_rotated(size):  # Photos are read as stored.
        camera = camera.rotated(-quarter_turns, swapped)
        distortion = distortion.rotated(-quarter_turns)
    return scene.with_camera(checked_camera(list(camera), size), distortion)


class LocalizeInputs(NamedTuple):
    """The flags of `localize` that describe the footage.

    Attributes:
        source: A folder of photos, a video, a capture, a manifest or the challenge's CSV.
        selection: The frames to use.
        intrinsics: fx, fy, cx and cy in pixels, which replace any that the source has.
        distortion: OpenCV's distortion terms.
        fisheye: Whether the given or estimated distortion is that of a fisheye.
        times: A file of timestamps.
        truth: A file of ground-truth poses, in KITTI's or TUM's format.
        mask: An image that is black where the frames are to be ignored.
        show: The names or numbers of the two frames whose matches are visualised.
        undistort: Whether to write undistorted images, and their model.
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
    undistort: bool = False

    def _require_two_frames(self, scene: Scene) -> None:
        if not scene.consecutive():
            total = len(scene.listed or scene.views)
            selected = f"{len(scene.views)} of its " if total > len(scene.views) else ""
            message = f"{self.source}: gives {selected}{total} frames, and a motion needs two"
            if self.source.is_dir() and not selected:
                message += f". Photos ({' '.join(photos.SUFFIXES)}) must lie in the folder itself"
                message += f". {manifest.advice(self.source)}"
            raise InputError(message)

    def _apply_flags(self, scene: Scene) -> Scene:
        """Adds the user's camera, timestamps and ground truth to a scene, before it is checked."""
        self._require_two_frames(scene)
        first = scene.views[0]
        if self.distortion and not (self.intrinsics or first.camera):
            raise InputError("--distortion: needs --intrinsics, to which it refers")
        if self.fisheye and len(self.distortion or ()) > 4:
            raise InputError("--distortion: a fisheye has the four terms k1,k2,k3,k4")
        distortion = Distortion(self.distortion or (), self.fisheye)
        if self.intrinsics:
            scene = _with_camera(scene, Camera(*self.intrinsics), distortion)
        elif self.distortion or (self.fisheye and not first.distortion.fisheye):
            scene = scene.with_each("distortion", [distortion] * len(scene.views))
        if not scene.metric:  # Another reconstruction's poses are no ground truth.
            unposed = scene.with_each("cam_from_world", [None] * len(scene.views))
            scene = dataclasses.replace(unposed, metric=True)
        scene = scene.with_times(self.times) if self.times else scene
        return _with_ground_truth(scene, self.truth) if self.truth else scene

    def open(self, frames_folder: Path) -> Scene:
        """Opens and validates the footage. A video's frames are first saved in `frames_folder`."""
        options = ReadOptions(self.selection, frames_folder, self.mask, self._apply_flags)
        return sources.open_scenes([_locate(self.source)], options)[0]


def _fingerprint(view: View) -> str | InputError:
    """Returns the hash of a frame's file, or the error that decoding it raised."""
    try:
        view.read_image()
    except images.UnreadableImageError as error:
        return error
    return hashlib.sha256(view.files[0].read_bytes()).hexdigest()


def _fingerprints(views: list[View]) -> list[str]:
    """Returns the hash of each frame's file, or raises one error for all unreadable files."""
    with host.thread_pool() as pool:
        hashes = pool.map(_fingerprint, views)
        results = list(
            messages.progress_bar("check", "image", iterable=hashes, total=len(views), delay=3)
        )
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        lines = errors[:_MAX_ERRORS_LISTED]
        if len(errors) > len(lines):
            lines.append(f"and {len(errors) - len(lines)} more")
        raise InputError("\n".join(lines))
    return [str(result) for result in results]


def _read_mask(path: Path) -> np.ndarray:
    if not (mask := images.read_mask(path)).any():
        raise InputError(f"{path}: is all black, and black is what a mask hides")
    _log.info(f"The mask hides {1 - mask.mean():.0%} of each image")
    return mask


def prepare_images(
    scene: Scene, settings: ImageSettings, mask_file: Path | None
) -> list[MatchImage]:
    """Checks that every frame can be read, and prepares it for matching.

    Args:
        scene: The frames. One without intrinsics gets an initial lens from EXIF, or a guess.
        settings: How each is rotated, cropped and shrunk.
        mask_file: An image of the frames' stored size, which is black where nothing is matched.
    """
    mask = _read_mask(mask_file) if mask_file else None
    mask_hash = "" if mask is None else hashlib.sha256(mask.tobytes()).hexdigest()
    fingerprints, prepared = _fingerprints(scene.views), []
    first_size = images.read_size(scene.views[0].files[0])
    for view, fingerprint in zip(scene.views, fingerprints, strict=True):
        path = view.files[0]
        size, (focal, quarter_turns) = images.read_size(path), images.read_exif(path)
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
        if settings.quarter_turns is not None:
            quarter_turns = settings.quarter_turns
        key = files.digest([view.name, fingerprint, mask_hash])
        prepared.append(
            MatchImage.of(
                key,
                view.read_image,
                lens,
                mask,
                quarter_turns,
                settings.crop,
                settings.longest_side,
            )
        )
    return prepared
