"""Reading and writing `.pth` and `.safetensors` files: a state dict, and metadata beside it.

Both are verified when they are read. A `.pth` file is a ZIP archive with a CRC for each member,
which PyTorch writes but does not check. Our `.safetensors` files have a CRC in their metadata.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import pickle
import re
import stat
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from croco_jax.errors import DamagedFileError, InputError, system_failure
from croco_jax.utils import files
from croco_jax.weights.name_tables import Arrays

PICKLES, SAFETENSORS = (".pth", ".pt"), ".safetensors"

_CRC_KEY = "croco_jax_crc32"
_CRC_ENTRY = re.compile(rb'(?<="%s":")[0-9a-f]{8}' % _CRC_KEY.encode())
_BLANK_CRC = b"0" * 8  # It stands in the header while the CRC is computed.
# The CRC counts only if the header ends with these spaces. safetensors pads with at most seven, so
# they are gone from a file that was edited and saved again, even with its old metadata.
_SEAL = b" " * 8
_REMEDY = "export, download or copy it again"
_TENSORS_AT_ONCE = 32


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


def _verify_archive(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # The format before PyTorch 1.6 has no checksums.
            return
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            # For a member that is flagged as a folder, PyTorch returns uninitialised memory.
            if any(
                m.file_size and m.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for m in members
            ):
                raise zipfile.BadZipFile("a member is flagged as a folder")
            # PyTorch can be told to leave the CRCs at 0.
            if any(member.CRC for member in members) and archive.testzip():
                raise zipfile.BadZipFile("a member fails its CRC")


def _read_pickle(path: Path) -> TensorFile:
    import torch

    if torch.__version__ < "2.6":
        raise InputError(f"{path}: PyTorch before 2.6 cannot open a file safely; upgrade it")
    try:
        _verify_archive(path)
        with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns about the pickle's protocol.
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Damage surfaces as almost any exception.
        if system_failure(error) or isinstance(error, PermissionError):
            raise
        code = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and code:
            raise InputError(
                f"{path}: holds code or objects ({code[1]}), not only weights, so it is not "
                "opened. If you trust it, save its state dict alone, as {'model': ...}"
            ) from error
        raise DamagedFileError(
            f"{path}: is not a PyTorch file of plain weights, or is truncated or damaged; {_REMEDY}"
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


def _fails_crc(path: Path) -> bool:
    """Tells whether a well-formed safetensors file differs from what `write` wrote."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        if not (header.endswith(_SEAL) and (stated := _CRC_ENTRY.search(header))):
            return False
        crc = zlib.crc32(_CRC_ENTRY.sub(_BLANK_CRC, header))
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc != int(stated[0], 16)


def _read_safetensors(path: Path) -> TensorFile:
    import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 type.

    tensors = {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, texts = file.keys(), file.metadata() or {}
        # The file is mapped, and what has been read of it stays in memory until it is closed.
        for start in range(0, len(names), _TENSORS_AT_ONCE):
            with safetensors.safe_open(path, "numpy") as file:
                for name in names[start : start + _TENSORS_AT_ONCE]:
                    tensors[name] = file.get_tensor(name).astype(np.float32, copy=False)
    except (safetensors.SafetensorError, TypeError) as error:
        if system_failure(error):
            raise
        raise DamagedFileError(
            f"{path}: is truncated, damaged or no safetensors file ({error}); {_REMEDY}"
        ) from error
    if texts.pop(_CRC_KEY, None) and _fails_crc(path):
        raise DamagedFileError(f"{path}: is damaged (it does not match its checksum); {_REMEDY}")
    extras = {}
    for key, text in texts.items():
        with contextlib.suppress(ValueError):  # Other programs' entries are plain text.
            extras[key] = json.loads(text)
    return TensorFile(tensors, extras)


def read(path: Path) -> TensorFile:
    """Reads a weights file, with its tensors as float32. No code in the file is ever run."""
    check_usable(path)
    return _read_pickle(path) if path.suffix.lower() in PICKLES else _read_safetensors(path)


def _write_safetensors(path: Path, content: TensorFile) -> None:
    texts = {key: json.dumps(value) for key, value in content.extras.items()}
    texts |= {"format": "pt", _CRC_KEY: _BLANK_CRC.decode()}
    encoded = memoryview(safetensors.numpy.save(content.tensors, texts))
    end = 8 + int.from_bytes(encoded[:8], "little")
    header, arrays = bytes(encoded[8:end]) + _SEAL, encoded[end:]
    header = _CRC_ENTRY.sub(b"%08x" % zlib.crc32(arrays, zlib.crc32(header)), header)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, arrays])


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
            # PyTorch's own writing would hide the cause of a failure, such as a full disk.
            torch.save({**extras, "model": state}, buffer := io.BytesIO())
            partial.write_bytes(buffer.getbuffer())
        else:
            _write_safetensors(partial, content)
