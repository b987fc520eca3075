"""Global image descriptors from a pre-trained encoder, for image retrieval."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float

from croco_jax import tasks
from croco_jax.formats import images
from croco_jax.geometry import sampling
from croco_jax.models import patches
from croco_jax.models.compute import Compute
from croco_jax.models.encoder import Encoder
from croco_jax.tasks.architecture import Architecture
from croco_jax.utils import host
from croco_jax.weights import croco, model_files
from croco_jax.weights.checkpoints import SavedModel

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")
_GRID = (12, 16)  # Patches. The whole image is resized to them.
AT_ONCE = 16  # The batch size. A smaller batch is padded, so that one program is compiled.


def read_encoder(model: str, compute: Compute) -> tuple[Encoder, dict[str, Any]]:
    """Returns the encoder of any `model` that `croco_jax.load` takes, and its variables."""
    return _encoder_of(model_files.read_model(model), compute)


def _encoder_of(saved: SavedModel, compute: Compute) -> tuple[Encoder, dict[str, Any]]:
    architecture = Architecture.checked(saved.config["model"], "model.")
    variables = {
        name: tree["encoder"] for name, tree in saved.variables.items() if "encoder" in tree
    }
    return architecture.make_encoder(croco.grid_of(saved.config), compute), variables


class GlobalDescriptor:
    """Describes an image by the class token of a `model`'s encoder, or else by its mean token."""

    def __init__(self, model: str):
        _log.info(f"Retrieving with {model}")
        saved = model_files.read_model(model)
        encoder, variables = _encoder_of(saved, Compute())
        normalize = getattr(tasks.find(saved.config), "normalize", patches.normalize)
        self._variables = jax.device_put(variables)
        self._size = _GRID[0] * encoder.patch_size, _GRID[1] * encoder.patch_size

        @jax.jit
        def encode(variables: dict, batch: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                layers: Any = encoder.apply(variables, normalize(batch), method="layers")
            return layers[-1][:, 0] if encoder.class_token else layers[-1].mean(axis=1)

        self._encode = encode

    def __call__(
        self,
        read: Callable[[_Item], images.Image],
        items: Sequence[_Item],
        progress: Callable[[int], Any] = bool,
    ) -> Float[np.ndarray, "n d"]:
        """Returns one descriptor of unit length for each item.

        Args:
            read: Returns an item's uint8 RGB image. It is called from several threads.
            items: The items to describe, such as paths.
            progress: Is called after each batch with its number of items.
        """
        vectors = []
        for start in range(0, len(items), AT_ONCE):
            chunk = items[start : start + AT_ONCE]
            batch = np.zeros((AT_ONCE, *self._size, 3), np.uint8)
            batch[: len(chunk)] = host.map_in_threads(
                lambda i: sampling.resize(read(i), self._size), chunk
            )
            vectors.append(np.asarray(self._encode(self._variables, batch))[: len(chunk)])
            progress(len(chunk))
        joined = np.concatenate(vectors)
        return joined / np.linalg.norm(joined, axis=-1, keepdims=True)
