"""The export of a model that has a plug-in's task or head, and reading it without the plug-in.

The parts that are ours keep their PyTorch names. No name table knows the others, so their arrays
are stored as Flax has them, under names such as `flax/params/head/Dense_0/kernel`. The metadata
has the config's whole `model` section, which a plug-in's task may define as it likes.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from croco_jax.errors import InputError
from croco_jax.utils import files
from croco_jax.weights import croco, monodepth, name_tables
from croco_jax.weights.checkpoints import EXPORT_FORMAT, EXPORT_KEY, SavedModel
from croco_jax.weights.tensor_files import TensorFile

_PREFIX = "flax/"


def recognizes(content: TensorFile) -> bool:
    """Tells whether `to_tensor_file` has made this `content`."""
    return isinstance(metadata := content.extras.get(EXPORT_KEY), dict) and "plugins" in metadata


def to_tensor_file(saved: SavedModel, ours: Collection[str], module: str | None) -> TensorFile:
    """Converts a model that needs plug-ins.

    Args:
        saved: The model, whose `plugins` are known.
        ours: The top-level parts, such as "encoder", that the name tables know.
        module: The name of our class that joins the parts, or None if that is a plug-in's too.
    """
    arrays = traverse_util.flatten_dict(saved.variables)
    known = {path: arrays.pop(path) for path in list(arrays) if path[1] in ours}
    if known:
        layout = monodepth if monodepth.is_resnet(saved.config) else croco
        tensors, extras = layout.to_tensor_file(
            saved._replace(variables=traverse_util.unflatten_dict(known))
        )
    else:
        metadata = {"format": EXPORT_FORMAT, "task": saved.config["task"]}
        tensors, extras = {}, {EXPORT_KEY: metadata | {"trained_on": saved.trained_on}}
    dtypes = {}
    for path, array in arrays.items():
        name = _PREFIX + "/".join(path)
        tensors[name] = np.array(array, np.float32, order="C")  # As every tensor is read.
        if not np.array_equal(tensors[name], array):
            raise InputError(f"{'/'.join(path)}: has values that an export's float32 cannot hold")
        if array.dtype != np.float32:
            dtypes[name] = array.dtype.name
    extras[EXPORT_KEY] |= {
        "plugins": dict(saved.plugins),
        "model": saved.config["model"],
        "module": module,
        "dtypes": dtypes,
    }
    return TensorFile(tensors, extras)


def read(path: Path, content: TensorFile, given: Mapping[str, Any]) -> SavedModel:
    """Converts the `content` of the file `path` to a model. `given` settings are refused."""
    metadata, tensors = content.extras[EXPORT_KEY], dict(content.tensors)
    files.check_format(path, metadata, EXPORT_FORMAT)
    if given:
        raise InputError(f"{path}: states its whole architecture; {min(given)} cannot be given")
    try:
        config = {"model": dict(metadata["model"]), "task": dict(metadata["task"])}
        arrays = {
            name.removeprefix(_PREFIX): tensors.pop(name).astype(metadata["dtypes"].get(name, "f4"))
            for name in list(tensors)
            if name.startswith(_PREFIX)
        }
        variables: dict[str, Any] = {}
        unplaced: list[str] = []
        if tensors and monodepth.is_resnet(config):
            variables, unplaced = name_tables.from_torch(tensors, name_tables.monodepth())
        elif tensors:
            variables, unplaced = croco.variables_of(tensors, config)
        arrays |= traverse_util.flatten_dict(variables, sep="/")
        plugins = dict(metadata["plugins"])
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its settings and tensors make no model ({error})") from error
    variables = traverse_util.unflatten_dict(arrays, sep="/")
    return SavedModel(
        config, variables, None, tuple(unplaced), metadata.get("trained_on"), plugins=plugins
    )
