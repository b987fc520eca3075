"""Computing depth hints for stereo footage, on all cores, where they are missing, stale or damaged.

A hint is the disparity that semi-global matching finds (`matching/sgm.py`). The stored format is
described in `data/hints.py`.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from croco_jax.data import hints, splits, stereo_frames, stereo_rig
from croco_jax.data.hints import HintSettings
from croco_jax.data.readers import manifest
from croco_jax.data.scene import Scene, evenly_spaced
from croco_jax.data.splits import TRAIN
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Baselines, Rig
from croco_jax.errors import DamagedFileError, InputError, system_failure
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.matching import sgm
from croco_jax.utils import files, host, messages, output_folder
from croco_jax.utils.output_folder import JobShard

_log = logging.getLogger(__name__)

_PREVIEW = "preview.png"


def rig_disparity_ranges(rig: Rig, width: int, nearest: float | None = None) -> list[int]:
    """Returns the numbers of disparities with which semi-global matching is run for a rig.

    Args:
        rig: The rectified stereo rig.
        width: The width at which its images are matched, in pixels.
        nearest: The smallest depth in the scene, in metres. The default is a fixed multiple of the
            baseline, `sgm.NEAREST_IN_BASELINES`.
    """
    baselines = nearest / rig.baseline if nearest else sgm.NEAREST_IN_BASELINES
    return sgm.disparity_ranges(rig.camera.fx * width / rig.size[1] / baselines, width)


def _matching_size(size: tuple[int, int], max_width: int) -> sampling.Size:
    """Returns the size at which images are matched. For KITTI it is the paper's 320x1024."""
    height, width = size
    if width <= max_width:
        return size
    return min(height, 32 * math.ceil(height * max_width / width / 32)), max_width


def _is_up_to_date(path: Path, settings: HintSettings, source_hash: str) -> bool:
    is_current = hints.stored_source_hash(path, settings) == source_hash
    return is_current and hints.is_intact(path.read_bytes())


def _write_pair(out: Path, settings: HintSettings, frame: StereoFrame) -> int:
    """Writes those of a stereo pair's two hints that are not up to date, and counts them."""
    rig, source_hash = frame.rig, hints.source_hash(frame)
    paths = [out / hints.hint_name(view.name) for view in frame.pair()]
    stale = [n for n in (0, 1) if not _is_up_to_date(paths[n], settings, source_hash)]
    if not stale:
        return 0
    for side in stale:
        if hints.is_foreign(paths[side]):
            raise output_folder.not_ours(out, paths[side].relative_to(out))
    stereo_rig.check_sides(rig, frame.files)  # Opening the footage has checked only a sample.
    size = _matching_size(rig.size, settings.width)
    views = [sampling.resize(rig.read(path, side), size) for side, path in enumerate(frame.files)]
    ranges = rig_disparity_ranges(rig, size[1], settings.nearest)
    for side in stale:
        disparity = sgm.fused_hint(views[side], views[1 - side], side, ranges)
        # SGM gives sixteenths of a pixel, whose last bit is noise and takes a seventh of the file.
        # A valid disparity must not be rounded to 0, which means that there is no hint.
        disparity = np.maximum(np.round(8 * disparity), disparity > 0) / 8
        relative = sampling.resize_map(disparity / size[1], rig.size, nearest=True)
        files.write_atomically(paths[side], hints.encode(relative, source_hash, settings))
    return len(stale)


def _write_pair_or_error(out: Path, settings: HintSettings, frame: StereoFrame) -> int | InputError:
    try:
        return _write_pair(out, settings, frame)
    except InputError as error:
        if system_failure(error):
            raise
        return error


def _write_hints(out: Path, settings: HintSettings, frames: Sequence[StereoFrame]) -> int:
    """Returns the number of hints written. Bad pairs are reported once all others are done."""
    # OpenCV and NumPy release the GIL, so one thread for each pair fills the cores.
    opencv_threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with host.thread_pool() as pool:
            pending = pool.map(functools.partial(_write_pair_or_error, out, settings), frames)
            bar = messages.progress_bar("hints", "pair", iterable=pending, total=len(frames))
            results = list(bar)
    finally:
        cv2.setNumThreads(opencv_threads)
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        raise InputError(
            "\n".join([f"{len(errors)} pairs have no hints; the others are done", *errors[:10]])
        )
    return sum(result for result in results if isinstance(result, int))


def _has_hints(out: Path, frames: list[StereoFrame]) -> bool:
    """Tells whether `out` has a hint, of any footage, under the name of one of `frames`."""
    paths = (out / hints.hint_name(view.name) for frame in frames for view in frame.pair())
    return any(path.is_file() and hints.is_marked(path) for path in paths)


def _source_folders(out: Path, frames: list[StereoFrame]) -> list[str]:
    """Returns the folders of footage that `out` has hints for, including that of `frames`.

    Raises:
        InputError: If the new hints would replace those of other footage with the same file names.
    """
    root, marker = str(frames[0].scene.root), out / hints.MARKER
    earlier: list[str] = []
    try:
        earlier = hints.read_marker(marker).sources if marker.exists() else []
    except DamagedFileError:
        if not _has_hints(out, frames):  # It may be the user's own file.
            raise output_folder.not_ours(out, hints.MARKER) from None
        _log.warning(f"{marker}: is damaged, so it is written again")
    if root not in earlier:
        stored = ((f, hints.stored_source_hash(out / hints.hint_name(f.name))) for f in frames)
        fitting = (found == hints.source_hash(frame) for frame, found in stored if found)
        # Without a list of sources, one hint that fits shows that the others are merely stale.
        is_ours = all(fitting) if earlier else (next(fitting, True) or any(fitting))
        if not is_ours:
            raise InputError(
                f"{out}: has hints of {earlier[0] if earlier else 'other footage'} under the same "
                "names; choose another --out, or give a folder above both as the source"
            )
    return list(dict.fromkeys([*earlier, root]))


def _write_preview(out: Path, frames: list[StereoFrame]) -> float:
    """Visualises four frames' hints, and returns the fraction of their pixels that have one."""
    rows: list[list[Any]] = []
    coverage = []
    for frame in evenly_spaced(frames, 4):
        image = frame.rig.read(frame.files[0], 0)
        stored = [hints.read_hint(out / hints.hint_name(view.name)) for view in frame.pair()]
        disparities = [np.where(hint > 0, hint * image.shape[1], np.nan) for hint in stored]
        largest = visualization.value_range(*disparities)[1]
        rows.append([image, *(visualization.value_panel(d, 0, largest, "px") for d in disparities)])
        coverage.append(np.isfinite(disparities).mean())
    captions = ["left view, rectified", "its hint (black: none)", "the right view's"]
    grid = visualization.image_grid(rows, [captions])
    output_folder.publish(out, {_PREVIEW: images.encode_png(grid)})
    return float(np.mean(coverage))


def _open_footage(
    path: str, out: Path, baseline: float | None
) -> tuple[list[Scene], list[tuple[float, float]]]:
    """Opens footage with the given `baseline`, or with that of an earlier command for `out`.

    Returns:
        The scenes, and the rescaled baselines of all footage that `out` has hints for.
    """
    low, high = stereo_rig.BASELINE_RANGE
    if baseline is not None and not low <= baseline <= high:
        raise InputError(f"--baseline={baseline:g}: must be in metres, from {low:g} to {high:g}")
    earlier = Baselines()
    with contextlib.suppress(DamagedFileError):  # `_source_folders` deals with that.
        earlier = hints.stored_baselines(str(out))
    scenes = stereo_frames.open_footage(path, earlier._replace(given=baseline))
    rigs = [scene.rig for scene in scenes if scene.rig]
    rescaled = dict(stereo_rig.rescaled_baselines(rigs))
    if baseline and not all(rig.stated_baseline for rig in rigs):
        raise InputError(f"--baseline: rescales a calibration file, and {path} is in metres anyway")
    if baseline and max(rescaled) > 1.05 * min(rescaled):
        raise InputError(
            f"--baseline: {path} has several rigs, with baselines from {min(rescaled):.4g} to "
            f"{max(rescaled):.4g}; convert their calibrations to metres"
        )
    return scenes, sorted((dict(earlier.known) | rescaled).items())


def build(
    source: str,
    out: Path,
    settings: HintSettings,
    shard: JobShard | None = None,
    baseline: float | None = None,
) -> dict[str, Any]:
    """Writes a hint for both views of every stereo pair, unless it is up to date.

    Args:
        source: A folder of stereo footage, or `DIR@LIST` for the frames of a split list.
        out: A local folder outside the footage.
        settings: The matching width and the smallest depth.
        shard: Which of several parallel commands this is. The last to finish writes the preview.
        baseline: The true baseline in metres, for a calibration in another unit.

    Returns:
        The result that `croco-jax hints` prints.
    """
    shard = shard or JobShard()
    path, split = splits.parse_path(source)
    scenes, baselines = _open_footage(path, out, baseline)
    _, frames = stereo_frames.frames_of(path, scenes, split or splits.ALL, TRAIN)
    frames = list({frame.files: frame for frame in frames}.values())  # One for each stereo pair.
    root = frames[0].scene.root
    is_searched = frames[0].scene.layout != manifest.NAME
    if out.resolve() == root or (is_searched and root in out.resolve().parents):
        raise InputError(f"--out={out}: lies in {root}, where hints would pass for images")
    top_folders = {view.name.partition("/")[0] for frame in frames for view in frame.pair()}
    # A folder with hints is ours even if it has lost its marker.
    outputs = [] if _has_hints(out, frames) else [_PREVIEW, *top_folders]
    with output_folder.held(out, hints.MARKER, outputs, shard):
        marker = {"format": hints.FORMAT, "settings": settings.model_dump()}
        if baselines:
            marker["baselines"] = baselines
        files.write_record(out / hints.MARKER, marker | {"sources": _source_folders(out, frames)})
        shard_frames = shard.select(frames)
        written = _write_hints(out, settings, shard_frames)
        if not shard.finish(out, [[frame.name for frame in frames], marker]):
            return {"images": 2 * len(shard_frames), "made": written, "complete": False}
        coverage = _write_preview(out, frames)
    result = {
        "images": 2 * len(frames),
        "made": written,
        "covered": round(coverage, 3),
        "preview": str(out / _PREVIEW),
    }
    if shard.total > 1:
        result["complete"] = True
    return result
