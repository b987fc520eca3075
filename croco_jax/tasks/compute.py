"""How a model computes, which changes its results only by rounding."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from croco_jax.errors import InputError
from croco_jax.models.attention import cuda_capability


class Compute(NamedTuple):
    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = True
    remat: bool = False

    @classmethod
    def choose(cls, dtype: DTypeLike, allow_cudnn: bool = True) -> Self:
        """For the default device. "auto" is bfloat16 on a TPU or a GPU that has it."""
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        old_card = (cuda_capability() or 8) < 8  # XLA has no bfloat16 products before Ampere.
        if name == "auto":
            name = "float32" if old_card or jax.default_backend() == "cpu" else "bfloat16"
        if name not in ("float32", "bfloat16"):
            raise InputError(f"dtype={name}: must be auto, float32 or bfloat16")
        if name == "bfloat16" and old_card:
            raise InputError(
                "dtype=bfloat16: needs an NVIDIA card of the Ampere generation or later"
            )
        return cls(jnp.dtype(name), allow_cudnn)

    @property
    def precision(self) -> str | None:
        """Of matrix products. Unasked, GPUs and TPUs round float32 inputs to 10 or 7 bits."""
        return "highest" if self.dtype == jnp.float32 else None
