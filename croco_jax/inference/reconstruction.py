"""The files of a reconstruction from one or two photos: its cloud, cameras and COLMAP project."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from croco_jax.formats import colmap_files, images, point_clouds
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.tasks import clouds
from croco_jax.utils import files

FORMAT = 1  # Of `cameras.json`.
_IMAGE_NAMES = ("first.jpg", "second.jpg")
SECOND_IMAGE = f"colmap/images/{_IMAGE_NAMES[1]}"
# Points of each view. A phone's photo has 60 times as many pixels as the network has seen.
_MAX_CLOUD_POINTS, _MAX_COLMAP_POINTS = 2**19, 2**14


def encode(
    results: Mapping[str, np.ndarray], photos: Sequence[Path], views: Sequence[images.Image]
) -> dict[str, bytes]:
    """Returns the content of each file, by its path in the output folder.

    Args:
        results: The points and cameras, as `tasks.clouds` describes them, and "metric".
        photos: The input files.
        views: Their upright images.
    """
    poses, lenses = clouds.cameras_of(results)
    cameras = [
        {
            "photo": files.printable(str(photo)),
            "height": lens.size[0],
            "width": lens.size[1],
            **lens.camera._asdict(),
            "cam_from_world": pose.tolist(),
        }
        for photo, lens, pose in zip(photos, lenses, poses, strict=False)
    ]
    unit = "metres" if results["metric"] else "unknown"
    record = {"format": FORMAT, "unit": unit, "cameras": cameras}
    model = _colmap_model(clouds.cloud_of(results, views, _MAX_COLMAP_POINTS), poses, lenses)
    return {
        "points.ply": point_clouds.encode_ply(*clouds.cloud_of(results, views, _MAX_CLOUD_POINTS)),
        "cameras.json": json.dumps(record, indent=2).encode(),
        **{f"colmap/sparse/0/{name}": content for name, content in model.items()},
        # COLMAP ignores the EXIF orientation, so it needs upright copies.
        **{
            f"colmap/images/{name}": images.encode_jpeg(view)
            for name, view in zip(_IMAGE_NAMES, views, strict=False)
        },
    }


def _colmap_model(
    cloud: clouds.Cloud, cam_from_worlds: rigid.Pose, lenses: Sequence[Lens]
) -> dict[str, bytes]:
    """Returns the files of a model in which each point is observed wherever it is in view."""
    import pycolmap

    colmap_files.configure_logging()
    model, tracks = pycolmap.Reconstruction(), [pycolmap.Track() for _ in cloud.points]
    for number, (pose, lens) in enumerate(zip(cam_from_worlds, lenses, strict=True), 1):
        (height, width), (fx, fy, cx, cy) = lens.size, lens.camera
        values = [fx, fy, cx + 0.5, cy + 0.5]
        model.add_camera_with_trivial_rig(
            pycolmap.Camera(
                camera_id=number, model="PINHOLE", width=width, height=height, params=values
            )
        )
        pixels = lens.camera.project(rigid.transform(pose, cloud.points)) + 0.5
        in_view = np.flatnonzero(((pixels >= 0) & (pixels < (width, height))).all(axis=-1))
        image = pycolmap.Image(_IMAGE_NAMES[number - 1], pixels[in_view], number, number)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose[:3]))
        for keypoint, point in enumerate(in_view.tolist()):
            tracks[point].add_element(number, keypoint)
    for point, track, color in zip(cloud.points, tracks, cloud.colors, strict=True):
        if track.length():
            model.add_point3D(point, track, color)
    return colmap_files.encode_model(model)
