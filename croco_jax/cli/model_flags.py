"""The MODEL argument, and the flags for what a file does not say."""

import argparse
from typing import Any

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
