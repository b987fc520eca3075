"""One of Taskonomy's eight maps from one image, by MultiMAE's protocol (arXiv:2204.01678)."""

from collections.abc import Sequence
from typing import Annotated, Any

import cv2
import numpy as np
import pydantic
from jaxtyping import Array

from croco_jax.data import spatial
from croco_jax.data.labelled import Record
from croco_jax.data.pipeline import Example
from croco_jax.data.readers.taskonomy import CHANNELS_OF_8_BIT
from croco_jax.data.samples import TASKONOMY, Sample
from croco_jax.formats import images, visualization
from croco_jax.losses import dense as losses
from croco_jax.metrics import pooling
from croco_jax.tasks import pictures
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict

_CLIPPED_AT = {"edge_texture": 0.25 * 65535, "depth_zbuffer": 8000}  # In stored units.
_CELL = 4  # One invalid pixel invalidates its whole cell, a square of this side.


def _known_target(name: str) -> str:
    if name not in TASKONOMY:
        raise ValueError(f"must be one of {', '.join(TASKONOMY)}")
    return name


class TaskonomySettings(SupervisedSettings):
    """The `task` section of Taskonomy, in which `target` names the map to predict."""

    target: Annotated[str, pydantic.AfterValidator(_known_target)]


class Taskonomy(Supervised[TaskonomySettings]):
    """Dense regression. Examples hold "first" and "target", [h, w, c], between 0 and 1."""

    Settings = TaskonomySettings
    head_settings = ("target",)

    @property
    def kinds(self) -> Sequence[str]:
        """The one kind of sample that has the target."""
        return (self.settings.target,)

    @property
    def channels(self) -> int:
        """The number of the target's channels."""
        return CHANNELS_OF_8_BIT.get(self.settings.target, 1)

    def blank_labels(self) -> Example:
        """Returns a map of zeros."""
        return {"target": np.zeros((*self.size, self.channels), np.float32)}

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns the centre crop, never augmented, with NaN where the target is invalid."""
        sample = spatial.centre_crop(self.fitted(record.load()), self.size)
        name = self.settings.target
        maximum = _CLIPPED_AT.get(name, np.iinfo(sample["target"].dtype).max)
        target = (sample["target"] / np.float32(maximum)).clip(max=1)
        if name == "edge_occlusion":
            target = cv2.GaussianBlur(target, (3, 3), 1)[..., None]
        valid = sample["valid"]
        for axis, side in enumerate(self.size):
            cells = np.minimum.reduceat(valid, np.arange(0, side, _CELL), axis)
            valid = cells.take(np.arange(side) // _CELL, axis)
        return {"first": sample["first"], "target": np.where(valid[..., None], target, np.nan)}

    def outputs(self, raw: Array) -> dict[str, Array]:
        """Returns the head's output under the target's name."""
        return {self.settings.target: raw}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the L1 loss of the valid pixels."""
        ground_truth = batch["target"]
        return pooling.tally(
            losses.absolute(losses.error(raw, ground_truth)), losses.known(ground_truth)
        )

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the statistics of the L1 error times 1000, as the papers report it."""
        total, count = self.losses(raw, batch)
        return {"l1_x1000": (1000 * total, count)}

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        return {
            "target": self.settings.target,
            "size": f"{self.sizing}; labels by the nearest pixel",
            "crop": "centre, scored at the input's size",
            "scaling": "targets between 0 and 1; valid pixels are pooled",
        }

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        """Returns the target's map, [b, h, w, c], at the images' own size."""
        return {self.settings.target: self.tiled(predict, views, self.settings.target)}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of the image, the predicted map and any ground truth."""
        name, ground_truth = self.settings.target, batch.get("target")
        if self.channels == 1:
            return pictures.of_values(
                {"image": batch["first"]}, outputs[name], ground_truth, name, ""
            )
        return pictures.of_maps(
            batch["first"], outputs[name], ground_truth, name, visualization.colorize_fractions
        )
