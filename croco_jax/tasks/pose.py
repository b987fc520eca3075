"""Relative pose regression: the motion between two views (arXiv:2210.10716, section 4.3).

Both views are first warped to one virtual camera, so the network needs no intrinsics, and rotating
that camera is an augmentation with exact ground truth. The published protocol localises each test
frame against the training frame that image retrieval finds for it.
"""

import collections
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array

from croco_jax.data import frame_pairs, spatial
from croco_jax.data.frame_pairs import FramePairs
from croco_jax.data.labelled import LabelledDataset, Record
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import VIEWS, Sample, decode_sample
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.losses.pose import pose_loss
from croco_jax.matching import retrieval
from croco_jax.metrics import pooling
from croco_jax.metrics.pose import median_errors
from croco_jax.tasks import training_camera
from croco_jax.tasks.descriptors import GlobalDescriptor
from croco_jax.tasks.supervised import Supervised, SupervisedSettings
from croco_jax.tasks.task import Batch, Predict, Score
from croco_jax.tasks.training_camera import TrainingCamera
from croco_jax.utils import messages

_DEFAULT_GAP = 10  # Frames.
_MIN_COVERAGE = 0.7  # An image must fill this much of the input, relative to a training image.
_Degrees = Annotated[float, pydantic.Field(ge=0, le=45)]


class PoseSettings(SupervisedSettings):
    """The `task` section of relative pose. `docs/config.md` describes each key."""

    field_of_view: Annotated[float, pydantic.Field(ge=10, le=140)]
    translation_weight: pydantic.NonNegativeFloat
    loss: Literal["squared", "root"] = "squared"
    frame_gap: pydantic.PositiveInt | None = _DEFAULT_GAP
    min_overlap: frame_pairs.Overlap = 0.5
    cameras: tuple[TrainingCamera, ...] = ()
    neighbours: pydantic.PositiveInt | None = None
    turn: _Degrees = 0.0
    shared_turn: _Degrees = 0.0
    mirror: spatial.Chance = 0.0
    upside_down: spatial.Chance = 0.0
    protocol: Literal["localization", "pairs"] = "localization"
    retrieval: str = "facebook/dinov2-small"


class RelativePose(Supervised[PoseSettings]):
    """Relative pose. Examples hold "first", "second" and "second_from_first", 4x4, in metres."""

    Settings = PoseSettings
    head_settings = ("image_size", "field_of_view")
    views, kinds, head_kinds, channels = VIEWS, ("depth",), ("pose",), 12

    def _camera(self, size: tuple[int, ...]) -> Camera:
        """Returns the virtual camera for an image of `size`."""
        return Camera.from_field_of_view(self.settings.field_of_view, size)

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> FramePairs:
        """Opens posed frames, and pairs them by retrieval, by pose, by gap or by overlap."""
        settings = self.settings
        frames = self.open_labelled(path, split, use, settings.short_side)
        if use == TEST and settings.protocol == "localization":
            return retrieve_pairs(frames, settings.retrieval)
        if use == TRAIN and settings.neighbours:
            pairs = frame_pairs.nearest_by_pose(
                frames.entries, settings.frame_gap or _DEFAULT_GAP, settings.neighbours
            )
            return FramePairs(
                frames, pairs, f"pairs among the {settings.neighbours} nearest frames"
            )
        return frame_pairs.choose_pairs(
            frames, settings.frame_gap, settings.min_overlap, use == TRAIN
        )

    def settings_from_data(self, datasets: Sequence[FramePairs]) -> dict[str, Any]:
        """Returns the training cameras."""
        return {
            "cameras": training_camera.distinct_cameras(c for d in datasets for c in d.cameras())
        }

    def unused_settings(self) -> dict[str, str]:
        """Adds `task.min_overlap`, if another rule chooses the pairs."""
        unused = super().unused_settings()
        if self.settings.frame_gap or self.settings.neighbours:
            return unused | {"task.min_overlap": "task.frame_gap or neighbours chooses the pairs"}
        return unused

    def blank_labels(self) -> Example:
        """Returns the identity."""
        return {"second_from_first": np.eye(4, dtype=np.float32)}

    def _to_virtual_camera(
        self, image: np.ndarray, camera: Camera, rotation: np.ndarray
    ) -> np.ndarray:
        homography = self._camera(self.size).matrix @ rotation @ np.linalg.inv(camera.matrix)
        return spatial.warp_image(image, homography, self.size, border="mirror")

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Warps both views to the virtual camera, which training rotates and flips at random."""
        sample, settings, rotations = record.load(), self.settings, np.stack([np.eye(3)] * 2)
        if rng is not None:
            rotations = spatial.draw_camera_rotations(
                settings.turn, settings.shared_turn, settings.mirror, settings.upside_down, rng
            )
        cameras = (Camera(*sample[name]) for name in ("camera", "second_camera"))
        views = {
            n: self._to_virtual_camera(sample[n], c, t)
            for n, c, t in zip(VIEWS, cameras, rotations, strict=True)
        }
        first, second = rigid.pose(rotations, np.zeros(3))
        return views | {"second_from_first": second @ sample["second_from_first"] @ first.T}

    def outputs(self, raw: Array) -> dict[str, Array]:
        """Returns "second_from_first", [b, 4, 4], from the head's [b, 3, 4]."""
        last_row = jnp.broadcast_to(jnp.eye(4)[3], (len(raw), 1, 4))
        return {"second_from_first": jnp.concatenate([raw, last_row], axis=1)}

    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the pose loss or, for `task.loss=root`, its square root."""
        ground_truth = batch["second_from_first"][:, :3]
        loss = pose_loss(raw, ground_truth, self.settings.translation_weight)
        return pooling.once(loss if self.settings.loss == "squared" else jnp.sqrt(loss + 1e-8))

    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the predicted and the true poses, since medians need every example."""
        return {"poses": (self.outputs(raw)["second_from_first"], batch["second_from_first"])}

    def aggregate_metrics(self, rows: dict[str, Any]) -> dict[str, float]:
        """Returns the mean loss and the median errors of translation and rotation."""
        return pooling.pooled({"loss": rows["loss"]}) | median_errors(
            *np.array(rows["poses"], float)
        )

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        return {
            "size": f"redrawn with a horizontal field of {self.settings.field_of_view:g} degrees",
            "crop": "about the principal point",
            "scaling": "none; medians of each scene, then their mean",
        }

    def evaluate(
        self, datasets: Sequence[FramePairs], score: Score, predict: Predict
    ) -> dict[str, Any]:
        """Returns the metrics of each scene, and their means over the scenes."""
        parts = collections.defaultdict(list)
        for dataset in datasets:
            for scene, part in dataset.by_scene().items():
                parts[scene].append(part)
        scenes = {scene: score(scene_parts) for scene, scene_parts in parts.items()}
        names = next(iter(scenes.values()))
        means = {name: float(np.mean([s[name] for s in scenes.values()])) for name in names}
        return means | {"scenes": scenes} | self.describe_protocol(datasets)

    def _coverage(self, camera: Camera, size: tuple[int, ...]) -> float:
        """Returns the fraction of the network's input that an image fills. The rest is mirrored."""
        to_input = self._camera(self.size).matrix @ np.linalg.inv(camera.matrix)
        corners = sampling.apply_homography(to_input, np.array([(0, 0), size[::-1]]) - 0.5) + 0.5
        return float(np.prod(np.diff((corners / self.size[::-1]).clip(0, 1), axis=0)))

    def _camera_of(self, size: tuple[int, ...], intrinsics: Any) -> Camera:
        """Returns the camera of a user's image, and refuses too narrow a field of view."""
        known = self.settings.cameras or [TrainingCamera(*self._camera(size), *size)]
        if intrinsics is None and not self.settings.cameras:
            raise InputError("this model does not know its training camera; give the intrinsics")
        camera = training_camera.camera_of(size, intrinsics, known)
        training_coverage = min(self._coverage(Camera(*one[:4]), one[4:]) for one in known)
        # Mirrored parts move the wrong way, and shrink the motion.
        if (
            intrinsics is not None
            and self._coverage(camera, size) < _MIN_COVERAGE * training_coverage
        ):
            raise InputError(
                f"intrinsics={intrinsics}: the image would span {camera.field_of_view(size[1]):.0f}"
                f" degrees, and fill only {self._coverage(camera, size):.0%} of the "
                f"{self.settings.field_of_view:g} that this model looks at. Train one with a "
                "smaller task.field_of_view"
            )
        return camera

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], intrinsics: Any = None
    ) -> Example:
        """Returns "second_from_first", [b, 4, 4], in metres with OpenCV's axes.

        Args:
            predict: Runs `forward`.
            views: Two uint8 batches.
            intrinsics: The fx, fy, cx, cy of both views, in pixels. By default they are the
                training camera's.
        """
        self.check_views(views)
        cameras = [self._camera_of(view.shape[1:3], intrinsics) for view in views]
        return predict(
            {
                name: np.stack(
                    [self._to_virtual_camera(image, camera, np.eye(3)) for image in view]
                )
                for name, view, camera in zip(VIEWS, views, cameras, strict=True)
            }
        )

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns both views, captioned with the size of the predicted and any true motion."""

        def describe(motion: np.ndarray) -> str:
            metres, degrees = rigid.distance_and_angle(np.eye(4), motion)
            return f"{degrees:.1f}°, {100 * metres:.0f} cm"

        rows, captions = [], []
        for n, motion in enumerate(outputs["second_from_first"]):
            rows.append([batch["first"][n], batch["second"][n]])
            captions.append(["first", f"second: {describe(motion)}"])
            if "second_from_first" in batch:
                captions[-1][0] = f"first; true: {describe(batch['second_from_first'][n])}"
        return visualization.image_grid(rows, captions)


def retrieve_pairs(queries: LabelledDataset, model: str) -> FramePairs:
    """Pairs each query with the most similar training frame of its scene, as (retrieved, query).

    Args:
        queries: The posed test frames. None of them is ever retrieved.
        model: The encoder whose global descriptors measure the similarity.
    """
    frame_pairs.require_poses(queries)
    query_names, scenes = {e.name for e in queries.entries}, {e.group for e in queries.entries}
    database = [
        e
        for e in queries.collection.entries
        if TRAIN in e.splits and e.group in scenes and e.name not in query_names
    ]
    frames = LabelledDataset(
        queries.path, queries.collection, queries.split, database + queries.entries, None
    )
    groups = [
        np.array(list(g))
        for g in frame_pairs.posed_frames(frames.entries, lambda e, f: e.group or f.sequence)
    ]
    groups = [group for group in groups if group[-1] >= len(database)]
    if any(group[0] >= len(database) for group in groups):
        raise InputError(
            f"{queries.path}: has no training frames outside the split '{queries.split}' to "
            "localise each scene against. To score pairs of its own frames, add "
            "--config.task.protocol=pairs"
        )

    def image(position: int) -> np.ndarray:
        entry = frames.entries[position]
        raw = entry.read(*entry.source)
        return decode_sample(entry.name, {"first": raw["first"]})["first"]

    describe = GlobalDescriptor(model)
    pairs: frame_pairs.Pairs = []
    with messages.progress_bar("retrieve", "image", total=sum(map(len, groups)), delay=3) as bar:
        for group in groups:
            vectors = describe(image, group.tolist(), bar.update)
            database_vectors, query_vectors = np.split(
                vectors, [np.searchsorted(group, len(database))]
            )
            best = [retrieval.retrieve(database_vectors, vector, 1)[0] for vector in query_vectors]
            pairs += zip(group[best].tolist(), group[len(database_vectors) :].tolist(), strict=True)
    rule = f"test frames with the training frame that {model} retrieves"
    return FramePairs(frames.at_size(queries.short_side), pairs, rule, queries)
