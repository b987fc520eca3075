"""Setting JAX up for the hardware at hand."""

import os

import jax
import jaxlib

from croco_jax import host
from croco_jax.tasks.compute import Compute
from croco_jax.training import cluster


def _add_flag(flag: str) -> None:
    """Unless the user has set it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if flag.partition("=")[0] not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {flag}".strip()


def set_flags(deterministic: bool = False) -> None:
    if deterministic:
        _add_flag("--xla_gpu_deterministic_ops=true")
    # In this release, YNNPACK's convolutions take up to four times as long as the plain ones.
    if jaxlib.__version__ == "0.10.2":
        _add_flag("--xla_cpu_experimental_ynn_fusion_type=-individual_convolution")


def configure(dtype: str = "auto", deterministic: bool = False) -> Compute:
    """Call it before anything touches a device: XLA reads its flags once."""
    set_flags(deterministic)
    cluster.join()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / "xla"))
    # cuDNN's partitioning rule puts a memory address into the program, which no cache would match.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    # The backward pass of cuDNN's attention adds up in an order that varies.
    compute = Compute.choose(dtype, allow_cudnn=not deterministic)
    if jax.config.values["jax_default_matmul_precision"] is None:
        jax.config.update("jax_default_matmul_precision", compute.precision)
    return compute


def loader_workers() -> int:
    """No processes on a CPU, whose cores the step needs."""
    if jax.default_backend() == "cpu":
        return 0
    return max(0, min(32, host.cores() - 2, 4 + 4 * jax.local_device_count()))
