"""The reconstruction for other tools: a point cloud with its picture, and nerfstudio's file.

nerfstudio's cameras have y up and z backward, and the first pixel's centre at (0.5, 0.5). It reads
an image as stored, whatever its EXIF orientation, as we do.
"""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from croco_jax.data.readers import nerfstudio
from croco_jax.data.scene import evenly_spaced
from croco_jax.formats import images, point_clouds
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.view_graph import ViewGraph
from croco_jax.matching.matcher import MatchImage

_log = logging.getLogger(__name__)

POINTS, TRANSFORMS, MASKS = "points", nerfstudio.FILE, "masks"
FILES = f"{POINTS}.ply", f"{POINTS}.png", TRANSFORMS

_POINTS_PER_PAIR = 300
_MIN_TRIANGULATION_ANGLE = np.radians(1.5)  # As in COLMAP.
_MAX_FIT_ERROR = 0.5  # Pixels. A distortion that nerfstudio's model fits worse gets a warning.


def triangulate_pairs(
    stretch: Reconstruction, graph: ViewGraph, match_images: Sequence[MatchImage]
) -> Reconstruction:
    """Gives points to a `stretch` that has none, from the matches of its consecutive frames."""
    poses, points, colors, pairs, keypoints = stretch.cam_from_world, [], [], [], []
    for pair in ((frame, frame + 1) for frame in poses):
        if pair[1] not in poses or pair not in graph or graph[pair].stationary:
            continue
        matches = np.reshape(
            evenly_spaced(list(graph[pair].points()), _POINTS_PER_PAIR), (-1, 2, 2)
        )
        seen = [stretch.lenses[frame].undistort(matches[:, n]).T for n, frame in enumerate(pair)]
        homogeneous = cv2.triangulatePoints(*(poses[frame][:3] for frame in pair), *seen)
        with np.errstate(divide="ignore", invalid="ignore"):
            found = (homogeneous[:3] / homogeneous[3]).T
            a, b = (found - stretch.centre(frame) for frame in pair)
            angles = np.arctan2(np.linalg.norm(np.cross(a, b), axis=-1), np.sum(a * b, axis=-1))
        kept, image = angles > _MIN_TRIANGULATION_ANGLE, match_images[pair[0]]
        x, y = image.to_image(matches[kept, 0]).round().astype(int).T
        colors.append(image.read()[y.clip(0, image.size[0] - 1), x.clip(0, image.size[1] - 1)])
        points.append(found[kept])
        keypoints.append(matches[kept])
        pairs += [pair] * kept.sum()
    if not pairs:
        return stretch
    frames = np.array(pairs, np.int32).ravel()
    order = np.argsort(frames, kind="stable")
    triangulated = dataclasses.replace(
        stretch,
        points=np.concatenate(points),
        colors=np.concatenate(colors),
        observed_frames=frames[order],
        observed_points=(order // 2).astype(np.int32),
        keypoints=np.concatenate(keypoints).reshape(-1, 2)[order],
    )
    return triangulated.with_observations(np.isfinite(triangulated.reprojection_errors()))


def cloud_files(
    stem: str, points: np.ndarray, colors: np.ndarray, stretch: Reconstruction, first: MatchImage
) -> dict[str, bytes]:
    """Returns a cloud as a PLY file, and as a picture with the cameras, by file name.

    Args:
        stem: The name of both files.
        points: The [n, 3] positions.
        colors: Their RGB colours.
        stretch: The cameras.
        first: The first frame as it was matched, which tells which way is down.
    """
    down = np.linalg.inv(first.from_stored)[:, 1]
    picture = point_clouds.side_view(
        points,
        colors,
        np.linalg.inv(list(stretch.cam_from_world.values())),
        [stretch.lenses[frame] for frame in stretch.cam_from_world],
        down=(down / np.linalg.norm(down)).tolist(),
    )
    return {
        f"{stem}.ply": point_clouds.encode_ply(points, colors),
        f"{stem}.png": images.encode_png(picture),
    }


def _fitted_distortion(lens: Lens, fisheye: bool) -> tuple[dict[str, float], float]:
    """Fits the terms of nerfstudio's model to a lens, and returns the largest error in pixels."""
    pixels = np.indices((25, 25)).reshape(2, -1).T / 24 * np.subtract(lens.size[::-1], 1)
    ideal, distorted = lens.undistort(pixels), (pixels - lens.camera[2:]) / lens.camera[:2]
    known = np.isfinite(ideal).all(axis=-1)
    ideal, distorted = ideal[known], distorted[known]
    if fisheye:
        radii = np.linalg.norm(ideal, axis=-1, keepdims=True).clip(1e-12)
        ideal = ideal * np.arctan(radii) / radii
    (x, y), squared = ideal.T, np.sum(ideal**2, axis=-1)
    effects = {f"k{n}": ideal * squared[:, None] ** n for n in range(1, 5 if fisheye else 4)}
    if not fisheye:
        effects["p1"] = np.stack([2 * x * y, squared + 2 * y**2], axis=-1)
        effects["p2"] = np.stack([squared + 2 * x**2, 2 * x * y], axis=-1)
    system, shifts = (
        np.stack([e.ravel() for e in effects.values()], -1),
        (distorted - ideal).ravel(),
    )
    terms = np.linalg.lstsq(system, shifts)[0]
    error = np.abs(system @ terms - shifts).max() * lens.camera.fx
    return dict(zip(effects, terms.tolist(), strict=True)), float(error)


def _intrinsics(lens: Lens, fisheye: bool) -> dict[str, Any]:
    """Returns nerfstudio's keys for a lens, under the project's one camera model."""
    names = ("k1", "k2", "k3", "k4") if fisheye else ("k1", "k2", "p1", "p2", "k3")
    terms = dict.fromkeys(names, 0.0) | dict(zip(names, lens.distortion.terms, strict=False))
    # Its k4 is a fourth term of the polynomial, and not the first of OpenCV's denominator.
    if lens.distortion.fisheye != fisheye or any(lens.distortion.terms[len(names) :]):
        terms, error = _fitted_distortion(lens, fisheye)
        if error > _MAX_FIT_ERROR:
            _log.warning(
                f"{TRANSFORMS}: nerfstudio's camera model misses this lens by up to {error:.1f} "
                "pixels; --undistort gives images that need none"
            )
    (fx, fy, cx, cy), (height, width) = lens.camera, lens.size
    return {"w": width, "h": height, "fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5} | terms


def _matched_part(image: MatchImage) -> np.ndarray:
    """Returns the stored image's mask, which is False under `--mask` and outside `picture.crop`."""
    corners = image.to_stored(np.array([[0, 0], image.size[::-1]]) - 0.5) + 0.5
    (left, top), (right, bottom) = np.sort(corners, axis=0).round().astype(int)
    kept = np.zeros(image.lens.size, bool)
    kept[top:bottom, left:right] = True
    return kept if image.mask is None else kept & image.mask


def _masks(match_images: Mapping[int, MatchImage]) -> tuple[dict[int, str], dict[str, bytes]]:
    """Returns the name of each frame's mask and the distinct files, unless nothing is hidden."""
    layouts = {n: (i.lens.size, i.from_stored.tobytes()) for n, i in match_images.items()}
    examples = {layout: match_images[frame] for frame, layout in layouts.items()}
    if all(_matched_part(image).all() for image in examples.values()):
        return {}, {}
    names = {layout: f"{MASKS}/{n}.png" for n, layout in enumerate(examples)}
    return {frame: names[layout] for frame, layout in layouts.items()}, {
        names[layout]: images.encode_png(_matched_part(image) * np.uint8(255))
        for layout, image in examples.items()
    }


def nerfstudio_files(
    stretch: Reconstruction, paths: Sequence[str], match_images: Sequence[MatchImage]
) -> dict[str, bytes]:
    """Returns `transforms.json` and any masks that it names, by their paths.

    Args:
        stretch: The posed frames.
        paths: The image file of every frame of the sequence, from the output folder.
        match_images: Every frame as it was matched.
    """
    fisheye = any(lens.distortion.fisheye for lens in stretch.lenses.values())
    intrinsics = {lens: _intrinsics(lens, fisheye) for lens in set(stretch.lenses.values())}
    # A key at the top would override that of every frame.
    shared = next(iter(intrinsics.values())) if len(intrinsics) == 1 else {}
    mask_names, contents = _masks({frame: match_images[frame] for frame in stretch.cam_from_world})
    frames = [
        {
            "file_path": paths[frame],
            **({"mask_path": mask_names[frame]} if mask_names else {}),
            **({} if shared else intrinsics[stretch.lenses[frame]]),
            "transform_matrix": (np.linalg.inv(pose) @ rigid.FLIP_YZ).tolist(),
        }
        for frame, pose in stretch.cam_from_world.items()
    ]
    project = {
        "camera_model": "OPENCV_FISHEYE" if fisheye else "OPENCV",
        **shared,
        "ply_file_path": f"{POINTS}.ply",
        "frames": frames,
    }
    return contents | {TRANSFORMS: (json.dumps(project, indent=2) + "\n").encode()}
