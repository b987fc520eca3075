"""Pointmap regression: DUSt3R (arXiv:2312.14132) and, with descriptors, MASt3R (arXiv:2406.09756).

The network predicts a 3D point for each pixel of two views, in the first camera's frame.
`examples.py` makes its ground truth, and `inference.py` finds the cameras from its outputs.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from croco_jax.data import frame_pairs
from croco_jax.data.frame_pairs import FramePairs
from croco_jax.data.labelled import Record
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import VIEWS, Sample
from croco_jax.data.splits import TRAIN
from croco_jax.formats.images import Image
from croco_jax.geometry.cameras import Camera
from croco_jax.losses.pointmap import matching_loss, point_loss
from croco_jax.metrics import dense, pooling
from croco_jax.metrics import pointmap as metrics
from croco_jax.metrics.pose import median_errors
from croco_jax.models import pointmap
from croco_jax.models.compute import Compute
from croco_jax.tasks import pictures
from croco_jax.tasks.architecture import grid_of
from croco_jax.tasks.pointmap import examples, inference
from croco_jax.tasks.pointmap.architecture import PointmapArchitecture
from croco_jax.tasks.pointmap.settings import PointmapSettings
from croco_jax.tasks.pretrained import PointmapWarmStart, WarmStartRules
from croco_jax.tasks.supervised import Supervised
from croco_jax.tasks.task import LOGGED, PIXELS_AT_ONCE, Batch, Predict, Score, Variables
from croco_jax.utils import messages

_MATCHING_KEYS = (
    "matching_weight",
    "matching_confidence_weight",
    "temperature",
    "matches",
    "negatives",
)


def _of_both(arrays: Mapping[str, Any], name: str) -> tuple[Any, Any]:
    """Returns the first and the second view's array `name`."""
    return arrays[name], arrays[f"second_{name}"]


class Pointmap(Supervised[PointmapSettings]):
    """Pointmaps. `raw` is the dictionary of `PointmapNetwork`; `examples.py` has the labels."""

    Settings = PointmapSettings
    views, kinds, channels = VIEWS, ("depth",), 4
    takes_any_camera = False  # The network estimates the focal length; cropping outdates EXIF's.
    normalize = staticmethod(pointmap.normalize)
    module: pointmap.PointmapNetwork  # type: ignore[assignment]

    def make_module(self, model: Mapping[str, Any], compute: Compute) -> pointmap.PointmapNetwork:
        """Returns the network, after checking that every training size suits it."""
        architecture = PointmapArchitecture.checked(model, "model.")
        grid = grid_of(self.size, architecture.patch_size)
        for size in self.settings.other_sizes:
            grid_of(size, architecture.patch_size, "task.other_sizes")
        self._unused = architecture.unused_settings()
        self._start_matching = architecture.start_matching
        if not architecture.descriptors:
            self._unused |= {
                f"task.{key}": "this model has no descriptors" for key in _MATCHING_KEYS
            }
        if self.settings.frame_gap:
            keys = "task.min_overlap", "task.loop_closures"
            self._unused |= dict.fromkeys(keys, "task.frame_gap chooses the pairs")
        return architecture.make(grid, compute, self.settings.float32_heads)

    @classmethod
    def warm_start_rules(cls, model: Mapping[str, Any]) -> WarmStartRules:
        """Returns the rules by which one pre-trained decoder starts both."""
        return PointmapWarmStart()

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> FramePairs:
        """Opens posed RGB-D frames, and pairs them by co-visibility or by `task.frame_gap`."""
        settings = self.settings
        frames = self.open_labelled(path, split, use, settings.short_side)
        return frame_pairs.choose_pairs(
            frames, settings.frame_gap, settings.min_overlap, use == TRAIN, settings.loop_closures
        )

    def example_makers(self) -> list[Self]:
        """Returns a copy of the task for each training size."""
        makers = [copy.copy(self) for _ in self.settings.sizes]
        for maker, size in zip(makers, self.settings.sizes, strict=True):
            maker.size = size
        return makers

    @property
    def _match_count(self) -> int:
        """The number of pixels that the matching loss samples in each view."""
        if self.module.descriptor_head is None:
            return 0
        return min(self.settings.matches, self.size[0] * self.size[1])

    def blank_labels(self) -> Example:
        """Returns a wall at one metre, seen twice by the same camera."""
        labels: Example = {
            "depth": np.ones(self.size, np.float32),
            "camera": np.array(Camera.centred(max(self.size), self.size), np.float32),
        }
        shared: Example = {"second_from_first": np.eye(4, dtype=np.float32)}
        if self._match_count:
            labels["pixels"] = np.zeros((self._match_count, 2), np.int32)
            shared["is_match"] = np.ones(self._match_count, bool)
        return labels | {f"second_{name}": value for name, value in labels.items()} | shared

    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Crops and augments a pair and, for a model with descriptors, samples its matches."""
        pair = examples.warp_pair(record.load(), self.size, self.settings, rng)
        if not self._match_count:
            return pair
        rng = rng or np.random.default_rng(0)
        return pair | examples.sample_matches(pair, self._match_count, self.settings.negatives, rng)

    def init(self, key: Array) -> Variables:
        """Returns random variables. With `model.start_matching`, descriptors match from the start.

        Both views then have the same descriptor head, and all pixels of a patch the same weights.
        Unrelated weights would give a point unrelated descriptors in the two views, and the
        matching loss would first make all descriptors equal, from where it is slow to recover.
        """
        variables = super().init(key)
        params = variables["params"]
        if self._start_matching and "descriptor_head" in params:
            last = params["descriptor_head"]["mlp"]["down"]
            pixels = self.module.encoder.patch_size**2
            last["kernel"] = jnp.tile(jnp.split(last["kernel"], pixels, axis=1)[0], pixels)
            params["second_descriptor_head"] = jax.tree.map(jnp.copy, params["descriptor_head"])
        return variables

    def _loss_terms(self, raw: Batch, batch: Batch) -> dict[str, pooling.Tally]:
        """Returns the parts of the loss, whose means are to be added."""
        settings = self.settings
        first, second = point_loss(
            _of_both(raw, "points"),
            _of_both(raw, "confidence"),
            examples.true_points(batch),
            settings.metric,
            alpha=settings.confidence_weight,
        )
        terms = {"point_loss": first, "second_point_loss": second}
        if "descriptors" in raw:
            total, count = matching_loss(
                _of_both(raw, "descriptors"),
                _of_both(raw, "descriptor_confidence"),
                _of_both(batch, "pixels"),
                batch["is_match"],
                settings.temperature,
                settings.matching_confidence_weight,
            )
            terms["matching_loss"] = settings.matching_weight * total, count
        return terms

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the published loss. With `task.swap`, each pair counts in both orders."""
        method = "both_orders" if self.settings.swap else None
        raw = self._apply(variables, batch, rngs={"dropout": key}, method=method)
        labels = {name: batch[name] for name in self.blank_labels()}
        if self.settings.swap:
            labels = jax.tree.map(pointmap.interleave, labels, examples.swapped(labels))
        terms = {name: pooling.mean(term) for name, term in self._loss_terms(raw, labels).items()}
        return jnp.stack(list(terms.values())).sum(), {LOGGED: terms}

    def losses(self, raw: Any, batch: Batch) -> pooling.Tally:
        """Returns each pair's validation loss, which is the loss with every confidence at 1.

        Confidence grows with the fit to the training data, so with it the loss on other data can
        rise while the predictions improve.
        """
        raw = {name: jnp.ones_like(x) if "confidence" in name else x for name, x in raw.items()}
        terms = self._loss_terms(raw, batch).values()
        return pooling.once(
            jnp.stack([total / count.clip(1) for total, count in terms]).sum(axis=0)
        )

    def scores(self, raw: Any, batch: Batch) -> dict[str, Any]:
        """Returns the errors of the points and of the first view's depth, and a flat wall's."""
        truth = jnp.stack(examples.true_points(batch), axis=1)
        wall = [
            examples.unproject(jnp.ones_like(batch["depth"]), c) for c in _of_both(batch, "camera")
        ]
        scores: dict[str, Any] = {}
        for suffix, views in {"": _of_both(raw, "points"), "_of_flat_wall": wall}.items():
            errors = {"point_error": metrics.point_error(jnp.stack(views, axis=1), truth)}
            errors |= metrics.scaled_depth(views[0][..., 2], batch["depth"])
            scores |= {name + suffix: error for name, error in errors.items()}
        if self.settings.metric:
            scores["metric_abs_rel"] = dense.depth(raw["points"][..., 2], batch["depth"])["abs_rel"]
        return scores

    def protocol(self) -> dict[str, Any]:
        """Describes the evaluation protocol."""
        translation = "as predicted" if self.settings.metric else "scaled as the points are"
        return {
            "size": "each view resized to the input",
            "crop": "the largest about the principal point",
            "scaling": "each pair's points by their mean distance from the first camera; the first "
            f"view's depth by its median; the translation {translation}",
            "pose": "as predict gives it without intrinsics; medians over all pairs",
            "flat_wall": "one depth in both views, with the true intrinsics and no motion",
        }

    def evaluate(
        self, datasets: Sequence[FramePairs], score: Score, predict: Predict
    ) -> dict[str, Any]:
        """Returns the validation metrics, and the median errors of the relative pose."""
        pairs = [(dataset, index) for dataset in datasets for index in range(len(dataset))]
        at_once, poses = max(1, PIXELS_AT_ONCE // (self.size[0] * self.size[1])), []
        for start in messages.progress_bar(
            "pose", "batch", iterable=range(0, len(pairs), at_once), leave=False, delay=3
        ):
            chunk = [self.evaluation_example(*pair) for pair in pairs[start : start + at_once]]
            poses.append(self._poses(jax.tree.map(lambda *rows: np.stack(rows), *chunk), predict))
        return (
            score(datasets)
            | median_errors(*pooling.joined(poses))
            | self.describe_protocol(datasets)
        )

    def _poses(self, batch: Example, predict: Predict) -> tuple[np.ndarray, np.ndarray]:
        """Returns the predicted and the true `second_from_first` of a batch, in metres."""
        outputs = predict({name: batch[name] for name in VIEWS})
        rows = ({name: x[n] for name, x in outputs.items()} for n in range(len(batch["first"])))
        poses = np.array([inference.solve(row).second_from_first for row in rows], float)
        if not self.settings.metric:
            truth = jnp.stack(examples.true_points(jax.device_put(batch)), axis=1)
            points = jnp.stack(_of_both(outputs, "points"), axis=1)
            scale = metrics.mean_distance(truth, truth) / metrics.mean_distance(points, truth)
            poses[:, :3, 3] *= np.asarray(scale)[:, None]
        poses[~np.isfinite(poses).all(axis=(1, 2))] = np.eye(4)  # A failure counts as no motion.
        return poses, batch["second_from_first"].astype(float)

    def outputs(self, raw: Any) -> dict[str, Array]:
        """Returns the network's outputs, which are named already."""
        return raw

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Returns the outputs for both orders of the views, with any descriptor matches."""
        return inference.both_orders(self.module, variables, batch)

    def infer(
        self,
        predict: Predict,
        views: Sequence[np.ndarray],
        intrinsics: Any = None,
        second_intrinsics: Any = None,
        min_confidence: float | None = None,
    ) -> Example:
        """Returns the points, depth and cameras of one or two views, as `inference.infer` does."""
        options = intrinsics, second_intrinsics, min_confidence
        return inference.infer(
            predict, views, self.settings, self.module.encoder.patch_size, *options
        )

    def picture(self, batch: Example, outputs: Example) -> Image:
        """Returns the cloud of a user's photos or, in training, depth beside its ground truth."""
        if "depth" not in batch:
            return inference.picture(batch, outputs)
        depth, truth = outputs["points"][..., 2], batch["depth"]
        if not self.settings.metric:
            depth = np.asarray(metrics.with_true_median(jnp.asarray(depth), jnp.asarray(truth)))
        return pictures.of_values({name: batch[name] for name in VIEWS}, depth, truth, "depth", "m")
