"""Refusing a training step that cannot fit in memory, and explaining a device that runs out."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from croco_jax.errors import InputError, RunError
from croco_jax.utils import host

TRAINING_REMEDY = (
    "Raise optimizer.accumulate or fsdp, set remat=True, or lower data.batch_size; "
    "`croco-jax plan` finds values that fit an accelerator"
)


def _capacity() -> int | None:
    """Returns the bytes that one device of this host can hold, if that is known."""
    if jax.default_backend() == "cpu":
        return host.memory() // jax.local_device_count()
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def bytes_per_device(shapes: Any) -> int:
    """Returns one device's share of a tree of `shapes` with shardings, in bytes."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(shapes)
    )


def require_fits(needed: int, subject: str, remedy: str) -> None:
    """Refuses `subject` if it needs more bytes on each device than one has.

    On a CPU, the system would otherwise kill the process without a message.
    """
    if (capacity := _capacity()) and needed > capacity:
        raise InputError(
            f"{subject}: needs {needed / 1e9:,.1f} GB on each device, and one has "
            f"{capacity / 1e9:,.1f} GB. {remedy}"
        )


@contextlib.contextmanager
def explained(remedy: str) -> Iterator[None]:
    """Turns XLA's failure to allocate memory into a `RunError` that ends with `remedy`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
        cause = str(error).partition("\n")[0]
        if isinstance(error, InputError) or not (
            cause.startswith("RESOURCE_EXHAUSTED") or "out of memory" in cause.lower()
        ):
            raise
        raise RunError(f"the device ran out of memory ({cause[:300]}). {remedy}") from error
