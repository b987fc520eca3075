"""The `Task` protocol and its defaults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import croco_jax
from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.metrics import dense, pooling
from croco_jax.tasks.task import Task
from tests.helpers import read_metrics


def test_a_task_with_only_the_required_methods_trains_and_is_scored(
    monkeypatch, train, cli, tmp_path, unseen_pairs, photo
):
    class Brightness(Task):
        """Learns the constant 0.5."""

        def __init__(self, task, model, compute):
            self._pairs = tasks.TASKS["completion"](task, model, compute)
            self.settings, self.module = self._pairs.settings, self._pairs.module

        def open(self, path, split=None, use="train"):
            return self._pairs.open(path, split, use)

        def blank_example(self):
            return {"first": np.full((8, 8, 3), 0.5, np.float32)}

        def training_example(self, record, rng):
            return self.blank_example()

        def evaluation_example(self, dataset, index):
            return self.blank_example()

        def init(self, key):
            return {"params": {"head": {"bias": jnp.zeros(1)}}}

        def forward(self, variables, batch):
            error = batch["first"].mean(axis=(1, 2, 3)) - variables["params"]["head"]["bias"]
            return {"loss": error**2}

        def loss(self, variables, batch, key):
            return self.forward(variables, batch)["loss"].mean(), {}

        def example_metrics(self, variables, batch):
            return {"loss": pooling.once(self.forward(variables, batch)["loss"])}

        def picture(self, batch, outputs):
            return np.zeros((8, 8, 3), np.uint8)

    monkeypatch.setitem(tasks.TASKS, "brightness", Brightness)
    run = tmp_path / "run"
    result = cli(*train(run, {"task.name": "brightness"}))
    assert result["validation/loss"] < read_metrics(run)[0]["loss"] <= 0.25
    scores = cli("evaluate", run, f"--data={unseen_pairs}")
    assert (scores["examples"], scores["loss"]) == (21, pytest.approx(result["validation/loss"]))
    with pytest.raises(InputError, match="does not implement `infer`"):
        croco_jax.load(run).predict(photo)


def test_only_a_root_of_a_mean_is_rooted_whatever_its_name():
    squares = pooling.once(np.array([4.0, 4.0]))
    assert pooling.pooled({"rms_of_mine": squares}) == {"rms_of_mine": 4}
    rows = jax.jit(dense.depth)(np.full((2, 1, 1), 4.0), np.ones((2, 1, 1)))
    scores = pooling.pooled(pooling.joined([jax.device_get(rows)] * 2))
    assert (scores["rmse"], scores["rmse_log"]) == pytest.approx((3, np.log(4)))
