"""Estimates for a run on hardware that is not here."""

import logging
import os
from typing import Any

from croco_jax.training import costs, devices
from croco_jax.training.accelerators import Accelerator, Chip
from croco_jax.training.settings import TrainSettings
from croco_jax.training.simulation import CompiledStep, Simulator

_log = logging.getLogger(__name__)

HABITAT_PAIRS = 1_821_391
UTILIZATION = 0.3
_LEAST_MICRO_BATCH = 16  # A chip's. Below it, products are small and remat costs less.


def usable_bytes(chip: Chip) -> int:
    if chip.gpu is None:
        return int(0.9 * chip.memory)
    names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
    share = next(filter(None, map(os.environ.get, names)), 0.75)  # JAX takes no more.
    return int(float(share) * chip.memory)


def _needed(step: CompiledStep) -> int:
    return sum(costs.memory(step.program).values())


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _accumulation_cannot_help(before: CompiledStep, after: CompiledStep, usable: int) -> bool:
    """Whether even the smallest micro-batches would not fit, judging by two sizes of them.

    Memory is a part that is fixed and a part that is proportional to the micro-batch.
    """
    old, new = (step.recipe.settings.optimizer.accumulate for step in (before, after))
    if not 1 < old < new:  # The first accumulation also adds a copy of the gradients.
        return False
    proportional = (_needed(before) - _needed(after)) * old / (new - old)
    return _needed(after) - proportional > usable


def with_less_memory(
    step: CompiledStep, usable: int, may_accumulate: bool = True
) -> TrainSettings | None:
    """Returns the settings to try after a step that does not fit, or None if there are none.

    The cheapest remedy comes first. FSDP costs little while it stays within a host. Gradient
    accumulation costs nothing while micro-batches are large, but changes the results of a task
    whose loss is not a mean over examples. Rematerialisation adds a forward pass.
    """
    recipe, memory = step.recipe, costs.memory(step.program)
    settings, chips, group = recipe.settings, recipe.mesh.size, recipe.mesh.shape["fsdp"]
    accumulate, local_batch = settings.optimizer.accumulate, settings.data.batch_size // chips

    def with_accumulation(count: int) -> TrainSettings:
        optimizer = settings.optimizer.model_copy(update={"accumulate": count})
        return settings.model_copy(update={"optimizer": optimizer})

    state = 16 * recipe.parameters  # Bytes of the parameters, their gradients and two moments.
    groups = [n for n in _divisors(chips) if n > group]
    if groups and state / group > usable / 4:
        enough = next((n for n in groups if state / n <= usable / 4), chips)
        return settings.model_copy(update={"fsdp": enough})

    counts = [n for n in _divisors(local_batch) if n > accumulate and may_accumulate]
    spare = usable - memory["inputs"]
    count = next((n for n in counts if memory["working"] * accumulate / n <= spare), local_batch)
    if recipe.task.additive and counts and local_batch // count >= _LEAST_MICRO_BATCH:
        return with_accumulation(count)
    if not settings.remat:
        return settings.model_copy(update={"remat": True})
    if groups and _needed(step) - state / group + state / chips <= usable:
        return settings.model_copy(update={"fsdp": chips})
    if counts:
        return with_accumulation(count)
    return settings.model_copy(update={"fsdp": chips}) if groups else None


def _figures(
    step: CompiledStep, simulator: Simulator, examples: int, utilization: float
) -> dict[str, Any]:
    accelerator, settings, steps = (
        simulator.accelerator,
        step.recipe.settings,
        step.recipe.total_steps,
    )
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
        "parameters": step.recipe.parameters,
        "bytes_per_chip": _needed(step),
        "state_bytes_per_chip": memory["inputs"],
        "usable_bytes_per_chip": usable,
        "fits": _needed(step) <= usable,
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


def _memory_flags(settings: TrainSettings) -> list[str]:
    return [
        f"--config.remat={settings.remat}",
        f"--config.fsdp={settings.fsdp}",
        f"--config.optimizer.accumulate={settings.optimizer.accumulate}",
    ]


def plan(
    settings: TrainSettings,
    simulator: Simulator,
    examples: int = HABITAT_PAIRS,
    utilization: float = UTILIZATION,
    search: bool = True,
) -> dict[str, Any]:
    """Compiles the step and returns its costs. An epoch has `examples`.

    With `search`, a result that does not fit has a "suggestion": flags with which the step was
    compiled and did fit, or None if no setting helps.
    """
    total_steps = settings.total_steps(examples)
    step = simulator.compile(settings, total_steps)
    result = _figures(step, simulator, examples, utilization)
    if result["fits"] or not search:
        return result

    usable, given = result["usable_bytes_per_chip"], _memory_flags(settings)
    may_accumulate = True
    while (needed := _needed(step)) > usable:
        if (smaller := with_less_memory(step, usable, may_accumulate)) is None:
            return result | {"suggestion": None}
        flags = [flag for flag in _memory_flags(smaller) if flag not in given]
        _log.info(f"That needs {needed / 1e9:.1f} GB a chip. Trying {' '.join(flags)}")
        before, step = step, simulator.compile(smaller, total_steps)
        may_accumulate &= not _accumulation_cannot_help(before, step, usable)
    found = _figures(step, simulator, examples, utilization)
    accumulates_more = step.recipe.settings.optimizer.accumulate != settings.optimizer.accumulate
    suggestion = {
        "flags": flags,
        "bytes_per_chip": found["bytes_per_chip"],
        "hours": found["hours"],
        "changes_results": accumulates_more and not step.recipe.task.additive,
    }
    return result | {"suggestion": suggestion}


def describe_suggestion(suggestion: dict[str, Any] | None) -> str:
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


def describe(result: dict[str, Any]) -> str:
    def gigabytes(key: str) -> str:
        return f"{result[key] / 1e9:.2f} GB"

    traffic = ", ".join(
        f"{found['count']} {kind} ({found['bytes'] / 1e6:,.0f} MB)"
        for kind, found in result["collectives"].items()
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
