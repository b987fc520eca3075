"""The files that `localize` writes."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from croco_jax import files, folders
from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import Scene
from croco_jax.formats import challenge, tables, trajectories
from croco_jax.geometry import rigid
from croco_jax.localization import plots
from croco_jax.localization.motions import Motion
from croco_jax.localization.scoring import Errors
from croco_jax.matching.pictures import Picture

FORMAT = colmap_models.LOCALIZE_FORMAT
RECEIPT, MOTIONS, TUM, SUBMISSION = (
    colmap_models.LOCALIZE_RECEIPT,
    "motions.csv",
    "trajectory.tum",
    "submission.csv",
)
PLOT, ERRORS, MATCHES, WARP = "trajectory.png", "errors.png", "matches.png", "warp.png"
MODELS, FRAMES, STAGES = "colmap", "frames", "stages"
_COLUMNS = "first,second,qw,qx,qy,qz,tx,ty,tz,source,inliers"


def written(out: Path) -> list[str]:
    """The results of an earlier run. A folder that has had none is marked as ours."""
    if not (out / RECEIPT).exists():
        files.write_json(out / RECEIPT, {"format": FORMAT, "files": []})
    files.check_format(out / RECEIPT, stored := files.read_json(out / RECEIPT), FORMAT)
    return stored["files"]


def publish(out: Path, results: Mapping[str, bytes | Path], about: Mapping[str, Any]) -> None:
    """Replaces an earlier run's results, and nothing that the user has put among them."""
    old = written(out)
    if theirs := [name for name in results if name not in old and (out / name).exists()]:
        raise folders.not_ours(out, theirs[0])
    files.write_json(out / RECEIPT, {"format": FORMAT, "files": sorted({*old, *results})})
    for name, content in results.items():
        files.write_atomically(
            out / name, content.read_bytes() if isinstance(content, Path) else content
        )
    for path in (
        out / name for name in old if name not in results and ".." not in name and name[0] != "/"
    ):
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It still holds something.
            path.parent.rmdir()
    files.write_json(out / RECEIPT, {"format": FORMAT, **about, "files": sorted(results)})


def of_models(models: Sequence[Path]) -> dict[str, Path]:
    each = enumerate(models)
    return {
        f"{MODELS}/{n}/{file.name}": file for n, folder in each for file in files.listing(folder)
    }


def chained(motions: Sequence[Motion], count: int) -> rigid.Pose:
    """`world_from_cam`. Each trajectory starts at the origin."""
    poses = np.tile(np.eye(4), (count, 1, 1))
    for motion in motions:
        poses[motion.pair[1]] = poses[motion.pair[0]] @ np.linalg.inv(motion.second_from_first)
    return poses


def _true_positions(scene: Scene, poses: rigid.Pose, scale: float) -> np.ndarray:
    """In our frame and unit: each trajectory is laid on ours at its first known pose."""
    positions, ours_from_theirs = np.full((len(poses), 3), np.nan), {}
    for n, view in enumerate(scene.views):
        if view.cam_from_world is not None:
            if (name := view.sequence) not in ours_from_theirs:
                ours_from_theirs[name] = poses[n], view.cam_from_world
                positions[max(0, n - 1)] = np.nan  # No line from the end of the one before.
            ours, theirs = ours_from_theirs[name]
            positions[n] = ours[:3] @ [
                *(theirs @ np.linalg.inv(view.cam_from_world))[:3, 3] / scale,
                1,
            ]
    return positions


def of_motions(
    scene: Scene,
    motions: Sequence[Motion],
    first: Picture,
    metric: bool,
    errors: Errors | None,
) -> dict[str, bytes]:
    views, rows = scene.views, []
    for motion in motions:
        matrix = motion.second_from_first
        quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True, scalar_first=True)
        numbers = (np.concatenate([quaternion, matrix[:3, 3]]).round(9) + 0.0).tolist()
        names = (tables.as_text(views[n].name) for n in motion.pair)
        rows.append([*names, *numbers, motion.source, motion.inliers])
    poses = chained(motions, len(views))
    unit = "metres" if metric else "median steps (no scale)"
    times = [view.index if view.time is None else view.time for view in views]
    truth = _true_positions(scene, poses, errors.scale) if errors else None
    down = np.linalg.inv(first.from_stored)[:, 1]
    made = {
        MOTIONS: tables.encode_csv([_COLUMNS.split(","), *rows]),
        TUM: trajectories.encode_tum(times, poses, f"Lengths are in {unit}").encode(),
        PLOT: plots.trajectory(poses, motions, truth, down, unit),
    }
    if scene.table:
        entries, positions = zip(*scene.table, strict=True)
        made[SUBMISSION] = challenge.encode(entries, poses[list(positions)])
    return made | ({ERRORS: plots.errors(motions, errors)} if errors else {})
