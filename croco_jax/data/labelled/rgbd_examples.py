"""Posed RGB-D scenes as examples with depth, from which flow and relative poses follow."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from croco_jax.data import sources, splits
from croco_jax.data.labelled.collection import Collection, Entry, Raw, metres, of_files
from croco_jax.data.readers import captures, seven_scenes
from croco_jax.data.scene import Scene, View
from croco_jax.formats import images
from croco_jax.geometry import sampling, warping
from croco_jax.geometry.cameras import Camera


def _registered_depth(view: View, camera: Camera) -> np.ndarray:
    """In the colour image's pixels. The two cameras are taken to be at one place."""
    assert view.read_depth and view.depth_camera
    to_color = camera.matrix @ np.linalg.inv(view.depth_camera.matrix)
    size = images.read_size(view.files[0])
    return metres(sampling.warp(view.read_depth(), to_color, size, "nearest", border=0))


def _read(view: View, camera: Camera) -> Raw:
    return {"first": view.files[0], "depth": functools.partial(_registered_depth, view, camera)}


def _files_of(entry: Entry) -> tuple[Path, ...]:
    return entry.source[0].files


def _color_camera(view: View) -> Camera:
    """Where it is not stated, that of the depth map, resized."""
    assert view.depth_camera
    color, depth = map(images.read_size, view.files)
    return view.camera or view.depth_camera.after(warping.scaling(depth, color))


def _entries(scene: Scene) -> Iterator[Entry]:
    home = captures.scene_folder(scene.path)
    group = home.relative_to(scene.root).as_posix() if scene.root in home.parents else home.name
    for views in scene.sequences():
        is_seven_scenes = scene.layout == seven_scenes.NAME
        listed = captures.listed_split(views[0].files[0].parent) if is_seven_scenes else None
        camera = _color_camera(views[0])
        for view, split in zip(views, splits.of_capture(len(views)), strict=True):
            entry = Entry(view.name, (listed or split,), _read, (view, camera), group)
            yield entry.posed(view.sequence, view.index, camera, view.cam_from_world)


def read(root: Path) -> Iterator[Collection]:
    scenes = sources.open_scenes(list(sources.find_scenes(root.resolve(), [sources.RGBD])))
    if entries := [entry for scene in scenes for entry in _entries(scene)]:
        layouts = ", ".join(sorted({scene.layout for scene in scenes}))
        yield of_files("depth", layouts, entries, files_of=_files_of)
