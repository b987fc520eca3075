"""Reciprocal matching of dense descriptors on the device (MASt3R, arXiv:2406.09756, section 3.3).

A seed pixel goes to its nearest descriptor in the other view and back, until it stops moving. It
has then reached a pair of mutual nearest neighbours. Similarities are dot products, and exist only
for one block of queries and candidates at a time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from croco_jax.models.compute import safe_compiler_options

_MAX_ROUNDS = 10
# The queries and candidates of a block. A CPU's block fits its cache; an accelerator's is 128 MB.
_CPU_BLOCK, _ACCELERATOR_BLOCK = (128, 2048), (1024, 32768)
_GROUP = 64  # Candidates whose similarities are reduced to their maximum, without its position.


def _in_blocks(queries: Float[Array, "n d"], blocks: Float[Array, "k m d"]) -> Int[Array, " n"]:
    """Returns the index of each query's most similar candidate, or the first of several.

    XLA computes a maximum several times faster than an argmax. So this finds the best group of
    candidates first, and then searches that group alone.
    """

    def best_group(block: Array) -> tuple[Array, Array]:
        similarities = jnp.matmul(block, queries.T, precision="highest")
        maxima = similarities.reshape(-1, _GROUP, len(queries)).max(axis=1)
        return maxima.max(axis=0), maxima.argmax(axis=0)

    maxima, groups = jax.lax.map(best_group, blocks)
    block = maxima.argmax(axis=0)
    group = block * (blocks.shape[1] // _GROUP) + groups[block, jnp.arange(len(queries))]
    members = blocks.reshape(-1, _GROUP, blocks.shape[-1])[group]
    similarities = jnp.einsum("ngd,nd->ng", members, queries, precision="highest")
    return group * _GROUP + similarities.argmax(axis=-1)


def _search(
    queries: Float[Array, "n d"],
    candidates: Float[Array, "m d"],
    moving: Bool[Array, " n"],
    previous: Int[Array, " n"],
) -> Int[Array, " n"]:
    """Returns the nearest candidate of each `moving` query, and `previous` for the others.

    The moving queries are sorted to the front, so that the work shrinks as the seeds converge.
    """
    rows, columns = _CPU_BLOCK if jax.default_backend() == "cpu" else _ACCELERATOR_BLOCK
    rows, columns = min(rows, len(queries)), min(columns, -(-len(candidates) // _GROUP) * _GROUP)
    padded = jnp.pad(candidates, ((0, -len(candidates) % columns), (0, 0)), mode="edge")
    blocks, order = padded.reshape(-1, columns, padded.shape[-1]), jnp.argsort(~moving)

    def search_block(number: Array, found: Array) -> Array:
        chosen = jax.lax.dynamic_slice_in_dim(order, number * rows, rows)
        return found.at[chosen].set(_in_blocks(queries[chosen], blocks).astype(found.dtype))

    found = jax.lax.fori_loop(0, -(-moving.sum() // rows), search_block, previous)
    return jnp.where(moving, found.clip(max=len(candidates) - 1), previous)


def nearest(queries: Float[Array, "n d"], candidates: Float[Array, "m d"]) -> Int[Array, " n"]:
    """Returns the index of each query's most similar candidate. It can be traced."""
    queries, candidates = (jnp.asarray(array, jnp.float32) for array in (queries, candidates))
    everyone, unknown = jnp.ones(len(queries), bool), jnp.zeros(len(queries), jnp.int32)
    return _search(queries, candidates, everyone, unknown)


def from_seeds(
    first: Float[Array, "h w d"], second: Float[Array, "H W d"], stride: int = 8
) -> Int[Array, "n 4"]:
    """Returns the match that each seed reaches. It has static shapes, for use under `jax.jit`.

    For a batch, use `jax.lax.map`: under `jax.vmap`, every pair would wait for the slowest.

    Args:
        first: The descriptors of the view that has the seeds.
        second: Those of the other view, which may have another size.
        stride: The distance between seeds, in pixels.

    Returns:
        For each seed, the pixels (x, y) in `first` and (x, y) in `second`, or -1 if it is still
        moving after ten rounds. Several seeds may reach one match; `distinct` removes those.
    """
    (height, width), second_width = first.shape[:2], second.shape[1]
    ones, others = (jnp.asarray(v, jnp.float32).reshape(-1, v.shape[-1]) for v in (first, second))
    y, x = (np.arange(min(stride // 2, side - 1), side, stride) for side in (height, width))
    seeds = jnp.asarray((y[:, None] * width + x).ravel(), jnp.int32)

    def there_and_back(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        here, there, moving = state
        new_there = _search(ones[here], others, moving, there)
        moving &= new_there != there
        new_here = _search(others[new_there], ones, moving, here)
        return new_here, new_there, moving & (new_here != here)

    start = seeds, jnp.full_like(seeds, -1), jnp.ones(len(seeds), bool)
    here, there, moving = jax.lax.fori_loop(0, _MAX_ROUNDS, there_and_back, start)
    pixels = [here % width, here // width, there % second_width, there // second_width]
    return jnp.where(moving[:, None], -1, jnp.stack(pixels, axis=-1))


def distinct(matches: Int[np.ndarray, "n 4"]) -> Int[np.ndarray, "m 4"]:
    """Returns each match of `from_seeds` once, in the first view's row-major order."""
    swapped = [1, 0, 3, 2]
    return np.unique(matches[matches[:, 0] >= 0][:, swapped], axis=0)[:, swapped]


@functools.cache
def _compiled() -> Callable[..., Array]:
    return jax.jit(from_seeds, static_argnums=2, compiler_options=safe_compiler_options())


def match(
    first: Float[Array | np.ndarray, "h w d"],
    second: Float[Array | np.ndarray, "H W d"],
    stride: int = 8,
) -> Int[np.ndarray, "m 4"]:
    """Returns the `distinct` matches `from_seeds`, which is compiled once for each shape."""
    return distinct(np.asarray(_compiled()(first, second, stride)))
