"""The encoders of MAE and DINOv2, as `transformers` saves them, and timm's ResNets."""

from pathlib import Path
from typing import Any

from croco_jax import files
from croco_jax.errors import InputError
from croco_jax.weights import monodepth, names, official, tables, tensor_files
from croco_jax.weights.saved import Saved

CONFIG, WEIGHTS = "config.json", "model.safetensors"

# For each `model_type`: our family, its table and its layer norms' epsilon.
_KINDS = {"vit_mae": ("mae", tables.mae, 1e-12), "dinov2": ("dinov2", tables.dinov2, 1e-6)}
_POSITIONS, _CLASS_TOKEN = "embeddings.position_embeddings", "embeddings.cls_token"


def encoder_config(
    encoder: dict[str, Any], patch_size: int, mlp_ratio: float, image_side: int
) -> dict[str, Any]:
    model = {
        "patch_size": patch_size,
        "positions": "cosine",  # Not used: these families have their own table.
        "rope_base": 100.0,
        "mlp_ratio": mlp_ratio,
        "encoder": encoder,
        "decoder": None,
    }
    return {"model": model, "task": {"image_size": [image_side] * 2}}


def without_class_position(tensors: names.Arrays, token: str, table: str) -> names.Arrays:
    """The class token's position never changes, so it becomes part of the token."""
    return tensors | {token: tensors[token] + tensors[table][:, :1], table: tensors[table][:, 1:]}


def read(config_path: Path, weights_path: Path) -> Saved:
    theirs = files.read_json(config_path)
    if isinstance(theirs, dict) and theirs.get("architecture") in ("resnet18", "resnet50"):
        return monodepth.read_timm(weights_path)
    kind = theirs.get("model_type") if isinstance(theirs, dict) else None
    if kind not in _KINDS:
        raise InputError(f"{config_path}: model_type is {kind!r}, not one of {', '.join(_KINDS)}")
    family, table, epsilon = _KINDS[kind]
    needed = {
        "hidden_act": "gelu",
        "qkv_bias": True,
        "use_swiglu_ffn": False,
        "layer_norm_eps": epsilon,
    }
    for key, value in needed.items():
        if theirs.get(key, value) != value:
            raise InputError(
                f"{config_path}: {key}={theirs[key]!r} is not supported, only {value!r}"
            )

    # A model with a head has the encoder under a prefix.
    tensors = {
        name.removeprefix("vit.").removeprefix("dinov2."): tensor
        for name, tensor in tensor_files.read(weights_path).tensors.items()
    }
    try:
        width = theirs["hidden_size"]
        encoder = {
            "width": width,
            "depth": theirs["num_hidden_layers"],
            "heads": theirs["num_attention_heads"],
            "family": family,
        }
        mlp_ratio = theirs.get("mlp_ratio") or theirs["intermediate_size"] / width
        config = encoder_config(encoder, theirs["patch_size"], mlp_ratio, theirs["image_size"])
        tensors = without_class_position(tensors, _CLASS_TOKEN, _POSITIONS)
        variables, _ = names.from_torch(tensors, table(official.grid_of(config)))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{weights_path}: does not fit its {CONFIG} ({error!r})") from error
    return Saved(config, variables)
