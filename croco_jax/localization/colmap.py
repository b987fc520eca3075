"""The keypoints of some frames, and each pair's matches as indices of those.

Reconstructing some frames with COLMAP, whose first pixel's centre is at (0.5, 0.5).

An image's id is its position in the sequence plus one.
"""

import collections
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pycolmap
import scipy.sparse
import scipy.sparse.csgraph

from croco_jax.data.scene import evenly_spaced
from croco_jax.geometry.cameras import Lens
from croco_jax.localization.view_graph import Graph, Pair
from croco_jax.matching.matcher import as_keys

_GRID = 12

Keypoints = dict[int, np.ndarray]
Indices = dict[Pair, np.ndarray]


def _indexed(points: dict[Pair, np.ndarray]) -> tuple[Keypoints, Indices]:
    seen = collections.defaultdict(list)
    for (first, second), matches in points.items():
        seen[first].append(as_keys(matches[:, :2]))
        seen[second].append(as_keys(matches[:, 2:]))
    keys = {frame: np.unique(np.concatenate(parts)) for frame, parts in sorted(seen.items())}
    indices = {
        (first, second): np.stack(
            [
                np.searchsorted(keys[first], as_keys(matches[:, :2])),
                np.searchsorted(keys[second], as_keys(matches[:, 2:])),
            ],
            axis=-1,
        )
        for (first, second), matches in points.items()
    }
    return {frame: own[:, None].view(np.float32) for frame, own in keys.items()}, indices


def _evenly(places: np.ndarray, rank: np.ndarray) -> np.ndarray:
    """An order with the best of every part of the image first, then the second best, and so on.

    The longest tracks alone would all be on the horizon, and on the car in front.
    """
    shares = (places - places.min(axis=0)) / (np.ptp(places, axis=0) + 1)
    cell = (shares * _GRID).astype(int) @ [1, _GRID]
    order = np.lexsort((-rank, cell))
    turn = np.arange(len(order)) - np.searchsorted(cell[order], cell[order])
    return order[np.argsort(turn, kind="stable")]


def _thinned(points: dict[Pair, np.ndarray], enough: int) -> dict[Pair, np.ndarray]:
    """Drops whole tracks, the shortest first, as far as every pair keeps `enough` matches."""
    keypoints, indices = _indexed(points)
    *starts, count = np.cumsum([0, *map(len, keypoints.values())])
    start = dict(zip(keypoints, starts, strict=True))
    ends = {pair: own + np.array([start[n] for n in pair]) for pair, own in indices.items()}
    rows, columns = np.concatenate(list(ends.values())).T
    joined = scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (count, count))
    track = scipy.sparse.csgraph.connected_components(joined, directed=False)[1]
    length = np.bincount(track)
    rank, kept = length + np.random.default_rng(0).random(len(length)), np.zeros(len(length), bool)
    for pair, own in ends.items():
        tracks = track[own[:, 0]]
        kept[tracks[_evenly(points[pair][:, :2], rank[tracks])[:enough]]] = True
    return {pair: points[pair][kept[track[own[:, 0]]]] for pair, own in ends.items()}


def build_tracks(graph: Graph, enough: int | None) -> tuple[Keypoints, Indices]:
    points = {pair: edge.points() for pair, edge in graph.items()}
    return _indexed(_thinned(points, enough) if enough else points)


_SMALLEST_MODEL = 3
_POINTS_A_FRAME = 40  # That `refit` takes.
_EXPLAINED, _CLEARLY = 0.95, 1.1
Free = Literal["nothing", "focal", "aspect", "all", "each"]

pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)


class Mapping(NamedTuple):
    """Attributes:
    noise: Of a good match, in pixels of the stored images.
    enough: Matches of a pair, beyond which tracks are dropped.
    images: The folder in which the points' colours are looked up.
    """

    mapper: str
    seed: int
    noise: float
    enough: int | None
    refine_focal: bool
    refine_distortion: bool
    images: Path


def _camera(lens: Lens, camera_id: int) -> pycolmap.Camera:
    camera = lens.to_colmap()
    camera.camera_id, camera.has_prior_focal_length = camera_id, True
    return camera


def _write_database(
    path: Path, graph: Graph, names: Sequence[str], lenses: Sequence[Lens], enough: int | None
) -> int:
    """Returns the number of keypoints."""
    keypoints, indices = build_tracks(graph, enough)
    with pycolmap.Database.open(path) as database, pycolmap.DatabaseTransaction(database):
        cameras: dict[Lens, int] = {}
        for frame, own in keypoints.items():
            if lenses[frame] not in cameras:
                camera = _camera(lenses[frame], cameras.setdefault(lenses[frame], len(cameras) + 1))
                rig = pycolmap.Rig(rig_id=camera.camera_id)
                rig.add_ref_sensor(camera.sensor_id)
                database.write_camera(camera, True)
                database.write_rig(rig, True)
            image = pycolmap.Image(
                name=names[frame], camera_id=cameras[lenses[frame]], image_id=frame + 1
            )
            shot = pycolmap.Frame(frame_id=frame + 1, rig_id=image.camera_id)
            shot.add_data_id(image.data_id)
            database.write_image(image, True)
            database.write_frame(shot, True)
            database.write_keypoints(frame + 1, own + 0.5)
        kinds = pycolmap.TwoViewGeometryConfiguration
        for (first, second), edge in graph.items():
            geometry = pycolmap.TwoViewGeometry()
            geometry.config = kinds.PANORAMIC if edge.still else kinds.CALIBRATED
            geometry.inlier_matches = indices[first, second].astype(np.uint32)
            geometry.cam2_from_cam1 = pycolmap.Rigid3d(edge.second_from_first[:3])
            database.write_two_view_geometry(first + 1, second + 1, geometry)
    return sum(map(len, keypoints.values()))


def _shared(how: Mapping) -> dict[str, Any]:
    # One thread, because several give another result each time.
    return {"num_threads": 1, "random_seed": how.seed, "min_model_size": _SMALLEST_MODEL}


def _incremental(how: Mapping) -> pycolmap.IncrementalPipelineOptions:
    options = pycolmap.IncrementalPipelineOptions(**_shared(how))
    options.ba_refine_focal_length = options.ba_refine_extra_params = how.refine_focal
    options.ba_global_frames_ratio = options.ba_global_points_ratio = 1.5
    options.ba_global_max_refinements, options.ba_local_max_refinements = 2, 1
    options.ba_global_function_tolerance = options.ba_local_function_tolerance = 1e-4
    mapper, triangulation = options.mapper, options.triangulation
    # The defaults refuse to start from a camera that moves along its axis, as a car's does.
    mapper.init_max_forward_motion, mapper.init_min_tri_angle = 1.0, 2.0
    mapper.init_min_num_inliers, mapper.abs_pose_min_num_inliers = 50, 12
    mapper.abs_pose_refine_focal_length = mapper.abs_pose_refine_extra_params = False
    # Its least angle for a point, 1.5 degrees, stays: with less, the cars ahead bend the scale.
    mapper.init_max_error = mapper.filter_max_reproj_error = 4 * how.noise
    triangulation.merge_max_reproj_error = triangulation.complete_max_reproj_error = 4 * how.noise
    mapper.abs_pose_max_error, triangulation.ignore_two_view_tracks = 12 * how.noise, False
    return options


def _global(how: Mapping) -> pycolmap.GlobalPipelineOptions:
    options = pycolmap.GlobalPipelineOptions(**_shared(how), decompose_relative_pose=False)
    adjustment = options.mapper.bundle_adjustment
    adjustment.refine_focal_length = adjustment.refine_extra_params = how.refine_focal
    adjustment.min_track_length, adjustment.ceres.solver_options.num_threads = 2, 1
    options.mapper.retriangulation.ignore_two_view_tracks = False
    options.mapper.global_positioning.use_gpu = adjustment.ceres.use_gpu = False
    return options


def _polish(model: pycolmap.Reconstruction, how: Mapping, refine_centre: bool = False) -> None:
    """COLMAP's own last adjustment gives wrong matches their full weight."""
    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.refine_focal_length, options.refine_extra_params = (
        how.refine_focal,
        how.refine_distortion,
    )
    options.refine_principal_point = refine_centre
    options.ceres.loss_function_type = pycolmap.LossFunctionType.CAUCHY
    options.ceres.loss_function_scale = how.noise
    solver = options.ceres.solver_options
    solver.num_threads, solver.function_tolerance, solver.max_num_iterations = 1, 1e-5, 50
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in sorted(model.reg_image_ids()):
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    pycolmap.create_default_bundle_adjuster(options, config, model).solve()
    model.update_point_3d_errors()


class Refit(NamedTuple):
    """A model's frames after another bundle adjustment, in the order of the sequence.

    Attributes:
        errors: The mean reprojection error of the points that each frame sees, in pixels.
    """

    frames: list[int]
    lenses: list[Lens]
    rotations: np.ndarray
    errors: np.ndarray

    @property
    def error(self) -> float:
        return float(self.errors.mean())


def refit(model: pycolmap.Reconstruction, how: Mapping, free: Free) -> Refit | None:
    """Adjusts a thinned copy of a model, whose points are each seen three times or more.

    Args:
        model: It is left as it is.
        how: Its distortion is refined as in the model.
        free: What else is refined: "nothing"; the shared "focal" length; that and the pixels'
            "aspect"; "all" of the shared intrinsics; or "each" frame's own focal length.
    """
    ids, copy = sorted(model.reg_image_ids()), pycolmap.Reconstruction()
    for n in ids:
        image = model.image(n)
        lens, number = Lens.from_colmap(image.camera), n if free == "each" else image.camera_id
        if free in ("aspect", "all"):  # A model with two focal lengths.
            lens = lens._replace(camera=lens.camera._replace(fy=lens.camera.fy + 1e-6))
            if how.refine_distortion:  # Its further terms may have made up for the intrinsics.
                lens = lens._replace(distortion=lens.distortion._replace(terms=()))
        if not copy.exists_camera(number):
            copy.add_camera_with_trivial_rig(_camera(lens, number))
        points = np.reshape([point.xy for point in image.points2D], (-1, 2))
        own = pycolmap.Image(name=image.name, keypoints=points, camera_id=number, image_id=n)
        copy.add_image_with_trivial_frame(own, image.cam_from_world())
    long = [n for n in sorted(model.point3D_ids()) if model.point3D(n).track.length() > 2]
    for n in evenly_spaced(long, _POINTS_A_FRAME * max(len(ids), 20)):
        copy.add_point3D(model.point3D(n).xyz, model.point3D(n).track)
    if not long:
        return None
    distortion = how.refine_distortion if free == "nothing" else free != "each"
    how = how._replace(refine_focal=free != "nothing", refine_distortion=distortion)
    if free in ("aspect", "all"):
        _polish(copy, how._replace(refine_distortion=False), refine_centre=free == "all")
    _polish(copy, how, refine_centre=free == "all")
    images, errors = [copy.image(n) for n in ids], []
    for image in images:
        seen = [copy.point3D(point.point3D_id).error for point in image.get_observation_points2D()]
        errors.append(np.minimum(seen, 4 * how.noise).mean() if seen else how.noise)
    return Refit(
        [n - 1 for n in ids],
        [Lens.from_colmap(image.camera) for image in images],
        np.array([image.cam_from_world().rotation.matrix() for image in images]),
        np.array(errors),
    )


def _mapped(database: Path, mapper: str, how: Mapping) -> list[pycolmap.Reconstruction]:
    pycolmap.set_random_seed(how.seed)
    with tempfile.TemporaryDirectory() as unused:
        if mapper == "global":
            found = pycolmap.global_mapping(database, how.images, unused, _global(how))
        else:
            found = pycolmap.incremental_mapping(database, how.images, unused, _incremental(how))
    models = [
        m for m in found.values() if m.num_reg_images() >= _SMALLEST_MODEL and m.num_points3D()
    ]
    for model in models:
        _polish(model, how)
    return sorted(models, key=lambda model: -model.num_reg_images())


def fit(model: pycolmap.Reconstruction, how: Mapping) -> float:
    """Grows with the number of keypoints that the model explains, and with how well it does."""
    return model.compute_num_observations() / (how.noise + model.compute_mean_reprojection_error())


def reconstruct(
    graph: Graph, names: Sequence[str], lenses: Sequence[Lens], how: Mapping
) -> list[pycolmap.Reconstruction]:
    """The models that the frames of `graph` form, the largest first."""
    if all(edge.still for edge in graph.values()):
        return []
    with tempfile.TemporaryDirectory() as folder:
        database = Path(folder, "database.db")
        keypoints = _write_database(database, graph, names, lenses, how.enough)
        models = _mapped(database, how.mapper, how)
        explained = sum(model.compute_num_observations() for model in models)
        if how.mapper != "global" or explained >= _EXPLAINED * keypoints:
            return models
        # The global mapper starts from the pairs' own motions, which a plane can make wrong.
        others = _mapped(database, "incremental", how)
    ours, theirs = (sum(fit(model, how) for model in found) for found in (models, others))
    return others if theirs > _CLEARLY * ours else models
