"""Parameters under another framework's names and layouts. One table serves both directions."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
CONV = Layout(lambda kernel: kernel.transpose(3, 2, 0, 1), lambda w: w.transpose(2, 3, 1, 0))
CONV_1X1 = Layout(lambda kernel: kernel.T[..., None, None], lambda w: w.reshape(len(w), -1).T)
TRANSPOSED_CONV = Layout(*[lambda kernel: kernel.transpose(2, 3, 0, 1)] * 2)
TOKEN = Layout(lambda token: token[None, None], np.ravel)


def rows_of(grid: tuple[int, int], *leading: int) -> Layout:
    """A table of positions, which they keep with one row a patch."""
    return Layout(
        lambda table: table.reshape(*leading, -1, table.shape[-1]),
        lambda rows: rows.reshape(*grid, rows.shape[-1]),
    )


class Entry(NamedTuple):
    """One of our arrays. `#` stands for a block's number on both sides.

    Several of their arrays are ours when joined along its last axis.
    """

    ours: str
    theirs: tuple[str, ...]
    layout: Layout = SAME


Table = Sequence[Entry]


def array(ours: str, theirs: str, layout: Layout = SAME) -> Entry:
    return Entry(ours, (theirs,), layout)


def dense(ours: str, *theirs: str, layout: Layout = MATRIX) -> list[Entry]:
    return [
        Entry(f"params/{ours}/kernel", tuple(f"{name}.weight" for name in theirs), layout),
        Entry(f"params/{ours}/bias", tuple(f"{name}.bias" for name in theirs)),
    ]


def norm(ours: str, theirs: str) -> list[Entry]:
    return [
        array(f"params/{ours}/scale", f"{theirs}.weight"),
        array(f"params/{ours}/bias", f"{theirs}.bias"),
    ]


def batch_norm(ours: str, theirs: str) -> list[Entry]:
    return [
        *norm(ours, theirs),
        array(f"batch_stats/{ours}/mean", f"{theirs}.running_mean"),
        array(f"batch_stats/{ours}/var", f"{theirs}.running_var"),
    ]


def _present(table: Table, names: Collection[str], side: Callable[[Entry], str]) -> Iterator[Entry]:
    """The entries, with block numbers filled in, whose `side` is among `names`."""
    for entry in table:
        pattern = re.compile(re.escape(side(entry)).replace(r"\#", r"(\d+)"))
        for match in filter(None, map(pattern.fullmatch, names)):
            number = "".join(match.groups())
            theirs = tuple(name.replace("#", number) for name in entry.theirs)
            yield Entry(entry.ours.replace("#", number), theirs, entry.layout)


def to_torch(variables: Mapping[str, Any], table: Table) -> Arrays:
    ours, state = traverse_util.flatten_dict(variables, sep="/"), {}
    for entry in _present(table, list(ours), lambda entry: entry.ours):
        pieces = np.split(np.asarray(ours.pop(entry.ours)), len(entry.theirs), axis=-1)
        for name, piece in zip(entry.theirs, pieces, strict=True):
            state[name] = np.ascontiguousarray(entry.layout.to_torch(piece))
    if ours:
        raise KeyError(f"the name table lacks {list(ours)}")
    return state


def from_torch(state: Mapping[str, np.ndarray], table: Table) -> tuple[dict[str, Any], list[str]]:
    """The variables, and the names in `state` that the table has no place for."""
    rest, ours = dict(state), {}
    for entry in _present(table, state.keys(), lambda entry: entry.theirs[0]):
        if all(name in rest for name in entry.theirs):
            pieces = [entry.layout.from_torch(rest.pop(name)) for name in entry.theirs]
            ours[entry.ours] = np.ascontiguousarray(np.concatenate(pieces, axis=-1))
    return traverse_util.unflatten_dict(ours, sep="/"), list(rest)
