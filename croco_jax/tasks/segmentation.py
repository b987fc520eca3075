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

_PADDING_GREY = 128


class SegmentationSettings(SupervisedSettings):
    """The `task` section of segmentation. `docs/config.md` describes each key."""

    classes: Annotated[int, pydantic.Field(ge=2, le=255)]
    class_names: tuple[str, ...] = ()
    scale: spatial.Factors = (1.0, 1.0)
    augment: spatial.Spatial = spatial.Spatial()


class Segmentation(Supervised[SegmentationSettings]):
    """Semantic segmentation. Examples hold "first" and "labels", [h, w], from 1; 0 is ignored."""

    Settings = SegmentationSettings
    head_settings = ("class_names",)
    kinds = ("segmentation",)

    @property
    def channels(self) -> int:
        """The number of classes."""
        return self.settings.classes

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> LabelledDataset:
        """Opens a dataset, and refuses one whose class names differ from the model's."""
        dataset = super().open(path, split, use)
        self._require_same_classes(dataset, self.settings.class_names)
        return dataset

    @staticmethod
    def _require_same_classes(dataset: LabelledDataset, model_classes: Sequence[str]) -> None:
        data_classes = dataset.collection.classes
        if model_classes and data_classes and tuple(model_classes) != tuple(data_classes):
            raise InputError(
                f"{dataset.path}: has {len(data_classes)} classes "
                f"({', '.join(data_classes[:3])}, ...), which are not the model's "
                f"{len(model_classes)} ({', '.join(model_classes[:3])}, ...)"
            )

    def settings_from_data(self, datasets: Sequence[LabelledDataset]) -> dict[str, Any]:
        """Returns the number and the names of the classes, if the training data names them."""
        names = next((d.collection.classes for d in datasets if d.collection.classes), ())
        for dataset in datasets:
            self._require_same_classes(dataset, names)
        return {"classes": len(names), "class_names": list(names)} if names else {}

    def blank_labels(self) -> Example:
        """Returns a map of the first class."""
        return {"labels": np.ones(self.size, np.uint8)}

    def _inner_size(self, size: tuple[int, ...]) -> sampling.Size:
        """Returns the largest size with the aspect ratio of `size` that fits the input."""
        scale = min(np.divide(self.size, size))
        return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))

    def _padded(self, sample: Sample) -> Sample:
        """Resizes a sample to fit the network's input, and pads it below and on the right."""
        sample = spatial.resize_sample(sample, self._inner_size(sample["first"].shape[:2]))
        rows, columns = np.subtract(self.size, sample["first"].shape[:2]).tolist()
        return {
            name: np.pad(
                array,
                ((0, rows), (0, columns), (0, 0))[: array.ndim],
                constant_values=_PADDING_GREY if name == "first" else 0,
            )
            for name, array in sample.items()
        }

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns a crop at a random scale or, in evaluation, the whole padded image."""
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
        """Returns the "labels", from 1, and their softmax probability as "certainty"."""
        # The certainty also shows the trainer if the weights are no longer finite.
        certainty = 1 / jnp.exp(raw - raw.max(axis=-1, keepdims=True)).sum(axis=-1)
        return {"labels": (raw.argmax(axis=-1) + 1).astype(jnp.uint8), "certainty": certainty}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the cross-entropy of the labelled pixels."""
        labels = batch["labels"].astype(jnp.int32)
        return pooling.tally(losses.cross_entropy(raw, labels - 1), labels > 0)

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the statistics of pixel accuracy and of each class's IoU."""
        predicted, ground_truth = self.outputs(raw)["labels"], batch["labels"]
        return {
            "pixel_accuracy": pooling.tally(predicted == ground_truth, ground_truth > 0),
            "overlaps": metrics.overlaps(predicted, ground_truth, self.channels),
        }

    def aggregate_metrics(self, rows: dict[str, Any]) -> dict[str, float]:
        """Returns the mean IoU over the classes, the pixel accuracy and the loss."""
        rows = dict(rows)
        return {"miou": metrics.mean_iou(*rows.pop("overlaps"))} | pooling.pooled(rows)

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        return {
            "size": "resized to fit the input, and scored at that size",
            "crop": "none; padding is ignored",
            "scaling": "one scale; one confusion matrix",
        }

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        """Returns "labels" and "certainty", [b, h, w], at the images' own size."""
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
        """Returns a grid of the image, the predicted labels and any ground truth."""
        predicted, names, caption = outputs["labels"], self.settings.class_names, "labels"
        if names and len(predicted) == 1:
            counts = np.bincount(predicted.ravel())
            commonest = [n for n in np.argsort(-counts)[:4].tolist() if counts[n]]
            caption = "most: " + ", ".join(names[n - 1] for n in commonest)
        return pictures.of_maps(
            batch["first"], predicted, batch.get("labels"), caption, visualization.colorize_labels
        )
