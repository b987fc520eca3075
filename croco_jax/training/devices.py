"""Setting JAX up for the hardware at hand, and laying arrays out on it."""

import os
from collections.abc import Generator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from croco_jax import host
from croco_jax.tasks.task import Batch, Compute


def configure(dtype: str = "auto", deterministic: bool = False) -> Compute:
    """Call it before anything touches a device: XLA reads its flags once."""
    if deterministic:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / "xla"))
    if dtype == "auto":
        dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    # The backward pass of cuDNN's attention adds up in an order that varies.
    return Compute(jnp.dtype(dtype), allow_cudnn=not deterministic)


def loader_workers() -> int:
    """No processes on a CPU, whose cores the step needs."""
    return 0 if jax.default_backend() == "cpu" else min(32, max(0, host.cores() - 2))


def make_mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",))


def replicated(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_example(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("data"))


def send_ahead(batches: Any, mesh: Mesh) -> Generator[Batch, None, None]:
    """Puts a `grain.IterDataset`'s batches on the devices before they are asked for.

    Close the iterator to stop its threads and workers.
    """
    import grain

    iterator = iter(grain.experimental.device_put(batches, by_example(mesh), cpu_buffer_size=2))
    try:
        yield from iterator
    finally:
        iterator.close()
