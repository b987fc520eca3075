"""Tiles and coarse to fine, with a matcher that is perfect as far as it can see."""

import math

import numpy as np
import pytest
import scipy.spatial

from croco_jax import tasks
from croco_jax.geometry import sampling
from croco_jax.tasks.task import PIXELS_AT_ONCE
from tests.helpers import make_config

SIZE, TILE = (160, 256), (32, 32)
OBJECT = slice(40, 104), slice(130, 200)


def scene(background, foreground):
    """Red and green are a point's place in the first view, and blue marks the foreground."""
    pixels = sampling.pixel_grid(SIZE)
    first, ground_truth = (
        np.dstack([pixels, np.zeros(SIZE)]),
        np.full((*SIZE, 2), background, np.float32),
    )
    first[OBJECT][..., 2], ground_truth[OBJECT] = 255, foreground
    second = np.dstack([pixels - background, np.zeros(SIZE)])
    second[((second < 0) | (second > 255)).any(axis=-1)] = 0, 255, 128
    moved = tuple(
        slice(s.start + d, s.stop + d) for s, d in zip(OBJECT, foreground[::-1], strict=True)
    )
    second[moved] = first[OBJECT]
    at = (pixels + ground_truth).astype(int)
    inside = ((at >= 0) & (at < SIZE[::-1])).all(axis=-1)
    seen = (second[at[..., 1] * inside, at[..., 0] * inside] == first).all(axis=-1) & inside
    return first.astype(np.uint8), second.astype(np.uint8), ground_truth, seen


def matcher(field, batches):
    def predict(batch):
        batches.append(len(batch["first"]))
        pixels, flows, uncertainties = sampling.pixel_grid(TILE).reshape(-1, 2), [], []
        for first, second in zip(batch["first"], batch["second"], strict=True):
            distances, found = scipy.spatial.KDTree(second.reshape(-1, 3)).query(
                first.reshape(-1, 3)
            )
            flows.append((pixels[found] - pixels).reshape(*TILE, 2))
            uncertainties.append(distances.reshape(TILE))
        flow = np.stack(flows)
        return {
            field: flow if field == "flow" else -flow[..., :1],
            "uncertainty": np.stack(uncertainties),
        }

    return predict


def infer(name, first, second, batches, reach=0.3):
    changes = {
        "task.image_size": TILE,
        "task.short_side": None,
        "task.loss": "laplacian",
        "task.reach": reach,
    }
    task = tasks.build(make_config(f"{name}/tiny", changes), tasks.Compute())
    return task.infer(matcher(task.field, batches), [first[None], second[None]])[task.field][0]


@pytest.mark.parametrize(
    ("name", "background", "foreground"),
    [("flow", (50, -20), (50, -20)), ("flow", (2, 1), (-70, 40)), ("stereo", (-40, 0), (-100, 0))],
)
def test_motion_beyond_a_tile_is_found(name, background, foreground):
    first, second, ground_truth, seen = scene(background, foreground)

    def right(reach):
        found = infer(name, first, second, [], reach)
        errors = (
            np.linalg.norm(found - ground_truth, axis=-1)
            if name == "flow"
            else np.abs(found + ground_truth[..., 0])
        )
        return errors < 1

    assert right(0.3)[seen].mean() > 0.93
    assert right(0.3)[OBJECT].mean() > 0.85
    assert right(None)[OBJECT].mean() < 0.01  # The official way.


def test_a_large_image_runs_in_bounded_batches_of_few_sizes():
    batches = []

    def predict(batch):
        batches.append(len(batch["first"]))
        return {"flow": np.zeros((len(batch["first"]), 224, 224, 2), np.float32)}

    task = tasks.build(make_config("flow/linear_b16", {}), tasks.Compute())
    image = np.zeros((1, 900, 1100, 3), np.uint8)
    assert not task.infer(predict, [image, image])["flow"].any()
    assert max(batches) * 224**2 <= PIXELS_AT_ONCE < sum(batches) * 224**2 / 5
    assert all(math.log2(size).is_integer() for size in batches)


def test_an_image_smaller_than_a_tile_keeps_its_own_pixels():
    task = tasks.build(make_config("flow/linear_b16", {}), tasks.Compute())
    image = np.zeros((1, 56, 150, 3), np.uint8)
    flow = task.infer(
        lambda b: {"flow": np.full((len(b["first"]), 224, 224, 2), 8.0)}, [image, image]
    )["flow"]
    np.testing.assert_allclose(flow, np.full((1, 56, 150, 2), 2), rtol=1e-5)
