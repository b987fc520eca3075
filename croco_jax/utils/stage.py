"""Resuming long work: results are kept under a hash of their inputs, and appear atomically.

`Stage` keeps intermediate results in a scratch folder. `run_once` resumes a step whose results are
files elsewhere.
"""

import shutil
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.utils import files

# NumPy parses a header with `ast`, which in Python 3.11 fails when two threads do it at once.
_LOADING = threading.Lock()


def run_once(
    record: Path,
    signature: str,
    compute: Callable[[], dict[str, Any]],
    outputs: Callable[[dict[str, Any]], Iterable[Path]],
) -> dict[str, Any]:
    """Runs a step that writes files, unless it has finished before with the same inputs.

    Args:
        record: The JSON file that keeps the step's result and signature.
        signature: A hash of the step's inputs and settings.
        compute: Writes the files, and returns a result that JSON can hold.
        outputs: Lists the files that belong to a result. If one is missing, the step runs again.

    Returns:
        The new result, or the stored one, in which tuples have become lists.
    """
    result = files.read_json(record) if record.exists() else {}
    if result.pop("signature", None) == signature and all(p.exists() for p in outputs(result)):
        return result
    files.write_json(record, result)  # Without a signature, an interrupted step counts as undone.
    result = compute()
    files.write_json(record, {"signature": signature, **result})
    return result


class Stage:
    """A scratch folder of results that are each computed once.

    Args:
        folder: Belongs to this stage alone. Results with another signature are deleted from it.
        signature: A hash of the stage's inputs and settings.
    """

    def __init__(self, folder: Path, signature: str):
        self._root, self.folder = folder, folder / signature
        if not self.folder.exists():
            self.clear()
            self.folder.mkdir(parents=True)

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the array `name`, memory-mapped, and calls `compute` if it is not stored."""
        path = self.folder / f"{name}.npy"
        if not path.exists():
            with files.atomic_file(path) as partial, partial.open("wb") as file:
                np.save(file, compute())
        with _LOADING:
            return np.asarray(np.load(path, mmap_mode="r"))

    def arrays(self, name: str, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Returns the small arrays `name`, and calls `compute` if they are not stored."""
        path = self.folder / f"{name}.npz"
        if not path.exists():
            with files.atomic_file(path) as partial, partial.open("wb") as file:
                np.savez(file, **compute())
        return self.stored(name)

    def stored(self, name: str) -> dict[str, np.ndarray]:
        """Returns what an earlier call of `arrays` has stored as `name`."""
        with _LOADING, np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def subfolder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Returns the folder `name`, and calls `fill` on an empty one if it is not stored."""
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(path)
        return path

    def clear(self) -> None:
        """Deletes all results."""
        if self._root.exists():
            shutil.rmtree(self._root)
