"""Photometric augmentation, against Pillow and torchvision."""

import itertools

import jax
import numpy as np
import PIL.Image
import PIL.ImageEnhance
import pytest
import torchvision.transforms.functional as vision

from croco_jax.data import photometric
from tests.helpers import make_task, random_batch


@pytest.mark.parametrize("fraction", [-0.2, 0.1])
def test_hue_augmentation_equals_torchvision_s(photo, fraction):
    expected = np.asarray(vision.adjust_hue(PIL.Image.fromarray(photo), fraction))
    assert np.abs(photometric.shift_hue(photo, fraction) - expected.astype(float)).mean() < 1


@pytest.mark.parametrize("kinds", list(itertools.permutations(range(3))))
def test_colour_jitter_equals_pillows_which_the_official_code_uses(photo, kinds):
    enhancers = PIL.ImageEnhance.Brightness, PIL.ImageEnhance.Contrast, PIL.ImageEnhance.Color
    factors = np.random.default_rng(kinds).uniform(0.6, 1.4, 3)
    expected = PIL.Image.fromarray(photo)
    for kind, factor in zip(kinds, factors, strict=True):
        expected = enhancers[kind](expected).enhance(factor)
    jitter = np.float32([list(map(photometric.jitter_weights, kinds, factors))])
    difference = np.abs(photometric.apply_jitter(photo[None], jitter)[0] - np.int16(expected))
    assert difference.max() <= 2
    assert difference.mean() < 0.01


def test_the_loss_sees_each_view_with_its_own_colour_jitter():
    task, batch, key = make_task(), random_batch(), jax.random.key(0)
    rng, variables = np.random.default_rng(0), jax.jit(task.init)(key)
    drawn = {
        n: np.stack([photometric.draw_jitter(0.4, rng) for _ in range(8)])
        for n in ("first", "second")
    }
    applied = {name: photometric.apply_jitter(batch[name], drawn[name]) for name in drawn}
    late, early, never = (
        float(jax.jit(task.loss)(variables, batch | more, key)[0])
        for more in ({f"{name}_jitter": drawn[name] for name in drawn}, applied, {})
    )
    assert late == pytest.approx(early, rel=1e-6)
    assert late != pytest.approx(never, rel=1e-4)
