"""Semantic segmentation, by MultiMAE's protocol for ADE20k (arXiv:2204.01678)."""

from collections.abc import Sequence
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array

from croco_jax.data import spatial
from croco_jax.data.labelled import LabelledDataset, Record
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import Sample
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.losses import dense as losses
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.tasks import pictures
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict

_GREY = 128


class SegmentationSettings(SupervisedSettings):
    classes: Annotated[int, pydantic.Field(ge=2, le=255)]
    class_names: tuple[str, ...] = ()
    scale: spatial.Factors = (1.0, 1.0)
    augment: spatial.Spatial = spatial.Spatial()


class Segmentation(Supervised[SegmentationSettings]):
    """Examples hold "first" and "labels", [h, w], which count from 1; 0 is ignored."""

    Settings = SegmentationSettings
    head_settings = ("class_names",)
    kinds = ("segmentation",)

    @property
    def channels(self) -> int:
        return self.settings.classes

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> LabelledDataset:
        dataset = super().open(path, split, use)
        self._require_own(dataset, self.settings.class_names)
        return dataset

    @staticmethod
    def _require_own(dataset: LabelledDataset, ours: Sequence[str]) -> None:
        theirs = dataset.collection.classes
        if ours and theirs and tuple(ours) != tuple(theirs):
            raise InputError(
                f"{dataset.path}: has {len(theirs)} classes ({', '.join(theirs[:3])}, ...), which "
                f"are not the model's {len(ours)} ({', '.join(ours[:3])}, ...)"
            )

    def settings_from_data(self, datasets: Sequence[LabelledDataset]) -> dict[str, Any]:
        names = next((d.collection.classes for d in datasets if d.collection.classes), ())
        for dataset in datasets:
            self._require_own(dataset, names)
        return {"classes": len(names), "class_names": list(names)} if names else {}

    def blank_labels(self) -> Example:
        return {"labels": np.ones(self.size, np.uint8)}

    def _inner_size(self, size: tuple[int, ...]) -> sampling.Size:
        """The largest of the same shape that the network's input holds."""
        scale = min(np.divide(self.size, size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def _padded(self, sample: Sample) -> Sample:
        sample = spatial.resize_sample(sample, self._inner_size(sample["first"].shape[:2]))
        rows, columns = np.subtract(self.size, sample["first"].shape[:2]).tolist()
        return {
            name: np.pad(
                array,
                ((0, rows), (0, columns), (0, 0))[: array.ndim],
                constant_values=_GREY if name == "first" else 0,
            )
            for name, array in sample.items()
        }

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        sample = record.load()
        if (highest := sample["labels"].max()) > self.channels:
            raise InputError(
                f"{record.name}: has the label {highest}, and task.classes={self.channels}. "
                "Classes count from 1, and 0 marks what is ignored"
            )
        if rng is None:
            return self._padded(sample)
        scale = min(np.divide(self.size, sample["first"].shape[:2])) * rng.uniform(
            *self.settings.scale
        )
        return self.settings.augment.crop(sample, self.size, rng, scale, pad=True)

    def outputs(self, raw: Array) -> dict[str, Array]:
        # The certainty also shows the trainer if the weights are no longer finite.
        certainty = 1 / jnp.exp(raw - raw.max(axis=-1, keepdims=True)).sum(axis=-1)
        return {"labels": (raw.argmax(axis=-1) + 1).astype(jnp.uint8), "certainty": certainty}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        labels = batch["labels"].astype(jnp.int32)
        return pooling.tally(losses.cross_entropy(raw, labels - 1), labels > 0)

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        found, truth = self.outputs(raw)["labels"], batch["labels"]
        return {
            "pixel_accuracy": pooling.tally(found == truth, truth > 0),
            "overlaps": metrics.overlaps(found, truth, self.channels),
        }

    def aggregate_metrics(self, rows: dict[str, Any]) -> dict[str, float]:
        rows = dict(rows)
        return {"miou": metrics.mean_iou(*rows.pop("overlaps"))} | pooling.pooled(rows)

    def protocol(self) -> dict[str, Any]:
        return {
            "size": "resized to fit the input, and scored at that size",
            "crop": "none; padding is ignored",
            "scaling": "one scale; one confusion matrix",
        }

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        self.check_views(views)
        size = views[0].shape[1], views[0].shape[2]
        rows, columns = self._inner_size(size)
        outputs = predict(
            {"first": np.stack([self._padded({"first": v})["first"] for v in views[0]])}
        )
        return {
            name: np.stack(
                [sampling.resize_map(m[:rows, :columns], size, nearest=True) for m in maps]
            )
            for name, maps in outputs.items()
        }

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        found, names, caption = outputs["labels"], self.settings.class_names, "labels"
        if names and len(found) == 1:
            counts = np.bincount(found.ravel())
            most = [n for n in np.argsort(-counts)[:4].tolist() if counts[n]]
            caption = "most: " + ", ".join(names[n - 1] for n in most)
        return pictures.of_maps(
            batch["first"], found, batch.get("labels"), caption, visualization.colorize_labels
        )
