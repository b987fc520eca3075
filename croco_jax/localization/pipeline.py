"""The `localize` pipeline, from a sequence of frames to the motions between them.

| Stage | Module |
|---|---|
| 1. Read and check the frames | `inputs` |
| 2. Find loop closure candidates, with an encoder or from the user's list | `view_graph` |
| 3. Match sequential and retrieved pairs into a view graph | `view_graph`, `pair_retrieval` |
| 4. Self-calibrate the camera, unless its intrinsics are given | `self_calibration` |
| 5. Bridge long stops, and reconstruct overlapping windows | `windows`, `submaps`, `colmap` |
| 6. Refuse intrinsics that the reconstruction contradicts | `self_calibration` |
| 7. Merge the submaps, and close their loops | `merging`, `pose_graph`, `global_adjustment` |
| 8. Choose and scale each pair's motion, and assemble the stretches | `motions`, `stretches` |
| 9. Score against any ground truth, and write the results | `outputs`, `exports`, `dense_cloud` |

Stages 2 to 7 cache their results in the output folder, so a second run resumes the first.
"""

import collections
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import croco_jax
from croco_jax.data.scene import Scene
from croco_jax.errors import InputError
from croco_jax.formats import colmap_files
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import (
    colmap,
    dense_cloud,
    exports,
    matchers,
    merging,
    motions,
    outputs,
    pair_retrieval,
    self_calibration,
    stretches,
    submaps,
    undistortion,
    view_graph,
    windows,
)
from croco_jax.localization.inputs import LocalizeInputs, prepare_images
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.localization.view_graph import ExtraPairs, Pair, ViewGraph
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import PairMatcher
from croco_jax.metrics import trajectory
from croco_jax.utils import files, host, output_folder
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

# Suspect intrinsics are compared with a self-calibration on this many frames.
_FRAMES_TO_RECALIBRATE = 12


def localize(
    inputs: LocalizeInputs, out: Path, settings: LocalizeSettings, explicit: Collection[str] = ()
) -> dict[str, Any]:
    """Estimates the motion between each two consecutive frames, and writes the results.

    Args:
        inputs: The footage, and what the user knows of its camera, times and ground truth.
        out: The output folder. An earlier run in it is resumed, and its results are replaced.
        settings: The method.
        explicit: The config keys that the user has set, which must not be without effect.

    Returns:
        The result that the command prints.
    """
    matchers.require_extras(settings)
    colmap_files.configure_logging()
    with output_folder.held(out, outputs.MANIFEST, (outputs.MOTIONS, outputs.STAGES)):
        return _run_stages(inputs, out, settings, explicit)


def _run_stages(
    inputs: LocalizeInputs, out: Path, settings: LocalizeSettings, explicit: Collection[str]
) -> dict[str, Any]:
    # 1. Read and check the frames, and the user's other files.
    scene = _open_scene(inputs, out, settings, explicit)
    shown_pair = [scene.names.require(name, "--show") for name in inputs.show or ()]
    images = prepare_images(scene, settings.picture, inputs.mask)
    calibrated = all(image.lens.calibrated for image in images)
    if not calibrated and not settings.has_keypoints:
        raise InputError(
            "self-calibration needs keypoints; give --intrinsics, or set matcher.detector"
        )
    extra_pairs: ExtraPairs = {}
    if settings.pairs.extra:
        path = files.local_path(settings.pairs.extra)
        extra_pairs = view_graph.read_extra_pairs(path, scene.names, images)
    output_folder.require_ours(out, exports.FILES, outputs.claim_folder(out))
    pointmaps = matchers.load_pointmap_models(settings, functools.partial(_stage, out))
    keypoint_stage = _stage(out, "keypoints", matchers.signature(settings))
    matcher = matchers.build(settings, keypoint_stage, pointmaps.matcher)
    pair_matcher = PairMatcher(matcher, settings.effort, settings.verification, settings.seed)

    # 2. Find loop closure candidates with an encoder.
    retrieved = view_graph.loop_closure_pairs(
        images, settings.revisits, functools.partial(_stage, out)
    )
    sfm = _Sfm(out, scene, settings, images, pair_matcher, retrieved, extra_pairs)

    # 3. Match those, the sequential pairs and what VLAD retrieves into a view graph.
    graph = sfm.match()

    # 4. Self-calibrate the camera.
    if not calibrated:
        graph = sfm.self_calibrate(graph)

    # 5. Reconstruct with COLMAP, and once more if given intrinsics prove to be a fisheye's.
    models = sfm.reconstruct(graph)
    if calibrated and (fisheye := sfm.detect_fisheye(graph, models)):
        graph = sfm.update_lenses([fisheye] * len(images), graph)
        models = sfm.reconstruct(graph)

    # 6. Refuse wrong intrinsics, or a zoom.
    if settings.check_camera:
        sfm.check_camera(graph, models)

    # 7. Merge the submaps, and close their loops.
    groups = sfm.merge(models)

    # 8. Take each pair's motion from them or from the view graph, scale, and assemble.
    estimated = motions.choose_motions(
        scene.consecutive(), groups, graph, sfm.images, scene.times, settings
    )
    clock = scene.clock if settings.sfm.join else None
    estimated = motions.scale_motions(estimated, settings.step or 1.0, clock)
    assembled, estimated = stretches.assemble(estimated, groups, sfm.lenses, sfm.options.noise)

    # 9. Score against any ground truth, and write the results.
    metric = bool(settings.step)
    ground_truth = [view.cam_from_world for view in scene.views]
    errors = motions.motion_errors(estimated, ground_truth, rescale=not metric)
    result = _summarize(scene, estimated, errors, sfm.lenses[0], metric)
    result |= stretches.summarize(assembled)
    unit = "metres" if metric else "median steps (no scale)"
    result |= _trajectory_error(scene, assembled[0], metric)
    contents: dict[str, bytes | Path] = {
        **_export(sfm, assembled[0], graph, pointmaps, inputs.undistort),
        **stretches.encode(assembled, scene.views, sfm.names, unit),
        **outputs.pair_visualizations(scene, sfm.images, graph, pair_matcher, shown_pair),
        **outputs.motion_files(scene, estimated, assembled[0], sfm.images[0], unit, errors),
    }
    image_folder = os.path.relpath(scene.root.resolve(), out.resolve())
    metadata = {"images": image_folder, "config": settings.model_dump(), "result": result}
    outputs.publish(out, contents, metadata | stretches.describe(assembled, estimated))
    return result | {"file": str(out / outputs.MOTIONS)}


def _open_scene(
    inputs: LocalizeInputs, out: Path, settings: LocalizeSettings, explicit: Collection[str]
) -> Scene:
    """Opens the footage, and checks that the output folder and the settings suit it."""
    scene = inputs.open(out / outputs.FRAMES)
    root = scene.root.resolve()
    if root == out.resolve() or root.is_relative_to((out / undistortion.FOLDER).resolve()):
        raise InputError(f"{out}: holds the frames; choose another folder for the output")
    if settings.max_seconds and scene.times is None:
        if "max_seconds" in explicit:
            raise InputError("max_seconds: would have no effect, since the frames have no --times")
        _log.info("The frames have no times, so no pair is dropped for max_seconds")
    return scene


def _stage(out: Path, name: str, *dependencies: Any) -> Stage:
    """Opens the cache of one stage, which is emptied if its `dependencies` have changed."""
    signature = files.digest([croco_jax.__version__, *dependencies])
    return Stage(out / outputs.STAGES / name, signature)


@dataclasses.dataclass
class _Sfm:
    """Stages 3 to 7, which share the images' lenses and refine them.

    Attributes:
        images: Each frame as it is matched, with the current estimate of its lens.
        retrieved: The loop closure candidates that an encoder has retrieved.
        extra_pairs: The loop closures that the user has listed.
    """

    out: Path
    scene: Scene
    settings: LocalizeSettings
    images: list[MatchImage]
    pair_matcher: PairMatcher
    retrieved: Sequence[Pair]
    extra_pairs: ExtraPairs

    def __post_init__(self) -> None:
        settings, scene, first = self.settings, self.scene, self.images[0]
        # COLMAP names an image by its path from the image folder.
        self.names = [os.path.relpath(view.files[0], scene.root) for view in scene.views]
        distortion_missing = first.lens.origin == "given" and not scene.views[0].distortion.terms
        self.options = colmap.MapperOptions(
            mapper=settings.sfm.mapper or "incremental",
            seed=settings.seed,
            # In stored pixels: one pixel of the matched image, at the default threshold of 1.5.
            noise=settings.verification.threshold / 1.5 * first.shrunk_by,
            matches_per_pair=settings.sfm.enough,
            refine_focal=False,
            refine_distortion=settings.sfm.refine_distortion and distortion_missing,
            image_folder=scene.root,
        )
        self._lens_stage = _stage(self.out, "lenses", self.options.noise, settings.sfm.enough)
        self._found: Collection[Pair] = ()  # The verified pairs that `pair_retrieval` has added.
        # The pairs that the last `reconstruct` has put into its windows, and those it has left out.
        self._in_windows: ViewGraph = {}
        self._loop_closures: ViewGraph = {}

    @property
    def lenses(self) -> list[Lens]:
        """The current estimate of each frame's lens."""
        return [image.lens for image in self.images]

    def _with_lenses(self, lenses: Sequence[Lens]) -> list[MatchImage]:
        pairs = zip(self.images, lenses, strict=True)
        return [dataclasses.replace(image, lens=lens) for image, lens in pairs]

    def _matcher(
        self, images: Sequence[MatchImage], extra_pairs: ExtraPairs
    ) -> view_graph.SequentialMatcher:
        settings = self.settings
        # The numbers of inliers are checked after the cache, so changing them costs no matching.
        verification = settings.verification.model_dump(include={"threshold", "standstill"})
        matcher, rematching = matchers.signature(settings), dict(settings.effort)
        # "links" is the folder in which existing outputs keep their two-view geometries.
        stage = _stage(self.out, "links", matcher, settings.seed, rematching, verification)
        sequences = [view.sequence for view in self.scene.views]
        return view_graph.SequentialMatcher(
            images, sequences, self.pair_matcher, stage, settings, extra_pairs
        )

    def match(self) -> ViewGraph:
        """Returns the view graph of the sequential pairs, loop closures and retrieved pairs."""
        settings, matcher = self.settings, self._matcher(self.images, self.extra_pairs)
        graph = matcher.match_all(self.retrieved)
        if not (settings.pairs.retrieved and settings.sfm.mapper):
            return graph
        signature = matchers.signature(settings)
        detect = matchers.sift_detector(settings, _stage(self.out, "keypoints", signature))
        stage = _stage(self.out, "retrieval", signature, settings.seed)
        found = pair_retrieval.PairRetrieval(matcher, detect, stage).find(graph)
        self._found = set(found)
        return self._consistent(dict(sorted((graph | found).items())))

    def _consistent(self, graph: ViewGraph) -> ViewGraph:
        """Drops the retrieved pairs whose rotation is wrong, which takes calibrated lenses."""
        if not all(lens.calibrated for lens in self.lenses):
            return graph
        return pair_retrieval.without_inconsistent_loops(graph, self._found)

    def self_calibrate(self, graph: ViewGraph) -> ViewGraph:
        """Estimates the lenses that were not given, and returns the view graph for them."""
        lenses = self_calibration.self_calibrate(
            self.lenses, graph, self.names, self.options, self._lens_stage
        )
        return self.update_lenses(lenses, graph)

    def update_lenses(self, lenses: Sequence[Lens], graph: ViewGraph) -> ViewGraph:
        """Gives the images new lenses, and returns the view graph as verified with them."""
        self.images = self._with_lenses(lenses)
        if any(lens.distortion.fisheye for lens in lenses):
            return self.match()  # The matches near a fisheye's rim were rejected as outliers.
        return self._consistent(view_graph.verify_again(graph, self.images, self.pair_matcher))

    def reconstruct(self, graph: ViewGraph) -> list[Path]:
        """Returns the folders of COLMAP's models, of which there are none without a mapper."""
        if not self.settings.sfm.mapper:
            return []
        lenses, options, settings = self.lenses, self._mapper_options(), self.settings.sfm
        matcher = self._matcher(self.images, self.extra_pairs)
        graph = view_graph.bridge_stops(graph, len(lenses), matcher.match_pair)
        # Without merging, the windows are the only use of a loop closure.
        others = {*self.retrieved, *self._found, *self.extra_pairs} if settings.join else ()
        parts = windows.cut(graph, settings.window, others)
        self._in_windows = {pair: edge for part in parts for pair, edge in part.items()}
        self._loop_closures = {pair: graph[pair] for pair in graph if pair not in self._in_windows}
        stage = _stage(self.out, "models", options[:-1])  # All but `image_folder`, which may move.
        return submaps.reconstruct_windows(parts, self.names, lenses, options, stage, settings.join)

    def _mapper_options(self) -> colmap.MapperOptions:
        if len(set(self.lenses)) > 1:  # Each was calibrated alone, so they are refined together.
            return self.options._replace(refine_focal=True, refine_distortion=True)
        return self.options

    def merge(self, models: Sequence[Path]) -> list[Reconstruction]:
        """Returns the submaps of the last `reconstruct`, merged where they share a scale."""
        parts, options = (
            submaps.read_submaps(models, self.settings.sfm.join),
            self._mapper_options(),
        )
        if not (parts and self.settings.sfm.join):
            return merging.numbered(parts)
        stage = _stage(self.out, "merged", options[:-1])
        graphs = self._in_windows, self._loop_closures
        return merging.merge(parts, *graphs, self.lenses, options, stage)

    def detect_fisheye(self, graph: ViewGraph, models: Sequence[Path]) -> Lens | None:
        """Returns the given lens as a fisheye, if that explains the frames better."""
        if not self.settings.has_keypoints:  # Without tracks, chance would decide the comparison.
            return None
        lens = self.lenses[0]
        if len(set(self.lenses)) > 1 or not self_calibration.may_be_fisheye(lens, models):
            return None
        return self_calibration.fit_fisheye(lens, graph, self.names, self.options, self._lens_stage)

    def check_camera(self, graph: ViewGraph, models: Sequence[Path]) -> None:
        """Raises an `InputError` if the reconstructions show a zoom or contradict the lenses."""
        lenses, names = self.lenses, [view.name for view in self.scene.views]
        check = functools.partial(
            self_calibration.check_model, lenses=lenses, names=names, options=self.options
        )
        with host.thread_pool() as pool:
            suspect = sum(pool.map(check, models))
        if len(set(lenses)) > 1 or lenses[0].origin != "given" or 2 * suspect <= len(models):
            return
        # Wrong intrinsics may have led most models into a local minimum, so a few frames are
        # matched and reconstructed again without them.
        frames = self_calibration.most_rotating_frames(
            graph, list(range(len(lenses))), _FRAMES_TO_RECALIBRATE
        )
        guess = Lens.centred(lenses[0].size, None)
        matcher = self._matcher(self._with_lenses([guess] * len(lenses)), {})
        nearby = itertools.combinations(frames, 2)
        pairs = [(a, b) for a, b in nearby if b - a <= 2 or (a, b) in self._found]
        uncalibrated = {pair: edge for pair in pairs if (edge := matcher.match_pair(pair))}
        self_calibration.check_by_self_calibration(
            lenses[0], uncalibrated, self.names, self.options
        )


def _export(
    sfm: _Sfm,
    stretch: Reconstruction,
    graph: ViewGraph,
    pointmaps: matchers.PointmapModels,
    undistort: bool,
) -> dict[str, bytes | Path]:
    """Returns the files that give `stretch` to other tools, by their paths in the output folder."""
    out, scene, images = sfm.out, sfm.scene, sfm.images
    if not len(stretch.points):
        stretch = exports.triangulate_pairs(stretch, graph, images)
    folder = os.path.relpath(scene.root.resolve(), out.resolve())
    paths = [Path(folder, os.path.relpath(v.files[0], scene.root)).as_posix() for v in scene.views]
    contents: dict[str, bytes | Path] = {
        **exports.cloud_files(exports.POINTS, stretch.points, stretch.colors, stretch, images[0]),
        **exports.nerfstudio_files(stretch, paths, images),
    }
    if undistort:
        stage = _stage(out, "undistorted", list(dict.fromkeys(stretch.lenses.values())))
        keys = [image.key for image in images]
        contents |= undistortion.undistorted_files(stretch, scene.views, keys, stage)
    if model := pointmaps.dense:
        stage, limit = _stage(out, "depth", model.signature), sfm.settings.dense.max_points
        cloud = dense_cloud.fuse(stretch, images, model.depth, limit, stage)
        contents |= exports.cloud_files(dense_cloud.DENSE, *cloud, stretch, images[0])
    return contents


def _trajectory_error(scene: Scene, stretch: Reconstruction, metric: bool) -> dict[str, Any]:
    """Returns the absolute trajectory error of `stretch`, if three frames have ground truth."""
    truth = {frame: scene.views[frame].cam_from_world for frame in stretch.cam_from_world}
    known = {frame: pose for frame, pose in truth.items() if pose is not None}
    if len(known) < 3:
        return {}
    centres = np.array([stretch.centre(frame) for frame in known])
    true_centres = np.linalg.inv(list(known.values()))[:, :3, 3]
    error = trajectory.absolute_error(centres, true_centres, with_scale=not metric)
    return {"ate_m": error, "ate_frames": len(known)}


def _summarize(
    scene: Scene,
    estimated: Sequence[motions.Motion],
    errors: motions.MotionErrors | None,
    lens: Lens,
    metric: bool,
) -> dict[str, Any]:
    """Returns the command's result, and logs what limits it: unmeasured pairs, or no scale."""
    counts = collections.Counter(motion.source for motion in estimated)
    result: dict[str, Any] = {
        "pairs": len(estimated),
        **{source: counts[source] for source in ("sfm", "essential", "none")},
        "scale": "metres" if metric else "unknown",
        "intrinsics": list(lens.camera),
        "distortion": list(lens.distortion.terms),
        "camera_model": lens.to_colmap().model_name,
    }
    if errors:
        result["mean_rotation_rad"] = float(np.nanmean(errors.rotation))
        result["mean_translation_m"] = float(np.nanmean(errors.translation))
    if counts["none"]:
        pair = next(motion.pair for motion in estimated if motion.source == "none")
        names = " to ".join(scene.views[frame].name for frame in pair)
        _log.warning(
            f"Nothing was measured for {counts['none']} of {len(estimated)} pairs, such as {names}"
        )
    if not metric:
        message = "The motions have no scale: their median step is 1. --config.step=METRES gives it"
        if errors:
            message += ". For the errors, they were scaled to the true median step"
        _log.info(message)
    return result
