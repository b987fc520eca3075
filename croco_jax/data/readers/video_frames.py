"""A video's frames as JPEG files, which can be read in any order."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from croco_jax import files, host
from croco_jax.formats import images, video

_RECEIPT = "frames.json"


def extract(
    path: Path, folder: Path, wanted: Callable[[int], bool], last: float, choice: Any
) -> tuple[list[tuple[int, float, Path]], int]:
    """The number, time and file of each wanted frame, and how many frames were passed.

    It is done once for a video and a `choice`, which must tell what `wanted` does.
    """
    receipt, signature = folder / _RECEIPT, files.digest([path.name, files.stamp(path), choice])
    stored = files.read_json(receipt) if receipt.exists() else {"frames": []}

    def file(number: int) -> Path:
        return folder / f"{number:06d}.jpg"

    if stored.get("signature") != signature or not all(
        file(n).exists() for n, _ in stored["frames"]
    ):
        receipt.unlink(missing_ok=True)
        for number, _ in stored["frames"]:
            file(number).unlink(missing_ok=True)
        stored = {"signature": signature, "frames": [], "count": 0}

        def counted(number: int) -> bool:
            stored["count"] = number + 1
            return wanted(number)

        with host.progress_bar("decode", "frame", delay=3) as bar:
            for number, time, image in video.read_frames(path, counted, last):
                files.write_atomically(file(number), images.encode_jpeg(image))
                stored["frames"].append((number, time))
                bar.update()
        files.write_json(receipt, stored)
    return [(number, time, file(number)) for number, time in stored["frames"]], stored["count"]
