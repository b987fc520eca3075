"""The same run on other numbers of devices and hosts."""

import functools
import json
import os
import signal
import time

import jax
import numpy as np
import psutil
import pytest

from croco_jax.training import distributed, loop
from croco_jax.utils import files, host
from croco_jax.weights import checkpoints
from tests import hosts
from tests.helpers import SMALL, TIMINGS, flags, losses, read_metrics

TWENTY = {"steps": 20, "log_every": 1, "eval_every": 20, "checkpoint_every": 10}
TWENTY |= {"data.batch_size": 16}
SPLIT = {"fsdp": 4, "remat": True}


@pytest.fixture(scope="module")
def twenty(pairs, unseen_pairs):
    def arguments(workdir, changes=None):
        settings = SMALL | TWENTY | {"data.path": pairs, "data.validation_path": unseen_pairs}
        settings |= changes or {}
        return ["train", "--config=pretrain/tiny", f"--workdir={workdir}", *flags(settings)]

    return arguments


@pytest.fixture(scope="module")
def one_device(twenty, tmp_path_factory):
    run = tmp_path_factory.mktemp("one_device")
    hosts.finish(twenty(run))
    return run


def assert_same_run(ours, theirs):
    assert [line["step"] for line in read_metrics(ours)] == list(range(1, 21))
    for mine, other in zip(read_metrics(ours), read_metrics(theirs), strict=True):
        for name in other.keys() - TIMINGS:
            assert mine[name] == pytest.approx(other[name], rel=1e-5), (mine["step"], name)


@pytest.mark.parametrize(
    ("count", "devices", "changes", "shown"),
    [
        pytest.param(1, 8, {"optimizer.accumulate": 2}, "8 x cpu\n", marks=pytest.mark.long),
        (1, 8, SPLIT, "8 x cpu, weights split 4 ways"),
        (2, 4, {}, "8 x cpu in 2 hosts"),
    ],
    ids=["gradient_accumulation on 8 devices", "FSDP", "2 hosts"],
)
def test_other_layouts_give_the_losses_of_one_device(
    twenty, one_device, tmp_path, count, devices, changes, shown
):
    assert shown in hosts.finish(twenty(tmp_path, changes), hosts=count, devices=devices)
    assert_same_run(tmp_path, one_device)
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    assert list((host.cache_folder() / "xla").glob("*train_step*"))


def at_step(number, action):
    """Runs in a host: makes the last host call `action` before the step `number`."""
    compile_step = loop.StepBuilder.compile_step

    def patched(*arguments, **options):
        train_step = compile_step(*arguments, **options)

        def step(state, batch):
            if state.step == number - 1 and jax.process_index() == jax.process_count() - 1:
                action()
            return train_step(state, batch)

        return step

    loop.StepBuilder.compile_step, distributed._HEARTBEAT_SECONDS = patched, 10


def terminate_with_loaders():
    for process in (*psutil.Process().children(), psutil.Process()):
        process.terminate()


@pytest.mark.long
def test_sigterm_to_one_host_saves_a_step_that_other_hosts_resume(
    twenty, one_device, gs, gs_pairs, gs_unseen
):
    run, data = files.any_path(gs), {"data.path": gs_pairs, "data.validation_path": gs_unseen}
    arguments = twenty(run, data | {"fsdp": 2, "data.workers": 1, "hang_timeout": 45})
    before = functools.partial(at_step, 4, terminate_with_loaders)
    with hosts.started(arguments, hosts=2, before=before) as job:
        for member in job:
            assert member.wait() == 143, "".join(m.output for m in job)
            assert "saved step 6;" in member.output
    assert checkpoints.saved_steps(run) == [6]
    assert list(losses(run)) == [1, 2, 3, 4, 5, 6]

    assert "Resuming at step 6" in hosts.finish(twenty(run, data))
    assert_same_run(run, one_device)


def test_sigterm_to_a_lone_host_saves_at_once(twenty, tmp_path):
    before = functools.partial(at_step, 4, terminate_with_loaders)
    assert "stopped by SIGTERM, and saved step 4;" in hosts.finish(
        twenty(tmp_path), code=143, before=before
    )
    assert checkpoints.saved_steps(tmp_path) == [4]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    raise ZeroDivisionError("our own fault")


def hang():
    time.sleep(1000)


@pytest.mark.parametrize(
    ("fault", "code", "shown"),
    [(die, -9, ""), pytest.param(crash, 1, "our own fault", marks=pytest.mark.long)],
)
def test_the_death_of_a_peer_ends_the_job(twenty, tmp_path, fault, code, shown):
    before = functools.partial(at_step, 3, fault)
    with hosts.started(twenty(tmp_path), hosts=2, devices=4, before=before) as (first, last):
        assert last.wait() == code
        assert shown in last.output
        assert first.wait() not in (None, 0, 143)


def test_a_hung_step_ends_the_run_with_its_stack(twenty, one_device, tmp_path):
    before = functools.partial(at_step, 3, hang)
    output = hosts.finish(twenty(tmp_path, {"hang_timeout": 15}), code=1, before=before)
    assert "no step has finished for 15 s" in output
    assert " in hang\n" in output


@pytest.mark.parametrize(
    ("differing", "shown"),
    [("folder", "not one folder for all hosts"), ("seed", "the hosts differ")],
)
@pytest.mark.long
def test_hosts_that_do_not_belong_together_are_refused(twenty, tmp_path, differing, shown):
    def arguments(n):
        return twenty(tmp_path / str(n)) if differing == "folder" else twenty(tmp_path, {"seed": n})

    with hosts.started(arguments, hosts=2, devices=4) as job:
        assert 2 in [member.wait() for member in job]
        assert any(shown in member.output for member in job)


def test_two_hosts_evaluate_each_example_once(one_device, unseen_pairs):
    output = hosts.finish(
        ["evaluate", one_device, f"--data={unseen_pairs}", "--batch_size=5"], hosts=2
    )
    result, logged = json.loads(output.splitlines()[-1]), read_metrics(one_device)[-1]
    assert result["examples"] == 21
    np.testing.assert_allclose(result["loss"], logged["validation/loss"], rtol=1e-5)
