"""A sparse reconstruction as arrays: posed frames, 3D points and their observations.

A submap, a group of joined submaps and a finished stretch are all held in this form. It has our
conventions, and `from_colmap` and `to_colmap` convert them.
"""

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pycolmap
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Bool, Float, Int, UInt8

from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.matching.matcher import point_ids

_MAX_ERROR = 4.0  # In multiples of the noise, as in the mappers.
_TRIANGULATION_STEPS = 3
_DAMPING = 1e-6  # Holds the depth of a point whose rays meet at less than about a milliradian.


@dataclasses.dataclass(frozen=True, eq=False)
class Reconstruction:
    """Frames and points in one coordinate frame. A frame is named by its position in the sequence.

    Attributes:
        cam_from_world: The pose of each frame, in the order of the sequence.
        lenses: The lens of each frame, as bundle adjustment has refined it.
        points: The positions of the 3D points.
        colors: Their RGB colours.
        observed_frames: The frame of each observation. Observations are sorted by it.
        observed_points: The point of each observation, as an index into `points`.
        keypoints: The x and y of each observation, in pixels of the stored image.
        group: The number of a group of merged submaps, which has one measured scale.
    """

    cam_from_world: dict[int, rigid.Pose]
    lenses: dict[int, Lens]
    points: Float[np.ndarray, "p 3"]
    colors: UInt8[np.ndarray, "p 3"]
    observed_frames: Int[np.ndarray, " o"]
    observed_points: Int[np.ndarray, " o"]
    keypoints: Float[np.ndarray, "o 2"]
    group: int = 0

    @classmethod
    def of_poses(cls, cam_from_world: dict[int, rigid.Pose], lenses: Mapping[int, Lens]) -> Self:
        """Returns a reconstruction without points."""
        own_lenses, none = {frame: lenses[frame] for frame in cam_from_world}, np.zeros(0, np.int32)
        points, keypoints = np.zeros((0, 3)), np.zeros((0, 2), np.float32)
        return cls(cam_from_world, own_lenses, points, points.astype("u1"), none, none, keypoints)

    @classmethod
    def from_colmap(cls, model: pycolmap.Reconstruction) -> Self:
        """Converts a COLMAP model, in which the id of an image is its frame plus one."""
        images = {n - 1: model.image(n) for n in sorted(model.reg_image_ids())}
        seen = [image.get_observation_points2D() for image in images.values()]
        ids, observed_points = np.unique(
            [keypoint.point3D_id for keypoints in seen for keypoint in keypoints],
            return_inverse=True,
        )
        points = [model.point3D(n) for n in ids.tolist()]
        pixels = np.reshape([keypoint.xy for keypoints in seen for keypoint in keypoints], (-1, 2))
        return cls(
            {n: colmap_files.to_matrix(i.cam_from_world()) for n, i in images.items()},
            {n: Lens.from_colmap(image.camera) for n, image in images.items()},
            np.reshape([point.xyz for point in points], (-1, 3)),
            np.reshape([point.color for point in points], (-1, 3)).astype(np.uint8),
            np.repeat(list(images), [len(keypoints) for keypoints in seen]).astype(np.int32),
            observed_points.astype(np.int32),
            (pixels - 0.5).astype(np.float32),
        )

    def to_colmap(self, names: Sequence[str] | None = None) -> pycolmap.Reconstruction:
        """Returns the COLMAP model, in which frames with equal lenses share a camera.

        Args:
            names: The path of every frame of the sequence, from the image folder.
        """
        model, camera_ids = pycolmap.Reconstruction(), dict[Lens, int]()
        for lens in dict.fromkeys(self.lenses.values()):
            camera = lens.to_colmap()
            camera.camera_id = camera_ids[lens] = len(camera_ids) + 1
            model.add_camera_with_trivial_rig(camera)
        for frame, rows in self._rows_by_frame():
            image = pycolmap.Image(
                name=os.fsencode(names[frame] if names else str(frame)),
                keypoints=self.keypoints[rows].astype(float) + 0.5,
                camera_id=camera_ids[self.lenses[frame]],
                image_id=frame + 1,
            )
            pose = pycolmap.Rigid3d(self.cam_from_world[frame][:3])
            model.add_image_with_trivial_frame(image, pose)
        frames = self.observed_frames
        in_image = np.arange(len(frames)) - np.searchsorted(frames, frames)
        by_point = np.argsort(self.observed_points, kind="stable")
        elements = np.stack([frames + 1, in_image], axis=-1)[by_point]
        tracks = np.split(elements, np.cumsum(self.track_lengths())[:-1])
        for point, color, track in zip(self.points, self.colors, tracks, strict=False):
            listed = [pycolmap.TrackElement(*element) for element in track.tolist()]
            model.add_point3D(point, pycolmap.Track(listed), color)
        model.update_point_3d_errors()
        return model

    def rows(self, frame: int) -> slice:
        """Returns the observations of one frame."""
        bounds = np.array([frame, frame + 1], self.observed_frames.dtype)
        return slice(*np.searchsorted(self.observed_frames, bounds).tolist())

    def _rows_by_frame(self) -> Iterator[tuple[int, slice]]:
        return ((frame, self.rows(frame)) for frame in self.cam_from_world)

    def track_lengths(self) -> Int[np.ndarray, " p"]:
        """Returns the number of observations of each point."""
        return np.bincount(self.observed_points, minlength=len(self.points))

    def track_ends(self) -> tuple[Int[np.ndarray, " p"], Int[np.ndarray, " p"]]:
        """Returns the first and the last frame that sees each point."""
        frames = self.observed_frames
        first, last = np.zeros((2, len(self.points)), frames.dtype)
        np.maximum.at(last, self.observed_points, frames)
        first[:] = last
        np.minimum.at(first, self.observed_points, frames)
        return first, last

    def covisibility(self) -> scipy.sparse.csr_matrix:
        """Returns the number of points that each two frames share, by their order among these."""
        rows = np.searchsorted(list(self.cam_from_world), self.observed_frames).astype(np.int32)
        entries = np.ones(len(rows), np.int32), (rows, self.observed_points)
        sees = scipy.sparse.csr_matrix(entries, (len(self.cam_from_world), len(self.points)))
        return sees @ sees.T

    def points_at(self, frame: int, keypoints: Float[np.ndarray, "n 2"]) -> Int[np.ndarray, " n"]:
        """Returns the point that a frame observes at each of `keypoints`, or -1 if it has none."""
        rows = self.rows(frame)
        own = point_ids(self.keypoints[rows]).tolist()
        points = dict(zip(own, self.observed_points[rows].tolist(), strict=True))
        return np.array([points.get(key, -1) for key in point_ids(keypoints).tolist()], int)

    def centre(self, frame: int) -> Float[np.ndarray, " 3"]:
        """Returns the position of a frame's camera."""
        pose = self.cam_from_world[frame]
        return -pose[:3, 3] @ pose[:3, :3]

    def relative_pose(self, first: int, second: int) -> rigid.Pose:
        """Returns the `second_from_first` of two frames."""
        return self.cam_from_world[second] @ np.linalg.inv(self.cam_from_world[first])

    def with_observations(self, kept: Bool[np.ndarray, " o"]) -> Self:
        """Keeps these observations, and the points that two or more of them see."""
        seen_twice = np.bincount(self.observed_points[kept], minlength=len(self.points)) > 1
        kept = kept & seen_twice[self.observed_points]
        return dataclasses.replace(
            self,
            points=self.points[seen_twice],
            colors=self.colors[seen_twice],
            observed_frames=self.observed_frames[kept],
            observed_points=(np.cumsum(seen_twice, dtype=np.int32) - 1)[self.observed_points[kept]],
            keypoints=self.keypoints[kept],
        )

    def with_frames(self, frames: Sequence[int]) -> Self:
        """Keeps these frames, which must be in order, and the points that two of them see."""
        return dataclasses.replace(
            self.with_observations(np.isin(self.observed_frames, frames)),
            cam_from_world={frame: self.cam_from_world[frame] for frame in frames},
            lenses={frame: self.lenses[frame] for frame in frames},
        )

    def moved(self, cam_from_world: Mapping[int, rigid.Pose], scale: float) -> Self:
        """Gives the frames new poses. Each point follows the first frame that sees it.

        Args:
            cam_from_world: The new poses, of these frames and perhaps of others.
            scale: The factor by which a point's distance from that frame's camera is multiplied.
        """
        points = np.empty_like(self.points)
        for frame, rows in reversed(list(self._rows_by_frame())):
            seen = self.observed_points[rows]
            in_camera = scale * rigid.transform(self.cam_from_world[frame], self.points[seen])
            points[seen] = rigid.transform(np.linalg.inv(cam_from_world[frame]), in_camera)
        poses = {frame: cam_from_world[frame] for frame in self.cam_from_world}
        return dataclasses.replace(self, cam_from_world=poses, points=points)

    def reprojection_errors(self) -> Float[np.ndarray, " o"]:
        """Returns each observation's error in pixels, which is infinite behind the camera."""
        errors = np.empty(len(self.keypoints))
        for frame, rows in self._rows_by_frame():
            points = self.points[self.observed_points[rows]]
            in_camera = rigid.transform(self.cam_from_world[frame], points)
            pixels = self.lenses[frame].project(in_camera)
            errors[rows] = np.linalg.norm(pixels - self.keypoints[rows], axis=-1)
        return np.nan_to_num(errors, nan=np.inf)

    def without_outliers(self, noise: float) -> Self:
        """Drops the observations whose error is many times the `noise`, which is in pixels."""
        return self.with_observations(self.reprojection_errors() < _MAX_ERROR * noise)

    def triangulated(self, noise: float) -> Self:
        """Refines the points for fixed poses, by Gauss-Newton steps on the angles of their rays.

        Args:
            noise: The scale of the Cauchy loss, in pixels.
        """
        rays, centres = np.empty((2, len(self.keypoints), 3))
        scales = np.empty(len(rays))
        for frame, rows in self._rows_by_frame():
            lens, rotation = self.lenses[frame], self.cam_from_world[frame][:3, :3]
            normalized = lens.to_colmap().cam_from_img(self.keypoints[rows].astype(float) + 0.5)
            rays[rows] = np.pad(normalized, ((0, 0), (0, 1)), constant_values=1) @ rotation
            centres[rows], scales[rows] = self.centre(frame), noise / lens.camera.fx
        rays = np.nan_to_num(rays / np.linalg.norm(rays, axis=-1, keepdims=True))

        def per_point(values: np.ndarray) -> np.ndarray:
            sums = [np.bincount(self.observed_points, v, len(self.points)) for v in values.T]
            return np.stack(sums, axis=-1)

        points = self.points.copy()
        for _ in range(_TRIANGULATION_STEPS):
            towards = points[self.observed_points] - centres
            distances = np.linalg.norm(towards, axis=-1, keepdims=True).clip(1e-12)
            towards /= distances
            residuals = rays - towards * np.sum(rays * towards, axis=-1, keepdims=True)
            errors = np.linalg.norm(rays - towards, axis=-1) / scales
            weights = 1 / (1 + errors[:, None] ** 2) / distances**2
            outer = np.stack([per_point(weights * towards * v[:, None]) for v in towards.T], -1)
            normal = (1 + _DAMPING) * per_point(weights)[..., None] * np.eye(3) - outer
            gradient = per_point(weights * distances * residuals)
            steps = np.linalg.solve(normal, gradient[..., None])[..., 0]
            # Rays that do not meet would throw a point behind the cameras, or to infinity.
            limits = 0.5 * per_point(weights * distances) / per_point(weights)
            points += steps / np.maximum(1, np.linalg.norm(steps, axis=-1, keepdims=True) / limits)
        return dataclasses.replace(self, points=points)


def holders(parts: Sequence[Reconstruction]) -> dict[int, list[int]]:
    """Returns, for any frame, the indices of the `parts` that hold it."""
    indices = collections.defaultdict(list)
    for index, part in enumerate(parts):
        for frame in part.cam_from_world:
            indices[frame].append(index)
    return indices


def fuse(
    parts: Sequence[Reconstruction],
    cam_from_world: Mapping[int, rigid.Pose],
    lenses: Mapping[int, Lens],
) -> Reconstruction:
    """Unites reconstructions in one coordinate frame, and merges the tracks that share a keypoint.

    A merged point has the position and colour of its longest track. Where it would have two
    keypoints in a frame, it keeps the one nearer to its projection.

    Args:
        parts: The reconstructions.
        cam_from_world: The pose of each of their frames.
        lenses: The lens of each.
    """
    points, colors, frames, keypoints = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("points", "colors", "observed_frames", "keypoints")
    )
    offsets = np.cumsum([0, *(len(part.points) for part in parts[:-1])], dtype=np.int32)
    tracks = np.concatenate([p.observed_points + n for p, n in zip(parts, offsets, strict=True)])
    order = np.lexsort((point_ids(keypoints), frames))
    frames, keypoints, tracks = frames[order], keypoints[order], tracks[order]
    same = (frames[1:] == frames[:-1]) & (keypoints[1:] == keypoints[:-1]).all(axis=-1)
    entries = np.ones(same.sum(), bool), (tracks[1:][same], tracks[:-1][same])
    adjacency = scipy.sparse.csr_matrix(entries, (len(points), len(points)))
    merged = scipy.sparse.csgraph.connected_components(adjacency, directed=False)[1]
    by_length = np.argsort(-np.bincount(tracks, minlength=len(points)), kind="stable")
    longest = by_length[np.unique(merged[by_length], return_index=True)[1]]
    posed = Reconstruction.of_poses(dict(sorted(cam_from_world.items())), lenses)
    observations = frames, merged[tracks], keypoints
    whole = Reconstruction(
        posed.cam_from_world, posed.lenses, points[longest], colors[longest], *observations
    )
    by_error = np.argsort(whole.reprojection_errors(), kind="stable")
    sightings = frames.astype(np.int64) * len(longest) + whole.observed_points
    kept = np.zeros(len(frames), bool)
    kept[by_error[np.unique(sightings[by_error], return_index=True)[1]]] = True
    return whole.with_observations(kept)
