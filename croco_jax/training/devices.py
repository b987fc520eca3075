"""JAX's configuration for the hardware at hand: XLA flags, the platform and precision."""

import importlib.util
import logging
import os
from pathlib import Path

import jax

from croco_jax.errors import InputError, RunError
from croco_jax.models.compute import Compute, Target, avoid_faulty_cpu_kernels
from croco_jax.training import compilation_cache, distributed
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import host

_log = logging.getLogger(__name__)

# For each extra: a module that it installs, a device file that shows the hardware, and its package.
_EXTRAS = {
    "cuda": ("jax_plugins", "/dev/nvidiactl", "jax[cuda12]"),
    "tpu": ("libtpu", "/dev/accel0", "jax[tpu]"),
}

_GPU_FLAGS = (
    # XLA would merge the two views' products with one kernel, and copy both views to do so. By
    # benchmarks/roofline.py, that is a fifth of the ViT-B step.
    "--xla_gpu_dot_merger_threshold_mb=0",
    # Products go to cuBLASLt, which adds biases and residuals in its epilogue. Triton's kernels
    # would each be autotuned against it at every first start.
    "--xla_gpu_enable_triton_gemm=false",
)


def set_flags(deterministic: bool = False) -> None:
    """Adds this package's flags to XLA_FLAGS, except those to which the user has given a value.

    With `deterministic`, they include the flag for deterministic GPU kernels.
    """
    given = os.environ.get("XLA_FLAGS", "")
    wanted = [*_GPU_FLAGS, "--xla_gpu_deterministic_ops=true"] if deterministic else _GPU_FLAGS
    added = [flag for flag in wanted if flag.partition("=")[0] not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *added]).strip()
    avoid_faulty_cpu_kernels()


def _check_accelerator_extras() -> None:
    """Refuses a platform whose extra is not installed, and warns of an unused accelerator."""
    asked = jax.config.values["jax_platforms"] or ""
    for extra, (module, device, package) in _EXTRAS.items():
        if importlib.util.find_spec(module) is None:
            advice = f"it needs the extra [{extra}], which `pip install '{package}'` adds"
            if asked.partition(",")[0] == extra:
                raise InputError(f"JAX_PLATFORMS={asked}: {advice}")
            if not asked and Path(device).exists():
                _log.warning(f"This machine's accelerator is not used; {advice}")


def _require_asked_platform() -> None:
    """Refuses to go on unless the first platform in JAX_PLATFORMS is the one in use."""
    asked = jax.config.values["jax_platforms"] or ""
    if (first := asked.partition(",")[0]) in ("", "cpu"):
        return
    try:
        in_use = jax.default_backend()
    except AssertionError:  # JAX skips CUDA on a machine without a GPU, and had nothing else.
        in_use = "cpu"
    except RuntimeError as error:
        kind = InputError if "known backends" in str(error) else RunError
        raise kind(f"JAX_PLATFORMS={asked}: {error}") from error
    if in_use == "cpu":
        raise InputError(
            f"JAX_PLATFORMS={asked}: this machine has no {first} device. On Slurm, ask for GPUs "
            "with --gpus-per-node; to use the CPU, set JAX_PLATFORMS=cpu"
        )


def _initialize_jax(deterministic: bool) -> None:
    set_flags(deterministic)
    _check_accelerator_extras()
    distributed.join()
    _require_asked_platform()
    compilation_cache.enable()


def matmul_precision() -> str | None:
    """Returns JAX's default precision for matrix products, or None if none is set."""
    return jax.config.values["jax_default_matmul_precision"]


def _set_precision(precision: str | None) -> None:
    if matmul_precision() is None:  # The user may have set JAX_DEFAULT_MATMUL_PRECISION.
        jax.config.update("jax_default_matmul_precision", precision)


def configure(dtype: str = "auto") -> Compute:
    """Sets JAX up for inference. Call it before anything touches a device.

    Args:
        dtype: The type of the activations: "float32", "bfloat16" or "auto".
    """
    _initialize_jax(deterministic=False)
    compute = Compute.choose(dtype)
    _set_precision(compute.precision())
    return compute


def configure_training(settings: TrainSettings, target: Target | None = None) -> Compute:
    """Sets JAX up to train on `target`, by default this machine's devices.

    Call it before anything touches a device: XLA reads its flags once.
    """
    _initialize_jax(settings.deterministic)
    compute = Compute.choose(settings.dtype, target)
    _set_precision(compute.precision(training=True))
    # The backward pass of cuDNN's attention adds up in an order that varies.
    allow_cudnn = compute.allow_cudnn and not settings.deterministic
    return compute._replace(allow_cudnn=allow_cudnn, remat=settings.remat)


def describe() -> str:
    """Returns the number and kind of the devices of all hosts, such as "8 x cpu"."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def peak_memory() -> int:
    """Returns the most bytes that an accelerator of this host, or else the process, has held."""
    stats = [
        device_stats for device in jax.local_devices() if (device_stats := device.memory_stats())
    ]
    return max(each["peak_bytes_in_use"] for each in stats) if stats else host.peak_memory()


def loader_workers(configured: int | None) -> int:
    """Returns the number of loader processes: the `configured` `data.workers`, or a default.

    The default on a CPU is none, since the training step needs the cores.
    """
    if configured is not None:
        return configured
    if jax.default_backend() == "cpu":
        return 0
    return max(0, min(32, host.cores() - 2, 4 + 4 * jax.local_device_count()))
