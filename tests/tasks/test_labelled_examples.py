"""The examples that the pose, segmentation and Taskonomy tasks make of labelled samples."""

import numpy as np
import PIL.Image
import pytest
import torchvision.transforms.functional as vision

from croco_jax import tasks
from croco_jax.data import frame_pairs
from croco_jax.data.labelled import Record
from croco_jax.geometry import sampling
from tests.helpers import make_config
from tests.labelled import opened, texture, warp_errors


def task_of(name, changes=None):
    return tasks.build(make_config(name, changes or {}), tasks.Compute())


def record_of(sample):
    return Record("a", "", (), lambda: sample)


def test_rotation_augmentation_keeps_the_relative_pose_true_to_the_images(real_data):
    """It checks far points, which only the rotation moves, and then the real ones."""
    changes = {"task.image_size": (192, 256), "task.short_side": 240, "task.turn": 4.0}
    task = task_of("pose/tiny", changes)
    sample = frame_pairs.pairs_by_number(
        opened(real_data / "7scenes", "depth", "0-20", 240), 20, False
    )[0].load()
    camera, flipped = task._camera((192, 256)), set()
    for seed in range(6):
        stationary = sample | {"second": sample["first"], "second_from_first": np.eye(4)}
        example = task.example(record_of(stationary), np.random.default_rng(seed))
        flow = sampling.rigid_flow(
            np.ones((192, 256), np.float32), camera, camera, example["second_from_first"]
        )
        warped, plain = warp_errors(example | {"flow": flow})
        assert warped < 0.2 * plain

        # An image of the depth goes through the same rotation. It is z before that, so roughly.
        example = task.example(record_of(sample), np.random.default_rng(seed))
        shown = (np.nan_to_num(sample["depth"]) * 60).clip(0, 255).astype(np.uint8).repeat(3, -1)
        depth = (
            task.example(record_of(sample | {"first": shown}), np.random.default_rng(seed))[
                "first"
            ][..., 0]
            / 60
        )
        motion = example["second_from_first"]
        errors = [
            warp_errors(
                example
                | {
                    "flow": sampling.rigid_flow(
                        np.where(depth > 0.5, depth, np.nan), camera, camera, m
                    )
                }
            )[0]
            for m in (motion, motion * np.where(np.arange(4) == 3, [[-1], [-1], [-1], [1]], 1))
        ]
        assert errors[0] < 0.85 * errors[1]
        assert np.linalg.det(motion) == pytest.approx(1, abs=1e-2)
        flipped.add(tuple(np.sign(motion[:2, 3])))
    assert len(flipped) > 1


def test_a_small_segmentation_example_is_padded_with_ignored_grey():
    task = task_of("segmentation/ade_b16", {"task.scale": (0.25, 0.25)})
    sample = {"first": texture(0, (60, 120)), "labels": np.full((60, 120), 7, np.uint8)}
    for rng, (rows, columns) in ((np.random.default_rng(0), (64, 128)), (None, (256, 512))):
        example = task.example(record_of(sample), rng)
        assert (example["labels"][:rows, :columns] == 7).all()
        assert np.count_nonzero(example["labels"]) == rows * columns
        assert (example["first"][rows + 5 :] == 128).all()


@pytest.mark.parametrize(
    ("target", "channels", "top"),
    [
        ("principal_curvature", 2, 255),
        ("normal", 3, 255),
        ("reshading", 1, 255),
        ("keypoints2d", 1, 65535),
        ("keypoints3d", 1, 65535),
        ("edge_occlusion", 1, 65535),
        ("edge_texture", 1, 65535 / 4),
        ("depth_zbuffer", 1, 8000),
    ],
)
def test_taskonomy_targets_are_those_of_pillow_and_torch(real_data, target, channels, top):
    import torch

    def stored(name):
        image = PIL.Image.open(next(real_data.glob(f"taskonomy/{name}/*.png")))
        values = np.atleast_3d(image.resize((384, 384), PIL.Image.Resampling.NEAREST))
        return torch.tensor(values.astype(np.float32)).permute(2, 0, 1)

    expected = (stored(target)[:channels] / top).clamp(max=1)
    expected = vision.gaussian_blur(expected, 3, 1) if target == "edge_occlusion" else expected
    holes = torch.nn.functional.max_pool2d((stored("depth_zbuffer") == 65535).float(), 4)
    expected[:, holes[0].repeat_interleave(4, 0).repeat_interleave(4, 1) > 0] = np.nan
    task = task_of("taskonomy/b16", {"task.target": target})
    actual = task.evaluation_example(task.open(str(real_data / "taskonomy")), 0)["target"]
    # Where a new pixel lies exactly between two, rounding decides which Pillow takes.
    sure = np.flatnonzero(np.arange(384) % 3 != 1)
    same = np.isclose(actual, expected.permute(1, 2, 0), atol=1e-6, equal_nan=True)[sure][:, sure]
    assert same.mean() > (0.95 if target == "edge_occlusion" else 0.995)
