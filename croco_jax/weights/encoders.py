"""Reading pre-trained encoders other than CroCo's.

These are MAE and DINOv2 as `transformers` saves them, timm's ResNets, and DINOv2 as its authors
release it (such as `dinov2_vitl14_pretrain.pth`).
"""

import math
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError
from croco_jax.utils import files
from croco_jax.weights import croco, monodepth, name_tables, tensor_files
from croco_jax.weights.checkpoints import SavedModel
from croco_jax.weights.name_tables import Arrays

CONFIG, WEIGHTS = "config.json", "model.safetensors"

# For each `model_type`: the encoder's family, its name table and the epsilon of its layer norms.
_KINDS = {
    "vit_mae": ("mae", name_tables.mae, 1e-12),
    "dinov2": ("dinov2", name_tables.dinov2, 1e-6),
}
_POSITIONS, _CLASS_TOKEN = "embeddings.position_embeddings", "embeddings.cls_token"
_HEAD_WIDTH = 64  # Channels per attention head, in every released size of DINOv2.


def encoder_config(
    encoder: dict[str, Any], patch_size: int, mlp_ratio: float, image_side: int
) -> dict[str, Any]:
    """Returns the config of a model that is an encoder alone.

    Args:
        encoder: The `model.encoder` section: width, depth, heads and family.
        patch_size: The side of a patch, in pixels.
        mlp_ratio: The MLP's hidden width divided by the encoder's width.
        image_side: The side of the square images that it was trained on, in pixels.
    """
    model = {
        "patch_size": patch_size,
        "positions": "cosine",  # Not used: these families have learned position embeddings.
        "rope_base": 100.0,
        "mlp_ratio": mlp_ratio,
        "encoder": encoder,
        "decoder": None,
    }
    return {"model": model, "task": {"image_size": [image_side] * 2}}


def without_class_position(
    tensors: name_tables.Arrays, token: str, table: str
) -> name_tables.Arrays:
    """Moves the class token's position embedding, which is constant, into the class token.

    Args:
        tensors: A state dict.
        token: The name of its class token.
        table: The name of its position embeddings, which lose their first row.
    """
    return tensors | {token: tensors[token] + tensors[table][:, :1], table: tensors[table][:, 1:]}


def read_huggingface(config_path: Path, weights_path: Path) -> SavedModel:
    """Reads MAE, DINOv2 or a timm ResNet from its `config.json` and `model.safetensors`."""
    hf_config = files.read_json(config_path)
    if isinstance(hf_config, dict) and hf_config.get("architecture") in ("resnet18", "resnet50"):
        return monodepth.read_timm(weights_path)
    kind = hf_config.get("model_type") if isinstance(hf_config, dict) else None
    if kind not in _KINDS:
        raise InputError(f"{config_path}: model_type is {kind!r}, not one of {', '.join(_KINDS)}")
    family, table, epsilon = _KINDS[kind]
    supported = {
        "hidden_act": "gelu",
        "qkv_bias": True,
        "use_swiglu_ffn": False,
        "layer_norm_eps": epsilon,
    }
    for key, value in supported.items():
        if hf_config.get(key, value) != value:
            raise InputError(
                f"{config_path}: {key}={hf_config[key]!r} is not supported, only {value!r}"
            )

    # A model with a head has the encoder under a prefix.
    tensors = {
        name.removeprefix("vit.").removeprefix("dinov2."): tensor
        for name, tensor in tensor_files.read(weights_path).tensors.items()
    }
    try:
        width = hf_config["hidden_size"]
        encoder = {
            "width": width,
            "depth": hf_config["num_hidden_layers"],
            "heads": hf_config["num_attention_heads"],
            "family": family,
        }
        mlp_ratio = hf_config.get("mlp_ratio") or hf_config["intermediate_size"] / width
        config = encoder_config(
            encoder, hf_config["patch_size"], mlp_ratio, hf_config["image_size"]
        )
        tensors = without_class_position(tensors, _CLASS_TOKEN, _POSITIONS)
        variables, _ = name_tables.from_torch(tensors, table(croco.grid_of(config)))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{weights_path}: does not fit its {CONFIG} ({error!r})") from error
    return SavedModel(config, variables)


def is_dinov2(tensors: Arrays) -> bool:
    """Tells whether a state dict has the names of DINOv2's official release."""
    return {"cls_token", "mask_token", "pos_embed", "blocks.0.ls1.gamma"} <= tensors.keys()


def read_dinov2(path: Path, tensors: Arrays) -> SavedModel:
    """Converts the state dict `tensors` of the official DINOv2 file `path` to a model."""
    if "register_tokens" in tensors or "blocks.0.mlp.fc1.weight" not in tensors:
        raise InputError(f"{path}: DINOv2 with registers or of the giant size is not supported")
    try:
        width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
        tensors = without_class_position(tensors, "cls_token", "pos_embed")
        side = math.isqrt(tensors["pos_embed"].shape[1])
        variables, _ = name_tables.from_torch(tensors, name_tables.timm((side, side)))
    except (LookupError, ValueError) as error:
        raise InputError(f"{path}: is not a whole DINOv2 ({error!r})") from error
    encoder = {
        "width": width,
        "depth": sum(name.endswith("ls1.gamma") for name in tensors),
        "heads": width // _HEAD_WIDTH,
        "family": "dinov2",
    }
    mlp_ratio = len(tensors["blocks.0.mlp.fc1.weight"]) / width
    return SavedModel(encoder_config(encoder, patch_size, mlp_ratio, side * patch_size), variables)
