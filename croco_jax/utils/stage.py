"""Results of a long step, kept so that a stopped command continues."""

import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.utils import files

# NumPy parses a header with `ast`, which in Python 3.11 fails when two threads do it at once.
_LOADING = threading.Lock()


class Stage:
    """A scratch folder whose content belongs to one `signature` of inputs and settings."""

    def __init__(self, folder: Path, signature: str):
        self._root, self.folder = folder, folder / signature
        if not self.folder.exists():
            self.clear()
            self.folder.mkdir(parents=True)

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Computes an array once. It is mapped from disk, not held in memory."""
        path = self.folder / f"{name}.npy"
        if not path.exists():
            with files.atomic_file(path) as partial, partial.open("wb") as file:
                np.save(file, compute())
        with _LOADING:
            return np.asarray(np.load(path, mmap_mode="r"))

    def arrays(self, name: str, compute: Callable[[], Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Computes some small arrays once."""
        path = self.folder / f"{name}.npz"
        if not path.exists():
            with files.atomic_file(path) as partial, partial.open("wb") as file:
                np.savez(file, **compute())
        return self.stored(name)

    def stored(self, name: str) -> dict[str, np.ndarray]:
        with _LOADING, np.load(self.folder / f"{name}.npz") as stored:
            return dict(stored)

    def subfolder(self, name: str, fill: Callable[[Path], None]) -> Path:
        """Fills a folder once."""
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(path)
        return path

    def clear(self) -> None:
        if self._root.exists():
            shutil.rmtree(self._root)
