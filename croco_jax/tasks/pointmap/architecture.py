"""The `model` section of a pointmap config, and the network that it describes."""

import flax.linen as nn
import jax.numpy as jnp

from croco_jax.errors import InputError
from croco_jax.models.compute import Compute
from croco_jax.models.decoder import LockstepDecoder
from croco_jax.models.dpt import Dpt
from croco_jax.models.heads import DescriptorHead
from croco_jax.models.pointmap import PointmapNetwork
from croco_jax.models.positions import Grid
from croco_jax.tasks import heads
from croco_jax.tasks.architecture import Architecture

_HEAD_KINDS = ("dpt", "linear")


def default_taps(decoder_depth: int) -> tuple[int, int, int, int]:
    """Returns DUSt3R's inputs to DPT: 0 is the encoder's output, and n that of decoder block n."""
    return 0, decoder_depth // 2, decoder_depth * 3 // 4, decoder_depth


class PointmapArchitecture(Architecture):
    """The validated `model` section of the task `pointmap`. `docs/config.md` describes each key."""

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys that this architecture has no use for, each with the reason."""
        return self.head.unused_settings() if self.head else {}

    def make(self, grid: Grid, compute: Compute, float32_heads: bool = True) -> PointmapNetwork:
        """Returns the network.

        Args:
            grid: The rows and columns of patches of a training image.
            compute: The type of the activations, and whether to use cuDNN and rematerialisation.
            float32_heads: Whether the heads are float32 whatever that type, as the official ones
                are. They keep the model's matmul precision, so a GPU runs them in TF32.
        """
        if self.decoder is None or self.decoder.kind != "cross":
            raise InputError("model.decoder: this task needs a decoder of the kind cross")
        decoder = LockstepDecoder(
            **self.decoder.model_dump(exclude={"kind"}), **self._common_fields(grid, compute)
        )
        of_heads = compute._replace(dtype=jnp.float32) if float32_heads else compute
        point_heads = [self._point_head(decoder.depth, of_heads) for _ in range(2)]
        descriptor_heads = [
            DescriptorHead(self.descriptors.size + 1, self.descriptors.mlp_ratio, of_heads.dtype)
            for _ in range(2)
            if self.descriptors
        ]
        encoder = self.make_encoder(grid, compute)
        return PointmapNetwork(encoder, decoder, *point_heads, *descriptor_heads)

    def _point_head(self, decoder_depth: int, compute: Compute) -> nn.Module:
        if self.head is None or not heads.is_among(self.head.kind, _HEAD_KINDS):
            raise InputError(f"model.head.kind: this task takes {' or '.join(_HEAD_KINDS)}")
        settings = self.head.model_copy(
            update={"taps": self.head.taps or default_taps(decoder_depth)}
        )
        head = settings.make(4, (1, decoder_depth), compute)
        return head.clone(crop_coarsest=True) if isinstance(head, Dpt) else head
