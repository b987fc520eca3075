"""The `model` section of a config, and the modules that it describes."""

from typing import Any, Literal, Self

import pydantic

from croco_jax.config import Settings
from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from croco_jax.models.positions import Grid
from croco_jax.tasks.task import Compute


class StackSettings(Settings):
    width: pydantic.PositiveInt
    depth: pydantic.PositiveInt
    heads: pydantic.PositiveInt

    @pydantic.model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads, {self.heads}")
        return self


class DecoderSettings(StackSettings):
    kind: Literal["cross", "cat", "single"]


class Architecture(Settings):
    patch_size: pydantic.PositiveInt
    positions: Literal["cosine", "rope"]
    rope_base: pydantic.PositiveFloat
    mlp_ratio: pydantic.PositiveFloat
    encoder: StackSettings
    decoder: DecoderSettings

    @pydantic.model_validator(mode="after")
    def _positions_fit(self) -> Self:
        for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            if self.positions == "rope" and stack.width // stack.heads % 4:
                raise ValueError(f"RoPE needs {name}.width / {name}.heads to be a multiple of 4")
            if stack.width % 4:
                raise ValueError(f"{name}.width must be a multiple of 4")
        return self

    def modules(self, grid: Grid, compute: Compute) -> tuple[Encoder, Decoder]:
        shared: dict[str, Any] = self.model_dump(include={"positions", "rope_base", "mlp_ratio"})
        shared |= {"grid": grid, **compute._asdict()}
        return (
            Encoder(**self.encoder.model_dump(), **shared, patch_size=self.patch_size),
            Decoder(**self.decoder.model_dump(), **shared),
        )
