"""The reader of a video as a scene. Frames are extracted as JPEG files, for random access."""

from pathlib import Path
from typing import Any

from croco_jax.data.scene import FrameSelection, ReadOptions, Scene, View
from croco_jax.formats import images, video
from croco_jax.utils import files, messages, output_folder
from croco_jax.utils.stage import run_once, stored_result

_RECORD = "frames.json"


class _EmptySelectionError(Exception):
    """No frame is selected. The caller refuses that, and the frames saved earlier stay."""


def frame_name(video_name: str, number: int) -> str:
    """Returns the name that a video's frame has in datasets and results, such as `walk.mp4#7`."""
    return f"{video_name}#{number}"


def _extract(path: Path, folder: Path, selection: FrameSelection) -> list[tuple[int, float, Path]]:
    """Saves the selected frames once, and returns the number, timestamp and file of each."""
    record = folder / _RECORD
    if folder.exists() and not record.exists():
        present = (file.name for file in files.list_folder(folder))
        output_folder.require_ours(folder, present, listed=())

    def file(number: int) -> Path:
        return folder / f"{number:06d}.jpg"

    def saved_files(result: dict[str, Any]) -> list[Path]:
        return [file(number) for number, _ in result.get("frames", ())]

    def save_frames() -> dict[str, Any]:
        frames = []
        decoded = video.read_frames(path, selection.filter(), selection.last, whole=True)
        with messages.progress_bar("decode", "frame", delay=3) as bar:
            for number, time, image in decoded:
                if not record.exists():  # It shows the folder to be ours after an interruption.
                    files.write_record(record, {})
                files.write_atomically(file(number), images.encode_jpeg(image))
                frames.append((number, time))
                bar.update()
        if not frames:
            raise _EmptySelectionError
        for stale in set(saved_files(stored_result(record))) - set(map(file, dict(frames))):
            stale.unlink(missing_ok=True)
        return {"frames": frames}

    signature = files.digest([path.name, files.size_and_mtime(path), selection])
    try:
        saved = run_once(record, signature, save_frames, saved_files)
    except _EmptySelectionError:
        return []
    return [(number, time, file(number)) for number, time in saved["frames"]]


def recognizes(path: Path, entries: list[Path]) -> bool:
    """Tells whether `path` is a video file."""
    return path.suffix.lower() in video.SUFFIXES and path.is_file()


def read_scene(path: Path, root: Path, options: ReadOptions) -> Scene:
    """Reads the video `path`. It has views only if `options` give a folder for its frames."""
    selection, folder, views = options.selection, options.frames_folder, []
    if folder:
        saved = _extract(path, folder, selection)
        views = [
            View.of_file(file, frame_name(path.name, n), n, time=time) for n, time, file in saved
        ]
    return Scene("video", path, folder or root, views, video=video.read_tags(path))
