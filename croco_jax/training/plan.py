"""`croco-jax plan`, which estimates a run's memory and time on hardware that is not here.

`Simulator` compiles the training step for that hardware. `make_plan` reads the costs from the
program and, if it does not fit, searches for settings with which it does.
"""

import contextlib
import functools
import importlib.util
import logging
import os
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jaxlib
from jax.experimental import topologies

from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.models.compute import Target
from croco_jax.training import costs, devices, sharding
from croco_jax.training.accelerators import Accelerator, Chip, Gpu
from croco_jax.training.loop import StepBuilder
from croco_jax.training.memory import bytes_per_device
from croco_jax.training.settings import TrainSettings

_log = logging.getLogger(__name__)

HABITAT_PAIRS = 1_821_391  # The default size of an epoch: the CroCo paper's pairs.
UTILIZATION = 0.3  # The fraction of the chips' peak FLOP/s that is assumed by default.
_MIN_MICRO_BATCH = 16  # Per chip. Below it, products are small and rematerialisation costs less.

_CPU_OPTIONS = {
    # Otherwise the CPU's compiler undoes rematerialisation, which the accelerators' do not.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_backend_optimization_level": 0,  # The code is never run.
}


class CompiledStep(NamedTuple):
    """A training step that was compiled for other hardware, with what it was made from."""

    builder: StepBuilder
    compute: tasks.Compute
    program: Any  # A `jax.stages.Compiled` that must not be run.


class Simulator:
    """A compiler of training steps for an `accelerator` that this machine does not have.

    It uses XLA's GPU backend if it can, and otherwise one CPU device per chip. Make it before
    anything touches a device.

    Attributes:
        native: Whether the compiler is the accelerator's own.
        compiler: The compiler's name and version.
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
        """Compiles the step that `train` would run with `settings`, for `total_steps` steps.

        If batches have several shapes, it takes the largest, which decides the memory.
        """
        gpu = self.accelerator.chip.gpu
        target = Target("gpu", gpu.capability) if gpu else Target("tpu")
        compute = devices.configure_training(settings, target)
        if not self.native:
            compute = compute._replace(allow_cudnn=False)
        _log.info(f"Compiling the step for {self.accelerator.name} with {self.compiler}")
        mesh = sharding.make_mesh(settings.fsdp, self._devices)
        builder = StepBuilder(
            settings, tasks.build(settings.model_dump(), compute), mesh, total_steps
        )
        self._refuse_hopeless(builder)
        if not (gpu and self.native):
            return CompiledStep(builder, compute, builder.lower_step().compile(_CPU_OPTIONS))
        with _cudnn_without_a_card(gpu) as options:
            return CompiledStep(builder, compute, builder.lower_step().compile(options))

    def _refuse_hopeless(self, builder: StepBuilder) -> None:
        """Refuses weights or a batch beyond the chips' whole memory, on which XLA can crash."""
        name, chips = self.accelerator.name, self.accelerator.chips
        batch = bytes_per_device(builder.batch_shapes) * chips
        sizes = {
            f"model (of {builder.parameters:,} parameters)": 4 * builder.parameters,
            f"data.batch_size={builder.settings.data.batch_size}": batch,
        }
        for subject, size in sizes.items():
            if size > (available := chips * self.accelerator.chip.memory):
                raise InputError(
                    f"{subject}: alone takes {size / 1e9:,.0f} GB, and {name} has "
                    f"{available / 1e9:,.0f} GB in all; make it smaller, or use more chips"
                )


def has_gpu_compiler() -> bool:
    """Tells whether the `cuda` extra is installed. Its compiler needs neither card nor driver."""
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
        "check_compute_capability": lambda minimum: gpu.capability >= float(minimum)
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


def make_plan(
    settings: TrainSettings,
    simulator: Simulator,
    examples: int = HABITAT_PAIRS,
    utilization: float = UTILIZATION,
    search: bool = True,
) -> dict[str, Any]:
    """Compiles the training step, and returns the result of `croco-jax plan`.

    Args:
        settings: The config.
        simulator: Compiles for the planned hardware.
        examples: The number of examples in an epoch.
        utilization: The fraction of the chips' peak FLOP/s to assume.
        search: Whether to add a "suggestion" if the step does not fit. It holds flags with which
            the step was compiled and did fit, or is None if no setting helps.
    """
    total_steps = settings.total_steps(examples)
    step = simulator.compile(settings, total_steps)
    result = _figures(step, simulator, examples, utilization)
    if result["fits"] or not search:
        return result

    usable, original_flags = result["usable_bytes_per_chip"], _memory_flags(settings)
    may_accumulate = True
    while (needed := _bytes_needed(step)) > usable:
        if (smaller := with_less_memory(step, usable, may_accumulate)) is None:
            return result | {"suggestion": None}
        flags = [flag for flag in _memory_flags(smaller) if flag not in original_flags]
        _log.info(f"That needs {needed / 1e9:.1f} GB a chip. Trying {' '.join(flags)}")
        before, step = step, simulator.compile(smaller, total_steps)
        may_accumulate &= not _accumulation_cannot_help(before, step, usable)
    figures = _figures(step, simulator, examples, utilization)
    accumulates_more = step.builder.settings.optimizer.accumulate != settings.optimizer.accumulate
    suggestion = {
        "flags": flags,
        "bytes_per_chip": figures["bytes_per_chip"],
        "hours": figures["hours"],
        "changes_results": accumulates_more and not step.builder.task.additive,
    }
    return result | {"suggestion": suggestion}


def _figures(
    step: CompiledStep, simulator: Simulator, examples: int, utilization: float
) -> dict[str, Any]:
    """Returns the result keys of `croco-jax plan` for one compiled step."""
    accelerator = simulator.accelerator
    settings, steps = step.builder.settings, step.builder.total_steps
    memory, usable = costs.memory(step.program), usable_bytes(accelerator.chip)
    flops = costs.flops_per_example(settings)
    computed = costs.flops_per_example(settings, remat=True) if settings.remat else flops
    peak = accelerator.chip.peak_flops(str(step.compute.dtype), devices.matmul_precision())
    rate = accelerator.chips * peak * utilization / computed
    step_seconds = settings.data.batch_size / rate
    return {
        "accelerator": accelerator.name,
        "chips": accelerator.chips,
        "hosts": accelerator.hosts,
        "compiler": simulator.compiler,
        "estimates": True,
        "dtype": str(step.compute.dtype),
        "parameters": step.builder.parameters,
        "batch_shapes": len(step.builder.all_batch_shapes),
        "bytes_per_chip": _bytes_needed(step),
        "state_bytes_per_chip": memory["inputs"],
        "usable_bytes_per_chip": usable,
        "fits": _bytes_needed(step) <= usable,
        "collectives": costs.collectives(step.program),
        "flops_per_example": flops,
        "recomputed_flops_per_example": computed - flops,
        "peak_flops_per_chip": peak,
        "utilization": utilization,
        "examples_per_second": round(rate),
        "examples_per_second_per_host": round(rate / accelerator.hosts),
        "requests_per_second": round(rate / settings.data.block_size),
        "examples": examples,
        "steps": steps,
        "hours": float(f"{steps * step_seconds / 3600:.3g}"),
        "minutes_between_checkpoints": float(
            f"{settings.checkpoint_every * step_seconds / 60:.3g}"
        ),
    }


def usable_bytes(chip: Chip) -> int:
    """Returns the bytes of a `chip`'s memory that a program can use."""
    if chip.gpu is None:
        return int(0.9 * chip.memory)
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    fraction = next(filter(None, map(os.environ.get, names)), 0.75)  # JAX takes no more.
    return int(float(fraction) * chip.memory)


def _bytes_needed(step: CompiledStep) -> int:
    return sum(costs.memory(step.program).values())


def with_less_memory(
    step: CompiledStep, usable: int, may_accumulate: bool = True
) -> TrainSettings | None:
    """Returns the settings to try after a step that does not fit, or None if there are none.

    The cheapest remedy comes first. FSDP costs little while it stays within a host. Gradient
    accumulation costs nothing while micro-batches are large, but changes the results of a task
    whose loss is not a mean over examples. Rematerialisation adds a forward pass.

    Args:
        step: The step that does not fit.
        usable: The bytes that are available per chip.
        may_accumulate: Whether more gradient accumulation is worth trying.
    """
    builder, memory = step.builder, costs.memory(step.program)
    settings, chips, group = builder.settings, builder.mesh.size, builder.mesh.shape["fsdp"]
    accumulate, local_batch = settings.optimizer.accumulate, settings.data.batch_size // chips

    def with_accumulation(count: int) -> TrainSettings:
        optimizer = settings.optimizer.model_copy(update={"accumulate": count})
        return settings.model_copy(update={"optimizer": optimizer})

    state = 16 * builder.parameters  # Bytes of the parameters, their gradients and two moments.
    groups = [n for n in _divisors(chips) if n > group]
    if groups and state / group > usable / 4:
        enough = next((n for n in groups if state / n <= usable / 4), chips)
        return settings.model_copy(update={"fsdp": enough})

    counts = [n for n in _divisors(local_batch) if n > accumulate] if may_accumulate else []
    spare = usable - memory["inputs"]
    count = next((n for n in counts if memory["working"] * accumulate / n <= spare), local_batch)
    if builder.task.additive and counts and local_batch // count >= _MIN_MICRO_BATCH:
        return with_accumulation(count)
    if not settings.remat:
        return settings.model_copy(update={"remat": True})
    if groups and _bytes_needed(step) - state / group + state / chips <= usable:
        return settings.model_copy(update={"fsdp": chips})
    if counts:
        return with_accumulation(count)
    return settings.model_copy(update={"fsdp": chips}) if groups else None


def _accumulation_cannot_help(before: CompiledStep, after: CompiledStep, usable: int) -> bool:
    """Tells whether even the smallest micro-batches would not fit, judging by two sizes of them.

    Memory has a part that is fixed and a part that is proportional to the micro-batch.
    """
    old, new = (step.builder.settings.optimizer.accumulate for step in (before, after))
    if not 1 < old < new:  # The first accumulation also adds a copy of the gradients.
        return False
    proportional = (_bytes_needed(before) - _bytes_needed(after)) * old / (new - old)
    return _bytes_needed(after) - proportional > usable


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _memory_flags(settings: TrainSettings) -> list[str]:
    return [
        f"--config.remat={settings.remat}",
        f"--config.fsdp={settings.fsdp}",
        f"--config.optimizer.accumulate={settings.optimizer.accumulate}",
    ]


def describe(result: dict[str, Any]) -> str:
    """Returns a `result` of `make_plan` as text for the user."""

    def gigabytes(key: str) -> str:
        return f"{result[key] / 1e9:.2f} GB"

    traffic = ", ".join(
        f"{totals['count']} {kind} ({totals['bytes'] / 1e6:,.0f} MB)"
        for kind, totals in result["collectives"].items()
    )
    lines = [
        f"{result['accelerator']}: {result['chips']} chips in {result['hosts']} hosts, "
        f"{result['parameters']:,} parameters, {result['dtype']}",
        f"  memory a chip: {gigabytes('bytes_per_chip')} of {gigabytes('usable_bytes_per_chip')} "
        f"usable, so it {'fits' if result['fits'] else 'does NOT fit'}; the state and the batch "
        f"are {gigabytes('state_bytes_per_chip')}",
        f"  collectives:   {traffic or 'none'}",
        f"  input:         {result['examples_per_second_per_host']:,} examples a second on each "
        f"host, {result['examples_per_second']:,} in all",
        f"  from a bucket: {result['requests_per_second']:,} requests a second; a new one serves "
        "about 5,000, and a larger data.block_size needs fewer",
        f"  time:          {result['hours']} hours for {result['steps']:,} steps (epochs of "
        f"{result['examples']:,}), if the chips reach {result['utilization']:.0%} of their "
        f"{result['peak_flops_per_chip'] / 1e12:,.0f} TFLOP/s; a checkpoint every "
        f"{result['minutes_between_checkpoints']} minutes",
    ]
    if result["batch_shapes"] > 1:
        lines.append(
            f"Batches have {result['batch_shapes']} shapes. Memory and collectives are those of "
            "the largest, and rates and hours are the mean."
        )
    if result["compiler"].startswith("XLA:GPU"):
        lines.append(
            f"Memory and collectives are those of the program from {result['compiler']}, without "
            "cuDNN's workspaces, which only a card can size. Rates and hours are estimates."
        )
    else:
        lines.append(
            f"These are estimates. The compiler was {result['compiler']}, not the accelerator's "
            "own. It keeps activations and collectives in float32, so for bfloat16 their sizes are "
            "high."
        )
        if Accelerator.named(result["accelerator"]).chip.gpu:
            lines.append("With the extra [cuda], XLA's GPU compiler is used. It needs no card.")
    if "suggestion" in result:
        lines.append(describe_suggestion(result["suggestion"]))
    return "\n".join(lines)


def describe_suggestion(suggestion: dict[str, Any] | None) -> str:
    """Returns the `suggestion` of a plan as text for the user."""
    if suggestion is None:
        return (
            "No setting of remat, fsdp and gradient accumulation makes it fit: it needs more "
            "chips, or a smaller batch, model or image."
        )
    text = (
        f"It fits, in {suggestion['bytes_per_chip'] / 1e9:.2f} GB a chip and "
        f"{suggestion['hours']} hours, with: {' '.join(suggestion['flags'])}"
    )
    if suggestion["changes_results"]:
        text += "\nThis task then takes its loss and batch statistics over each micro-batch."
    return text
