"""RoMa, a dense matcher (arXiv:2305.15404).

All that depends on one image is in `encode`, so that an image costs it once however many pairs it
is in. Flows are absolute places: (x, y) in [-1, 1], from edge to edge.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from croco_jax.models.blocks import Block
from croco_jax.models.correlation import Places, cell_centres, local_correlation, sample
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
    """Attributes:
    coarse, fine: The projected features of each scale, for the two passes.
    regressor: What the Gaussian process maps a feature's similarities to this image by.
    """

    coarse: dict[int, Map]
    fine: dict[int, Map]
    regressor: Float[Array, "b n 512"]


def _similarity(first: Map, second: Map) -> Float[Array, "b n m"]:
    a, b = (x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32) for x in (first, second))
    lengths = jnp.linalg.norm(a, axis=-1)[..., None] * jnp.linalg.norm(b, axis=-1)[:, None]
    return jnp.exp((jnp.matmul(a, b.mT, precision="highest") / (lengths + 1e-6) - 1) / 0.2)


def flow_of_anchors(logits: Float[Array, "b h w anchors"]) -> Places:
    """The mean of the best anchor and its neighbours, whose numbers wrap from row to row."""
    side = math.isqrt(logits.shape[-1])
    near = logits.argmax(axis=-1, keepdims=True) + jnp.array([-1, 0, 1, -side, side])
    near = near.clip(0, side * side - 1)
    weights = jax.nn.softmax(jnp.take_along_axis(logits, near, axis=-1))
    centres = jnp.asarray(cell_centres((side, side))).reshape(-1, 2)
    return (weights[..., None] * centres[near]).sum(axis=-2)


def finish(flow: Places, logits: Map, coarsest_logits: Map) -> tuple[Places, Float[Array, "b h w"]]:
    """The warp and its certainty, which is 0 where it leaves the image."""
    doubt = 0.5 * bilinear(coarsest_logits, flow.shape[1:3]).clip(max=0)
    inside = (jnp.abs(flow) <= 1).all(axis=-1)
    return flow.clip(-1, 1), jax.nn.sigmoid(logits - doubt)[..., 0] * inside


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
        """A logit for each anchor, and then that of the certainty."""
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
    def __call__(self, first: Map, second: Map, flow: Places, gain: float) -> Map:
        """Changes of x, y and the certainty's logit."""
        moved = 1.25 * gain * (flow - cell_centres(flow.shape[1:3]))
        embedded = output_layer(self.embedding, TORCH_KERNEL, "embed")(moved)
        parts = [first, sample(second, flow), embedded.astype(first.dtype)]
        if self.radius:
            parts.append(local_correlation(first, second, flow, self.radius))
            self.sow("intermediates", "correlation", parts[-1])
        x = Separable(name="entry")(jnp.concatenate(parts, axis=-1))
        for index in range(_BLOCKS - 1):
            x = Separable(name=f"block_{index}")(x)
        return Separable(name=f"block_{_BLOCKS - 1}")(x, then=output_layer(3, TORCH_KERNEL))


class RoMa(nn.Module):
    """Attributes:
    encoder: DINOv2 ViT-L/14.
    """

    encoder: Encoder
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.vgg = Vgg(self.dtype)
        self.project = {str(s): _Projection(width) for s, (width, *_) in _SCALES.items()}
        self.refiner = {str(s): _WarpRefiner(*sizes) for s, (_, *sizes) in _SCALES.items()}
        self.places = Dense(_SCALES[16][0], dtype=jnp.float32, precision="highest")
        self.classifier = _Classifier(self.dtype, self.encoder.allow_cudnn)

    def _projected(self, maps: dict[int, Map]) -> dict[int, Map]:
        return {scale: self.project[str(scale)](x) for scale, x in maps.items()}

    def encode(self, coarse: Map, fine: Map) -> Encoding:
        """From normalised images at two sizes; 560x560 and 864x864 by default."""
        grid = patch_grid(coarse.shape[1:3], self.encoder.patch_size)
        tokens = self.encoder(coarse).reshape(len(coarse), *grid, -1)
        maps = self._projected({16: tokens, **self.vgg(coarse)})
        targets = jnp.cos(8 * math.pi * self.places(jnp.reshape(cell_centres(grid), (-1, 2))))
        kernel = _similarity(maps[16], maps[16]) + 0.1 * jnp.eye(len(targets))
        regressor = jax.vmap(lambda k: jax.scipy.linalg.solve(k, targets, assume_a="pos"))(kernel)
        return Encoding(maps, self._projected(self.vgg(fine)), regressor)

    def _refine(
        self, first: dict[int, Map], second: dict[int, Map], flow: Places, logits: Map
    ) -> dict[int, tuple[Places, Map]]:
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

    def __call__(self, first: Encoding, second: Encoding) -> tuple[Places, Float[Array, "b h w"]]:
        """Where each pixel of the first image lies in the second, and the certainty of that."""
        features = first.coarse[16]
        similarity = _similarity(features, second.coarse[16])
        mean = jnp.matmul(similarity, second.regressor, precision="highest").reshape(features.shape)
        self.sow("intermediates", "mean", mean)
        logits = self.classifier(jnp.concatenate([mean, features], axis=-1))
        start = flow_of_anchors(logits[..., :-1]), logits[..., -1:]
        coarse = self._refine(first.coarse, second.coarse, *start)
        return finish(*self._refine(first.fine, second.fine, *coarse[1])[1], coarse[16][1])
