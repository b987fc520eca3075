"""The loader processes: their environment, their failures, and their end."""

import functools
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from croco_jax.data import pipeline
from croco_jax.errors import InputError, RunError
from tests import hosts
from tests.helpers import wait_until

BLANK = {"value": np.zeros((), np.int64)}


def source(fault, rows):
    import jax

    yield {"value": jax.config.jax_platforms == "cpu" and not jax.distributed.is_initialized()}
    yield {"value": "JAX_COORDINATOR_ADDRESS" not in os.environ}
    if fault == "death":
        os.kill(os.getpid(), signal.SIGKILL)
    raise InputError("record 2 is damaged")


@pytest.mark.parametrize(
    ("fault", "kind", "shown"), [("death", RunError, "has died"), ("error", InputError, "damaged")]
)
def test_workers_keep_off_the_cluster_and_report_their_faults(monkeypatch, fault, kind, shown):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    batches = pipeline.worker_batches(
        functools.partial(source, fault), [BLANK], np.arange(1), [0, 0, 0], workers=2
    )
    assert [next(batches)["value"].item() for _ in range(2)] == [1, 1]
    with pytest.raises(kind, match=shown):
        next(batches)


@pytest.mark.long
def test_a_killed_run_leaves_no_worker_and_no_shared_memory(tmp_path, train):
    changes = {"steps": 10**6, "data.workers": 2, "checkpoint_every": 10**6, "eval_every": 10**6}
    with hosts.started(train(tmp_path, changes)) as [trainer]:
        metrics = tmp_path / "metrics.jsonl"
        trainer.run_until(lambda: metrics.exists() and metrics.stat().st_size)
        loaders = psutil.Process(trainer.process.pid).children()
        assert len(loaders) == 2
        shared = {
            line.split(maxsplit=5)[5]
            for loader in loaders
            for line in Path(f"/proc/{loader.pid}/maps").read_text().splitlines()
            if "/dev/shm/" in line
        }
    assert shared
    assert all(name.endswith("(deleted)") for name in shared)
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in loaders), 30)
