"""COLMAP's sparse models, and the images that they were made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax import files
from croco_jax.errors import InputError

LOCALIZE_RECEIPT = "localize.json"
_HOLDERS = ("sparse", "colmap")


def _is_model(folder: Path) -> bool:
    return any(
        all((folder / f"{name}{suffix}").is_file() for name in ("cameras", "images", "points3D"))
        for suffix in (".bin", ".txt")
    )


class Project(NamedTuple):
    folder: Path
    models: list[Path]

    def images(self, names: Sequence[str]) -> Path:
        """The folder that the models' names of images start from."""
        places = []
        for folder in (real := self.folder.resolve(), *real.parents[:2]):
            if (folder / LOCALIZE_RECEIPT).is_file():
                places.append(folder / files.read_json(folder / LOCALIZE_RECEIPT).get("images", ""))
            places += [folder / "images", folder]
        for place in places:
            if all((place / name).is_file() for name in names):
                return place.resolve()
        raise InputError(f"{self.folder}: its image {names[0]} is not in {places[0].resolve()}")


def find(folder: Path) -> Project | None:
    """A model, a folder of numbered ones, or a project that has those in `sparse` or `colmap`."""
    for holder in (folder, *(folder / name for name in _HOLDERS)):
        if _is_model(holder):
            return Project(folder, [holder])
        numbered = (
            [f for f in files.listing(holder) if f.name.isdecimal()] if holder.is_dir() else []
        )
        if models := list(filter(_is_model, numbered)):
            return Project(folder, models)
    return None


def read(folder: Path) -> Any:
    """A `pycolmap.Reconstruction`."""
    import pycolmap

    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    try:
        return pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, LookupError, MemoryError) as error:
        raise InputError(f"{folder}: is a damaged COLMAP model ({error})") from error
