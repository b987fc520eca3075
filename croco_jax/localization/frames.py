"""Checking every image, and making of each the picture that is matched."""

import hashlib
import logging
from pathlib import Path

import numpy as np

from croco_jax import files, messages, pools
from croco_jax.data.scene import Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Lens, checked_camera
from croco_jax.localization.settings import PictureSettings
from croco_jax.matching.pictures import Picture

_log = logging.getLogger(__name__)

_NAMED = 20  # Unreadable images.


def _fingerprint(view: View) -> str | InputError:
    try:
        view.read_image()
    except images.UnreadableImageError as error:
        return error
    return hashlib.sha256(view.files[0].read_bytes()).hexdigest()


def _fingerprints(views: list[View]) -> list[str]:
    with pools.thread_pool() as pool:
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


def pictures(scene: Scene, settings: PictureSettings, mask_file: Path | None) -> list[Picture]:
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
            Picture.of(
                key, view.read_image, lens, mask, turns, settings.crop, settings.longest_side
            )
        )
    return made
