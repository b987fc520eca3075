"""The reader of 7-Scenes: `<scene>/seq-NN/frame-NNNNNN.{color.png,depth.png,pose.txt}`."""

import re
from pathlib import Path

from croco_jax.data.readers import rgbd
from croco_jax.data.scene import View
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

NAME = "7-Scenes"
_FILE = re.compile(
    r"frame-(\d+)\.(color(?=\.(?:png|jpe?g)$)|depth(?=\.png$)|pose(?=\.txt$))", re.IGNORECASE
)
SEQUENCE = re.compile(r"seq-?\d+", re.IGNORECASE)
# The release's colour is not registered to its depth, and fits a shorter focal length.
_DEPTH_CAMERA = Camera(585.0, 585.0, 320.0, 240.0)
COLOR_CAMERA = Camera(525.0, 525.0, 320.0, 240.0)


def _has_frames(entries: list[Path]) -> bool:
    """Tells whether `entries` include depth or poses. Colour alone is a folder of photos."""
    matches = (_FILE.match(entry.name) for entry in entries)
    return any(match and match[2].lower() != "color" for match in matches)


def _sequences(entries: list[Path]) -> list[Path]:
    folders = (entry for entry in entries if SEQUENCE.fullmatch(entry.name) and entry.is_dir())
    return [folder for folder in folders if _has_frames(files.list_folder(folder))]


def _is_published(sequence: Path) -> bool:
    """Tells whether a sequence is from the release, whose scenes have a `TrainSplit.txt`."""
    return any((folder / "TrainSplit.txt").is_file() for folder in sequence.resolve().parents[:2])


def has_its_depth_camera(depth: Path, camera: Camera) -> bool:
    """Tells whether a depth map has the name and the intrinsics of one from the release."""
    return camera == _DEPTH_CAMERA and bool(_FILE.match(depth.name))


def recognizes(entries: list[Path]) -> bool:
    """Tells whether a folder with these `entries` is a 7-Scenes scene or sequence."""
    return _has_frames(entries) or bool(_sequences(entries))


def read(folder: Path, root: Path) -> list[View]:
    """Returns the views of the sequence or scene in `folder`, with names relative to `root`.

    The sequences of a scene share a world frame.
    """
    entries = files.list_folder(folder)
    sequences = _sequences(entries)
    if _has_frames(entries):
        sequences.insert(0, folder)
    views = []
    for sequence in sequences:
        matches = ((_FILE.match(path.name), path) for path in files.list_folder(sequence))
        frames = rgbd.numbered_frames(
            sequence, ((int(match[1]), match[2].lower(), path) for match, path in matches if match)
        )
        file = rgbd.intrinsics_file(sequence, sequence.resolve().parent, folder)
        depth = rgbd.depth_camera(sequence, frames, file, _DEPTH_CAMERA)
        color = COLOR_CAMERA if depth == _DEPTH_CAMERA else depth
        assumed = not file and not _is_published(sequence)
        views += rgbd.completed(frames, root, color, depth, 1000, assumed)
    return views
