"""Structure from motion with COLMAP: feature tracks, mapping and bundle adjustment.

Two conventions change at this border. COLMAP has the first pixel's centre at (0.5, 0.5), and its id
of an image is the frame's position in the sequence plus one.
"""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pycolmap
import scipy.sparse
import scipy.sparse.csgraph

from croco_jax.data.scene import evenly_spaced
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import colmap_database
from croco_jax.localization.view_graph import Pair, ViewGraph
from croco_jax.matching.matcher import point_ids

Keypoints = dict[int, np.ndarray]  # The [n, 2] matched keypoints of each frame.
MatchIndices = dict[Pair, np.ndarray]  # Each pair's [m, 2] matches, as indices of keypoints.
FreeIntrinsics = Literal["nothing", "focal", "aspect", "all", "focal_per_frame"]

_MIN_MODEL_FRAMES = 3
_GRID = 12  # Subsampled tracks are spread over this many cells per side of an image.
_REFIT_POINTS_PER_FRAME = 40
_MAX_CONJUGATE_GRADIENT_STEPS = 50
# If the global mapper triangulates a smaller fraction of the keypoints, the incremental mapper is
# tried too. Its models are taken if their score is higher by the margin.
_MIN_TRIANGULATED, _INCREMENTAL_MARGIN = 0.95, 1.1


class MapperOptions(NamedTuple):
    """The options of a reconstruction. All but the last are hashed, in order, to name its cache.

    Attributes:
        mapper: COLMAP's "global" or "incremental" mapper.
        seed: Seeds COLMAP.
        noise: The error of a good match, in pixels of the stored images. COLMAP's thresholds are
            multiples of it.
        matches_per_pair: Tracks are dropped as long as each pair keeps this many matches. None
            keeps all tracks.
        refine_focal: Whether mapping refines focal length and distortion, and the final bundle
            adjustment the focal length.
        refine_distortion: Whether the final bundle adjustment refines the distortion.
        image_folder: The folder from which the points' colours are read.
    """

    mapper: str
    seed: int
    noise: float
    matches_per_pair: int | None
    refine_focal: bool
    refine_distortion: bool
    image_folder: Path


def reconstruct(
    graph: ViewGraph, names: Sequence[str], lenses: Sequence[Lens], options: MapperOptions
) -> list[pycolmap.Reconstruction]:
    """Returns the models that COLMAP builds from a view graph, the largest first.

    Args:
        graph: The verified pairs among the frames to reconstruct.
        names: The path of every frame of the sequence, from `options.image_folder`.
        lenses: The lens of every frame of the sequence. Frames with equal ones share a camera.
        options: The mapper, and what it refines.
    """
    if all(edge.stationary for edge in graph.values()):
        return []
    matches = {pair: edge.points() for pair, edge in graph.items()}
    if options.matches_per_pair:
        matches = _subsample_tracks(matches, options.matches_per_pair)
    keypoints, indices = _index_keypoints(matches)
    enough = _MIN_TRIANGULATED * sum(map(len, keypoints.values()))
    with colmap_database.temporary(graph, keypoints, indices, names, lenses) as database:
        models = _run_mapper(database, options.mapper, options)
        triangulated = sum(model.compute_num_observations() for model in models)
        if options.mapper != "global" or triangulated >= enough:
            return models
        # The global mapper starts from the pairs' relative poses, which a plane can make wrong.
        incremental = _run_mapper(database, "incremental", options)
    global_score = sum(score(model, options) for model in models)
    incremental_score = sum(score(model, options) for model in incremental)
    return incremental if incremental_score > _INCREMENTAL_MARGIN * global_score else models


def score(model: pycolmap.Reconstruction, options: MapperOptions) -> float:
    """Rates a model by its number of observations, over its reprojection error plus the noise."""
    error = model.compute_mean_reprojection_error()
    return model.compute_num_observations() / (options.noise + error)


def _index_keypoints(matches: dict[Pair, np.ndarray]) -> tuple[Keypoints, MatchIndices]:
    """Converts matches from coordinates to indices into each frame's distinct keypoints."""
    matched = collections.defaultdict(list)
    for (first, second), points in matches.items():
        matched[first].append(point_ids(points[:, :2]))
        matched[second].append(point_ids(points[:, 2:]))
    ids = {frame: np.unique(np.concatenate(parts)) for frame, parts in sorted(matched.items())}
    indices = {}
    for (first, second), points in matches.items():
        in_first = np.searchsorted(ids[first], point_ids(points[:, :2]))
        in_second = np.searchsorted(ids[second], point_ids(points[:, 2:]))
        indices[first, second] = np.stack([in_first, in_second], axis=-1)
    return {frame: packed[:, None].view(np.float32) for frame, packed in ids.items()}, indices


def _spread_order(points: np.ndarray, priority: np.ndarray) -> np.ndarray:
    """Orders points so that the best of each grid cell come first, then the second best, and so on.

    The longest tracks alone would all be on the horizon, and on the car in front.
    """
    fractions = (points - points.min(axis=0)) / (np.ptp(points, axis=0) + 1)
    cell = (fractions * _GRID).astype(int) @ [1, _GRID]
    order = np.lexsort((-priority, cell))
    rank_in_cell = np.arange(len(order)) - np.searchsorted(cell[order], cell[order])
    return order[np.argsort(rank_in_cell, kind="stable")]


def _subsample_tracks(matches: dict[Pair, np.ndarray], per_pair: int) -> dict[Pair, np.ndarray]:
    """Drops whole tracks, the shortest first, as long as every pair keeps `per_pair` matches."""
    keypoints, indices = _index_keypoints(matches)
    # Tracks are the connected components of a graph whose nodes are the keypoints of all frames.
    *offsets, count = np.cumsum([0, *map(len, keypoints.values())])
    offset = dict(zip(keypoints, offsets, strict=True))
    nodes = {pair: indices[pair] + np.array([offset[frame] for frame in pair]) for pair in indices}
    rows, columns = np.concatenate(list(nodes.values())).T
    adjacency = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (count, count))
    track_of_node = scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]
    tracks = {pair: track_of_node[nodes[pair][:, 0]] for pair in nodes}
    lengths = np.bincount(track_of_node)
    priority = lengths + np.random.default_rng(0).random(len(lengths))  # Ties fall at random.
    kept = np.zeros(len(lengths), bool)
    for pair, points in matches.items():
        order = _spread_order(points[:, :2], priority[tracks[pair]])
        kept[tracks[pair][order[:per_pair]]] = True
    return {pair: points[kept[tracks[pair]]] for pair, points in matches.items()}


def _camera(lens: Lens, camera_id: int) -> pycolmap.Camera:
    camera = lens.to_colmap()
    camera.camera_id, camera.has_prior_focal_length = camera_id, True
    return camera


def _run_mapper(
    database: Path, mapper: str, options: MapperOptions
) -> list[pycolmap.Reconstruction]:
    """Runs one mapper and a robust bundle adjustment, and returns the models, largest first."""
    pycolmap.set_random_seed(options.seed)
    unused_output = database.with_name(mapper)
    unused_output.mkdir()
    paths = database, options.image_folder, unused_output
    if mapper == "global":
        mapped = pycolmap.global_mapping(*paths, _global_options(options))
    else:
        mapped = pycolmap.incremental_mapping(*paths, _incremental_options(options))
    models = [
        model
        for model in mapped.values()
        if model.num_reg_images() >= _MIN_MODEL_FRAMES and model.num_points3D()
    ]
    for model in models:
        bundle_adjust(model, options)
    return sorted(models, key=lambda model: -model.num_reg_images())


def _common_options(options: MapperOptions) -> dict[str, Any]:
    # With several threads, the result would differ from run to run.
    return {"num_threads": 1, "random_seed": options.seed, "min_model_size": _MIN_MODEL_FRAMES}


def _incremental_options(options: MapperOptions) -> pycolmap.IncrementalPipelineOptions:
    pipeline, noise = pycolmap.IncrementalPipelineOptions(**_common_options(options)), options.noise
    pipeline.ba_refine_focal_length = pipeline.ba_refine_extra_params = options.refine_focal
    pipeline.ba_global_frames_ratio = pipeline.ba_global_points_ratio = 1.5
    pipeline.ba_global_max_refinements, pipeline.ba_local_max_refinements = 2, 1
    pipeline.ba_global_function_tolerance = pipeline.ba_local_function_tolerance = 1e-4
    mapper, triangulation = pipeline.mapper, pipeline.triangulation
    # The defaults refuse to start from a camera that moves along its axis, as a car's does.
    mapper.init_max_forward_motion, mapper.init_min_tri_angle = 1.0, 2.0
    mapper.init_min_num_inliers, mapper.abs_pose_min_num_inliers = 50, 12
    mapper.abs_pose_refine_focal_length = mapper.abs_pose_refine_extra_params = False
    # The least triangulation angle stays at 1.5 degrees: with less, the cars ahead bend the scale.
    mapper.init_max_error = mapper.filter_max_reproj_error = 4 * noise
    triangulation.merge_max_reproj_error = triangulation.complete_max_reproj_error = 4 * noise
    mapper.abs_pose_max_error, triangulation.ignore_two_view_tracks = 12 * noise, False
    return pipeline


def _global_options(options: MapperOptions) -> pycolmap.GlobalPipelineOptions:
    common = _common_options(options)
    pipeline = pycolmap.GlobalPipelineOptions(**common, decompose_relative_pose=False)
    adjustment = pipeline.mapper.bundle_adjustment
    adjustment.refine_focal_length = adjustment.refine_extra_params = options.refine_focal
    adjustment.min_track_length, adjustment.ceres.solver_options.num_threads = 2, 1
    pipeline.mapper.retriangulation.ignore_two_view_tracks = False
    pipeline.mapper.global_positioning.use_gpu = adjustment.ceres.use_gpu = False
    return pipeline


def bundle_adjust(
    model: pycolmap.Reconstruction,
    options: MapperOptions,
    refine_principal_point: bool = False,
    iterations: int = 50,
    direct: bool | None = None,
) -> None:
    """Refines `model` in place by bundle adjustment with a Cauchy loss.

    The mappers' own last bundle adjustment gives wrong matches their full weight.

    Args:
        model: The reconstruction.
        options: The noise, and whether the focal length and the distortion are refined.
        refine_principal_point: Whether that is refined too.
        iterations: The largest number of steps.
        direct: Whether a step is solved by factorisation, or else by conjugate gradients. With
            None, COLMAP decides by the number of images.
    """
    adjustment = pycolmap.BundleAdjustmentOptions(print_summary=False)
    adjustment.refine_focal_length = options.refine_focal
    adjustment.refine_extra_params = options.refine_distortion
    adjustment.refine_principal_point = refine_principal_point
    adjustment.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    adjustment.ceres.loss_function_scale = options.noise
    solver = adjustment.ceres.solver_options
    solver.num_threads, solver.function_tolerance, solver.max_num_iterations = 1, 1e-5, iterations
    if direct is not None:
        least = adjustment.ceres.max_num_images_direct_dense_cpu_solver + 1
        most = model.num_images() if direct else 0
        adjustment.ceres.max_num_images_direct_sparse_cpu_solver = max(least, most)
        solver.max_linear_solver_iterations = _MAX_CONJUGATE_GRADIENT_STEPS
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in sorted(model.reg_image_ids()):
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(adjustment, config, model).solve()
    model.update_point_3d_errors()


class Refit(NamedTuple):
    """The frames of a model after a bundle adjustment in which some intrinsics were free.

    Attributes:
        frames: The positions of the frames in the sequence, in order.
        lenses: The refined lens of each.
        rotations: The [n, 3, 3] rotations of their `cam_from_world`.
        errors: The mean reprojection error of the points that each frame sees, in pixels. A point
            counts with at most four times the noise.
        redundancy: The number of measured coordinates, less the unknowns of the points and poses.
    """

    frames: list[int]
    lenses: list[Lens]
    rotations: np.ndarray
    errors: np.ndarray
    redundancy: int

    @property
    def error(self) -> float:
        """The mean reprojection error over the frames, in pixels."""
        return float(self.errors.mean())


def refit(
    model: pycolmap.Reconstruction, options: MapperOptions, free: FreeIntrinsics
) -> Refit | None:
    """Bundle-adjusts a subsampled copy of a model, to see how well other intrinsics would fit.

    Args:
        model: The reconstruction, which is left as it is.
        options: The options with which it was made.
        free: The intrinsics that are refined. "nothing" frees only what distortion the model
            refined. "focal" frees the shared focal length and the distortion, "aspect" also the
            pixel aspect ratio, and "all" also the principal point. "focal_per_frame" frees each
            frame's focal length, and nothing else.

    Returns:
        The refined frames, or None if no point is seen three times.
    """
    image_ids, copy = sorted(model.reg_image_ids()), pycolmap.Reconstruction()
    free_aspect = free in ("aspect", "all")
    for image_id in image_ids:
        image = model.image(image_id)
        lens = Lens.from_colmap(image.camera)
        camera_id = image_id if free == "focal_per_frame" else image.camera_id
        if free_aspect:  # Unequal focal lengths select a camera model that has two.
            lens = lens._replace(camera=lens.camera._replace(fy=lens.camera.fy + 1e-6))
            if options.refine_distortion:  # The refined terms may hide errors of the intrinsics.
                lens = lens._replace(distortion=lens.distortion._replace(terms=()))
        if not copy.exists_camera(camera_id):
            copy.add_camera_with_trivial_rig(_camera(lens, camera_id))
        points = np.reshape([point.xy for point in image.points2D], (-1, 2))
        copied = pycolmap.Image(keypoints=points, camera_id=camera_id, image_id=image_id)
        copy.add_image_with_trivial_frame(copied, image.cam_from_world())
    long_tracks = [n for n in sorted(model.point3D_ids()) if model.point3D(n).track.length() > 2]
    if not long_tracks:
        return None
    for n in evenly_spaced(long_tracks, _REFIT_POINTS_PER_FRAME * max(len(image_ids), 20)):
        copy.add_point3D(model.point3D(n).xyz, model.point3D(n).track)

    if free == "nothing":
        options = options._replace(refine_focal=False)
    else:
        options = options._replace(refine_focal=True, refine_distortion=free != "focal_per_frame")
    if free_aspect:
        without_distortion = options._replace(refine_distortion=False)
        bundle_adjust(copy, without_distortion, refine_principal_point=free == "all")
    bundle_adjust(copy, options, refine_principal_point=free == "all")

    images, errors = [copy.image(image_id) for image_id in image_ids], []
    for image in images:
        seen = [copy.point3D(point.point3D_id).error for point in image.get_observation_points2D()]
        errors.append(np.minimum(seen, 4 * options.noise).mean() if seen else options.noise)
    return Refit(
        [image_id - 1 for image_id in image_ids],
        [Lens.from_colmap(image.camera) for image in images],
        np.array([image.cam_from_world().rotation.matrix() for image in images]),
        np.array(errors),
        2 * copy.compute_num_observations() - 3 * copy.num_points3D() - (6 * len(images) - 7),
    )
