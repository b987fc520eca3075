"""Reading and writing COLMAP's sparse models, with the checks that COLMAP leaves out.

COLMAP's writer does not report a failed write. Its reader believes every count in a binary file,
and reads on past the end until memory runs out. So each file's records are walked here first.
"""

import os
import signal
import struct
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax.errors import InputError, RunError, system_failure
from croco_jax.utils import messages

# The files of a model in the order in which COLMAP reads them, each with those that it refers to.
_REFERS_TO = {
    "cameras": (),
    "rigs": ("cameras",),
    "frames": ("rigs",),
    "images": ("cameras", "rigs", "frames"),
    "points3D": ("images",),
}
_POSE_BYTES = 56
_MAX_COORDINATE = 1e15  # No scene is this large, in any unit.
_MAX_SIDE = 2**20  # Pixels.
_UINT32, _UINT64 = struct.Struct("<I").unpack_from, struct.Struct("<Q").unpack_from


def configure_logging() -> None:
    """Sends COLMAP's log to stderr with `--verbose`, and silences it otherwise."""
    import pycolmap

    log = pycolmap.logging
    log.logtostderr = True  # Otherwise it also fills files in the temporary folder.
    log.minloglevel = int(log.INFO if messages.is_verbose() else log.FATAL)
    # On import, pycolmap replaces Python's handler of SIGTERM by one that prints a stack trace.
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def suffix_of_model(folder: Path) -> str | None:
    """Returns the suffix of the files that COLMAP would read, or None if `folder` has no model."""
    for suffix in (".bin", ".txt"):
        if all(
            (folder / f"{name}{suffix}").is_file() for name in ("cameras", "images", "points3D")
        ):
            return suffix
    return None


def image_name(image: Any) -> str:
    """Returns the name of a `pycolmap.Image` as Python spells file names, even if not in UTF-8."""
    try:
        return str(image.name)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


# Each of these functions returns the end of the binary record that begins at `start`.


def to_matrix(pose: Any) -> np.ndarray:
    """Returns a `pycolmap.Rigid3d` as a 4x4 matrix."""
    return np.vstack([pose.matrix(), [0, 0, 0, 1]])


def _end_of_camera(content: bytes, start: int) -> int:
    import pycolmap

    model = pycolmap.CameraModelId(*struct.unpack_from("<i", content, start + 4))
    return start + 24 + 8 * len(pycolmap.Camera.create_from_model_id(1, model, 1, 1, 1).params)


def _end_of_rig(content: bytes, start: int) -> int:
    sensors = _UINT32(content, start + 4)[0]
    end = start + (16 if sensors else 8)
    for _ in range(sensors - 1):  # All but the reference sensor may have a pose.
        end += 9 + (_POSE_BYTES if content[end + 8] else 0)
    return end


def _end_of_frame(content: bytes, start: int) -> int:
    return start + 12 + _POSE_BYTES + 16 * _UINT32(content, start + 8 + _POSE_BYTES)[0]


def _end_of_image(content: bytes, start: int) -> int:
    after_name = content.index(b"\0", start + 8 + _POSE_BYTES) + 1
    return after_name + 8 + 24 * _UINT64(content, after_name)[0]


def _end_of_point(content: bytes, start: int) -> int:
    return start + 51 + 8 * _UINT64(content, start + 43)[0]


_END_OF_RECORD: dict[str, Callable[[bytes, int], int]] = {
    "cameras": _end_of_camera,
    "rigs": _end_of_rig,
    "frames": _end_of_frame,
    "images": _end_of_image,
    "points3D": _end_of_point,
}


def _is_complete(path: Path) -> bool:
    """Tells whether a binary file holds exactly the records that its counts promise."""
    content, end_of_record, end = path.read_bytes(), _END_OF_RECORD[path.stem], 8
    try:
        for _ in range(_UINT64(content)[0]):
            end = end_of_record(content, end)
    except (struct.error, IndexError, OverflowError, ValueError):
        return False
    return end == len(content)


def write_model(model: Any, folder: Path) -> None:
    """Writes a `pycolmap.Reconstruction` into a new `folder`, or raises a `RunError`."""
    folder.mkdir()
    paths = [folder / f"{name}.bin" for name in _REFERS_TO]
    for path in paths:  # If a file cannot be created, COLMAP does not say why.
        path.touch()
    model.write(folder)
    for path in paths:
        if not _is_complete(path):
            raise RunError(
                f"{path}: could not be written in full, as happens when the disk is full. Make "
                "room, and run the same command again"
            )


def encode_model(model: Any) -> dict[str, bytes]:
    """Returns the binary files of a `pycolmap.Reconstruction`, by their names."""
    with tempfile.TemporaryDirectory(prefix="croco-jax-") as scratch:
        write_model(model, folder := Path(scratch, "model"))
        return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


def read_model(folder: Path) -> Any:
    """Reads the binary or text model in `folder` as a `pycolmap.Reconstruction`.

    The format has no checksums, so damage that leaves a plausible number goes unnoticed.

    Raises:
        InputError: If a file is cut short, contradicts another, or holds an impossible value.
    """
    configure_logging()
    suffix = suffix_of_model(folder)
    paths = {name: path for name in _REFERS_TO if (path := folder / f"{name}{suffix}").is_file()}

    def damaged(cause: str, *suspects: str) -> InputError:
        first, *others = (paths[name] for name in suspects if name in paths)
        return InputError(
            f"{' or '.join([str(first), *(path.name for path in others)])}: is part of a damaged "
            f"COLMAP model ({cause}). Copy the model again, or rerun the command that made it"
        )

    for name, path in paths.items():
        if suffix == ".bin" and not _is_complete(path):
            raise damaged("the file is cut short, or a count in it is wrong", name)
        path.open("rb").close()  # COLMAP would not say why it cannot open a file.
    if (model := _parse(folder)) is None:
        name = _first_unreadable(paths)
        raise damaged("a record is malformed, or refers to a missing one", name, *_REFERS_TO[name])
    if not model.num_images():
        raise damaged("it has no images", "images")
    if not model.is_valid():
        raise damaged("its files contradict each other", *reversed(_REFERS_TO))
    if suspects := _with_impossible_values(model):
        raise damaged("a size, pose or position is impossible", *suspects)
    return model


def _parse(folder: Path) -> Any:
    """Returns the model in `folder`, or None if COLMAP refuses it."""
    import pycolmap

    try:
        return pycolmap.Reconstruction(folder)
    except (ValueError, RuntimeError, LookupError) as error:
        if system_failure(error):
            raise
        return None


def _first_unreadable(paths: dict[str, Path]) -> str:
    """Finds the file at which COLMAP stops, which it does not name, by adding one at a time."""
    with tempfile.TemporaryDirectory() as folder:
        for path in paths.values():
            Path(folder, path.name).write_bytes(bytes(8) if path.suffix == ".bin" else b"")
        for name, path in paths.items():
            Path(folder, path.name).unlink()
            Path(folder, path.name).symlink_to(path.absolute())
            if _parse(Path(folder)) is None:
                return name
    return "points3D"


def _with_impossible_values(model: Any) -> tuple[str, ...]:
    """Returns the files that may hold a value which no reconstruction gives. NaN is one."""
    if not all(
        0 < c.width < _MAX_SIDE and 0 < c.height < _MAX_SIDE for c in model.cameras.values()
    ):
        return ("cameras",)
    for image in model.images.values():
        pose = image.cam_from_world()
        unit = (abs(pose.rotation.quat) < 2).all() and abs(pose.rotation.norm() - 1) < 0.01
        if not (unit and (abs(pose.translation) < _MAX_COORDINATE).all()):
            return "images", "frames", "rigs"
        # Undistortion moves some keypoints out of the image, but not by several times its size.
        keypoints = np.array([point.xy for point in image.get_observation_points2D()])
        if not (abs(keypoints) < 100 * max(image.camera.width, image.camera.height)).all():
            return "images", "cameras"
    if not (
        abs(np.array([point.xyz for point in model.points3D.values()])) < _MAX_COORDINATE
    ).all():
        return ("points3D",)
    return ()
