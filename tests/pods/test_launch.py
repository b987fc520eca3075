"""What the launcher refuses before it creates a slice, and what it sends to one."""

import shutil
import subprocess

import pytest

from croco_jax.pods import bundle, gcloud
from croco_jax.pods.job import JobFolder
from tests.helpers import copy_folder
from tests.pods.conftest import SLICE


@pytest.mark.parametrize(
    ("launcher_flags", "changes", "shown"),
    [
        ([], {"data.batch_size": 12}, "must be a multiple of the 8 devices"),
        ([], {"stepz": 1}, "unknown key"),
        ([], {"task.mask_ratio": 2}, "task.mask_ratio"),
        ([], {"data.path": "pairs/local"}, "data.path=pairs/local: must be on gs://"),
        ([], {"data.validation_path": "gs://test-bucket/pairs,/mnt/a:2"}, "/mnt/a: must be on gs"),
        ([], {"data.path": "gs://test-bucket/none"}, "no such folder"),
        ([], {"init_from": "runs/old"}, "workers can read"),
        ([], {"init_from": "gs://test-bucket/CroCo.pth"}, "workers can read"),
        ([], {"freeze": "encoder"}, "needs init_from"),
        (["--zone=europe-west4-b"], {}, "is in us-west4 and the slice in europe-west4-b"),
        (["--accelerator=v5litepod-24"], {}, "its sizes are"),
        (["--accelerator=h100-8"], {}, "is no TPU"),
        (["--name=My pod"], {}, "--name='My pod'"),
        (["--idle_seconds=30"], {}, "must be at least 16 polls"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_created(launch, launcher_flags, changes, shown):
    assert shown in launch(*launcher_flags, changes=changes, refused=True)


def test_the_runs_folder_is_checked_on_the_laptop(launch, cloud, gs, finished_run, gs_unseen):
    assert "would be lost with the slice" in launch(workdir="runs/a", refused=True)
    copy_folder(finished_run, gs)
    same = {"data.validation_path": gs_unseen}
    assert "seed: was 0, now 1" in launch(changes=same | {"seed": 1}, refused=True)
    assert not launch(changes=same)  # It has finished.


def test_another_launchers_slice_and_a_tpu_of_another_size_are_refused(launch, cloud):
    cloud.queue("theirs")
    assert "launched from elsewhere" in launch(refused=True)
    cloud.queue(None)
    assert "is a v4-16, not a v4-8" in launch("--accelerator=v4-8", refused=True)


def test_arguments_reach_a_workers_shell_unchanged(launch, tmp_path):
    name = """gs://test-bucket/a "b" 'c' (d) $HOME $(touch x) `e`; \\ ü"""
    job = launch(workdir=name).job
    shutil.unpack_archive(JobFolder(SLICE).path / JobFolder.BUNDLE, tmp_path / "worker")
    script = """source job.sh; printf '%s\\0' "${arguments[@]}" "$reports" """
    printed = subprocess.check_output(["bash", "-c", script], cwd=tmp_path / "worker", text=True)
    assert printed.split("\0")[:-1] == [*job.request.train_flags, f"{name}/pod"]
    assert f"--workdir={name}" in job.request.train_flags
    assert {path.name for path in (tmp_path / "worker").iterdir()} == {*bundle._SHIPPED, "job.sh"}


@pytest.mark.parametrize(
    ("accelerator", "runtime"),
    [
        ("v5litepod-8", "v2-alpha-tpuv5-lite"),
        ("v5p-16", "v2-alpha-tpuv5"),
        ("v6e-8", "v2-alpha-tpuv6e"),
    ],
)
def test_each_generation_gets_its_runtime(launch, accelerator, runtime):
    command = gcloud.create_command(launch(f"--accelerator={accelerator}", "--reserved").job)
    assert {f"--runtime-version={runtime}", "--reserved"} < set(command)
    assert "--spot" not in command


def test_two_jobs_cannot_share_a_folder(launch, capfd):
    launch()
    with pytest.raises(SystemExit, match="2"):
        launch("--name=other")
    assert "is the folder of pod in us-west4-a" in capfd.readouterr().err


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")
def test_a_locked_ssh_key_is_found_before_a_slice_is_paid_for(launch, tmp_path):
    key = tmp_path / ".ssh" / "google_compute_engine"
    key.parent.mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "a phrase", "-f", key], check=True)
    assert "has a passphrase" in launch(refused=True)
