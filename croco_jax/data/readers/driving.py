"""One camera of a car: a KITTI sequence, or a table of the AISG-SLA challenge."""

import functools
from pathlib import Path

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import kitti, trajectories
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

_BLANK_SUBMISSION = "submission_format.csv"
# In order of preference: left before right, and colour before grey in the raw drives.
_KITTI_CAMERAS = [f"image_{n}" for n in ("0", "2", "02", "00", "1", "3", "03", "01")]


def _kitti_camera(folder: Path, entries: list[Path]) -> Path | None:
    """`folder` may be a camera's, its `data`, or a sequence's."""
    named, real = {entry.name.lower(): entry for entry in entries}, folder.resolve()
    around = [real.parent] if real.name.lower() == "data" else []
    inside = (named[name] for name in _KITTI_CAMERAS if name in named)
    found = (f for f in (real, *around, *inside) if f.name.lower() in _KITTI_CAMERAS)
    return next(filter(Path.is_dir, found), None)


def recognizes_kitti(folder: Path, entries: list[Path]) -> bool:
    return _kitti_camera(folder, entries) is not None


def read_kitti(path: Path, root: Path, reading: ReadOptions) -> Scene:
    """Takes the calibration, times and poses from where the odometry or the raw set has them."""
    folder = _kitti_camera(path, files.list_folder(path))
    assert folder
    own, sequence = files.by_lowercase_name(folder), folder.absolute().parent
    frames, number = own.get("data", folder), folder.name[6:]
    scene = Scene("KITTI", path, frames, photos.views(frames, frames), from_zero=True)
    scene = scene.selected(reading.selection)
    around, above = files.by_lowercase_name(sequence), files.by_lowercase_name(sequence.parent)
    if not scene.views:
        return scene
    if file := around.get("calib.txt") or above.get("calib_cam_to_cam.txt"):
        key = f"P{number}" if len(number) == 1 else f"P_rect_{number}"
        [matrix] = kitti.read_calibration(file, **{key: (3, 4)})
        scene = scene.with_camera(Camera.of_matrix(matrix))
    if file := around.get("times.txt") or own.get("timestamps.txt"):
        scene = scene.with_times(file)
    poses = sequence.parent.parent / "poses" / f"{sequence.name}.txt"
    return scene.with_kitti_poses(poses) if number == "0" and poses.is_file() else scene


def recognizes_challenge(path: Path, entries: list[Path]) -> bool:
    is_table = path.suffix.lower() == ".csv" and path.is_file()
    return is_table or any(entry.name.lower() == _BLANK_SUBMISSION for entry in entries)


def read_challenge(path: Path, root: Path, reading: ReadOptions) -> Scene:
    path = files.by_lowercase_name(path)[_BLANK_SUBMISSION] if path.is_dir() else path
    rows, beside = trajectories.read_challenge_table(path), files.by_lowercase_name(path.parent)
    first_row = {row.drive: -n for n, row in enumerate(reversed(rows))}
    order = sorted(range(len(rows)), key=lambda n: (first_row[rows[n].drive], rows[n].seconds))
    in_folder, views = functools.cache(files.by_lowercase_name), {}
    for number, row in enumerate(rows[n] for n in order):
        named = beside.get(f"train_images-{row.drive}".lower()), beside.get("test_images")
        folders = [folder for folder in (*named, path.parent) if folder and folder.is_dir()]
        places = [folder / row.filename for folder in folders]
        places += filter(None, (in_folder(f).get(row.filename.lower()) for f in folders))
        image = next(filter(Path.is_file, places), places[0])
        if image in views:
            raise InputError(f"{path}: has two rows for {row.filename}")
        known = {"time": row.seconds, "cam_from_world": row.cam_from_world, "sequence": row.drive}
        views[image] = View.of_file(image, row.filename, number, **known)
    table = [(rows[n], position) for n, position in sorted((n, at) for at, n in enumerate(order))]
    scene = Scene("AISG-SLA", path, path.parent, list(views.values()), table=table)
    return photos.with_camera_beside(scene.selected(reading.selection), path.parent)
