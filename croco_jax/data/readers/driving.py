"""The readers of monocular driving footage: a KITTI sequence, or an AISG-SLA challenge table."""

import functools
import re
from pathlib import Path

from croco_jax.data.readers import photos
from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import kitti, tables, trajectories
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

_BLANK_SUBMISSION = "submission_format.csv"
# In order of preference: left before right, and colour before grey in the raw drives.
_KITTI_CAMERAS = [f"image_{n}" for n in ("0", "2", "02", "00", "1", "3", "03", "01")]


def _kitti_camera(folder: Path, entries: list[Path]) -> Path | None:
    """Returns a camera's folder, given that folder, its `data`, or the sequence's folder."""
    named, real = {entry.name.lower(): entry for entry in entries}, folder.resolve()
    parent = [real.parent] if real.name.lower() == "data" else []
    inside = (named[name] for name in _KITTI_CAMERAS if name in named)
    candidates = (f for f in (real, *parent, *inside) if f.name.lower() in _KITTI_CAMERAS)
    return next(filter(Path.is_dir, candidates), None)


def recognizes_kitti(folder: Path, entries: list[Path]) -> bool:
    """Tells whether `folder` is a KITTI sequence, or one of its cameras."""
    return _kitti_camera(folder, entries) is not None


def read_kitti(path: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads one camera of the KITTI sequence at `path`.

    Calibration, timestamps and poses are taken from where the odometry or the raw dataset has them.
    """
    folder = _kitti_camera(path, files.list_folder(path))
    assert folder
    in_camera, sequence = files.by_lowercase_name(folder), folder.absolute().parent
    frames, number = in_camera.get("data", folder), folder.name[6:]
    scene = Scene("KITTI", path, frames, photos.views(frames, frames), from_zero=True)
    scene = scene.selected(options.selection)
    in_sequence, above = files.by_lowercase_name(sequence), files.by_lowercase_name(sequence.parent)
    if not scene.views:
        return scene
    if file := in_sequence.get("calib.txt") or above.get("calib_cam_to_cam.txt"):
        key = f"P{number}" if len(number) == 1 else f"P_rect_{number}"
        [matrix] = kitti.read_calibration(file, **{key: (3, 4)})
        scene = scene.with_camera(Camera.of_matrix(matrix))
    if file := in_sequence.get("times.txt") or in_camera.get("timestamps.txt"):
        scene = scene.with_times(file)
    poses = sequence.parent.parent / "poses" / f"{sequence.name}.txt"
    return scene.with_kitti_poses(poses) if number == "0" and poses.is_file() else scene


def is_challenge_table(path: Path) -> bool:
    """Tells the AISG-SLA challenge's CSV file from a manifest, by its heading."""
    cells = {cell.lower() for row in tables.read_cells(path)[:20] for cell in row.fields}
    words = {re.sub(r"[\s_]", "", cell) for cell in cells}
    return "image" not in words and bool(words & {"filename", "trajectoryid"})


def recognizes_challenge(path: Path, entries: list[Path]) -> bool:
    """Tells whether `path` is a CSV file, or a folder with the challenge's blank submission."""
    is_table = path.suffix.lower() == ".csv" and path.is_file()
    return is_table or any(entry.name.lower() == _BLANK_SUBMISSION for entry in entries)


def read_challenge(path: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the challenge table at `path` as a scene, with each drive as a sequence."""
    path = files.by_lowercase_name(path)[_BLANK_SUBMISSION] if path.is_dir() else path
    rows, beside = trajectories.read_challenge_table(path), files.by_lowercase_name(path.parent)
    first_row = {row.drive: -n for n, row in enumerate(reversed(rows))}
    order = sorted(range(len(rows)), key=lambda n: (first_row[rows[n].drive], rows[n].seconds))
    in_folder, views = functools.cache(files.by_lowercase_name), {}
    for number, row in enumerate(rows[n] for n in order):
        named = beside.get(f"train_images-{row.drive}".lower()), beside.get("test_images")
        folders = [folder for folder in (*named, path.parent) if folder and folder.is_dir()]
        candidates = [folder / row.filename for folder in folders]
        candidates += filter(None, (in_folder(f).get(row.filename.lower()) for f in folders))
        image = next(filter(Path.is_file, candidates), candidates[0])
        if image in views:
            raise InputError(f"{path}: has two rows for {row.filename}")
        attributes = {
            "time": row.seconds,
            "cam_from_world": row.cam_from_world,
            "sequence": row.drive,
        }
        views[image] = View.of_file(image, row.filename, number, **attributes)
    position_of = {n: position for position, n in enumerate(order)}
    table = [(row, position_of[n]) for n, row in enumerate(rows)]
    scene = Scene("AISG-SLA", path, path.parent, list(views.values()), table=table)
    return photos.with_camera_beside(scene.selected(options.selection), path.parent)
