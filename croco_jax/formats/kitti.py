"""KITTI raw's calibration files and LiDAR scans."""

from pathlib import Path

import numpy as np

from croco_jax.errors import InputError
from croco_jax.formats import tables

_MAX_SIDE = 8192


def read_calibration(path: Path, **shapes: tuple[int, ...]) -> list[np.ndarray]:
    """Reads arrays from a file with rows of the form `key: numbers`.

    Args:
        path: The calibration file.
        **shapes: The keys to read, each with the shape of its array.

    Returns:
        The arrays, in the order of the keywords.
    """
    rows = {}
    for place, line in tables.read_lines(path):
        key, _, rest = line.partition(":")
        if line.startswith('"'):  # A spreadsheet has quoted the key, colon included.
            rest = rest.removeprefix('"')
        rows[key.strip('" \t').lower()] = tables.Row(
            place, tables.split_fields(rest.strip(" \t,;"))
        )
    arrays = []
    for key, shape in shapes.items():
        row = rows.get(key.lower())
        if row is None or len(row.fields) != np.prod(shape):
            raise InputError(f"{path}: needs a row '{key}:' of {np.prod(shape)} numbers")
        arrays.append(np.reshape(row.numbers(len(row.fields)), shape))
        if not np.isfinite(arrays[-1]).all():
            raise InputError(f"{row.place}: has a number that is not finite")
    return arrays


def lidar_depth(scan: Path, cam_to_cam: Path, velo_to_cam: Path, camera: int) -> np.ndarray:
    """Projects a LiDAR scan into a rectified camera, for the Eigen protocol's ground truth.

    The protocol's original code was MATLAB's, so it subtracts 1 from the pixel coordinates.

    Args:
        scan: The Velodyne .bin file.
        cam_to_cam: The path of calib_cam_to_cam.txt.
        velo_to_cam: The path of calib_velo_to_cam.txt.
        camera: KITTI's number of the camera: 2 is the left colour camera, and 3 the right.

    Returns:
        For each pixel [h, w], the nearest point's forward coordinate in the scanner's frame, in
        metres. It is NaN where no point falls.
    """
    keys = {f"S_rect_0{camera}": (2,), "R_rect_00": (3, 3), f"P_rect_0{camera}": (3, 4)}
    size, rectify, projection = read_calibration(cam_to_cam, **keys)
    if not ((size >= 1) & (size <= _MAX_SIDE)).all():
        raise InputError(f"{cam_to_cam}: S_rect_0{camera} is no image size up to {_MAX_SIDE}")
    rotation, translation = read_calibration(velo_to_cam, R=(3, 3), T=(3,))
    content = scan.read_bytes()
    if not content or len(content) % 16:
        raise InputError(f"{scan}: is cut short, or no LiDAR scan")
    points = np.frombuffer(content, "<f4").reshape(-1, 4)[:, :3]
    points = points[points[:, 0] >= 0]
    projected = (points @ rotation.T + translation) @ rectify.T @ projection[:, :3].T + projection[
        :, 3
    ]
    pixels = np.round(projected[:, :2] / projected[:, 2:]) - 1
    inside = ((pixels >= 0) & (pixels < size)).all(axis=-1)
    depth = np.full(size[::-1].astype(int), np.nan, np.float32)
    np.fmin.at(depth, tuple(pixels[inside].astype(int).T[::-1]), points[inside, 0])
    return depth
