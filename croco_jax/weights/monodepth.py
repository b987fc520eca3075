"""Reading and writing the ResNet models of Depth Hints and Monodepth2.

The official layout is a folder with one `.pth` file per network. An export can also be a single
file, and timm's ImageNet ResNets are read for a warm start.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError
from croco_jax.utils import files, output_folder
from croco_jax.weights import name_tables, tensor_files
from croco_jax.weights.checkpoints import EXPORT_FORMAT, EXPORT_KEY, SavedModel
from croco_jax.weights.name_tables import Arrays
from croco_jax.weights.tensor_files import TensorFile

SETTINGS = f"{EXPORT_KEY}.json"
FILES = ("encoder", "depth", "pose_encoder", "pose")
_KITTI = {"unit": 5.4, "focal": 0.58, "shared_focal_y": 1.92}  # What the official weights assume.


def is_resnet(config: Mapping[str, Any]) -> bool:
    """Tells whether `config` describes a ResNet model rather than a transformer."""
    return "resnet" in config["model"]


def _convert(path: Path, tensors: Arrays) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """Returns a state dict's `model` section, its variables, and the names of unmapped tensors."""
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
    """Returns `variables` with a pose encoder, copied from the depth encoder if there is none.

    The pose encoder takes two stacked frames, so the first kernel is repeated and halved.
    """
    if "pose_encoder" in variables["params"]:
        return variables
    extended = {
        name: parts | {"pose_encoder": parts["encoder"]} for name, parts in variables.items()
    }
    stem = np.tile(variables["params"]["encoder"]["conv1"]["kernel"], (1, 1, 2, 1)) / 2
    extended["params"]["pose_encoder"] = extended["params"]["encoder"] | {"conv1": {"kernel": stem}}
    return extended


def read_timm(path: Path) -> SavedModel:
    """Reads timm's ResNet-18 or ResNet-50 from the file `path`, as an encoder alone."""
    tensors = {f"encoder.encoder.{name}": t for name, t in tensor_files.read(path).tensors.items()}
    model, variables, unplaced = _convert(path, tensors)
    if unplaced:
        raise InputError(f"{path}: is not a plain ResNet; it has {unplaced[0]}")
    return SavedModel({"model": model, "task": {}}, variables)


def read_file(path: Path, content: TensorFile) -> SavedModel:
    """Converts the `content` of the single-file export `path` to a model."""
    files.check_format(path, content.extras[EXPORT_KEY], EXPORT_FORMAT)
    model, variables, unplaced = _convert(path, content.tensors)
    metadata = content.extras[EXPORT_KEY]
    config = {"model": model, "task": metadata["task"]}
    return SavedModel(config, variables, None, tuple(unplaced), metadata.get("trained_on"))


def is_official_folder(folder: Path) -> bool:
    """Tells whether `folder` holds weights in the official layout."""
    return (folder / "encoder.pth").is_file()


def read_folder(folder: Path) -> SavedModel:
    """Reads a model from a `folder` in the official layout. The pose network is optional."""
    if not (folder / "depth.pth").is_file():
        raise InputError(f"{folder}: has encoder.pth but no depth.pth")
    has_pose_network = all((folder / f"{name}.pth").is_file() for name in FILES)
    names = FILES if has_pose_network else ("encoder", "depth")
    parts = {name: tensor_files.read(folder / f"{name}.pth") for name in names}
    tensors = {f"{file}.{n}": t for file, part in parts.items() for n, t in part.tensors.items()}
    stated = parts["encoder"].extras
    if (folder / SETTINGS).is_file():
        metadata = files.read_record(
            folder / SETTINGS, "export it again or, if you have edited it, remove its checksum"
        )
    elif {"height", "width"} <= stated.keys():
        task = {"name": "depth_hints", "image_size": [stated["height"], stated["width"]], **_KITTI}
        metadata = {
            "format": EXPORT_FORMAT,
            "task": task | {"median_scaling": not stated.get("use_stereo", True)},
        }
    else:
        raise InputError(f"{folder / 'encoder.pth'}: does not say its height and width")
    saved = read_file(folder, TensorFile(tensors, {EXPORT_KEY: metadata}))
    saved.config["task"]["frames"] = "mono_stereo" if has_pose_network else "stereo"
    return saved


def to_tensor_file(saved: SavedModel) -> TensorFile:
    """Converts a model to one state dict, whose names start with those of the official files."""
    tensors = name_tables.to_torch(saved.variables, name_tables.monodepth())
    metadata = {
        "format": EXPORT_FORMAT,
        "task": saved.config["task"],
        "trained_on": saved.trained_on,
    }
    return TensorFile(tensors, {EXPORT_KEY: metadata})


def _official_file(file: str, tensors: Arrays, task: Mapping[str, Any]) -> bytes:
    """Returns the bytes of `<file>.pth`, with the unused entries that the official code expects."""
    import torch

    file_tensors = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{file}.")}
    if file.endswith("encoder"):  # torchvision's classifier, which nothing calls.
        features = max(len(tensor) for tensor in file_tensors.values())
        file_tensors |= {
            "encoder.fc.weight": np.zeros((1000, features), np.float32),
            "encoder.fc.bias": np.zeros(1000, np.float32),
        }
    state: dict[str, Any] = {name: torch.tensor(tensor) for name, tensor in file_tensors.items()}
    for name in [name for name in file_tensors if name.endswith("running_var")]:
        state[name.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    if file == "encoder":
        height, width = task["image_size"]
        state |= {"height": height, "width": width, "use_stereo": not task.get("median_scaling")}
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def write_folder(folder: Path, saved: SavedModel) -> None:
    """Writes the model `saved` to `folder` in the official layout, replacing an earlier export."""
    tensors, extras = to_tensor_file(saved)
    all_names = [f"{file}.pth" for file in FILES]
    contents = {
        f"{file}.pth": _official_file(file, tensors, saved.config["task"])
        for file in reversed(FILES)
        if any(name.startswith(f"{file}.") for name in tensors)
    }
    with output_folder.held(folder, SETTINGS, all_names):
        output_folder.require_ours(folder, all_names)
        # Delete all files first, so that an interrupted export cannot mix with an earlier one.
        for name in all_names:
            (folder / name).unlink(missing_ok=True)
        files.write_record(folder / SETTINGS, extras[EXPORT_KEY])
        output_folder.publish(folder, contents)
