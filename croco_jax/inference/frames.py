"""The frames that `predict` reads from a folder, a video or any other scene, and their names."""

import collections
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from croco_jax.data import sources
from croco_jax.data.readers import (
    captures,
    manifest,
    nerfstudio,
    photos,
    stereo_footage,
    video_frames,
)
from croco_jax.data.scene import FrameSelection, ReadOptions, Scene, View
from croco_jax.data.stereo_rig import Baselines
from croco_jax.errors import InputError
from croco_jax.formats import images, video
from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Camera
from croco_jax.utils import files

_log = logging.getLogger(__name__)

# Unlike a scene, a sequence may have a single photo.
_PHOTOS = sources.PHOTOS._replace(recognizes=lambda _, entries: any(map(photos.is_photo, entries)))
_LAYOUTS = (
    *(sources.CHALLENGE, sources.KITTI, sources.RGBD, sources.NERFSTUDIO, sources.COLMAP),
    *(sources.STEREO, sources.VIDEO, _PHOTOS),
)


class Frame(NamedTuple):
    """One frame of a source.

    Attributes:
        stem: The name of its results, without a suffix. No other frame has it.
        number: Its number, by which it is selected.
        read: Returns its upright RGB image.
        sequence: Is equal for the frames of one unbroken stretch of footage.
        time: Its timestamp in seconds, if that is known.
        photo: Its file, if `read` returns that as it is.
        camera: The intrinsics that its source gives.
        read_second: Returns the image of its partner, such as the right camera's.
        second_photo: Its partner's `photo`.
        second_camera: Its partner's `camera`.
        is_left: Whether it is the left view of a stereo rig.
        baseline: The distance to the right camera, in metres.
    """

    stem: str
    number: int
    read: Callable[[], Image]
    sequence: object = None
    time: float | None = None
    photo: Path | None = None
    camera: Camera | None = None
    read_second: Callable[[], Image] | None = None
    second_photo: Path | None = None
    second_camera: Camera | None = None
    is_left: bool = False
    baseline: float | None = None

    def paired_with(self, partner: "Frame") -> "Frame":
        """Returns this frame with `partner` as its second view."""
        return self._replace(
            read_second=partner.read,
            second_photo=partner.photo,
            second_camera=partner.camera,
            baseline=None,
        )


def is_sequence(path: Path) -> bool:
    """Tells whether `path` is a folder, a video or another scene, and not one image."""
    if sources.names_manifest(path) or nerfstudio.project_folder(path).is_dir():
        return True
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    return sources.recognize(path, [], path.parent, _LAYOUTS) is not None


def distinct_stems(names: Sequence[str]) -> list[str]:
    """Returns the stem of each of the paths `names`, with as much more as tells them apart.

    If stems are equal in two folders, all keep their folder. Those that are equal within a folder
    keep their suffix, and a repeated path gets its position. Case does not tell names apart.
    """

    def repeated(stems: list[str]) -> list[bool]:
        counts = collections.Counter(stem.casefold() for stem in stems)
        return [counts[stem.casefold()] > 1 for stem in stems]

    paths = [Path(os.path.normpath(Path(name).absolute())) for name in names]
    stems = [path.stem for path in paths]
    if len({(p.parent, p.stem.casefold()) for p in paths}) > len({s.casefold() for s in stems}):
        top = os.path.commonpath([path.parent for path in paths])
        stems = [path.relative_to(top).with_suffix("").as_posix() for path in paths]
    stems = [
        s + p.suffix if twice else s
        for s, p, twice in zip(stems, paths, repeated(stems), strict=True)
    ]
    while any(is_repeated := repeated(stems)):
        stems = [f"{stem}-{n}" if is_repeated[n] else stem for n, stem in enumerate(stems)]
    return stems


def _open_scenes(path: Path, stereo: bool, baseline: float | None) -> list[Scene]:
    """Opens the scene at `path` or, if there is none, all those in the folders below it."""
    entries, root = (files.list_folder(path), path) if path.is_dir() else ([], path.parent)
    layouts = (sources.STEREO, *_LAYOUTS) if stereo else _LAYOUTS  # A KITTI drive has two layouts.
    found = sources.recognize(path, entries, root, layouts)
    locations = [found] if found else list(sources.find_scenes(path, layouts))
    subfolders = filter(Path.is_dir, entries) if found and found.layout is _PHOTOS else ()
    if below := list(filter(photos.in_folder, subfolders)):
        _log.warning(f"{path}: has images itself, so those in {below[0].name}/ are left out")
    folders = {one.path: photos.in_folder(one.path) for one in locations if one.layout is _PHOTOS}
    maps = photos.derived_folders(folders, root) if len(folders) > 1 else set()
    if maps:
        _log.info(f"Left out {len(maps)} folders of maps or smaller copies, such as {min(maps)}")
    locations = [one for one in locations if one.path not in maps]
    if not locations:
        suffixes = " ".join(photos.SUFFIXES)
        raise InputError(f"{path}: has no images ({suffixes}). {manifest.advice(path)}")
    scenes, calibrated = [], []
    for location in locations:
        folder, layout = location.path, location.layout
        if layout is sources.STEREO and not stereo_footage.is_calibrated(folder, root):
            scenes.append(_uncalibrated_rig(folder, root))
        elif layout is sources.RGBD and captures.is_unposed_seven_scenes(files.list_folder(folder)):
            calibrated.append(location._replace(layout=_PHOTOS))
        else:
            calibrated.append(location)
    options = ReadOptions(baselines=Baselines(given=baseline))
    try:
        return scenes + sources.open_scenes(calibrated, options)
    except InputError as error:
        if any(location.layout is sources.RGBD for location in calibrated):
            advice = "To predict without its depth and poses, give the folder of its colour images"
            raise InputError(f"{error}. {advice}") from error
        raise


def _uncalibrated_rig(folder: Path, root: Path) -> Scene:
    """Returns left and right folders as they are. Disparity needs no calibration."""
    left, right = (
        [View.of_file(path, os.path.relpath(path, root), n) for n, path in enumerate(paths)]
        for paths in zip(*stereo_footage.pairs_in(folder), strict=True)
    )
    return Scene(stereo_footage.CUSTOM, folder, root, left, right_views=right)


def _reader(scene: Scene, view: View, side: int) -> Callable[[], Image]:
    if scene.rig:
        return functools.partial(scene.rig.read, view.files[0], side)
    return functools.partial(images.read_photo, view.files[0]) if view.files else view.read_image


def _frames_of(scenes: list[Scene]) -> list[Frame]:
    names = [str(v.files[0] if v.files else s.root / v.name) for s in scenes for v in s.views]
    stems, frames = iter(distinct_stems(names)), []
    for position, scene in enumerate(scenes):
        rig = scene.rig
        if any(any(v.distortion.terms) or v.distortion.fisheye for v in scene.views):
            _log.warning(f"{scene.path}: its lens distorts, and the model takes it for a pinhole")
        numbers = [view.index for view in scene.views]
        if scene.right_views:  # Its reader counts positions, and `--frames` goes by the names.
            numbers = photos.numbers_of([view.name for view in scene.views])
        for view, right, number in itertools.zip_longest(scene.views, scene.right_views, numbers):
            frame = Frame(
                next(stems),
                number,
                _reader(scene, view, 0),
                sequence=(position, view.sequence),
                time=view.time,
                photo=view.files[0] if view.files and not rig else None,
                camera=rig.camera if rig else view.camera,
                read_second=_reader(scene, right, 1) if right else None,
                is_left=bool(right),
                baseline=rig.baseline if rig else None,
            )
            frames.append(frame)
    return frames


def _frames_of_manifest(path: Path, view_count: int) -> list[Frame]:
    """Returns a frame for each image or pair. Ground truth is not needed, and so is not checked."""
    listed = manifest.read_named(str(path))
    assert listed
    if view_count == 1:  # An image has a row for each of its partners.
        listed = listed._replace(rows=list({row.name: row for row in listed.rows}.values()))
    elif listed.has("second"):
        listed = listed.having("second")
    scenes = listed.scenes()
    frames: list[Frame] = []
    stems = distinct_stems([row.text("image") for scene in scenes for row in scene.rows])
    for scene in scenes:
        for row, time in zip(scene.rows, scene.times(), strict=True):
            second = row.file("second") if "second" in row.cells else None
            baseline = row.positive("baseline") if "baseline" in row.cells else None
            frame = Frame(
                stems[len(frames)],
                row.number if len(scenes) == 1 else len(frames),
                functools.partial(images.read_photo, row.file("image")),
                sequence=row.scene,
                time=time,
                photo=row.file("image"),
                camera=row.camera(),
                read_second=functools.partial(images.read_photo, second) if second else None,
                second_photo=second,
                is_left=bool(baseline) or "disparity" in row.cells,
                baseline=baseline,
            )
            frames.append(frame)
    return frames


class Source:
    """The selected frames of a folder, a video or another scene. It can be iterated many times.

    A video is decoded as it is iterated. Other images are read when they are asked for.

    Args:
        path: The folder or file.
        selection: The frames to keep.
        view_count: The number of views that this source must give for each frame, 1 or 2.
        stereo: Whether both cameras of a rig are wanted.
        baseline: The true baseline in metres, for a rig that was calibrated in another unit.

    Attributes:
        quarter_turns: The clockwise 90° rotations by which a video's frames are made upright.
        listed: The frames, or None for a video.
    """

    def __init__(
        self,
        path: Path,
        selection: FrameSelection,
        view_count: int = 1,
        stereo: bool = False,
        baseline: float | None = None,
    ):
        self.path, self._selection = path, selection
        self.quarter_turns = 0
        self.listed: list[Frame] | None = None
        if video_frames.recognizes(path, []):
            self.quarter_turns = video.read_tags(path).quarter_turns
            return
        if sources.names_manifest(path):
            frames = _frames_of_manifest(path, view_count)
        else:
            frames = _frames_of(_open_scenes(nerfstudio.project_folder(path), stereo, baseline))
        wanted = selection.filter()  # Only now, so that the stems do not depend on the selection.
        self.listed = [frame for frame in frames if wanted(frame.number)]

    def __iter__(self) -> Iterator[Frame]:
        if self.listed is not None:
            yield from self.listed
            return
        selection = self._selection
        for number, time, image in video.read_frames(self.path, selection.filter(), selection.last):
            yield Frame(f"{number:06d}", number, image.view, time=time)

    def count(self) -> int | None:
        """Returns the number of frames. For a video, it relies on what the file states, if any."""
        if self.listed is not None:
            return len(self.listed)
        return sum(map(self._selection.filter(), range(video.stated_count(self.path)))) or None


def consecutive(source: Source) -> Iterator[Frame]:
    """Yields each frame with the next one of its sequence as its partner."""
    read_once = (frame._replace(read=functools.cache(frame.read)) for frame in source)
    for frame, following in itertools.pairwise(read_once):
        if frame.sequence == following.sequence:
            yield frame.paired_with(following)


def side_by_side(first: Source, second: Source) -> Iterator[Frame]:
    """Yields each frame of `first` with the one at the same position in `second` as its partner."""
    if first.listed is not None and second.listed is not None:
        one, other = ([frame.number for frame in each] for each in (first.listed, second.listed))
        if len(one) != len(other) or (one != other and set(one) & set(other)):
            raise InputError(
                f"{first.path} and {second.path}: must have the same frames, and have {len(one)} "
                f"and {len(other)}; only one has number {min({*one} ^ {*other}, default=0)}"
            )
    are_videos = first.listed is None and second.listed is None
    ones, others = iter(first), iter(second)
    frame, partner = next(ones, None), next(others, None)
    while frame and partner:
        ahead = frame.number - partner.number if are_videos else 0  # One lacks a damaged frame.
        if not ahead:
            yield frame.paired_with(partner)
        frame = frame if ahead > 0 else next(ones, None)
        partner = partner if ahead < 0 else next(others, None)
    if frame or partner:
        _log.warning(f"{(second if frame else first).path}: ends before the other source")
