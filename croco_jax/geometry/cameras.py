"""The pinhole camera. The centre of the top-left pixel is (0, 0), and depth is z."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Camera(NamedTuple):
    """Intrinsics, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def from_field_of_view(cls, degrees: float, size: int) -> "Camera":
        """The centred camera of a square image."""
        focal = size / 2 / math.tan(math.radians(degrees) / 2)
        return cls(focal, focal, (size - 1) / 2, (size - 1) / 2)

    def strided(self, stride: int) -> "Camera":
        """The camera of `image[::stride, ::stride]`."""
        return Camera(*(value / stride for value in self))

    def unproject(self, depth: Float[np.ndarray, "h w"]) -> Float[np.ndarray, "h w 3"]:
        """Each pixel's point in the camera's frame."""
        x = (np.arange(depth.shape[1], dtype=np.float32) - self.cx) / self.fx
        y = (np.arange(depth.shape[0], dtype=np.float32) - self.cy) / self.fy
        return np.stack([x * depth, y[:, None] * depth, depth], axis=-1)
