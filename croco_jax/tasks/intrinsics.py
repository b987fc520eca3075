"""The intrinsics that a user gives with an image."""

from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.geometry.cameras import Camera


def checked(intrinsics: Any, size: tuple[int, ...]) -> Camera:
    values = np.asarray(intrinsics)
    if (
        values.shape != (4,)
        or values.dtype.kind not in "fiu"
        or not np.isfinite(values).all()
        or values.min() <= 0
    ):
        raise InputError(f"intrinsics={intrinsics}: must be fx, fy, cx, cy in pixels")
    if (np.abs(values[2:] / size[::-1] - 0.5) > 0.25).any():
        raise InputError(
            f"intrinsics={intrinsics}: its centre does not fit an image of {size[1]}x{size[0]}; "
            "was that resized?"
        )
    return Camera(*values.tolist())
