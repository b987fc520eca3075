"""The reader of COLMAP's sparse models, and of the images that they were made from."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import natsort
import numpy as np

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.utils import files

LOCALIZE_MANIFEST, LOCALIZE_FORMAT = "localize.json", 1
_MODEL_FOLDERS = ("sparse", "colmap")
# The bytes of a record before its list of observations, and those of one observation.
_RECORD_BYTES = {"images": (64, 24), "points3D": (43, 8)}


def _is_model(folder: Path) -> bool:
    return any(
        all((folder / f"{name}{suffix}").is_file() for name in ("cameras", "images", "points3D"))
        for suffix in (".bin", ".txt")
    )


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
                stored = files.read_json(folder / LOCALIZE_MANIFEST)
                files.check_format(folder / LOCALIZE_MANIFEST, stored, LOCALIZE_FORMAT)
                candidates.append(folder / stored.get("images", ""))
            candidates += [folder / "images", folder]
        for candidate in candidates:
            if all((candidate / name).is_file() for name in names):
                return candidate.resolve()
        raise InputError(f"{self.folder}: its image {names[0]} is not in {candidates[0].resolve()}")


def find(folder: Path) -> Project | None:
    """Returns the COLMAP project in `folder`, or None if there is none.

    That is a model or a folder of numbered models, directly or in `sparse` or `colmap`.
    """
    for parent in (folder, *(folder / name for name in _MODEL_FOLDERS)):
        if _is_model(parent):
            return Project(folder, [parent])
        entries = files.list_folder(parent) if parent.is_dir() else []
        if models := [entry for entry in entries if entry.name.isdecimal() and _is_model(entry)]:
            return Project(folder, models)
    return None


def _is_complete(path: Path) -> bool:
    """Tells whether a binary file holds all that its counts promise.

    COLMAP would allocate that much, and read beyond the end.
    """
    content = path.read_bytes()
    offset, fixed, item = 8, *_RECORD_BYTES.get(path.stem, (0, 0))
    count = int.from_bytes(content[:8], "little")
    if len(content) < 8 + count:
        return False
    if not fixed:
        return True
    for _ in range(count):
        offset += fixed
        if path.stem == "images":  # Skip the image's name.
            offset = content.find(b"\0", offset) + 1 or len(content)
        offset += 8 + item * int.from_bytes(content[offset : offset + 8], "little")
        if offset > len(content):
            return False
    return True


def read(folder: Path) -> Any:
    """Reads the model in `folder` as a `pycolmap.Reconstruction`, and refuses a damaged one."""
    import pycolmap

    for path in (folder / f"{name}.bin" for name in ("cameras", "rigs", "frames", *_RECORD_BYTES)):
        if path.is_file() and not _is_complete(path):
            raise InputError(f"{path}: is cut short or damaged")
    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    try:
        return pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, LookupError, MemoryError) as error:
        raise InputError(f"{folder}: is a damaged COLMAP model ({error})") from error


def recognizes(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `folder` holds a COLMAP project."""
    return folder.is_dir() and find(folder) is not None


def read_scene(
    folder: Path, root: Path, options: ReadOptions, read_model: Callable[[Path], Any] = read
) -> Scene:
    """Reads the project in `folder`, with names relative to its image folder.

    Each model is a sequence, since it has a world frame and a scale of its own. `read_model` reads
    one model: a caller that needs the models too can pass a cached `read`.
    """
    project = find(folder)
    assert project
    attributes: dict[str, dict[str, Any]] = {}
    for model in project.models:
        for image in read_model(model).images.values():
            pose = None
            if image.has_pose:
                pose = np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]])
            attributes.setdefault(image.name, {"cam_from_world": pose, "sequence": model.name})
    names = natsort.natsorted(attributes, alg=natsort.ns.IGNORECASE)
    images = project.images(names[:1])
    views = [
        View.of_file(images / name, name, number, **attributes[name])
        for name, number in zip(names, photos.numbers_of(names), strict=True)
    ]
    return Scene("COLMAP", folder, images, views, metric=False).selected(options.selection)
