"""Listing folders, and writing so that a killed process leaves no half-written file.

A `Path` from `any_path` may be in a bucket. `replacing` needs a local one; the rest take both.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import natsort

from croco_jax.errors import InputError
from croco_jax.utils import buckets


def local_path(path: str | Path) -> Path:
    """Refuses URLs, which `Path` would silently turn into a local folder such as `gs:`."""
    if "://" in str(path):
        raise InputError(
            f"{path}: must be a local path; only run folders and datasets may be on gs://"
        )
    if not str(path):
        raise InputError("a path is empty")
    return Path(path).expanduser()


def any_path(path: str | Path) -> Path:
    """A local path, or one in a bucket."""
    return buckets.path(str(path)) if buckets.is_bucket_path(path) else local_path(path)


def absolute(path: Path) -> Path:
    return path if buckets.is_bucket_path(path) else path.absolute()


def list_folder(folder: Path) -> list[Path]:
    """Entries in natural order (2 before 10), less hidden ones such as `._a.jpg`."""
    names = (entry.name for entry in folder.iterdir())
    visible = sorted(name for name in names if not name.startswith(".") and name != "__MACOSX")
    return [folder / name for name in natsort.natsorted(visible, alg=natsort.ns.IGNORECASE)]


def walk(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder once, with its `listing`. Empty that list to pass over what is below it."""
    seen, waiting = set(), [root]
    while waiting:
        folder = waiting.pop()
        if (real := folder.resolve()) not in seen:  # Links may loop.
            seen.add(real)
            entries = list_folder(folder)
            yield folder, entries
            waiting += [entry for entry in reversed(entries) if entry.is_dir()]


def by_lowercase_name(folder: Path) -> dict[str, Path]:
    return {entry.name.lower(): entry for entry in list_folder(folder)}


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Gives a file to write, which becomes `path` only if all went well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    content = content.encode() if isinstance(content, str) else content
    if buckets.is_bucket_path(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def move_folder(source: Path, target: Path, last: str) -> None:
    """Moves a local folder of files. A bucket, which cannot rename, gets the file `last` last."""
    if not buckets.is_bucket_path(target):
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return
    for file in sorted(source.iterdir(), key=lambda file: file.name == last):
        with file.open("rb") as local, (target / file.name).open("wb") as remote:
            shutil.copyfileobj(local, remote)
    shutil.rmtree(source)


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


def printable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which other libraries cannot take."""
    return os.fsencode(name).decode(errors="replace")


def size_and_mtime(name: str | Path) -> tuple[int, int] | None:
    """What changes when a local file does. None for anything else."""
    path = Path(name).expanduser()
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def digest(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
