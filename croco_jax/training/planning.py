"""Estimates for a run on hardware that is not here."""

import logging
from typing import Any

import jax
import jaxlib

from croco_jax import tasks
from croco_jax.training import costs, devices, sharding
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.recipe import Recipe
from croco_jax.training.settings import TrainSettings

_log = logging.getLogger(__name__)

HABITAT_PAIRS = 1_821_391
UTILIZATION = 0.3
_USABLE = {"tpu": 0.9, "gpu": 0.75}  # The share of a GPU's memory that JAX takes unless told.
_OPTIONS = {
    # Or the CPU's compiler undoes rematerialisation, which the accelerators' do not.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_backend_optimization_level": 0,  # The code is never run.
}


def simulate(accelerator: Accelerator) -> None:
    """Gives this process a CPU device for each chip. Call it before anything touches a device."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", accelerator.chips)


def plan(
    settings: TrainSettings,
    accelerator: Accelerator,
    examples: int = HABITAT_PAIRS,
    utilization: float = UTILIZATION,
) -> dict[str, Any]:
    """Compiles the step for the devices of `simulate`. An epoch has `examples`."""
    compute = devices.configure("bfloat16" if settings.dtype == "auto" else settings.dtype)
    task = tasks.build(settings.model_dump(), compute._replace(remat=settings.remat))
    steps = settings.total_steps(examples)
    recipe = Recipe(settings, task, sharding.make_mesh(settings.fsdp), steps)
    _log.info(f"Compiling the step for {accelerator.chips} simulated chips")
    compiled = recipe.compile_step(_OPTIONS)

    chip, memory, flops = (
        accelerator.chip,
        costs.memory(compiled),
        costs.flops_per_example(settings),
    )
    usable = int(chip.memory * _USABLE["tpu" if chip.runtime else "gpu"])
    rate = accelerator.chips * chip.flops * utilization / flops
    step_seconds = settings.data.batch_size / rate
    return {
        "accelerator": accelerator.name,
        "chips": accelerator.chips,
        "hosts": accelerator.hosts,
        "compiler": f"XLA:CPU of jaxlib {jaxlib.__version__}",
        "estimates": True,
        "dtype": str(compute.dtype),
        "parameters": recipe.parameters,
        "bytes_per_chip": sum(memory.values()),
        "state_bytes_per_chip": memory["inputs"],
        "usable_bytes_per_chip": usable,
        "fits": sum(memory.values()) <= usable,
        "collectives": costs.collectives(compiled),
        "flops_per_example": flops,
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


def describe(result: dict[str, Any]) -> str:
    def gigabytes(key: str) -> str:
        return f"{result[key] / 1e9:.2f} GB"

    traffic = ", ".join(
        f"{found['count']} {kind} ({found['bytes'] / 1e6:,.0f} MB)"
        for kind, found in result["collectives"].items()
    )
    return (
        f"{result['accelerator']}: {result['chips']} chips in {result['hosts']} hosts, "
        f"{result['parameters']:,} parameters, {result['dtype']}\n"
        f"  memory a chip: {gigabytes('bytes_per_chip')} of {gigabytes('usable_bytes_per_chip')} "
        f"usable, so it {'fits' if result['fits'] else 'does NOT fit'}; the state and the batch "
        f"are {gigabytes('state_bytes_per_chip')}\n"
        f"  collectives:   {traffic or 'none'}\n"
        f"  input:         {result['examples_per_second_per_host']:,} examples a second on each "
        f"host, {result['examples_per_second']:,} in all\n"
        f"  from a bucket: {result['requests_per_second']:,} requests a second; a new one serves "
        "about 5,000, and a larger data.block_size needs fewer\n"
        f"  time:          {result['hours']} hours for {result['steps']:,} steps (epochs of "
        f"{result['examples']:,}), if the chips reach {result['utilization']:.0%} of their peak; a "
        f"checkpoint every {result['minutes_between_checkpoints']} minutes\n"
        f"These are estimates. The compiler was {result['compiler']}, not the accelerator's own. "
        "It keeps activations and collectives in float32, so for bfloat16 their sizes are high."
    )
