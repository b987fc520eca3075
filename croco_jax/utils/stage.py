"""Resuming long work: results are kept under a hash of their inputs, and verified before reuse.

`Stage` keeps intermediate results in a scratch folder. `run_once` resumes a step whose results are
files elsewhere.
"""

import contextlib
import io
import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import DamagedFileError
from croco_jax.utils import files

_log = logging.getLogger(__name__)


def _checksum(path: Path) -> str | None:
    """Returns the checksum of a file or of a whole folder, or None if it does not exist."""
    if path.is_dir():
        return files.digest({entry.name: _checksum(entry) for entry in files.list_folder(path)})
    return files.checksum(path) if path.exists() else None


def stored_result(record: Path) -> dict[str, Any]:
    """Returns the content of a `run_once` record, which is empty if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, DamagedFileError):
        return files.read_record(record)
    return {}


def run_once(
    record: Path,
    signature: str,
    compute: Callable[[], dict[str, Any]],
    outputs: Callable[[dict[str, Any]], Iterable[Path]],
) -> dict[str, Any]:
    """Runs a step that writes files, unless it has finished before and its files are intact.

    Args:
        record: The JSON file that keeps the step's result, its signature and the checksums.
        signature: A hash of the step's inputs and settings.
        compute: Writes the files, and returns a result that JSON can hold. It must raise an error
            if a write fails, which some libraries do not report.
        outputs: Lists the files and folders that belong to a result.

    Returns:
        The new result, or the stored one, in which tuples have become lists.
    """
    result = stored_result(record)
    checksums = result.pop("output_checksums", None)
    if result.pop("signature", None) == signature and checksums is not None:
        expected = zip(outputs(result), checksums, strict=True)
        damaged = next((path for path, stored in expected if _checksum(path) != stored), None)
        if damaged is None:
            return result
        _log.warning(f"{damaged}: is damaged or missing, so it is made again")
    result = compute()
    checksums = [_checksum(path) for path in outputs(result)]
    files.write_record(record, {"signature": signature, "output_checksums": checksums, **result})
    return result


class Stage:
    """A scratch folder of results that are each computed once, and again if they get damaged.

    Args:
        folder: Belongs to this stage alone. Results with another signature are deleted from it.
        signature: A hash of the stage's inputs and settings.
    """

    def __init__(self, folder: Path, signature: str):
        self._root, self.folder = folder, folder / signature
        self._verified: set[str] = set()
        if not self.folder.exists():
            self.clear()
            self.folder.mkdir(parents=True)

    def _result(self, name: str, write: Callable[[Path], None]) -> Path:
        """Returns the path of the result `name`, and calls `write` on it unless it is intact."""
        path = self.folder / name

        def compute() -> dict[str, Any]:
            write(path)
            return {}

        if name not in self._verified:  # An image's keypoints are asked for at each of its pairs.
            run_once(self.folder / f"{name}.json", self.folder.name, compute, lambda _: [path])
            self._verified.add(name)
        return path

    def _numpy_file(self, name: str, save: Callable[[io.BytesIO], None]) -> Path:
        def write(path: Path) -> None:
            content = io.BytesIO()  # When NumPy writes to a full disk, it does not name the cause.
            save(content)
            files.write_atomically(path, content.getvalue())

        return self._result(name, write)

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the array `name`, memory-mapped, and calls `compute` if it is not stored."""
        path = self._numpy_file(f"{name}.npy", lambda file: np.save(file, compute()))
        with files.NUMPY_LOAD_LOCK:
            return np.asarray(np.load(path, mmap_mode="r"))

    def arrays(self, name: str, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Returns the small arrays `name`, and calls `compute` if they are not stored."""
        self._numpy_file(f"{name}.npz", lambda file: np.savez(file, **compute()))
        return self.stored(name)

    def stored(self, name: str) -> dict[str, np.ndarray]:
        """Returns the arrays `name`, which this object's `arrays` has stored or verified."""
        with files.NUMPY_LOAD_LOCK, np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def subfolder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Returns the folder `name`, and calls `fill` on an empty one if it is not stored."""

        def write(path: Path) -> None:
            if path.exists():
                shutil.rmtree(path)
            path.mkdir()
            fill(path)

        return self._result(name, write)

    def clear(self) -> None:
        """Deletes all results."""
        self._verified.clear()
        if self._root.exists():
            shutil.rmtree(self._root)
