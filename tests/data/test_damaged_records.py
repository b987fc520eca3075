"""Training leaves a damaged record out, on any number of hosts alike; `evaluate` refuses it."""

import shutil

import numpy as np
import pytest

from croco_jax.data import pipeline
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.records import DamagedRecordError
from croco_jax.errors import RunError
from tests.helpers import read_metrics


class Numbers:
    """A dataset whose records are their own indices, except that some fail with `error`."""

    fingerprint = ""

    def __init__(self, size, lost, error=DamagedRecordError):
        self.size, self.lost, self.error = size, set(lost), error

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[n] for n in range(self.size)[index]]
        if index in self.lost:
            raise self.error(f"shard: record {index} is damaged")
        return index


class ScheduledNumbers(Numbers):
    def at_step(self, index, step, rng):
        return self[index]


def read(dataset, steps, block=1, rows=range(8)):
    """Returns the records of each step's batch of 8, [steps, rows]."""
    stream = pipeline.Stream(
        pipeline.Mixture([dataset], None), [lambda n, _: n], 8, 0, steps, block
    )
    return np.reshape(list(stream.examples(np.array(rows))), (len(steps), -1))


@pytest.mark.parametrize("kind", [Numbers, ScheduledNumbers])
@pytest.mark.parametrize("block", [1, 4, 32])
def test_only_a_damaged_record_is_replaced_and_alike_on_all_hosts(kind, block):
    clean, damaged = (read(kind(20, lost), range(40), block) for lost in ([], [0]))
    assert (clean == 0).sum() > 12  # Many more times than the limit on distinct records.
    np.testing.assert_array_equal(clean != damaged, clean == 0)
    hosts = [read(kind(20, [0]), range(27, 40), block, rows) for rows in ([0, 1, 2], range(3, 8))]
    np.testing.assert_array_equal(np.hstack(hosts), damaged[27:])


def test_a_lost_shard_among_many_does_not_stop_a_run_that_reads_blocks():
    first = read(Numbers(20_000, []), range(1), block=32)[0, 0] // 32 * 32
    lost = range(first, first + 64)
    assert not np.isin(read(Numbers(20_000, lost), range(64), block=32), lost).any()


@pytest.mark.parametrize(("size", "lost"), [(3, range(3)), (1000, range(0, 1000, 10))])
@pytest.mark.parametrize("block", [1, 32])
def test_a_ruined_dataset_stops_the_run(size, lost, block):
    with pytest.raises(DamagedRecordError):
        read(Numbers(size, lost), range(100), block)


def test_an_outage_changes_no_batch():
    with pytest.raises(RunError):
        read(Numbers(20, [5], RunError), range(3))


def test_an_unreadable_example_becomes_padding_unless_evaluation_is_strict():
    arguments = [Numbers(5, [0, 1])], lambda d, n: {"n": np.array(d[n])}, 5, np.arange(6)
    with pytest.raises(DamagedRecordError):
        pipeline.evaluation_batch(*arguments)
    batch = pipeline.evaluation_batch(*arguments, strict=False)
    assert batch["n"][batch["real"]].tolist() == [2, 3, 4]


def with_flipped_record(dataset, copy):
    [shard] = shutil.copytree(dataset, copy).rglob("*array_record*")
    content = bytearray(shard.read_bytes())
    content[content.index(PairDataset.open(dataset)[0].first) + 200] ^= 1
    shard.write_bytes(content)
    return shard


def test_a_flipped_bit_stops_neither_training_nor_validation_but_evaluate(
    cli, train, pairs, unseen_pairs, tmp_path
):
    a, b, run = tmp_path / "a", tmp_path / "b", tmp_path / "run"
    shards = with_flipped_record(pairs, a), with_flipped_record(unseen_pairs, b)
    assert cli(*train(run, {"data.path": a, "data.validation_path": b}))["step"] == 6
    assert [cli.stderr.count(f"Left out {shard}: record 0") for shard in shards] == [1, 1]
    assert np.isfinite(read_metrics(run)[-1]["validation/loss"])
    message = cli.refuses("evaluate", run, f"--data={b}")
    assert str(shards[1]) in message and "`croco-jax pairs`" in message
