"""Setting JAX up for the hardware at hand, and laying arrays out on it."""

import os
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from croco_jax import host
from croco_jax.tasks.compute import Compute
from croco_jax.tasks.task import Batch


def configure(dtype: str = "auto", deterministic: bool = False) -> Compute:
    """Call it before anything touches a device: XLA reads its flags once."""
    if deterministic:
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / "xla"))
    # cuDNN's partitioning rule puts a memory address into the program, which no cache would match.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    # The backward pass of cuDNN's attention adds up in an order that varies.
    compute = Compute.choose(dtype, allow_cudnn=not deterministic)
    if jax.config.values["jax_default_matmul_precision"] is None:
        jax.config.update("jax_default_matmul_precision", compute.precision)
    return compute


def loader_workers(batch_bytes: int) -> int:
    """No processes on a CPU, whose cores the step needs."""
    if jax.default_backend() == "cpu":
        return 0
    # Each worker has up to four batches in shared memory, of which a container may have 64 MB.
    fitting = host.free_shared_memory() // 2 // (4 * batch_bytes)
    return max(0, min(32, host.cores() - 2, fitting))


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
