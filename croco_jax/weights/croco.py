"""Working out the arguments of the official `CroCoNet` that a file was made with.

What the official stereo and flow files have beside a CroCo model: `args`, and a DPT head.

The official CroCo layout, in and out.
"""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.models import dpt
from croco_jax.utils import files
from croco_jax.weights import name_tables
from croco_jax.weights.checkpoints import EXPORT_FORMAT, OURS, SavedModel
from croco_jax.weights.name_tables import Arrays
from croco_jax.weights.tensor_files import TensorFile

DEFAULTS = {
    "img_size": 224,
    "patch_size": 16,
    "mask_ratio": 0.9,
    "enc_embed_dim": 768,
    "enc_depth": 12,
    "enc_num_heads": 12,
    "dec_embed_dim": 512,
    "dec_depth": 8,
    "dec_num_heads": 16,
    "mlp_ratio": 4,
    "norm_im2_in_dec": True,
    "pos_embed": "cosine",
}
# The heads of the released stacks, by width and depth. Shapes do not tell them.
_HEADS = {"enc": {(768, 12): 12, (1024, 24): 16}, "dec": {(512, 8): 16, (768, 12): 12}}


def _parse_call(path: Path, text: str) -> dict[str, Any]:
    """The keywords of a constructor call such as "CroCoNet(enc_depth=24)", without running it."""
    call: Any = None
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        call = ast.parse(text[:10_000].strip(), mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise InputError(f"{path}: its args.model is not a call with keywords: {text[:200]!r}")
    keywords = {}
    for keyword in call.keywords:
        # Classes derived from CroCoNet, such as DUSt3R's, have further arguments for their heads.
        if call.func.id == "CroCoNet" or keyword.arg in (*DEFAULTS, "norm_layer", None):
            try:
                keywords[str(keyword.arg)] = ast.literal_eval(keyword.value)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path}: {keyword.arg} in its args.model is not a plain value, and text from "
                    "a file is never run"
                ) from error
    return keywords


def _stated(path: Path, extras: Mapping[str, Any]) -> dict[str, Any] | None:
    args = extras.get("args")
    if isinstance(extras.get("croco_kwargs"), Mapping):
        return dict(extras["croco_kwargs"])
    if isinstance(args, Mapping) and isinstance(args.get("croco_args"), Mapping):
        return dict(args["croco_args"])
    if isinstance(args, Mapping) and isinstance(args.get("model"), str):
        return _parse_call(path, args["model"])
    return None


def _measured(tensors: Arrays) -> dict[str, Any]:
    """What shapes tell."""

    def depth(stack: str) -> int:
        return sum(bool(re.fullmatch(rf"{stack}_blocks\.\d+\.norm1\.weight", n)) for n in tensors)

    width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    found: dict[str, Any] = {
        "patch_size": patch_size,
        "enc_embed_dim": width,
        "enc_depth": depth("enc"),
    }
    if "decoder_embed.weight" in tensors:
        found |= {"dec_embed_dim": len(tensors["decoder_embed.weight"]), "dec_depth": depth("dec")}
    if "dec_blocks.0.cross_attn.projq.weight" in tensors:
        found["norm_im2_in_dec"] = "dec_blocks.0.norm_y.weight" in tensors
    if "enc_pos_embed" in tensors or "dec_pos_embed" in tensors:
        found["pos_embed"] = "cosine"
    return found


def _usual(tensors: Arrays, measured: dict[str, Any]) -> dict[str, Any]:
    """What is safe to assume of a file that states nothing."""
    hidden = len(tensors["enc_blocks.0.mlp.fc1.weight"])
    usual = {
        "mask_ratio": 0.9,
        "norm_im2_in_dec": True,
        "mlp_ratio": hidden / measured["enc_embed_dim"],
    }
    if "enc_pos_embed" not in tensors:
        usual["img_size"] = 14 * measured["patch_size"]
    elif (side := math.isqrt(len(tensors["enc_pos_embed"]))) ** 2 == len(tensors["enc_pos_embed"]):
        usual["img_size"] = side * measured["patch_size"]
    if "dec_depth" not in measured:  # An encoder alone.
        usual |= {key: value for key, value in DEFAULTS.items() if key.startswith("dec_")}
    for stack, released in _HEADS.items():
        size = measured.get(f"{stack}_embed_dim", 0), measured.get(f"{stack}_depth", 0)
        if size in released:
            usual[f"{stack}_num_heads"] = released[size]
    return usual


def resolve_kwargs(
    path: Path,
    tensors: Arrays,
    extras: Mapping[str, Any],
    given: Mapping[str, Any],
    fallback: Mapping[str, Any],
) -> dict[str, Any]:
    """Every key of `DEFAULTS`.

    Args:
        path: For messages.
        tensors: The state dict.
        extras: What the file holds beside it.
        given: The user's settings, which must agree with what the file says.
        fallback: Used for what nothing else tells.
    """
    stated, measured = _stated(path, extras), _measured(tensors)
    for origin, values in (("the file's", stated or {}), ("the", given)):
        if unknown := values.keys() - DEFAULTS.keys():
            raise InputError(
                f"{path}: {origin} setting {min(map(str, unknown))} is not supported; "
                f"these are: {', '.join(DEFAULTS)}"
            )
    said = {} if stated is None else DEFAULTS | stated
    for key, value in measured.items():
        if said.get(key, value) != value:
            raise InputError(f"{path}: says {key}={said[key]!r}, but its tensors have {value!r}")
    known = said | measured
    for key, value in given.items():
        # These two change how the weights are used, not what they mean.
        if key not in ("mask_ratio", "img_size") and known.get(key, value) != value:
            raise InputError(f"{path}: has {key}={known[key]!r}, not {value!r}")
    kwargs = {**fallback, **_usual(tensors, measured), **known, **given}
    if missing := [key for key in DEFAULTS if key not in kwargs]:
        examples = [f"{key}={'RoPE100' if key == 'pos_embed' else 'N'}" for key in missing]
        raise InputError(
            f"{path}: does not say its {' or '.join(missing)}. Give --{' --'.join(examples)}, or "
            "the same as keywords of croco_jax.load"
        )
    return kwargs


_DPT = "head.dpt."
_SCALES = {
    "LaplacianLoss": "unbounded",
    "LaplacianLossBounded": "bounded",
    "LaplacianLossBounded2": "log_bounded",
}
_WEIGHTING = re.compile(r"conf_exp(?:beta([\d.]+)|sigmoid_([\d.]+)_([\d.]+))")


def is_stereoflow(args: Any) -> bool:
    return isinstance(args, Mapping) and args.get("task") in ("stereo", "flow")


def stereoflow_task(path: Path, args: Mapping[str, Any]) -> dict[str, Any]:
    criterion = str(args["criterion"]).partition("(")[0].strip()
    weighting = _WEIGHTING.fullmatch(str(args["tile_conf_mode"]))
    if criterion not in (*_SCALES, "L1Loss") or not weighting:
        raise InputError(
            f"{path}: its criterion {criterion!r} or its tile_conf_mode "
            f"{args['tile_conf_mode']!r} is none of the official ones"
        )
    return {
        "name": args["task"],
        "loss": "laplacian" if criterion in _SCALES else "l1",
        "scale": _SCALES.get(criterion, "unbounded"),
        "sharpness": float(weighting[1] or weighting[2]),
        "saturation": weighting[3] and float(weighting[3]),
    }


def stereoflow_args(task: Mapping[str, Any], croco_args: dict[str, Any]) -> dict[str, Any] | None:
    """None for a task that the official test script would run wrongly."""
    if (
        task["name"] not in ("stereo", "flow")
        or task["loss"] != "laplacian"
        or task.get("unit", 1) != 1
    ):
        return None
    criterion = next(name for name, scale in _SCALES.items() if scale == task["scale"])
    sharpness, saturation = task["sharpness"], task["saturation"]
    weighting = f"sigmoid_{sharpness:g}_{saturation:g}" if saturation else f"beta{sharpness:g}"
    return {
        "task": task["name"],
        "crop": list(task["image_size"]),
        "criterion": f"{criterion}()",
        "tile_conf_mode": f"conf_exp{weighting}",
        "croco_args": croco_args,
    }


def stereoflow_head(tensors: Arrays) -> dict[str, Any]:
    widths = [len(tensors[f"{_DPT}act_{n}_postprocess.0.weight"]) for n in (1, 2, 3, 4)]
    features, last = (
        len(tensors[f"{_DPT}{name}.weight"]) for name in ("scratch.layer1_rn", "head.2")
    )
    return {"kind": "dpt", "widths": widths, "features": features, "last": last}


def is_official_head(model: Mapping[str, Any]) -> bool:
    """Whether the official head can be this model's, given the channels that its tensors have."""
    head, decoder = model["head"], model["decoder"]
    depths = model["encoder"]["depth"], decoder["depth"] if decoder else 0
    usual = dpt.default_taps(*depths)
    return (
        (head["kind"], model["patch_size"]) == ("dpt", 16)
        and tuple(head.get("taps") or usual) == usual
        and (depths[1] in (8, 12, 24) if decoder else depths[0] >= 4)
    )


def head_aliases(tensors: Arrays) -> Arrays:
    """The second names under which the official head registers some of its layers."""
    forms = {
        r"act_(\d)_postprocess": "act_postprocess.{}",
        r"scratch\.layer(\d)_rn": "scratch.layer_rn.{}",
    }
    return {
        _DPT + form.format(int(match[1]) - 1) + match[2]: tensor
        for name, tensor in tensors.items()
        for pattern, form in forms.items()
        if (match := re.fullmatch(rf"{re.escape(_DPT)}{pattern}(\..+)", name))
    }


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
    elif is_stereoflow(args := content.extras.get("args", {})):
        model["head"], task = (
            stereoflow_head(content.tensors),
            stereoflow_task(path, args) | task,
        )
    elif model["decoder"]:
        task = _OFFICIAL_TASK | ours.get("task", {}) | task
        task |= {
            "mask_ratio": kwargs["mask_ratio"],
            "target": "standardized" if standardized else "pixels",
        }
    return {"model": model, "task": task}


def _table(config: Mapping[str, Any]) -> name_tables.Table:
    return (name_tables.downstream if config["model"].get("head") else name_tables.croco)(
        grid_of(config)
    )


def read(
    path: Path, content: TensorFile, given: Mapping[str, Any], fallback: Mapping[str, Any]
) -> SavedModel:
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
        kwargs = resolve_kwargs(path, tensors, extras, given, fallback)
        config = _config(path, kwargs, content, standardized)
        repeated = {
            *head_aliases(tensors),
            *[_DECODER_TABLE] * (not config["model"]["decoder"]),
        }
        distinct = {name: tensor for name, tensor in tensors.items() if name not in repeated}
        variables, unplaced = name_tables.from_torch(distinct, _table(config))
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: its settings and tensors make no CroCo model ({error})"
        ) from error
    return SavedModel(
        config, variables, None, tuple(unplaced), extras.get(OURS, {}).get("trained_on")
    )


def has_official_class(config: Mapping[str, Any]) -> bool:
    """Whether the official code has a class that can be this model."""
    model = config["model"]
    decoder, head = model["decoder"], model.get("head")
    if model["encoder"].get("family") not in (None, "croco") or (
        decoder and decoder["kind"] != "cross"
    ):
        return False
    return is_official_head(model) if head else bool(decoder)


def to_tensor_file(saved: SavedModel) -> TensorFile:
    model, task = saved.config["model"], saved.config["task"]
    height, width = task["image_size"]
    kwargs = model_kwargs(model) | {
        "img_size": height if height == width else (height, width),
        "mask_ratio": task.get("mask_ratio", DEFAULTS["mask_ratio"]),
    }
    ours = {
        "format": EXPORT_FORMAT,
        "encoder": model["encoder"].get("family") or "croco",
        "decoder": model["decoder"] and model["decoder"]["kind"],
        "task": task,
    } | ({"trained_on": saved.trained_on} if saved.trained_on else {})
    tensors, extras = name_tables.to_torch(saved.variables, _table(saved.config)), {}
    if head := model.get("head"):
        ours["head"] = head
        if has_official_class(saved.config) and (args := stereoflow_args(task, kwargs)):
            extras["args"] = args
        if head["kind"] == "dpt" and not model["decoder"] and "enc_pos_embed" in tensors:
            # The official class for one view has this table too, and never reads it.
            unread: Any = DEFAULTS["dec_embed_dim"]
            tensors[_DECODER_TABLE] = np.zeros((len(tensors["enc_pos_embed"]), unread), np.float32)
    tensors |= head_aliases(tensors)
    return TensorFile(tensors, {"croco_kwargs": kwargs, OURS: ours, **extras})
