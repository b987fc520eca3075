"""The host's half of Depth Hints, which turns stereo footage into examples in the network's units.

The network's depth is in units of `task.unit` metres, for a camera whose focal length is
`task.focal` times its image's width. Through another camera the same image shows things further or
nearer, in proportion, so sequences of several rigs can train one network.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from croco_jax.data import stereo_rig
from croco_jax.data.hints import stored_baselines
from croco_jax.data.pipeline import Example
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.data.stereo_dataset import StereoDataset
from croco_jax.data.stereo_frames import StereoFrame
from croco_jax.data.stereo_rig import Rig
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.matching import sgm
from croco_jax.prepare import hints
from croco_jax.tasks import training_camera
from croco_jax.tasks.depth_hints.settings import DepthHintsSettings
from croco_jax.tasks.task import Task

_BASELINE = 0.1  # The stereo baseline in the network's units, for the rig that defines them.


class FootageExamples(Task):
    """The datasets and examples of `DepthHints`.

    An example holds these arrays, at the training size:

    - "first": the network's input, which may come with a "first_jitter";
    - "target" and "other": that view and its stereo partner, without photometric augmentation;
    - "camera": the target's fx, fy, cx, cy;
    - "shift": the signed baseline to the partner, in the network's units;
    - "hint": the depth hint, [h, w, 1], or 0 where there is none;
    - "neighbours" and "neighbour_inputs": for mono + stereo, the frames before and after.
    """

    Settings = DepthHintsSettings
    extra_data_keys = ("hints",)
    settings: DepthHintsSettings

    def __init__(self, settings: DepthHintsSettings):
        if settings.shared_focal_y and not (settings.unit and settings.focal):
            raise InputError("task.shared_focal_y: needs task.unit and task.focal too")
        self.settings, self.size = settings, settings.image_size
        self._temporal = settings.frames == "mono_stereo"

    def open(
        self, path: str, split: str | None = None, use: str = TRAIN, hints: str = ""
    ) -> StereoDataset:
        """Opens stereo footage, in a folder or packed.

        `hints` is `data.hints`, the folder from `croco-jax hints`. Packed footage has its own.
        """
        uses_stored_hints = self.settings.hint_loss != "none" and self.settings.hints == "fused"
        # `evaluate` scores a folder without hints, and must score its packed copy alike.
        hints_path = hints if uses_stored_hints and (hints or use != TEST) else None
        baselines = stereo_rig.Baselines([*stored_baselines(hints).known, *self.settings.baselines])
        return StereoDataset(path, split, use, self.size, self._temporal, hints_path, baselines)

    def settings_from_data(self, datasets: Sequence[StereoDataset]) -> dict[str, Any]:
        """Returns the training cameras, and the median unit and focal length unless set."""
        rigs = [frame.rig for dataset in datasets for frame in dataset.frames]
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
        common = collections.Counter(rigs).most_common()
        cameras = training_camera.distinct_cameras((rig.camera, rig.size) for rig, _ in common)
        found = {"unit": float(unit), "focal": float(focal), "cameras": cameras}
        baselines = stereo_rig.rescaled_baselines(rig for rig, _ in common)
        return found | ({"baselines": baselines} if baselines else {})

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys that Depth Hints ignores, each with the reason."""
        unused = {"model.start_matching": "this model has no cross-attention"}
        if self.settings.hints != "random":
            unused["task.left_right_check"] = "task.hints is not random"
        return unused

    def metres(self, focal: float | None = None) -> float:
        """Returns the metres per unit of the network's depth.

        Args:
            focal: The camera's focal length in image widths. By default it is `task.focal`.
        """
        settings = self.settings
        scale = focal / settings.focal if focal and settings.focal else 1
        return (settings.unit or 1) * scale

    def metres_for(self, rig: Rig) -> float:
        """Returns the metres per unit of the network's depth, for images from `rig`."""
        return self.metres(None if self.settings.shared_focal_y else rig.camera.fx / rig.size[1])

    def _geometry(self, rig: Rig) -> tuple[Camera, float]:
        """Returns the camera at the training size, and the baseline in the network's units."""
        (height, width), settings = self.size, self.settings
        if settings.shared_focal_y and settings.focal:
            shared = settings.focal * width, settings.shared_focal_y * height, width / 2, height / 2
            return Camera(*shared), _BASELINE
        camera = rig.camera.after(sampling.resize_matrix(rig.size, self.size))
        return camera, rig.baseline / self.metres_for(rig)

    def _example(
        self, footage: StereoDataset, frame: StereoFrame, rng: np.random.Generator, mirror: bool
    ) -> Example:
        settings, (camera, baseline) = self.settings, self._geometry(frame.rig)
        target, other = footage.image(frame), footage.image(frame._replace(side=1 - frame.side))
        disparity = footage.hint(frame)
        if settings.hints == "random" and settings.hint_loss != "none":
            disparity_ranges = hints.rig_disparity_ranges(frame.rig, self.size[1])
            disparity = sgm.random_hint(
                target, other, frame.side, disparity_ranges, rng, settings.left_right_check
            )
        hint = np.divide(
            camera.fx * baseline, disparity, out=np.zeros_like(disparity), where=disparity > 0
        )
        maps = {"target": target, "other": other, "hint": hint[..., None]}
        if self._temporal:
            maps["neighbours"] = np.stack([footage.image(view) for view in frame.neighbours()])
        if mirror:
            maps = {name: array[..., ::-1, :] for name, array in maps.items()}
            if not settings.shared_focal_y:
                camera = camera._replace(cx=self.size[1] - 1 - camera.cx)
        shift = baseline if frame.side != mirror else -baseline
        return maps | {"camera": np.array(camera, np.float32), "shift": np.array(shift, np.float32)}

    def _with_inputs(self, example: Example, rng: np.random.Generator | None) -> Example:
        """Adds the network's inputs. With `rng`, all frames get the same colour augmentation."""
        frames = np.concatenate([example["target"], *example.get("neighbours", ())])
        inputs = {"first": frames}
        if rng is not None:
            inputs = self.settings.color.apply(inputs, rng)
        frames = inputs["first"].reshape(-1, *self.size, 3)
        example = example | inputs | {"first": frames[0]}
        if self._temporal:
            example["neighbour_inputs"] = frames[1:]
        return example

    def training_example(
        self, record: tuple[StereoDataset, StereoFrame], rng: np.random.Generator
    ) -> Example:
        """Returns a frame's example, with random mirroring and colour augmentation."""
        mirror = rng.random() < self.settings.mirror
        return self._with_inputs(self._example(*record, rng, mirror), rng)

    def evaluation_example(self, dataset: Any, index: int) -> Example:
        """Returns a frame's example without augmentation. `index` seeds a random hint."""
        footage, frame = dataset[index]
        example = self._example(footage, frame, np.random.default_rng(index), mirror=False)
        return self._with_inputs(example, None)

    def blank_example(self) -> Example:
        """Returns black frames with a plausible camera and a constant hint."""
        image, (height, width) = np.zeros((*self.size, 3), np.uint8), self.size
        example: Any = {
            "target": image,
            "other": image,
            "hint": np.ones((*self.size, 1), np.float32),
            "camera": np.array([width, width, width / 2, height / 2], np.float32),
            "shift": np.array(_BASELINE, np.float32),
        }
        if self._temporal:
            example["neighbours"] = np.stack([image, image])
        return self._with_inputs(example, np.random.default_rng(0))
