"""Trajectories in the formats of TUM and of KITTI."""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from croco_jax.errors import InputError
from croco_jax.formats.tables import read_rows
from croco_jax.geometry.rigid import Pose, is_rigid, pose


def read_tum_poses(path: Path, times: np.ndarray, max_gap: float = 0.1) -> list[Pose | None]:
    """`cam_from_world` at `times`, interpolated.

    None before and after the trajectory, and inside gaps longer than `max_gap` seconds, where
    the tracker was lost.
    """
    if re.search(r"(?i)q_?(rs_)?w.*q_?(rs_)?x", path.read_bytes()[:1000].decode(errors="replace")):
        raise InputError(f"{path}: has qw before qx; the TUM format has qx qy qz qw")
    samples = []
    for row in read_rows(path, 8, "timestamp tx ty tz qx qy qz qw"):
        values = row.numbers(8)
        if not np.isfinite(values).all() or not any(values[4:]):
            continue
        if abs(np.linalg.norm(values[4:]) - 1) > 0.05:
            raise InputError(f"{row.place}: the last four values are no unit quaternion")
        samples.append(values)
    table = np.reshape(samples, (-1, 8))
    stamps, first_of_each = np.unique(table[:, 0], return_index=True)
    if len(stamps) < 2:
        raise InputError(f"{path}: has fewer than two finite poses")
    table = table[first_of_each]

    inside = times.clip(stamps[0], stamps[-1])
    after = np.searchsorted(stamps, inside).clip(1, len(stamps) - 1)
    since, until = times - stamps[after - 1], stamps[after] - times
    on_a_sample = np.minimum(np.abs(since), np.abs(until)) < 0.02
    known = on_a_sample | ((times == inside) & (since + until <= max_gap))
    rotations = Slerp(stamps, Rotation.from_quat(table[:, 4:]))(inside).as_matrix()
    positions = np.stack([np.interp(inside, stamps, axis) for axis in table[:, 1:4].T], axis=-1)
    poses = np.linalg.inv(pose(rotations, positions))
    return [matrix if ok else None for matrix, ok in zip(poses, known, strict=True)]


def read_kitti_poses(path: Path) -> Pose:
    """`cam_from_world`, from rows that are 3x4 camera-to-world matrices."""
    poses = []
    for row in read_rows(path, 12, "a 3x4 camera-to-world matrix"):
        poses.append(np.reshape([*row.numbers(12), 0, 0, 0, 1], (4, 4)))
        if not (np.isfinite(poses[-1]).all() and is_rigid(poses[-1])):
            raise InputError(f"{row.place}: is not a rotation with the position beside it")
    return np.linalg.inv(poses)


def encode_tum(times: list[float], world_from_cam: Pose, remark: str) -> str:
    quaternions = Rotation.from_matrix(world_from_cam[:, :3, :3]).as_quat(canonical=True)
    table = np.hstack([world_from_cam[:, :3, 3], quaternions])
    rows = (
        f"{time:.6f} {' '.join(f'{value:.9f}' for value in row)}\n"
        for time, row in zip(times, table, strict=True)
    )
    return f"# {remark}\n# timestamp tx ty tz qx qy qz qw\n{''.join(rows)}"
