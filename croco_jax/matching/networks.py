"""The networks of dense matching: RoMa as a `dense.Warper`, and DeDoDe as a `dense.Detector`."""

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
    """Resizes to (height, width) by Pillow's bicubic filter, as in both networks' training."""
    return np.asarray(PIL.Image.fromarray(image).resize(size[::-1], PIL.Image.Resampling.BICUBIC))


class RomaWarper:
    """Computes RoMa's warps between two images, and encodes each image only once.

    Args:
        model: The network.
        variables: Its weights.
        sizes: The (height, width) of the input of its coarse pass, and of its fine pass.
        kept: The number of recent images whose encodings stay on the device.
    """

    def __init__(self, model: RoMa, variables: Any, sizes: tuple[Size, Size], kept: int):
        self._variables, self._sizes = jax.device_put(variables), sizes
        self._encoding = RecentCache(self._encode, kept)

        @jax.jit
        def encode(variables: Any, coarse: jax.Array, fine: jax.Array) -> Any:
            batches = (patches.normalize(pixels[None]) for pixels in (coarse, fine))
            return model.apply(variables, *batches, method="encode")

        @jax.jit
        def warp(variables: Any, first: Encoding, second: Encoding) -> Any:
            join = functools.partial(jax.tree.map, lambda *both: jnp.concatenate(both))
            return model.apply(variables, join(first, second), join(second, first))

        self._run_encoder, self._run_decoder = encode, warp

    def _encode(self, image: MatchImage) -> Encoding:
        pixels = image.read()
        return self._run_encoder(
            self._variables, *(resize_bicubic(pixels, size) for size in self._sizes)
        )

    def __call__(self, first: MatchImage, second: MatchImage) -> tuple[dense.Warp, dense.Warp]:
        """Returns the warps from `first` to `second` and back."""
        encodings = self._encoding(first), self._encoding(second)
        coordinates, certainty = jax.device_get(self._run_decoder(self._variables, *encodings))
        return dense.Warp(coordinates[0], certainty[0]), dense.Warp(coordinates[1], certainty[1])


class DedodeDetector:
    """Detects keypoints with DeDoDe.

    Args:
        model: The network.
        variables: Its weights.
        size: The (height, width) of its input.
        count: The largest number of keypoints per image.
    """

    def __init__(self, model: dedode.DeDoDe, variables: Any, size: Size, count: int):
        self._variables, self._size = jax.device_put(variables), size

        @jax.jit
        def detect(variables: Any, pixels: jax.Array, visible: jax.Array) -> Any:
            logits: Any = model.apply(variables, patches.normalize(pixels[None]))
            return dedode.keypoints(jnp.where(visible, logits, -1e30), count)[0][0]

        self._detect = detect

    def __call__(self, image: MatchImage) -> Points:
        """Returns the keypoints of `image` that are not masked, in pixels of the stored image."""
        stored = dense.to_pixels(image, dense.cell_centres(self._size).reshape(-1, 2))
        visible = image.is_visible(stored).reshape(self._size)
        pixels = resize_bicubic(image.read(), self._size)
        x, y = np.asarray(self._detect(self._variables, pixels, visible)).T
        return stored.reshape(*self._size, 2)[y, x][visible[y, x]]
