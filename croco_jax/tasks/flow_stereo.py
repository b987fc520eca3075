"""Optical flow and stereo matching, as in CroCo v2 (arXiv:2211.10408).

Flow says where each pixel of the first view lies in the second. Disparity says how far to the left
each pixel of the left view lies in the right one. `Displacement` has what they share.
"""

import collections
import math
import numbers
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import jax
import numpy as np
import pydantic
import scipy.special
from jaxtyping import Array

from croco_jax.data import frame_pairs, spatial
from croco_jax.data.labelled import Record
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import VIEWS, Sample
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import checked_camera
from croco_jax.losses import dense as losses
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.tasks import pictures, tiling
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict, Score
from croco_jax.utils import messages

_LARGE_SHORT_SIDE = 800  # Pixels. From this size on, stereo uses `task.large_stretch_x`.

_Overlap = Annotated[float, pydantic.Field(ge=0, le=0.95)]


class DisplacementSettings(SupervisedSettings):
    """The `task` keys of both flow and stereo. `docs/config.md` describes each."""

    loss: Literal["laplacian", "mse", "l1"]
    scale: losses.Scale
    sharpness: pydantic.NonNegativeFloat
    saturation: pydantic.PositiveFloat | None
    unit: pydantic.PositiveFloat = 1.0
    overlap: _Overlap = 0.7
    test_overlap: _Overlap = 0.9
    reach: Annotated[float, pydantic.Field(ge=0.05, le=1)] | None = 0.5
    augment: spatial.Spatial = spatial.Spatial()


_Settings = TypeVar("_Settings", bound=DisplacementSettings)


class Displacement(Supervised[_Settings]):
    """The base class of tasks that predict how far each pixel moves between two views.

    Examples hold "first", "second" and the ground truth: [h, w, components], in pixels.

    Attributes:
        field: The name of the ground truth and of the output.
        components: The number of its channels: 2 for flow, 1 for disparity.
        thresholds: The errors, in pixels, above which `evaluate` counts a pixel as an outlier.
    """

    views = VIEWS
    head_settings = ("unit",)
    # The published protocol takes the same tile from both views, at one scale.
    published_settings: ClassVar = {"reach": None}
    field: ClassVar[str]
    components: ClassVar[int]
    thresholds: ClassVar[tuple[float, ...]]

    @property
    def channels(self) -> int:
        """The number of components, and one more for the uncertainty of the Laplacian loss."""
        return self.components + 1 if self._has_uncertainty else self.components

    @property
    def _has_uncertainty(self) -> bool:
        return self.settings.loss == "laplacian"

    def unused_settings(self) -> dict[str, str]:
        """Adds the keys of the uncertainty, if the loss predicts none."""
        unused = super().unused_settings()
        if self._has_uncertainty:
            return unused
        reason = f"task.loss={self.settings.loss} predicts no uncertainty"
        return unused | {f"task.{key}": reason for key in ("scale", "sharpness", "saturation")}

    def blank_labels(self) -> Example:
        """Returns zero displacements."""
        return {self.field: np.zeros((*self.size, self.components), np.float32)}

    def load(self, record: Record) -> Sample:
        """Returns the views and the ground truth of `record`."""
        return record.load()

    def augmentation(self, sample: Sample) -> spatial.Spatial:
        """Returns the spatial augmentation for `sample`."""
        return self.settings.augment

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns an augmented crop or, in evaluation, the centre crop."""
        sample = self.load(record)
        if rng is None:
            return spatial.centre_crop(self.fitted(sample), self.size)
        sample = self.fitted(sample) if self.settings.short_side else sample
        return self.augmentation(sample).crop(sample, self.size, rng)

    def outputs(self, raw: Array) -> dict[str, Array]:
        """Returns the displacement in pixels and, for the Laplacian loss, the "uncertainty"."""
        outputs = {self.field: raw[..., : self.components] * self.settings.unit}
        if self._has_uncertainty:
            outputs["uncertainty"] = raw[..., -1]
        return outputs

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the loss that `task.loss` names, where there is ground truth."""
        ground_truth = batch[self.field]
        error = losses.error(self.outputs(raw)[self.field], ground_truth)
        if self.settings.loss == "laplacian":
            values = losses.laplacian(error, raw[..., -1], self.settings.scale)
        elif self.settings.loss == "mse":
            values = losses.squared(error)
        else:
            values = losses.absolute(error)
        return pooling.tally(values, losses.known(ground_truth))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the statistics of the end-point error, and of that of predicting zero."""
        scores = metrics.displacement(self.outputs(raw)[self.field], batch[self.field], ())
        return {name: scores[name] for name in ("epe", "epe_of_zero")}

    def _tile_flow_and_weights(self, outputs: Example) -> tuple[np.ndarray, np.ndarray]:
        """Returns a tile's outputs as [h, w, (u, v, uncertainty)], and its blending weights."""
        values = np.zeros((*self.size, 3))
        sign = 1 if self.components == 2 else -1  # A disparity is a flow to the left.
        values[..., : self.components] = outputs[self.field] * sign
        if "uncertainty" not in outputs:
            return values, tiling.centre_weights(self.size)
        values[..., 2] = uncertainty = outputs["uncertainty"].astype(np.float64)
        if self.settings.saturation:
            uncertainty = 2 * scipy.special.expit(uncertainty / self.settings.saturation) - 1
        return values, np.exp(np.clip(-self.settings.sharpness * uncertainty, -500, 500))

    def _estimate(
        self, predict: Predict, first: np.ndarray, second: np.ndarray, overlap: float
    ) -> Example:
        """Returns the outputs for one whole pair of images, from tiles that `overlap`."""
        size, stereo = first.shape[:2], self.components == 1
        estimator = tiling.TiledEstimator(
            predict, self._tile_flow_and_weights, self.size, overlap, self.settings.reach, stereo
        )
        views = (sampling.resize(view, self.working_size(size)) for view in (first, second))
        result = tiling.rescale_flow(estimator(*views), size)
        outputs = {self.field: -result[..., 0] if stereo else result[..., :2]}
        if self._has_uncertainty:
            outputs["uncertainty"] = result[..., 2]
        return outputs

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], overlap: float | None = None
    ) -> Example:
        """Returns the displacement in pixels, and any "uncertainty", at the images' own size.

        Args:
            predict: Runs `forward`.
            views: Two uint8 batches of one size.
            overlap: The fraction by which neighbouring tiles overlap, from 0 to 0.95. By default it
                is `task.overlap`.
        """
        self.check_views(views)
        if views[0].shape != views[1].shape:
            sizes = " and ".join(f"{view.shape[2]}x{view.shape[1]}" for view in views)
            raise InputError(f"the two images must have one size, not {sizes}")
        overlap = self.settings.overlap if overlap is None else overlap
        if not isinstance(overlap, numbers.Real) or not 0 <= float(overlap) <= 0.95:
            raise InputError(f"overlap={overlap}: must be between 0 and 0.95")
        results = [self._estimate(predict, a, b, overlap) for a, b in zip(*views, strict=True)]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *results)

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        crop = f"none; tiles overlap by {self.settings.test_overlap}"
        if self.settings.reach:
            crop += ", coarse to fine"
        return {
            "size": f"scored at the labels' size; run at: {self.sizing}",
            "crop": crop,
            "scaling": "none; pixels with ground truth are pooled",
        }

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        """Scores whole images, in total and for each of a dataset's passes or scenes."""
        full_size, groups = [d.at_size(None) for d in datasets], collections.defaultdict(list)
        records = (dataset[index] for dataset in full_size for index in range(len(dataset)))
        for record in messages.progress_bar(
            "evaluate", "pair", iterable=records, total=sum(map(len, full_size)), delay=3
        ):
            sample = self.load(record)
            outputs = self._estimate(
                predict, sample["first"], sample["second"], self.settings.test_overlap
            )
            predicted, ground_truth = (
                np.atleast_3d(x[self.field])[None].astype(np.float64) for x in (outputs, sample)
            )
            groups[record.group].append(
                metrics.displacement(predicted, ground_truth, self.thresholds)
            )

        def pooled(rows: list[Any]) -> dict[str, float]:
            return self.aggregate_metrics(pooling.joined(rows))

        result: dict[str, Any] = pooled([row for rows in groups.values() for row in rows])
        if len(groups) > 1:
            result["groups"] = {name or "other": pooled(rows) for name, rows in groups.items()}
        return result | self.describe_protocol(datasets)


class FlowSettings(DisplacementSettings):
    """The `task` section of optical flow, with the keys that pair the frames of RGB-D data."""

    frame_gap: pydantic.PositiveInt | None = 10
    min_overlap: frame_pairs.Overlap = 0.5


class Flow(Displacement[FlowSettings]):
    """Optical flow, from flow datasets or from posed RGB-D frames."""

    Settings = FlowSettings
    kinds = ("flow", "depth")
    field, components, thresholds = "flow", 2, (0.5, 1, 3, 5)

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> Any:
        """Opens a flow dataset, or pairs the frames of a posed RGB-D one."""
        dataset = self.open_labelled(path, split, use, self.settings.short_side)
        if dataset.collection.kind == "flow":
            return dataset
        settings = self.settings
        return frame_pairs.choose_pairs(
            dataset, settings.frame_gap, settings.min_overlap, use == TRAIN
        )

    def unused_settings(self) -> dict[str, str]:
        """Adds `task.min_overlap`, if frames are paired by their gap."""
        unused = super().unused_settings()
        if self.settings.frame_gap:
            return unused | {"task.min_overlap": "task.frame_gap chooses the pairs"}
        return unused

    def load(self, record: Record) -> Sample:
        """Loads `record`, and computes the flow from depth and poses if it has none."""
        return frame_pairs.with_flow(record.load())

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of both views, the predicted flow and any ground truth."""
        rows = []
        for n, flow in enumerate(outputs["flow"]):
            maps = [flow, batch["flow"][n]] if "flow" in batch else [flow]
            rows.append([batch["first"][n], batch["second"][n], *visualization.flow_panels(*maps)])
        return visualization.image_grid(
            rows, [["first", "second", "flow", "ground truth"][: len(rows[0])]]
        )


class StereoSettings(DisplacementSettings):
    """The `task` section of stereo matching."""

    large_stretch_x: spatial.Factors | None = None

    @pydantic.model_validator(mode="after")
    def _refuse_mirroring(self) -> Self:
        if self.augment.mirror:
            raise ValueError("augment.mirror would make the disparities negative")
        return self


class Stereo(Displacement[StereoSettings]):
    """Stereo matching on rectified pairs, of which the first view is the left one."""

    Settings = StereoSettings
    kinds = ("stereo",)
    field, components, thresholds = "disparity", 1, (0.5, 1, 2, 3)
    takes_any_camera = False  # Rectification outdates the focal length in EXIF data.
    points_are_derived = True

    def augmentation(self, sample: Sample) -> spatial.Spatial:
        """Returns `task.augment`, with `task.large_stretch_x` for a large image."""
        augment, stretch = self.settings.augment, self.settings.large_stretch_x
        large = stretch and min(sample["first"].shape[:2]) >= _LARGE_SHORT_SIDE
        return augment.model_copy(update={"stretch_x": stretch}) if large else augment

    def infer(
        self,
        predict: Predict,
        views: Sequence[np.ndarray],
        overlap: float | None = None,
        intrinsics: Any = None,
        baseline: float | None = None,
    ) -> Example:
        """Returns "disparity" and, for a known rig, "depth" and the left camera's "points".

        Both are in metres, and NaN where the disparity is not positive.

        Args:
            predict: Runs `forward`.
            views: The rectified left and right uint8 batches, of one size.
            overlap: As for `Displacement.infer`.
            intrinsics: The fx, fy, cx, cy of both views, in pixels.
            baseline: The distance between the cameras, in metres.
        """
        if intrinsics is None and baseline is None:
            return super().infer(predict, views, overlap)
        if intrinsics is None or baseline is None:
            raise InputError("intrinsics and baseline: depth needs both, and disparity neither")
        if not isinstance(baseline, numbers.Real) or not 0 < float(baseline) < math.inf:
            raise InputError(f"baseline={baseline}: must be a distance above 0, in metres")
        camera = checked_camera(intrinsics, views[0].shape[1:3])
        outputs = super().infer(predict, views, overlap)
        disparity = np.where(outputs["disparity"] > 0, outputs["disparity"], np.nan)
        depth = np.float32(camera.fx * baseline) / disparity
        return outputs | {"depth": depth, "points": np.stack(list(map(camera.unproject, depth)))}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of both views, the predicted disparity and any ground truth."""
        views = {"left": batch["first"], "right": batch["second"]}
        return pictures.of_values(
            views, outputs["disparity"], batch.get("disparity"), "disparity", "px"
        )
