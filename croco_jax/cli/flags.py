"""Parsers for the values of flags, and the groups of flags that several verbs share."""

import argparse
import contextlib
import math
import re
from typing import Any

_MODEL_SETTINGS = ("enc_num_heads", "dec_num_heads", "pos_embed", "img_size", "norm_pix_loss")


def _numbers(text: str) -> list[float]:
    """Parses finite numbers between commas, and returns none at all if one is invalid."""
    with contextlib.suppress(ValueError):
        values = [float(value) for value in text.split(",")]
        if all(map(math.isfinite, values)):
            return values
    return []


def intrinsics(text: str) -> list[float]:
    """Parses `fx,fy,cx,cy`, in pixels."""
    if len(values := _numbers(text)) != 4 or min(values[:2]) <= 0:
        raise argparse.ArgumentTypeError(f"'{text}' is not fx,fy,cx,cy in pixels")
    return values


def distortion(text: str) -> tuple[float, ...]:
    """Parses up to eight distortion coefficients, in OpenCV's order."""
    if not 1 <= len(values := _numbers(text)) <= 8:
        raise argparse.ArgumentTypeError(f"'{text}' is not OpenCV's k1,k2,p1,p2,k3")
    return tuple(values)


def frame_range(text: str) -> tuple[int, int]:
    """Parses `FIRST-LAST`, a range of frame numbers that includes both ends."""
    match = re.fullmatch(r"(\d+)-(\d+)", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"'{text}' is not FIRST-LAST, such as 0-795")
    return int(match[1]), int(match[2])


def frame_ranges(text: str) -> tuple[tuple[int, int], ...]:
    """Parses frame numbers and ranges, such as `0-99,120`, into inclusive ranges."""
    parts = (part.strip() for part in text.split(","))
    return tuple(frame_range(f"{part}-{part}" if part.isdecimal() else part) for part in parts)


def count(text: str) -> int:
    """Parses a positive integer."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def size(text: str) -> list[int]:
    """Parses `HEIGHT,WIDTH`, or one number for both."""
    sides = [int(side) for side in text.split(",")]
    return sides * 2 if len(sides) == 1 else sides


def add_shard_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags with which several commands divide one job between them."""
    add = parser.add_argument
    add("--shard_index", type=int, metavar="I", help="this command's index, from 0 to N - 1")
    add(
        "--shard_count",
        type=int,
        metavar="N",
        help="number of commands that divide the work, with the same sources, flags and --out",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares MODEL, and the flags for the settings that a weights file may not record."""
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run's folder (for its latest checkpoint), one checkpoint in it, a .pth or "
        ".safetensors file, or a name to download, such as CroCo_V2_ViTLarge_BaseDecoder",
    )
    add = parser.add_argument_group(
        "model settings, for a weights file that does not record them"
    ).add_argument
    add("--enc_num_heads", type=int, metavar="N", help="attention heads of the encoder")
    add("--dec_num_heads", type=int, metavar="N", help="attention heads of the decoder")
    add("--pos_embed", metavar="RoPE100", help="position embedding: cosine, or RoPE and its base")
    add("--img_size", type=size, metavar="H,W", help="image size in training")
    add("--norm_pix_loss", type=int, choices=(0, 1), help="0 if the model predicts raw pixels")


def model_settings(flags: argparse.Namespace) -> dict[str, Any]:
    """Returns the model settings that the user has given as flags."""
    return {name: value for name in _MODEL_SETTINGS if (value := getattr(flags, name)) is not None}
