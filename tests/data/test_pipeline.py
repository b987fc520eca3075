import collections
import copy
import io
import itertools

import jax
import numpy as np
import PIL.Image
import PIL.ImageEnhance
import pytest
import scipy.stats

from croco_jax.data import photometric, pipeline
from croco_jax.data.pair_dataset import PairRecord
from croco_jax.formats import images
from croco_jax.tasks.completion import unrelated_view
from tests.helpers import assert_trees_equal, make_task, random_batch, wall_image


def number(record, rng):
    return {"record": np.array(record), "draw": np.array(rng.random())}


def read(mixture, batch_size, steps, seed=0, prepare=number, workers=0, rows=None, block=1):
    stream = pipeline.Stream(mixture, prepare, batch_size, seed, steps, block)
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
            found = super().__getitem__(index)
            seen.extend(found if isinstance(index, slice) else ())
            return found

    seen, mixture = [], pipeline.Mixture([Watched(range(40))], None)
    whole = read(mixture, 8, range(5))
    seen.clear()
    share = read(mixture, 8, range(5), rows=[2, 3, 6, 7])
    assert_trees_equal(
        share, {k: v.reshape(5, 8)[:, [2, 3, 6, 7]].ravel() for k, v in whole.items()}
    )
    assert seen == share["record"].tolist()


def test_blocks_keep_epochs_whole_and_batches_mixed():
    mixture = pipeline.Mixture([list(range(4096))], None)
    stream = read(mixture, 32, range(256), block=8)
    batches = stream["record"].reshape(256, 32)
    assert (np.sort(batches.reshape(2, -1)) == np.arange(4096)).all()
    assert all(len(set(batch // 8)) == 32 for batch in batches)
    # With scenes of 128 records, a batch has about as many as 32 independent draws.
    scenes = np.mean([len(set(batch // 128)) for batch in batches])
    assert scenes == pytest.approx(32 * (1 - (31 / 32) ** 32), rel=0.05)

    later = read(mixture, 32, range(13, 21), rows=[5, 6], block=8)
    assert_trees_equal(
        later, {k: v.reshape(256, 32)[13:21, 5:7].ravel() for k, v in stream.items()}
    )


@pytest.mark.parametrize("count", [3, 21])
def test_blocks_reach_every_record_of_a_dataset_that_they_do_not_divide(count):
    stream = read(pipeline.Mixture([list(range(count))], None), 3, range(8), block=8)
    assert set(stream["record"]) == set(range(count))


def test_a_limit_spreads_evaluation_over_all_datasets():
    datasets = [list(range(6)), list(range(6, 10))]
    batch = pipeline.evaluation_batch(datasets, lambda d, n: {"n": np.array(d[n])}, 5, np.arange(7))
    assert batch["n"][batch["real"]].tolist() == [0, 2, 4, 6, 8]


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


def test_the_loss_sees_each_view_with_its_own_jitter():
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


@pytest.mark.parametrize("at_least", [(224, 200), (112, 100), (100, 50), (20, 20)])
@pytest.mark.parametrize("oddity", ["none", "stray bytes", "grey"])
def test_stored_images_decode_as_with_pillow(photo, at_least, oddity):
    stored = images.encode_jpeg(photo[:, :203, 0] if oddity == "grey" else photo[:, :203])
    if oddity == "stray bytes":
        stored = stored.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    expected = PIL.Image.open(io.BytesIO(stored))
    expected.draft("RGB", at_least[::-1])
    np.testing.assert_array_equal(images.decode_jpeg(stored, at_least), expected.convert("RGB"))


@pytest.fixture
def record_of(monkeypatch):
    """Keeps the pixels, as JPEG would not."""
    monkeypatch.setattr(images, "decode_jpeg", lambda image, _: image)
    return lambda first, second: PairRecord(first, second, "s", "a", "b", 0, 1, 1.0)


def test_crops_colours_and_masks_are_drawn_anew_for_each_view(record_of):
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
