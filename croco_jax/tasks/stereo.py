"""Stereo: how far to the left each pixel of the left view lies in the right one."""

from typing import Self

import pydantic

from croco_jax.data import spatial
from croco_jax.data.labelled.collection import Sample
from croco_jax.data.pipeline import Example
from croco_jax.formats import images
from croco_jax.tasks import pictures
from croco_jax.tasks.displacement import Displacement, DisplacementSettings

_LARGE = 800  # A short side, in pixels.


class StereoSettings(DisplacementSettings):
    large_stretch_x: spatial.Factors | None = None

    @pydantic.model_validator(mode="after")
    def _keeps_left_and_right(self) -> Self:
        if self.augment.mirror:
            raise ValueError("augment.mirror would make the disparities negative")
        return self


class Stereo(Displacement[StereoSettings]):
    Settings = StereoSettings
    kinds = ("stereo",)
    field, components, thresholds = "disparity", 1, (0.5, 1, 2, 3)

    def augmentation(self, sample: Sample) -> spatial.Spatial:
        augment, stretch = self.settings.augment, self.settings.large_stretch_x
        large = stretch and min(sample["first"].shape[:2]) >= _LARGE
        return augment.model_copy(update={"stretch_x": stretch}) if large else augment

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        views = {"left": batch["first"], "right": batch["second"]}
        return pictures.of_values(
            views, outputs["disparity"], batch.get("disparity"), "disparity", "px"
        )
