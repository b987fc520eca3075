"""A scene is a list of views: images of one place, each with whatever is known of it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from croco_jax.data.stereo_rig import Rig
from croco_jax.formats import images, timestamps, trajectories
from croco_jax.formats.images import Image
from croco_jax.formats.video import VideoTags
from croco_jax.geometry.cameras import Camera, Distortion
from croco_jax.geometry.rigid import Pose

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """One image. Pixels are behind functions, so a long capture costs no memory until it is read.

    Attributes:
        name: The image's path within its source.
        index: The frame's number within its sequence.
        read_depth: Gives z in metres, 0 in holes, as seen by `depth_camera`.
        read_labels: Gives a class for each pixel.
        cam_from_world: None where tracking was lost.
        time: Seconds.
        files: What the view is read from: the image, and then any depth map.
        sequence: The name of the unbroken stretch of footage that it belongs to.
        depth_scale: The stored units in a metre of its depth map.
        camera_assumed: Whether its intrinsics are a guess from the layout, still to be confirmed.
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

    @classmethod
    def of_file(cls, path: Path, name: str, index: int, **known: Any) -> "View":
        return cls(name, index, functools.partial(images.read_image, path), files=(path,), **known)


class FrameSelection(NamedTuple):
    """Selects the frames whose numbers are in `ranges`, if any, and of these every n-th."""

    ranges: Sequence[tuple[int, int]] = ()
    every: int = 1

    @property
    def last(self) -> float:
        return max((last for _, last in self.ranges), default=math.inf)

    def filter(self) -> Callable[[int], bool]:
        """Returns a function that is to be called with each frame's number in turn."""
        counter = itertools.count()

        def wanted(number: int) -> bool:
            inside = not self.ranges or any(a <= number <= b for a, b in self.ranges)
            return inside and next(counter) % self.every == 0

        return wanted


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    """The views of one place, in the order of time. `data/sources.py` opens and validates them.

    Attributes:
        layout: The name of the form in which it is stored.
        path: Its folder or file.
        root: The folder from which the paths of its images are given.
        views: Of a stereo camera, the left ones. A video has none unless its frames are extracted.
        listed: The numbers of all frames, also those that were not selected. None for a video.
        metric: Whether its poses are in metres, and not in the unit of some reconstruction.
        right_views, rig: Each view's stereo partner, and the camera that took both.
        video: The tags of a video.
        table: The challenge's rows, in the file's order, each with the position of its view.
        from_zero: Whether its layout is known to number frames from 0.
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

    @functools.cached_property
    def names(self) -> timestamps.FrameNames:
        return timestamps.FrameNames(
            [view.name for view in self.views],
            [view.index for view in self.views],
            self.listed,
            self.from_zero,
        )

    @functools.cached_property
    def times(self) -> list[float] | None:
        known = [view.time for view in self.views if view.time is not None]
        return known if len(known) == len(self.views) else None

    @property
    def clock(self) -> Sequence[float] | None:
        """The times or else, where their gaps are uneven as in thinned footage, the numbers."""
        numbers = [view.index for view in self.views]
        uneven = len({b - a for a, b in itertools.pairwise(numbers)}) > 1
        dated = all(timestamps.has_date(view.name) for view in self.views)
        return self.times or (numbers if uneven and not dated else None)

    def consecutive(self) -> list[tuple[int, int]]:
        """Returns the positions of each view and the next of the same sequence."""
        steps = enumerate(itertools.pairwise(self.views))
        return [(n, n + 1) for n, (one, other) in steps if one.sequence == other.sequence]

    def sequences(self) -> Iterator[list[View]]:
        return (list(own) for _, own in itertools.groupby(self.views, lambda v: v.sequence))

    def stereo_files(self, position: int) -> tuple[Path, Path]:
        return self.views[position].files[0], self.right_views[position].files[0]

    def selected(self, selection: FrameSelection) -> "Scene":
        wanted = selection.filter()
        kept = [n for n, view in enumerate(self.views) if wanted(view.index)]
        moved = {old: new for new, old in enumerate(kept)}
        return dataclasses.replace(
            self,
            views=[self.views[n] for n in kept],
            listed=[view.index for view in self.views],
            table=[(row, moved[n]) for row, n in self.table if n in moved],
        )

    def with_each(self, field: str, values: Sequence | np.ndarray) -> "Scene":
        pairs = zip(self.views, values, strict=True)
        return dataclasses.replace(
            self, views=[dataclasses.replace(v, **{field: x}) for v, x in pairs]
        )

    def with_camera(self, camera: Camera, distortion: Distortion | None = None) -> "Scene":
        known: dict[str, Any] = {"camera": camera, "distortion": distortion or Distortion()}
        if self.views and self.views[0].camera_assumed:  # The guess for its depth gives way too.
            known |= {"depth_camera": camera, "camera_assumed": False}
        return dataclasses.replace(
            self, views=[dataclasses.replace(view, **known) for view in self.views]
        )

    def with_times(self, path: Path) -> "Scene":
        return self.with_each("time", timestamps.read_timestamps(path, self.names).tolist())

    def with_kitti_poses(self, path: Path) -> "Scene":
        poses = self.names.rows_of(trajectories.read_kitti_poses(path), path)
        return self.with_each("cam_from_world", poses)


class ReadOptions(NamedTuple):
    """What a verb asks of a reader.

    Attributes:
        frames_folder: Where to extract a video's frames. Without it, the video has no views.
        mask: An image that is no frame, even if it lies among the photos.
        amend: Adds what the user has said of the scene, before it is validated.
    """

    selection: FrameSelection = FrameSelection()
    frames_folder: Path | None = None
    mask: Path | None = None
    amend: Callable[[Scene], Scene] | None = None


def evenly_spaced(items: Sequence[_Item], count: int) -> list[_Item]:
    """Returns at most `count` items, evenly spaced from the first on."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]
