"""A linear classifier on an encoder's mean token, by MAE's protocol (arXiv:2111.06377)."""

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

_SHAPES = 3 / 4, 4 / 3  # Of a random crop.


class ProbeSettings(SupervisedSettings):
    classes: Annotated[int, pydantic.Field(ge=2)]
    class_names: tuple[str, ...] = ()
    least_area: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.08
    mirror: spatial.Chance = 0.5


class Probe(Supervised[ProbeSettings]):
    """Examples hold "first" and "class". Classes are matched by name, not by their order."""

    Settings = ProbeSettings
    head_settings = ("class_names",)
    kinds, head_kinds = ("classes",), ("probe",)

    @property
    def channels(self) -> int:
        return self.settings.classes

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.settings.class_names)}

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> LabelledDataset:
        # Small crops need more pixels than the centre crop does.
        dataset = self.labelled(path, split, use, 4 * max(self.size) if use == TRAIN else None)
        if self._numbers and (unknown := set(dataset.collection.classes) - self._numbers.keys()):
            raise InputError(f"{path}: has the class '{min(unknown)}', which the model has not")
        return dataset

    def settings_from_data(self, datasets: Sequence[LabelledDataset]) -> dict[str, Any]:
        names = list(dict.fromkeys(name for d in datasets for name in d.collection.classes))
        if len(names) < 2:
            raise InputError(f"{datasets[0].path}: has only the class '{names[0]}'")
        return {"classes": len(names), "class_names": names}

    def blank_labels(self) -> Example:
        return {"class": np.zeros((), np.int32)}

    def _centre(self, image: np.ndarray) -> np.ndarray:
        return spatial.centre_crop(self.fitted({"first": image}), self.size)["first"]

    def _random_crop(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        area = math.prod(image.shape[:2]) * rng.uniform(self.settings.least_area, 1)
        shape = math.exp(rng.uniform(*np.log(_SHAPES)))
        sides = np.sqrt([area / shape, area * shape]).round().astype(int).clip(1, image.shape[:2])
        top, left = rng.integers(image.shape[:2] - sides + 1)
        crop = sampling.resize(image[top : top + sides[0], left : left + sides[1]], self.size)
        return crop[:, ::-1] if rng.random() < self.settings.mirror else crop

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        sample = record.load()
        image, number = sample["first"], int(sample["class"])
        return {
            "first": self._centre(image) if rng is None else self._random_crop(image, rng),
            "class": np.array(self._numbers.get(record.classes[number], number)),
        }

    def outputs(self, raw: Array) -> dict[str, Array]:
        return {"label": raw.argmax(axis=-1), "probabilities": jax.nn.softmax(raw)}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        return pooling.once(cross_entropy(raw, batch["class"]))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        best = jax.lax.top_k(raw, min(5, self.channels))[1] == batch["class"][:, None]
        return {"top1": pooling.once(best[:, 0]), "top5": pooling.once(best.any(axis=-1))}

    def protocol(self) -> dict[str, Any]:
        return {
            "size": self.sizing,
            "crop": "centre",
            "scaling": "none",
        }

    def _name(self, number: int) -> str:
        return self.settings.class_names[number] if self.settings.class_names else str(number)

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        self.check_views(views)
        outputs = predict({"first": np.stack([self._centre(image) for image in views[0]])})
        return outputs | {"name": np.array([self._name(n) for n in outputs["label"].tolist()])}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        captions = []
        for row, number in enumerate(outputs["label"].tolist()):
            said = f"{self._name(number)} {outputs['probabilities'][row, number]:.0%}"
            wrong = "class" in batch and batch["class"][row] != number
            captions.append([f"{said}, is {self._name(batch['class'][row])}" if wrong else said])
        return visualization.image_grid([[image] for image in batch["first"]], captions)
