"""Metric depth from one image, learnt from stereo footage (arXiv:1909.09051).

The network's depth is in `task.unit` metres for a camera whose focal length is `task.focal` times
its image's width. Through another camera the same picture shows things further or nearer, in
proportion, so sequences of several rigs train one network.
"""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from croco_jax.data import color_jitter, warps
from croco_jax.data.footage import hinting, sgm
from croco_jax.data.footage.dataset import Footage
from croco_jax.data.footage.rig import Rig
from croco_jax.data.footage.selection import Shot
from croco_jax.data.labelled.collection import TRAIN
from croco_jax.data.pipeline import Example
from croco_jax.errors import InputError
from croco_jax.formats import colors, images, sheets
from croco_jax.geometry import reprojection, warping
from croco_jax.geometry.cameras import Camera
from croco_jax.losses import depth_hints as losses
from croco_jax.losses import photometric
from croco_jax.metrics import eigen, pooling
from croco_jax.models import patches
from croco_jax.models.monodepth import Monodepth, inverse_depth
from croco_jax.models.resampling import bilinear
from croco_jax.tasks import depth_hints_scoring
from croco_jax.tasks import intrinsics as given_intrinsics
from croco_jax.tasks.compute import Compute
from croco_jax.tasks.depth_hints_settings import DepthHintsSettings, make_module
from croco_jax.tasks.task import LOGGED, PROGRESS, Batch, Predict, Score, Variables

_log = logging.getLogger(__name__)

_BASELINE = 0.1  # In the network's units, of the rig that sets them.


class DepthHints:
    """An example holds, at the training size:

    "first": the network's input, which may have a "first_jitter";
    "target", "other": that view and its stereo partner, as they are;
    "camera", "shift", "hint": its intrinsics, its move to the partner, and depths or 0;
    "neighbours", "neighbour_inputs": for mono + stereo, the frames before and after.
    """

    additive = False

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        self.settings = settings = DepthHintsSettings.checked(task, "task.")
        if settings.shared_focal_y and not (settings.unit and settings.focal):
            raise InputError("task.shared_focal_y: needs task.unit and task.focal too")
        self.size, self.module = settings.image_size, make_module(settings, model, compute)
        self._temporal = settings.frames == "mono_stereo"

    def open(
        self, path: str, split: str | None = None, use: str = TRAIN, hints: str = ""
    ) -> Footage:
        stored = self.settings.hint_loss != "none" and self.settings.hints == "fused"
        if stored and use == TRAIN and not hints:
            raise InputError(
                f"data.hints is not set. Run `croco-jax hints {path} --out=DIR` and give "
                "--config.data.hints=DIR, or set --config.task.hints=random or "
                "--config.task.hint_loss=none"
            )
        return Footage(path, split, use, self.size, self._temporal, hints if stored else "")

    def settings_from(self, datasets: Sequence[Footage]) -> dict[str, Any]:
        rigs = [shot.clip.rig for dataset in datasets for shot in dataset.shots]
        unit = self.settings.unit or np.median([rig.baseline for rig in rigs]) / _BASELINE
        focal = self.settings.focal or np.median([rig.camera.fx / rig.size[1] for rig in rigs])
        if self.settings.shared_focal_y:
            for rig in set(rigs):
                ratios = rig.baseline / _BASELINE / unit, rig.camera.fx / rig.size[1] / focal
                if np.abs(np.log(ratios)).max() > 0.1:
                    raise InputError(
                        f"{datasets[0].path}: its rig is not KITTI's, whose constants this config "
                        "has; use depth_hints/own_rig, which takes them from the calibration"
                    )
        return {"unit": float(unit), "focal": float(focal)}

    def head_meaning(self) -> Any:
        """The unit follows the rig, and an inverse depth in baselines is a good start for any."""
        return DepthHints, self.module.head

    def metres(self, focal: float | None = None) -> float:
        """Of the network's unit, for a focal length in image widths; by default, training's."""
        settings = self.settings
        return (settings.unit or 1) * (focal / settings.focal if focal and settings.focal else 1)

    def metres_for(self, rig: Rig) -> float:
        return self.metres(None if self.settings.shared_focal_y else rig.camera.fx / rig.size[1])

    def _geometry(self, rig: Rig) -> tuple[Camera, float]:
        """The camera at the training size, and the baseline in the network's units."""
        (height, width), settings = self.size, self.settings
        if settings.shared_focal_y and settings.focal:
            shared = settings.focal * width, settings.shared_focal_y * height, width / 2, height / 2
            return Camera(*shared), _BASELINE
        return rig.camera.after(
            warping.scaling(rig.size, self.size)
        ), rig.baseline / self.metres_for(rig)

    def _example(
        self, footage: Footage, shot: Shot, rng: np.random.Generator, mirror: bool
    ) -> Example:
        settings, (camera, baseline) = self.settings, self._geometry(shot.clip.rig)
        target, other = footage.image(shot), footage.image(shot._replace(side=1 - shot.side))
        disparity = footage.hint(shot)
        if settings.hints == "random" and settings.hint_loss != "none":
            counts = hinting.ranges(shot.clip.rig, self.size[1])
            disparity = sgm.drawn(target, other, shot.side, counts, rng, settings.left_right_check)
        hint = np.divide(
            camera.fx * baseline, disparity, out=np.zeros_like(disparity), where=disparity > 0
        )
        maps = {"target": target, "other": other, "hint": hint[..., None]}
        if self._temporal:
            last = len(shot.clip.pairs) - 1
            moments = (min(max(shot.position + n, 0), last) for n in (-1, 1))
            maps["neighbours"] = np.stack(
                [footage.image(shot._replace(position=n)) for n in moments]
            )
        if mirror:
            maps = {name: array[..., ::-1, :] for name, array in maps.items()}
            camera = (
                camera
                if settings.shared_focal_y
                else camera._replace(cx=self.size[1] - 1 - camera.cx)
            )
        shift = baseline if shot.side != mirror else -baseline
        return maps | {"camera": np.array(camera, np.float32), "shift": np.array(shift, np.float32)}

    def _with_inputs(self, example: Example, rng: np.random.Generator | None) -> Example:
        """All frames get the same change of colour."""
        frames = np.concatenate([example["target"], *example.get("neighbours", ())])
        inputs = (
            {"first": frames} if rng is None else self.settings.color.apply({"first": frames}, rng)
        )
        frames = inputs["first"].reshape(-1, *self.size, 3)
        return (
            example
            | inputs
            | {"first": frames[0]}
            | ({"neighbour_inputs": frames[1:]} if self._temporal else {})
        )

    def training_example(self, record: tuple[Footage, Shot], rng: np.random.Generator) -> Example:
        return self._with_inputs(
            self._example(*record, rng, rng.random() < self.settings.mirror), rng
        )

    def evaluation_example(self, dataset: Any, index: int) -> Example:
        footage, shot = dataset[index]
        return self._with_inputs(
            self._example(footage, shot, np.random.default_rng(index), False), None
        )

    def blank_example(self) -> Example:
        image, (height, width) = np.zeros((*self.size, 3), np.uint8), self.size
        example: Any = {
            "target": image,
            "other": image,
            "hint": np.ones((*self.size, 1), np.float32),
            "camera": np.array([width, width, width / 2, height / 2], np.float32),
            "shift": np.array(_BASELINE, np.float32),
        } | ({"neighbours": np.stack([image, image])} if self._temporal else {})
        return self._with_inputs(example, np.random.default_rng(0))

    def init(self, key: Array) -> Variables:
        def run_all(model: Monodepth, image: Array) -> Any:
            return model(image), self._temporal and model.motion(image, image)

        variables = dict(self.module.init(key, jnp.zeros((1, *self.size, 3)), method=run_all))
        if self.settings.start_depth:
            share = (1 / self.settings.start_depth - 0.01) / 9.99
            for name, layer in variables["params"]["head"].items():
                if name.startswith("out"):
                    layer["bias"] = layer["bias"].at[0].set(math.log(share / (1 - share)))
        return variables

    def _forward(self, model: Monodepth, batch: Batch) -> tuple[list[Array], losses.Views]:
        def seen(frames: Array) -> Array:
            return patches.normalize(color_jitter.of_view({**batch, "first": frames}, "first"))

        first = seen(batch["first"])
        sources = [(batch["other"] / 255, reprojection.sideways(batch["shift"]))]
        if self._temporal:
            before, after = (seen(batch["neighbour_inputs"][:, n]) for n in (0, 1))
            back = reprojection.motion_of(model.motion(before, first)[:, :6], invert=True)
            on = reprojection.motion_of(model.motion(first, after)[:, :6])
            sources += [
                (batch["neighbours"][:, 0] / 255, back),
                (batch["neighbours"][:, 1] / 255, on),
            ]
        return model(first), losses.Views(
            batch["target"] / 255, batch["camera"], sources, batch["hint"][..., 0]
        )

    def terms(
        self, outputs: Sequence[Array], views: losses.Views, key: Array | None = None
    ) -> list[tuple[losses.Term, losses.Term]]:
        settings = self.settings
        depths = [1 / bilinear(inverse_depth(raw[..., :1]), self.size)[..., 0] for raw in outputs]
        terms = losses.terms(
            views, depths, settings.hint_loss, settings.distance, settings.automask, key
        )
        if settings.hint_loss != "uncertain":
            return terms
        doubts = [bilinear(raw[..., 1:], self.size) for raw in outputs]
        return [
            (losses.doubted(own, doubt[..., 0]), losses.doubted(hinted, doubt[..., 1]))
            for (own, hinted), doubt in zip(terms, doubts, strict=True)
        ]

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        (outputs, views), state = self.module.apply(
            variables,
            batch,
            method=functools.partial(self._forward),
            mutable=["batch_stats"],
            rngs={"dropout": key},
        )
        terms, total, image = self.terms(outputs, views, key), jnp.zeros(()), views.target
        late = batch[PROGRESS][0] >= 0.5 if PROGRESS in batch else False
        for scale, (raw, (own, hinted)) in enumerate(zip(outputs, terms, strict=True)):
            if self.settings.hint_loss == "proxy_first":
                total += jnp.where(late, own.mean(), hinted.mean())
            else:
                total += own.mean() + hinted.mean()
            if self.settings.smoothness:
                image = bilinear(image, raw.shape[1:3])  # Halving, that is the mean of four pixels.
                roughness = photometric.roughness(jax.nn.sigmoid(raw[..., 0]), image).mean()
                total += self.settings.smoothness * roughness / 2**scale
        own, hinted = terms[0]
        share = hinted.mask.mean() * (1 - late if self.settings.hint_loss == "proxy_first" else 1)
        return total / len(outputs), {
            **state,
            LOGGED: {"hinted_share": share, "photometric": own.mean()},
        }

    def _judged(self, variables: Variables, batch: Batch) -> tuple[Array, Array, Array]:
        """The finest output, its photometric error, and the pixels that take the hint."""
        result: Any = self.module.apply(variables, batch, method=functools.partial(self._forward))
        outputs, views = result
        error = views.error(1 / inverse_depth(outputs[0][..., 0]))
        return outputs[0], error, self.terms(outputs[:1], views)[0][1].mask

    def metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        """The loss is the photometric error of all pixels, which runs of any kind can compare."""
        _, error, taken = self._judged(variables, batch)
        return {
            "loss": pooling.once(error.mean(axis=(1, 2))),
            "hinted_share": pooling.once(taken.mean(axis=(1, 2))),
        }

    def summarize(self, rows: dict[str, Any]) -> dict[str, float]:
        return pooling.pooled(rows)

    def predict(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        if "other" in batch:
            raw, _, taken = self._judged(variables, batch)
            return {"inverse_depth": inverse_depth(raw[..., 0]), "hinted": taken}
        outputs: Any = self.module.apply(variables, patches.normalize(batch["first"]))
        return {"inverse_depth": inverse_depth(outputs[0][..., 0])}

    def inverse_depths(self, predict: Predict, batch: np.ndarray, post_process: bool) -> np.ndarray:
        """Of images at the training size, in the network's units."""
        found = predict({"first": batch})["inverse_depth"]
        if post_process:
            mirrored = predict({"first": np.ascontiguousarray(batch[:, :, ::-1])})["inverse_depth"]
            return eigen.post_processed(found, mirrored[..., ::-1])
        return found

    def evaluate(
        self, datasets: Sequence[Footage], score: Score, predict: Predict
    ) -> dict[str, Any]:
        def depths(footage: Footage, shots: Sequence[Shot]) -> list[np.ndarray]:
            batch = np.stack([footage.image(shot) for shot in shots])
            found = self.inverse_depths(predict, batch, self.settings.test_post_process)
            return [
                x / self.metres_for(shot.clip.rig) for x, shot in zip(found, shots, strict=True)
            ]

        return depth_hints_scoring.evaluate(self.settings, datasets, depths, score)

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], intrinsics: Any = None
    ) -> Example:
        """Without `intrinsics` (fx, fy, cx, cy), the camera is taken to be training's."""
        if len(views) != 1:
            raise InputError(f"this model takes one image, not {len(views)}")
        size = views[0].shape[1], views[0].shape[2]
        focal = (self.settings.focal or 1) * size[1]
        camera = Camera(focal, focal, (size[1] - 1) / 2, (size[0] - 1) / 2)
        if intrinsics is not None:
            camera = given_intrinsics.checked(intrinsics, size)
        if self.settings.median_scaling:
            _log.warning("This model was trained without stereo, so its depth has no scale")
        found = self.inverse_depths(
            predict, images.resize_all(views[0], self.size), self.settings.post_process
        )
        depth = np.stack(
            [self.metres(camera.fx / size[1]) / warps.resize_map(x, size) for x in found]
        )
        return {"depth": depth, "points": np.stack([camera.unproject(each) for each in depth])}

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        if "hinted" not in outputs:
            inverse = 1 / outputs["depth"][0]
            low, high = colors.span(inverse)
            caption = f"depth, {1 / high:.3g} (red) to {1 / low:.3g} m"
            return sheets.grid(
                [[batch["first"][0], colors.of_values(inverse, low, high)]], [["image", caption]]
            )
        rows = []
        for n, inverse in enumerate(outputs["inverse_depth"]):
            hint = 1 / np.where(batch["hint"][n, ..., 0] > 0, batch["hint"][n, ..., 0], np.nan)
            maps = (colors.of_values(x, 0, colors.span(inverse, hint)[1]) for x in (inverse, hint))
            rows.append(
                [batch["target"][n], *maps, colors.of_shares(outputs["hinted"][n, ..., None] * 1.0)]
            )
        return sheets.grid(rows, [["image", "depth (near is red)", "hint", "hint taken (white)"]])
