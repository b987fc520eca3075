"""Depth Hints: self-supervised metric depth, learnt from stereo footage (arXiv:1909.09051).

`DepthHints` has the loss, inference and evaluation, and inherits its examples from `examples.py`.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from croco_jax.data import photometric, pipeline
from croco_jax.data.pipeline import Example
from croco_jax.data.readers import stereo_footage
from croco_jax.data.stereo_dataset import StereoDataset
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import reprojection, sampling
from croco_jax.geometry.cameras import Camera, checked_camera
from croco_jax.losses import depth_hints as losses
from croco_jax.losses.photometric import smoothness_loss
from croco_jax.metrics import eigen, pooling
from croco_jax.models import patches
from croco_jax.models.compute import Compute
from croco_jax.models.monodepth import Monodepth, inverse_depth
from croco_jax.models.resampling import bilinear
from croco_jax.tasks import pictures, training_camera
from croco_jax.tasks.depth_hints.examples import FootageExamples
from croco_jax.tasks.depth_hints.settings import DepthHintsSettings, ResNetWarmStart, make_module
from croco_jax.tasks.pretrained import WarmStartRules
from croco_jax.tasks.task import LOGGED, PROGRESS, Batch, Predict, Score, Variables
from croco_jax.tasks.training_camera import TrainingCamera
from croco_jax.utils import host, messages

_log = logging.getLogger(__name__)

_KITTI = TrainingCamera(721.5377, 721.5377, 609.5593, 172.854, 375, 1242)
_EVALUATION_BATCH = 16


class DepthHints(FootageExamples):
    """Monocular depth from a photometric reprojection loss, guided by stereo matching's hints."""

    module: Monodepth
    points_are_derived = True

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        super().__init__(DepthHintsSettings.checked(task, "task."))
        self.module = make_module(self.settings, model, compute)

    @classmethod
    def warm_start_rules(cls, model: Mapping[str, Any]) -> WarmStartRules:
        """Returns the rules for a ResNet or for a ViT, whichever `model` describes."""
        return ResNetWarmStart() if "resnet" in model else super().warm_start_rules(model)

    def head_signature(self) -> Any:
        """Returns the head's module alone, without the unit.

        The unit follows the rig, and an inverse depth in baselines is a good start for any rig.
        """
        return DepthHints, self.module.head

    def init(self, key: Array) -> Variables:
        """Returns random variables, with the output biased to `task.start_depth` if it is set."""

        def run_all(model: Monodepth, image: Array) -> Any:
            return model(image), self._temporal and model.motion(image, image)

        variables = dict(self.module.init(key, jnp.zeros((1, *self.size, 3)), method=run_all))
        if self.settings.start_depth:
            # The sigmoid's output that `inverse_depth` maps to 1 / start_depth.
            sigmoid = (1 / self.settings.start_depth - 0.01) / 9.99
            for name, layer in variables["params"]["head"].items():
                if name.startswith("out"):
                    layer["bias"] = layer["bias"].at[0].set(math.log(sigmoid / (1 - sigmoid)))
        return variables

    def _outputs_and_views(
        self, model: Monodepth, batch: Batch
    ) -> tuple[list[Array], losses.Views]:
        """Returns the network's output at each scale, and the views that the loss reprojects."""

        def network_input(frames: Array) -> Array:
            return patches.normalize(photometric.jittered_view({**batch, "first": frames}, "first"))

        first = network_input(batch["first"])
        sources = [(batch["other"] / 255, reprojection.baseline_transform(batch["shift"]))]
        if self._temporal:
            before, after = (network_input(batch["neighbour_inputs"][:, n]) for n in (0, 1))
            to_previous = reprojection.pose_from_axis_angle(
                model.motion(before, first)[:, :6], invert=True
            )
            to_next = reprojection.pose_from_axis_angle(model.motion(first, after)[:, :6])
            sources += [
                (batch["neighbours"][:, 0] / 255, to_previous),
                (batch["neighbours"][:, 1] / 255, to_next),
            ]
        return model(first), losses.Views(
            batch["target"] / 255, batch["camera"], sources, batch["hint"][..., 0]
        )

    def terms(
        self, outputs: Sequence[Array], views: losses.Views, key: Array | None = None
    ) -> list[tuple[losses.Term, losses.Term]]:
        """Returns the photometric term and the hint term of the loss at each scale.

        Args:
            outputs: The network's raw outputs, [b, h, w, c], from the finest scale on.
            views: The target view, its source views and its hint.
            key: A JAX random key for the noise that breaks ties in auto-masking, in training.
        """
        settings = self.settings
        depths = [1 / bilinear(inverse_depth(raw[..., :1]), self.size)[..., 0] for raw in outputs]
        terms = losses.terms(
            views, depths, settings.hint_loss, settings.distance, settings.automask, key
        )
        if settings.hint_loss != "uncertain":
            return terms
        uncertainties = [bilinear(raw[..., 1:], self.size) for raw in outputs]
        return [
            (
                losses.with_uncertainty(photometric_term, uncertainty[..., 0]),
                losses.with_uncertainty(hint_term, uncertainty[..., 1]),
            )
            for (photometric_term, hint_term), uncertainty in zip(terms, uncertainties, strict=True)
        ]

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the mean over the scales of the photometric, hint and smoothness losses."""
        (outputs, views), state = self.module.apply(
            variables,
            batch,
            method=functools.partial(self._outputs_and_views),
            mutable=["batch_stats"],
            rngs={"dropout": key},
        )
        terms, total, image = self.terms(outputs, views, key), jnp.zeros(()), views.target
        second_half = batch[PROGRESS][0] >= 0.5 if PROGRESS in batch else False
        for scale, (raw, (photometric_term, hint_term)) in enumerate(
            zip(outputs, terms, strict=True)
        ):
            if self.settings.hint_loss == "proxy_first":
                total += jnp.where(second_half, photometric_term.mean(), hint_term.mean())
            else:
                total += photometric_term.mean() + hint_term.mean()
            if self.settings.smoothness:
                image = bilinear(image, raw.shape[1:3])  # When it halves, this averages 2x2 pixels.
                smoothness = smoothness_loss(jax.nn.sigmoid(raw[..., 0]), image).mean()
                total += self.settings.smoothness * smoothness / 2**scale
        photometric_term, hint_term = terms[0]
        hinted_share = hint_term.mask.mean()
        if self.settings.hint_loss == "proxy_first":
            hinted_share = jnp.where(second_half, 0, hinted_share)
        return total / len(outputs), {
            **state,
            LOGGED: {"hinted_share": hinted_share, "photometric": photometric_term.mean()},
        }

    def _error_and_hint_mask(
        self, variables: Variables, batch: Batch
    ) -> tuple[Array, Array, Array]:
        """Returns the finest output, its photometric error, and the pixels that take the hint."""
        result: Any = self.module.apply(
            variables, batch, method=functools.partial(self._outputs_and_views)
        )
        outputs, views = result
        error = views.error(1 / inverse_depth(outputs[0][..., 0]))
        return outputs[0], error, self.terms(outputs[:1], views)[0][1].mask

    def example_metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        """Returns the photometric error as "loss", and the fraction of pixels that take the hint.

        The error is that of all pixels, so that runs with any kind of hint loss can be compared.
        """
        _, error, hint_mask = self._error_and_hint_mask(variables, batch)
        return {
            "loss": pooling.once(error.mean(axis=(1, 2))),
            "hinted_share": pooling.once(hint_mask.mean(axis=(1, 2))),
        }

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Returns "inverse_depth" in the network's units and, for stereo examples, "hinted"."""
        if "other" in batch:
            raw, _, hint_mask = self._error_and_hint_mask(variables, batch)
            return {"inverse_depth": inverse_depth(raw[..., 0]), "hinted": hint_mask}
        outputs: Any = self.module.apply(variables, patches.normalize(batch["first"]))
        return {"inverse_depth": inverse_depth(outputs[0][..., 0])}

    def inverse_depths(self, predict: Predict, batch: np.ndarray, post_process: bool) -> np.ndarray:
        """Returns inverse depth [b, h, w] in the network's units.

        Args:
            predict: Runs `forward`.
            batch: The uint8 images, at the training size.
            post_process: Whether to blend in the prediction for the mirrored image.
        """
        inverse = predict({"first": batch})["inverse_depth"]
        if post_process:
            mirrored = predict({"first": np.ascontiguousarray(batch[:, :, ::-1])})["inverse_depth"]
            return eigen.post_process(inverse, mirrored[..., ::-1])
        return inverse

    @functools.cached_property
    def _cameras(self) -> Sequence[TrainingCamera]:
        """The training cameras. Release 0.4.0 did not store them, so its footage is read again."""
        settings = self.settings
        if settings.cameras or settings.shared_focal_y:
            return settings.cameras or [_KITTI]
        with contextlib.suppress(InputError, OSError):
            paths = pipeline.split_paths(self.training_data_path, "data.path")
            footage = [StereoDataset(path, None, "train", self.size, False) for path, _ in paths]
            focals = [
                f.rig.camera.fx / f.rig.size[1] for dataset in footage for f in dataset.frames
            ]
            if focals and np.isclose(np.median(focals), settings.focal or 0):
                return [TrainingCamera(*one) for one in self.settings_from_data(footage)["cameras"]]
        return []

    def _assumed_camera(self, size: tuple[int, int], intrinsics: Any) -> TrainingCamera:
        """Returns a stand-in for the training camera of a model that knows only `task.focal`."""
        focal = self.settings.focal or 1
        camera = Camera.centred(focal * size[1], size)
        given = camera if intrinsics is None else checked_camera(intrinsics, size)
        if abs(given.fx / camera.fx - 1) < 0.04:
            return TrainingCamera(*given, *size)
        _log.warning(
            "This model does not know the shape of its training frames, and takes it to be that of "
            "its input. Give --config.task.cameras=[(fx,fy,cx,cy,height,width)]"
        )
        return TrainingCamera(*Camera.centred(focal * self.size[1], self.size), *self.size)

    def _depth(
        self, predict: Predict, batch: np.ndarray, intrinsics: Any, post_process: bool
    ) -> tuple[np.ndarray, Camera]:
        """Returns depth in metres, [b, h, w], at the images' own size, and their camera."""
        size = batch.shape[1], batch.shape[2]
        known = self._cameras or [self._assumed_camera(size, intrinsics)]
        if intrinsics is None and size == self.size:  # It has been resized for the network.
            camera = known[0].at(size)
        else:
            camera = training_camera.camera_of(size, intrinsics, known)
        if any(one.is_like(camera, size) for one in known):
            inverse = self.inverse_depths(
                predict, sampling.resize_all(batch, self.size), post_process
            )
            by_default = intrinsics is None and self.settings.shared_focal_y
            metres = self.metres(None if by_default else camera.fx / size[1])
            return np.stack([metres / sampling.resize_map(x, size) for x in inverse]), camera

        def depth_of(tiles: np.ndarray) -> np.ndarray:
            metres = self.metres(known[0].fx / known[0].width)
            return metres / self.inverse_depths(predict, tiles, post_process)

        target = known[0].at(self.size)
        maps = [
            training_camera.depth_in_training_camera(depth_of, v, camera, target, self.size)
            for v in batch
        ]
        return np.stack(maps), camera

    def evaluate(
        self, datasets: Sequence[StereoDataset], score: Score, predict: Predict
    ) -> dict[str, Any]:
        """Scores the depth against ground truth, or else by the photometric error."""
        flip = self.settings.test_post_process

        def has_training_camera(frame: StereoFrame) -> bool:
            """Eigen's protocol has one camera for all of KITTI."""
            if self.settings.shared_focal_y and frame.scene.layout == stereo_footage.KITTI:
                return True
            return any(one.is_like(frame.rig.camera, frame.rig.size) for one in self._cameras)

        def through_training_camera(footage: StereoDataset, frame: StereoFrame) -> np.ndarray:
            image = footage.full_image(frame)
            return 1 / self._depth(predict, image[None], list(frame.rig.camera), flip)[0][0]

        def inverse_metres(
            footage: StereoDataset, frames: Sequence[StereoFrame]
        ) -> list[np.ndarray]:
            batch = np.stack(host.map_in_threads(footage.image, frames))
            inverse = self.inverse_depths(predict, batch, flip)
            return [
                x / self.metres_for(frame.rig)
                if has_training_camera(frame)
                else through_training_camera(footage, frame)
                for x, frame in zip(inverse, frames, strict=True)
            ]

        return evaluate_depth(self.settings, datasets, inverse_metres, score)

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], intrinsics: Any = None
    ) -> Example:
        """Returns "depth", [b, h, w], and camera-frame "points", [b, h, w, 3], in metres.

        Args:
            predict: Runs `forward`.
            views: One uint8 batch of images.
            intrinsics: Their fx, fy, cx, cy in pixels. By default they are the training camera's.
        """
        if len(views) != 1:
            raise InputError(f"this model takes one image, not {len(views)}")
        if self.settings.median_scaling:
            _log.warning("This model was trained without stereo, so its depth has no scale")
        depth, camera = self._depth(predict, views[0], intrinsics, self.settings.post_process)
        return {"depth": depth, "points": np.stack([camera.unproject(each) for each in depth])}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of the image and its depth and, in training, the hint and its mask."""
        unit = "" if self.settings.median_scaling else "m"
        if "hinted" not in outputs:
            return pictures.of_values(
                {"image": batch["first"]}, outputs["depth"], None, "depth", unit
            )
        rows = []
        for n, inverse in enumerate(outputs["inverse_depth"]):
            focal = None if self.settings.shared_focal_y else batch["camera"][n, 0] / self.size[1]
            hint = np.where(batch["hint"][n, ..., 0] > 0, batch["hint"][n, ..., 0], np.nan)
            depths = [self.metres(focal) * depth for depth in (1 / inverse, hint)]
            low, high = visualization.value_range(*depths)
            maps = (visualization.value_panel(x, low, high, unit, is_depth=True) for x in depths)
            rows.append(
                [
                    batch["target"][n],
                    *maps,
                    visualization.colorize_fractions(outputs["hinted"][n, ..., None] * 1.0),
                ]
            )
        return visualization.image_grid(rows, [["image", "depth", "hint", "hint taken (white)"]])


def _crop_ground_truth(
    ground_truth: np.ndarray, frame: StereoFrame, settings: DepthHintsSettings
) -> tuple[np.ndarray, str]:
    """Returns the part of the ground truth that is scored, and a description of it."""
    below = f"truth below {settings.max_depth:g} m"
    if frame.scene.layout != stereo_footage.KITTI:
        return np.where(ground_truth < settings.max_depth, ground_truth, np.nan), below
    if settings.improved_truth:
        return ground_truth, "none"
    return eigen.crop_ground_truth(ground_truth, settings.max_depth), f"Eigen's, and {below}"


def evaluate_depth(
    settings: DepthHintsSettings,
    datasets: Sequence[StereoDataset],
    inverse_depths: Callable[[StereoDataset, Sequence[StereoFrame]], list[np.ndarray]],
    score: Score,
) -> dict[str, Any]:
    """Scores depth against the ground truth of stereo footage, as the mean of per-image metrics.

    Args:
        settings: The config's `task` section.
        datasets: The footage.
        inverse_depths: Returns 1 / metres, at any size, for some frames of a dataset.
        score: Computes the photometric error, for footage that has no ground truth.
    """
    protocol = {"data": [d.describe() for d in datasets], "input_size": list(settings.image_size)}
    rows, crops = [], set()
    for footage in datasets:
        readers = (
            (frame, footage.source.ground_truth_reader(frame, settings.improved_truth))
            for frame in footage.frames
        )
        known = [(frame, read) for frame, read in readers if read]
        if 0 < len(known) < len(footage):
            _log.warning(
                f"{footage.path}: only {len(known)} of {len(footage)} frames have true depth"
            )
        for start in messages.progress_bar(
            "evaluate", "batch", iterable=range(0, len(known), _EVALUATION_BATCH), delay=3
        ):
            frames, reads = zip(*known[start : start + _EVALUATION_BATCH], strict=True)
            ground_truths = host.map_in_threads(lambda read: read(), reads)
            for frame, inverse, ground_truth in zip(
                frames, inverse_depths(footage, frames), ground_truths, strict=True
            ):
                ground_truth, crop = _crop_ground_truth(ground_truth, frame, settings)
                crops.add(crop)
                depth = 1 / sampling.resize_map(inverse, ground_truth.shape)
                rows.append(
                    eigen.scores(depth, ground_truth, settings.max_depth, settings.median_scaling)
                )
    rows = list(filter(None, rows))
    if not rows:
        if settings.improved_truth:
            raise InputError(
                f"task.improved_truth={settings.improved_truth}: has none of these frames"
            )
        _log.warning("This footage has no true depth, so only its photometric error is scored")
        return score(datasets) | {"examples": sum(map(len, datasets)), "protocol": protocol}
    scaling = "by the ratio of medians" if settings.median_scaling else "none"
    size = "scored at the size of the ground truth"
    if settings.test_post_process:
        size += ", after flip post-processing"
    protocol |= {
        "size": size,
        "crop": " or ".join(sorted(crops)),
        "scaling": f"{scaling}; predictions are capped at {settings.max_depth:g} m",
    }
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return means | {"examples": len(rows), "protocol": protocol}
