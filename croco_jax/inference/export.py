"""The export of a model for PyTorch, with the names of the official code or of timm."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from croco_jax.errors import DamagedFileError, InputError
from croco_jax.inference.model import OpenedModel, open_model
from croco_jax.models.compute import Compute
from croco_jax.weights import croco, monodepth, name_tables, tensor_files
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
        out: A `.pth` or `.safetensors` file or, for the ResNets of Depth Hints, a folder.
        layout: "croco" for the official names, or "timm" for the encoder alone.
        settings: What the model's file does not say, as for `croco_jax.load`.
        overwrite: Whether to replace any file at `out`. An earlier export is always replaced,
            unless it is `model` itself.
    """
    if not out.suffix and layout == "croco":
        _to_folder(open_model(model, settings, Compute()), model, out)
        return
    tensor_files.check_usable(out)
    if out.is_dir():
        raise InputError(f"{out}: is a folder")
    is_source = out.resolve() == Path(model).resolve()
    if out.exists() and not overwrite and (is_source or not _is_an_export(out)):
        raise InputError(
            f"{out}: is the model itself, or no earlier export; --overwrite replaces it"
        )
    convert = {"croco": _for_croco, "timm": _for_timm}[layout]
    tensor_files.write(out, convert(open_model(model, settings, Compute())))


def _for_croco(opened: OpenedModel) -> tensor_files.TensorFile:
    """Returns the whole model with the official code's tensor names."""
    if monodepth.is_resnet(opened.saved.config):
        return monodepth.to_tensor_file(opened.saved)
    content, name = croco.to_tensor_file(opened.saved), opened.saved.config["task"].get("name")
    lacks_script_arguments = name in ("flow", "stereo") and "args" not in content.extras
    if lacks_script_arguments or not croco.has_official_class(opened.saved.config):
        _log.warning(
            "The official code cannot express this model, so run it with croco_jax.torch.load. "
            "docs/pytorch.md lists the tensors that have no official name"
        )
    return content


def _for_timm(opened: OpenedModel) -> tensor_files.TensorFile:
    """Returns the encoder with the names and arguments of timm's `VisionTransformer`."""
    encoder = opened.module.encoder
    if monodepth.is_resnet(opened.saved.config):
        raise InputError("--format=timm: is for a ViT, and this encoder is a ResNet")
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
    collections = opened.saved.variables.items()
    variables = {
        name: {"encoder": tree["encoder"]} for name, tree in collections if "encoder" in tree
    }
    metadata = {"format": EXPORT_FORMAT}
    return tensor_files.TensorFile(
        name_tables.to_torch(variables, name_tables.timm(encoder.grid)),
        {"timm_kwargs": kwargs, "norm_eps": encoder.norm_epsilon, EXPORT_KEY: metadata},
    )


def _to_folder(opened: OpenedModel, model: str, out: Path) -> None:
    """Writes a ResNet model in the official folder layout of Depth Hints."""
    config = opened.saved.config
    if not monodepth.is_resnet(config):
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
