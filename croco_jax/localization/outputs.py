"""The files that `localize` writes.

The picture of one pair: the user's choice, or else the weakest that was measured.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import Scene
from croco_jax.formats import images, tables, trajectories, visualization
from croco_jax.geometry import rigid
from croco_jax.localization import plots
from croco_jax.localization.motions import Motion, MotionErrors
from croco_jax.localization.view_graph import Graph
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import PairMatcher
from croco_jax.utils import files, output_folder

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
    output_folder.publish(out, results, listed=written(out), delete_others=True)
    files.write_json(out / RECEIPT, {"format": FORMAT, **about, "files": sorted(results)})


def model_files(models: Sequence[Path]) -> dict[str, Path]:
    each = enumerate(models)
    return {
        f"{MODELS}/{n}/{file.name}": file
        for n, folder in each
        for file in files.list_folder(folder)
    }


def chain_motions(motions: Sequence[Motion], count: int) -> rigid.Pose:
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


def motion_files(
    scene: Scene,
    motions: Sequence[Motion],
    first: MatchImage,
    metric: bool,
    errors: MotionErrors | None,
) -> dict[str, bytes]:
    views, rows = scene.views, []
    for motion in motions:
        matrix = motion.second_from_first
        quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True, scalar_first=True)
        numbers = (np.concatenate([quaternion, matrix[:3, 3]]).round(9) + 0.0).tolist()
        names = (tables.escape_formula(views[n].name) for n in motion.pair)
        rows.append([*names, *numbers, motion.source, motion.inliers])
    poses = chain_motions(motions, len(views))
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
        made[SUBMISSION] = trajectories.encode_submission(entries, poses[list(positions)])
    return made | ({ERRORS: plots.errors(motions, errors)} if errors else {})


def pair_visualizations(
    scene: Scene,
    pictures: Sequence[MatchImage],
    graph: Graph,
    linker: PairMatcher,
    chosen: Sequence[int],
) -> dict[str, bytes]:
    measured = [pair for pair in scene.consecutive() if pair in graph]
    weakest = min(measured, key=lambda pair: graph[pair].inliers, default=(0, 1))
    pair = (min(chosen), max(chosen)) if chosen else weakest
    (first, second), names = (
        (pictures[n] for n in pair),
        [files.printable(scene.views[n].name) for n in pair],
    )
    if pair in graph:
        points, remark = graph[pair].points(), ""
    else:
        link = linker.link(first, second)
        points, remark = link.points, ", not used"
    caption = f"{names[0]} and {names[1]}: {len(points)} inliers{remark}"
    made = {MATCHES: plots.matches(first, second, points, caption)}
    if chosen and (warper := getattr(linker.matcher, "warper", None)):
        there, back = warper(first, second)
        rows = [
            [first.read(), plots.warped(first, second, there)],
            [second.read(), plots.warped(second, first, back)],
        ]
        sheet = visualization.image_grid(
            rows, [[name, "the other, warped onto it"] for name in names]
        )
        made[WARP] = images.encode_png(sheet)
    return made
