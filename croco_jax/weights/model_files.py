"""Reading a model from any source, and transferring its weights to another for a warm start.

`read_model` resolves the MODEL argument of the command line, and hands it to the reader of its
format. `transfer` copies the arrays that fit into a newly initialised model.
"""

import functools
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import traverse_util

from croco_jax.errors import InputError
from croco_jax.models import patches, positions, resampling
from croco_jax.utils import buckets, files
from croco_jax.weights import (
    checkpoints,
    croco,
    downloads,
    dust3r,
    encoders,
    monodepth,
    plugin_files,
    tensor_files,
)
from croco_jax.weights.checkpoints import EXPORT_KEY, SavedModel


def _read_file(
    path: Path,
    content: tensor_files.TensorFile,
    given: Mapping[str, Any],
    fallback: Mapping[str, Any] | None,
) -> SavedModel:
    if plugin_files.recognizes(content):
        return plugin_files.read(path, content, given)
    if dust3r.recognizes(content):
        return dust3r.read(path, content, _dust3r_config(path), given, fallback)
    if "encoder.encoder.conv1.weight" in content.tensors and EXPORT_KEY in content.extras:
        return monodepth.read_file(path, content)
    if "encoder.conv1.weight" in content.tensors or "decoder.0.conv.conv.weight" in content.tensors:
        raise InputError(f"{path}: is a part of a Depth Hints model; give its folder")
    if encoders.is_dinov2(content.tensors):
        return encoders.read_dinov2(path, content.tensors)
    return croco.read(path, content, given, fallback or {})


def _dust3r_config(weights: Path) -> dict[str, Any] | None:
    """Returns the pointmap model's `config.json` beside `weights`, or None if there is none."""
    path = weights.parent / encoders.CONFIG
    config = files.read_json(path) if weights.name == encoders.WEIGHTS and path.exists() else None
    return config if dust3r.is_hub_config(config) else None


def _read_hub_layout(config: Path, weights: Path, fallback: Mapping[str, Any] | None) -> SavedModel:
    """Reads a model from its `config.json` and `model.safetensors`."""
    if dust3r.is_hub_config(stated := files.read_json(config)):
        return dust3r.read(weights, tensor_files.read(weights), stated, {}, fallback)
    return encoders.read_huggingface(config, weights)


def needs_torch(model: str) -> bool:
    """Tells whether reading `model`, a path or a released name, needs PyTorch."""
    released = downloads.is_released_file(model) and not Path(model).exists()
    return released or model.lower().endswith(tensor_files.PICKLES)


def require_extras(model: str) -> None:
    """Raises now if reading `model` later would fail for lack of an optional dependency."""
    if needs_torch(model):
        tensor_files.require_torch(model)


def read_model(
    model: str | Path,
    given: Mapping[str, Any] | None = None,
    fallback: Mapping[str, Any] | None = None,
) -> SavedModel:
    """Reads a model's config and variables. An existing path takes precedence over a download.

    Args:
        model: A run's folder, a step's folder, a file, a Depth Hints folder, a released name, or a
            Hugging Face name or folder.
        given: The user's arguments of the official `CroCoNet`, for what a file does not state.
        fallback: For a warm start, the arguments of `CroCoNet` to use where nothing else determines
            one. A pointmap model is then read without its heads if those are not supported.
    """
    name, path, given = str(model), files.any_path(model), given or {}
    if buckets.is_bucket_path(path) and path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(path.read_bytes())
            return _read_file(path, tensor_files.read(copy), given, fallback)
    if path.is_file():
        return _read_file(path, tensor_files.read(path), given, fallback)
    if downloads.is_released_file(name) and name not in downloads.MATCHERS and not path.exists():
        return _read_file(*downloads.read_released(name), given, fallback)
    repository = None if path.exists() else downloads.hub_repository(name)
    if not repository and not path.exists():
        raise InputError(
            f"{name}: no such file or folder. To download weights, give one of the names "
            f"{', '.join((*downloads.RELEASED, *downloads.POINTMAPS))}, or hf:OWNER/NAME"
        )
    if given:
        raise InputError(f"{name}: states its whole architecture; {min(given)} cannot be given")
    if repository:
        fetch = functools.partial(downloads.hub_file, repository)
        return _read_hub_layout(fetch(encoders.CONFIG), fetch(encoders.WEIGHTS), fallback)
    if not buckets.is_bucket_path(path) and monodepth.is_official_folder(path):
        return monodepth.read_folder(path)
    weights = path / encoders.WEIGHTS
    if not buckets.is_bucket_path(path) and weights.is_file() and not checkpoints.latest(path):
        return _read_hub_layout(path / encoders.CONFIG, weights, fallback)
    return checkpoints.read_run(path)


class Transfer(NamedTuple):
    """The result of `transfer`. Array names are paths such as "params/head/bias".

    Attributes:
        variables: The target model's variables after the transfer.
        loaded: The arrays that were copied unchanged.
        resized: The arrays that were resized to fit.
        new: The target's arrays that keep their initial values.
        unused: The pre-trained arrays that were not transferred.
    """

    variables: dict[str, Any]
    loaded: list[str]
    resized: list[str]
    new: list[str]
    unused: list[str]


def resize_patch_kernel(kernel: np.ndarray, side: int) -> np.ndarray:
    """Resizes the patch embedding's `kernel` [old * old * 3, d] for patches of `side` pixels.

    A resized patch should give the same token as the original, so the kernel is multiplied by the
    pseudo-inverse of the resizing, as in FlexiViT (arXiv:2212.08013).
    """
    old = math.isqrt(len(kernel) // 3)
    inverse = np.linalg.pinv(resampling.cubic_weights(old, side))
    resized = np.einsum(
        "rR,cC,rck->RCk", inverse, inverse, kernel.reshape(old, old, -1), optimize=True
    )
    return resized.reshape(-1, kernel.shape[-1])


def renormalized(variables: dict[str, Any], for_pointmaps: bool) -> dict[str, Any]:
    """Returns a ViT's `variables` for another model, which may normalise its images otherwise.

    Pointmap networks take images from -1 to 1, and all others use ImageNet's statistics. The
    difference is affine, so the patch embedding can absorb it and give the same tokens as before.

    Args:
        variables: The collections of either kind of model.
        for_pointmaps: Whether the other model is a pointmap network.
    """
    params = variables.get("params", {})
    embed = params.get("encoder", {}).get("embed", {})
    if dust3r.is_pointmap(variables) == for_pointmaps or embed.keys() != {"kernel", "bias"}:
        return variables
    statistics = [(patches.IMAGENET_MEAN, patches.IMAGENET_STD), (np.full(3, 0.5),) * 2]
    (old_mean, old_std), (mean, std) = statistics if for_pointmaps else statistics[::-1]
    kernel = np.asarray(embed["kernel"], np.float64).reshape(-1, 3, len(embed["bias"]))
    embed = {
        "kernel": (kernel * (std / old_std)[:, None]).reshape(embed["kernel"].shape),
        "bias": embed["bias"] + (mean - old_mean) / old_std @ kernel.sum(axis=0),
    }
    embed = {name: array.astype(np.float32) for name, array in embed.items()}
    return variables | {"params": params | {"encoder": params["encoder"] | {"embed": embed}}}


def _resized(name: str, array: Any, shape: tuple[int, ...]) -> Any:
    """Resizes position embeddings or a patch kernel to `shape`. Other arrays give None."""
    if array.ndim != len(shape) or array.shape[-1] != shape[-1]:
        return None
    if name.endswith("/positions"):
        return positions.resize_table(array, (shape[0], shape[1]))
    if name == "params/encoder/embed/kernel":
        return resize_patch_kernel(array, math.isqrt(shape[0] // 3))
    return None


def transfer(initial: dict[str, Any], pretrained: dict[str, Any]) -> Transfer:
    """Replaces each array of `initial` by the `pretrained` one of its name, if that fits.

    Position embeddings and the patch embedding are resized to fit.
    """
    target, source = (traverse_util.flatten_dict(tree, sep="/") for tree in (initial, pretrained))

    def fits(name: str) -> bool:
        # A bias is transferred only together with its kernel.
        kernel = name.removesuffix("bias") + "kernel"
        return name in arrays and (kernel not in target or kernel in arrays)

    arrays = {}
    for name in target.keys() & source.keys():
        same = source[name].shape == target[name].shape
        array = source[name] if same else _resized(name, source[name], target[name].shape)
        if array is not None:
            arrays[name] = array
    transferred = {name: arrays[name] for name in target if fits(name)}
    return Transfer(
        traverse_util.unflatten_dict(target | transferred, sep="/"),
        loaded=[name for name in transferred if source[name].shape == target[name].shape],
        resized=[name for name in transferred if source[name].shape != target[name].shape],
        new=[name for name in target if name not in transferred],
        unused=[name for name in source if name not in transferred],
    )


def shape_mismatches(
    variables: dict[str, Any], expected: dict[str, Any]
) -> dict[str, tuple[Any, Any]]:
    """Returns the actual and the expected shape of each array in which two trees differ.

    The shape is None where `variables` or `expected` lacks the array.
    """
    actual_shapes, expected_shapes = (
        {name: array.shape for name, array in traverse_util.flatten_dict(tree, sep="/").items()}
        for tree in (variables, expected)
    )
    names = sorted({name for name, _ in actual_shapes.items() ^ expected_shapes.items()})
    return {name: (actual_shapes.get(name), expected_shapes.get(name)) for name in names}
