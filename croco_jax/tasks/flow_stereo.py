"""What flow and stereo share (arXiv:2211.10408).

Optical flow: where each pixel of the first view lies in the second.

Stereo: how far to the left each pixel of the left view lies in the right one.
"""

import collections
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
from croco_jax.losses import dense as losses
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.tasks import pictures, tiling
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict, Score
from croco_jax.utils import messages

_Overlap = Annotated[float, pydantic.Field(ge=0, le=0.95)]


class DisplacementSettings(SupervisedSettings):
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
    """Examples hold "first", "second" and the `field`: [h, w, components], in pixels."""

    views = VIEWS
    head_settings = ("unit",)
    published_settings: ClassVar = {"reach": None}  # The same window of both views, at one scale.
    field: ClassVar[str]
    components: ClassVar[int]
    thresholds: ClassVar[tuple[float, ...]]

    @property
    def channels(self) -> int:
        return self.components + (self.settings.loss == "laplacian")

    def unused_settings(self) -> dict[str, str]:
        reason = f"task.loss={self.settings.loss} predicts no uncertainty"
        keys = () if self.settings.loss == "laplacian" else ("scale", "sharpness", "saturation")
        return super().unused_settings() | {f"task.{key}": reason for key in keys}

    def blank_labels(self) -> Example:
        return {self.field: np.zeros((*self.size, self.components), np.float32)}

    def load(self, record: Record) -> Sample:
        return record.load()

    def augmentation(self, sample: Sample) -> spatial.Spatial:
        return self.settings.augment

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        sample = self.load(record)
        if rng is None:
            return spatial.centre_crop(self.fitted(sample), self.size)
        sample = self.fitted(sample) if self.settings.short_side else sample
        return self.augmentation(sample).crop(sample, self.size, rng)

    def outputs(self, raw: Array) -> dict[str, Array]:
        outputs = {self.field: raw[..., : self.components] * self.settings.unit}
        return outputs | ({"uncertainty": raw[..., -1]} if self.channels > self.components else {})

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        truth = batch[self.field]
        error = losses.error(self.outputs(raw)[self.field], truth)
        if self.settings.loss == "laplacian":
            values = losses.laplacian(error, raw[..., -1], self.settings.scale)
        else:
            values = (losses.squared if self.settings.loss == "mse" else losses.absolute)(error)
        return pooling.tally(values, losses.known(truth))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        scores = metrics.displacement(self.outputs(raw)[self.field], batch[self.field], ())
        return {name: scores[name] for name in ("epe", "epe_of_zero")}

    def _read(self, outputs: Example) -> tuple[np.ndarray, np.ndarray]:
        values = np.zeros((*self.size, 3))
        values[..., : self.components] = outputs[self.field] * (1 if self.components == 2 else -1)
        if "uncertainty" not in outputs:
            return values, tiling.central(self.size)
        values[..., 2] = doubt = outputs["uncertainty"].astype(np.float64)
        if self.settings.saturation:
            doubt = 2 * scipy.special.expit(doubt / self.settings.saturation) - 1
        return values, np.exp(np.clip(-self.settings.sharpness * doubt, -500, 500))

    def _estimate(
        self, predict: Predict, first: np.ndarray, second: np.ndarray, overlap: float
    ) -> Example:
        size, stereo = first.shape[:2], self.components == 1
        estimator = tiling.TiledEstimator(
            predict, self._read, self.size, overlap, self.settings.reach, stereo
        )
        views = (sampling.resize(view, self.working_size(size)) for view in (first, second))
        result = tiling.rescale_flow(estimator(*views), size)
        outputs = {self.field: -result[..., 0] if stereo else result[..., :2]}
        return outputs | (
            {"uncertainty": result[..., 2]} if self.channels > self.components else {}
        )

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], overlap: float | None = None
    ) -> Example:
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
        reach = self.settings.reach
        return {
            "size": f"scored at the labels' size; run at: {self.sizing}",
            "crop": f"none; tiles overlap by {self.settings.test_overlap}"
            + ", coarse to fine" * bool(reach),
            "scaling": "none; pixels with truth are pooled",
        }

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        """Over whole images. Where a dataset has several passes or scenes, also for each."""
        wholes, groups = [d.at_size(None) for d in datasets], collections.defaultdict(list)
        records = (dataset[index] for dataset in wholes for index in range(len(dataset)))
        for record in messages.progress_bar(
            "evaluate", "pair", iterable=records, total=sum(map(len, wholes)), delay=3
        ):
            sample = self.load(record)
            found = self._estimate(
                predict, sample["first"], sample["second"], self.settings.test_overlap
            )
            ours, truth = (
                np.atleast_3d(x[self.field])[None].astype(np.float64) for x in (found, sample)
            )
            groups[record.group].append(metrics.displacement(ours, truth, self.thresholds))

        def pooled(rows: list[Any]) -> dict[str, float]:
            return self.aggregate_metrics(pooling.joined(rows))

        result: dict[str, Any] = pooled([row for rows in groups.values() for row in rows])
        if len(groups) > 1:
            result["groups"] = {name or "other": pooled(rows) for name, rows in groups.items()}
        return result | self.stated(datasets)


class FlowSettings(DisplacementSettings):
    frame_gap: pydantic.PositiveInt | None = 10
    min_overlap: frame_pairs.Overlap = 0.5


class Flow(Displacement[FlowSettings]):
    Settings = FlowSettings
    kinds = ("flow", "depth")
    field, components, thresholds = "flow", 2, (0.5, 1, 3, 5)

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> Any:
        dataset = self.labelled(path, split, use, self.settings.short_side)
        if dataset.collection.kind == "flow":
            return dataset
        settings = self.settings
        return frame_pairs.choose_pairs(
            dataset, settings.frame_gap, settings.min_overlap, use == TRAIN
        )

    def unused_settings(self) -> dict[str, str]:
        by_gap = {"task.min_overlap": "task.frame_gap chooses the pairs"}
        return super().unused_settings() | (by_gap if self.settings.frame_gap else {})

    def load(self, record: Record) -> Sample:
        return frame_pairs.with_flow(record.load())

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        rows = []
        for n, flow in enumerate(outputs["flow"]):
            maps = [flow, *([batch["flow"][n]] if "flow" in batch else [])]
            fastest = visualization.value_range(np.linalg.norm(maps[-1], axis=-1))[1]
            rows.append(
                [
                    batch["first"][n],
                    batch["second"][n],
                    *(visualization.colorize_flow(m, fastest) for m in maps),
                ]
            )
            caption = f"flow, up to {fastest:.3g} px" if len(outputs["flow"]) == 1 else "flow"
        return visualization.image_grid(
            rows, [["first", "second", caption, "truth"][: len(rows[0])]]
        )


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
