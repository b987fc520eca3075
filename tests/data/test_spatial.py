"""Geometric augmentation: whatever moves the pixels moves their labels."""

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.data import spatial
from croco_jax.data.labelled import Record
from croco_jax.data.spatial import Spatial
from croco_jax.geometry import sampling
from croco_jax.geometry.cameras import Camera
from tests.helpers import make_config
from tests.labelled import flow_of, samples, texture, warp_errors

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
def test_the_recipes_augmentation_keeps_flow_and_disparity_aligned_on_real_images(
    real_data, recipe, folder, kind
):
    task, sample = task_of(recipe), samples(f"{real_data}/{folder}", kind)[-1]
    examples = [task.example(record_of(sample), np.random.default_rng(n)) for n in range(8)]
    warped, plain = np.mean([warp_errors(example) for example in examples], axis=0)
    assert warped < 0.6 * plain


@pytest.mark.parametrize("field", ["flow", "disparity"])
@pytest.mark.parametrize("seed", range(10))
def test_augmentation_keeps_flow_and_disparity_exact(field, seed):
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


def test_augmentation_never_interpolates_sparse_flow():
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
def test_augmentation_moves_labels_depth_and_intrinsics_with_the_pixels(seed):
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
