"""A video as a scene. Its frames are extracted as JPEG files, which can be read in any order."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from croco_jax.data.scene import ReadOptions, Scene, View
from croco_jax.formats import images, video
from croco_jax.utils import files, messages, output_folder

_RECEIPT = "frames.json"


def _extract(
    path: Path, folder: Path, wanted: Callable[[int], bool], last: float, choice: Any
) -> list[tuple[int, float, Path]]:
    """The number, time and file of each wanted frame.

    It is done once for a video and a `choice`, which must tell what `wanted` does.
    """
    receipt, signature = (
        folder / _RECEIPT,
        files.digest([path.name, files.size_and_mtime(path), choice]),
    )
    if folder.exists() and not receipt.exists() and (theirs := files.list_folder(folder)):
        raise output_folder.not_ours(folder, theirs[0].name)
    old = files.read_json(receipt) if receipt.exists() else {"frames": []}

    def file(number: int) -> Path:
        return folder / f"{number:06d}.jpg"

    frames = old["frames"]
    if old.get("signature") != signature or not all(file(n).exists() for n, _ in frames):
        frames = []
        with messages.progress_bar("decode", "frame", delay=3) as bar:
            for number, time, image in video.read_frames(path, wanted, last, whole=True):
                if not frames:
                    files.write_json(receipt, {"frames": old["frames"]})
                files.write_atomically(file(number), images.encode_jpeg(image))
                frames.append((number, time))
                bar.update()
        if frames:
            for number in dict(old["frames"]).keys() - dict(frames).keys():
                file(number).unlink(missing_ok=True)
            files.write_json(receipt, {"signature": signature, "frames": frames})
    return [(number, time, file(number)) for number, time in frames]


def recognizes(path: Path, entries: list[Path]) -> bool:
    return path.suffix.lower() in video.SUFFIXES and path.is_file()


def read_scene(path: Path, root: Path, reading: ReadOptions) -> Scene:
    selection, folder, views = reading.selection, reading.frames_folder, []
    if folder:
        saved = _extract(path, folder, selection.filter(), selection.last, selection)
        views = [View.of_file(file, f"{path.name}#{n}", n, time=time) for n, time, file in saved]
    return Scene("video", path, folder or root, views, video=video.read_tags(path))
