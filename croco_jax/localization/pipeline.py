"""`localize`, stage by stage."""

import collections
import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import croco_jax
from croco_jax import files, folders, pools
from croco_jax.data.scene import Scene
from croco_jax.data.stage import Stage
from croco_jax.errors import InputError
from croco_jax.localization import (
    calibrating,
    camera_checks,
    colmap,
    extra_pairs,
    frames,
    linking,
    matchers,
    motions,
    outputs,
    pieces,
    retrieving,
    scaling,
    scoring,
    showing,
    stops,
    windows,
)
from croco_jax.localization.graph import Graph, Pair
from croco_jax.localization.request import Request
from croco_jax.localization.settings import LocalizeSettings
from croco_jax.matching.effort import Linker
from croco_jax.matching.pictures import Picture

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Run:
    out: Path
    scene: Scene
    pictures: list[Picture]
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

    def sweep(self, linker: Linker, extra: linking.Crops) -> linking.Sweep:
        settings = self.settings
        # How many inliers are enough is decided later, so changing that costs no matching.
        rules = settings.verification.model_dump(include={"threshold", "standstill"})
        stage = self.stage(
            "links", matchers.identity(settings), settings.seed, dict(settings.effort), rules
        )
        return linking.Sweep(
            self.pictures,
            [view.sequence for view in self.scene.views],
            linker,
            stage,
            settings,
            extra,
        )

    def _telling_pairs(self, graph: Graph, sweep: linking.Sweep) -> list[np.ndarray]:
        def matches_of(pair: Pair) -> np.ndarray:
            return (graph.get(pair) or sweep.matched(pair)).sample()

        steps, lens = self.scene.consecutive(), self.pictures[0].lens
        return camera_checks.telling_pairs(graph, steps, matches_of, lens, self.how.noise)

    def match(self, linker: Linker, extra: linking.Crops, revisits: Sequence[Pair]) -> Graph:
        """Matches the frames, and leaves each picture with its final lens."""
        sweep, how = self.sweep(linker, extra), self.how
        graph = sweep.run(revisits)
        lenses = before = [picture.lens for picture in self.pictures]
        if not all(lens.calibrated for lens in before):
            stage = self.stage("lenses", how.noise, how.enough)
            lenses = calibrating.calibrated(before, graph, self.names, how, stage)
        elif len(set(before)) == 1 and self.settings.check_camera:
            pairs = self._telling_pairs(graph, sweep)
            lenses = [camera_checks.with_lens_model(before[0], pairs, how.noise)] * len(before)
        if lenses == before:
            return graph
        both = zip(self.pictures, lenses, strict=True)
        self.pictures = [dataclasses.replace(picture, lens=lens) for picture, lens in both]
        if any(lens.distortion.fisheye for lens in lenses):  # Its rim has passed for outliers.
            return self.sweep(linker, extra).run(revisits)
        return linking.verified_again(graph, self.pictures, linker)

    def reconstruct(self, graph: Graph, sweep: linking.Sweep, far: set[Pair]) -> list[Path]:
        if not self.settings.sfm.mapper:
            return []
        lenses, how = [picture.lens for picture in self.pictures], self.how
        if len(set(lenses)) > 1:  # Each was found alone, and their small errors must agree.
            how = how._replace(refine_focal=True, refine_distortion=True)
        graph = stops.bridged(graph, len(lenses), sweep.edge)
        stage, size = self.stage("models", how[:-1]), self.settings.sfm.window
        return windows.reconstruct(graph, far, self.names, lenses, size, how, stage)

    def check_camera(self, models: Sequence[Path], graph: Graph, sweep: linking.Sweep) -> None:
        lenses, names = [p.lens for p in self.pictures], [view.name for view in self.scene.views]
        check = functools.partial(
            camera_checks.check_model, lenses=lenses, names=names, how=self.how
        )
        with pools.thread_pool() as pool:
            list(pool.map(check, models))
        if not models and len(set(lenses)) == 1 and lenses[0].origin == "given":
            pairs = self._telling_pairs(graph, sweep)
            camera_checks.check_against_pairs(lenses[0], pairs, self.how.noise)

    def summary(
        self, found: Sequence[motions.Motion], errors: scoring.Errors | None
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
    request: Request, out: Path, settings: LocalizeSettings, explicit: Collection[str]
) -> dict[str, Any]:
    scene = request.open(out / outputs.FRAMES)
    if out.resolve() == scene.root.resolve():
        raise InputError(f"{out}: holds the frames; choose another folder for the output")
    if settings.max_seconds and scene.times is None:
        if "max_seconds" in explicit:
            raise InputError("max_seconds: would have no effect, since the frames have no --times")
        _log.info("The frames have no times, so no pair is dropped for max_seconds")
    shown = [scene.names.require(name, "--show") for name in request.show or ()]
    run = _Run(out, scene, frames.pictures(scene, settings.picture, request.mask), settings)
    extra: linking.Crops = {}
    if settings.pairs.extra:
        extra = extra_pairs.read(files.local_path(settings.pairs.extra), scene.names, run.pictures)
    outputs.written(out)

    matcher = matchers.build(settings, run.stage("keypoints", matchers.identity(settings)))
    linker = Linker(matcher, settings.effort, settings.verification, settings.seed)
    revisits = retrieving.revisits(run.pictures, settings.revisits, run.stage)
    graph = run.match(linker, extra, revisits)
    models = run.reconstruct(graph, run.sweep(linker, extra), {*revisits, *extra})
    if settings.check_camera:
        run.check_camera(models, graph, run.sweep(linker, extra))
    steps, times = scene.consecutive(), scene.times
    found = motions.choose(
        steps, pieces.read(models, settings.sfm.join), graph, run.pictures, times, settings
    )
    found = scaling.scaled(found, settings.step or 1.0, scene.clock if settings.sfm.join else None)
    errors = scoring.errors(found, [view.cam_from_world for view in scene.views], not settings.step)

    result = run.summary(found, errors) | {"models": len(models)}
    made: dict[str, bytes | Path] = {
        **outputs.of_models(models),
        **showing.pictures_of_a_pair(scene, run.pictures, graph, linker, shown),
        **outputs.of_motions(scene, found, run.pictures[0], bool(settings.step), errors),
    }
    images = os.path.relpath(scene.root.resolve(), out.resolve())
    outputs.publish(
        out, made, {"images": images, "config": settings.model_dump(), "result": result}
    )
    return result | {"file": str(out / outputs.MOTIONS)}


def localize(
    request: Request, out: Path, settings: LocalizeSettings, explicit: Collection[str] = ()
) -> dict[str, Any]:
    """Writes all results into `out`. `explicit` are the config keys that the user has set."""
    matchers.require_extras(settings)
    with folders.held(out, outputs.RECEIPT, (outputs.MOTIONS, outputs.STAGES)):
        return _localize(request, out, settings, explicit)
