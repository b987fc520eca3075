"""Reading and writing `.pth` and `.safetensors` files: a state dict, and metadata beside it."""

import argparse
import contextlib
import importlib.util
import json
import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from croco_jax.errors import InputError
from croco_jax.utils import files
from croco_jax.weights.name_tables import Arrays

PICKLES, SAFETENSORS = (".pth", ".pt"), ".safetensors"


class TensorFile(NamedTuple):
    """The content of a weights file.

    Attributes:
        tensors: The state dict, as NumPy arrays. A `.pth` file has it under "model".
        extras: The other entries. A `.safetensors` file has them as JSON in its metadata.
    """

    tensors: Arrays
    extras: dict[str, Any]


def require_torch(name: str | Path) -> None:
    """Raises if PyTorch, which the file or release `name` needs, is not installed."""
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            f"{name}: .pth files need the extra [torch]; `pip install torch` adds it. Or use "
            ".safetensors"
        )


def check_usable(path: Path) -> None:
    """Raises unless `path` has the suffix of a format that can be read and written here."""
    if path.suffix.lower() in PICKLES:
        require_torch(path)
    elif path.suffix.lower() != SAFETENSORS:
        raise InputError(f"{path}: a model's file must end in .pth or .safetensors")


def _read_pickle(path: Path) -> TensorFile:
    import torch

    if torch.__version__ < "2.6":
        raise InputError(f"{path}: PyTorch before 2.6 cannot open a file safely; upgrade it")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about the pickle's protocol.
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damage surfaces as almost any exception.
        code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and code:
            raise InputError(
                f"{path}: holds code or objects ({code[1]}), not only weights, so it is not "
                "opened. If you trust it, save its state dict alone, as {'model': ...}"
            ) from error
        raise InputError(
            f"{path}: is not a PyTorch file of plain weights, or is truncated or damaged"
        ) from error
    extras = dict(content) if isinstance(content, Mapping) else {}
    if "model" in extras:
        state = extras.pop("model")
    else:  # Depth Hints keeps the image's size among its tensors.
        state = {
            k: extras.pop(k) for k in list(extras) if k not in ("height", "width", "use_stereo")
        }
    if not isinstance(state, Mapping) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path}: holds no state dict, by itself or under 'model'")
    if isinstance(extras.get("args"), argparse.Namespace):
        extras["args"] = vars(extras["args"])
    return TensorFile({str(k): v.detach().float().numpy() for k, v in state.items()}, extras)


def _read_safetensors(path: Path) -> TensorFile:
    import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 type.

    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, texts = file.keys(), file.metadata() or {}
            tensors = {n: file.get_tensor(n).astype(np.float32, copy=False) for n in names}
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(
            f"{path}: is truncated, damaged or no safetensors file ({error})"
        ) from error
    extras = {}
    for key, text in texts.items():
        with contextlib.suppress(ValueError):  # Other programs' entries are plain text.
            extras[key] = json.loads(text)
    return TensorFile(tensors, extras)


def read(path: Path) -> TensorFile:
    """Reads a weights file, with its tensors as float32. No code in the file is ever run."""
    check_usable(path)
    return _read_pickle(path) if path.suffix.lower() in PICKLES else _read_safetensors(path)


def write(path: Path, content: TensorFile) -> None:
    """Writes `content` atomically, in the format that the suffix of `path` names."""
    with files.atomic_file(path) as partial:
        if path.suffix.lower() in PICKLES:
            import torch

            state = {
                k: torch.from_numpy(np.require(v, requirements="W"))
                for k, v in content.tensors.items()
            }
            extras = {
                k: argparse.Namespace(**v) if k == "args" else v for k, v in content.extras.items()
            }
            with partial.open("wb") as file:
                torch.save({"model": state, **extras}, file)
        else:
            texts = {key: json.dumps(value) for key, value in content.extras.items()}
            partial.write_bytes(safetensors.numpy.save(content.tensors, texts | {"format": "pt"}))
