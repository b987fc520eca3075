"""The files that `localize` writes."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from croco_jax import files
from croco_jax.data.readers.recordings import Recording
from croco_jax.formats import challenge, tables, trajectories
from croco_jax.geometry import rigid
from croco_jax.localization import plots
from croco_jax.localization.motions import Motion
from croco_jax.localization.scoring import Errors
from croco_jax.matching.pictures import Picture

FORMAT = 1
RECEIPT, MOTIONS, TUM, SUBMISSION = (
    "localize.json",
    "motions.csv",
    "trajectory.tum",
    "submission.csv",
)
PLOT, ERRORS, MATCHES, WARP = "trajectory.png", "errors.png", "matches.png", "warp.png"
MODELS, FRAMES, STAGES = "colmap", "frames", "stages"
FILES = (MOTIONS, TUM, SUBMISSION, PLOT, ERRORS, MATCHES, WARP)
_OF_A_MODEL = ("cameras", "images", "points3D", "rigs", "frames")
_COLUMNS = "first,second,qw,qx,qy,qz,tx,ty,tz,source,inliers"


def clear(out: Path) -> None:
    """Removes an earlier run's results, and nothing that the user has put among them."""
    for name in FILES:
        (out / name).unlink(missing_ok=True)
    for folder in files.listing(out / MODELS) if (out / MODELS).is_dir() else ():
        if folder.name.isdecimal() and folder.is_dir():
            for name in _OF_A_MODEL:
                (folder / f"{name}.bin").unlink(missing_ok=True)
            if not any(folder.iterdir()):
                folder.rmdir()


def write_models(out: Path, folders: Sequence[Path]) -> None:
    for number, folder in enumerate(folders):
        for file in folder.iterdir():
            with files.replacing(out / MODELS / str(number) / file.name) as partial:
                shutil.copyfile(file, partial)


def chained(motions: Sequence[Motion], count: int) -> rigid.Pose:
    """`world_from_cam`. Each trajectory starts at the origin."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    for motion in motions:
        poses[motion.pair[1]] = poses[motion.pair[0]] @ np.linalg.inv(motion.second_from_first)
    return poses


def _true_positions(recording: Recording, poses: rigid.Pose, scale: float) -> np.ndarray:
    """In our frame and unit: each trajectory is laid on ours at its first known pose."""
    positions, ours_from_theirs = np.full((len(poses), 3), np.nan), {}
    for n, (view, name) in enumerate(zip(recording.views, recording.trajectories, strict=True)):
        if view.cam_from_world is not None:
            if name not in ours_from_theirs:
                ours_from_theirs[name] = poses[n], view.cam_from_world
                positions[max(0, n - 1)] = np.nan  # No line from the end of the one before.
            ours, theirs = ours_from_theirs[name]
            positions[n] = ours[:3] @ [
                *(theirs @ np.linalg.inv(view.cam_from_world))[:3, 3] / scale,
                1,
            ]
    return positions


def write_motions(
    out: Path,
    recording: Recording,
    motions: Sequence[Motion],
    first: Picture,
    metric: bool,
    errors: Errors | None,
) -> None:
    views, rows = recording.views, []
    for motion in motions:
        matrix = motion.second_from_first
        quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True, scalar_first=True)
        numbers = (np.concatenate([quaternion, matrix[:3, 3]]).round(9) + 0.0).tolist()
        names = (tables.as_text(views[n].name) for n in motion.pair)
        rows.append([*names, *numbers, motion.source, motion.inliers])
    poses = chained(motions, len(views))
    unit = "metres" if metric else "median steps (no scale)"
    times = [view.index if view.time is None else view.time for view in views]
    files.write_atomically(
        out / TUM, trajectories.encode_tum(times, poses, f"Lengths are in {unit}")
    )
    if recording.table:
        entries, positions = zip(*recording.table, strict=True)
        files.write_atomically(out / SUBMISSION, challenge.encode(entries, poses[list(positions)]))
    truth = _true_positions(recording, poses, errors.scale) if errors else None
    down = np.linalg.inv(first.from_stored)[:, 1]
    files.write_atomically(out / PLOT, plots.trajectory(poses, motions, truth, down, unit))
    if errors:
        files.write_atomically(out / ERRORS, plots.errors(motions, errors))
    files.write_atomically(out / MOTIONS, tables.encode_csv([_COLUMNS.split(","), *rows]))
