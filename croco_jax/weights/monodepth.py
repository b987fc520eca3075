"""The ResNet models of Depth Hints: the official folder, one whole file, and timm's ResNets."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.utils import files, output_folder
from croco_jax.weights import name_tables, tensor_files
from croco_jax.weights.checkpoints import EXPORT_FORMAT, OURS, SavedModel
from croco_jax.weights.name_tables import Arrays
from croco_jax.weights.tensor_files import TensorFile

SETTINGS = f"{OURS}.json"
FILES = ("encoder", "depth", "pose_encoder", "pose")
_KITTI = {"unit": 5.4, "focal": 0.58, "shared_focal_y": 1.92}  # What the official weights assume.


def is_resnet(config: Mapping[str, Any]) -> bool:
    return "resnet" in config["model"]


def _variables(path: Path, tensors: Arrays) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The `model` section too, and the tensors that have no place."""
    if "encoder.encoder.conv1.weight" not in tensors:
        raise InputError(f"{path}: is no ResNet; its tensors are named like {list(tensors)[:3]}")
    used = {n: t for n, t in tensors.items() if ".fc." not in n and "num_batches_tracked" not in n}
    try:
        variables, unplaced = name_tables.from_torch(used, name_tables.monodepth())
    except ValueError as error:
        raise InputError(f"{path}: its tensors make no ResNet ({error})") from error
    encoder = variables["params"]["encoder"]
    resnet = {
        "depth": 50 if "conv3" in encoder.get("stage1_0", ()) else 18,
        "width": encoder["conv1"]["kernel"].shape[-1],
    }
    if sum(name.startswith("stage") for name in encoder) != {18: 8, 50: 16}[resnet["depth"]]:
        raise InputError(f"{path}: is neither ResNet-18 nor ResNet-50")
    return {"resnet": resnet}, variables, unplaced


def with_pose_encoder(variables: dict[str, Any]) -> dict[str, Any]:
    """Offers a ResNet also as an encoder of two stacked frames, unless the model has one."""
    if "pose_encoder" in variables["params"]:
        return variables
    both = {name: parts | {"pose_encoder": parts["encoder"]} for name, parts in variables.items()}
    stem = np.tile(variables["params"]["encoder"]["conv1"]["kernel"], (1, 1, 2, 1)) / 2
    both["params"]["pose_encoder"] = both["params"]["encoder"] | {"conv1": {"kernel": stem}}
    return both


def read_timm(path: Path) -> SavedModel:
    tensors = {f"encoder.encoder.{name}": t for name, t in tensor_files.read(path).tensors.items()}
    model, variables, unplaced = _variables(path, tensors)
    if unplaced:
        raise InputError(f"{path}: is not a plain ResNet; it has {unplaced[0]}")
    return SavedModel({"model": model, "task": {}}, variables)


def read_file(path: Path, content: TensorFile) -> SavedModel:
    files.check_format(path, content.extras[OURS], EXPORT_FORMAT)
    model, variables, unplaced = _variables(path, content.tensors)
    ours = content.extras[OURS]
    config = {"model": model, "task": ours["task"]}
    return SavedModel(config, variables, None, tuple(unplaced), ours.get("trained_on"))


def is_official_folder(folder: Path) -> bool:
    return (folder / "encoder.pth").is_file()


def read_folder(folder: Path) -> SavedModel:
    if not (folder / "depth.pth").is_file():
        raise InputError(f"{folder}: has encoder.pth but no depth.pth")
    posed = all((folder / f"{name}.pth").is_file() for name in FILES)
    parts = {name: tensor_files.read(folder / f"{name}.pth") for name in FILES[: 4 if posed else 2]}
    tensors = {f"{file}.{n}": t for file, part in parts.items() for n, t in part.tensors.items()}
    stated = parts["encoder"].extras
    if (folder / SETTINGS).is_file():
        ours = files.read_json(folder / SETTINGS)
    elif {"height", "width"} <= stated.keys():
        task = {"name": "depth_hints", "image_size": [stated["height"], stated["width"]], **_KITTI}
        ours = {
            "format": EXPORT_FORMAT,
            "task": task | {"median_scaling": not stated.get("use_stereo", True)},
        }
    else:
        raise InputError(f"{folder / 'encoder.pth'}: does not say its height and width")
    saved = read_file(folder, TensorFile(tensors, {OURS: ours}))
    saved.config["task"]["frames"] = "mono_stereo" if posed else "stereo"
    return saved


def to_tensor_file(saved: SavedModel) -> TensorFile:
    """Each name starts with that of its official file."""
    tensors = name_tables.to_torch(saved.variables, name_tables.monodepth())
    ours = {"format": EXPORT_FORMAT, "task": saved.config["task"], "trained_on": saved.trained_on}
    return TensorFile(tensors, {OURS: ours})


def _official_file(file: str, tensors: Arrays, task: Mapping[str, Any]) -> bytes:
    import torch

    own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{file}.")}
    if file.endswith("encoder"):  # torchvision's classifier, which nothing calls.
        features = max(len(tensor) for tensor in own.values())
        own |= {
            "encoder.fc.weight": np.zeros((1000, features), np.float32),
            "encoder.fc.bias": np.zeros(1000, np.float32),
        }
    state: dict[str, Any] = {name: torch.tensor(tensor) for name, tensor in own.items()}
    for name in [name for name in own if name.endswith("running_var")]:
        state[name.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    if file == "encoder":
        height, width = task["image_size"]
        state |= {"height": height, "width": width, "use_stereo": not task.get("median_scaling")}
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def write_folder(folder: Path, saved: SavedModel) -> None:
    (tensors, extras), every = to_tensor_file(saved), [f"{file}.pth" for file in FILES]
    made = {
        f"{file}.pth": _official_file(file, tensors, saved.config["task"])
        for file in reversed(FILES)
        if any(name.startswith(f"{file}.") for name in tensors)
    }
    with output_folder.held(folder, SETTINGS, every):
        output_folder.require_ours(folder, every)
        for name in every:  # All first, so that a stopped export is not half of an earlier one.
            (folder / name).unlink(missing_ok=True)
        files.write_json(folder / SETTINGS, extras[OURS])
        output_folder.publish(folder, made)
