"""Sheets of maps beside their images."""

from collections.abc import Callable

import numpy as np

from croco_jax.formats import visualization
from croco_jax.formats.images import Image


def of_values(
    views: dict[str, np.ndarray], found: np.ndarray, truth: np.ndarray | None, name: str, unit: str
) -> Image:
    """A prediction has the colour scale of its truth, if there is one."""
    rows, caption = [], name
    for n in range(len(found)):
        maps = [np.atleast_3d(batch[n])[..., 0] for batch in (found, truth) if batch is not None]
        low, high = visualization.value_range(maps[-1])
        rows.append(
            [
                *(batch[n] for batch in views.values()),
                *(visualization.colorize_values(m, low, high) for m in maps),
            ]
        )
        if len(found) == 1:
            caption = f"{name}, {low:.3g} (blue) to {high:.3g} {unit}"
    return visualization.image_grid(rows, [[*views, caption, "truth"][: len(rows[0])]])


def of_maps(
    first: np.ndarray,
    found: np.ndarray,
    truth: np.ndarray | None,
    name: str,
    paint: Callable[[np.ndarray], Image],
) -> Image:
    maps = [batch for batch in (found, truth) if batch is not None]
    rows = [[image, *(paint(batch[n]) for batch in maps)] for n, image in enumerate(first)]
    return visualization.image_grid(rows, [["image", name, "truth"][: len(rows[0])]])
