"""The export of a model for PyTorch, with the names of the official code or of timm."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from croco_jax import plugins, tasks
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.inference.model import OpenedModel, open_model
from croco_jax.models.compute import Compute
from croco_jax.models.decoder import Decoder
from croco_jax.models.encoder import Encoder
from croco_jax.tasks.architecture import Architecture
from croco_jax.utils import files
from croco_jax.weights import (
    checkpoints,
    croco,
    dust3r,
    encoders,
    model_files,
    monodepth,
    name_tables,
    plugin_files,
    tensor_files,
)
from croco_jax.weights.checkpoints import EXPORT_FORMAT, EXPORT_KEY

_log = logging.getLogger(__name__)

# `EXPORT_KEY` in the header of a .safetensors file, and after its length in a pickle.
_STORED_KEY = re.compile(rb'"croco_jax(_crc32)?":"|X\x09\0\0\0croco_jax')


def export(
    model: str, out: Path, layout: str, settings: Mapping[str, Any], overwrite: bool
) -> None:
    """Writes a model for PyTorch.

    Args:
        model: Anything that `croco_jax.load` takes.
        out: A `.pth` or `.safetensors` file or, for a pointmap model or the ResNets of Depth
            Hints, a folder.
        layout: "croco" for the official names, or "timm" for the encoder alone.
        settings: What the model's file does not say, as for `croco_jax.load`.
        overwrite: Whether to replace any file at `out`. An earlier export is always replaced,
            unless it is `model` itself.
    """
    if not out.suffix and layout == "croco":
        opened = open_model(model, settings, Compute())
        if dust3r.is_pointmap(opened.saved.variables):
            _to_hub_folder(opened, model, out, overwrite)
        else:
            _to_depth_hints_folder(opened, model, out)
        return
    _check_replaceable(out, model, overwrite)
    convert = {"croco": _for_croco, "timm": _for_timm}[layout]
    tensor_files.write(out, convert(open_model(model, settings, Compute())))


def _check_replaceable(out: Path, model: str, overwrite: bool) -> None:
    """Refuses to write the file `out` over `model` or a file of the user's, unless `overwrite`."""
    tensor_files.check_usable(out)
    if out.is_dir():
        raise InputError(f"{out}: is a folder")
    is_source = out.resolve() in (Path(model).resolve(), Path(model, encoders.WEIGHTS).resolve())
    if out.exists() and not overwrite and (is_source or not _is_an_export(out)):
        raise InputError(
            f"{out}: is the model itself, or no earlier export; --overwrite replaces it"
        )


def _for_croco(opened: OpenedModel) -> tensor_files.TensorFile:
    """Returns the whole model with the official code's tensor names."""
    if labels := tasks.plugin_labels(opened.saved.config):
        return _with_plugins(opened, labels)
    if monodepth.is_resnet(opened.saved.config):
        return monodepth.to_tensor_file(opened.saved)
    if dust3r.is_pointmap(opened.saved.variables):
        return _for_dust3r(opened)
    content, name = croco.to_tensor_file(opened.saved), opened.saved.config["task"].get("name")
    lacks_script_arguments = name in ("flow", "stereo") and "args" not in content.extras
    if lacks_script_arguments or not croco.has_official_class(opened.saved.config):
        _log.warning(
            "The official code cannot express this model, so run it with croco_jax.torch.load. "
            "docs/pytorch.md lists the tensors that have no official name"
        )
    return content


def _for_dust3r(opened: OpenedModel, aliases: bool = True) -> tensor_files.TensorFile:
    """Returns a pointmap model with the official tensor names, as `dust3r.to_tensor_file` does."""
    if obstacle := dust3r.official_obstacle(opened.saved.config["model"]):
        _log.warning(
            f"The official code cannot express this model: {obstacle}. Run it with "
            "croco_jax.torch.load"
        )
    return dust3r.to_tensor_file(opened.saved, aliases)


def _our_parts(opened: OpenedModel) -> set[str]:
    """Returns the top-level parts of a model with plug-ins that are what its config describes."""
    config, module = opened.saved.config, opened.module
    if dust3r.is_pointmap(opened.saved.variables):
        ours = {"encoder"}
    elif plugins.is_built_in(type(module)):
        parts = {part for tree in opened.saved.variables.values() for part in tree}
        fields = {part: getattr(module, part, None) for part in parts}  # None: made in a method.
        ours = {p for p, field in fields.items() if not field or plugins.is_built_in(type(field))}
        if monodepth.is_resnet(config):
            return ours
    else:
        ours = {"encoder", "decoder"}
    try:
        architecture, grid = Architecture.checked(config["model"], ""), croco.grid_of(config)
    except (InputError, KeyError, TypeError, ValueError):  # Its sections have a form of their own.
        return set()
    if getattr(module, "encoder", None) != architecture.make_encoder(grid, Compute()):
        return set()
    decoder = getattr(module, "decoder", None)
    if not (architecture.decoder and type(decoder) is Decoder and decoder.grid == grid):
        ours.discard("decoder")
    if not architecture.head and getattr(module, "head", None):
        ours.discard("head")
    return ours


def _with_plugins(opened: OpenedModel, labels: dict[str, str]) -> tensor_files.TensorFile:
    """Returns a model that needs the plug-ins `labels`, in the layout of `plugin_files`."""
    saved, ours = opened.saved._replace(plugins=labels), _our_parts(opened)
    own_parts = {part for tree in saved.variables.values() for part in tree} - ours
    # The config describes a plug-in's head, but no other part of a plug-in's.
    own_module = not plugins.is_built_in(type(opened.module)) or bool(own_parts - labels.keys())
    if own_parts:
        _log.warning(
            f"No PyTorch code here runs this model's {', '.join(sorted(own_parts))}, whose arrays "
            "keep Flax's names and layout. croco_jax.load runs it with its plug-in"
        )
    return plugin_files.to_tensor_file(
        saved, ours, None if own_module else type(opened.module).__name__
    )


def _for_timm(opened: OpenedModel) -> tensor_files.TensorFile:
    """Returns the encoder with the names and arguments of timm's `VisionTransformer`."""
    encoder = getattr(opened.module, "encoder", None)
    if monodepth.is_resnet(opened.saved.config):
        raise InputError("--format=timm: is for a ViT, and this encoder is a ResNet")
    if type(encoder) is not Encoder:
        raise InputError("--format=timm: is for our ViT, and this model's encoder is a plug-in's")
    if encoder.positions == "rope":
        raise InputError(
            "--format=timm: timm's VisionTransformer cannot express this encoder's RoPE"
        )
    kwargs = {
        "img_size": [cells * encoder.patch_size for cells in encoder.grid],
        "patch_size": encoder.patch_size,
        "embed_dim": encoder.width,
        "depth": encoder.depth,
        "num_heads": encoder.heads,
        "mlp_ratio": encoder.mlp_ratio,
        "init_values": 1.0 if encoder.layer_scale else None,
        "class_token": encoder.class_token,
        "no_embed_class": True,
        "global_pool": "token" if encoder.class_token else "avg",
        "fc_norm": False,
        "num_classes": 0,
    }
    collections = model_files.renormalized(opened.saved.variables, for_pointmaps=False).items()
    variables = {
        name: {"encoder": tree["encoder"]} for name, tree in collections if "encoder" in tree
    }
    metadata = {"format": EXPORT_FORMAT}
    return tensor_files.TensorFile(
        name_tables.to_torch(variables, name_tables.timm(encoder.grid)),
        {"timm_kwargs": kwargs, "norm_eps": encoder.norm_epsilon, EXPORT_KEY: metadata},
    )


def _to_hub_folder(opened: OpenedModel, model: str, out: Path, overwrite: bool) -> None:
    """Writes a pointmap model in Hugging Face's layout, which `from_pretrained` reads."""
    weights, config = out / encoders.WEIGHTS, out / encoders.CONFIG
    if tasks.plugin_labels(opened.saved.config):
        raise InputError(f"{out}: a plug-in's model needs a file ending in .pth or .safetensors")
    if out.is_file():
        raise InputError(
            f"{out}: is a file; give a folder, or a name ending in .pth or .safetensors"
        )
    if (out / checkpoints.FOLDER).is_dir() and config.exists():
        raise InputError(f"{out}: is a run, which needs its {config.name}; choose another --out")
    _check_replaceable(weights, model, overwrite)
    is_free = overwrite or not config.exists()
    if not (is_free or (weights.exists() and dust3r.is_hub_config(files.read_json(config)))):
        raise InputError(f"{config}: is of no earlier export; --overwrite replaces it")
    # The weights go first, since they show the folder to be an export.
    tensor_files.write(weights, _for_dust3r(opened, aliases=False))
    files.write_json(config, dust3r.hub_config(opened.saved.config))


def _to_depth_hints_folder(opened: OpenedModel, model: str, out: Path) -> None:
    """Writes a ResNet model in the official folder layout of Depth Hints."""
    config = opened.saved.config
    if not monodepth.is_resnet(config) or tasks.plugin_labels(config):
        raise InputError(f"{out}: a model's file must end in .pth or .safetensors")
    tensor_files.check_usable(out / "encoder.pth")
    if out.resolve() == Path(model).resolve():
        raise InputError(f"{out}: is the model itself")
    if config["model"]["resnet"]["width"] != 64 or config["task"].get("hint_loss") == "uncertain":
        _log.warning("The official code cannot express this model's widths")
    if (unit := config["task"].get("unit")) != 5.4:
        _log.warning(f"The official code multiplies depth by 5.4; this model needs {unit:.4g}")
    monodepth.write_folder(out, opened.saved)


def _is_an_export(path: Path) -> bool:
    """Tells whether `path` is an export, a damaged one, or empty."""
    try:
        return EXPORT_KEY in tensor_files.read(path).extras
    except DamagedFileError:
        with path.open("rb") as file:
            start = file.read(2**20)
        return not start or bool(_STORED_KEY.search(start))
    except InputError:
        return False
