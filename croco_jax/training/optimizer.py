"""AdamW and its schedule, as in the official recipe."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax

from croco_jax.training.settings import OptimizerSettings


def make_schedule(settings: OptimizerSettings, batch_size: int, steps: int) -> optax.Schedule:
    """A linear rise from 0, then a cosine that ends at `cosine_span` times the run's length."""
    peak = settings.learning_rate * batch_size / (settings.reference_batch_size or batch_size)
    warmup, end = settings.warmup_fraction * steps, settings.cosine_span * steps
    floor = settings.final_learning_rate

    # Not optax's, whose warm-up is a whole number of steps.
    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        falling = 0.5 * (1 + jnp.cos(jnp.pi * (step - warmup) / (end - warmup)))
        return jnp.where(
            step < warmup, peak * step / (warmup or 1), floor + (peak - floor) * falling
        )

    return schedule


def _decays(path: tuple, array: jax.Array) -> bool:
    """Kernels and the mask token, as in the official code; not biases, norms or positions."""
    return array.ndim > 1 and path[-1].key != "positions"


def make_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, frozen: Sequence[str] = ()
) -> optax.GradientTransformation:
    """The `frozen` parts of the model get no updates, no decay and no moments."""
    adamw = optax.adamw(
        schedule,
        settings.b1,
        settings.b2,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map_with_path(_decays, params),
    )
    if not frozen:
        return adamw
    return optax.partition(
        {"trained": adamw, "frozen": optax.set_to_zero()},
        lambda params: {name: "frozen" if name in frozen else "trained" for name in params},
    )
