"""The values of flags that are more than one number.

The MODEL argument, and the flags for what a file does not say.
"""

import argparse
import contextlib
import math
import re
from typing import Any


def _numbers(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        values = [float(value) for value in text.split(",")]
        if all(map(math.isfinite, values)):
            return values
    return []


def intrinsics(text: str) -> list[float]:
    if len(values := _numbers(text)) != 4 or min(values[:2]) <= 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not fx,fy,cx,cy in pixels")
    return values


def distortion(text: str) -> tuple[float, ...]:
    if not 1 <= len(values := _numbers(text)) <= 8:
        raise argparse.ArgumentTypeError(f"'{text}' is not OpenCV's k1,k2,p1,p2,k3")
    return tuple(values)


def frame_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not FIRST-LAST, such as 0-795")
    return int(match[1]), int(match[2])


def frame_ranges(text: str) -> tuple[tuple[int, int], ...]:
    """Numbers and ranges, with commas between."""
    parts = (part.strip() for part in text.split(","))
    return tuple(frame_range(f"{part}-{part}" if part.isdecimal() else part) for part in parts)


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def add_shard_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shard_index", type=int, metavar="I", help="this command's place, from 0, among...")
    add("--shard_count", type=int, metavar="N", help="...so many that share the work and --out")


_SETTINGS = ("enc_num_heads", "dec_num_heads", "pos_embed", "img_size", "norm_pix_loss")


def size(text: str) -> list[int]:
    sides = [int(side) for side in text.split(",")]
    return sides * 2 if len(sides) == 1 else sides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run's folder (its latest step) or one step in it, a .pth or .safetensors file, or "
        "a name to download, such as CroCo_V2_ViTLarge_BaseDecoder",
    )
    add = parser.add_argument_group("for a file that does not say").add_argument
    add("--enc_num_heads", type=int, metavar="N")
    add("--dec_num_heads", type=int, metavar="N")
    add("--pos_embed", metavar="RoPE100")
    add("--img_size", type=size, metavar="H,W", help="of training")
    add("--norm_pix_loss", type=int, choices=(0, 1), help="0 if it predicts raw pixels")


def settings(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if (value := getattr(flags, name)) is not None}
