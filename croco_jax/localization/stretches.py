"""Stretches: the frames that measured motions connect, each with one trajectory and one model.

This is the last step that changes a pose. The motions, trajectories and COLMAP models are all
written from its result, so they agree.
"""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from croco_jax.data.scene import View
from croco_jax.formats import colmap_files, trajectories
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import pose_graph, reconstruction
from croco_jax.localization.motions import Motion, median_step
from croco_jax.localization.reconstruction import Reconstruction

_log = logging.getLogger(__name__)

FILE_PATTERNS = "trajectory.tum", "trajectory_*.tum", "colmap/*/*.bin"

# A model overrules a pair's own motion if this many tracks of other pairs connect its two sides.
_MIN_TRACKS_TO_OVERRULE = 50
_DEPTH_IN_STEPS = 10.0  # The scene's assumed depth, which weighs positions against rotations.


def assemble(
    motions: Sequence[Motion],
    groups: Sequence[Reconstruction],
    lenses: Sequence[Lens],
    noise: float,
) -> tuple[list[Reconstruction], list[Motion]]:
    """Connects the groups, and the motions outside them, into stretches.

    Args:
        motions: The chosen motions of the consecutive frames, in their final unit of length.
        groups: The merged submaps, the largest first, each in its own frame and scale.
        lenses: The lens of every frame, before bundle adjustment.
        noise: The error of a good match, in pixels.

    Returns:
        The stretches, and the motions between their poses. Every frame is in one stretch, and each
        stretch's first frame is at its origin. Those with points come first, then the larger ones.
    """
    step, by_pair = median_step(motions), {motion.pair: motion for motion in motions}
    nodes = [_following(group, by_pair, step) for group in groups]
    # A frame outside the groups gets the lens that bundle adjustment found for others like it.
    refined = {lenses[n]: lens for group in groups[::-1] for n, lens in group.lenses.items()}
    all_lenses = {frame: refined.get(lens, lens) for frame, lens in enumerate(lenses)}
    holders = reconstruction.holders(groups)
    group_of = {
        m.pair: min({*holders[m.pair[0]]} & {*holders[m.pair[1]]}, default=None) for m in motions
    }
    for motion in sorted(motions, key=lambda motion: -motion.inliers):
        if motion.source != "none" and group_of[motion.pair] is None:
            poses = dict(zip(motion.pair, (np.eye(4), motion.second_from_first), strict=True))
            nodes.append(Reconstruction.of_poses(poses, all_lenses))
    alone = sorted(all_lenses.keys() - reconstruction.holders(nodes).keys())
    nodes += [Reconstruction.of_poses({frame: np.eye(4)}, all_lenses) for frame in alone]

    stretches = _connect(nodes, _DEPTH_IN_STEPS * step)
    motions = _between_poses(motions, stretches, group_of)
    factor = step / median_step(motions)  # It is 1, unless some motions had to give way.
    stretches = [
        _from_origin(stretch, factor).triangulated(noise).without_outliers(noise)
        for stretch in stretches
    ]
    stretches.sort(key=lambda s: (not len(s.points), -len(s.cam_from_world), min(s.cam_from_world)))
    return stretches, [motion.scaled(factor) for motion in motions]


def _differ(one: rigid.Pose, other: rigid.Pose) -> bool:
    """Tells whether two motions differ by more than rounding."""
    return not np.allclose(one, other, rtol=0, atol=1e-9 * (1 + np.abs(one).max()))


def _from_origin(stretch: Reconstruction, scale: float) -> Reconstruction:
    """Scales a reconstruction, and moves it so that its first frame is at the origin."""
    first, poses = min(stretch.cam_from_world), {}
    for frame in stretch.cam_from_world:
        pose = stretch.relative_pose(first, frame)
        poses[frame] = rigid.pose(pose[:3, :3], scale * pose[:3, 3])
    return stretch.moved(poses | {first: np.eye(4)}, scale)


def _following(
    group: Reconstruction, motions: Mapping[tuple[int, int], Motion], step: float
) -> Reconstruction:
    """Scales a group to its motions, and moves the frames after each one that was replaced."""
    frames = list(group.cam_from_world)
    centres = np.array([group.centre(frame) for frame in frames])
    pairs = itertools.pairwise(frames)
    lengths = dict(zip(pairs, np.linalg.norm(np.diff(centres, axis=0), axis=-1), strict=True))
    inside = [motions[pair] for pair in lengths if pair in motions]
    ratios = [m.length / lengths[m.pair] for m in inside if m.group == group.group and m.length]
    # Among shuffled photos, a group may have no two consecutive frames.
    scale = np.median(ratios) if ratios else step / (np.median(list(lengths.values())) or step)
    group = _from_origin(group, float(scale))

    starts, ends = np.sort(group.track_ends())

    def tracks_around(first: int, second: int) -> int:
        """Counts the tracks that join the two sides of a pair, but are not in both its frames."""
        passing = np.searchsorted(starts, second) - np.searchsorted(ends, second)
        one, other = (group.observed_points[group.rows(frame)] for frame in (first, second))
        return int(passing) - len(np.intersect1d(one, other))

    replaced = {
        motion.pair[1]: motion
        for motion in inside
        if motion.source != "none"
        and _differ(motion.second_from_first, group.relative_pose(*motion.pair))
        and tracks_around(*motion.pair) < _MIN_TRACKS_TO_OVERRULE
    }
    poses, old_from_new = dict[int, rigid.Pose](), np.eye(4)
    for frame, pose in group.cam_from_world.items():
        if motion := replaced.get(frame):
            old_from_new = np.linalg.inv(pose) @ motion.second_from_first @ poses[motion.pair[0]]
        poses[frame] = pose @ old_from_new
    return group.moved(poses, 1)


def _connect(nodes: Sequence[Reconstruction], depth: float) -> list[Reconstruction]:
    """Joins reconstructions at their common frames, which take the pose of the earliest listed.

    They keep their scales, unless they form a loop, as the motions during a bridged stop do.
    """
    links = []
    for frame, (first, *others) in reconstruction.holders(nodes).items():
        for other in others:
            both = nodes[first].cam_from_world[frame], nodes[other].cam_from_world[frame]
            links.append(pose_graph.Link(first, other, *both, 1.0, False, depth))
    solution = pose_graph.solve(len(nodes), sorted(links, key=lambda link: link.second))
    stretches = []
    for members in pose_graph.components(len(nodes), links):
        parts = [solution.placed(n, nodes[n]) for n in members]
        poses = {n: pose for part in parts[::-1] for n, pose in part.cam_from_world.items()}
        lenses = {n: lens for part in parts[::-1] for n, lens in part.lenses.items()}
        stretches.append(reconstruction.fuse(parts, poses, lenses))
    return stretches


def _between_poses(
    motions: Sequence[Motion],
    stretches: Sequence[Reconstruction],
    group_of: Mapping[tuple[int, int], int | None],
) -> list[Motion]:
    """Rewrites each motion that differs from the poses of a stretch that holds both its frames."""
    stretch_of = {frame: s for s in stretches for frame in s.cam_from_world}
    result = list(motions)
    for n, motion in enumerate(motions):
        stretch, group = stretch_of[motion.pair[0]], group_of[motion.pair]
        if motion.pair[1] not in stretch.cam_from_world:
            continue
        pose = stretch.relative_pose(*motion.pair)
        if motion.source == "none" or _differ(pose, motion.second_from_first):
            result[n] = motion._replace(
                second_from_first=pose,
                source="essential" if group is None else "sfm",
                group=motion.pair if group is None else group,
                stationary=motion.stationary and motion.source != "none",
            )
    return result


def _names(number: int, stretch: Reconstruction) -> tuple[str | None, str | None]:
    """Returns the paths of a stretch's trajectory and model, where it has them."""
    trajectory = f"trajectory_{number}.tum" if number else "trajectory.tum"
    has_path = not number or len(stretch.cam_from_world) > 1
    return trajectory if has_path else None, f"colmap/{number}" if len(stretch.points) else None


def encode(
    stretches: Sequence[Reconstruction], views: Sequence[View], names: Sequence[str], unit: str
) -> dict[str, bytes]:
    """Returns the files of each stretch's trajectory and COLMAP model, by their paths.

    Args:
        stretches: The result of `assemble`.
        views: All frames, which give the timestamps.
        names: The path of each frame, from the image folder.
        unit: The unit of length, for the trajectories' comments.
    """
    contents = {}
    for number, stretch in enumerate(stretches):
        trajectory, model = _names(number, stretch)
        if trajectory:
            own = (views[frame] for frame in stretch.cam_from_world)
            times = [view.index if view.time is None else view.time for view in own]
            poses = np.linalg.inv(list(stretch.cam_from_world.values()))
            text = trajectories.encode_tum(times, poses, f"Lengths are in {unit}")
            contents[trajectory] = text.encode()
        if model:
            encoded = colmap_files.encode_model(stretch.to_colmap(names))
            contents |= {f"{model}/{name}": content for name, content in encoded.items()}
    return contents


def summarize(stretches: Sequence[Reconstruction]) -> dict[str, int]:
    """Returns the entries of the command's result, and logs what `trajectory.tum` leaves out."""
    first, *others = sizes = [len(stretch.cam_from_world) for stretch in stretches]
    paths = sum(size > 1 for size in others)
    if others:
        message = f"trajectory.tum has {first} of the {sum(sizes)} frames; no others connect to it"
        if paths:
            message += ". The other stretches are in trajectory_N.tum"
        _log.warning(message)
    models = sum(bool(len(stretch.points)) for stretch in stretches)
    return {"stretches": 1 + paths, "models": models}


def describe(stretches: Sequence[Reconstruction], motions: Sequence[Motion]) -> dict[str, Any]:
    """Returns the entries `stretches` and `scale_groups` of `localize.json`."""
    listed = []
    for number, stretch in enumerate(stretches):
        trajectory, model = _names(number, stretch)
        if trajectory:
            frames = list(stretch.cam_from_world)
            listed.append({"trajectory": trajectory, "model": model, "frames": frames})
    measured = dict.fromkeys(motion.group for motion in motions if motion.source == "sfm")
    numbers = {group: n for n, group in enumerate(measured)}
    groups = [numbers[motion.group] if motion.source == "sfm" else None for motion in motions]
    return {"stretches": listed, "scale_groups": groups}
