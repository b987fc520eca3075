"""Learn 3D geometry from image pairs with JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from croco_jax.data.readers.registry import register_reader
    from croco_jax.inference.model import load
    from croco_jax.tasks import register_task
    from croco_jax.tasks.heads import register_head

__all__ = ["load", "register_head", "register_reader", "register_task"]
__version__ = "0.4.0"

_HOMES = {
    "load": "inference.model",
    "register_head": "tasks.heads",
    "register_reader": "data.readers.registry",
    "register_task": "tasks",
}


def __getattr__(name: str) -> Any:
    # On demand, so that the command line and worker processes start without importing JAX.
    if name == "torch":
        return importlib.import_module("croco_jax.torch")
    if name not in _HOMES:
        raise AttributeError(f"module 'croco_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"croco_jax.{_HOMES[name]}"), name)
