"""Monocular depth in metres, by MultiMAE's protocol for NYUv2 (arXiv:2204.01678)."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Array

from croco_jax.data import spatial
from croco_jax.data.labelled import Record
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import Sample
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera, checked_camera
from croco_jax.losses import dense as losses
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.models.compute import Compute
from croco_jax.tasks import pictures, training_camera
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict
from croco_jax.tasks.training_camera import TrainingCamera

_log = logging.getLogger(__name__)

_MIN_DEPTH = 1e-3  # Metres.


class DepthSettings(SupervisedSettings):
    """The `task` section of depth. The head predicts (depth - `mean`) / `unit`, both in metres."""

    mean: pydantic.PositiveFloat
    unit: pydantic.PositiveFloat
    augment: spatial.Spatial = spatial.Spatial()
    cameras: tuple[TrainingCamera, ...] = ()


class Depth(Supervised[DepthSettings]):
    """Supervised monocular depth. Examples hold "first" and "depth", [h, w, 1] in metres."""

    Settings = DepthSettings
    head_settings = ("mean", "unit")
    kinds, channels = ("depth",), 1
    points_are_derived = True

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        super().__init__(task, model, compute)
        self.takes_any_camera = bool(self.settings.cameras)

    def settings_from_data(self, datasets: Sequence[Any]) -> dict[str, Any]:
        """Returns the training cameras, or none if a dataset has no intrinsics."""
        cameras = [dataset.cameras() for dataset in datasets]
        known = itertools.chain.from_iterable(cameras) if all(cameras) else ()
        return {"cameras": training_camera.distinct_cameras(known)}

    def _input_camera(self) -> Camera:
        """Returns the camera of the network's input, a crop of the training camera's image."""
        camera = self.settings.cameras[0]
        uncropped = self.working_size(camera[4:])
        return camera.at(uncropped).after(
            sampling.translation_matrix(*np.subtract(self.size, uncropped)[::-1] / 2)
        )

    def blank_labels(self) -> Example:
        """Returns a constant depth map."""
        return {"depth": np.ones((*self.size, 1), np.float32)}

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns a crop. Evaluation warps another camera's image to the training camera."""
        sample = record.load()
        if rng is None and self.settings.cameras and "camera" in sample:
            camera, size = Camera(*sample["camera"]), sample["first"].shape[:2]
            if not any(one.is_like(camera, size) for one in self.settings.cameras):
                to_input = self._input_camera().matrix @ np.linalg.inv(camera.matrix)
                image = spatial.warp_image(sample["first"], to_input, self.size, "mirror")
                return spatial.warp_sample(sample, self.size, to_input) | {"first": image}
        sample = self.fitted(sample)
        if rng is None:
            return spatial.centre_crop(sample, self.size)
        return self.settings.augment.crop(sample, self.size, rng)

    def outputs(self, raw: Array) -> dict[str, Array]:
        """Returns "depth" in metres, [b, h, w]."""
        return {"depth": (self.settings.mean + self.settings.unit * raw[..., 0]).clip(_MIN_DEPTH)}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the reverse Huber loss of the normalised depth, where there is ground truth."""
        target = (batch["depth"] - self.settings.mean) / self.settings.unit
        return pooling.tally(losses.berhu(losses.error(raw, target)), losses.known(target))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the statistics of the standard depth metrics."""
        return metrics.depth(self.outputs(raw)["depth"], batch["depth"][..., 0])

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        return {
            "size": self.sizing,
            "crop": "centre, scored at the input's size; another camera is redrawn as training's",
            "scaling": "none, and no cap; pixels with ground truth are pooled",
        }

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], intrinsics: Any = None
    ) -> Example:
        """Returns "depth" in metres, [b, h, w], at the images' own size.

        With `intrinsics`, it also returns the "points" in the camera's frame, [b, h, w, 3].

        Args:
            predict: Runs `forward`.
            views: One uint8 batch of images.
            intrinsics: Their fx, fy, cx, cy in pixels. By default they are the training camera's.
        """
        self.check_views(views)
        size, known = views[0].shape[1:3], self.settings.cameras
        camera = training_camera.camera_of(size, intrinsics, known) if known else None
        depth = self._depth(predict, views, camera)
        if intrinsics is None:
            return {"depth": depth}
        if camera is None:
            camera = checked_camera(intrinsics, size)
            _log.warning(
                "This model's training data had no intrinsics, so yours only turn its depth into "
                "points. That depth holds for images with the training data's field of view"
            )
        return {"depth": depth, "points": np.stack(list(map(camera.unproject, depth)))}

    def _depth(
        self, predict: Predict, views: Sequence[np.ndarray], camera: Camera | None
    ) -> np.ndarray:
        size, known = views[0].shape[1:3], self.settings.cameras
        if camera is None or any(one.is_like(camera, size) for one in known):
            return self.tiled(predict, views, "depth")[..., 0]
        target = self._input_camera()

        def depth_of(tiles: np.ndarray) -> np.ndarray:
            return predict({"first": tiles})["depth"]

        maps = (
            training_camera.depth_in_training_camera(depth_of, v, camera, target, self.size)
            for v in views[0]
        )
        return np.stack(list(maps))

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of the image, the predicted depth and any ground truth."""
        return pictures.of_values(
            {"image": batch["first"]}, outputs["depth"], batch.get("depth"), "depth", "m"
        )
