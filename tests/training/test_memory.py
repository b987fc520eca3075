"""Absurd sizes are refused before anything is allocated, and a full device gives one message."""

import jax
import jax.numpy as jnp
import pytest

from croco_jax.errors import RunError
from croco_jax.training import evaluation, loop, memory
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import host
from tests import hosts
from tests.helpers import SMALL, flags

HUGE_BATCH = {"data.batch_size": 2**20, "task.image_size": (2048, 2048)}


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"model.mlp_ratio": 0.0001}, "mlp_ratio=0.0001 leaves the encoder's MLP no channel"),
        ({"model.mlp_ratio": 1e9}, "model.mlp_ratio="),
        ({"data.batch_size": 100_000_000}, "data.batch_size=100000000"),
        ({"data.workers": 100_000}, "data.workers=100000"),
        ({"steps": None, "epochs": 10**12}, "epochs=1000000000000"),
        ({"model.rope_base": 1e300}, "model.rope_base: 1e+300 is too large"),
        ({"task.image_size": (4096, 4096), "model.patch_size": 1}, "16,777,216 patches"),
        (HUGE_BATCH, "data.batch_size=1048576: needs"),
        ({"model.encoder.width": 16_384, "model.mlp_ratio": 64}, "parameters): needs"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_written(
    tmp_path, train, cli, monkeypatch, change, shown
):
    monkeypatch.setattr(host, "memory", lambda: 2**34)
    assert shown in cli.refuses(*train(tmp_path / "run", change))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("key", ["cells", "depth", "width"])
def test_an_absurd_head_is_refused(cli, key):
    flag = f"--config.model.head.{key}=1000000000"
    assert f"model.head.{key}=" in cli.refuses("benchmark", "--config=segmentation/tiny", flag)


@pytest.mark.long
def test_plan_refuses_a_batch_beyond_all_chips():
    command = ["plan", "--config=pretrain/tiny", "--accelerator=v4-8", *flags(SMALL | HUGE_BATCH)]
    assert "data.batch_size=1048576: alone takes" in hosts.finish(command, code=2)


def test_the_batch_of_a_very_large_pod_is_accepted():
    settings = TrainSettings.resolve("pretrain/pod_l16", ["--config.data.batch_size=262144"])
    settings.check_batch(8192)
    assert settings.total_steps(2**30) == settings.epochs * 4096


def exhaust(*_, **__):
    jax.block_until_ready(jnp.zeros(2**60, jnp.uint8))


def test_only_a_failed_allocation_is_explained():
    with pytest.raises(RunError, match=r"ran out of memory .*Shrink"), memory.explained("Shrink"):
        exhaust()
    with pytest.raises(ValueError, match="other"), memory.explained("Shrink"):
        raise ValueError("other")


def test_a_full_device_gives_the_remedy_of_the_verb(
    tmp_path, finished_run, pairs, train, cli, monkeypatch
):
    monkeypatch.setattr(loop.StepBuilder, "new_state", exhaust)
    monkeypatch.setattr(evaluation.Evaluator, "__call__", exhaust)
    assert "optimizer.accumulate" in cli.refuses(*train(tmp_path), code=1)
    assert "--batch_size" in cli.refuses("evaluate", finished_run, f"--data={pairs}", code=1)
