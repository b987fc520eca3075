"""`localize`, stage by stage."""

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
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import (
    colmap,
    inputs,
    matchers,
    motions,
    outputs,
    self_calibration,
    submaps,
    view_graph,
)
from croco_jax.localization.inputs import LocalizeInputs
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.localization.view_graph import Graph, Pair
from croco_jax.matching.matcher import MatchImage
from croco_jax.matching.two_view import PairMatcher
from croco_jax.utils import files, host, output_folder
from croco_jax.utils.stage import Stage

_log = logging.getLogger(__name__)

_FRAMES_COMPARED = 12  # On which doubtful intrinsics are compared with found ones.


@dataclasses.dataclass
class _Run:
    out: Path
    scene: Scene
    pictures: list[MatchImage]
    settings: LocalizeSettings

    def stage(self, name: str, *inputs: Any) -> Stage:
        signature = files.digest([croco_jax.__version__, *inputs])
        return Stage(self.out / outputs.STAGES / name, signature)

    @functools.cached_property
    def names(self) -> list[str]:
        """COLMAP's names: paths from the images' folder."""
        paths = (os.path.relpath(view.files[0], self.scene.root) for view in self.scene.views)
        return list(map(files.printable, paths))

    @functools.cached_property
    def how(self) -> colmap.Mapping:
        settings, first = self.settings, self.pictures[0]
        return colmap.Mapping(
            mapper=settings.sfm.mapper or "incremental",
            seed=settings.seed,
            noise=settings.verification.threshold / 1.5 * first.shrunk_by,
            enough=settings.sfm.enough,
            refine_focal=False,
            refine_distortion=settings.sfm.refine_distortion
            and first.lens.origin == "given"
            and not self.scene.views[0].distortion.terms,
            images=self.scene.root,
        )

    def sweep(self, linker: PairMatcher, extra: view_graph.Crops) -> view_graph.SequentialMatcher:
        settings = self.settings
        # How many inliers are enough is decided later, so changing that costs no matching.
        rules = settings.verification.model_dump(include={"threshold", "standstill"})
        stage = self.stage(
            "links", matchers.identity(settings), settings.seed, dict(settings.effort), rules
        )
        return view_graph.SequentialMatcher(
            self.pictures,
            [view.sequence for view in self.scene.views],
            linker,
            stage,
            settings,
            extra,
        )

    def _take(self, lenses: Sequence[Lens]) -> None:
        both = zip(self.pictures, lenses, strict=True)
        self.pictures = [dataclasses.replace(picture, lens=lens) for picture, lens in both]

    def solve(
        self, linker: PairMatcher, extra: view_graph.Crops, revisits: Sequence[Pair]
    ) -> tuple[Graph, list[Path]]:
        """Matches and reconstructs the frames, and leaves each picture with its final lens."""
        lenses, how, far = [p.lens for p in self.pictures], self.how, {*revisits, *extra}
        graph = self.sweep(linker, extra).run(revisits)
        stage = self.stage("lenses", how.noise, how.enough)
        if all(lens.calibrated for lens in lenses):
            models = self.reconstruct(graph, self.sweep(linker, extra), far)
            if len(set(lenses)) > 1 or not self_calibration.may_be_fisheye(lenses[0], models):
                return graph, models
            lens = self_calibration.with_lens_model(lenses[0], graph, self.names, how, stage)
            if lens == lenses[0]:
                return graph, models
            self._take([lens] * len(lenses))
        else:
            self._take(self_calibration.self_calibrate(lenses, graph, self.names, how, stage))
        if any(picture.lens.distortion.fisheye for picture in self.pictures):
            graph = self.sweep(linker, extra).run(revisits)  # Its rim has passed for outliers.
        else:
            graph = view_graph.verify_again(graph, self.pictures, linker)
        return graph, self.reconstruct(graph, self.sweep(linker, extra), far)

    def reconstruct(
        self, graph: Graph, sweep: view_graph.SequentialMatcher, far: set[Pair]
    ) -> list[Path]:
        if not self.settings.sfm.mapper:
            return []
        lenses, how = [picture.lens for picture in self.pictures], self.how
        if len(set(lenses)) > 1:  # Each was found alone, and their small errors must agree.
            how = how._replace(refine_focal=True, refine_distortion=True)
        graph = view_graph.bridge_stops(graph, len(lenses), sweep.edge)
        stage, size = self.stage("models", how[:-1]), self.settings.sfm.window
        return submaps.reconstruct_windows(graph, far, self.names, lenses, size, how, stage)

    def check_camera(self, models: Sequence[Path], graph: Graph, linker: PairMatcher) -> None:
        lenses, names = [p.lens for p in self.pictures], [view.name for view in self.scene.views]
        check = functools.partial(
            self_calibration.check_model, lenses=lenses, names=names, how=self.how
        )
        with host.thread_pool() as pool:
            strained = sum(pool.map(check, models))
        if len(set(lenses)) > 1 or lenses[0].origin != "given" or 2 * strained <= len(models):
            return
        frames = self_calibration.most_rotating_frames(
            graph, list(range(len(lenses))), _FRAMES_COMPARED
        )
        guess = Lens.centred(lenses[0].size, None)
        pictures = [dataclasses.replace(picture, lens=guess) for picture in self.pictures]
        sweep = dataclasses.replace(self.sweep(linker, {}), pictures=pictures)
        pairs = [(a, b) for a, b in itertools.combinations(frames, 2) if b - a <= 2]
        own = {pair: edge for pair in pairs if (edge := sweep.edge(pair))}
        self_calibration.check_by_self_calibration(lenses[0], own, self.names, self.how)

    def summary(
        self, found: Sequence[motions.Motion], errors: motions.MotionErrors | None
    ) -> dict[str, Any]:
        counts, lens = collections.Counter(motion.source for motion in found), self.pictures[0].lens
        result: dict[str, Any] = {
            "pairs": len(found),
            **{source: counts[source] for source in ("sfm", "essential", "none")},
            "scale": "metres" if self.settings.step else "unknown",
            "intrinsics": list(lens.camera),
            "distortion": list(lens.distortion.terms),
            "camera_model": lens.to_colmap().model_name,
        }
        if errors:
            result["mean_rotation_rad"] = float(np.nanmean(errors.rotation))
            result["mean_translation_m"] = float(np.nanmean(errors.translation))
        if counts["none"]:
            pair = next(motion.pair for motion in found if motion.source == "none")
            names = " to ".join(self.scene.views[n].name for n in pair)
            _log.warning(
                f"Nothing was measured for {counts['none']} of {len(found)} pairs, such as {names}"
            )
        if not self.settings.step:
            _log.info(
                "The motions have no scale: their median step is 1. --config.step=METRES gives it"
                + ". For the errors, they were scaled to the true median step" * bool(errors)
            )
        return result


def _localize(
    request: LocalizeInputs, out: Path, settings: LocalizeSettings, explicit: Collection[str]
) -> dict[str, Any]:
    scene = request.open(out / outputs.FRAMES)
    if out.resolve() == scene.root.resolve():
        raise InputError(f"{out}: holds the frames; choose another folder for the output")
    if settings.max_seconds and scene.times is None:
        if "max_seconds" in explicit:
            raise InputError("max_seconds: would have no effect, since the frames have no --times")
        _log.info("The frames have no times, so no pair is dropped for max_seconds")
    shown = [scene.names.require(name, "--show") for name in request.show or ()]
    run = _Run(out, scene, inputs.match_images(scene, settings.picture, request.mask), settings)
    extra: view_graph.Crops = {}
    if settings.pairs.extra:
        extra = view_graph.read_extra_pairs(
            files.local_path(settings.pairs.extra), scene.names, run.pictures
        )
    outputs.written(out)

    matcher = matchers.build(settings, run.stage("keypoints", matchers.identity(settings)))
    linker = PairMatcher(matcher, settings.effort, settings.verification, settings.seed)
    revisits = view_graph.loop_closure_pairs(run.pictures, settings.revisits, run.stage)
    graph, models = run.solve(linker, extra, revisits)
    if settings.check_camera:
        run.check_camera(models, graph, linker)
    steps, times = scene.consecutive(), scene.times
    found = motions.choose_motions(
        steps, submaps.read_submaps(models, settings.sfm.join), graph, run.pictures, times, settings
    )
    found = motions.scale_motions(
        found, settings.step or 1.0, scene.clock if settings.sfm.join else None
    )
    errors = motions.motion_errors(
        found, [view.cam_from_world for view in scene.views], not settings.step
    )

    result = run.summary(found, errors) | {"models": len(models)}
    made: dict[str, bytes | Path] = {
        **outputs.model_files(models),
        **outputs.pair_visualizations(scene, run.pictures, graph, linker, shown),
        **outputs.motion_files(scene, found, run.pictures[0], bool(settings.step), errors),
    }
    images = os.path.relpath(scene.root.resolve(), out.resolve())
    outputs.publish(
        out, made, {"images": images, "config": settings.model_dump(), "result": result}
    )
    return result | {"file": str(out / outputs.MOTIONS)}


def localize(
    request: LocalizeInputs, out: Path, settings: LocalizeSettings, explicit: Collection[str] = ()
) -> dict[str, Any]:
    """Writes all results into `out`. `explicit` are the config keys that the user has set."""
    matchers.require_extras(settings)
    with output_folder.held(out, outputs.RECEIPT, (outputs.MOTIONS, outputs.STAGES)):
        return _localize(request, out, settings, explicit)
