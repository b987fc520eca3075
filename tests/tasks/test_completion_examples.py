"""The augmentation and masking of pre-training examples."""

import collections

import numpy as np
import pytest
import scipy.stats

from croco_jax.data import photometric
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.formats import images
from croco_jax.tasks.completion import unrelated_view
from tests.helpers import make_task, wall_image


@pytest.fixture
def record_of(monkeypatch):
    """Keeps the pixels, as JPEG would not."""
    monkeypatch.setattr(images, "decode_jpeg", lambda image, _: image)
    return lambda first, second: PairRecord(first, second, "s", "a", "b", 0, 1, 1.0)


def test_crops_colour_jitter_and_masking_are_drawn_anew_for_each_view(record_of):
    official = {"task.flip": False, "task.recolor": False, "task.crop_ratio": 0.8}
    ramp = np.stack([*np.indices((40, 40)), np.zeros((40, 40))], -1).astype(np.uint8)
    task, rng = make_task(official | {"task.color_jitter": 0}), np.random.default_rng(0)
    examples = [task.training_example(record_of(ramp, ramp), rng) for _ in range(400)]
    corners = np.array([[*e["first"][0, 0, :2], *e["second"][0, 0, :2]] for e in examples])
    assert set(corners.flat) == set(range(9))
    assert np.abs(np.corrcoef(corners.T) - np.eye(4)).max() < 0.2
    seen = collections.Counter(index for e in examples for index in e["visible"].tolist())
    assert len(seen) == 16
    assert scipy.stats.chisquare(list(seen.values())).pvalue > 1e-3

    grey, task = np.full((40, 40, 3), 100, np.uint8), make_task(official)
    examples = [task.training_example(record_of(grey, grey), rng) for _ in range(400)]
    batch = {name: np.stack([example[name] for example in examples]) for name in examples[0]}
    views = (photometric.apply_jitter(batch[n], batch[f"{n}_jitter"]) for n in ("first", "second"))
    levels = np.stack([view.mean(axis=(1, 2, 3)) for view in views], axis=1)
    assert scipy.stats.kstest(levels.ravel() + 0.5, "uniform", (60, 80)).pvalue > 1e-3
    assert abs(np.corrcoef(levels.T)[0, 1]) < 0.2


@pytest.mark.parametrize("size", [(32, 32), (16, 48)])
def test_windows_flips_and_recolouring_are_shared_by_both_views(size, record_of):
    task = make_task({"task.crop_ratio": 1, "task.color_jitter": 0, "task.image_size": size})
    record, rng = record_of(wall_image(0), wall_image(0)), np.random.default_rng(0)
    examples = [task.training_example(record, rng) for _ in range(30)]
    assert len({example["first"].tobytes() for example in examples}) > 25
    for example in examples:
        assert example["first"].shape == (*size, 3)
        np.testing.assert_array_equal(example["first"], example["second"])


def test_an_unrelated_view_is_never_one_of_the_pairs_own():
    def records(*names):
        return [PairRecord(a.encode(), b.encode(), "s", a, b, 0, 0, 1.0) for a, b in names]

    three = records("ab", "ac", "bc")
    assert [unrelated_view(three, n, three[n]) for n in range(3)] == [b"c", b"b", b"a"]
    one = records("ab")
    assert unrelated_view(one, 0, one[0]) is None
