"""The optimiser and its schedule, as in the official recipes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from croco_jax.training.settings import OptimizerSettings


def make_schedule(settings: OptimizerSettings, batch_size: int, steps: int) -> optax.Schedule:
    """A linear rise, then a cosine that ends at `cosine_span` times the run's length.

    With `drop_every`, the rate instead falls to a tenth after each such share of the run.
    """
    peak = settings.learning_rate * batch_size / (settings.reference_batch_size or batch_size)
    warmup, end = settings.warmup_fraction * steps, settings.cosine_span * steps
    start, floor = settings.initial_learning_rate, settings.final_learning_rate

    # Not optax's, whose warm-up is a whole number of steps.
    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        falling = 0.5 * (1 + jnp.cos(jnp.pi * (step - warmup) / (end - warmup)))
        if settings.drop_every:  # The small term keeps rounding from putting a drop off.
            falling = 0.1 ** jnp.floor(step / (settings.drop_every * steps) + 1e-6)
        rising = start + (peak - start) * step / (warmup or 1)
        return jnp.where(step < warmup, rising, floor + (peak - floor) * falling)

    return schedule


def _decays(path: tuple, array: jax.Array) -> bool:
    """Kernels and the mask token, as in the official code; not biases, norms or positions."""
    return array.ndim > 1 and path[-1].key != "positions"


def _layer_rates(params: Any, decay: float) -> Any:
    """The head has 1, and each block `decay` times what the next has, down to the patches."""
    encoder, decoder = (
        sum(name.startswith("block_") for name in params.get(stack, ()))
        for stack in ("encoder", "decoder")
    )

    def rate(path: tuple, _: Any) -> float:
        stack, part = path[0].key, path[1].key
        if stack not in ("encoder", "decoder"):
            return 1.0
        layer, depth = (0, encoder) if stack == "encoder" else (encoder, decoder)
        if part.startswith("block_"):
            layer += int(part.removeprefix("block_")) + 1
        elif part == "norm":
            layer += depth
        return decay ** (encoder + decoder + 1 - layer)

    return jax.tree.map_with_path(rate, params)


def make_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, frozen: Sequence[str] = ()
) -> optax.GradientTransformation:
    """The `frozen` parts of the model get no updates, no decay and no moments."""

    def kernels(params: Any) -> Any:
        return jax.tree.map_with_path(_decays, params)

    def by_layer(updates: Any, _: Any) -> Any:
        return jax.tree.map(jnp.multiply, updates, _layer_rates(updates, settings.layer_decay))

    decay = settings.weight_decay
    optimizer = optax.adamw(schedule, settings.b1, settings.b2, weight_decay=decay, mask=kernels)
    if settings.kind == "lars":  # MAE's. That of optax applies the rate before the momentum.
        optimizer = optax.chain(
            optax.add_decayed_weights(decay, kernels),
            optax.masked(optax.scale_by_trust_ratio(trust_coefficient=0.001), kernels),
            optax.sgd(schedule, momentum=settings.b1),
        )
    if settings.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(settings.clip_norm), optimizer)
    if frozen:
        optimizer = optax.partition(
            {"trained": optimizer, "frozen": optax.set_to_zero()},
            lambda params: {name: "frozen" if name in frozen else "trained" for name in params},
        )
    return (
        optax.chain(optimizer, optax.stateless(by_layer)) if settings.layer_decay < 1 else optimizer
    )
