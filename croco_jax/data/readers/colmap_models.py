"""The reader of COLMAP's sparse models, and of the images that they were made from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import natsort

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import colmap_files
from croco_jax.utils import files

LOCALIZE_MANIFEST, LOCALIZE_FORMAT = "localize.json", 1
_MODEL_FOLDERS = ("sparse", "colmap")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads the `localize.json` in an output folder of `localize`."""
    path = folder / LOCALIZE_MANIFEST
    stored = files.read_record(path, "run the `localize` command that wrote it again")
    files.check_format(path, stored, LOCALIZE_FORMAT)
    return stored


class Project(NamedTuple):
    """A COLMAP project.

    Attributes:
        folder: The folder that the user named.
        models: The folder of each sparse model.
    """

    folder: Path
    models: list[Path]

    def images(self, names: Sequence[str]) -> Path:
        """Returns the folder to which the models' image `names` are relative."""
        candidates = []
        for folder in (real := self.folder.resolve(), *real.parents[:2]):
            if (folder / LOCALIZE_MANIFEST).is_file():
                candidates.append(folder / read_manifest(folder).get("images", ""))
            candidates += [folder / "images", folder]
        # Mip-NeRF 360 and Gaussian splatting projects are often shared with smaller copies alone.
        for folder in (real, *real.parents[:2]):
            candidates += [folder / f"images_{factor}" for factor in (2, 4, 8)]
        for candidate in candidates:
            if all((candidate / name).is_file() for name in names):
                return candidate.resolve()
        raise InputError(f"{self.folder}: its image {names[0]} is not in {candidates[0].resolve()}")


def find(folder: Path) -> Project | None:
    """Returns the COLMAP project in `folder`, or None if there is none.

    That is a model or a folder of numbered models, directly or in `sparse` or `colmap`.
    """
    for parent in (folder, *(folder / name for name in _MODEL_FOLDERS)):
        if colmap_files.suffix_of_model(parent):
            return Project(folder, [parent])
        entries = files.list_folder(parent) if parent.is_dir() else []
        numbered = [entry for entry in entries if entry.name.isdecimal()]
        if models := list(filter(colmap_files.suffix_of_model, numbered)):
            return Project(folder, models)
    return None


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `folder` holds a COLMAP project."""
    return folder.is_dir() and find(folder) is not None


def read_scene(
    folder: Path,
    root: Path,
    options: ReadOptions,
    read_model: Callable[[Path], Any] = colmap_files.read_model,
) -> Scene:
    """Reads the project in `folder`, with names relative to its image folder.

    Each model is a sequence, since it has a world frame and a scale of its own. `read_model` reads
    one model: a caller that needs the models too can pass a cached one.
    """
    project = find(folder)
    assert project
    attributes: dict[str, dict[str, Any]] = {}
    for model in project.models:
        for image in read_model(model).images.values():
            pose = None
            if image.has_pose:
                pose = colmap_files.to_matrix(image.cam_from_world())
            name = colmap_files.image_name(image)
            attributes.setdefault(name, {"cam_from_world": pose, "sequence": model.name})
    names = natsort.natsorted(attributes, alg=natsort.ns.IGNORECASE)
    images = project.images(names[:1])
    views = [
        View.of_file(images / name, name, number, **attributes[name])
        for name, number in zip(names, photos.numbers_of(names), strict=True)
    ]
    return Scene("COLMAP", folder, images, views, metric=False).selected(options.selection)
