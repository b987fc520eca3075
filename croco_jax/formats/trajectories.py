"""Camera trajectories in the formats of TUM, KITTI and the AISG-SLA localisation challenge.

All three store camera-to-world poses, which the readers invert to `cam_from_world`. The challenge's
tables are in metres and degrees, with R = Rz(yaw) Ry(pitch) Rx(roll).
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from croco_jax.errors import InputError
from croco_jax.formats import tables, timestamps
from croco_jax.geometry.rigid import Pose, is_rigid, pose

_KEY_COLUMNS = ("Filename", "TrajectoryId", "Timestamp")
_POSE_COLUMNS = ("Easting", "Northing", "Height", "Roll", "Pitch", "Yaw")
_BLANKS = ("", "NA", "N/A", "#N/A", "NULL", "NONE")


def read_tum_poses(path: Path, times: np.ndarray, max_gap: float = 0.1) -> list[Pose | None]:
    """Reads a TUM trajectory and interpolates it at the given timestamps.

    Args:
        path: A file with rows of `timestamp tx ty tz qx qy qz qw`.
        times: The timestamps to interpolate at, in seconds.
        max_gap: The longest gap to interpolate across, in seconds. In longer ones, tracking was
            lost.

    Returns:
        `cam_from_world` at each timestamp. It is None outside the trajectory and inside long gaps,
        except within 0.02 s of a stored pose.
    """
    if re.search(r"(?i)q_?(rs_)?w.*q_?(rs_)?x", path.read_bytes()[:1000].decode(errors="replace")):
        raise InputError(f"{path}: has qw before qx; the TUM format has qx qy qz qw")
    samples = []
    for row in tables.read_rows(path, 8, "timestamp tx ty tz qx qy qz qw"):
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
    """Reads rows of 3x4 camera-to-world matrices, and returns `cam_from_world` [n, 4, 4]."""
    poses = []
    for row in tables.read_rows(path, 12, "a 3x4 camera-to-world matrix"):
        poses.append(np.reshape([*row.numbers(12), 0, 0, 0, 1], (4, 4)))
        if not (np.isfinite(poses[-1]).all() and is_rigid(poses[-1])):
            raise InputError(f"{row.place}: is not a rotation with the position beside it")
    return np.linalg.inv(poses)


def encode_tum(times: list[float], world_from_cam: Pose, comment: str) -> str:
    """Returns the text of a TUM trajectory.

    Args:
        times: The timestamps, in seconds.
        world_from_cam: The pose [n, 4, 4] at each of them.
        comment: The text of the comment in the first line.
    """
    quaternions = Rotation.from_matrix(world_from_cam[:, :3, :3]).as_quat(canonical=True)
    table = np.hstack([world_from_cam[:, :3, 3], quaternions])
    rows = (
        f"{time:.6f} {' '.join(f'{value:.9f}' for value in row)}\n"
        for time, row in zip(times, table, strict=True)
    )
    return f"# {comment}\n# timestamp tx ty tz qx qy qz qw\n{''.join(rows)}"


class ChallengeRow(NamedTuple):
    """One image's row in a table of the challenge.

    Attributes:
        filename: The image's name.
        trajectory: The TrajectoryId cell, as written.
        timestamp: The Timestamp cell, as written.
        seconds: That timestamp in seconds.
        cam_from_world: The ground-truth pose, if the table has one.
    """

    filename: str
    trajectory: str
    timestamp: str
    seconds: float
    cam_from_world: Pose | None

    @property
    def drive(self) -> str:
        """Returns the trajectory's id without the ".0" that a spreadsheet may have added."""
        return re.sub(r"\.0*$", "", self.trajectory)


def read_challenge_table(path: Path) -> list[ChallengeRow]:
    """Reads the rows of a challenge table, in the file's order.

    A missing pose is None. So are all poses if the position never changes, as in the submission
    template.
    """
    rows = tables.read_cells(path)
    headings = [
        [re.sub(r"[\s_]|[(\[].*", "", cell.lower()) for cell in row.fields] for row in rows[:20]
    ]
    start = next((n for n, cells in enumerate(headings) if "filename" in cells), 0)
    column = {
        name: headings[start].index(name.lower())
        for name in _KEY_COLUMNS + _POSE_COLUMNS
        if name.lower() in headings[start]
    }
    if not column.keys() >= set(_KEY_COLUMNS) or not (rows := rows[start + 1 :]):
        raise InputError(f"{path}: needs the heading {','.join(_KEY_COLUMNS)}, and rows below it")

    if 0 < len(column.keys() & _POSE_COLUMNS) < len(_POSE_COLUMNS):
        raise InputError(f"{path}: has some of the columns {','.join(_POSE_COLUMNS)}, but not all")

    def cells(row: tables.Row, names: Sequence[str]) -> list[str]:
        indices = (column.get(name, len(row.fields)) for name in names)
        return [row.fields[n] if n < len(row.fields) else "" for n in indices]

    keys, values = [], []
    for row in rows:
        keys.append(cells(row, _KEY_COLUMNS))
        if len(row.fields) > len(headings[start]) or not all(keys[-1]):
            raise InputError(f"{row.place}: does not fit the heading")
        if not re.fullmatch(r"\w[\w .-]*", keys[-1][1]):
            raise InputError(f"{row.place}: '{keys[-1][1]}' is no name of a trajectory")
        values.append(
            tables.Row(
                row.place, ["nan" if c.upper() in _BLANKS else c for c in cells(row, _POSE_COLUMNS)]
            ).numbers(6)
        )
    seconds = timestamps.parse_seconds(
        [(row.place, key[2]) for row, key in zip(rows, keys, strict=True)]
    )
    table = np.array(values)
    if np.isfinite(table).any(axis=0).sum() == len(_POSE_COLUMNS) - 1:
        raise InputError(
            f"{path}: its column {_POSE_COLUMNS[np.isfinite(table).any(axis=0).argmin()]} is empty"
        )
    known = np.isfinite(table).all(axis=1)
    known &= len(np.unique(table[known, :3], axis=0)) > 1
    table[~known] = 0
    rotations = Rotation.from_euler("xyz", table[:, 3:], degrees=True).as_matrix()
    poses = np.linalg.inv(pose(rotations, table[:, :3]))
    return [
        ChallengeRow(key[0], key[1], key[2], float(time), matrix if ok else None)
        for key, time, matrix, ok in zip(keys, seconds, poses, known, strict=True)
    ]


def encode_submission(entries: Sequence[ChallengeRow], world_from_cam: Pose) -> bytes:
    """Returns the bytes of a submission CSV that gives `entries` the poses `world_from_cam`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gimbal lock")  # The angles give the rotation even so.
        angles = Rotation.from_matrix(world_from_cam[:, :3, :3]).as_euler("xyz", degrees=True)
    table = np.hstack([world_from_cam[:, :3, 3], angles]).round(9).tolist()
    rows = (
        [tables.escape_formula(entry.filename), entry.trajectory, entry.timestamp, *values]
        for entry, values in zip(entries, table, strict=True)
    )
    return tables.encode_csv([_KEY_COLUMNS + _POSE_COLUMNS, *rows])
