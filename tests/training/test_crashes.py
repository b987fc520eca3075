"""Whatever happens to the process or its disk, the last checkpoint holds."""

import functools
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest

from croco_jax.weights import checkpoints
from tests import hosts
from tests.helpers import assert_trees_equal, command, losses, read_metrics


def saving(run):
    return any(run.glob("checkpoints/*tmp*"))


def logged(run):
    path = run / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def last_saved(run):
    return max(checkpoints.saved_steps(run), default=0)


@pytest.mark.long
def test_twenty_kills_lose_nothing_past_the_last_checkpoint(tmp_path, train):
    changes = {"steps": 400, "checkpoint_every": 5, "eval_every": 400, "log_every": 1}
    changes |= {"keep.last": 2, "data.validation_path": None}
    straight, run, rng = tmp_path / "straight", tmp_path / "killed", random.Random(0)
    hosts.finish(train(straight, changes | {"checkpoint_every": 400}))

    torn = 0
    for moment in rng.sample(["start"] * 4 + ["step"] * 7 + ["save"] * 9, 20):
        before, lines, delay = last_saved(run), logged(run) + rng.randrange(1, 9), rng.random()
        with hosts.started(train(run, changes)) as [process]:
            if moment != "start":
                process.run_until(lambda lines=lines: logged(run) > lines)
            if moment == "save":
                process.run_until(functools.partial(saving, run))
            time.sleep(delay * (1.5 if moment == "start" else 0.05))
            process.send(signal.SIGKILL)
            assert process.wait() == -9, process.output
            assert (
                moment == "start" or not before or f"Resuming at step {before}:" in process.output
            )
        assert last_saved(run) >= before
        # The checkpoint that was being written may be lost, and the steps that ran meanwhile.
        assert logged(run) - last_saved(run) <= 10
        torn += moment != "start" and saving(run)
    assert torn >= 3
    assert last_saved(run) > 0

    hosts.finish(train(run, changes | {"checkpoint_every": 400}))
    assert_trees_equal(*(checkpoints.read_run(r).variables for r in (straight, run)))
    assert losses(run) == losses(straight)
    assert [line["step"] for line in read_metrics(run)] == list(range(1, 401))


# A disk of its own, with room for the run and for logs, but not for one more checkpoint.
ON_A_SMALL_DISK = """
run=$1 disk=$2 after=$3; shift 3
mount -t tmpfs -o "size=$(($(du -sk "$run" | cut -f1) + 100))k" small "$disk" || exit 99
cp -r "$run/." "$disk"; "$@"; code=$?
cp -r "$disk" "$after"; exit $code
"""


@pytest.mark.long
def test_a_full_disk_leaves_the_previous_checkpoint_usable(tmp_path, train, cli):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs unshare, to mount a small disk")
    run, disk, after = (tmp_path / name for name in ("run", "disk", "after"))
    changes = {"keep.last": 1, "data.validation_path": None, "eval_every": 100}
    cli(*train(run, changes))
    disk.mkdir()
    longer = changes | {"steps": 100, "checkpoint_every": 10}
    script = ["sh", "-c", ON_A_SMALL_DISK, "sh", run, disk, after, *command(*train(disk, longer))]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([*private, *script], capture_output=True, text=True, env=environment)
    assert done.returncode == 1, done.stderr
    assert re.match("croco-jax train: .*No space left", done.stderr.splitlines()[-1]), done.stderr
    assert done.stderr.count("No space left") == 1, done.stderr

    assert_trees_equal(*(checkpoints.read_run(r).variables for r in (run, after)))
    assert cli(*train(after, longer | {"checkpoint_every": 100}))["step"] == 100
    assert "Resuming at step 6" in cli.stderr
