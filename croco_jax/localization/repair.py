"""Repairing a COLMAP model in which two frames do not explain their own verified matches.

At a sharp turn or after a long step, few points are seen three times. A mapper may then misplace
the frames beyond it, and discard the pair's matches as outliers. Here the pair's own relative pose
places those frames again, before all points are triangulated and adjusted anew.
"""

from typing import NamedTuple

import numpy as np
import pycolmap
import scipy.sparse
import scipy.sparse.csgraph

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap
from croco_jax.localization.view_graph import Pair, ViewGraph, sorted_pair
from croco_jax.matching import two_view
from croco_jax.matching.matcher import point_ids

_MIN_EXPLAINED = 0.9  # A sound pair has this fraction of its matches within the inlier threshold.
# A pair's own pose may be bent to fit a few false matches, which a sound model then misses.
_MAX_FALSE_MATCHES = 15
_INLIER_THRESHOLD = 1.5  # In multiples of the noise.
_MIN_PARALLAX = 0.01  # Radians. A match with less does not measure a distance.
_MIN_COMMON_POINTS = 3  # With fewer, two pairs are scaled to the same median distance.


class _Distances(NamedTuple):
    """The `point_ids` of some keypoints of a frame, and the distances of their 3D points."""

    ids: np.ndarray
    values: np.ndarray

    def relative_to(self, other: "_Distances") -> float:
        """Returns the factor that brings the `other` distances to the unit of these."""
        _, own, others = np.intersect1d(self.ids, other.ids, return_indices=True)
        if len(own) >= _MIN_COMMON_POINTS:
            return float(np.median(self.values[own] / other.values[others]))
        if len(self.ids) and len(other.ids):
            return float(np.median(self.values) / np.median(other.values))
        return 1.0


def repaired(
    model: pycolmap.Reconstruction, graph: ViewGraph, options: colmap.MapperOptions
) -> pycolmap.Reconstruction:
    """Returns a repaired copy of `model` if it needs one and that explains more, or else `model`.

    The pairs that are checked are those of a maximum spanning tree, by their inliers.

    Args:
        model: The reconstruction, which is left as it is.
        graph: The verified pairs from which it was made.
        options: The options with which it was made.
    """
    frames = {image_id - 1 for image_id in model.reg_image_ids()}
    graph = {pair: edge for pair, edge in graph.items() if frames.issuperset(pair)}
    if not graph:
        return model
    matches = {pair: edge.points() for pair, edge in graph.items()}
    explained, tree = _explained(model, matches, options), _spanning_tree(graph)
    wrong = {
        pair
        for pair in (sorted_pair(*edge) for edge in tree)
        if explained[pair] < _MIN_EXPLAINED * len(matches[pair])
        and len(matches[pair]) - explained[pair] > _MAX_FALSE_MATCHES
        and not graph[pair].stationary
    }
    if not wrong:
        return model
    copy = pycolmap.Reconstruction(model)
    for point_id in copy.point3D_ids():
        copy.delete_point3D(point_id)
    for frame, pose in _chain(model, tree, wrong, graph, options).items():
        copy.frame(copy.image(frame + 1).frame_id).rig_from_world = pycolmap.Rigid3d(pose[:3])
    _triangulate(copy, matches, options)
    if not all(copy.image(frame + 1).num_points3D for frame in frames):
        return model
    colmap.bundle_adjust(copy, options)
    if sum(_explained(copy, matches, options).values()) <= sum(explained.values()):
        return model
    copy.extract_colors_for_all_images(options.image_folder, num_threads=1)
    return copy


def _pose(model: pycolmap.Reconstruction, frame: int) -> rigid.Pose:
    return colmap_files.to_matrix(model.image(frame + 1).cam_from_world())


def _in_model(
    model: pycolmap.Reconstruction, pair: Pair, matches: np.ndarray, options: colmap.MapperOptions
) -> tuple[rigid.Pose, np.ndarray, np.ndarray, float]:
    """Returns a pair's relative pose, and its matches and inlier threshold when normalised."""
    first, second = (Lens.from_colmap(model.image(frame + 1).camera) for frame in pair)
    pose = _pose(model, pair[1]) @ np.linalg.inv(_pose(model, pair[0]))
    threshold = _INLIER_THRESHOLD * options.noise / min(first.camera.fx, second.camera.fx)
    return pose, first.undistort(matches[:, :2]), second.undistort(matches[:, 2:]), threshold


def _explained(
    model: pycolmap.Reconstruction, matches: dict[Pair, np.ndarray], options: colmap.MapperOptions
) -> dict[Pair, int]:
    """Counts the matches of each pair that are inliers to the model's poses and lenses."""
    return {
        pair: int(two_view.inliers_of(*_in_model(model, pair, points, options)).sum())
        for pair, points in matches.items()
    }


def _spanning_tree(graph: ViewGraph) -> list[Pair]:
    """Returns the (parent, child) edges of a maximum spanning tree, from its root outwards."""
    pairs, costs = np.array(list(graph)), [1 / edge.inliers for edge in graph.values()]
    root, size = pairs.min(), pairs.max() + 1
    weights = scipy.sparse.csr_array((costs, pairs.T.astype(np.int32)), (size, size))
    tree = scipy.sparse.csgraph.minimum_spanning_tree(weights)
    order, parents = scipy.sparse.csgraph.breadth_first_order(tree, root, directed=False)
    return list(zip(parents[order[1:]].tolist(), order[1:].tolist(), strict=True))


def _chain(
    model: pycolmap.Reconstruction,
    tree: list[Pair],
    wrong: set[Pair],
    graph: ViewGraph,
    options: colmap.MapperOptions,
) -> dict[int, rigid.Pose]:
    """Chains the model's relative poses along `tree`, but a `wrong` pair's own pose for that pair.

    The scale passes into and out of such a pair by the distances of the points that it sees.
    """
    poses = {tree[0][0]: _pose(model, tree[0][0])}
    scales: dict[int, float] = {}  # From the model's unit to the result's, around each frame.
    known: dict[int, _Distances] = {}  # In the result's unit.
    for parent, child in tree:
        pair = sorted_pair(parent, child)
        matches = graph[pair].points()
        motion, a, b, _ = _in_model(model, pair, matches, options)
        if pair in wrong:
            motion = two_view.fit_to_inliers(graph[pair].second_from_first, a, b)
        distances = dict(zip(pair, _distances(motion, a, b, matches), strict=True))
        if pair not in wrong and parent in scales:
            scale = scales[parent]
        else:
            scale = known[parent].relative_to(distances[parent]) if parent in known else 1.0
        if pair not in wrong:
            scales[parent] = scales[child] = scale
        for frame, (ids, values) in distances.items():
            known.setdefault(frame, _Distances(ids, scale * values))
        motion = rigid.pose(motion[:3, :3], scale * motion[:3, 3])
        poses[child] = (motion if parent < child else np.linalg.inv(motion)) @ poses[parent]
    return poses


def _distances(
    second_from_first: rigid.Pose, a: np.ndarray, b: np.ndarray, matches: np.ndarray
) -> tuple[_Distances, _Distances]:
    """Triangulates a pair's matches, and returns their distances from each of its cameras."""
    first, second = two_view.rays(a) @ second_from_first[:3, :3].T, two_view.rays(b)
    normals = np.cross(first, second)
    usable = np.linalg.norm(normals, axis=-1) > _MIN_PARALLAX

    def distances(pixels: np.ndarray, other_rays: np.ndarray) -> _Distances:
        """Applies the law of sines to the triangle of the baseline and the two rays."""
        opposite = np.linalg.norm(np.cross(other_rays[usable], second_from_first[:3, 3]), axis=-1)
        values = opposite / np.linalg.norm(normals[usable], axis=-1)
        return _Distances(point_ids(pixels[usable])[values > 0], values[values > 0])

    return distances(matches[:, :2], second), distances(matches[:, 2:], first)


def _triangulate(
    model: pycolmap.Reconstruction, matches: dict[Pair, np.ndarray], options: colmap.MapperOptions
) -> None:
    """Gives a model without points those of the `matches` whose keypoints it holds."""
    correspondences, ids = pycolmap.CorrespondenceGraph(), {}
    for image_id in model.reg_image_ids():
        keypoints = np.reshape([point.xy for point in model.image(image_id).points2D], (-1, 2))
        ids[image_id - 1] = {n: i for i, n in enumerate(point_ids(keypoints).tolist())}
        correspondences.add_image(image_id, len(keypoints))
    for (first, second), points in matches.items():
        sides = (point_ids(side + 0.5).tolist() for side in (points[:, :2], points[:, 2:]))
        indices = [
            (ids[first][one], ids[second][other])
            for one, other in zip(*sides, strict=True)
            if one in ids[first] and other in ids[second]
        ]
        geometry = pycolmap.TwoViewGeometry()
        geometry.inlier_matches = np.array(indices, np.uint32).reshape(-1, 2)
        correspondences.add_two_view_geometry(first + 1, second + 1, geometry)
    correspondences.finalize()
    max_error = 4 * options.noise
    settings = pycolmap.IncrementalTriangulatorOptions(
        ignore_two_view_tracks=False,
        merge_max_reproj_error=max_error,
        complete_max_reproj_error=max_error,
        random_seed=options.seed,
    )
    observations = pycolmap.ObservationManager(model, correspondences)
    triangulator = pycolmap.IncrementalTriangulator(correspondences, model, observations)
    for frame in sorted(ids):
        triangulator.triangulate_image(settings, frame + 1)
    triangulator.complete_all_tracks(settings)
    triangulator.merge_all_tracks(settings)
    observations.filter_all_points3D(max_error, settings.min_angle)
