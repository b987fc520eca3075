"""Learn 3D geometry from image pairs with JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from croco_jax.inference.model import load

__all__ = ["load"]
__version__ = "0.4.0"


def __getattr__(name: str) -> Any:
    # On demand, so that the command line and worker processes start without importing JAX.
    if name == "torch":
        return importlib.import_module("croco_jax.torch")
    if name != "load":
        raise AttributeError(f"module 'croco_jax' has no attribute {name!r}")
    from croco_jax.inference.model import load

    return load
