"""Finding the scenes in what a user names, and opening them. Every verb does it here."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from croco_jax.data import validation
from croco_jax.data.readers import (
    captures,
    colmap_models,
    driving,
    nerfstudio,
    photos,
    stereo_footage,
    video_frames,
)
from croco_jax.data.scene import ReadOptions, Scene, evenly_spaced
from croco_jax.errors import InputError
from croco_jax.utils import files, host

_VALIDATED = 8  # Sequences of a published stereo dataset, which has thousands of them.


class SceneLayout(NamedTuple):
    """A form in which a scene is stored.

    Attributes:
        recognizes: Takes a folder and its entries, or a file and none.
        read: Takes the scene's path, and the folder to which its views' names are relative.
        nested: Whether folders below the scene's may hold other scenes.
    """

    recognizes: Callable[[Path, list[Path]], bool]
    read: Callable[[Path, Path, ReadOptions], Scene]
    nested: bool = False


RGBD = SceneLayout(captures.recognizes, captures.read_scene)
COLMAP = SceneLayout(colmap_models.recognizes, colmap_models.read_scene)
NERFSTUDIO = SceneLayout(nerfstudio.recognizes, nerfstudio.read_scene)
CHALLENGE = SceneLayout(driving.recognizes_challenge, driving.read_challenge)
KITTI = SceneLayout(driving.recognizes_kitti, driving.read_kitti)
STEREO = SceneLayout(stereo_footage.recognizes, stereo_footage.read_scene, nested=True)
PHOTOS = SceneLayout(photos.recognizes, photos.read_scene, nested=True)
VIDEO = SceneLayout(video_frames.recognizes, video_frames.read_scene)


class SceneLocation(NamedTuple):
    """Where a scene lies. It is cheap to find, and can be sent to another process to be opened."""

    layout: SceneLayout
    path: Path
    root: Path

    @property
    def name(self) -> str:
        """Its path, beginning with the name of the folder that the user gave."""
        return scene_name(self.path, self.root)


def scene_name(path: Path, root: Path) -> str:
    return (Path(Path(os.path.normpath(root.absolute())).name) / path.relative_to(root)).as_posix()


def recognize(
    path: Path, entries: list[Path], root: Path, layouts: Sequence[SceneLayout]
) -> SceneLocation | None:
    """Returns the scene at `path`, by the first of `layouts` that fits."""
    layout = next((layout for layout in layouts if layout.recognizes(path, entries)), None)
    return SceneLocation(layout, path, root) if layout else None


def find_scenes(root: Path, layouts: Sequence[SceneLayout]) -> Iterator[SceneLocation]:
    """Yields the scenes in a folder and, to any depth, below it."""
    if not root.is_dir():
        raise InputError(f"{root}: {'is not a folder' if root.exists() else 'no such folder'}")
    for folder, entries in files.walk_listings(root):
        if found := recognize(folder, entries, root, layouts):
            yield found
            if not found.layout.nested:
                entries.clear()


def _read(reading: ReadOptions, location: SceneLocation) -> Scene:
    scene = location.layout.read(location.path, location.root, reading)
    if scene.listed is None and scene.video is None:
        scene = dataclasses.replace(scene, listed=[view.index for view in scene.views])
    return reading.amend(scene) if reading.amend else scene


def open_scenes(
    locations: Sequence[SceneLocation], reading: ReadOptions | None = None
) -> list[Scene]:
    """Reads scenes and validates them. A mistake that would give wrong results is refused."""
    with host.thread_pool() as pool:
        run = pool.map if len(locations) > 1 else map
        scenes = list(run(functools.partial(_read, reading or ReadOptions()), locations))
        published = [scene for scene in scenes if scene.layout in stereo_footage.PUBLISHED]
        own = [scene for scene in scenes if scene.layout not in stereo_footage.PUBLISHED]
        checked = [*own, *evenly_spaced(published, _VALIDATED)]
        validation.report(checked, list(run(validation.validate, checked)))
    return scenes
