"""The files that `localize` writes: motions, trajectory, COLMAP models and visualisations."""

import fnmatch
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from croco_jax.data.readers import colmap_models
from croco_jax.data.scene import Scene, View
from croco_jax.errors import DamagedFileError
from croco_jax.formats import images, tables, trajectories, visualization
from croco_jax.geometry import rigid
from croco_jax.localization import dense_cloud, exports, plots, stretches, undistortion
from croco_jax.localization.motions import Motion, MotionErrors
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.view_graph import ViewGraph
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import PairMatcher
from croco_jax.utils import files, output_folder

_log = logging.getLogger(__name__)

FORMAT = colmap_models.LOCALIZE_FORMAT
MANIFEST = colmap_models.LOCALIZE_MANIFEST
MOTIONS, SUBMISSION = "motions.csv", "submission.csv"
PLOT, ERRORS, MATCHES, WARP = "trajectory.png", "errors.png", "matches.png", "warp.png"
FRAMES, STAGES = "frames", "stages"
_RESULTS = (
    *(MOTIONS, SUBMISSION, PLOT, ERRORS, MATCHES, WARP, *stretches.FILE_PATTERNS),
    *(*exports.FILES, *dense_cloud.FILES, f"{exports.MASKS}/*", f"{undistortion.FOLDER}/*"),
)
_COLUMNS = "first,second,qw,qx,qy,qz,tx,ty,tz,source,inliers"


def claim_folder(out: Path) -> list[str]:
    """Marks `out` as a folder of `localize`, and returns the files that an earlier run wrote."""
    earlier: list[str] = []
    try:
        return list(colmap_models.read_manifest(out).get("files", ()))
    except FileNotFoundError:
        pass
    except DamagedFileError as error:
        published = sorted(output_folder.published(out))  # With those of other verbs.
        earlier = [name for pattern in _RESULTS for name in fnmatch.filter(published, pattern)]
        if not earlier and not (out / STAGES).is_dir():
            raise output_folder.not_ours(out, MANIFEST) from error
        _log.warning(f"{out / MANIFEST}: is damaged, so it is written again")
    files.write_record(out / MANIFEST, {"format": FORMAT, "files": earlier})
    return earlier


def publish(out: Path, results: Mapping[str, bytes | Path], metadata: Mapping[str, Any]) -> None:
    """Replaces an earlier run's results, and nothing that the user has put among them.

    Args:
        out: The output folder.
        results: The content of each file, or the file to copy, by its path from `out`.
        metadata: Further entries of `localize.json`.
    """
    earlier = claim_folder(out)
    output_folder.require_ours(out, results, earlier)
    # Until all files are written, the manifest must not give the earlier run's result.
    files.write_record(out / MANIFEST, {"format": FORMAT, "files": sorted({*earlier, *results})})
    output_folder.publish(out, results, replaces=earlier)
    files.write_record(out / MANIFEST, {"format": FORMAT, **metadata, "files": sorted(results)})


def chain_motions(motions: Sequence[Motion], count: int) -> rigid.Pose:
    """Chains `motions` into the `world_from_cam` of `count` frames.

    Each sequence starts at the origin.
    """
    poses = np.tile(np.eye(4), (count, 1, 1))
    for motion in motions:
        poses[motion.pair[1]] = poses[motion.pair[0]] @ np.linalg.inv(motion.second_from_first)
    return poses


def _ground_truth_positions(views: Sequence[View], poses: rigid.Pose, scale: float) -> np.ndarray:
    """Returns the ground-truth camera centres in the frame and unit of the estimated `poses`.

    Each sequence is aligned at its first known pose. An unknown centre is NaN.
    """
    positions, anchors = np.full((len(poses), 3), np.nan), {}
    for n, view in enumerate(views):
        if view.cam_from_world is None:
            continue
        if view.sequence not in anchors:
            anchors[view.sequence] = poses[n], view.cam_from_world
            positions[max(0, n - 1)] = np.nan  # This breaks the line from the previous sequence.
        estimated_from_anchor, anchor_from_world = anchors[view.sequence]
        in_anchor = (anchor_from_world @ np.linalg.inv(view.cam_from_world))[:3, 3] / scale
        positions[n] = estimated_from_anchor[:3] @ [*in_anchor, 1]
    return positions


def _plot_stretch(
    scene: Scene,
    motions: Sequence[Motion],
    stretch: Reconstruction,
    down: np.ndarray,
    unit: str,
    errors: MotionErrors | None,
) -> bytes:
    """Plots a stretch. An unmeasured motion into or out of it is marked at its frame there."""
    rows, shown = {frame: n for n, frame in enumerate(stretch.cam_from_world)}, []
    for motion in motions:
        if ends := [rows[frame] for frame in motion.pair if frame in rows]:
            shown.append(motion._replace(pair=(ends[0], ends[-1])))
    poses = np.linalg.inv(list(stretch.cam_from_world.values()))
    views = [scene.views[frame] for frame in rows]
    ground_truth = _ground_truth_positions(views, poses, errors.scale) if errors else None
    return plots.plot_trajectory(poses, shown, ground_truth, down, unit)


def motion_files(
    scene: Scene,
    motions: Sequence[Motion],
    stretch: Reconstruction,
    first: MatchImage,
    unit: str,
    errors: MotionErrors | None,
) -> dict[str, bytes]:
    """Returns the contents of the motions' table and of the plots, by file name.

    Args:
        scene: The frames. If they came from the challenge's CSV, a submission is included.
        motions: The scaled motions, in order.
        stretch: The stretch whose trajectory is plotted.
        first: The first frame as it was matched, which tells which way is down.
        unit: The unit of the translations.
        errors: The errors against ground truth, if there is any.
    """
    views, rows = scene.views, []
    for motion in motions:
        matrix = motion.second_from_first
        quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat(canonical=True, scalar_first=True)
        # Adding 0 turns -0.0 into 0.0.
        numbers = (np.concatenate([quaternion, matrix[:3, 3]]).round(9) + 0.0).tolist()
        names = (tables.escape_formula(views[n].name) for n in motion.pair)
        rows.append([*names, *numbers, motion.source, motion.inliers])
    down = np.linalg.inv(first.from_stored)[:, 1]
    contents = {
        MOTIONS: tables.encode_csv([_COLUMNS.split(","), *rows]),
        PLOT: _plot_stretch(scene, motions, stretch, down, unit, errors),
    }
    if scene.table:
        entries, positions = zip(*scene.table, strict=True)
        poses = chain_motions(motions, len(views))
        contents[SUBMISSION] = trajectories.encode_submission(entries, poses[list(positions)])
    if errors:
        contents[ERRORS] = plots.plot_errors(motions, errors)
    return contents


def _caption(name: str) -> str:
    """Returns a frame's name on one line, without the characters that no font can draw."""
    return "".join(character if character.isprintable() else "?" for character in name)


def pair_visualizations(
    scene: Scene,
    match_images: Sequence[MatchImage],
    graph: ViewGraph,
    pair_matcher: PairMatcher,
    chosen: Sequence[int],
) -> dict[str, bytes]:
    """Returns the visualisations of one pair's matches and warps, by file name.

    Args:
        scene: The frames.
        match_images: The frames as they were matched.
        graph: The view graph.
        pair_matcher: Matches the pair if the view graph lacks it.
        chosen: The two frames that the user asked for, whose warps are also drawn if the matcher
            is dense. Without any, the pair is the consecutive one with the fewest inliers.
    """
    verified = [pair for pair in scene.consecutive() if pair in graph]
    weakest = min(verified, key=lambda pair: graph[pair].inliers, default=(0, 1))
    pair = (min(chosen), max(chosen)) if chosen else weakest
    first, second = (match_images[n] for n in pair)
    names = [_caption(scene.views[n].name) for n in pair]
    if pair in graph:
        points, remark = graph[pair].points(), ""
    else:
        points, remark = pair_matcher.match_pair(first, second).points, ", not used"
    caption = f"{names[0]} and {names[1]}: {len(points)} inliers{remark}"
    contents = {MATCHES: plots.draw_matches(first, second, points, caption)}
    if chosen and (warper := getattr(pair_matcher.matcher, "warper", None)):
        forward, backward = warper(first, second)
        rows = [
            [first.read(), plots.draw_warp(first, second, forward)],
            [second.read(), plots.draw_warp(second, first, backward)],
        ]
        grid = visualization.image_grid(
            rows, [[name, "the other, warped onto it"] for name in names]
        )
        contents[WARP] = images.encode_png(grid)
    return contents
