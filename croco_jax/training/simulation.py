"""Compiling the training step for accelerators that are not in this machine."""

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jaxlib
from jax.experimental import topologies

from croco_jax import tasks
from croco_jax.tasks.compute import Target
from croco_jax.training import devices, sharding
from croco_jax.training.accelerators import Accelerator, Chip, Gpu
from croco_jax.training.recipe import Recipe
from croco_jax.training.settings import TrainSettings

_log = logging.getLogger(__name__)

_CPU_OPTIONS = {
    # Or the CPU's compiler undoes rematerialisation, which the accelerators' do not.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_backend_optimization_level": 0,  # The code is never run.
}


class CompiledStep(NamedTuple):
    recipe: Recipe
    compute: tasks.Compute
    program: Any  # A `jax.stages.Compiled` that must not be run.


def has_gpu_compiler() -> bool:
    """Whether the `cuda` extra is installed. XLA's GPU compiler needs neither card nor driver."""
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def _target_config(name: str, chip: Chip, gpu: Gpu) -> str:
    """Returns the card as the text of XLA's `GpuTargetConfigProto`."""
    features = "ACCELERATED_FEATURES" if gpu.capability >= 9 else "NONE"
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.capability} feature_extension: {features} }}
          core_count: {gpu.multiprocessors} fpus_per_core: {gpu.cuda_cores}
          clock_rate_ghz: {gpu.gigahertz} l2_cache_size: {gpu.l2_cache}
          device_memory_size: {chip.memory} memory_bandwidth: {gpu.bandwidth}
          shared_memory_per_core: {gpu.shared_memory} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {gpu.shared_memory - 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
          runtime_version: "12.9.0" driver_version: "12.9.0"
        }}
        platform_name: "CUDA" device_description_str: "NVIDIA {name.upper()}"
        dnn_version_info {{ major: 9 minor: 10 }}
    """


@contextlib.contextmanager
def _cudnn_without_a_card(gpu: Gpu) -> Iterator[dict[str, Any]]:
    """Lets JAX lower cuDNN's attention for `gpu`, and gives the compiler options that this needs.

    JAX has no public way to do so: its checks ask this machine's card.
    """
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    patches: dict[str, Any] = {
        "check_compute_capability": lambda least: gpu.capability >= float(least)
    }
    options = {}
    if jax.__version_info__ >= (0, 12):
        # Earlier releases leave cuDNN's kernels unbuilt without a card; these fail for want of the
        # driver. Under another name, the call keeps its place, shapes and layouts in the program.
        name = cudnn.get_custom_call_name
        patches["get_custom_call_name"] = lambda *kind: f"{name(*kind)}_unbuilt"
        options["xla_gpu_mock_custom_calls"] = True
    with mock.patch.multiple(cudnn, **patches):
        yield options


class Simulator:
    """Compiles with XLA's GPU backend if it can, and otherwise for a CPU device for each chip.

    Make it before anything touches a device.

    Attributes:
        native: Whether the compiler is the accelerator's own.
    """

    def __init__(self, accelerator: Accelerator):
        self.accelerator, gpu = accelerator, accelerator.chip.gpu
        self.native = gpu is not None and has_gpu_compiler()
        self.compiler = f"XLA:{'GPU' if self.native else 'CPU'} of jaxlib {jaxlib.__version__}"
        jax.config.update("jax_platforms", "cpu")
        if self.native:
            # A real run must not find a program that was neither autotuned nor built whole.
            jax.config.update("jax_enable_compilation_cache", False)
        else:
            jax.config.update("jax_num_cpu_devices", accelerator.chips)

    @functools.cached_property
    def _devices(self) -> list[Any]:
        kind, count = self.accelerator
        chip = self.accelerator.chip
        if not (chip.gpu and self.native):
            return jax.devices()
        # XLA counts NVLink domains x hosts in each x cards in each, and a domain is one host.
        topology = f"{self.accelerator.hosts}x1x{min(count, chip.per_host)}"
        described = topologies.get_topology_desc(
            platform="cuda", target_config=_target_config(kind, chip, chip.gpu), topology=topology
        )
        return described.devices[:count]

    def compile(self, settings: TrainSettings, total_steps: int) -> CompiledStep:
        """Compiles what `train` would run with these settings."""
        gpu = self.accelerator.chip.gpu
        target = Target("gpu", gpu.capability) if gpu else Target("tpu")
        compute = devices.configure_training(settings, target)
        if not self.native:
            compute = compute._replace(allow_cudnn=False)
        _log.info(f"Compiling the step for {self.accelerator.name} with {self.compiler}")
        mesh = sharding.make_mesh(settings.fsdp, self._devices)
        recipe = Recipe(settings, tasks.build(settings.model_dump(), compute), mesh, total_steps)
        if not (gpu and self.native):
            return CompiledStep(recipe, compute, recipe.lower_step().compile(_CPU_OPTIONS))
        with _cudnn_without_a_card(gpu) as options:
            return CompiledStep(recipe, compute, recipe.lower_step().compile(options))
