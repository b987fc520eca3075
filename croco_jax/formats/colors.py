"""Maps as pictures. What is unknown is black."""

import cv2
import numpy as np

from croco_jax.formats.images import Image


def span(*maps: np.ndarray) -> tuple[float, float]:
    """The range of the known values, less outliers."""
    values = np.concatenate([values[np.isfinite(values)] for values in maps])
    low, high = np.percentile(values, [1, 99]).tolist() if values.size else (0.0, 1.0)
    return low, max(high, low + 1e-6)


def of_values(values: np.ndarray, low: float, high: float) -> Image:
    """[h, w], from blue to red."""
    levels = np.nan_to_num((values - low) / (high - low)).clip(0, 1) * 255
    colors = cv2.applyColorMap(levels.astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    return colors * np.isfinite(values)[..., None]


def of_flow(flow: np.ndarray, fastest: float) -> Image:
    """The hue is the direction (right is red), and the saturation the speed."""
    u, v = np.moveaxis(np.nan_to_num(flow).astype(np.float32), -1, 0)
    hue, speed = np.degrees(np.arctan2(v, u)) % 360, (np.hypot(u, v) / fastest).clip(0, 1)
    hsv = np.stack([hue, speed, np.isfinite(flow[..., 0])], axis=-1, dtype=np.float32)
    return of_shares(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def of_shares(values: np.ndarray) -> Image:
    """[h, w, 1 to 3], between 0 and 1."""
    levels = (np.nan_to_num(values).clip(0, 1) * 255).round().astype(np.uint8)
    missing = ((0, 0), (0, 0), (0, 3 - levels.shape[-1]))
    return np.pad(levels, missing, "edge" if levels.shape[-1] == 1 else "constant")


def of_labels(labels: np.ndarray) -> Image:
    """[h, w]. A label has the same colour in every picture."""
    numbers = np.arange(int(labels.max()) + 1)
    hsv = [numbers * 137.5 % 360, 0.9 - numbers % 3 * 0.25, (1 - numbers % 2 * 0.3) * (numbers > 0)]
    rgb = cv2.cvtColor(np.stack(hsv, axis=-1, dtype=np.float32)[None], cv2.COLOR_HSV2RGB)
    return of_shares(rgb)[0][labels]
