"""From pixels to sums and counts, and from those to a mean."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

Tally = tuple[Any, Any]  # A sum and a count for each example.


class RootOfMean(NamedTuple):
    """A tally of squares, whose pooled value is the root of their mean."""

    total: Any
    counted: Any


def tally(values: Any, counted: Any) -> Tally:
    """Over all axes but the first."""
    axes = tuple(range(1, counted.ndim))
    return values.__array_namespace__().where(counted, values, 0).sum(axis=axes), counted.sum(
        axis=axes
    )


def once(values: Any) -> Tally:
    """Of one value an example."""
    xp = values.__array_namespace__()
    return values.astype(xp.float32), xp.ones(len(values), xp.float32)


def joined(batches: Sequence[Any]) -> Any:
    """Trees of NumPy arrays, as one."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)


def mean(total: Tally) -> Any:
    """Of one batch; 0 if nothing counts."""
    return total[0].sum() / total[1].sum().clip(1)


def pooled(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """Each one's mean over all examples or, for a `RootOfMean`, that mean's root.

    One that counted nothing is left out.
    """
    totals: dict[str, Any] = {
        name: np.sum(both, axis=1, dtype=np.float64) for name, both in tallies.items()
    }
    return {
        name: float(total / count) ** (0.5 if isinstance(tallies[name], RootOfMean) else 1)
        for name, (total, count) in totals.items()
        if count
    }
