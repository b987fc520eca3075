"""The scene types. A scene is a list of views: images of one place, with what is known of each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from croco_jax.data.stereo_rig import Baselines, Rig
from croco_jax.formats import images, timestamps, trajectories
from croco_jax.formats.images import Image
from croco_jax.formats.video import VideoTags
from croco_jax.geometry.cameras import Camera, Distortion
from croco_jax.geometry.rigid import Pose

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """One image, with its camera, pose, depth and timestamp where they are known.

    Pixels are read by calling a function, so a long capture costs no memory until it is read.

    Attributes:
        name: The image's path within its source.
        index: The frame's number within its sequence.
        read_image: Returns the RGB image, uint8 [h, w, 3].
        read_depth: Returns z in metres [h, w], with 0 in holes, as seen by `depth_camera`.
        read_labels: Returns a class for each pixel, [h, w].
        camera: The intrinsics of the image, in its pixels.
        depth_camera: The intrinsics of the depth map, whose size may differ from the image's.
        cam_from_world: The 4x4 pose, with OpenCV's axes. None where it is unknown or tracking was
            lost.
        time: The timestamp in seconds.
        files: The image's file, followed by the depth map's if there is one.
        distortion: The lens distortion of the image.
        sequence: The name of the unbroken stretch of footage that the view belongs to.
        depth_scale: The depth map's stored units per metre.
        camera_assumed: Whether the intrinsics are a guess from the layout, which validation has to
            confirm.
        split: The split that the source assigns it to, if any.
    """

    name: str
    index: int
    read_image: Callable[[], Image]
    read_depth: Callable[[], np.ndarray] | None = None
    read_labels: Callable[[], np.ndarray] | None = None
    camera: Camera | None = None
    depth_camera: Camera | None = None
    cam_from_world: Pose | None = None
    time: float | None = None
    files: tuple[Path, ...] = ()
    distortion: Distortion = Distortion()  # noqa: RUF009  It is immutable.
    sequence: str = ""
    depth_scale: float | None = None
    camera_assumed: bool = False
    split: str = ""

    @classmethod
    def of_file(cls, path: Path, name: str, index: int, **attributes: Any) -> "View":
        """Returns the view of the image file `path`. `attributes` sets any further fields."""
        attributes.setdefault("files", (path,))
        return cls(name, index, functools.partial(images.read_image, path), **attributes)


class FrameSelection(NamedTuple):
    """A selection of frames by their numbers.

    Attributes:
        ranges: The first and the last number of each range to keep. If empty, all frames are kept.
        every: Keeps every n-th of the frames in those ranges.
    """

    ranges: Sequence[tuple[int, int]] = ()
    every: int = 1

    @property
    def last(self) -> float:
        """Returns the highest frame number that may be selected, or infinity."""
        return max((last for _, last in self.ranges), default=math.inf)

    def filter(self) -> Callable[[int], bool]:
        """Returns a predicate on frame numbers. It counts, so call it once per frame, in order."""
        counter = itertools.count()

        def wanted(number: int) -> bool:
            inside = not self.ranges or any(a <= number <= b for a, b in self.ranges)
            return inside and next(counter) % self.every == 0

        return wanted


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """The views of one place, in temporal order. `data/sources.py` opens and validates scenes.

    Attributes:
        layout: The name of the on-disk layout, such as "ScanNet".
        path: The scene's folder or file.
        root: The folder to which the names of its views are relative.
        views: The views, or the left ones of a stereo rig. A video has none unless its frames are
            extracted.
        listed: The numbers of all frames, including those that were not selected. None for a video.
        metric: Whether the poses are in metres, and not in the arbitrary unit of a reconstruction.
        right_views: The stereo partner of each view.
        rig: The stereo rig that took `views` and `right_views`.
        video: The tags of a video file.
        table: The rows of an AISG-SLA challenge table, in the file's order, each with the position
            of its view.
        from_zero: Whether the layout is known to number its frames from 0.
        part: The scene's name within `path`, if that is a manifest of several scenes.
    """

    layout: str
    path: Path
    root: Path
    views: list[View]
    listed: list[int] | None = None
    metric: bool = True
    right_views: Sequence[View] = ()
    rig: Rig | None = None
    video: VideoTags | None = None
    table: Sequence[tuple[trajectories.ChallengeRow, int]] = ()
    from_zero: bool = False
    part: str = ""

    @property
    def where(self) -> str:
        """Returns the scene's location, for messages."""
        return f"{self.path}, scene {self.part}" if self.part else str(self.path)

    @functools.cached_property
    def names(self) -> timestamps.FrameNames:
        """Returns the lookup that matches the rows of a timestamp or pose file to the views."""
        return timestamps.FrameNames(
            [view.name for view in self.views],
            [view.index for view in self.views],
            self.listed,
            self.from_zero,
        )

    @functools.cached_property
    def times(self) -> list[float] | None:
        """Returns the views' timestamps in seconds, or None unless every view has one."""
        known = [view.time for view in self.views if view.time is not None]
        return known if len(known) == len(self.views) else None

    @property
    def clock(self) -> Sequence[float] | None:
        """Returns the timestamps, or else frame numbers that can stand in for them, or None.

        Frame numbers stand in where their gaps are uneven, as in subsampled footage, unless the
        file names are dates.
        """
        if self.times:
            return self.times
        numbers = [view.index for view in self.views]
        uneven = len({b - a for a, b in itertools.pairwise(numbers)}) > 1
        dated = all(timestamps.has_date(view.name) for view in self.views)
        return numbers if uneven and not dated else None

    def consecutive(self) -> list[tuple[int, int]]:
        """Returns the positions of all pairs of consecutive views within a sequence."""
        steps = enumerate(itertools.pairwise(self.views))
        return [(n, n + 1) for n, (one, other) in steps if one.sequence == other.sequence]

    def sequences(self) -> Iterator[list[View]]:
        """Yields the views of each sequence."""
        return (list(views) for _, views in itertools.groupby(self.views, lambda v: v.sequence))

    def stereo_files(self, position: int) -> tuple[Path, Path]:
        """Returns the left and the right image file of the stereo pair at `position`."""
        return self.views[position].files[0], self.right_views[position].files[0]

    def selected(self, selection: FrameSelection) -> "Scene":
        """Returns the scene with only the frames that `selection` keeps."""
        wanted = selection.filter()
        kept = [n for n, view in enumerate(self.views) if wanted(view.index)]
        new_position = {old: new for new, old in enumerate(kept)}
        return dataclasses.replace(
            self,
            views=[self.views[n] for n in kept],
            listed=[view.index for view in self.views],
            table=[(row, new_position[n]) for row, n in self.table if n in new_position],
        )

    def with_each(self, field: str, values: Sequence | np.ndarray) -> "Scene":
        """Returns the scene with each view's attribute `field` set to its item of `values`."""
        pairs = zip(self.views, values, strict=True)
        return dataclasses.replace(
            self, views=[dataclasses.replace(v, **{field: x}) for v, x in pairs]
        )

    def with_camera(self, camera: Camera, distortion: Distortion | None = None) -> "Scene":
        """Returns the scene with the same intrinsics and distortion in every view."""
        changes: dict[str, Any] = {"camera": camera, "distortion": distortion or Distortion()}
        if self.views and self.views[0].camera_assumed:  # Replace the assumed depth camera too.
            changes |= {"depth_camera": camera, "camera_assumed": False}
        return dataclasses.replace(
            self, views=[dataclasses.replace(view, **changes) for view in self.views]
        )

    def with_times(self, path: Path) -> "Scene":
        """Returns the scene with the timestamps in the file `path`."""
        return self.with_each("time", timestamps.read_timestamps(path, self.names).tolist())

    def with_kitti_poses(self, path: Path) -> "Scene":
        """Returns the scene with the poses in the KITTI odometry file `path`."""
        poses = self.names.rows_of(trajectories.read_kitti_poses(path), path)
        return self.with_each("cam_from_world", poses)


class ReadOptions(NamedTuple):
    """The options that a verb passes to a scene reader.

    Attributes:
        selection: The frames to keep.
        frames_folder: Where to extract a video's frames. Without it, a video has no views.
        mask: The user's mask image, which is not a frame even if it lies among the photos.
        amend: Adds what the user has supplied, such as intrinsics or poses, before the scene is
            validated.
        baselines: The true baselines of stereo calibrations that are not in metres.
    """

    selection: FrameSelection = FrameSelection()
    frames_folder: Path | None = None
    mask: Path | None = None
    amend: Callable[[Scene], Scene] | None = None
    baselines: Baselines = Baselines()


def evenly_spaced(items: Sequence[_Item], count: int) -> list[_Item]:
    """Returns at most `count` items, evenly spaced from the first on."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]
