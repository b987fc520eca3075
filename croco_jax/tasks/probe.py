"""Linear probing: a classifier on an encoder's mean token, by MAE's protocol (arXiv:2111.06377)."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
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
from croco_jax.losses.dense import cross_entropy
from croco_jax.metrics import pooling
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict

_ASPECT_RATIOS = 3 / 4, 4 / 3  # The range for a random crop, as width over height.


class ProbeSettings(SupervisedSettings):
    """The `task` section of linear probing. `docs/config.md` describes each key."""

    classes: Annotated[int, pydantic.Field(ge=2, le=10_000_000)]
    class_names: tuple[str, ...] = ()
    least_area: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.08
    mirror: spatial.Chance = 0.5


class Probe(Supervised[ProbeSettings]):
    """Image classification. Examples hold "first" and "class". Classes are matched by name."""

    Settings = ProbeSettings
    head_settings = ("class_names",)
    kinds, head_kinds = ("classes",), ("probe",)

    @property
    def channels(self) -> int:
        """The number of classes."""
        return self.settings.classes

    @functools.cached_property
    def _class_indices(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.settings.class_names)}

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> LabelledDataset:
        """Opens a dataset of classes, and refuses one with a class that the model lacks."""
        # Small crops need more pixels than the centre crop does.
        dataset = self.open_labelled(path, split, use, 4 * max(self.size) if use == TRAIN else None)
        if self._class_indices and (
            unknown := set(dataset.collection.classes) - self._class_indices.keys()
        ):
            raise InputError(f"{path}: has the class '{min(unknown)}', which the model has not")
        return dataset

    def settings_from_data(self, datasets: Sequence[LabelledDataset]) -> dict[str, Any]:
        """Returns the number and the names of the classes in the training data."""
        names = list(dict.fromkeys(name for d in datasets for name in d.collection.classes))
        if len(names) < 2:
            raise InputError(f"{datasets[0].path}: has only the class '{names[0]}'")
        return {"classes": len(names), "class_names": names}

    def blank_labels(self) -> Example:
        """Returns the first class."""
        return {"class": np.zeros((), np.int32)}

    def _centre_crop(self, image: np.ndarray) -> np.ndarray:
        return spatial.centre_crop(self.fitted({"first": image}), self.size)["first"]

    def _random_crop(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        area = math.prod(image.shape[:2]) * rng.uniform(self.settings.least_area, 1)
        aspect = math.exp(rng.uniform(*np.log(_ASPECT_RATIOS)))
        sides = np.sqrt([area / aspect, area * aspect]).round().astype(int).clip(1, image.shape[:2])
        top, left = rng.integers(image.shape[:2] - sides + 1)
        crop = sampling.resize(image[top : top + sides[0], left : left + sides[1]], self.size)
        return crop[:, ::-1] if rng.random() < self.settings.mirror else crop

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns a random resized crop or, in evaluation, the centre crop, with its class."""
        sample = record.load()
        image, number = sample["first"], int(sample["class"])
        return {
            "first": self._centre_crop(image) if rng is None else self._random_crop(image, rng),
            "class": np.array(self._class_indices.get(record.classes[number], number)),
        }

    def outputs(self, raw: Array) -> dict[str, Array]:
        """Returns the most likely "label" and the "probabilities" of all classes."""
        return {"label": raw.argmax(axis=-1), "probabilities": jax.nn.softmax(raw)}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the cross-entropy."""
        return pooling.once(cross_entropy(raw, batch["class"]))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the statistics of top-1 and top-5 accuracy."""
        hits = jax.lax.top_k(raw, min(5, self.channels))[1] == batch["class"][:, None]
        return {"top1": pooling.once(hits[:, 0]), "top5": pooling.once(hits.any(axis=-1))}

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        return {
            "size": self.sizing,
            "crop": "centre",
            "scaling": "none",
        }

    def _class_name(self, number: int) -> str:
        return self.settings.class_names[number] if self.settings.class_names else str(number)

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        """Classifies the centre crop of each image, and adds the class's "name"."""
        self.check_views(views)
        outputs = predict({"first": np.stack([self._centre_crop(image) for image in views[0]])})
        return outputs | {
            "name": np.array([self._class_name(n) for n in outputs["label"].tolist()])
        }

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns the images, captioned with the prediction and, if it is wrong, the true class."""
        captions = []
        for row, number in enumerate(outputs["label"].tolist()):
            caption = f"{self._class_name(number)} {outputs['probabilities'][row, number]:.0%}"
            wrong = "class" in batch and batch["class"][row] != number
            captions.append(
                [f"{caption}, is {self._class_name(batch['class'][row])}" if wrong else caption]
            )
        return visualization.image_grid([[image] for image in batch["first"]], captions)
