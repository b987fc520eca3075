"""Tone mapping of HDR frames (ITU-R BT.2100, HLG and PQ) to sRGB.

FFmpeg's scaler can convert them too, but its colours come out a fifth less saturated.
"""

import functools

import cv2
import numpy as np
from jaxtyping import UInt16

from croco_jax.formats.images import Image

PQ, HLG = 16, 18  # The numbers of these transfer functions in ITU-T H.273, as videos tag them.
_WHITE_NITS = 203  # Diffuse white (ITU-R BT.2408).
_KNEE = 0.75  # Light above this fraction of diffuse white is compressed.
_STEPS_PER_WHITE = 4096  # Linear light is quantised so, which leaves room for 16 times white.
_SRGB_FROM_BT2020 = np.array(  # In linear light (ITU-R BT.2407).
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """Returns the linear light of every 16-bit signal, in steps."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 1e4 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    else:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # On a display of 1000 nits. Like zimg, this applies its gamma to each channel.
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS * _STEPS_PER_WHITE).round().clip(0, 2**16 - 1).astype(np.uint16)


@functools.cache
def _srgb_table() -> np.ndarray:
    """Returns the sRGB value of every step of linear light, with highlights rolled off."""
    light = np.arange(2**16) / _STEPS_PER_WHITE
    excess = (light - _KNEE).clip(0)
    light = light.clip(0, _KNEE) + excess / (1 + excess / (1 - _KNEE))
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * encoded).round().astype(np.uint8)


def to_srgb(signal: UInt16[np.ndarray, "h w 3"], transfer: int) -> Image:
    """Converts a frame's RGB `signal`, with BT.2020's primaries and the `transfer` `PQ` or `HLG`.

    The curve is fixed, so that a surface has the same colour in every frame.
    """
    light = cv2.transform(cv2.LUT(signal, _light_table(transfer)), _SRGB_FROM_BT2020)
    return cv2.LUT(light, _srgb_table())
