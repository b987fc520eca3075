"""Prediction over a whole sequence.

The first pass makes the results that are missing, damaged or stale. While a group of frames is on
the device, other threads read the next group and write the last one. The second pass draws the
preview, whose colour scales can then suit the whole sequence.
"""

import collections
import concurrent.futures
import functools
import json
import logging
import math
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

import croco_jax
from croco_jax.data.scene import FrameSelection, evenly_spaced
from croco_jax.errors import InputError
from croco_jax.formats import visualization
from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Camera
from croco_jax.inference import frames, preview, sequence_results
from croco_jax.inference.batching import Batcher
from croco_jax.inference.frames import Frame, Source
from croco_jax.inference.model import Model, is_same_camera
from croco_jax.inference.sequence_results import PREVIEW, SequenceResults
from croco_jax.tasks.flow_stereo import Displacement
from croco_jax.tasks.task import Predict
from croco_jax.utils import files, host, messages

_log = logging.getLogger(__name__)

_MAX_GROUP, _GROUP_PIXELS = 16, 2**22  # The most frames, and their pixels, that run together.
_MEASURED_FRAMES = 24  # The preview's colour scales come from this many.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class _Input(NamedTuple):
    """A frame that has been read, with a hash of all that its results depend on."""

    frame: Frame
    views: list[Image]
    options: dict[str, Any]
    key: str
    is_current: bool


class _Done(NamedTuple):
    """What the preview needs to know of a frame that has results."""

    stem: str
    key: str
    time: float | None
    shapes: list[tuple[int, ...]]


def _map_ahead(
    pool: concurrent.futures.Executor,
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    ahead: int,
) -> Iterator[_Result]:
    """Is `pool.map`, but takes `items` in the pool too, and only `ahead` of those consumed."""
    iterator = iter(items)

    def submit_next() -> concurrent.futures.Future | None:
        return next((pool.submit(function, item) for item in iterator), None)

    with concurrent.futures.ThreadPoolExecutor(1) as decoder:
        waiting = collections.deque(decoder.submit(submit_next) for _ in range(ahead))
        while future := waiting.popleft().result():
            waiting.append(decoder.submit(submit_next))
            yield future.result()


def _group_size(image: Image) -> int:
    return min(_MAX_GROUP, math.ceil(_GROUP_PIXELS / math.prod(image.shape[:2])))


def _model_digest(model: Model) -> str:
    """Returns a hash of the weights, the settings and the task's code, which may be a user's."""
    weights = [zlib.crc32(np.asarray(a).tobytes()) for a in jax.tree.leaves(model.variables)]
    code = getattr(sys.modules.get(type(model.task).__module__), "__file__", None)
    settings = json.dumps(model.config, sort_keys=True, default=str)
    return files.digest(
        [weights, settings, croco_jax.__version__, code and files.checksum(Path(code))]
    )


class _Prediction:
    """One command's work: a model, its options, and the frames that it runs on."""

    def __init__(
        self,
        model: Model,
        paths: Sequence[Path],
        selection: FrameSelection,
        options: dict[str, Any],
    ):
        self._model, self._task, self._options = model, model.require_task(), options
        if len(paths) > model.view_count:
            raise InputError(f"{paths[1]}: this model takes one view, and so one source")
        is_stereo = tuple(getattr(self._task, "kinds", ())) == ("stereo",)
        wants_rig, baseline = is_stereo and len(paths) == 1, options.get("baseline")
        views_each = model.view_count // len(paths)
        sources = [Source(path, selection, views_each, wants_rig, baseline) for path in paths]
        self._sources = sources
        self.model_digest = _model_digest(model)
        listed = sources[0].listed
        has_partners = listed is not None and all(frame.read_second for frame in listed)
        if wants_rig and not has_partners:
            raise InputError(
                f"{sources[0].path}: a stereo model needs both cameras: give two folders or "
                "videos, LEFT RIGHT, or a folder that holds left/ and right/"
            )
        # A rig's partners are for stereo. Those that a manifest names are for any model.
        is_rig = bool(listed and listed[0].is_left)
        self.is_consecutive = len(sources) < model.view_count and (
            not has_partners or (is_rig and not is_stereo)
        )

    def _frames(self) -> Iterator[Frame]:
        if len(self._sources) == 2:
            return frames.side_by_side(*self._sources)
        source = self._sources[0]
        return frames.consecutive(source) if self.is_consecutive else iter(source)

    def _views(self, frame: Frame) -> list[Image]:
        reads = [frame.read, frame.read_second][: self._model.view_count]
        return [read() for read in reads if read]

    def _upright(self, known: Any, photo: Path | None, view: Image, source: Source) -> Any:
        """Returns the intrinsics of the upright `view`: those `known`, or else its EXIF's."""
        size, turns = view.shape[:2], source.quarter_turns
        if photo:
            known = self._model.intrinsics_of(photo, known)
        elif known and turns and (turns == 2 or Camera(*known).fits_rotated(size)):
            known = Camera(*known).rotated(turns, size[::-1] if turns % 2 else size)
        return known and [float(value) for value in known]

    def _options_of(self, frame: Frame, views: list[Image]) -> dict[str, Any]:
        """Returns the user's options, with the camera of the source where they have none."""
        model, options = self._model, dict(self._options)
        camera = frame.camera
        if "baseline" in model.options and options.setdefault("baseline", frame.baseline) is None:
            camera = None  # Stereo takes intrinsics only together with a baseline.
        if "intrinsics" in model.options:
            if frame.baseline and not frame.photo and options.pop("intrinsics", None):
                _log.warning("--intrinsics is not used: the rig's calibration gives them")
            known = options.get("intrinsics") or camera
            if "second_intrinsics" in model.options:
                photos = frame.photo, frame.second_photo
                shared = is_same_camera(photos, [view.shape[:2] for view in views])
                own = options.get("second_intrinsics") or (shared and options.get("intrinsics"))
                second = own or frame.second_camera or (known if shared else None)
                arguments = second, frame.second_photo, views[1], self._sources[-1]
                options["second_intrinsics"] = self._upright(*arguments)
            options["intrinsics"] = self._upright(known, frame.photo, views[0], self._sources[0])
        return options

    def _read(self, results: SequenceResults, frame: Frame) -> _Input | None:
        views = self._views(frame)
        differ = views[0].shape != views[-1].shape
        if differ and self.is_consecutive and isinstance(self._task, Displacement):
            _log.warning(f"{frame.stem}: has no result, since the next frame has another size")
            return None
        options = self._options_of(frame, views)
        pixels = [(view.shape, files.checksum_of(view.tobytes())) for view in views]
        key = files.digest([self.model_digest, options, pixels])
        return _Input(frame, views, options, key, results.is_current(frame.stem, key))

    def _infer(self, one: _Input, predict: Predict) -> dict[str, np.ndarray]:
        try:
            outputs = self._task.infer(predict, [v[None] for v in one.views], **one.options)
        except InputError as error:
            raise InputError(f"{one.frame.photo or 'frame ' + one.frame.stem}: {error}") from error
        return {name: np.asarray(array[0]) for name, array in outputs.items()}

    def make_results(self, results: SequenceResults) -> tuple[list[_Done], int]:
        """Returns the frames that have results, and how many of those it had to make."""
        batcher, done, made = Batcher(self._model.run), [], 0
        group: list[_Input] = []
        writing: list[concurrent.futures.Future] = []
        count = self._sources[0].count()
        total = count and count - self.is_consecutive
        derived = self._task.points_are_derived

        def finish_writing() -> None:
            while writing:
                writing.pop(0).result()
                bar.update()

        def run_group() -> None:
            functions = [functools.partial(self._infer, one) for one in group]
            outputs = batcher.run(
                functions, min(_group_size(group[0].views[0]), total or _MAX_GROUP)
            )
            finish_writing()
            for one, arrays in zip(group, outputs, strict=True):
                arguments = one.frame.stem, one.key, arrays, one.views, derived
                writing.append(pool.submit(results.save, *arguments))
            group.clear()

        with (
            host.thread_pool(host.cores() + 2) as pool,  # Some wait for the disk.
            messages.progress_bar("predict", "frame", total=total) as bar,
        ):
            read = functools.partial(self._read, results)
            for one in filter(None, _map_ahead(pool, read, self._frames(), _MAX_GROUP // 2)):
                shapes = [view.shape for view in one.views]
                done.append(_Done(one.frame.stem, one.key, one.frame.time, shapes))
                if one.is_current:
                    bar.update()
                    continue
                made += 1
                group.append(one)
                if len(group) >= min(_group_size(each.views[0]) for each in group):
                    run_group()
            if group:
                run_group()
            finish_writing()
        return done, made

    def write_preview(self, results: SequenceResults, done: list[_Done], path: Path) -> None:
        """Writes the task's visualisation of every frame into the video `path`."""

        def draw(stem: str, views: list[Image]) -> Image:
            outputs = {name: array[None] for name, array in results.load(stem).items()}
            return self._task.picture({"first": views[0][None], "second": views[-1][None]}, outputs)

        def measure(one: _Done) -> tuple[list[visualization.Range], tuple[int, ...]]:
            with visualization.video_frame() as ranges:  # They do not depend on the images.
                return ranges, draw(one.stem, [np.zeros(s, np.uint8) for s in one.shapes]).shape

        def draw_frame(frame: Frame) -> Image:
            with visualization.video_frame(ranges):
                return draw(frame.stem, self._views(frame))

        stems = {one.stem for one in done}
        with host.thread_pool() as pool:
            sample = pool.map(measure, evenly_spaced(done, _MEASURED_FRAMES))
            measured, shapes = zip(*sample, strict=True)
            ranges, (height, width, _) = preview.common_ranges(measured), np.max(shapes, axis=0)
            shown = (frame for frame in self._frames() if frame.stem in stems)
            drawn = _map_ahead(pool, draw_frame, shown, _MAX_GROUP // 2)
            preview.write_video(
                path,
                messages.progress_bar("preview", "frame", iterable=drawn, total=len(done), delay=1),
                (int(height), int(width)),
                preview.frame_rate([one.time for one in done]),
            )


def predict(
    model: Model,
    paths: Sequence[Path],
    selection: FrameSelection,
    options: dict[str, Any],
    out: Path,
) -> dict[str, Any]:
    """Writes the results of every frame and a preview video. Running it again resumes it.

    Args:
        model: The trained model.
        paths: The footage. A second source holds the second views, frame for frame.
        selection: The frames to predict.
        options: The options of `Model.predict`, which apply to all frames.
        out: The output folder.

    Returns:
        The result of the command.
    """
    resolved = [str(path.resolve()) for path in paths]
    if str((out / PREVIEW).resolve()) in resolved:
        raise InputError(f"{out / PREVIEW}: a result would replace it; choose another --out")
    prediction = _Prediction(model, paths, selection, options)
    step = selection.every if prediction.is_consecutive else 1
    job = files.digest([prediction.model_digest, options, resolved, step])
    task = model.config["task"]["name"]
    with sequence_results.held(out, task, job) as results, messages.without_repeats():
        done, made = prediction.make_results(results)
        if not done:
            wanted = "two consecutive frames" if prediction.is_consecutive else "frames"
            among = " among those selected" if selection != FrameSelection() else ""
            raise InputError(f"{paths[0]}: has no {wanted}{among}")
        key = files.digest([[one.stem, one.key, one.time] for one in done])
        if not results.is_current("", key):
            with results.new_preview(key) as path:
                prediction.write_preview(results, done, path)
        if results.damaged:
            more = f", and {len(results.damaged) - 1} more" if results.damaged[1:] else ""
            _log.warning(f"{results.damaged[0]}: was damaged, so it was made again{more}")
        results.finish({one.stem for one in done}, whole=selection == FrameSelection())
        return {
            "frames": len(done),
            "made": made,
            "folders": [str(folder) for folder in results.folders(done[0].stem)],
            "bytes": sum(results.size(one.stem) for one in done),
            "preview": str(out / PREVIEW),
        }
