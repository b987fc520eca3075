"""Merging submaps into one frame, and correcting their drift by loop closures.

Submaps are linked by the frames that they share, and by the verified pairs that no window held,
which are the loop closures. `pose_graph` places them. Their tracks are then merged, also through
each loop closure that agrees with the result, and one bundle adjustment refines the whole.
"""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import pycolmap

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import global_adjustment, pose_graph, reconstruction
from croco_jax.localization.colmap import MapperOptions
from croco_jax.localization.pose_graph import Link
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.view_graph import Pair, ViewGraph, frames_in_order
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

_MIN_COMMON_POINTS = 15  # Fewer points measure no relative scale, and pose no camera.
_LOOP_LINKS = 3  # The most loop closures between two submaps that enter the pose graph.
# Among frames in no order, a consecutive pair with fewer inliers counts less than a loop closure.
_MIN_BRIDGE_INLIERS = 100
_MAX_BRIDGE_DEPTH = 100.0  # In baselines. A pair does not measure the depth of further points.
_MAX_LOOP_ERROR = 0.03  # Radians, of a loop closure's matches before bundle adjustment.


def merge(
    submaps: Sequence[Reconstruction],
    graph: ViewGraph,
    loop_closures: ViewGraph,
    lenses: Sequence[Lens],
    options: MapperOptions,
    stage: Stage,
) -> list[Reconstruction]:
    """Merges the submaps of each measured scale, and returns these groups, the largest first.

    Args:
        submaps: The submaps, the largest first.
        graph: The verified pairs that the windows held.
        loop_closures: The other verified pairs.
        lenses: The lens of each frame, before the windows refined it.
        options: The options of COLMAP.
        stage: Caches the bundle adjustments.
    """
    bridges = _bridges(submaps, graph, lenses) if loop_closures else []
    nodes = [*submaps, *(bridge for bridge, _ in bridges)]
    weak = {len(submaps) + n for n, (_, trusted) in enumerate(bridges) if not trusted}
    shared = _shared_frame_links(nodes, len(submaps))
    links = [
        *(link for link in shared if link.second not in weak),
        *_loop_links(submaps, loop_closures, options),
        *(link for link in shared if link.second in weak),
    ]
    solution = pose_graph.solve(len(nodes), links)
    scales = pose_graph.components(len(submaps), (link for link in solution.links if link.measured))
    scale_of = {members[0]: members for members in scales}

    groups, closed = [], 0
    for members in pose_graph.components(len(nodes), solution.links):
        own = [scale_of[n] for n in members if n in scale_of]
        if not own:
            continue
        whole = _fuse_nodes(nodes, members, solution, lenses)
        loops = list(_loop_tracks(whole, loop_closures))
        closed += len(loops)
        if loops or any(len(group) > 1 for group in own):
            whole = reconstruction.fuse([whole, *loops], whole.cam_from_world, whole.lenses)
            whole = global_adjustment.adjust(whole, options, stage)
            for group in own:
                frames = {frame for n in group for frame in submaps[n].cam_from_world}
                groups.append(whole.with_frames(sorted(frames)))
        else:
            groups += [submaps[n] for [n] in own]
    if dropped := len(loop_closures) - closed:
        _log.info(
            f"{dropped} of {len(loop_closures)} loop closures contradict the trajectory or have "
            "too few points, and are left out"
        )
    return numbered(sorted(groups, key=lambda group: -len(group.cam_from_world)))


def numbered(submaps: Sequence[Reconstruction]) -> list[Reconstruction]:
    """Puts each submap into a group of its own, which is its index."""
    return [dataclasses.replace(submap, group=n) for n, submap in enumerate(submaps)]


def _bridges(
    submaps: Sequence[Reconstruction], graph: ViewGraph, lenses: Sequence[Lens]
) -> list[tuple[Reconstruction, bool]]:
    """Reconstructs each consecutive pair that no submap holds, and tells whether it is trusted.

    Without them, all the drift of a loop would end up in such a gap.
    """
    holders, bridges = reconstruction.holders(submaps), []
    ordered = frames_in_order(graph, len(lenses))
    for (a, b), edge in graph.items():
        if b - a > 1 or edge.stationary or set(holders[a]) & set(holders[b]):
            continue
        matches, pose = edge.points(), edge.second_from_first
        rays = lenses[a].undistort(matches[:, :2]).T, lenses[b].undistort(matches[:, 2:]).T
        homogeneous = cv2.triangulatePoints(np.eye(3, 4), pose[:3], *rays).T
        near = np.abs(homogeneous[:, 3]) > 1 / _MAX_BRIDGE_DEPTH
        points = homogeneous[near, :3] / homogeneous[near, 3:]
        if len(points) >= _MIN_COMMON_POINTS:
            pair = Reconstruction.of_poses({a: np.eye(4), b: pose}, {a: lenses[a], b: lenses[b]})
            trusted = a in ordered or edge.inliers >= _MIN_BRIDGE_INLIERS
            bridges.append((_with_matches(pair, points, matches[near]), trusted))
    return bridges


def _with_matches(pair: Reconstruction, points: np.ndarray, matches: np.ndarray) -> Reconstruction:
    """Gives two frames grey `points`, which their [n, 4] `matches` observe."""
    return dataclasses.replace(
        pair,
        points=points,
        colors=np.full(points.shape, 128, np.uint8),
        observed_frames=np.repeat(list(pair.cam_from_world), len(points)).astype(np.int32),
        observed_points=np.tile(np.arange(len(points), dtype=np.int32), 2),
        keypoints=np.vstack([matches[:, :2], matches[:, 2:]]),
    )


def _link(
    nodes: Sequence[Reconstruction],
    indices: Pair,
    frames: Pair,
    cam_from_first: rigid.Pose,
    common: tuple[np.ndarray, np.ndarray],
) -> Link:
    """Returns the link at the camera of `frames[1]`, which is a frame of the second node.

    Args:
        nodes: The reconstructions.
        indices: The two that are linked.
        frames: A frame of each, which may be the same.
        cam_from_first: The pose of the second frame in the first node.
        common: The same points in each of the two nodes, as indices.
    """
    first, second = (nodes[n] for n in indices)
    poses = cam_from_first, second.cam_from_world[frames[1]]
    measured = len(common[0]) >= _MIN_COMMON_POINTS
    distances = []
    for node, frame, pose, points in zip((first, second), frames, poses, common, strict=True):
        seen = points if measured else node.observed_points[node.rows(frame)]
        distances.append(np.linalg.norm(rigid.transform(pose, node.points[seen]), axis=-1))
    depth, other_depth = (float(np.median(values)) for values in distances)
    ratio = float(np.median(distances[0] / distances[1])) if measured else depth / other_depth
    return Link(*indices, *poses, ratio, measured, depth)


def _shared_frame_links(nodes: Sequence[Reconstruction], submap_count: int) -> list[Link]:
    """Links the nodes that share frames, at the frame with the most common points, the best first.

    The nodes from `submap_count` on are bridges, whose scale does not count as measured.
    """
    shared = collections.defaultdict(list)
    for frame, holders in sorted(reconstruction.holders(nodes).items()):
        for a, b in itertools.combinations(holders, 2):
            rows = nodes[a].rows(frame)
            in_second = nodes[b].points_at(frame, nodes[a].keypoints[rows])
            found = in_second >= 0
            shared[a, b].append((frame, (nodes[a].observed_points[rows][found], in_second[found])))
    weighted = []
    for (a, b), frames in sorted(shared.items()):
        frame, common = max(frames, key=lambda entry: len(entry[1][0]))
        link = _link(nodes, (a, b), (frame, frame), nodes[a].cam_from_world[frame], common)
        link = link._replace(measured=link.measured and b < submap_count)
        weighted.append(((link.measured, b < submap_count, len(common[0]) * len(frames)), link))
    return [link for _, link in sorted(weighted, key=lambda entry: entry[0], reverse=True)]


def _loop_links(
    submaps: Sequence[Reconstruction], loop_closures: ViewGraph, options: MapperOptions
) -> Iterator[Link]:
    """Links submaps by posing a loop closure's later frame among its earlier frame's points."""
    holders, counts = reconstruction.holders(submaps), collections.Counter[Pair]()
    estimation = pycolmap.AbsolutePoseEstimationOptions()
    estimation.ransac.max_error, estimation.ransac.random_seed = 4 * options.noise, options.seed
    for (a, b), edge in sorted(loop_closures.items(), key=lambda item: -item[1].inliers):
        if not (holders[a] and holders[b]) or set(holders[a]) & set(holders[b]):
            continue
        indices = holders[a][0], holders[b][0]
        if counts[indices] >= _LOOP_LINKS:
            continue
        first, second, matches = submaps[indices[0]], submaps[indices[1]], edge.points()
        in_first = first.points_at(a, matches[:, :2])
        matches, in_first = matches[in_first >= 0], in_first[in_first >= 0]
        if len(matches) < _MIN_COMMON_POINTS:
            continue
        pixels, camera = matches[:, 2:].astype(float) + 0.5, second.lenses[b].to_colmap()
        posed = pycolmap.estimate_and_refine_absolute_pose(
            pixels, first.points[in_first], camera, estimation
        )
        if not posed or posed["num_inliers"] < max(_MIN_COMMON_POINTS, len(matches) / 2):
            continue
        counts[indices] += 1
        in_second = second.points_at(b, matches[:, 2:])
        found = posed["inlier_mask"] & (in_second >= 0)
        pose = colmap_files.to_matrix(posed["cam_from_world"])
        yield _link(submaps, indices, (a, b), pose, (in_first[found], in_second[found]))


def _fuse_nodes(
    nodes: Sequence[Reconstruction],
    members: Sequence[int],
    solution: pose_graph.Solution,
    lenses: Sequence[Lens],
) -> Reconstruction:
    """Places some nodes and merges their tracks. Frames that began with one lens get one again."""
    parts, refined = [], collections.defaultdict(list)
    for n in members:
        parts.append(solution.placed(n, nodes[n]))
        for frame, lens in nodes[n].lenses.items():
            refined[lenses[frame]].append(lens)
    medians = {lens: sorted(values)[len(values) // 2] for lens, values in refined.items()}
    # A frame takes its pose from the submap in which it sees the most points.
    poses, counts = {}, collections.Counter[int]()
    for part in parts:
        for frame, pose in part.cam_from_world.items():
            if (count := len(part.keypoints[part.rows(frame)])) >= counts[frame]:
                poses[frame], counts[frame] = pose, count
    return reconstruction.fuse(parts, poses, {frame: medians[lenses[frame]] for frame in poses})


def _loop_tracks(whole: Reconstruction, loop_closures: ViewGraph) -> Iterator[Reconstruction]:
    """Yields the matches of each loop closure that agrees with `whole`, as tracks of two frames."""
    for pair, edge in loop_closures.items():
        if not all(frame in whole.cam_from_world for frame in pair):
            continue
        matches = edge.points()
        sides = matches[:, :2], matches[:, 2:]
        points = np.array([whole.points_at(*side) for side in zip(pair, sides, strict=True)])
        agree = points.max(axis=0) >= 0
        needed = max(_MIN_COMMON_POINTS, agree.sum() / 2)
        # The point of each keypoint must project near the keypoint that is matched with it.
        for frame, pixels, seen in zip(pair, sides, points[::-1], strict=True):
            lens, known = whole.lenses[frame], seen >= 0
            in_camera = rigid.transform(whole.cam_from_world[frame], whole.points[seen[known]])
            errors = lens.project(in_camera) - pixels[known]
            agree[known] &= np.linalg.norm(errors, axis=-1) < _MAX_LOOP_ERROR * lens.camera.fx
        if agree.sum() >= needed:
            frames = Reconstruction.of_poses(
                {n: whole.cam_from_world[n] for n in pair}, whole.lenses
            )
            yield _with_matches(frames, whole.points[points.max(axis=0)[agree]], matches[agree])
