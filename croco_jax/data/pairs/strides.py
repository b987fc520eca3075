"""The frame-stride curriculum: pairs from raw video, whose gap may grow as training goes on."""

from typing import Any, NamedTuple

import numpy as np

from croco_jax.data.pairs.dataset import PairDataset
from croco_jax.data.pairs.records import Record
from croco_jax.errors import InputError


class Curriculum(NamedTuple):
    """The longest gap starts at 1, and grows by `growth` after each `every` steps, to `most`."""

    every: int
    growth: int
    most: int | None

    def longest(self, step: int) -> int:
        gap = 1 + step // self.every * self.growth
        return min(gap, self.most or gap)


class Strided:
    """A dataset of consecutive frames, whose records are decided by the step that reads them."""

    def __init__(self, dataset: PairDataset, curriculum: Curriculum, path: str):
        if dataset.methods != {"consecutive"}:
            raise InputError(
                f"{path}: task.stride_every needs every frame of the footage; make the dataset "
                "with `croco-jax pairs --method=consecutive`"
            )
        self._dataset, self._curriculum, self.fingerprint = dataset, curriculum, dataset.fingerprint
        self.path, self.split, self.image_ids = dataset.path, dataset.split, dataset.image_ids
        self.has_validation = dataset.has_validation

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int | slice) -> Any:
        return self._dataset[index]

    def at_step(self, index: int, step: int, rng: np.random.Generator) -> Record:
        """From record `index` on, as far as its shot allows, with a gap that is uniform."""
        start, stop = self._dataset.shot_around(index)
        gap = 1 + int(rng.integers(min(self._curriculum.longest(step), stop - start)))
        index = min(index, stop - gap)
        first = self._dataset[index]
        last = self._dataset[index + gap - 1] if gap > 1 else first
        return first._replace(
            second=last.second, second_name=last.second_name, second_index=last.second_index
        )
