"""Compute settings: the activations' type, the attention kernel and rematerialisation.

They change a model's results only by rounding.
"""

import os
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import jaxlib
from jax.typing import DTypeLike

from croco_jax.errors import InputError

# This release gives the CPU's reductions and convolutions to YNNPACK, which computes some of the
# reductions wrongly (jax-ml/jax#39103) and takes up to four times as long for the convolutions.
_FAULTY_YNNPACK = jaxlib.__version__ == "0.10.2"


def avoid_faulty_cpu_kernels() -> None:
    """Turns the faulty YNNPACK kernels off for all programs, by adding to XLA_FLAGS.

    This has an effect only if JAX has not used a device yet.
    """
    # The flag removes entries from a list, so it also works after a value that the user has set.
    flag = "--xla_cpu_experimental_ynn_fusion_type=-reduce,-individual_convolution"
    if _FAULTY_YNNPACK and flag not in (current := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{current} {flag}".strip()


def safe_compiler_options() -> dict[str, str]:
    """Returns options that turn the faulty YNNPACK kernels off for one `jax.jit`.

    Unlike `avoid_faulty_cpu_kernels`, they also work after XLA has read its flags.
    """
    if _FAULTY_YNNPACK and jax.default_backend() == "cpu":
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return {}


class Target(NamedTuple):
    """The kind of device that a program is compiled for, which need not be in this machine.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        cuda_capability: An NVIDIA card's compute capability, such as 8.0 for an A100; else None.
    """

    platform: str
    cuda_capability: float | None = None

    @classmethod
    def local(cls) -> Self:
        """Returns the kind of this machine's first device."""
        device: Any = jax.local_devices()[0]
        nvidia = "cuda" in device.client.platform_version
        return cls(device.platform, float(device.compute_capability) if nvidia else None)


class Compute(NamedTuple):
    """The compute settings with which a model is built.

    Attributes:
        dtype: The type of the activations. Parameters are always float32.
        allow_cudnn: Whether to use cuDNN's fused attention where it supports the shapes.
        remat: Whether the backward pass recomputes activations instead of storing them (gradient
            checkpointing).
    """

    dtype: DTypeLike = jnp.float32
    allow_cudnn: bool = False
    remat: bool = False

    @classmethod
    def choose(cls, dtype: DTypeLike, target: Target | None = None) -> Self:
        """Returns the settings that suit a device.

        Args:
            dtype: float32, bfloat16, or "auto", which is bfloat16 on a TPU or a GPU that has it.
            target: The device to compile for; by default this machine's.
        """
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        platform, capability = target or Target.local()
        # bfloat16 products, and cuDNN's attention on them, start with Ampere. JAX checks neither.
        old_card = capability is not None and capability < 8
        if name == "auto":
            name = "float32" if old_card or platform == "cpu" else "bfloat16"
        if name not in ("float32", "bfloat16"):
            raise InputError(f"dtype={name}: must be auto, float32 or bfloat16")
        if name == "bfloat16" and old_card:
            raise InputError(
                "dtype=bfloat16: needs an NVIDIA card of the Ampere generation or later"
            )
        # cuDNN has no float32 attention.
        return cls(jnp.dtype(name), allow_cudnn=capability is not None and name == "bfloat16")

    def precision(self, training: bool = False) -> str | None:
        """Returns JAX's matmul precision for the network. Geometry and losses set their own.

        By default, GPUs and TPUs round float32 inputs to 10 or 7 bits. A float32 model predicts in
        full float32 and, if `training`, uses TF32 as the official code does.
        """
        if self.dtype != jnp.float32:
            return None
        return "tensorfloat32" if training else "highest"
