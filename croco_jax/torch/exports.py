"""Reading and verifying an exported `.pth` or `.safetensors` file. No code in it is ever run."""

import argparse
import errno
import json
import re
import stat
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from .names import to_state_dict

FORMAT = 1

_CRC_ENTRY = re.compile(rb'(?<="croco_jax_crc32":")[0-9a-f]{8}')
# The CRC counts only if the header ends with these spaces, which editing and saving a file removes.
_SEAL = b" " * 8
_REMEDY = "export, download or copy it again"


class Export(NamedTuple):
    """The content of an exported file.

    Attributes:
        state: The state dict, in float32 and under the names of these modules.
        sizes: Its `croco_kwargs` entry, which has the sizes of the encoder and the decoder.
        metadata: Its `croco_jax` entry: the encoder's family, the decoder's kind, and the settings
            of the head and the task.
    """

    state: dict[str, Tensor]
    sizes: dict[str, Any]
    metadata: dict[str, Any]


def _verify(archive: zipfile.ZipFile) -> None:
    """Checks the members of a `.pth` file against the CRCs, which PyTorch writes but ignores."""
    members = archive.infolist()
    # For a member that is flagged as a folder, PyTorch returns uninitialised memory.
    if any(m.file_size and m.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for m in members):
        raise zipfile.BadZipFile("a member is flagged as a folder")
    if any(member.CRC for member in members) and archive.testzip():  # CRCs can be turned off.
        raise zipfile.BadZipFile("a member fails its CRC")


def _read_pickle(path: Path) -> dict[str, Any]:
    if torch.__version__ < "2.6":
        raise ValueError(f"{path}: PyTorch before 2.6 cannot open a file safely; upgrade it")
    with path.open("rb") as file:
        try:
            _verify(zipfile.ZipFile(file))
            file.seek(0)
            with torch.serialization.safe_globals([argparse.Namespace]):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # Damage surfaces as almost any exception.
            out_of_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
            if out_of_memory or getattr(error, "errno", None) not in (None, errno.EINVAL):
                raise
            raise ValueError(
                f"{path}: is truncated, damaged or no PyTorch file of plain weights; {_REMEDY}"
            ) from error
    return content if isinstance(content, dict) else {}


def _fails_crc(path: Path) -> bool:
    """Tells whether a safetensors file has a CRC and fails it. Release 0.4.0 wrote none."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        if not (header.endswith(_SEAL) and (stated := _CRC_ENTRY.search(header))):
            return False
        crc = zlib.crc32(_CRC_ENTRY.sub(b"0" * 8, header))
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc != int(stated[0], 16)


def _read_safetensors(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            if _fails_crc(path):
                raise ValueError("it does not match its checksum")
            names, texts = file.keys(), file.metadata() or {}
            # Copies, so that the model does not depend on a mapped file.
            content = {"model": {name: file.get_tensor(name).clone() for name in names}}
        wanted = texts.keys() & {"croco_jax", "croco_kwargs", "timm_kwargs"}
        return content | {key: json.loads(texts[key]) for key in wanted}
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(
            f"{path}: is truncated, damaged or no safetensors file ({error}); {_REMEDY}"
        ) from error


def read(path: Path) -> Export:
    """Reads the export of a transformer model, and raises `ValueError` for any other file."""
    readers = {".pth": _read_pickle, ".pt": _read_pickle, ".safetensors": _read_safetensors}
    export_it = f"`croco-jax export {path} --out=model.safetensors` makes one from any model"
    # A pointmap model may be in Hugging Face's layout. An export within a run may be out of date.
    if (path / "model.safetensors").is_file() and not (path / "checkpoints").exists():
        path /= "model.safetensors"
    if path.suffix.lower() not in readers or path.is_dir():
        raise ValueError(f"{path}: is not an exported .pth or .safetensors file; {export_it}")
    content = readers[path.suffix.lower()](path)
    if not isinstance(metadata := content.get("croco_jax"), dict) or "model" not in content:
        raise ValueError(f"{path}: is not an export of croco_jax; {export_it}")
    if metadata.get("format") != FORMAT:
        raise ValueError(
            f"{path}: has format version {metadata.get('format')}, and these modules read version "
            f"{FORMAT}; upgrade croco_jax, or your copy of them"
        )
    if "timm_kwargs" in content:
        raise ValueError(f"{path}: is an encoder for timm; export it without --format=timm")
    if "encoder.encoder.conv1.weight" in content["model"]:
        raise ValueError(
            f"{path}: is a ResNet of Depth Hints, and these modules run only transformers. "
            f"croco_jax.load runs it, and `croco-jax export {path} --out=FOLDER` writes the "
            "folder that the official PyTorch code of Depth Hints loads"
        )
    state = to_state_dict({name: tensor.float() for name, tensor in content["model"].items()})
    if not metadata.get("decoder"):
        state.pop("decoder.positions", None)  # The official class for one view has it, unused.
    return Export(state, content.get("croco_kwargs", {}), metadata)
