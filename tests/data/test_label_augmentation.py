"""Whatever moves the pixels moves their labels."""

import numpy as np
import PIL.Image
import pytest
import torchvision.transforms.functional as vision

from croco_jax import tasks
from croco_jax.data import frame_pairs, photometric, spatial
from croco_jax.data.labelled import Record
from croco_jax.data.spatial import Spatial
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from tests.helpers import make_config
from tests.labelled import flow_of, opened, samples, texture, warp_errors

WILD = {"zoom": (0.5, 2), "stretch_x": (0.7, 1.5), "upside_down": 0.5}
WILD |= {"jolt_chance": 1, "jolt_pixels": (6, 0), "jolt_degrees": 0}


def task_of(name, changes=None):
    return tasks.build(make_config(name, changes or {}), tasks.Compute())


def record_of(sample):
    return Record("a", "", (), lambda: sample)


@pytest.mark.parametrize(
    ("recipe", "folder", "kind"),
    [
        ("flow/croco_flow", "MPI-Sintel", "flow"),
        ("flow/croco_flow", "kitti_flow", "flow"),
        ("flow/tiny", "FlyingChairs", "flow"),
        ("stereo/croco_stereo", "MiddEval3@quarter", "stereo"),
        ("stereo/croco_stereo", "FlyingThings3D", "stereo"),
    ],
)
def test_the_recipes_augmented_labels_align_real_images(real_data, recipe, folder, kind):
    task, sample = task_of(recipe), samples(f"{real_data}/{folder}", kind)[-1]
    examples = [task.example(record_of(sample), np.random.default_rng(n)) for n in range(8)]
    warped, plain = np.mean([warp_errors(example) for example in examples], axis=0)
    assert warped < 0.6 * plain


@pytest.mark.parametrize("field", ["flow", "disparity"])
@pytest.mark.parametrize("seed", range(10))
def test_an_augmented_label_is_exact(field, seed):
    scene, flow = (
        texture(seed, (16, 16)),
        np.full((96, 120, 2), (-5, 3 * (field == "flow")), np.float32),
    )
    scene = sampling.resize_map(scene, (120, 160))
    sample = {
        "first": scene[10:106, 10:130],
        "second": scene[10 - int(flow[0, 0, 1]) :, 15:135][:96],
    }
    sample[field] = flow if field == "flow" else -flow[..., :1]
    extra = {"mirror": 0.5, "jolt_degrees": 5, "jolt_pixels": (6, 6)} if field == "flow" else {}
    example = Spatial(**WILD | extra).crop(sample, (32, 40), np.random.default_rng(seed))
    assert np.isfinite(flow_of(example)).all()
    off = example | {"flow": flow_of(example) + np.float32(0.5)}
    assert warp_errors(example)[0] < 0.7 * warp_errors(off)[0]


def test_sparse_flow_is_never_interpolated():
    flow = (
        np.random.default_rng(0)
        .choice([1, 5, np.nan], (40, 48, 1))
        .repeat(2, -1)
        .astype(np.float32)
    )
    sample = {"first": texture(0), "second": texture(1), "flow": flow}
    moved = Spatial(zoom=(2, 2)).crop(sample, (32, 32), np.random.default_rng(0))["flow"]
    assert set(np.round(moved[np.isfinite(moved)], 3)) == {2, 10}


@pytest.mark.parametrize("seed", range(5))
def test_labels_depth_and_intrinsics_follow_the_pixels(seed):
    """The image's colours are its own coordinates."""
    pixels, camera = sampling.pixel_grid((100, 120)), Camera(90, 95, 61, 48)
    sample = {
        "first": np.dstack([2 * pixels, pixels[..., 0] * 0]).astype(np.uint8),
        "labels": pixels[..., 0].astype(np.uint8),
        "depth": pixels[..., 1:].copy(),
        "camera": np.array(camera),
    }
    moved = Spatial(**WILD, mirror=0.5).crop(
        spatial.resize_sample(sample, (80, 96)), (32, 40), np.random.default_rng(seed)
    )
    origin = moved["first"][..., :2] / 2
    np.testing.assert_allclose(np.dstack([moved["labels"], moved["depth"]]), origin, atol=1.5)
    rays = Camera(*moved["camera"]).unproject(np.ones((32, 40)))
    np.testing.assert_allclose(camera.project(rays), origin, atol=1)


def test_a_turned_camera_has_the_pose_of_its_images(real_data):
    """Far points, which only the rotation moves, and then the real ones by their depth."""
    changes = {"task.image_size": (192, 256), "task.short_side": 240, "task.turn": 4.0}
    task = task_of("pose/tiny", changes)
    sample = frame_pairs.pairs_by_number(
        opened(real_data / "7scenes", "depth", "0-20", 240), 20, False
    )[0].load()
    camera, flipped = task._camera((192, 256)), set()
    for seed in range(6):
        still = sample | {"second": sample["first"], "second_from_first": np.eye(4)}
        example = task.example(record_of(still), np.random.default_rng(seed))
        flow = sampling.rigid_flow(
            np.ones((192, 256), np.float32), camera, camera, example["second_from_first"]
        )
        warped, plain = warp_errors(example | {"flow": flow})
        assert warped < 0.2 * plain

        # An image of the depth goes through the same turn. It is z before that turn, so roughly.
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


@pytest.mark.parametrize("share", [-0.2, 0.1])
def test_hue_turns_as_in_torchvision(photo, share):
    theirs = np.asarray(vision.adjust_hue(PIL.Image.fromarray(photo), share))
    assert np.abs(photometric.shift_hue(photo, share) - theirs.astype(float)).mean() < 1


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

    theirs = (stored(target)[:channels] / top).clamp(max=1)
    theirs = vision.gaussian_blur(theirs, 3, 1) if target == "edge_occlusion" else theirs
    holes = torch.nn.functional.max_pool2d((stored("depth_zbuffer") == 65535).float(), 4)
    theirs[:, holes[0].repeat_interleave(4, 0).repeat_interleave(4, 1) > 0] = np.nan
    task = task_of("taskonomy/b16", {"task.target": target})
    ours = task.evaluation_example(task.open(str(real_data / "taskonomy")), 0)["target"]
    # Where a new pixel lies exactly between two, rounding decides which Pillow takes.
    sure = np.flatnonzero(np.arange(384) % 3 != 1)
    same = np.isclose(ours, theirs.permute(1, 2, 0), atol=1e-6, equal_nan=True)[sure][:, sure]
    assert same.mean() > (0.95 if target == "edge_occlusion" else 0.995)
