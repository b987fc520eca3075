"""RoMa, a dense matcher (arXiv:2305.15404).

Everything that depends on one image alone is in `encode`, so it is computed once however many pairs
the image is in. As in the official code, a "flow" here is a warp: the normalised coordinates of
each pixel's match, (x, y) in [-1, 1] from edge to edge.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.models.blocks import Block
from croco_jax.models.correlation import Coordinates, cell_centres, local_correlation, sample
from croco_jax.models.encoder import Encoder
from croco_jax.models.layers import TORCH_KERNEL, BatchNorm, Dense, Map, output_layer
from croco_jax.models.patches import patch_grid
from croco_jax.models.resampling import bilinear
from croco_jax.models.separable import Separable
from croco_jax.models.vgg import Vgg

# For each scale: channels of its features, those of the embedded flow, the correlation's radius.
# Scale 16 is DINOv2's, whose stride is 14.
_SCALES = {16: (512, 128, 7), 8: (512, 64, 3), 4: (256, 32, 2), 2: (64, 16, 0), 1: (9, 6, 0)}
_ANCHORS, _BLOCKS, _TRAINED_SIDE = 64, 8, 560


class Encoding(NamedTuple):
    """What RoMa computes from one image alone.

    Attributes:
        coarse: The projected features of each scale, for the first pass.
        fine: Those for the second pass, at the higher resolution.
        regressor: The Gaussian process's weights. Multiplying a feature's similarities to this
            image by them gives its posterior mean.
    """

    coarse: dict[int, Map]
    fine: dict[int, Map]
    regressor: Float[Array, "b n 512"]


def _similarity(first: Map, second: Map) -> Float[Array, "b n m"]:
    a, b = (x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32) for x in (first, second))
    lengths = jnp.linalg.norm(a, axis=-1)[..., None] * jnp.linalg.norm(b, axis=-1)[:, None]
    return jnp.exp((jnp.matmul(a, b.mT, precision="highest") / (lengths + 1e-6) - 1) / 0.2)


def flow_of_anchors(logits: Float[Array, "b h w anchors"]) -> Coordinates:
    """Returns the warp that the anchors' `logits` stand for.

    It is the softmax-weighted mean of the best anchor and its four neighbours. The neighbours'
    indices wrap from row to row, as in the official code.
    """
    side = math.isqrt(logits.shape[-1])
    neighbours = logits.argmax(axis=-1, keepdims=True) + jnp.array([-1, 0, 1, -side, side])
    neighbours = neighbours.clip(0, side * side - 1)
    weights = jax.nn.softmax(jnp.take_along_axis(logits, neighbours, axis=-1))
    centres = jnp.asarray(cell_centres((side, side))).reshape(-1, 2)
    return (weights[..., None] * centres[neighbours]).sum(axis=-2)


def finish(
    flow: Coordinates, logits: Map, coarsest_logits: Map
) -> tuple[Coordinates, Float[Array, "b h w"]]:
    """Returns the final warp, and its certainty in [0, 1], which is 0 where it leaves the image.

    Args:
        flow: The warp of the finest scale.
        logits: The certainty logits of that scale.
        coarsest_logits: The certainty logits of the coarsest scale. Half of their negative part is
            subtracted from `logits`.
    """
    attenuation = 0.5 * bilinear(coarsest_logits, flow.shape[1:3]).clip(max=0)
    inside = (jnp.abs(flow) <= 1).all(axis=-1)
    return flow.clip(-1, 1), jax.nn.sigmoid(logits - attenuation)[..., 0] * inside


class _Projection(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: Map) -> Map:
        return BatchNorm(name="norm")(Dense(self.width, dtype=x.dtype, name="mix")(x))


class _Classifier(nn.Module):
    dtype: DTypeLike
    allow_cudnn: bool

    @nn.compact
    def __call__(self, x: Map) -> Map:
        """Returns a logit for each anchor, followed by that of the certainty."""
        tokens = x.reshape(len(x), -1, x.shape[-1]).astype(self.dtype)
        for index in range(5):
            block = Block(
                8,
                norm_epsilon=1e-5,
                dtype=self.dtype,
                allow_cudnn=self.allow_cudnn,
                name=f"block_{index}",
            )
            tokens = block(tokens, None)
        return output_layer(_ANCHORS**2 + 1, TORCH_KERNEL)(tokens).reshape(*x.shape[:3], -1)


class _WarpRefiner(nn.Module):
    embedding: int
    radius: int

    @nn.compact
    def __call__(self, first: Map, second: Map, flow: Coordinates, gain: float) -> Map:
        """Returns the updates of x, y and the certainty's logit."""
        displacement = 1.25 * gain * (flow - cell_centres(flow.shape[1:3]))
        embedded = output_layer(self.embedding, TORCH_KERNEL, "embed")(displacement)
        parts = [first, sample(second, flow), embedded.astype(first.dtype)]
        if self.radius:
            parts.append(local_correlation(first, second, flow, self.radius))
            self.sow("intermediates", "correlation", parts[-1])
        x = Separable(name="entry")(jnp.concatenate(parts, axis=-1))
        for index in range(_BLOCKS - 1):
            x = Separable(name=f"block_{index}")(x)
        return Separable(name=f"block_{_BLOCKS - 1}")(x, then=output_layer(3, TORCH_KERNEL))


class RoMa(nn.Module):
    """The RoMa matcher: coarse matching of DINOv2 features, refined with VGG features.

    Attributes:
        encoder: DINOv2 ViT-L/14.
        dtype: The type of the activations.
    """

    encoder: Encoder
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        """Declares the submodules, which `encode` and `__call__` share."""
        self.vgg = Vgg(self.dtype)
        self.project = {str(s): _Projection(width) for s, (width, *_) in _SCALES.items()}
        self.refiner = {str(s): _WarpRefiner(*sizes) for s, (_, *sizes) in _SCALES.items()}
        # The Fourier embedding of coordinates, which the Gaussian process regresses.
        self.places = Dense(_SCALES[16][0], dtype=jnp.float32, precision="highest")
        self.classifier = _Classifier(self.dtype, self.encoder.allow_cudnn)

    def _projected(self, maps: dict[int, Map]) -> dict[int, Map]:
        return {scale: self.project[str(scale)](x) for scale, x in maps.items()}

    def encode(self, coarse: Map, fine: Map) -> Encoding:
        """Encodes the same normalised images at two sizes; the official ones are 560 and 864."""
        grid = patch_grid(coarse.shape[1:3], self.encoder.patch_size)
        tokens = self.encoder(coarse).reshape(len(coarse), *grid, -1)
        maps = self._projected({16: tokens, **self.vgg(coarse)})
        targets = jnp.cos(8 * math.pi * self.places(jnp.reshape(cell_centres(grid), (-1, 2))))
        kernel = _similarity(maps[16], maps[16]) + 0.1 * jnp.eye(len(targets))
        regressor = jax.vmap(lambda k: jax.scipy.linalg.solve(k, targets, assume_a="pos"))(kernel)
        return Encoding(maps, self._projected(self.vgg(fine)), regressor)

    def _refine(
        self, first: dict[int, Map], second: dict[int, Map], flow: Coordinates, logits: Map
    ) -> dict[int, tuple[Coordinates, Map]]:
        height, width = first[1].shape[1:3]
        results, gain = {}, math.sqrt(height * width) / _TRAINED_SIDE
        for scale in sorted(first, reverse=True):
            size = first[scale].shape[1:3]
            flow, logits = (bilinear(x, size) for x in (flow, logits))
            change = self.refiner[str(scale)](first[scale], second[scale], flow, gain)
            flow += change[..., :2] * scale / (4 * jnp.array([width, height]))
            logits += change[..., 2:]
            results[scale] = flow, logits
        self.sow("intermediates", "refined", results)
        return results

    def __call__(
        self, first: Encoding, second: Encoding
    ) -> tuple[Coordinates, Float[Array, "b h w"]]:
        """Returns the warp from the `first` image to the `second`, and its certainty."""
        features = first.coarse[16]
        similarity = _similarity(features, second.coarse[16])
        mean = jnp.matmul(similarity, second.regressor, precision="highest").reshape(features.shape)
        self.sow("intermediates", "mean", mean)
        logits = self.classifier(jnp.concatenate([mean, features], axis=-1))
        start = flow_of_anchors(logits[..., :-1]), logits[..., -1:]
        coarse = self._refine(first.coarse, second.coarse, *start)
        return finish(*self._refine(first.fine, second.fine, *coarse[1])[1], coarse[16][1])
