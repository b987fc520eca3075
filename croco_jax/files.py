"""Listing folders, and writing so that a killed process leaves no half-written file."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import natsort

from croco_jax.errors import InputError


def local_path(path: str | Path) -> Path:
    """Refuses URLs, which `Path` would silently turn into a local folder such as `gs:`."""
    if "://" in str(path):
        raise InputError(f"{path}: only local paths are supported")
    if not str(path):
        raise InputError("a path is empty")
    return Path(path).expanduser()


def listing(folder: Path) -> list[Path]:
    """Entries in natural order (2 before 10), less hidden ones such as `._a.jpg`."""
    names = (entry.name for entry in folder.iterdir())
    visible = sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")
    return [folder / name for name in natsort.natsorted(visible, alg=natsort.ns.IGNORECASE)]


def by_lowercase_name(folder: Path) -> dict[str, Path]:
    return {entry.name.lower(): entry for entry in listing(folder)}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which becomes `path` only if all went well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def check_format(path: Path, stored: Any, supported: int) -> None:
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: was not written by croco-jax")
    if version != supported:
        raise InputError(
            f"{path}: has format version {version}, and this release reads version {supported}; "
            "upgrade croco_jax"
        )


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def output_folder(folder: Path, marker: str, outputs: Iterable[str]) -> Iterator[None]:
    """Holds `folder` for one command.

    The caller must write `marker` before any of `outputs`: where it is missing, files of those
    names are somebody else's, and the folder is refused.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the output must be a folder")
    if not (folder / marker).exists():
        for name in outputs:
            if (folder / name).exists():
                raise InputError(
                    f"{folder}: holds a '{name}' that this command did not write; "
                    "choose another folder"
                )
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"{folder}: another croco-jax command is writing here") from error
    with lock:
        yield
