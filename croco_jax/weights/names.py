"""Parameters under another framework's names and layouts. One table serves both directions."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
    to_torch: Callable[[np.ndarray], np.ndarray]
    from_torch: Callable[[np.ndarray], np.ndarray]


def _patch_to_torch(kernel: np.ndarray) -> np.ndarray:
    side = math.isqrt(len(kernel) // 3)
    return kernel.reshape(side, side, 3, -1).transpose(3, 2, 0, 1)


SAME = Layout(np.asarray, np.asarray)
MATRIX = Layout(np.transpose, np.transpose)
PATCH = Layout(_patch_to_torch, lambda w: w.transpose(2, 3, 1, 0).reshape(-1, len(w)))


class Entry(NamedTuple):
    """One array. `#` stands for a block's number on both sides."""

    ours: str
    theirs: str
    layout: Layout = SAME


Table = Sequence[Entry]


def dense(ours: str, theirs: str, layout: Layout = MATRIX) -> list[Entry]:
    return [
        Entry(f"{ours}/kernel", f"{theirs}.weight", layout),
        Entry(f"{ours}/bias", f"{theirs}.bias"),
    ]


def norm(ours: str, theirs: str) -> list[Entry]:
    return [Entry(f"{ours}/scale", f"{theirs}.weight"), Entry(f"{ours}/bias", f"{theirs}.bias")]


def _matches(name: str, pairs: Iterator[tuple[str, str, Layout]]) -> Iterator[tuple[str, Layout]]:
    number = re.search(r"(?<=block_)\d+|(?<=\.)\d+(?=\.)", name)
    pattern = name[: number.start()] + "#" + name[number.end() :] if number else name
    for source, target, layout in pairs:
        if source == pattern:
            yield target.replace("#", number[0] if number else ""), layout


def to_torch(params: Mapping[str, Any], table: Table) -> Arrays:
    """Every array of `params` must be in the table."""
    state = {}
    for name, array in traverse_util.flatten_dict(params, sep="/").items():
        [(target, layout)] = _matches(name, iter(table))
        state[target] = np.ascontiguousarray(layout.to_torch(np.asarray(array)))
    return state


def from_torch(state: Mapping[str, np.ndarray], table: Table) -> tuple[dict[str, Any], list[str]]:
    """The parameters, and the names in `state` that the table does not have."""
    params: Arrays = {}
    unknown: list[str] = []
    for name, array in state.items():
        found = list(_matches(name, ((theirs, ours, layout) for ours, theirs, layout in table)))
        params |= {target: layout.from_torch(array) for target, layout in found}
        unknown += [name] * (not found)
    return traverse_util.unflatten_dict(params, sep="/"), unknown
