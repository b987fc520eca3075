"""Finding the scenes in a folder or file that the user names, and opening them, for every verb."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from croco_jax.data import splits, validation
from croco_jax.data.readers import (
    captures,
    colmap_models,
    driving,
    manifest,
    manifest_scenes,
    nerfstudio,
    photos,
    registry,
    stereo_footage,
    video_frames,
)
from croco_jax.data.scene import ReadOptions, Scene, evenly_spaced
from croco_jax.errors import InputError
from croco_jax.utils import files, host

_MAX_PUBLISHED_VALIDATED = 8  # A published stereo dataset has thousands of sequences.


class SceneLayout(NamedTuple):
    """An on-disk layout of a scene, with its reader.

    Attributes:
        recognizes: Tells whether a path has this layout, given a folder and its entries, or a file
            and an empty list.
        read: Reads the scene, given its path, the folder to which the names of its views are
            relative, and the options.
        nested: Whether folders below the scene's may hold other scenes.
        from_plugin: Whether a plug-in reads it. Its scenes may or may not have depth.
    """

    recognizes: Callable[[Path, list[Path]], bool]
    read: Callable[[Path, Path, ReadOptions], Scene]
    nested: bool = False
    from_plugin: bool = False


RGBD = SceneLayout(captures.recognizes, captures.read_scene)
COLMAP = SceneLayout(colmap_models.recognizes, colmap_models.read_scene)
NERFSTUDIO = SceneLayout(nerfstudio.recognizes, nerfstudio.read_scene)
NERFSTUDIO_RGBD = SceneLayout(nerfstudio.recognizes_rgbd, nerfstudio.read_rgbd_scene)
CHALLENGE = SceneLayout(driving.recognizes_challenge, driving.read_challenge)
KITTI = SceneLayout(driving.recognizes_kitti, driving.read_kitti)
STEREO = SceneLayout(stereo_footage.recognizes, stereo_footage.read_scene, nested=True)
PHOTOS = SceneLayout(photos.recognizes, photos.read_scene, nested=True)
VIDEO = SceneLayout(video_frames.recognizes, video_frames.read_scene)


class SceneLocation(NamedTuple):
    """Where a scene is stored: cheap to find, and to send to another process that opens it.

    Attributes:
        layout: The layout that was recognised.
        path: The scene's folder or file.
        root: The folder that the user named, which is `path` or above it.
    """

    layout: SceneLayout
    path: Path
    root: Path

    @property
    def name(self) -> str:
        """Returns the scene's path, beginning with the name of the folder that the user gave."""
        return scene_name(self.path, self.root)


def names_manifest(path: Path) -> bool:
    """Tells whether `path`, which may end in `@SPLIT`, is a manifest and not an AISG-SLA table."""
    file = Path(splits.parse_path(str(path))[0])
    return manifest.is_manifest(file) and not driving.is_challenge_table(file)


def not_a_source(path: Path) -> str:
    """Says why `path`, which is neither a folder nor a manifest, cannot be read."""
    if path.exists():
        return "is not a folder or a CSV manifest"
    return "no such file" if path.suffix.lower() in manifest.SUFFIXES else "no such folder"


def scene_name(path: Path, root: Path) -> str:
    """Returns `path` relative to the parent of `root`, with forward slashes."""
    return (Path(Path(os.path.normpath(root.absolute())).name) / path.relative_to(root)).as_posix()


def recognize(
    path: Path, entries: list[Path], root: Path, layouts: Sequence[SceneLayout]
) -> SceneLocation | None:
    """Returns the location of the scene at `path`, or None if no layout fits.

    Args:
        path: A folder or a file.
        entries: The folder's entries, or an empty list for a file.
        root: The folder that the user named.
        layouts: The layouts to try, in order of preference. Where `RGBD` is among them, those of
            plug-ins are tried first.
    """
    if RGBD in layouts:
        readers = registry.scene_readers()
        own = (SceneLayout(r.recognizes, r.read_scene, from_plugin=True) for r in readers)
        layouts = [*own, *layouts]
    layout = next((layout for layout in layouts if layout.recognizes(path, entries)), None)
    return SceneLocation(layout, path, root) if layout else None


def listed_scene(
    listed: manifest.Manifest,
    read: Callable[[manifest.Manifest, ReadOptions], Scene] = manifest_scenes.read_scene,
) -> SceneLocation:
    """Returns the location of the scene that `read` makes of some rows of a manifest.

    It carries those rows, so that a manifest of many scenes is parsed only once.
    """
    layout = SceneLayout(_never, functools.partial(_read_listed, read, listed))
    return SceneLocation(layout, listed.path, listed.root)


def _never(path: Path, entries: list[Path]) -> bool:
    """A manifest is read only where the user names it."""
    return False


def _read_listed(
    read: Callable[[manifest.Manifest, ReadOptions], Scene],
    listed: manifest.Manifest,
    path: Path,
    root: Path,
    options: ReadOptions,
) -> Scene:
    return read(listed, options)


def find_scenes(root: Path, layouts: Sequence[SceneLayout]) -> Iterator[SceneLocation]:
    """Yields the scenes with any of `layouts` in the folder `root` and, to any depth, below it."""
    if not root.is_dir():
        raise InputError(f"{root}: {not_a_source(root)}")
    for folder, entries in files.walk_listings(root):
        if location := recognize(folder, entries, root, layouts):
            yield location
            if not location.layout.nested:
                entries.clear()


def _read(options: ReadOptions, location: SceneLocation) -> Scene:
    scene = location.layout.read(location.path, location.root, options)
    return options.amend(scene) if options.amend else scene


def open_scenes(
    locations: Sequence[SceneLocation], options: ReadOptions | None = None
) -> list[Scene]:
    """Reads the scenes at `locations` with `options`, and validates them.

    Raises:
        InputError: If a scene has a mistake that would give wrong results (see `validation.py`).
    """
    with host.thread_pool() as pool:
        run = pool.map if len(locations) > 1 else map
        scenes = list(run(functools.partial(_read, options or ReadOptions()), locations))
        published = [scene for scene in scenes if scene.layout in stereo_footage.PUBLISHED]
        others = [scene for scene in scenes if scene.layout not in stereo_footage.PUBLISHED]
        checked = [*others, *evenly_spaced(published, _MAX_PUBLISHED_VALIDATED)]
        validation.report(checked, list(run(validation.validate, checked)))
    return scenes
