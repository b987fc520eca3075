import collections
import copy

import numpy as np
import PIL.Image
import PIL.ImageEnhance
import pytest
import scipy.stats

from croco_jax.data import augmentation, pipeline
from croco_jax.data.pairs.records import Record
from croco_jax.formats import images
from croco_jax.tasks.completion import unrelated_view
from tests.helpers import assert_trees_equal, make_task, wall_image


def number(record, rng):
    return {"record": np.array(record), "draw": np.array(rng.random())}


def read(mixture, batch_size, steps, seed=0, prepare=number, workers=0, rows=None):
    stream = pipeline.Stream(mixture, prepare, batch_size, seed, steps)
    blank = prepare(mixture.datasets[0][0], np.random.default_rng(0))
    rows = np.arange(batch_size) if rows is None else np.array(rows)
    batches = [copy.deepcopy(batch) for batch in stream.batches(blank, rows, workers)]
    return {key: np.concatenate([batch[key] for batch in batches]) for key in blank}


def test_each_epoch_has_every_example_once_in_a_new_order():
    mixture = pipeline.Mixture([list(range(30)), list(range(30, 40))], None)
    stream = read(mixture, 8, range(10))
    epochs = stream["record"].reshape(2, 40)
    assert (np.sort(epochs) == np.arange(40)).all()
    assert (epochs[0] != epochs[1]).any()
    assert len(set(stream["draw"])) == 80
    other = read(mixture, 8, range(5), seed=1)["record"]
    assert (other != epochs).any(axis=1).all()


def test_an_example_depends_on_its_position_alone():
    mixture = pipeline.Mixture([list(range(30)), list(range(30, 40))], [1, 2])
    whole, later = read(mixture, 6, range(20)), read(mixture, 4, range(15, 30))
    assert_trees_equal({key: values[60:] for key, values in whole.items()}, later)


def test_the_stream_of_a_seed_stays_as_released():
    """Or a run that is resumed after an upgrade would see some examples twice in its epoch."""
    for weights, expected in ((None, [9, 20, 33, 34, 5, 26]), ([1, 2], [11, 39, 35, 24, 31, 36])):
        mixture = pipeline.Mixture([list(range(30)), list(range(30, 40))], weights)
        stream = read(mixture, 4, range(9, 12), seed=3)
        assert stream["record"][:6].tolist() == expected
        assert stream["draw"][-1] == 0.1085751862295965


def test_weights_are_shares_of_each_batch():
    mixture = pipeline.Mixture([list(range(5)), list(range(100, 200))], [3, 1])
    small = read(mixture, 16, range(25))["record"].reshape(25, 16) < 100
    assert (small.sum(axis=1) == 12).all()


def test_worker_processes_give_the_same_batches(pairs):
    task = make_task()
    mixture = pipeline.Mixture.open(f"{pairs}:2, {pairs}", task.open, "data.path")
    assert (mixture.weights, mixture.size) == ([2, 1], 42)
    assert_trees_equal(
        *(read(mixture, 4, range(3, 10), 0, task.training_example, workers) for workers in (0, 2))
    )


def test_a_host_reads_only_its_rows():
    class Watched(list):
        def __getitem__(self, index):
            seen.append(index)
            return index

    seen, mixture = [], pipeline.Mixture([Watched(range(40))], None)
    whole = read(mixture, 8, range(5))
    seen.clear()
    share = read(mixture, 8, range(5), rows=[2, 3, 6, 7])
    assert_trees_equal(
        share, {k: v.reshape(5, 8)[:, [2, 3, 6, 7]].ravel() for k, v in whole.items()}
    )
    assert seen[1:] == share["record"].tolist()


def test_a_limit_spreads_evaluation_over_all_datasets():
    datasets = [list(range(6)), list(range(6, 10))]
    batch = pipeline.evaluation_batch(datasets, lambda d, n: {"n": np.array(d[n])}, 5, np.arange(7))
    assert batch["n"][batch["real"]].tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("factor", [0.6, 0.83, 1.0, 1.4])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (augmentation.adjust_brightness, PIL.ImageEnhance.Brightness),
        (augmentation.adjust_contrast, PIL.ImageEnhance.Contrast),
        (augmentation.adjust_saturation, PIL.ImageEnhance.Color),
    ],
)
def test_colour_changes_equal_pillows_which_the_official_code_uses(ours, theirs, factor):
    image = wall_image(0)
    expected = np.asarray(theirs(PIL.Image.fromarray(image)).enhance(factor))
    difference = np.abs(ours(image, factor).astype(int) - expected)
    assert difference.max() <= 1
    assert difference.mean() < 0.05


def record_of(first, second):
    return Record(images.encode_png(first), images.encode_png(second), "s", "a", "b", 0, 1, 1.0)


def test_crops_colours_and_masks_are_drawn_anew_for_each_view():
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
    levels = np.array([[e["first"].mean(), e["second"].mean()] for e in examples])
    assert scipy.stats.kstest(levels.ravel() + 0.5, "uniform", (60, 80)).pvalue > 1e-3
    assert abs(np.corrcoef(levels.T)[0, 1]) < 0.2


@pytest.mark.parametrize("size", [(32, 32), (16, 48)])
def test_windows_flips_and_recolouring_are_shared_by_both_views(size):
    task = make_task({"task.crop_ratio": 1, "task.color_jitter": 0, "task.image_size": size})
    record, rng = record_of(wall_image(0), wall_image(0)), np.random.default_rng(0)
    examples = [task.training_example(record, rng) for _ in range(30)]
    assert len({example["first"].tobytes() for example in examples}) > 25
    for example in examples:
        assert example["first"].shape == (*size, 3)
        np.testing.assert_array_equal(example["first"], example["second"])


def test_an_unrelated_view_is_never_one_of_the_pairs_own():
    def records(*names):
        return [Record(a.encode(), b.encode(), "s", a, b, 0, 0, 1.0) for a, b in names]

    three = records("ab", "ac", "bc")
    assert [unrelated_view(three, n, three[n]) for n in range(3)] == [b"c", b"b", b"a"]
    one = records("ab")
    assert unrelated_view(one, 0, one[0]) is None
