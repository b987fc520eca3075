"""The order of training examples depends only on the seed and the step."""

import copy

import numpy as np
import pytest

from croco_jax.data import pipeline
from tests.helpers import assert_trees_equal, make_task


def number(record, rng):
    return {"record": np.array(record), "draw": np.array(rng.random())}


def read(mixture, batch_size, steps, seed=0, prepare=number, workers=0, rows=None, block=1):
    stream = pipeline.Stream(mixture, [prepare], batch_size, seed, steps, block)
    blank = prepare(mixture.datasets[0][0], np.random.default_rng(0))
    rows = np.arange(batch_size) if rows is None else np.array(rows)
    batches = [copy.deepcopy(batch) for batch in stream.batches([blank], rows, workers)]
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
    """A run that resumes after an upgrade must not see some examples twice in its epoch."""
    for weights, expected in ((None, [9, 20, 33, 34, 5, 26]), ([1, 2], [11, 39, 35, 24, 31, 36])):
        mixture = pipeline.Mixture([list(range(30)), list(range(30, 40))], weights)
        stream = read(mixture, 4, range(9, 12), seed=3)
        assert stream["record"][:6].tolist() == expected
        assert stream["draw"][-1] == 0.1085751862295965


def test_mixture_weights_are_fractions_of_each_batch():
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
            records = super().__getitem__(index)
            seen.extend(records if isinstance(index, slice) else ())
            return records

    seen, mixture = [], pipeline.Mixture([Watched(range(40))], None)
    whole = read(mixture, 8, range(5))
    seen.clear()
    local = read(mixture, 8, range(5), rows=[2, 3, 6, 7])
    assert_trees_equal(
        local, {k: v.reshape(5, 8)[:, [2, 3, 6, 7]].ravel() for k, v in whole.items()}
    )
    assert seen == local["record"].tolist()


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
