"""A task whose batches have several shapes, in `train`, `plan` and `benchmark`."""

import copy
import dataclasses
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.data import pipeline
from croco_jax.metrics import pooling
from croco_jax.tasks.task import LOGGED, Task
from croco_jax.training import benchmark, loop
from croco_jax.utils import host
from tests import hosts
from tests.helpers import SMALL, TIMINGS, assert_trees_equal, flags, read_metrics

HEIGHTS = (4, 12, 8)  # The largest is not the first.
CHANGES = {"task.name": "strips", "steps": 9, "log_every": 1, "optimizer.accumulate": 2}


@dataclasses.dataclass(frozen=True)
class Noise:
    height: int

    def blank_example(self):
        return {"first": np.zeros((self.height, 16, 3), np.uint8)}

    def training_example(self, record, rng):
        return {"first": rng.integers(256, size=(self.height, 16, 3), dtype=np.uint8)}


class Strips(Task):
    """Learns a colour transform whose result is 1, on strips of noise, and logs their height."""

    additive = True
    blank_example, training_example = Noise(4).blank_example, Noise(4).training_example

    def __init__(self, task, model, compute):
        self._pairs = tasks.TASKS["completion"](task, model, compute)
        self.settings, self.module = self._pairs.settings, self._pairs.module

    def example_makers(self):
        return [Noise(height) for height in HEIGHTS]

    def open(self, path, split=None, use="train"):
        return self._pairs.open(path, split, use)

    def evaluation_example(self, dataset, index):
        return self.blank_example()

    def init(self, key):
        return {"params": {"head": {"kernel": jax.random.normal(key, (3, 2))}}}

    def forward(self, variables, batch):
        colours = batch["first"] / 255 @ variables["params"]["head"]["kernel"]
        return {"loss": jnp.square(colours - 1).mean(axis=(1, 2, 3))}

    def loss(self, variables, batch, key):
        height = jnp.float32(batch["first"].shape[1])
        return self.forward(variables, batch)["loss"].mean(), {LOGGED: {"height": height}}

    def example_metrics(self, variables, batch):
        return {"loss": pooling.once(self.forward(variables, batch)["loss"])}

    def picture(self, batch, outputs):
        return np.zeros((8, 8, 3), np.uint8)


def register():
    tasks.register_task("strips", Strips)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(tasks.TASKS, "strips", Strips)


def read(steps, seed=0, rows=range(4), workers=0):
    makers = [Noise(height) for height in HEIGHTS]
    preparers = [maker.training_example for maker in makers]
    stream = pipeline.Stream(pipeline.Mixture([list(range(10))], None), preparers, 4, seed, steps)
    batches = stream.batches([maker.blank_example() for maker in makers], np.array(rows), workers)
    return [copy.deepcopy(batch["first"]) for batch in batches]


def test_every_round_of_steps_has_each_shape_once_in_an_order_from_the_seed():
    rounds, other = (
        np.reshape([batch.shape[1] for batch in read(range(90), seed)], (30, 3)) for seed in (0, 1)
    )
    assert (np.sort(rounds) == sorted(HEIGHTS)).all()
    assert len(np.unique(rounds, axis=0)) == 6
    assert (rounds != other).any()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.long)])
def test_batches_do_not_depend_on_the_first_step_the_rows_or_the_workers(workers):
    whole = read(range(16))
    part = read(range(5, 16), rows=[1, 2, 3], workers=workers)
    assert_trees_equal(part, [batch[1:] for batch in whole[5:]])


def test_each_shape_is_compiled_once_and_before_the_first_step(train, cli, tmp_path, monkeypatch):
    events, loss, batches = [], Strips.loss, loop.StepBuilder.batches

    def traced(task, variables, batch, key):
        events.append(batch["first"].shape[:2])
        return loss(task, variables, batch, key)

    def started(*arguments):
        events.append("first step")
        return batches(*arguments)

    monkeypatch.setattr(Strips, "loss", traced)
    monkeypatch.setattr(Strips, "example_makers", lambda _: [Noise(n) for n in (4, 12, 4)])
    monkeypatch.setattr(loop.StepBuilder, "batches", started)
    cli(*train(tmp_path, CHANGES))
    assert events == [(4, 12), (4, 4), "first step"]
    assert sorted(line["height"] for line in read_metrics(tmp_path)) == [4] * 6 + [12] * 3


def test_a_shape_that_cannot_fit_is_refused_at_the_start(train, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: 8 * 8 * 16 * 3)  # A batch of height 8.
    assert "data.batch_size=8: needs" in cli.refuses(*train(tmp_path / "run", CHANGES))
    assert not (tmp_path / "run").exists()


def stop_after_step_4():
    register()
    votes = iter(range(1, 10))
    loop.StopRequest.agreed = lambda _: next(votes) == 4


@pytest.mark.long
def test_two_hosts_resume_a_run_in_the_middle_of_a_round(train, cli, tmp_path):
    cli(*train(tmp_path / "whole", CHANGES))
    command = train(tmp_path / "resumed", CHANGES)
    assert "saved step 4" in hosts.finish(command, code=143, before=stop_after_step_4)
    assert "Resuming at step 4" in hosts.finish(command, hosts=2, devices=2, before=register)
    resumed, whole = read_metrics(tmp_path / "resumed"), read_metrics(tmp_path / "whole")
    assert sorted(line["height"] for line in whole) == sorted(HEIGHTS * 3)
    for ours, theirs in zip(resumed, whole, strict=True):
        for name in theirs.keys() - TIMINGS:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5), (ours["step"], name)


WORDS = ["--config=pretrain/tiny", *flags(SMALL | CHANGES)]
# The product and its kernel's gradient, at the mean height.
FLOPS = 2 * 2 * 8 * 16 * 3 * 2


def test_benchmark_times_whole_rounds_of_the_shapes(cli, monkeypatch):
    clock, compile_step = types.SimpleNamespace(now=0), loop.StepBuilder.compile_step
    clock.perf_counter = lambda: clock.now
    ends = []

    def timed(builder):
        step = compile_step(builder)
        return lambda state, batch: ends.append(batch["first"].shape[1] ** 2) or step(state, batch)

    def wait(arrays):  # A step takes its height squared in seconds.
        clock.now += ends.pop(0) if ends else 0
        return arrays

    monkeypatch.setattr(benchmark, "time", clock)
    monkeypatch.setattr(benchmark.jax, "block_until_ready", wait)
    monkeypatch.setattr(benchmark, "product_flops_per_second", lambda _: 1e11)
    monkeypatch.setattr(loop.StepBuilder, "compile_step", timed)
    result = cli("benchmark", *WORDS, "--steps=4")
    assert result["batch_shapes"] == 3
    assert result["examples_per_second"] == pytest.approx(8 / np.square(HEIGHTS).mean())
    assert result["tflops"] == pytest.approx(result["examples_per_second"] * FLOPS / 1e12)


@pytest.mark.long
def test_plan_has_the_memory_of_the_largest_shape_and_the_mean_arithmetic():
    output = hosts.finish(["plan", *WORDS, "--accelerator=v4-8"], before=register)
    result = json.loads(output.splitlines()[-1])
    assert (result["batch_shapes"], result["flops_per_example"]) == (3, FLOPS)
    largest = 8 // result["chips"] * 12 * 16 * 3
    assert largest < result["state_bytes_per_chip"] < largest + 100  # The model has six weights.
    assert "Batches have 3 shapes" in output
