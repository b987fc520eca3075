"""Making the hints of some footage, on all cores, and only those that are missing or stale."""

import functools
import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from croco_jax.data import hints, stereo_frames, stereo_rig
from croco_jax.data.hints import HintSettings
from croco_jax.data.scene import evenly_spaced
from croco_jax.data.splits import TRAIN
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Rig
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.matching import sgm
from croco_jax.utils import files, host, messages, output_folder
from croco_jax.utils.output_folder import JobShard

PREVIEW = "preview.png"


def rig_disparity_ranges(rig: Rig, width: int, nearest: float | None = None) -> list[int]:
    """For its images at that width, and things no closer than `nearest` metres."""
    baselines = nearest / rig.baseline if nearest else sgm.NEAREST_IN_BASELINES
    return sgm.disparity_ranges(rig.camera.fx * width / rig.size[1] / baselines, width)


def _matched_size(size: tuple[int, int], width: int) -> sampling.Size:
    """For KITTI, the paper's 320x1024."""
    return (
        size
        if size[1] <= width
        else (min(size[0], 32 * math.ceil(size[0] * width / size[1] / 32)), width)
    )


def _make(out: Path, settings: HintSettings, frame: StereoFrame) -> int:
    """Both views of the frame's pair. Returns how many it had to make."""
    rig, source = frame.rig, hints.source_hash(frame)
    paths = [out / hints.hint_name(view.name) for view in frame.pair()]
    missing = [side for side in (0, 1) if hints.stored_source_hash(paths[side], settings) != source]
    if theirs := [paths[side] for side in missing if hints.is_foreign(paths[side])]:
        raise output_folder.not_ours(out, theirs[0].relative_to(out))
    if missing:
        stereo_rig.check_sides(rig, frame.files)  # Opening the footage has checked only some.
        size = _matched_size(rig.size, settings.width)
        views = [sampling.resize(rig.read(p, n), size) for n, p in enumerate(frame.files)]
    for side in missing:
        disparity = sgm.fused_hint(
            views[side], views[1 - side], side, rig_disparity_ranges(rig, size[1], settings.nearest)
        )
        # The last bit of its sixteenths is noise, and a seventh of the file.
        disparity = np.maximum(np.round(8 * disparity), disparity > 0) / 8
        shares = sampling.resize_map(disparity / size[1], rig.size, nearest=True)
        files.write_atomically(paths[side], hints.encode(shares, source, settings))
    return len(missing)


def _try(out: Path, settings: HintSettings, frame: StereoFrame) -> int | InputError:
    try:
        return _make(out, settings, frame)
    except InputError as error:
        return error


def _sources(out: Path, frames: list[StereoFrame]) -> list[str]:
    """The folders that `out` has hints of, with this one, which must not replace another's."""
    root, known = str(frames[0].scene.root), []
    if (out / hints.MARKER).exists():
        stored = files.read_json(out / hints.MARKER)
        files.check_format(out / hints.MARKER, stored, hints.FORMAT)
        known = stored.get("sources", [])
    for frame in frames if known and root not in known else ():
        there = hints.stored_source_hash(out / hints.hint_name(frame.name))
        if there and there != hints.source_hash(frame):
            raise InputError(
                f"{out}: has hints of {known[0]} under the same names; choose another --out, or "
                "give a folder above both as the source"
            )
    return list(dict.fromkeys([*known, root]))


def _preview(out: Path, frames: list[StereoFrame]) -> float:
    """Returns the share of the pictured pixels that have a hint."""
    rows, covered = [], []
    for frame in evenly_spaced(frames, 4):
        image = frame.rig.read(frame.files[0], 0)
        both = [hints.read_hint(out / hints.hint_name(view.name)) for view in frame.pair()]
        both = [np.where(shares > 0, shares, np.nan) for shares in both]
        rows.append(
            [
                image,
                *(
                    visualization.colorize_values(shares, 0, visualization.value_range(*both)[1])
                    for shares in both
                ),
            ]
        )
        covered.append(np.isfinite(both).mean())
    sheet = visualization.image_grid(
        rows, [["left view, rectified", "its hint: near is red, none is black", "the right view's"]]
    )
    output_folder.publish(out, {PREVIEW: images.encode_png(sheet)})
    return float(np.mean(covered))


def build(
    source: str, out: Path, settings: HintSettings, share: JobShard | None = None
) -> dict[str, Any]:
    share = share or JobShard()
    _, _, frames = stereo_frames.select(source, "all", TRAIN)
    frames = list({frame.files: frame for frame in frames}.values())
    root = frames[0].scene.root
    if out.resolve() == root or root in out.resolve().parents:
        raise InputError(f"--out={out}: lies in {root}, where hints would pass for images")
    tops = {view.name.partition("/")[0] for frame in frames for view in frame.pair()}
    with output_folder.held(out, hints.MARKER, [PREVIEW, *tops], share):
        marker = {"format": hints.FORMAT, "settings": settings.model_dump()}
        files.write_json(out / hints.MARKER, marker | {"sources": _sources(out, frames)})
        own = share.select(frames)
        # OpenCV and NumPy leave Python's lock free, so threads fill the cores.
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        try:
            with host.thread_pool() as pool:
                made = pool.map(functools.partial(_try, out, settings), own)
                results = list(
                    messages.progress_bar("hints", "pair", iterable=made, total=len(own))
                )
        finally:
            cv2.setNumThreads(threads)
        if errors := [str(result) for result in results if isinstance(result, InputError)]:
            raise InputError(
                "\n".join([f"{len(errors)} pairs have no hints; the others are done", *errors[:10]])
            )
        made_now = sum(result for result in results if isinstance(result, int))
        if not share.finish(out, [[frame.name for frame in frames], marker]):
            return {"images": 2 * len(own), "made": made_now, "complete": False}
        covered = _preview(out, frames)
    result = {"images": 2 * len(frames), "made": made_now, "covered": round(covered, 3)}
    return (
        result | {"preview": str(out / PREVIEW)} | ({"complete": True} if share.total > 1 else {})
    )
