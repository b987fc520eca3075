"""From whatever names a MODEL to its config and variables.

Putting the weights of one model into another.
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
from croco_jax.models import positions, resampling
from croco_jax.utils import buckets, files
from croco_jax.weights import checkpoints, croco, downloads, encoders, monodepth, tensor_files
from croco_jax.weights.checkpoints import OURS, SavedModel


def _read_file(
    path: Path,
    content: tensor_files.TensorFile,
    given: Mapping[str, Any],
    fallback: Mapping[str, Any],
) -> SavedModel:
    if "encoder.encoder.conv1.weight" in content.tensors and OURS in content.extras:
        return monodepth.read_file(path, content)
    if "encoder.conv1.weight" in content.tensors or "decoder.0.conv.conv.weight" in content.tensors:
        raise InputError(f"{path}: is a part of a Depth Hints model; give its folder")
    if encoders.is_dinov2(content.tensors):
        return encoders.read_dinov2(path, content.tensors)
    return croco.read(path, content, given, fallback)


def needs_torch(model: str) -> bool:
    released = model in (*downloads.RELEASED, *downloads.MATCHERS) and not Path(model).exists()
    return released or model.lower().endswith(tensor_files.PICKLES)


def require_extras(model: str) -> None:
    """For a command that reads `model` only after other work."""
    if needs_torch(model):
        tensor_files.require_torch(model)


def read_model(
    model: str | Path,
    given: Mapping[str, Any] | None = None,
    fallback: Mapping[str, Any] | None = None,
) -> SavedModel:
    """A path that exists comes before a name that would be downloaded.

    Args:
        model: A run, a step, a file, a released name, or a Hugging Face name or folder.
        given: The user's arguments of the official constructor, for what a file does not say.
        fallback: Arguments to assume where nothing else tells.
    """
    name, path = str(model), files.any_path(model)
    given, fallback = given or {}, fallback or {}
    if buckets.is_bucket_path(path) and path.is_file():
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, path.name)
            copy.write_bytes(path.read_bytes())
            return _read_file(path, tensor_files.read(copy), given, fallback)
    if path.is_file():
        return _read_file(path, tensor_files.read(path), given, fallback)
    if name in downloads.RELEASED and not path.exists():
        return croco.read(*downloads.read_released(name), given, fallback)
    repository = None if path.exists() else downloads.hub_repository(name)
    if not repository and not path.exists():
        raise InputError(
            f"{name}: no such file or folder. To download weights, give one of the names "
            f"{', '.join(downloads.RELEASED)}, or hf:OWNER/NAME"
        )
    if given:
        raise InputError(f"{name}: states its whole architecture; {min(given)} cannot be given")
    if repository:
        fetch = functools.partial(downloads.hub_file, repository)
        return encoders.read_huggingface(fetch(encoders.CONFIG), fetch(encoders.WEIGHTS))
    if not buckets.is_bucket_path(path) and monodepth.is_official_folder(path):
        return monodepth.read_folder(path)
    weights = path / encoders.WEIGHTS
    if not buckets.is_bucket_path(path) and weights.is_file() and not checkpoints.latest(path):
        return encoders.read_huggingface(path / encoders.CONFIG, weights)
    return checkpoints.read_run(path)


class Transfer(NamedTuple):
    """The new variables, and where each array came from. Names are like "params/head/bias"."""

    variables: dict[str, Any]
    loaded: list[str]
    resized: list[str]
    new: list[str]
    unused: list[str]


def resize_patch_kernel(kernel: np.ndarray, side: int) -> np.ndarray:
    """For patches of another side, such that a resized patch gives the token it gave before.

    That is the pseudo-inverse of the resizing, as in FlexiViT (arXiv:2212.08013).
    """
    old = math.isqrt(len(kernel) // 3)
    inverse = np.linalg.pinv(resampling.cubic_weights(old, side))
    resized = np.einsum(
        "rR,cC,rck->RCk", inverse, inverse, kernel.reshape(old, old, -1), optimize=True
    )
    return resized.reshape(-1, kernel.shape[-1])


def _resized(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    if given.ndim != len(shape) or given.shape[-1] != shape[-1]:
        return None
    if name.endswith("/positions"):
        return positions.resize_table(given, (shape[0], shape[1]))
    if name == "params/encoder/embed/kernel":
        return resize_patch_kernel(given, math.isqrt(shape[0] // 3))
    return None


def transfer(fresh: dict[str, Any], given: dict[str, Any]) -> Transfer:
    """Replaces each array of `fresh` by the given one of its name, if that can be made to fit."""
    ours, theirs = (traverse_util.flatten_dict(tree, sep="/") for tree in (fresh, given))

    def fits(name: str) -> bool:
        # A bias is no use without its kernel.
        kernel = name.removesuffix("bias") + "kernel"
        return name in arrays and (kernel not in ours or kernel in arrays)

    arrays = {}
    for name in ours.keys() & theirs.keys():
        same = theirs[name].shape == ours[name].shape
        array = theirs[name] if same else _resized(name, theirs[name], ours[name].shape)
        if array is not None:
            arrays[name] = array
    taken = {name: arrays[name] for name in ours if fits(name)}
    return Transfer(
        traverse_util.unflatten_dict(ours | taken, sep="/"),
        loaded=[name for name in taken if theirs[name].shape == ours[name].shape],
        resized=[name for name in taken if theirs[name].shape != ours[name].shape],
        new=[name for name in ours if name not in taken],
        unused=[name for name in theirs if name not in taken],
    )


def misfits(variables: dict[str, Any], wanted: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """For each name whose shapes differ, that which is there and that which should be, or None."""
    ours, theirs = (
        {name: array.shape for name, array in traverse_util.flatten_dict(tree, sep="/").items()}
        for tree in (variables, wanted)
    )
    names = sorted({name for name, _ in ours.items() ^ theirs.items()})
    return {name: (ours.get(name), theirs.get(name)) for name in names}
