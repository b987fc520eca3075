"""Reading and writing the official files of DUSt3R and MASt3R.

The arguments of the official constructor are text in a `.pth` file's `args.model`, and JSON in the
`config.json` of Hugging Face's layout. They extend those of `CroCoNet`, which `croco.py` resolves.
"""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError
from croco_jax.utils import files
from croco_jax.weights import croco, name_tables
from croco_jax.weights.checkpoints import EXPORT_FORMAT, EXPORT_KEY, SavedModel
from croco_jax.weights.name_tables import Arrays, NameMapping, Table, dense, renamed
from croco_jax.weights.tensor_files import TensorFile

_log = logging.getLogger(__name__)

_DUST3R, _MAST3R = "AsymmetricCroCo3DStereo", "AsymmetricMASt3R"
# How raw outputs become points and confidences. No other mode is computed here.
_POINT_MODES = {"depth_mode": ("exp", -math.inf, math.inf), "conf_mode": ("exp", 1, math.inf)}
_DESCRIPTOR_MODES = {"desc_mode": "norm", "two_confs": True, "desc_conf_mode": ("exp", 0, math.inf)}
# What the constructors take for an argument that is left out, where that matters.
_DEFAULTS = {"head_type": "linear", "output_mode": "pts3d"}
_DESCRIPTOR_DEFAULTS = {"two_confs": False, "desc_conf_mode": None}
# These arguments concern only training, and how a batch stores its portrait images.
_WITHOUT_EFFECT = ("freeze", "landscape_only")
_PATCH_EMBEDDINGS = ("PatchEmbedDust3R", "ManyAR_PatchEmbed")
_OFFICIAL_DPT = {"widths": [96, 192, 384, 768], "features": 256, "last": 128}
_SQUARE_SIDE = 224  # The official code crops photos to squares at this size only.
_METRIC_CRITERION = re.compile(r"""norm_mode\s*=\s*(['"]\?|False|None|''|"")""")

_HEADS, _FIRST_HEAD = "downstream_head", "downstream_head1."
_DESCRIPTOR_MLP = f"{_FIRST_HEAD}head_local_features"


def _pixel_shuffled(flax_name: str, torch_name: str, patch_size: int) -> list[NameMapping]:
    """Returns the mappings of a linear layer whose outputs are the pixels of a patch.

    Their order is (row, column, channel) here, and (channel, row, column) in the official code.
    """

    def reordered(array: Any, *groups: int) -> Any:
        leading = array.shape[:-1]
        return array.reshape(*leading, *groups).swapaxes(-1, -2).reshape(*leading, -1)

    layout = name_tables.ArrayLayout(
        lambda array: reordered(array, patch_size**2, -1).T,
        lambda tensor: reordered(tensor.T, -1, patch_size**2),
    )
    return [entry._replace(layout=layout) for entry in dense(flax_name, torch_name)]


def name_table(config: Mapping[str, Any]) -> Table:
    """Returns the name table of the pointmap model that a config's `model` and `task` describe."""
    patch_size, body = config["model"]["patch_size"], name_tables.croco(croco.grid_of(config))
    blocks = [entry for entry in body if "decoder/block_" in entry.flax_name]
    dpt = [entry.numbered(str(n)) for entry in name_tables.dpt() for n in (1, 2, 3, 4)]
    for n in (1, 2, 3, 4):  # Of the two names that CroCo has for these, DUSt3R keeps the other.
        dpt = renamed(dpt, torch=(f"act_{n}_postprocess", f"act_postprocess.{n - 1}"))
    head = [
        *_pixel_shuffled("head/patches", f"{_FIRST_HEAD}proj", patch_size),
        *renamed(list(dict.fromkeys(dpt)), torch=("head.dpt.", f"{_FIRST_HEAD}dpt.")),
        *dense("descriptor_head/mlp/up", f"{_DESCRIPTOR_MLP}.fc1"),
        *_pixel_shuffled("descriptor_head/mlp/down", f"{_DESCRIPTOR_MLP}.fc2", patch_size),
    ]
    return [
        *renamed(body, flax=("params/decoder/mask_token", "fixed/decoder/spare_mask_token")),
        *renamed(blocks, flax=("/block_", "/second_block_"), torch=("dec_blocks", "dec_blocks2")),
        *head,
        *renamed(head, flax=("/", "/second_"), torch=("head1", "head2")),
    ]


def is_pointmap(variables: Mapping[str, Any]) -> bool:
    """Tells whether `variables` are those of a pointmap network, whichever task has trained it."""
    return "second_block_0" in variables.get("params", {}).get("decoder", {})


def _has_heads(tensors: Arrays) -> bool:
    return any(name.startswith(_FIRST_HEAD) for name in tensors)


def recognizes(content: TensorFile) -> bool:
    """Tells whether `content` is that of DUSt3R, MASt3R or a model derived from them."""
    return _has_heads(content.tensors) or "dec_blocks2.0.attn.qkv.weight" in content.tensors


def is_hub_config(config: Any) -> bool:
    """Tells whether the content of a `config.json` is DUSt3R's or MASt3R's, or an export's."""
    return isinstance(config, dict) and bool(config.keys() & {*_DEFAULTS, EXPORT_KEY})


def _complete(tensors: Arrays) -> None:
    """Renames and adds tensors in place, as loading them into the official classes does."""
    for name in list(tensors):
        # These have two names. A file has either or both, and this one is loaded last.
        if match := re.fullmatch(rf"({_HEADS}\d\.dpt\.scratch\.layer)_rn\.(\d)\.weight", name):
            tensors[f"{match[1]}{int(match[2]) + 1}_rn.weight"] = tensors.pop(name)
    if not any(name.startswith("dec_blocks2.") for name in tensors):
        first = [name for name in tensors if name.startswith("dec_blocks.")]
        tensors |= {name.replace("dec_blocks", "dec_blocks2"): tensors[name] for name in first}


def _head_sections(tensors: Arrays, patch_size: int) -> dict[str, Any]:
    """Returns the `head` and any `descriptors` of a config's `model`, from the tensors' shapes."""

    def channels(layer: str) -> int:
        return len(tensors[f"{_FIRST_HEAD}dpt.{layer}.weight"])

    if f"{_FIRST_HEAD}proj.weight" in tensors:
        return {"head": {"kind": "linear"}}
    sections: dict[str, Any] = {
        "head": {
            "kind": "dpt",
            "widths": [channels(f"act_postprocess.{n}.0") for n in range(4)],
            "features": channels("scratch.layer1_rn"),
            "last": channels("head.2"),
        }
    }
    if f"{_DESCRIPTOR_MLP}.fc1.weight" in tensors:
        hidden, inputs = tensors[f"{_DESCRIPTOR_MLP}.fc1.weight"].shape
        size = len(tensors[f"{_DESCRIPTOR_MLP}.fc2.weight"]) // patch_size**2 - 1
        sections["descriptors"] = {"size": size, "mlp_ratio": hidden / inputs}
    return sections


def _head_kwargs(model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments for the heads of a config's `model` section."""
    if descriptors := model.get("descriptors"):
        names = {
            "head_type": "catmlp+dpt",
            "output_mode": f"pts3d+desc{descriptors.get('size', 24)}",
        }
        return names | _POINT_MODES | _DESCRIPTOR_MODES
    return {"head_type": model["head"]["kind"], "output_mode": "pts3d"} | _POINT_MODES


def _stated_call(
    path: Path, args: Mapping[str, Any], hub_config: Mapping[str, Any] | None
) -> tuple[str | None, dict[str, Any] | None]:
    """Returns the class and the arguments that a file states, each None if it does not."""
    if isinstance(text := args.get("model"), str):
        keywords = croco.parse_call(path, text, (_DUST3R, _MAST3R))
        return text.partition("(")[0].strip(), keywords
    if hub_config is None:
        return None, None
    return None, {k: tuple(v) if isinstance(v, list) else v for k, v in hub_config.items()}


def _unsupported(name: str | None, stated: Mapping[str, Any]) -> str | None:
    """Says what is not computed here about the class `name` with the `stated` arguments."""
    if name not in (None, _DUST3R, _MAST3R):
        return f"its class {name} is not supported, only {_DUST3R} and {_MAST3R}"
    values = _DEFAULTS | dict(stated)
    choices: dict[str, tuple] = {
        "head_type": ("linear", "dpt", "catmlp+dpt"),
        "patch_embed_cls": _PATCH_EMBEDDINGS,
        **{key: (value,) for key, value in _POINT_MODES.items()},
    }
    if values["head_type"] == "catmlp+dpt":
        values = _DESCRIPTOR_DEFAULTS | values
        choices |= {key: (value,) for key, value in _DESCRIPTOR_MODES.items()}
    for key, supported in choices.items():
        if key in values and values[key] not in supported:
            return (
                f"{key}={values[key]!r} is not supported, only {' or '.join(map(repr, supported))}"
            )
    if unknown := values.keys() - {*croco.DEFAULTS, *_DEFAULTS, *_WITHOUT_EFFECT, *choices}:
        return f"its setting {min(unknown)} is not supported"
    return None


def _image_size(img_size: Any, patch_size: int) -> list[int]:
    """Returns `task.image_size` for the constructor's `img_size`, which often is a bound."""
    height, width = (img_size, img_size) if isinstance(img_size, int) else img_size
    if height == width != _SQUARE_SIDE:  # The 512 models say (512, 512), and see at most 384 rows.
        height = max(1, 3 * width // 4 // patch_size) * patch_size
    return [height, width]


def _official_config(
    path: Path,
    content: TensorFile,
    hub_config: Mapping[str, Any] | None,
    given: Mapping[str, Any],
    fallback: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Returns the config of a file that is not our export. The arguments are those of `read`."""
    tensors, args = content.tensors, content.extras.get("args", {})
    name, stated = _stated_call(path, args, hub_config)
    problem = None if stated is None else _unsupported(name, stated)
    if not (problem or _has_heads(tensors)):
        problem = "has neither DUSt3R's heads nor MASt3R's"
    if problem and fallback is None:
        raise InputError(
            f"{path}: {problem}. --config.init_from can still train from its encoder and decoders"
        )
    if stated is None and fallback is None and "img_size" not in given:
        raise InputError(
            f"{path}: does not say its img_size. Give --img_size=512 or --img_size=224, or the "
            "same as a keyword of croco_jax.load"
        )
    body = {} if stated is None else {k: v for k, v in stated.items() if k in croco.DEFAULTS}
    kwargs = croco.resolve_kwargs(
        path,
        tensors,
        {} if stated is None else {"croco_kwargs": body},
        given,
        {"pos_embed": "RoPE100", **(fallback or {})},  # The official classes run only with RoPE.
    )
    model = croco.model_section(path, kwargs, {})
    task = {"image_size": _image_size(kwargs["img_size"], kwargs["patch_size"])}
    if problem:
        _log.warning(f"{path}: {problem}, so only its encoder and decoders are used")
        return {"model": model, "task": task}

    model |= _head_sections(tensors, kwargs["patch_size"])
    for key in _DEFAULTS if stated else ():
        if (says := (_DEFAULTS | (stated or {}))[key]) != (has := _head_kwargs(model)[key]):
            raise InputError(f"{path}: says {key}={says!r}, but its tensors have {has!r}")
    # A training checkpoint states its loss. Of the released models, only MASt3R is metric.
    criterion = args.get("train_criterion")
    metric = _METRIC_CRITERION.search(criterion) if criterion else "descriptors" in model
    return {"model": model, "task": {"name": "pointmap", **task, "metric": bool(metric)}}


def variables_of(tensors: Arrays, config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Converts the state dict of the model `config` to variables, and names what has no place.

    The converted tensors are taken out of `tensors`, so that a model is in memory only once.
    """
    _complete(tensors)
    table = name_table(config)
    if not config["model"].get("head"):
        table = [entry for entry in table if not entry.torch_names[0].startswith(_HEADS)]
    return name_tables.take_from_torch(tensors, table), list(tensors)


def read(
    path: Path,
    content: TensorFile,
    hub_config: Mapping[str, Any] | None,
    given: Mapping[str, Any],
    fallback: Mapping[str, Any] | None,
) -> SavedModel:
    """Converts the content of an official or exported file to a model, and uses up its tensors.

    Args:
        path: The file, for messages.
        content: Its tensors and metadata.
        hub_config: The content of the `config.json` beside it, if it has one.
        given: The user's arguments of `CroCoNet`, for what the file does not state.
        fallback: For a warm start, the arguments to use where nothing else determines one. Heads
            that are not supported are then left out. None refuses them.
    """
    try:
        _complete(content.tensors)
        if metadata := content.extras.get(EXPORT_KEY, {}):
            files.check_format(path, metadata, EXPORT_FORMAT)
            if given:
                raise InputError(
                    f"{path}: states its whole architecture; {min(given)} cannot be given"
                )
            config = {"model": dict(metadata["model"]), "task": dict(metadata["task"])}
        else:
            config = _official_config(path, content, hub_config, given, fallback)
        variables, unplaced = variables_of(content.tensors, config)
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: its settings and tensors make no DUSt3R or MASt3R model ({error!r})"
        ) from error
    return SavedModel(config, variables, None, tuple(unplaced), metadata.get("trained_on"))


def official_obstacle(model: Mapping[str, Any]) -> str | None:
    """Says why the official classes cannot build a config's `model` section, or returns None."""
    head, descriptors, depth = model["head"], model.get("descriptors"), model["decoder"]["depth"]
    if model["encoder"].get("family") not in (None, "croco") or model["positions"] != "rope":
        return "the official encoder is always CroCo's, with RoPE"
    if descriptors and (head["kind"] != "dpt" or descriptors.get("mlp_ratio", 4) != 4):
        return "MASt3R has descriptors only beside a DPT head, and with mlp_ratio=4"
    if head["kind"] != "dpt":
        return None
    if model["patch_size"] != 16 or depth < 10:
        return "the official DPT head needs patch_size=16 and at least 10 decoder blocks"
    widths = list(head.get("widths", _OFFICIAL_DPT["widths"]))
    ours = {"widths": widths, "features": head.get("features", 256), "last": head.get("last", 32)}
    taps = 0, depth // 2, depth * 3 // 4, depth
    if ours != _OFFICIAL_DPT or tuple(head.get("taps") or taps) != taps:
        sizes = ", ".join(f"{key}={value}" for key, value in _OFFICIAL_DPT.items())
        return f"the official DPT head always has {sizes} and taps={list(taps)}"
    return None


def _official_kwargs(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments with which the official constructor builds the model `config`."""
    long_side = max(config["task"]["image_size"])
    return {
        **croco.model_kwargs(config["model"]),
        **_head_kwargs(config["model"]),
        "img_size": (long_side, long_side),
        "patch_embed_cls": _PATCH_EMBEDDINGS[0],
        "landscape_only": False,
    }


def hub_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `config.json` of the model `config`, for Hugging Face's layout."""
    # The official constructor fails on our key, and so cannot run such a model wrongly.
    is_ours_only = official_obstacle(config["model"])
    return {EXPORT_KEY: {"format": EXPORT_FORMAT}} if is_ours_only else _official_kwargs(config)


def to_tensor_file(saved: SavedModel, aliases: bool = True) -> TensorFile:
    """Converts a pointmap model to the official layout, with the metadata that `read` needs.

    Args:
        saved: The model.
        aliases: Whether a tensor that has two names is stored under both, as in a state dict, or
            under one, as in Hugging Face's layout.
    """
    model, extras = saved.config["model"], croco.export_extras(saved)
    extras[EXPORT_KEY]["model"] = model
    # The official loader ignores tensors that it lacks a place for, but fails without `args`.
    if not official_obstacle(model):
        keywords = ", ".join(f"{k}={v!r}" for k, v in _official_kwargs(saved.config).items())
        extras["args"] = {
            "model": f"{_MAST3R if model.get('descriptors') else _DUST3R}({keywords})"
        }
    tensors = name_tables.to_torch(saved.variables, name_table(saved.config))
    for name in list(tensors) if aliases else ():
        if match := re.fullmatch(r"(.+\.scratch\.layer)(\d)_rn\.weight", name):
            tensors[f"{match[1]}_rn.{int(match[2]) - 1}.weight"] = tensors[name]
    return TensorFile(tensors, extras)
