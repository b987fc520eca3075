"""COLMAP's sparse models, and the images that they were made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import natsort
import numpy as np

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.utils import files

LOCALIZE_RECEIPT, LOCALIZE_FORMAT = "localize.json", 1
_HOLDERS = ("sparse", "colmap")
# A record's bytes before its list of sightings, and those of one sighting.
_RECORDS = {"images": (64, 24), "points3D": (43, 8)}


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
                stored = files.read_json(folder / LOCALIZE_RECEIPT)
                files.check_format(folder / LOCALIZE_RECEIPT, stored, LOCALIZE_FORMAT)
                places.append(folder / stored.get("images", ""))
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
            [f for f in files.list_folder(holder) if f.name.isdecimal()] if holder.is_dir() else []
        )
        if models := list(filter(_is_model, numbered)):
            return Project(folder, models)
    return None


def _is_whole(path: Path) -> bool:
    """Whether a binary file has what its counts promise. COLMAP would allocate and read on."""
    content = path.read_bytes()
    at, fixed, item = 8, *_RECORDS.get(path.stem, (0, 0))
    count = int.from_bytes(content[:8], "little")
    if len(content) < 8 + count:
        return False
    for _ in range(count if fixed else 0):
        at += fixed
        if path.stem == "images":  # Its name.
            at = content.find(b"\0", at) + 1 or len(content)
        at += 8 + item * int.from_bytes(content[at : at + 8], "little")
        if at > len(content):
            return False
    return True


def read(folder: Path) -> Any:
    """A `pycolmap.Reconstruction`."""
    import pycolmap

    for path in (folder / f"{name}.bin" for name in ("cameras", "rigs", "frames", *_RECORDS)):
        if path.is_file() and not _is_whole(path):
            raise InputError(f"{path}: is cut short or damaged")
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    try:
        return pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, LookupError, MemoryError) as error:
        raise InputError(f"{folder}: is a damaged COLMAP model ({error})") from error


def recognizes(folder: Path, entries: list[Path]) -> bool:
    return folder.is_dir() and find(folder) is not None


def read_scene(folder: Path, root: Path, reading: ReadOptions) -> Scene:
    """Each model is a sequence, since it has a frame and a scale of its own."""
    project = find(folder)
    assert project
    known: dict[str, dict[str, Any]] = {}
    for model in project.models:
        for image in read(model).images.values():
            pose = None
            if image.has_pose:
                pose = np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])
            known.setdefault(image.name, {"cam_from_world": pose, "sequence": model.name})
    names = natsort.natsorted(known, alg=natsort.ns.IGNORECASE)
    images = project.images(names[:1])
    views = [
        View.of_file(images / name, name, number, **known[name])
        for name, number in zip(names, photos.numbers_of(names), strict=True)
    ]
    return Scene("COLMAP", folder, images, views, metric=False).selected(reading.selection)
