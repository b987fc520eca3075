"""What the launcher refuses before it creates a slice, and what it sends to one."""

import json
import shutil
import subprocess

import pytest

from croco_jax.cli import tpu
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.records import DamagedRecordError
from croco_jax.pods import bundle, gcloud
from croco_jax.pods.job import JobFolder
from croco_jax.utils import files
from croco_jax.weights import checkpoints
from tests import damage
from tests.helpers import copy_folder, fetched
from tests.pods.conftest import SLICE, largest_file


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


def test_a_run_that_was_copied_without_hidden_files_is_ours(launch, gs, finished_run, gs_unseen):
    (copy_folder(finished_run, gs) / ".croco-jax-run").unlink()
    assert launch(changes={"data.validation_path": gs_unseen, "steps": 8}).job.step == 6


@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_run_whose_last_checkpoint_is_damaged_has_not_finished(
    launch, gs, finished_run, gs_unseen, kind
):
    run = copy_folder(finished_run, gs)
    *_, before, last = checkpoints.saved_steps(run)
    damage.apply(kind, largest_file(checkpoints.step_folder(run, last)))
    job = launch(changes={"data.validation_path": gs_unseen}).job
    assert (job.step, job.ended) == (before, False)


def test_a_damaged_first_record_does_not_stop_a_launch(launch, gs, pairs):
    data = copy_folder(pairs, f"{gs}-pairs")
    shard = data / next(pairs.glob("parts/*/*array_record*")).relative_to(pairs)
    content = bytearray(shard.read_bytes())
    content[content.index(b"\xff\xd8\xff") + 100] ^= 1  # In the first JPEG file.
    shard.write_bytes(bytes(content))
    with pytest.raises(DamagedRecordError):
        PairDataset.open(data)[0]
    assert launch(changes={"data.path": data}).job.step == 0


def test_a_slice_needs_an_external_address_for_each_host(launch, cloud):
    cloud.addresses["usage"] = 7.0
    shown = launch(refused=True)
    assert "needs 2 external IP addresses, and the quota IN_USE_ADDRESSES has 1 left" in shown


@pytest.mark.parametrize(
    ("usage", "launcher_flags"),
    [(6.0, []), (8.0, ["--internal_ips"]), (8.0, ["--ignore=quota"]), (None, [])],
)
def test_the_quota_of_addresses_blocks_nobody_else(launch, cloud, usage, launcher_flags):
    cloud.addresses = usage and cloud.addresses | {"usage": usage}
    assert launch(*launcher_flags).job.creates


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("drive", "`croco-jax pack drive --hints=my-hints --out=gs://"),
        ("gs://test-bucket/kitti@splits/train.txt", "the list splits/train.txt must be on gs://"),
    ],
)
def test_local_footage_is_refused_with_the_remedy(launch, path, shown):
    changes = {"data.path": path, "data.hints": "my-hints", "data.batch_size": 8}
    assert shown in launch(config="depth_hints/own_rig", changes=changes, refused=True)


@pytest.mark.long
def test_depth_hints_may_start_from_imagenet_weights(launch, gs_footage):
    fetched("timm/resnet18.tv_in1k")
    changes = {"data.path": gs_footage, "data.batch_size": 8, "task.image_size": (64, 64)}
    assert not launch(config="depth_hints/own_rig", changes=changes).job.ended


@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_damaged_job_is_named_with_the_way_to_delete_its_slice(launch, capfd, kind):
    launch()
    damage.apply(kind, JobFolder(SLICE).path / "job.json")
    with pytest.raises(SystemExit, match="2"):
        tpu.main(["stop", "--name=pod", "--zone=us-west4-a"])
    shown = capfd.readouterr().err
    assert "job.json: is damaged" in shown
    assert "queued-resources delete pod --zone=us-west4-a" in shown


def test_status_skips_a_damaged_line_of_the_metrics(launch, gs, capfd):
    launch()
    (files.any_path(gs) / "metrics.jsonl").write_bytes(b'{"step": 2}\n{"st\xe5p": 4}\n{"step": ')
    tpu.main(["status", "--name=pod", "--zone=us-west4-a"])
    assert json.loads(capfd.readouterr().out.splitlines()[-1])["step"] == 2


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


@pytest.mark.parametrize("accelerator", ["v4-16", "v5litepod-8", "v5p-16", "v6e-8"])
def test_only_v5e_gets_the_fusion_of_collectives(launch, accelerator):
    given = bundle.libtpu_flags(launch(f"--accelerator={accelerator}").job).split()
    fusion = [flag for flag in given if "async_collective_fusion" in flag and "=true" in flag]
    assert len(fusion) == (3 if accelerator == "v5litepod-8" else 0)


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
