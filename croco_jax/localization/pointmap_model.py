"""A DUSt3R or MASt3R model as `localize` runs it, with each image encoded once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from croco_jax.errors import InputError
from croco_jax.geometry import reprojection, sampling
from croco_jax.inference import model as inference
from croco_jax.localization.dense_cloud import DepthMap
from croco_jax.matching import reciprocal
from croco_jax.matching.mast3r import Transfer
from croco_jax.matching.matcher import MatchImage, Points, RecentCache
from croco_jax.models import pointmap
from croco_jax.models.compute import safe_compiler_options
from croco_jax.tasks.clouds import VIEW_PREFIXES
from croco_jax.tasks.pointmap.inference import Framing, is_confident
from croco_jax.tasks.pointmap.task import Pointmap
from croco_jax.training import devices
from croco_jax.utils.stage import Stage

_CACHED_ENCODINGS = 16  # These stay on the device, and the others are read from the disk.


def _encode(module: Any, variables: Any, pixels: Array) -> Array:
    tokens = module.apply(variables, pointmap.normalize(pixels[None]), method="encode")
    return tokens.astype(jnp.float16)  # It has the 10 bits of the official code's TF32 products.


def _transfer(
    module: Any, variables: Any, tokens: tuple[Array, Array], keypoints: tuple[Array, Array]
) -> list[tuple[Array, Array]]:
    """Returns, for each view's `keypoints`, their nearest pixel in the other and their confidence.

    The keypoints are [n, 2] in the network's pixels, and are padded with NaN.
    """
    outputs, results = module.apply(variables, *tokens, method="decode"), []
    for own, other, points in zip(VIEW_PREFIXES, VIEW_PREFIXES[::-1], keypoints, strict=True):
        x, y = jnp.nan_to_num(points).T[:, None, None]
        seeds = reprojection.sample(outputs[f"{own}descriptors"], x, y)[0, 0]
        confidence = reprojection.sample(outputs[f"{own}descriptor_confidence"][..., None], x, y)
        candidates = outputs[f"{other}descriptors"][0]
        nearest = reciprocal.nearest(seeds, candidates.reshape(-1, candidates.shape[-1]))
        row, column = jnp.divmod(nearest, candidates.shape[1])
        results.append((jnp.stack([column, row], axis=-1), confidence.ravel()))
    return results


def _depth(module: Any, variables: Any, tokens: tuple[Array, Array]) -> tuple[Array, Array]:
    outputs = module.apply(variables, *tokens, method="decode")
    return outputs["points"][0, ..., 2], outputs["confidence"][0]


class PointmapModel:
    """Runs a pointmap model on pairs of images.

    Args:
        name: The MODEL.
        key: The config key that names it, for messages.
        dtype: The type of the activations, or "auto".
        stage: Keeps every image's encoding on disk.

    Attributes:
        has_descriptors: Whether the model can match.
        signature: A hash of its weights' version and of `dtype`.
    """

    def __init__(self, name: str, key: str, dtype: str, stage: Stage):
        model = inference.load(name, dtype=devices.configure(dtype).dtype)
        if not isinstance(model.task, Pointmap):
            raise InputError(f"{key}={name}: is not a pointmap model, such as DUSt3R or MASt3R")
        self.has_descriptors = model.module.descriptor_head is not None
        self.signature = stage.folder.name
        self._sizes, self._patch = model.task.settings.sizes, model.module.encoder.patch_size
        self._stage, self._encoding = stage, RecentCache(self._read_encoding, _CACHED_ENCODINGS)

        def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
            bound = functools.partial(function, model.module)
            jitted = jax.jit(bound, compiler_options=safe_compiler_options())
            return functools.partial(jitted, model.variables)

        self._encode, self._transfer = compiled(_encode), compiled(_transfer)
        self._depth = compiled(_depth)

    def _framing(self, image: MatchImage) -> Framing:
        return Framing.of(image.size, self._sizes, self._patch)

    def _read_encoding(self, image: MatchImage) -> Float[Array, "1 rows columns d"]:
        def encode() -> np.ndarray:
            return np.asarray(self._encode(self._framing(image).to_input(image.read())))

        return jnp.asarray(self._stage.array(image.key, encode), jnp.float32)

    def _input_from_stored(self, image: MatchImage) -> sampling.Homography:
        return self._framing(image).input_from_photo @ image.from_stored

    def transfer(
        self, first: MatchImage, a: Points, second: MatchImage, b: Points, count: int
    ) -> tuple[Transfer, Transfer]:
        """Finds the keypoints `a` of `first` in `second`, and its keypoints `b` in `first`.

        Keypoints are in pixels of the stored images, and each image has at most `count`.
        """
        images, padded = (first, second), np.full((2, count, 2), np.nan, np.float32)
        for image, points, seeds in zip(images, (a, b), padded, strict=True):
            in_input = sampling.apply_homography(self._input_from_stored(image), points)
            size = self._framing(image).cropped[::-1]
            seen = ((in_input >= -0.5) & (in_input + 0.5 <= size)).all(axis=-1)
            seeds[np.flatnonzero(seen)] = in_input[seen]
        found = jax.device_get(self._transfer(tuple(map(self._encoding, images)), tuple(padded)))

        def in_stored(view: int, length: int) -> Transfer:
            nearest, confidence = (values[:length] for values in found[view])
            stored_from_input = np.linalg.inv(self._input_from_stored(images[1 - view]))
            points = sampling.apply_homography(stored_from_input, nearest.astype(float))
            points[np.isnan(padded[view, :length, 0])] = np.nan
            return Transfer(points, confidence, abs(np.linalg.det(stored_from_input)) ** 0.5)

        return in_stored(0, len(a)), in_stored(1, len(b))

    def depth(self, image: MatchImage, partner: MatchImage) -> DepthMap:
        """Returns the depth of `image` as the first view of a pair, in the network's pixels."""
        tokens = self._encoding(image), self._encoding(partner)
        depth, confidence = jax.device_get(self._depth(tokens))
        return DepthMap(
            np.where(is_confident(confidence) & (depth > 0), depth, np.float32(np.nan)),
            self._framing(image).to_input(image.read()),
            self._input_from_stored(image),
        )
