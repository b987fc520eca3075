"""Optical flow: where each pixel of the first view lies in the second."""

from typing import Any

import numpy as np
import pydantic

from croco_jax.data.labelled import frame_pairs
from croco_jax.data.labelled.collection import Sample
from croco_jax.data.labelled.dataset import Record
from croco_jax.data.pipeline import Example
from croco_jax.data.splits import TRAIN
from croco_jax.formats import colors, images, sheets
from croco_jax.tasks.displacement import Displacement, DisplacementSettings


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
        return frame_pairs.choose(dataset, settings.frame_gap, settings.min_overlap, use == TRAIN)

    def unused_settings(self) -> dict[str, str]:
        by_gap = {"task.min_overlap": "task.frame_gap chooses the pairs"}
        return super().unused_settings() | (by_gap if self.settings.frame_gap else {})

    def load(self, record: Record) -> Sample:
        return frame_pairs.with_flow(record.load())

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        rows = []
        for n, flow in enumerate(outputs["flow"]):
            maps = [flow, *([batch["flow"][n]] if "flow" in batch else [])]
            fastest = colors.span(np.linalg.norm(maps[-1], axis=-1))[1]
            rows.append(
                [batch["first"][n], batch["second"][n], *(colors.of_flow(m, fastest) for m in maps)]
            )
            caption = f"flow, up to {fastest:.3g} px" if len(outputs["flow"]) == 1 else "flow"
        return sheets.grid(rows, [["first", "second", caption, "truth"][: len(rows[0])]])
