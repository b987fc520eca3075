"""Image grids that show predicted maps beside their input images and their ground truth."""

import re
from collections.abc import Callable

import numpy as np

from croco_jax.formats import visualization
from croco_jax.formats.images import Image

# "depth", "log depth" and "depth_zbuffer", but not "inverse depth" or "depth error".
_DEPTH = re.compile(r"(?i)(?!inv)(.*[ _])?depth(_zbuffer|_euclidean)?")


def of_values(
    views: dict[str, np.ndarray],
    predicted: np.ndarray,
    ground_truth: np.ndarray | None,
    name: str,
    unit: str,
) -> Image:
    """Returns an image grid of scalar maps, such as depth, with one row per example.

    A prediction takes the colour scale of its ground truth, if there is any. High values are red,
    except in a map whose name ends in "depth": there near is red, as it is for disparity.

    Args:
        views: The uint8 input images [b, h, w, 3], by their captions.
        predicted: The maps, [b, h, w] or [b, h, w, 1].
        ground_truth: Maps of the same form, or None.
        name: The caption of the predictions.
        unit: The unit of the values, for the colour bar.
    """
    rows, is_depth = [], bool(_DEPTH.fullmatch(name))
    for n in range(len(predicted)):
        maps = [
            np.atleast_3d(batch[n])[..., 0]
            for batch in (predicted, ground_truth)
            if batch is not None
        ]
        low, high = visualization.value_range(maps[-1])
        rows.append(
            [
                *(batch[n] for batch in views.values()),
                *(visualization.value_panel(m, low, high, unit, is_depth) for m in maps),
            ]
        )
    return visualization.image_grid(rows, [[*views, name, "ground truth"][: len(rows[0])]])


def of_maps(
    first: np.ndarray,
    predicted: np.ndarray,
    ground_truth: np.ndarray | None,
    name: str,
    colorize: Callable[[np.ndarray], Image],
) -> Image:
    """Returns an image grid of any maps, such as labels or normals, with one row per example.

    Args:
        first: The uint8 input images, [b, h, w, 3].
        predicted: The maps, [b, h, w, ...].
        ground_truth: Maps of the same form, or None.
        name: The caption of the predictions.
        colorize: Turns one map into a uint8 RGB image.
    """
    maps = [batch for batch in (predicted, ground_truth) if batch is not None]
    rows = [[image, *(colorize(batch[n]) for batch in maps)] for n, image in enumerate(first)]
    return visualization.image_grid(rows, [["image", name, "ground truth"][: len(rows[0])]])
