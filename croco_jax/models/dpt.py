"""The DPT head (arXiv:2103.13413), with the layers that CroCo-Stereo and CroCo-Flow have."""

import functools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.models.layers import TORCH_KERNEL, Conv, Dense, output_layer
from croco_jax.models.patches import unpatchify
from croco_jax.models.resampling import bilinear

Map = Float[Array, "b h w c"]


def default_taps(encoder_depth: int, decoder_depth: int = 0) -> tuple[int, ...]:
    """Returns four evenly spaced blocks that end with the last, counted over both stacks."""
    step = max(1, round(decoder_depth / 3) if decoder_depth else encoder_depth // 4)
    return tuple(max(0, encoder_depth + decoder_depth - 1 - n * step) for n in (3, 2, 1, 0))


class _Enlarge(nn.Module):
    """A transposed convolution with its stride equal to its size, as one matrix product."""

    factor: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Map) -> Map:
        width, factor = x.shape[-1], self.factor
        kernel = self.param("kernel", TORCH_KERNEL, (factor, factor, width, width))
        matrix = kernel.transpose(2, 0, 1, 3).reshape(width, -1).astype(self.dtype)
        cells = (x.reshape(-1, width) @ matrix).reshape(len(x), -1, factor**2 * width)
        bias = self.param("bias", nn.initializers.zeros, (width,)).astype(self.dtype)
        return unpatchify(cells, (x.shape[1], x.shape[2]), factor) + bias


class _Residual(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Map) -> Map:
        conv = functools.partial(Conv, x.shape[-1], dtype=self.dtype)
        return x + conv(name="second")(nn.relu(conv(name="first")(nn.relu(x))))


class Dpt(nn.Module):
    """The DPT head, which fuses four blocks' tokens into a dense map.

    The blocks are resampled to 4, 2, 1 and 1/2 times the resolution of the patch grid.

    Attributes:
        channels: The number of output channels.
        taps: The indices of the four blocks, counted over the encoder and then the decoder.
        widths: The channels of each tap, before all are projected to `features`.
        features: The channels of the fusion blocks.
        last: The channels of the layer before the output.
        dtype: The type of the activations. The output is float32.
        crop_coarsest: How the coarsest level meets the next when the grid has an odd side: doubled
            and cropped, as in DUSt3R, or else resized to fit.
    """

    channels: int
    taps: Sequence[int]
    widths: Sequence[int] = (96, 192, 384, 768)
    features: int = 256
    last: int = 32
    dtype: DTypeLike = jnp.float32
    crop_coarsest: bool = False

    @nn.nowrap
    def _level(self, number: int, tokens: Map) -> Map:
        width = self.widths[number - 1]
        x = Dense(width, kernel_init=TORCH_KERNEL, dtype=self.dtype, name=f"tap_{number}")(tokens)
        if number <= 2:
            x = _Enlarge(4 // number, self.dtype, name=f"enlarge_{number}")(x)
        if number == 4:
            x = Conv(width, strides=2, dtype=self.dtype, name="shrink")(x)
        return Conv(self.features, use_bias=False, dtype=self.dtype, name=f"level_{number}")(x)

    @nn.compact
    def __call__(self, blocks: Sequence[Map], size: tuple[int, ...]) -> Map:
        """Returns a map of (height, width) `size` from the token grids of all `blocks`."""
        levels = [self._level(n, blocks[tap]) for n, tap in enumerate(self.taps, 1)]
        sizes = [(size[0] // 2, size[1] // 2), *(x.shape[1:3] for x in levels)]
        # The official files hold an unused residual unit, which is kept to be exported again.
        for name in ("first", "second"):
            shapes = {"kernel": (3, 3, self.features, self.features), "bias": (self.features,)}
            for kind, shape in shapes.items():
                self.variable("fixed", f"spare_{name}_{kind}", jnp.zeros, shape)

        x = levels[-1]
        for number in (4, 3, 2, 1):
            if number < 4:
                x += _Residual(self.dtype, name=f"skip_{number}")(levels[number - 1])
            x = _Residual(self.dtype, name=f"fuse_{number}")(x)
            # This commutes with the resizing, before which it has a quarter of the pixels.
            mix = Dense(
                self.features, kernel_init=TORCH_KERNEL, dtype=self.dtype, name=f"mix_{number}"
            )
            rows, columns = resized = sizes[number - 1]
            if number == 4 and self.crop_coarsest:
                resized = 2 * x.shape[1], 2 * x.shape[2]
            x = bilinear(mix(x), resized, align_corners=True)[:, :rows, :columns]
            self.sow("intermediates", f"fused_{number}", x)
        x = Conv(self.features // 2, dtype=self.dtype, name="narrow")(x)
        x = Conv(self.last, dtype=self.dtype, name="last")(bilinear(x, size, align_corners=True))
        return output_layer(self.channels, TORCH_KERNEL)(nn.relu(x))
