"""The reader of ScanNet, as exported: `<scene>/{color,depth,pose}/N.*` and `intrinsic/`."""

from pathlib import Path

from croco_jax.data.readers import rgbd
from croco_jax.data.scene import View
from croco_jax.errors import InputError
from croco_jax.formats import calibration, depth
from croco_jax.utils import files

NAME = "ScanNet"
_SUFFIXES = {"color": (".jpg", ".jpeg", ".png"), "depth": depth.SUFFIXES, "pose": (".txt",)}


def recognizes(entries: list[Path]) -> bool:
    """Tells whether a folder with these `entries` is a ScanNet scene."""
    named = (entry for entry in entries if entry.name.lower() in (*_SUFFIXES, "intrinsic"))
    folders = {entry.name.lower() for entry in named if entry.is_dir()}
    # Two of the three are enough, so that a missing folder is reported, not overlooked. Colour and
    # depth alone are what any RGB-D camera records.
    return len(folders & _SUFFIXES.keys()) >= 2 and folders != {"color", "depth"}


def read(folder: Path, root: Path) -> list[View]:
    """Returns the views of the scene in `folder`, with names relative to `root`."""
    entries = files.by_lowercase_name(folder)
    frame_files = [
        (int(path.stem), kind, path)
        for kind, suffixes in _SUFFIXES.items()
        if kind in entries
        for path in files.list_folder(entries[kind])
        if path.stem.isdecimal() and path.suffix.lower() in suffixes
    ]
    # Beside PNG maps, other files in `depth/` are copies of them.
    if any(kind == "depth" and path.suffix.lower() == ".png" for _, kind, path in frame_files):
        frame_files = [f for f in frame_files if f[1] != "depth" or f[2].suffix.lower() == ".png"]
    if not frame_files:
        raise InputError(f"{folder}: has no numbered frames such as color/0.jpg and depth/0.png")
    frames = rgbd.numbered_frames(folder, frame_files)
    if "intrinsic" in entries:
        entries |= files.by_lowercase_name(entries["intrinsic"])

    def intrinsics(kind: str) -> Path | None:
        # The second spelling is that of the scannet_frames_25k subset.
        return entries.get(f"intrinsic_{kind}.txt") or entries.get(f"intrinsics_{kind}.txt")

    camera = rgbd.depth_camera(folder, frames, intrinsics("depth") or rgbd.intrinsics_file(folder))
    color = calibration.read_camera(path) if (path := intrinsics("color")) else None
    return rgbd.completed(frames, root, color, camera, units_per_metre=1000)
