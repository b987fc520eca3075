"""The scenes of a manifest: its rows as views, with their depth, cameras, poses and times."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from croco_jax.data import splits, stereo_rig
from croco_jax.data.readers import manifest, rgbd, seven_scenes, stereo_footage
from croco_jax.data.readers.manifest import INTRINSICS, Manifest, Row
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import calibration, depth, images
from croco_jax.geometry.cameras import Camera, checked_camera

_STEREO_COLUMNS = ("second", *INTRINSICS)
_checked_camera = functools.lru_cache(256)(checked_camera)


@contextlib.contextmanager
def _at(row: Row) -> Iterator[None]:
    """Puts the row's place before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(row.place):
            raise
        raise type(error)(f"{row.place}: {error}") from error


def _depth_scale(row: Row, path: Path) -> float:
    if "depth_scale" in row.cells:
        return row.positive("depth_scale")
    if not depth.is_float(path):
        raise InputError(
            f"{row.place}: has no depth_scale, which the integers in {path.name} need: the stored "
            "units in a metre, such as 1000 for millimetres"
        )
    return 1


def _cameras(row: Row, paths: tuple[Path, ...]) -> tuple[Camera | None, Camera | None]:
    """Returns the intrinsics of the image and of any depth map, checked against their sizes."""
    camera, depth_camera = row.camera(), row.camera("depth_")
    if depth_camera and not camera:
        row.text("fx")
    if camera is None:
        return None, None
    size = images.read_size(paths[0])
    _checked_camera(camera, size)
    if len(paths) == 1:
        return camera, None
    if depth_camera:
        return camera, _checked_camera(depth_camera, depth.read_size(paths[1]))
    if seven_scenes.has_its_depth_camera(paths[1], camera):
        return seven_scenes.COLOR_CAMERA, camera
    return camera, rgbd.camera_of_registered_depth(camera, size, paths[1])


def _view(row: Row, time: float | None, split: str) -> View:
    paths = (row.file("image"), *([row.file("depth")] if "depth" in row.cells else []))
    scale = _depth_scale(row, paths[1]) if paths[1:] else None
    pose = calibration.read_cam_from_world(row.file("pose")) if "pose" in row.cells else None
    try:
        camera, depth_camera = _cameras(row, paths)
    except images.UnreadableImageError:  # It is reported when it is needed.
        camera, depth_camera = row.camera(), row.camera("depth_") or row.camera()
    return View(
        row.name,
        row.number,
        functools.partial(images.read_image, paths[0]),
        functools.partial(depth.read, paths[1], scale, scale) if scale else None,
        camera=camera,
        depth_camera=depth_camera,
        cam_from_world=pose,
        time=time,
        files=paths,
        sequence=row.scene,
        depth_scale=scale,
        split=split,
    )


def _views(scene: Manifest) -> Iterator[View]:
    """Yields the views of one scene, of which all or none must have intrinsics."""
    calibrated = any(map(scene.has, INTRINSICS))
    for row, time, split in zip(scene.rows, scene.times(), scene.splits_of(), strict=True):
        with _at(row):
            if calibrated:
                row.text("fx")
            yield _view(row, time, split)


def read_scene(listed: Manifest, options: ReadOptions) -> Scene:
    """Reads rows with distinct images as one scene. Each `scene` among them is a sequence of it."""
    scenes = listed.scenes()
    views = [view for scene in scenes for view in _views(scene)]
    if len(scenes) > 1:  # Their frame numbers would repeat.
        views = [dataclasses.replace(view, index=n) for n, view in enumerate(views)]
    part = listed.rows[0].scene if len(scenes) == 1 else ""
    scene = Scene(manifest.NAME, listed.path, listed.root, views, part=part)
    return scene.selected(options.selection)


def stereo_sequences(listed: Manifest) -> list[Manifest]:
    """Returns the rows of each scene and split of stereo footage, or says what is lacking."""
    if lacking := listed.lacks(*_STEREO_COLUMNS):
        raise InputError(
            f"{listed.path}: has no {lacking}. As stereo footage, a manifest needs rectified left "
            "and right images in the columns image and second, their fx, fy, cx and cy in pixels, "
            "and the baseline in metres"
        )
    listed = listed.having("second").without("depth")
    start = len(str(listed.root).rstrip("/")) + 1
    if any("/" not in row.cells[c][start:] for row in listed.rows for c in ("image", "second")):
        listed = listed._replace(root=listed.root.parent)  # A hint's name needs a folder.
    sequences: dict[tuple[str, str], list[Row]] = {}
    for row in listed.rows:
        sequences.setdefault((row.scene, row.split), []).append(row)
    return [listed._replace(rows=rows) for rows in sequences.values()]


def _stated_rig(row: Row) -> tuple[Camera, float | None]:
    baseline = row.positive("baseline") if "baseline" in row.cells else None
    return Camera(*map(row.positive, INTRINSICS)), baseline


def read_stereo(listed: Manifest, options: ReadOptions) -> Scene:
    """Reads one of the `stereo_sequences`, whose rows must agree on the rig."""
    first = listed.rows[0]
    stated = _stated_rig(first)
    for row in listed.rows:
        if _stated_rig(row) != stated:
            raise InputError(
                f"{row.place}: has other intrinsics or another baseline than {first.place}; give "
                "each rig its own scene"
            )
    camera, baseline = stated
    # Without the column, the baseline is the unit that `hints --baseline` gives in metres.
    rescaled = options.baselines.metres(baseline or 1)
    if not (metres := rescaled or baseline):
        raise InputError(
            f"{first.place}: has no baseline; give the metres there, or as `hints --baseline`"
        )
    with _at(first):
        size = images.read_size(first.file("image"))
        rig = stereo_rig.rectified_rig(listed.path, camera, metres, size)
    if rescaled:
        rig = dataclasses.replace(rig, stated_baseline=baseline or 1)
    if (split := first.split or splits.TRAIN) != splits.split_named(split):
        raise InputError(f"{first.place}: the split of stereo footage is train, validation or test")
    left, right = (
        [
            View.of_file(path, os.path.relpath(path, listed.root), n)
            for n, path in enumerate(row.file(column) for row in listed.rows)
        ]
        for column in ("image", "second")
    )
    pairs = [(a.files[0], b.files[0]) for a, b in zip(left, right, strict=True)]
    rig = dataclasses.replace(rig, bits=stereo_footage.rig_bits(pairs))
    # Stereo footage is split by the folders in a sequence's path.
    path = listed.root / listed.path.name / first.scene.strip("/") / split
    numbers = [view.index for view in left]
    return Scene(manifest.NAME, path, listed.root, left, numbers, right_views=right, rig=rig)
