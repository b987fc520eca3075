"""Building the module that an export describes, with its weights."""

import collections
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import exports, heads
from .exports import Export
from .models import IMAGENET_MEAN, IMAGENET_STD, Backbone, CroCo, Downstream, Monodepth
from .pointmap import DescriptorHead, PixelShuffleHead, Pointmap
from .transformer import Decoder, Encoder, LockstepDecoder

# How the encoders of other pre-training methods differ from CroCo's.
_FAMILIES: dict[str, dict[str, Any]] = {
    "croco": {},
    "mae": {"positions": "learned", "class_token": True, "norm_epsilon": 1e-12},
    "dinov2": {"positions": "learned", "class_token": True, "layer_scale": True},
}
# The settings that each kind of head takes.
_HEAD_KEYS = {
    "linear": (),
    "dpt": ("widths", "features", "last"),
    "convnext": ("width", "depth", "cells"),
    "pose": ("token_width", "hidden", "unit"),
    "probe": (),
}


def load(file: str | os.PathLike, *, drop_path: float = 0.0) -> nn.Module:
    """Returns the model in an exported file, on the CPU and in evaluation mode.

    It has an `encoder` and, where the model has them, a `decoder` and a `head`. Its `task` is the
    `task` section of its config, as a dict.

    Args:
        file: A `.pth` or `.safetensors` file, or a pointmap model's folder, that
            `croco-jax export` wrote.
        drop_path: The stochastic depth rate of the last blocks in training mode.

    Raises:
        ValueError: If the file is damaged, or holds a model that these modules cannot run.
    """
    path = Path(file).expanduser()
    export = exports.read(path)
    if "plugins" in export.metadata and not export.metadata.get("module"):
        raise ValueError(
            f"{path}: its task {export.metadata['task'].get('name')!r} has a Flax module of its "
            "own, which these modules lack. If that holds our encoder, load_backbone loads it"
        )
    if (head := export.metadata.get("head")) and head.get("kind") not in _HEAD_KEYS:
        raise ValueError(
            f"{path}: has the head {head.get('kind')!r}, which these modules lack; they have "
            f"{', '.join(_HEAD_KEYS)}. load_backbone loads the model without its head"
        )
    if _is_pointmap(export):
        export.state.pop("decoder.mask_token", None)  # The official class has it, unused.
        return _loaded(path, export, lambda: _pointmap(export, drop_path))
    return _loaded(path, export, lambda: _model(export, drop_path))


def load_backbone(file: str | os.PathLike, *, drop_path: float = 0.0) -> Backbone:
    """Returns the encoder and any two-view decoder of an export, to be given a new head.

    It takes images from `normalize`, even if it is a pointmap model's, of whose decoders it has the
    first. The arguments are those of `load`.
    """
    path = Path(file).expanduser()
    export = exports.read(path)
    # Only pre-training uses MAE's decoder, and no module here is a plug-in's.
    if export.metadata.get("decoder") == "single" or any(
        name.startswith("flax/params/decoder/") for name in export.state
    ):
        export.metadata["decoder"] = None
    export.state.pop("decoder.mask_token", None)
    kept = ("encoder.", "decoder.") if export.metadata.get("decoder") else ("encoder.",)
    state = {k: x for k, x in export.state.items() if k.startswith(kept) and "second_" not in k}
    own = export._replace(state=state)
    backbone = _loaded(path, own, lambda: Backbone(*_stacks(own, drop_path)))
    if _is_pointmap(export):
        _adapt_to_imagenet(backbone.encoder.embed)
    return backbone


def _is_pointmap(export: Export) -> bool:
    return any("second_block" in name for name in export.state)


@torch.no_grad()
def _adapt_to_imagenet(embed: Any) -> None:
    """Changes a patch embedding for images from -1 to 1, to give the same for `normalize`'s."""
    mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    embed.bias += (embed.weight * (2 * mean - 1)).sum((1, 2, 3))
    embed.weight *= 2 * std


def _loaded(path: Path, export: Export, build: Callable[[], nn.Module]) -> Any:
    """Returns the module that `build` makes, with all the weights of `export`."""
    try:
        with torch.device("meta"):  # No time or memory is spent on random weights.
            model = build()
        model.load_state_dict(export.state, assign=True)
        model.task = export.metadata["task"]
    except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"{path}: its settings and tensors make no model that these modules know; export it "
            f"again, or upgrade them ({type(error).__name__}: {error})"
        ) from error
    if not all(tensor.isfinite().all() for tensor in export.state.values()):
        raise ValueError(f"{path}: some of its weights are not finite")
    return model.eval()


def _model(export: Export, drop_path: float) -> nn.Module:
    encoder, decoder = _stacks(export, drop_path)
    if decoder is not None and "head.weight" in export.state:
        maps = len(export.state.get("maps.bias", ())) // encoder.patch_size**2
        return CroCo(encoder, decoder, maps)
    if not export.metadata.get("head"):
        return nn.Sequential(collections.OrderedDict(encoder=encoder))
    # A plug-in's task may have any name, so its export states the class.
    names = export.metadata["task"].get("name"), export.metadata.get("module")
    model = Monodepth if names[0] == "depth_hints" or names[1] == "Monodepth" else Downstream
    return model(encoder, decoder, _head(export, encoder, decoder))


def _pointmap(export: Export, drop_path: float) -> Pointmap:
    encoder, decoder = _stacks(export, drop_path)
    settings, descriptors = export.metadata["head"], export.metadata["model"].get("descriptors")
    depth, patch_size = len(decoder.blocks), encoder.patch_size

    def point_head() -> nn.Module:
        if settings["kind"] != "dpt":
            return PixelShuffleHead(decoder.width, 4, patch_size)
        widths = [encoder.width, *[decoder.width] * depth]
        taps = settings.get("taps") or (0, depth // 2, depth * 3 // 4, depth)
        options = {key: settings[key] for key in _HEAD_KEYS["dpt"] if key in settings}
        return heads.DptHead(widths, 4, taps, **options, crop_coarsest=True)

    def descriptor_head() -> nn.Module:
        channels = len(export.state["descriptor_head.mlp.down.bias"]) // patch_size**2
        width = encoder.width + decoder.width
        return DescriptorHead(width, channels, patch_size, descriptors.get("mlp_ratio", 4))

    descriptor_heads = None if descriptors is None else [descriptor_head(), descriptor_head()]
    return Pointmap(encoder, decoder, [point_head(), point_head()], descriptor_heads)


def _stacks(export: Export, drop_path: float) -> tuple[Encoder, Any]:
    """Returns the encoder, and a `Decoder`, a `LockstepDecoder` or None."""
    sizes, patch_size = export.sizes, export.sizes["patch_size"]
    size = sizes["img_size"]
    height, width = (size, size) if isinstance(size, int) else size
    common = {
        "grid": (height // patch_size, width // patch_size),
        "mlp_ratio": sizes["mlp_ratio"],
        "drop_path": drop_path,
    }
    if sizes["pos_embed"] != "cosine":
        common |= {"positions": "rope", "rope_base": float(sizes["pos_embed"].removeprefix("RoPE"))}
    encoder = Encoder(
        sizes["enc_embed_dim"],
        sizes["enc_depth"],
        sizes["enc_num_heads"],
        patch_size=patch_size,
        **common | _FAMILIES[export.metadata["encoder"]],
    )
    if not export.metadata["decoder"]:
        return encoder, None
    shape = encoder.width, sizes["dec_embed_dim"], sizes["dec_depth"], sizes["dec_num_heads"]
    common["normalize_reference"] = sizes.get("norm_im2_in_dec", True)
    if _is_pointmap(export):
        return encoder, LockstepDecoder(*shape, **common)
    masked = "decoder.mask_token" in export.state
    return encoder, Decoder(*shape, kind=export.metadata["decoder"], masked=masked, **common)


def _head(export: Export, encoder: Encoder, decoder: Decoder | None) -> nn.Module:
    """Returns the head. Its channels are read from its last layer, so any task will do."""
    settings = export.metadata["head"]
    kind, outputs = settings["kind"], len(export.state["head.out.bias"])
    options = {key: settings[key] for key in _HEAD_KEYS[kind] if key in settings}
    stacks = [encoder] if decoder is None else [encoder, decoder]
    widths = [stack.width for stack in stacks for _ in stack.blocks]
    if kind == "dpt":
        taps = settings.get("taps") or heads.default_taps(*(len(stack.blocks) for stack in stacks))
        return heads.DptHead(widths, outputs, taps, **options)
    if kind == "convnext":
        return heads.ConvNextHead(widths[-1], outputs, **options)
    if kind == "pose":
        return heads.PoseHead(widths[-1], encoder.grid[0] * encoder.grid[1], **options)
    if kind == "linear":
        return heads.LinearHead(widths[-1], outputs // encoder.patch_size**2, encoder.patch_size)
    return heads.ProbeHead(widths[-1], outputs)
