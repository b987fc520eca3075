"""Reading and writing the official PyTorch files of CroCo, CroCo-Stereo and CroCo-Flow.

A file holds a state dict and may state the arguments of the official constructor, `CroCoNet`. What
it does not state is inferred from the tensors' shapes, or given by the user. The stereo and flow
files also have a DPT head, and the training script's `args`.
"""

import ast
import contextlib
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.models import dpt
from croco_jax.utils import files
from croco_jax.weights import name_tables
from croco_jax.weights.checkpoints import EXPORT_FORMAT, EXPORT_KEY, SavedModel
from croco_jax.weights.name_tables import Arrays
from croco_jax.weights.tensor_files import TensorFile

# The arguments of `CroCoNet` that are supported, with its defaults.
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
# The attention heads of the released models, by width and depth. Shapes do not reveal them.
_RELEASED_HEAD_COUNTS = {
    "enc": {(768, 12): 12, (1024, 24): 16},
    "dec": {(512, 8): 16, (768, 12): 12},
}
# The keys of an encoder's or decoder's config, and the suffixes of `CroCoNet`'s arguments for them.
_STACK_KWARGS = {"width": "embed_dim", "depth": "depth", "heads": "num_heads"}
# The task settings that go with official pre-trained weights.
_OFFICIAL_TASK = {
    "name": "completion",
    "crop_ratio": 224 / 256,
    "color_jitter": 0.4,
    "swap_views": False,
    "flip": False,
    "recolor": False,
}
_DECODER_TABLE = "dec_pos_embed"
_INFINITY = re.compile(r"""float\(['"]inf['"]\)|(?<![\w'"])inf\b""")  # In a constructor call.

_DPT_PREFIX = "head.dpt."
_SCALE_OF_CRITERION = {
    "LaplacianLoss": "unbounded",
    "LaplacianLossBounded": "bounded",
    "LaplacianLossBounded2": "log_bounded",
}
_TILE_CONF_MODE = re.compile(r"conf_exp(?:beta([\d.]+)|sigmoid_([\d.]+)_([\d.]+))")


def parse_call(path: Path, text: str, classes: Collection[str] = ("CroCoNet",)) -> dict[str, Any]:
    """Returns the keywords of a call such as "CroCoNet(enc_depth=24)", without running it.

    Args:
        path: The file, for messages.
        text: The call. Its values must be literals, or `inf`.
        classes: The classes of which all keywords are read. Of any other, only `CroCoNet`'s are.
    """
    call: Any = None
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        call = ast.parse(_INFINITY.sub("1e999", text[:10_000].strip()), mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
        raise InputError(f"{path}: its args.model is not a call with keywords: {text[:200]!r}")
    keywords = {}
    for keyword in call.keywords:
        if call.func.id in classes or keyword.arg in (*DEFAULTS, "norm_layer", None):
            try:
                keywords[str(keyword.arg)] = ast.literal_eval(keyword.value)
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path}: {keyword.arg} in its args.model is not a plain value, and text from "
                    "a file is never run"
                ) from error
    return keywords


def _stated_kwargs(path: Path, extras: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the arguments of `CroCoNet` that a file states, or None if it states none."""
    args = extras.get("args")
    if isinstance(extras.get("croco_kwargs"), Mapping):
        return dict(extras["croco_kwargs"])
    if isinstance(args, Mapping) and isinstance(args.get("croco_args"), Mapping):
        return dict(args["croco_args"])
    if isinstance(args, Mapping) and isinstance(args.get("model"), str):
        return parse_call(path, args["model"])
    return None


def _kwargs_from_shapes(tensors: Arrays) -> dict[str, Any]:
    """Returns the arguments of `CroCoNet` that the tensors' names and shapes determine."""

    def depth(stack: str) -> int:
        return sum(bool(re.fullmatch(rf"{stack}_blocks\.\d+\.norm1\.weight", n)) for n in tensors)

    width, _, patch_size, _ = tensors["patch_embed.proj.weight"].shape
    kwargs: dict[str, Any] = {
        "patch_size": patch_size,
        "enc_embed_dim": width,
        "enc_depth": depth("enc"),
    }
    if "decoder_embed.weight" in tensors:
        kwargs |= {"dec_embed_dim": len(tensors["decoder_embed.weight"]), "dec_depth": depth("dec")}
    if "dec_blocks.0.cross_attn.projq.weight" in tensors:
        kwargs["norm_im2_in_dec"] = "dec_blocks.0.norm_y.weight" in tensors
    if "enc_pos_embed" in tensors or "dec_pos_embed" in tensors:
        kwargs["pos_embed"] = "cosine"
    return kwargs


def _assumed_kwargs(tensors: Arrays, from_shapes: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `CroCoNet` that are safe to assume if a file states none."""
    hidden = len(tensors["enc_blocks.0.mlp.fc1.weight"])
    assumed = {
        "mask_ratio": 0.9,
        "norm_im2_in_dec": True,
        "mlp_ratio": hidden / from_shapes["enc_embed_dim"],
    }
    if "enc_pos_embed" not in tensors:
        assumed["img_size"] = 14 * from_shapes["patch_size"]
    elif (side := math.isqrt(len(tensors["enc_pos_embed"]))) ** 2 == len(tensors["enc_pos_embed"]):
        assumed["img_size"] = side * from_shapes["patch_size"]
    if "dec_depth" not in from_shapes:  # An encoder alone.
        assumed |= {key: value for key, value in DEFAULTS.items() if key.startswith("dec_")}
    for stack, released in _RELEASED_HEAD_COUNTS.items():
        size = from_shapes.get(f"{stack}_embed_dim", 0), from_shapes.get(f"{stack}_depth", 0)
        if size in released:
            assumed[f"{stack}_num_heads"] = released[size]
    return assumed


def resolve_kwargs(
    path: Path,
    tensors: Arrays,
    extras: Mapping[str, Any],
    given: Mapping[str, Any],
    fallback: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns a value for every argument in `DEFAULTS`, or raises if one cannot be determined.

    Args:
        path: The file, for messages.
        tensors: Its state dict.
        extras: What it holds beside the state dict.
        given: The user's arguments. They must agree with the file, except `mask_ratio` and
            `img_size`.
        fallback: The arguments to use where nothing else determines one.
    """
    stated, from_shapes = _stated_kwargs(path, extras), _kwargs_from_shapes(tensors)
    for whose, values in (("the file's", stated or {}), ("the", given)):
        if unknown := values.keys() - DEFAULTS.keys():
            raise InputError(
                f"{path}: {whose} setting {min(map(str, unknown))} is not supported; "
                f"these are: {', '.join(DEFAULTS)}"
            )
    declared = {} if stated is None else DEFAULTS | stated
    for key, value in from_shapes.items():
        if declared.get(key, value) != value:
            raise InputError(
                f"{path}: says {key}={declared[key]!r}, but its tensors have {value!r}"
            )
    known = declared | from_shapes
    for key, value in given.items():
        # These two change how the weights are used, not what they mean.
        if key not in ("mask_ratio", "img_size") and known.get(key, value) != value:
            raise InputError(f"{path}: has {key}={known[key]!r}, not {value!r}")
    kwargs = {**fallback, **_assumed_kwargs(tensors, from_shapes), **known, **given}
    if missing := [key for key in DEFAULTS if key not in kwargs]:
        examples = [f"{key}={'RoPE100' if key == 'pos_embed' else 'N'}" for key in missing]
        raise InputError(
            f"{path}: does not say its {' or '.join(missing)}. Give --{' --'.join(examples)}, or "
            "the same as keywords of croco_jax.load"
        )
    return kwargs


def is_stereoflow(args: Any) -> bool:
    """Tells whether a file's `args` are those of the official stereo and flow training script."""
    return isinstance(args, Mapping) and args.get("task") in ("stereo", "flow")


def stereoflow_task(path: Path, args: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the official `args` in the file `path` to the `task` section of a config."""
    criterion = str(args["criterion"]).partition("(")[0].strip()
    weighting = _TILE_CONF_MODE.fullmatch(str(args["tile_conf_mode"]))
    if criterion not in (*_SCALE_OF_CRITERION, "L1Loss") or not weighting:
        raise InputError(
            f"{path}: its criterion {criterion!r} or its tile_conf_mode "
            f"{args['tile_conf_mode']!r} is none of the official ones"
        )
    return {
        "name": args["task"],
        "loss": "laplacian" if criterion in _SCALE_OF_CRITERION else "l1",
        "scale": _SCALE_OF_CRITERION.get(criterion, "unbounded"),
        "sharpness": float(weighting[1] or weighting[2]),
        "saturation": weighting[3] and float(weighting[3]),
    }


def stereoflow_args(task: Mapping[str, Any], croco_args: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the official `args` for a `task` section and the `CroCoNet` arguments `croco_args`.

    The result is None for a task that the official test script would run wrongly.
    """
    if (
        task["name"] not in ("stereo", "flow")
        or task["loss"] != "laplacian"
        or task.get("unit", 1) != 1
    ):
        return None
    criterion = next(name for name, scale in _SCALE_OF_CRITERION.items() if scale == task["scale"])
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
    """Returns the `model.head` section for the official DPT head in the state dict `tensors`."""
    widths = [len(tensors[f"{_DPT_PREFIX}act_{n}_postprocess.0.weight"]) for n in (1, 2, 3, 4)]
    features, last = (
        len(tensors[f"{_DPT_PREFIX}{name}.weight"]) for name in ("scratch.layer1_rn", "head.2")
    )
    return {"kind": "dpt", "widths": widths, "features": features, "last": last}


def is_official_head(model: Mapping[str, Any]) -> bool:
    """Tells whether the official DPT head can express the head of a config's `model` section.

    The channel counts are not checked, because they are taken from the tensors.
    """
    head, decoder = model["head"], model["decoder"]
    depths = model["encoder"]["depth"], decoder["depth"] if decoder else 0
    default_taps = dpt.default_taps(*depths)
    return (
        (head["kind"], model["patch_size"]) == ("dpt", 16)
        and tuple(head.get("taps") or default_taps) == default_taps
        and (depths[1] in (8, 12, 24) if decoder else depths[0] >= 4)
    )


def head_aliases(tensors: Arrays) -> Arrays:
    """Returns the DPT tensors that the official head registers twice, under their second names."""
    forms = {
        r"act_(\d)_postprocess": "act_postprocess.{}",
        r"scratch\.layer(\d)_rn": "scratch.layer_rn.{}",
    }
    return {
        _DPT_PREFIX + form.format(int(match[1]) - 1) + match[2]: tensor
        for name, tensor in tensors.items()
        for pattern, form in forms.items()
        if (match := re.fullmatch(rf"{re.escape(_DPT_PREFIX)}{pattern}(\..+)", name))
    }


def grid_of(config: Mapping[str, Any]) -> tuple[int, int]:
    """Returns the rows and columns of patches at a config's image size."""
    (height, width), patch_size = config["task"]["image_size"], config["model"]["patch_size"]
    return height // patch_size, width // patch_size


def model_kwargs(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `CroCoNet` that a config's `model` section determines."""
    base = str(model["rope_base"]).removesuffix(".0")
    kwargs = {
        "patch_size": model["patch_size"],
        "mlp_ratio": model["mlp_ratio"],
        "pos_embed": f"RoPE{base}" if model["positions"] == "rope" else "cosine",
    }
    for prefix, stack in (("enc", model["encoder"]), ("dec", model["decoder"])):
        if stack:
            kwargs |= {f"{prefix}_{suffix}": stack[key] for key, suffix in _STACK_KWARGS.items()}
    if model["decoder"] and not model["decoder"].get("normalize_reference", True):
        kwargs["norm_im2_in_dec"] = False
    return kwargs


def model_section(
    path: Path, kwargs: Mapping[str, Any], metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a `model` section, without a head, for resolved `CroCoNet` arguments.

    Args:
        path: The file, for messages.
        kwargs: The result of `resolve_kwargs`.
        metadata: An export's own entry, which has the encoder's family and the decoder's kind.
    """
    rope = re.fullmatch(r"RoPE(\d[\d.e+]*)", str(kwargs["pos_embed"]))
    if not rope and kwargs["pos_embed"] != "cosine":
        raise InputError(
            f"{path}: pos_embed={kwargs['pos_embed']!r} is not 'cosine' or like 'RoPE100'"
        )
    encoder, decoder = (
        {key: kwargs[f"{prefix}_{suffix}"] for key, suffix in _STACK_KWARGS.items()}
        for prefix in ("enc", "dec")
    )
    decoder |= {
        "kind": metadata.get("decoder", "cross"),
        "normalize_reference": kwargs["norm_im2_in_dec"],
    }
    return {
        "patch_size": kwargs["patch_size"],
        "positions": "rope" if rope else "cosine",
        "rope_base": float(rope[1]) if rope else 100.0,
        "mlp_ratio": kwargs["mlp_ratio"],
        "encoder": encoder | {"family": metadata.get("encoder", "croco")},
        "decoder": decoder,
    }


def _make_config(
    path: Path, kwargs: dict[str, Any], content: TensorFile, standardized: bool
) -> dict[str, Any]:
    """Returns the `model` and `task` sections for a file and its resolved `CroCoNet` arguments."""
    metadata = content.extras.get(EXPORT_KEY, {"format": EXPORT_FORMAT})
    files.check_format(path, metadata, EXPORT_FORMAT)
    model = model_section(path, kwargs, metadata)
    if "decoder_embed.weight" not in content.tensors:
        model["decoder"] = None
    size = kwargs["img_size"]
    task = {"image_size": [size, size] if isinstance(size, int) else list(size)}
    if metadata.get("head"):
        model["head"], task = metadata["head"], metadata["task"] | task
    elif is_stereoflow(args := content.extras.get("args", {})):
        model["head"] = stereoflow_head(content.tensors)
        task = stereoflow_task(path, args) | task
    elif model["decoder"]:
        task = _OFFICIAL_TASK | metadata.get("task", {}) | task
        task |= {
            "mask_ratio": kwargs["mask_ratio"],
            "target": "standardized" if standardized else "pixels",
        }
    return {"model": model, "task": task}


def _name_table(config: Mapping[str, Any]) -> name_tables.Table:
    table = name_tables.downstream if config["model"].get("head") else name_tables.croco
    return table(grid_of(config))


def variables_of(tensors: Arrays, config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Converts the state dict of the model `config` to variables, and names what has no place."""
    ignored = set(head_aliases(tensors))
    if not config["model"]["decoder"]:
        ignored.add(_DECODER_TABLE)
    used = {name: tensor for name, tensor in tensors.items() if name not in ignored}
    return name_tables.from_torch(used, _name_table(config))


def read(
    path: Path, content: TensorFile, given: Mapping[str, Any], fallback: Mapping[str, Any]
) -> SavedModel:
    """Converts the content of an official or exported file to a model.

    Args:
        path: The file, for messages.
        content: Its tensors and metadata.
        given: The user's arguments of `CroCoNet`, and optionally `norm_pix_loss`.
        fallback: The arguments of `CroCoNet` to use where nothing else determines one.
    """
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
        if EXPORT_KEY in extras:
            stated = extras[EXPORT_KEY].get("task", {}).get("target") != "pixels"
        else:
            stated = extras.get("args", {}).get("norm_pix_loss", True)
        standardized = bool(given.pop("norm_pix_loss", stated))
        kwargs = resolve_kwargs(path, tensors, extras, given, fallback)
        config = _make_config(path, kwargs, content, standardized)
        variables, unplaced = variables_of(tensors, config)
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: its settings and tensors make no CroCo model ({error})"
        ) from error
    return SavedModel(
        config, variables, None, tuple(unplaced), extras.get(EXPORT_KEY, {}).get("trained_on")
    )


def has_official_class(config: Mapping[str, Any]) -> bool:
    """Tells whether the official code has a class that can load the model of `config`."""
    model = config["model"]
    decoder, head = model["decoder"], model.get("head")
    if model["encoder"].get("family") not in (None, "croco") or (
        decoder and decoder["kind"] != "cross"
    ):
        return False
    return is_official_head(model) if head else bool(decoder)


def export_extras(saved: SavedModel) -> dict[str, Any]:
    """Returns what every export of a ViT has beside its tensors: `croco_kwargs`, and our entry."""
    model, task = saved.config["model"], saved.config["task"]
    height, width = task["image_size"]
    kwargs = model_kwargs(model) | {
        "img_size": height if height == width else (height, width),
        "mask_ratio": task.get("mask_ratio", DEFAULTS["mask_ratio"]),
    }
    metadata = {
        "format": EXPORT_FORMAT,
        "encoder": model["encoder"].get("family") or "croco",
        "decoder": model["decoder"] and model["decoder"]["kind"],
        "task": task,
    }
    if saved.trained_on:
        metadata["trained_on"] = saved.trained_on
    if model.get("head"):
        metadata["head"] = model["head"]
    return {"croco_kwargs": kwargs, EXPORT_KEY: metadata}


def to_tensor_file(saved: SavedModel) -> TensorFile:
    """Converts a model to the official layout, with the metadata that `read` needs."""
    model, task, extras = saved.config["model"], saved.config["task"], export_extras(saved)
    tensors = name_tables.to_torch(saved.variables, _name_table(saved.config))
    if head := model.get("head"):
        kwargs = extras["croco_kwargs"]
        if has_official_class(saved.config) and (args := stereoflow_args(task, kwargs)):
            extras["args"] = args
        if head["kind"] == "dpt" and not model["decoder"] and "enc_pos_embed" in tensors:
            # The official class for one view has this table too, and never reads it.
            decoder_width: Any = DEFAULTS["dec_embed_dim"]
            tensors[_DECODER_TABLE] = np.zeros(
                (len(tensors["enc_pos_embed"]), decoder_width), np.float32
            )
    tensors |= head_aliases(tensors)
    return TensorFile(tensors, extras)
