"""`--undistort`: pinhole images with their COLMAP model, as Gaussian splatting reads them.

Its loader ignores the principal point, so that must be central. Some of its versions find an image
by its base name alone, cut that at the first dot, and read only ASCII.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from croco_jax.data.scene import View
from croco_jax.formats import colmap_files, images, point_clouds
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.utils import files, host, messages
from croco_jax.utils.stage import Stage

FOLDER = "undistorted"
_MAX_TANGENT = np.tan(np.radians(60))  # A wider pinhole image would be mostly its stretched rim.
_LOSSY = (".jpg", ".jpeg", *images.HEIF_SUFFIXES)


def pinhole(lens: Lens) -> Lens:
    """Returns the largest centred pinhole image inside `lens`'s, at the same focal lengths."""
    along, last = np.linspace(0, 1, 65), np.subtract(lens.size[::-1], 1)
    sides = []
    for axis in (0, 1):
        edges = np.stack([np.repeat([0, 1], len(along)), np.tile(along, 2)], axis=-1)
        tangents = np.abs(lens.undistort(np.roll(edges, axis, axis=-1) * last)[:, axis])
        half = np.nanmin([*tangents, _MAX_TANGENT if lens.distortion.fisheye else np.inf])
        sides.append(int(2 * half * lens.camera[axis] + 1.01))
    width, height = sides
    return Lens(Camera(*lens.camera[:2], (width - 1) / 2, (height - 1) / 2), (height, width))


@functools.lru_cache(2)
def _source_pixels(lens: Lens) -> Sequence[np.ndarray]:
    """Returns the x and the y in `lens`'s image of each pixel of its `pinhole` image."""
    new, fisheye = pinhole(lens), lens.distortion.fisheye
    terms = np.array([*lens.distortion.terms, *[0.0] * 8][: 4 if fisheye else 8])
    make_maps = cv2.fisheye.initUndistortRectifyMap if fisheye else cv2.initUndistortRectifyMap
    size = new.size[::-1]
    return make_maps(lens.camera.matrix, terms, np.eye(3), new.camera.matrix, size, cv2.CV_32FC1)


def _file_names(views: Mapping[int, View]) -> dict[int, str]:
    """Returns each frame's own file name or, if any would confuse the loader, its position."""
    stems = {frame: view.files[0].stem for frame, view in views.items()}
    distinct = {stem.partition(".")[0].lower() for stem in stems.values()}
    if len(distinct) < len(stems) or not all(
        s.isascii() and s.isprintable() for s in stems.values()
    ):
        stems = {frame: f"{frame:06d}" for frame in views}
    return {
        frame: stems[frame] + (".jpg" if view.files[0].suffix.lower() in _LOSSY else ".png")
        for frame, view in views.items()
    }


def _undistorted(stretch: Reconstruction) -> Reconstruction:
    """Gives the frames their `pinhole` lenses, and drops the observations outside those."""
    pinholes = {lens: pinhole(lens) for lens in set(stretch.lenses.values())}
    keypoints, inside = stretch.keypoints.copy(), np.zeros(len(stretch.keypoints), bool)
    for frame, lens in stretch.lenses.items():
        rows, camera = stretch.rows(frame), pinholes[lens].camera
        offsets = lens.undistort(keypoints[rows]) * camera[:2]
        keypoints[rows] = offsets + camera[2:]
        inside[rows] = (np.abs(offsets) < np.add(camera[2:], 0.5)).all(axis=-1)
    lenses = {frame: pinholes[lens] for frame, lens in stretch.lenses.items()}
    return dataclasses.replace(stretch, lenses=lenses, keypoints=keypoints).with_observations(
        inside
    )


def undistorted_files(
    stretch: Reconstruction, views: Sequence[View], keys: Sequence[str], stage: Stage
) -> dict[str, bytes | Path]:
    """Returns the files of `undistorted/`, by their paths in the output folder.

    Args:
        stretch: The posed frames and their points.
        views: Every frame of the sequence.
        keys: The hash of each one's pixels.
        stage: Holds the files until they are published. Its signature must cover the lenses.
    """
    names = _file_names({frame: views[frame] for frame in stretch.cam_from_world})

    def undistort(frame: int) -> Path:
        def write(folder: Path) -> None:
            x, y = _source_pixels(stretch.lenses[frame])
            pixels = sampling.sample_at(views[frame].read_image(), x, y, "cubic")
            encode = images.encode_jpeg if names[frame].endswith(".jpg") else images.encode_png
            files.write_atomically(folder / names[frame], encode(pixels))

        return (
            stage.subfolder(files.digest([keys[frame], stretch.lenses[frame], names[frame]]), write)
            / names[frame]
        )

    with host.thread_pool() as pool:
        paths = messages.progress_bar(
            "undistort", "image", iterable=pool.map(undistort, names), total=len(names), delay=3
        )
        contents: dict[str, bytes | Path] = {f"{FOLDER}/images/{path.name}": path for path in paths}

    undistorted = _undistorted(stretch)
    model = undistorted.to_colmap([names.get(frame, "") for frame in range(len(views))])
    for frame, lens in undistorted.lenses.items():
        camera, (fx, fy, cx, cy) = model.camera(model.image(frame + 1).camera_id), lens.camera
        camera.model = pycolmap.CameraModelId.PINHOLE
        camera.params = [fx, fy, cx + 0.5, cy + 0.5]
    sparse = colmap_files.encode_model(model)
    # The loader would make this copy of the points itself, and keep it after a second run of ours.
    sparse["points3D.ply"] = point_clouds.encode_ply(
        undistorted.points, undistorted.colors, normals=True
    )
    return contents | {f"{FOLDER}/sparse/0/{name}": content for name, content in sparse.items()}
