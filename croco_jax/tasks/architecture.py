"""The `model` section of a config, and the ViT encoder and decoder that it describes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from croco_jax.config import Settings
from croco_jax.errors import InputError
from croco_jax.models.compute import Compute
from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from croco_jax.models.patches import patch_grid
from croco_jax.models.positions import Grid
from croco_jax.tasks.heads import HeadSettings, Width

Side = Annotated[int, pydantic.Field(gt=0, le=4096)]
MAX_PATCHES = 65_536  # Per image: 4096x4096 pixels at patch 16.

# How the encoders of other pre-training methods differ from CroCo's.
_FAMILIES: dict[str | None, dict[str, Any]] = {
    "mae": {"positions": "learned", "class_token": True, "norm_epsilon": 1e-12},
    "dinov2": {"positions": "learned", "class_token": True, "layer_scale": True},
}


class StackSettings(Settings):
    """The size of a stack of transformer blocks: channels, blocks and attention heads."""

    width: Width
    depth: Annotated[int, pydantic.Field(gt=0, le=256)]
    heads: pydantic.PositiveInt

    @pydantic.model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads, {self.heads}")
        return self


class EncoderSettings(StackSettings):
    """The `model.encoder` section."""

    family: Literal["croco", "mae", "dinov2"] | None = None  # None: that of `init_from`, or CroCo.


class DecoderSettings(StackSettings):
    """The `model.decoder` section."""

    kind: Literal["cross", "cat", "single"]
    normalize_reference: bool = True


class DescriptorSettings(Settings):
    """The `model.descriptors` section: MASt3R's head, which gives each pixel a descriptor."""

    size: Annotated[int, pydantic.Field(ge=2, le=1024)] = 24
    mlp_ratio: Annotated[float, pydantic.Field(ge=0.125, le=64)] = 4.0


class Architecture(Settings):
    """The validated `model` section of a ViT. `docs/config.md` describes each key."""

    patch_size: Side
    positions: Literal["cosine", "rope"]
    rope_base: pydantic.PositiveFloat
    mlp_ratio: Annotated[float, pydantic.Field(gt=0, le=64)]
    encoder: EncoderSettings
    decoder: DecoderSettings | None
    head: HeadSettings | None = None
    descriptors: DescriptorSettings | None = None
    start_matching: bool = False
    drop_path: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0

    @pydantic.model_validator(mode="after")
    def _widths_fit(self) -> Self:
        for name, stack in (("encoder", self.encoder), ("decoder", self.decoder)):
            if stack and self.positions == "rope" and stack.width // stack.heads % 4:
                raise ValueError(f"RoPE needs {name}.width / {name}.heads to be a multiple of 4")
            if stack and stack.width % 4:
                raise ValueError(f"{name}.width must be a multiple of 4")
            if stack and stack.width * self.mlp_ratio < 1:
                raise ValueError(f"mlp_ratio={self.mlp_ratio} leaves the {name}'s MLP no channel")
        return self

    @staticmethod
    def describes(model: Mapping[str, Any]) -> bool:
        """Tells whether a `model` section is of this form, and not a ResNet's or a plug-in's."""
        return model.keys() >= {"encoder", "decoder", "patch_size", "rope_base"}

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys that this architecture has no use for, each with the reason."""
        unused = self.head.unused_settings() if self.head else {}
        if not self.decoder or self.decoder.kind != "cross":
            unused["model.start_matching"] = "this model has no cross-attention"
        if self.descriptors:
            unused["model.descriptors"] = "only the task pointmap has a descriptor head"
        return unused

    def _common_fields(self, grid: Grid, compute: Compute) -> dict[str, Any]:
        fields = self.model_dump(include={"positions", "rope_base", "mlp_ratio", "drop_path"})
        return fields | {"grid": grid, **compute._asdict()}

    def make_encoder(self, grid: Grid, compute: Compute) -> Encoder:
        """Returns the encoder for a training `grid` of patches, computing as `compute` says."""
        fields = self._common_fields(grid, compute) | _FAMILIES.get(self.encoder.family, {})
        return Encoder(
            **self.encoder.model_dump(exclude={"family"}), **fields, patch_size=self.patch_size
        )

    def make_decoder(self, grid: Grid, compute: Compute, masked: bool = True) -> Decoder:
        """Returns the decoder, and refuses a model that has none.

        Args:
            grid: The rows and columns of patches of a training image.
            compute: The type of the activations, and whether to use cuDNN and rematerialisation.
            masked: Whether the decoder has a mask token, as it has in pre-training.
        """
        if self.decoder is None:
            raise InputError("model.decoder: this task needs a decoder")
        return Decoder(
            **self.decoder.model_dump(), **self._common_fields(grid, compute), masked=masked
        )


def grid_of(image_size: tuple[int, int], patch_size: int, key: str = "task.image_size") -> Grid:
    """Returns the rows and columns of patches, which must fill `image_size`, the config's `key`."""
    try:
        grid = patch_grid(image_size, patch_size)
    except ValueError as error:
        raise InputError(f"{key}: {error}") from error
    if (count := grid[0] * grid[1]) > MAX_PATCHES:
        raise InputError(f"{key}: has {count:,} patches, more than {MAX_PATCHES:,}")
    return grid
