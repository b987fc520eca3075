"""The optimiser and its learning-rate schedule, as in the official recipes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from croco_jax.training.settings import OptimizerSettings


def make_schedule(settings: OptimizerSettings, batch_size: int, steps: int) -> optax.Schedule:
    """Returns the learning-rate schedule: a linear warm-up, then cosine or step decay.

    The cosine ends at `cosine_span` times the run's length. With `drop_every`, the rate instead
    falls to a tenth after each such fraction of the run.

    Args:
        settings: The config's `optimizer` section.
        batch_size: The global batch size. With `reference_batch_size`, the peak rate is
            proportional to it.
        steps: The run's length.
    """
    peak = settings.learning_rate * batch_size / (settings.reference_batch_size or batch_size)
    warmup, end = settings.warmup_fraction * steps, settings.cosine_span * steps
    start, floor = settings.initial_learning_rate, settings.final_learning_rate

    # Optax's schedule cannot be used, because its warm-up is a whole number of steps.
    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        decay = 0.5 * (1 + jnp.cos(jnp.pi * (step - warmup) / (end - warmup)))
        if settings.drop_every:  # The small term keeps rounding from delaying a drop.
            decay = 0.1 ** jnp.floor(step / (settings.drop_every * steps) + 1e-6)
        warmup_rate = start + (peak - start) * step / (warmup or 1)
        return jnp.where(step < warmup, warmup_rate, floor + (peak - floor) * decay)

    return schedule


def _has_weight_decay(path: tuple, array: jax.Array) -> bool:
    """Tells whether a parameter is a kernel or the mask token, which the official code decays."""
    return array.ndim > 1 and path[-1].key != "positions"


def _layerwise_multipliers(params: Any, decay: float) -> Any:
    """Returns each parameter's multiplier for layer-wise learning-rate decay.

    The head has 1, and each block has `decay` times what the next has, down to the patch embedding.
    """
    encoder, decoder = (
        sum(name.startswith("block_") for name in params.get(stack, ()))
        for stack in ("encoder", "decoder")
    )

    def rate(path: tuple, _: Any) -> float:
        stack, part = path[0].key, path[1].key
        if stack not in ("encoder", "decoder"):
            return 1.0
        layer, depth = (0, encoder) if stack == "encoder" else (encoder, decoder)
        if "block_" in part:  # Blocks that run side by side have the same number.
            layer += int(part.rpartition("_")[2]) + 1
        elif part == "norm":
            layer += depth
        return decay ** (encoder + decoder + 1 - layer)

    return jax.tree.map_with_path(rate, params)


def make_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, frozen: Sequence[str] = ()
) -> optax.GradientTransformation:
    """Returns AdamW or LARS, with any gradient clipping and layer-wise learning-rate decay.

    Args:
        settings: The config's `optimizer` section.
        schedule: The learning rate at each step.
        frozen: The top-level parts of the model that get no updates, no decay and no moments.
    """

    def decay_mask(params: Any) -> Any:
        return jax.tree.map_with_path(_has_weight_decay, params)

    def layerwise_decay(updates: Any, _: Any) -> Any:
        return jax.tree.map(
            jnp.multiply, updates, _layerwise_multipliers(updates, settings.layer_decay)
        )

    decay = settings.weight_decay
    optimizer = optax.adamw(schedule, settings.b1, settings.b2, weight_decay=decay, mask=decay_mask)
    if settings.kind == "lars":  # As in MAE. Optax's applies the rate before the momentum.
        optimizer = optax.chain(
            optax.add_decayed_weights(decay, decay_mask),
            optax.masked(optax.scale_by_trust_ratio(trust_coefficient=0.001), decay_mask),
            optax.sgd(schedule, momentum=settings.b1),
        )
    if settings.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)
    if frozen:
        optimizer = optax.partition(
            {"trained": optimizer, "frozen": optax.set_to_zero()},
            lambda params: {name: "frozen" if name in frozen else "trained" for name in params},
        )
    if settings.layer_decay < 1:
        optimizer = optax.chain(optimizer, optax.stateless(layerwise_decay))
    return optimizer
