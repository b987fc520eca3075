"""DINOv2 as its authors release it, such as `dinov2_vitl14_pretrain.pth`."""

import math
from pathlib import Path

from croco_jax.errors import InputError
from croco_jax.weights import huggingface, names, tables
from croco_jax.weights.names import Arrays
from croco_jax.weights.saved import Saved

_HEAD_WIDTH = 64  # Of every released size.


def holds(tensors: Arrays) -> bool:
    return {"cls_token", "mask_token", "pos_embed", "blocks.0.ls1.gamma"} <= tensors.keys()


def read(path: Path, tensors: Arrays) -> Saved:
    if "register_tokens" in tensors or "blocks.0.mlp.fc1.weight" not in tensors:
        raise InputError(f"{path}: DINOv2 with registers or of the giant size is not supported")
    try:
        width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
        tensors = huggingface.without_class_position(tensors, "cls_token", "pos_embed")
        side = math.isqrt(tensors["pos_embed"].shape[1])
        variables, _ = names.from_torch(tensors, tables.timm((side, side)))
    except (LookupError, ValueError) as error:
        raise InputError(f"{path}: is not a whole DINOv2 ({error!r})") from error
    encoder = {
        "width": width,
        "depth": sum(name.endswith("ls1.gamma") for name in tensors),
        "heads": width // _HEAD_WIDTH,
        "family": "dinov2",
    }
    mlp_ratio = len(tensors["blocks.0.mlp.fc1.weight"]) / width
    return Saved(
        huggingface.encoder_config(encoder, patch_size, mlp_ratio, side * patch_size), variables
    )
