"""RoMa as a warper, and DeDoDe as a detector."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image

from croco_jax.geometry.sampling import Size
from croco_jax.matching import dense
from croco_jax.matching.matcher import MatchImage, Points, RecentCache
from croco_jax.models import dedode, patches
from croco_jax.models.roma import Encoding, RoMa


def resize_bicubic(image: np.ndarray, size: Size) -> np.ndarray:
    """By Pillow's bicubic filter, on which both networks were trained."""
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], PIL.Image.Resampling.BICUBIC))


class RomaWarper:
    """Keeps the encodings of the latest `kept` pictures on the device."""

    def __init__(self, model: RoMa, variables: Any, sizes: tuple[Size, Size], kept: int):
        self._variables, self._sizes = jax.device_put(variables), sizes
        self._encoding = RecentCache(self._encode, kept)

        @jax.jit
        def encode(variables: Any, *both: jax.Array) -> Any:
            batches = (patches.normalize(image[None]) for image in both)
            return model.apply(variables, *batches, method="encode")

        @jax.jit
        def warp(variables: Any, first: Encoding, second: Encoding) -> Any:
            join = functools.partial(jax.tree.map, lambda *both: jnp.concatenate(both))
            return model.apply(variables, join(first, second), join(second, first))

        self._run_encoder, self._run_decoder = encode, warp

    def _encode(self, picture: MatchImage) -> Encoding:
        image = picture.read()
        return self._run_encoder(
            self._variables, *(resize_bicubic(image, size) for size in self._sizes)
        )

    def __call__(self, first: MatchImage, second: MatchImage) -> tuple[dense.Warp, dense.Warp]:
        encodings = self._encoding(first), self._encoding(second)
        places, certainty = jax.device_get(self._run_decoder(self._variables, *encodings))
        return dense.Warp(places[0], certainty[0]), dense.Warp(places[1], certainty[1])


class DedodeDetector:
    def __init__(self, model: dedode.DeDoDe, variables: Any, size: Size, count: int):
        self._variables, self._size = jax.device_put(variables), size

        @jax.jit
        def detect(variables: Any, image: jax.Array, usable: jax.Array) -> Any:
            logits: Any = model.apply(variables, patches.normalize(image[None]))
            return dedode.keypoints(jnp.where(usable, logits, -1e30), count)[0][0]

        self._detect = detect

    def __call__(self, picture: MatchImage) -> Points:
        stored = dense.to_pixels(picture, dense.cell_centres(self._size).reshape(-1, 2))
        usable = picture.shows(stored).reshape(self._size)
        image = resize_bicubic(picture.read(), self._size)
        x, y = np.asarray(self._detect(self._variables, image, usable)).T
        return stored.reshape(*self._size, 2)[y, x][usable[y, x]]
