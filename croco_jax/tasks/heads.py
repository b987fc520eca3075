"""The `model.head` section of a config, and the heads that it describes."""

from typing import Annotated, Literal

import flax.linen as nn
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from croco_jax.config import Settings
from croco_jax.errors import InputError
from croco_jax.models import dpt, heads
from croco_jax.models.compute import Compute

DENSE = ("dpt", "linear", "convnext")
_KEYS = {
    "dpt": ("taps", "widths", "features", "last"),
    "convnext": ("width", "depth", "cells"),
    "pose": ("token_width", "hidden", "unit"),
}


class HeadSettings(Settings):
    kind: Literal["dpt", "linear", "convnext", "pose", "probe"]
    # DPT's.
    taps: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    widths: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (96, 192, 384, 768)
    features: Annotated[int, Field(ge=2)] = 256
    last: PositiveInt = 32
    # ConvNeXt's.
    width: PositiveInt = 384
    depth: NonNegativeInt = 4
    cells: PositiveInt = 4
    # The pose head's.
    token_width: PositiveInt = 64
    hidden: PositiveInt = 1024
    unit: PositiveFloat = 1.0

    def unused_settings(self) -> dict[str, str]:
        changed = self.model_dump(exclude_defaults=True)
        others = (
            k for kind, keys in _KEYS.items() if kind != self.kind for k in keys if k in changed
        )
        return {f"model.head.{key}": f"model.head.kind is {self.kind}" for key in others}

    def make(self, channels: int, depths: tuple[int, int], compute: Compute) -> nn.Module:
        """`depths` are those of the encoder and the decoder, which is 0 without one."""
        if self.kind == "dpt":
            taps = self.taps or dpt.default_taps(*depths)
            if max(taps) >= sum(depths):
                raise InputError(f"model.head.taps={taps}: the blocks are 0 to {sum(depths) - 1}")
            return dpt.Dpt(channels, taps, self.widths, self.features, self.last, compute.dtype)
        if self.kind == "convnext":
            return heads.ConvNextHead(channels, self.width, self.depth, self.cells, compute.dtype)
        if self.kind == "pose":
            return heads.PoseHead(self.token_width, self.hidden, self.unit, compute.dtype)
        return heads.LinearHead(channels) if self.kind == "linear" else heads.ProbeHead(channels)
