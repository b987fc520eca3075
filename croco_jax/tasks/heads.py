"""The `model.head` section of a config, and the heads that it describes."""

from typing import Annotated, Literal

import flax.linen as nn
from pydantic import Field, NonNegativeInt, PositiveFloat

from croco_jax.config import Settings
from croco_jax.errors import InputError
from croco_jax.models import dpt, heads
from croco_jax.models.compute import Compute

Width = Annotated[int, Field(gt=0, le=16_384)]  # A number of channels.
DENSE = ("dpt", "linear", "convnext")  # The kinds of head that predict a value per pixel.
# The keys that only one kind of head uses.
_KEYS = {
    "dpt": ("taps", "widths", "features", "last"),
    "convnext": ("width", "depth", "cells"),
    "pose": ("token_width", "hidden", "unit"),
}


class HeadSettings(Settings):
    """The validated `model.head` section. `docs/config.md` describes each key."""

    kind: Literal["dpt", "linear", "convnext", "pose", "probe"]
    # For the DPT head.
    taps: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    widths: tuple[Width, Width, Width, Width] = (96, 192, 384, 768)
    features: Annotated[Width, Field(ge=2)] = 256
    last: Width = 32
    # For the ConvNeXt head.
    width: Width = 384
    depth: Annotated[int, Field(ge=0, le=256)] = 4
    cells: Annotated[int, Field(gt=0, le=64)] = 4
    # For the pose head.
    token_width: Width = 64
    hidden: Annotated[int, Field(gt=0, le=65_536)] = 1024
    unit: PositiveFloat = 1.0

    def unused_settings(self) -> dict[str, str]:
        """Returns the changed keys that belong to another kind of head, each with the reason."""
        changed = self.model_dump(exclude_defaults=True)
        others = (
            k for kind, keys in _KEYS.items() if kind != self.kind for k in keys if k in changed
        )
        return {f"model.head.{key}": f"model.head.kind is {self.kind}" for key in others}

    def make(self, channels: int, depths: tuple[int, int], compute: Compute) -> nn.Module:
        """Returns the head's module.

        Args:
            channels: The number of output channels.
            depths: The number of blocks of the encoder and of the decoder, which is 0 without one.
            compute: Gives the type of the activations.
        """
        if self.kind == "dpt":
            taps = self.taps or dpt.default_taps(*depths)
            if max(taps) >= sum(depths):
                raise InputError(f"model.head.taps={taps}: the blocks are 0 to {sum(depths) - 1}")
            return dpt.Dpt(channels, taps, self.widths, self.features, self.last, compute.dtype)
        if self.kind == "convnext":
            return heads.ConvNextHead(channels, self.width, self.depth, self.cells, compute.dtype)
        if self.kind == "pose":
            return heads.PoseHead(self.token_width, self.hidden, self.unit, compute.dtype)
        if self.kind == "linear":
            return heads.LinearHead(channels)
        return heads.ProbeHead(channels)
