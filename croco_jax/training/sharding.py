"""Sharding of batches and weights over the devices of all hosts: data parallelism and FSDP.

Every device takes its own examples. With FSDP, each group of devices along the mesh's second axis
also holds one sharded copy of the kernels and their optimiser moments, and gathers a kernel when it
needs it.
"""

import collections
import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from croco_jax.errors import InputError
from croco_jax.tasks.task import Batch

AXES = ("replica", "fsdp")


def mesh_shape(devices: int, fsdp: int) -> tuple[int, int]:
    """Returns the mesh's shape, (replicas, devices per FSDP group), for a number of `devices`.

    The group shrinks to a divisor of `devices`, so that a config runs on any number of them.
    """
    group = math.gcd(devices, fsdp)
    return devices // group, group


def make_mesh(fsdp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """Arranges `devices`, by default those of all hosts, in FSDP groups of `fsdp`."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(
            f"this is one of {jax.process_count()} hosts; start the command on each, with "
            "JAX_COORDINATOR_ADDRESS=<the first host>:<a port>, or use launch/tpu.sh"
        )
    devices = devices or jax.devices()
    shape = mesh_shape(len(devices), fsdp)
    return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), AXES)


def replicated(mesh: Any) -> NamedSharding:
    """Returns the sharding that puts a whole array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Any) -> NamedSharding:
    """Returns the sharding that splits an array's first axis over all devices of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(AXES))


def with_layout(shapes: Any, mesh: Any) -> Any:
    """Adds shardings on `mesh` to the `shapes` of variables or of a whole training state.

    FSDP shards the kernels and their moments. Everything else is replicated.
    """
    group = mesh.shape["fsdp"]

    def with_sharding(path: tuple, array: Any) -> jax.ShapeDtypeStruct:
        axes = [axis for axis, size in enumerate(array.shape) if size % group == 0]
        layout = replicated(mesh)
        if group > 1 and axes and getattr(path[-1], "key", None) == "kernel":
            # By input channels if possible: a matrix's shards then join without a transposition,
            # and the qkv kernel can be cut by its outputs without an exchange.
            axis = array.ndim - 2 if array.ndim - 2 in axes else axes[-1]
            layout = NamedSharding(mesh, PartitionSpec(*[None] * axis, "fsdp"))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout)

    return jax.tree.map_with_path(with_sharding, shapes)


def layout_of(tree: Any) -> Any:
    """Returns the sharding of each array in `tree`."""
    return jax.tree.map(lambda array: array.sharding, tree)


def shard_activations(mesh: Any) -> contextlib.AbstractContextManager:
    """Returns a context in which a traced model keeps its activations sharded by example.

    Without it, under FSDP, XLA may send activations to the kernels' shards instead of gathering the
    kernels.
    """

    def constrain(call: Callable, arguments: tuple, keywords: dict, context: Any) -> Any:
        def shard_by_example(x: jax.Array) -> jax.Array:
            split = x.ndim > 1 and len(x) % mesh.size == 0
            return jax.lax.with_sharding_constraint(x, batch_sharding(mesh)) if split else x

        if isinstance(context.module, nn.Dense | nn.Conv) and context.method_name == "__call__":
            return shard_by_example(call(*map(shard_by_example, arguments), **keywords))
        return call(*arguments, **keywords)

    return nn.intercept_methods(constrain) if mesh.shape["fsdp"] > 1 else contextlib.nullcontext()


def place(tree: Any, layout: Any) -> Any:
    """Puts a `tree` of arrays, which every host has whole, on the devices as `layout` says.

    `layout` is one sharding or a tree of them. An array that already has its sharding is not
    copied.
    """

    def put(array: Any, target: NamedSharding) -> jax.Array:
        if getattr(array, "sharding", None) == target:
            return array
        return jax.make_array_from_callback(array.shape, target, np.asarray(array).__getitem__)

    return jax.tree.map(put, tree, jax.tree.broadcast(layout, tree))


def local_rows(mesh: Mesh, batch_size: int) -> np.ndarray:
    """Returns the indices, within a global batch, of the examples for this host's devices."""
    is_local = [device.process_index == jax.process_index() for device in mesh.devices.flat]
    return np.arange(batch_size).reshape(mesh.size, -1)[is_local].ravel()


def to_devices(local_batch: Any, mesh: Mesh) -> Any:
    """Assembles a global batch from each host's `local_batch`, which holds its `local_rows`."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), local_batch)


def prefetch_to_device(
    local_batches: Generator[Any, None, None], mesh: Mesh
) -> Generator[Batch, None, None]:
    """Yields global batches, which a thread transfers to the devices two steps ahead.

    Closing the generator closes `local_batches`.
    """

    def send() -> Batch | None:
        if (local_batch := next(local_batches, None)) is None:
            return None
        # The loader reuses its memory, which a CPU's array would keep as its own.
        if jax.default_backend() == "cpu":
            local_batch = jax.tree.map(np.array, local_batch)
        return jax.block_until_ready(to_devices(local_batch, mesh))

    with contextlib.closing(local_batches), concurrent.futures.ThreadPoolExecutor(1) as thread:
        pending = collections.deque(thread.submit(send) for _ in range(2))
        while batch := pending.popleft().result():
            pending.append(thread.submit(send))
            yield batch
