"""Pooling metrics over pixels, examples and batches.

A tally is a sum and a count for each example. Tallies of any batches can be concatenated, and
divided only at the end.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Tally = tuple[Any, Any]  # The sum [b] and the count [b].


class RootOfMean(NamedTuple):
    """A tally of squares, which `pooled` turns into their root mean square.

    Attributes:
        total: Each example's sum of squares.
        counted: Each example's number of values.
    """

    total: Any
    counted: Any


def tally(values: Any, counted: Any) -> Tally:
    """Returns each example's sum and count of the values that a mask selects.

    Args:
        values: An array [b, ...]. It may hold NaN where it is not selected.
        counted: The boolean mask, of the same shape.
    """
    axes = tuple(range(1, counted.ndim))
    return values.__array_namespace__().where(counted, values, 0).sum(axis=axes), counted.sum(
        axis=axes
    )


def once(values: Any) -> Tally:
    """Returns the tally of `values` [b], in which each example counts once."""
    xp = values.__array_namespace__()
    return values.astype(xp.float32), xp.ones(len(values), xp.float32)


def joined(batches: Sequence[Any]) -> Any:
    """Concatenates `batches`, which are trees of NumPy arrays, along their first axis."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def mean(total: Tally) -> Any:
    """Returns the mean of the tally `total` over one batch, or 0 if it counted nothing."""
    return total[0].sum() / total[1].sum().clip(1)


def pooled(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """Returns the mean of each of `tallies` over all examples, in float64.

    A `RootOfMean` gives the root of that mean. A tally that counted nothing is left out.
    """
    totals: dict[str, Any] = {
        name: np.sum(both, axis=1, dtype=np.float64) for name, both in tallies.items()
    }
    return {
        name: float(total / count) ** (0.5 if isinstance(tallies[name], RootOfMean) else 1)
        for name, (total, count) in totals.items()
        if count
    }
