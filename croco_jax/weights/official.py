"""The official CroCo layout, in and out."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import files
from croco_jax.errors import InputError
from croco_jax.weights import croco_kwargs, names, stereoflow, tables
from croco_jax.weights.saved import EXPORT_FORMAT, OURS, Saved
from croco_jax.weights.tensor_files import TensorFile

_DECODER_TABLE = "dec_pos_embed"
_STACK = {"width": "embed_dim", "depth": "depth", "heads": "num_heads"}
_OFFICIAL_TASK = {
    "name": "completion",
    "crop_ratio": 224 / 256,
    "color_jitter": 0.4,
    "swap_views": False,
    "flip": False,
    "recolor": False,
}


def grid_of(config: Mapping[str, Any]) -> tuple[int, int]:
    (height, width), patch_size = config["task"]["image_size"], config["model"]["patch_size"]
    return height // patch_size, width // patch_size


def model_kwargs(model: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `CroCoNet` that a config's `model` section decides."""
    base = str(model["rope_base"]).removesuffix(".0")
    kwargs = {
        "patch_size": model["patch_size"],
        "mlp_ratio": model["mlp_ratio"],
        "pos_embed": f"RoPE{base}" if model["positions"] == "rope" else "cosine",
    }
    for prefix, stack in (("enc", model["encoder"]), ("dec", model["decoder"])):
        kwargs |= {f"{prefix}_{theirs}": stack[ours] for ours, theirs in _STACK.items() if stack}
    if model["decoder"] and not model["decoder"].get("normalize_reference", True):
        kwargs["norm_im2_in_dec"] = False
    return kwargs


def _config(
    path: Path, kwargs: dict[str, Any], content: TensorFile, standardized: bool
) -> dict[str, Any]:
    ours = content.extras.get(OURS, {"format": EXPORT_FORMAT})
    files.check_format(path, ours, EXPORT_FORMAT)
    rope = re.fullmatch(r"RoPE(\d[\d.e+]*)", str(kwargs["pos_embed"]))
    if not rope and kwargs["pos_embed"] != "cosine":
        raise InputError(
            f"{path}: pos_embed={kwargs['pos_embed']!r} is not 'cosine' or like 'RoPE100'"
        )
    encoder, decoder = (
        {key: kwargs[f"{prefix}_{theirs}"] for key, theirs in _STACK.items()}
        for prefix in ("enc", "dec")
    )
    decoder |= {
        "kind": ours.get("decoder", "cross"),
        "normalize_reference": kwargs["norm_im2_in_dec"],
    }
    model = {
        "patch_size": kwargs["patch_size"],
        "positions": "rope" if rope else "cosine",
        "rope_base": float(rope[1]) if rope else 100.0,
        "mlp_ratio": kwargs["mlp_ratio"],
        "encoder": encoder | {"family": ours.get("encoder", "croco")},
        "decoder": decoder if "decoder_embed.weight" in content.tensors else None,
    }
    size = kwargs["img_size"]
    task = {"image_size": [size, size] if isinstance(size, int) else list(size)}
    if ours.get("head"):
        model["head"], task = ours["head"], ours["task"] | task
    elif stereoflow.describes(args := content.extras.get("args", {})):
        model["head"], task = (
            stereoflow.head_of(content.tensors),
            stereoflow.task_of(path, args) | task,
        )
    elif model["decoder"]:
        task = _OFFICIAL_TASK | ours.get("task", {}) | task
        task |= {
            "mask_ratio": kwargs["mask_ratio"],
            "target": "standardized" if standardized else "pixels",
        }
    return {"model": model, "task": task}


def _table(config: Mapping[str, Any]) -> names.Table:
    return (tables.downstream if config["model"].get("head") else tables.croco)(grid_of(config))


def read(
    path: Path, content: TensorFile, given: Mapping[str, Any], fallback: Mapping[str, Any]
) -> Saved:
    """`given` and `fallback` are arguments of `CroCoNet`; `given` may also have `norm_pix_loss`."""
    tensors, extras = content
    if "timm_kwargs" in extras:
        raise InputError(f"{path}: is an encoder for timm, which only timm loads")
    if not {"patch_embed.proj.weight", "enc_blocks.0.mlp.fc1.weight"} <= tensors.keys():
        raise InputError(
            f"{path}: is not a CroCo model; its tensors are named like {list(tensors)[:3]}. MAE "
            "loads from Hugging Face, by name or as a folder with config.json"
        )
    given = dict(given)
    try:
        if OURS in extras:
            stated = extras[OURS].get("task", {}).get("target") != "pixels"
        else:
            stated = extras.get("args", {}).get("norm_pix_loss", True)
        standardized = bool(given.pop("norm_pix_loss", stated))
        kwargs = croco_kwargs.resolve(path, tensors, extras, given, fallback)
        config = _config(path, kwargs, content, standardized)
        repeated = {
            *stereoflow.aliases(tensors),
            *[_DECODER_TABLE] * (not config["model"]["decoder"]),
        }
        distinct = {name: tensor for name, tensor in tensors.items() if name not in repeated}
        variables, unplaced = names.from_torch(distinct, _table(config))
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: its settings and tensors make no CroCo model ({error})"
        ) from error
    return Saved(config, variables, None, tuple(unplaced), extras.get(OURS, {}).get("trained_on"))


def has_twin(config: Mapping[str, Any]) -> bool:
    """Whether the official code has a class that can be this model."""
    model = config["model"]
    decoder, head = model["decoder"], model.get("head")
    if model["encoder"].get("family") not in (None, "croco") or (
        decoder and decoder["kind"] != "cross"
    ):
        return False
    return stereoflow.is_official(model) if head else bool(decoder)


def contents(saved: Saved) -> TensorFile:
    model, task = saved.config["model"], saved.config["task"]
    height, width = task["image_size"]
    kwargs = model_kwargs(model) | {
        "img_size": height if height == width else (height, width),
        "mask_ratio": task.get("mask_ratio", croco_kwargs.DEFAULTS["mask_ratio"]),
    }
    ours = {
        "format": EXPORT_FORMAT,
        "encoder": model["encoder"].get("family") or "croco",
        "decoder": model["decoder"] and model["decoder"]["kind"],
        "task": task,
    } | ({"trained_on": saved.trained_on} if saved.trained_on else {})
    tensors, extras = names.to_torch(saved.variables, _table(saved.config)), {}
    if head := model.get("head"):
        ours["head"] = head
        if has_twin(saved.config) and (args := stereoflow.args_of(task, kwargs)):
            extras["args"] = args
        if head["kind"] == "dpt" and not model["decoder"] and "enc_pos_embed" in tensors:
            # The official class for one view has this table too, and never reads it.
            unread: Any = croco_kwargs.DEFAULTS["dec_embed_dim"]
            tensors[_DECODER_TABLE] = np.zeros((len(tensors["enc_pos_embed"]), unread), np.float32)
    tensors |= stereoflow.aliases(tensors)
    return TensorFile(tensors, {"croco_kwargs": kwargs, OURS: ours, **extras})
