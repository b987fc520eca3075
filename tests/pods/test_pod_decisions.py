"""What the launcher refuses, and what its watcher does in each state of a slice."""

import json
import shutil
import subprocess

import pytest

from croco_jax.cli import tpu
from croco_jax.pods import bundle, gcloud, job, watcher
from croco_jax.pods import launch as launch_module
from croco_jax.pods.job import JobFolder, SliceId
from tests.helpers import SMALL, copy_folder, flags

SLICE = SliceId(name="pod", zone="us-west4-a")


class Cloud:
    """Answers in place of gcloud, and keeps the verbs that it was given."""

    def __init__(self):
        self.resource, self.node, self.verbs, self.failing = {}, {}, [], set()

    def run(self, command, folder=None, seconds=None):
        kind, verb = command[3:5]
        if verb in self.failing:
            raise gcloud.GcloudError(f"{verb} was refused")
        if verb == "list":
            items = [{"name": "x/old-pod", "state": "READY"}]
            if item := self.node if kind == "tpu-vm" else self.resource:
                items.append(item | {"name": "x/pod"})
            return json.dumps(items)
        self.verbs.append(verb)
        if verb == "create":
            self.queue(next(word for word in command if "--labels" in word).split("=")[-1])
        if verb == "delete":
            self.resource, self.node = {}, {}
        return ""

    def queue(self, token):
        node = {"labels": {"croco-jax": token} if token else {}, "acceleratorType": "v4-16"}
        self.resource = {"tpu": {"nodeSpec": [{"node": node}]}}
        self.become("WAITING_FOR_RESOURCES", None)

    def become(self, queued, running, **more):
        if queued:
            self.resource["state"] = {"state": queued, **more}
        endpoints = [{"ipAddress": f"127.0.0.{n}"} for n in (2, 3)]
        node = {"state": running, "acceleratorType": "v4-16", "networkEndpoints": endpoints}
        self.node = node if running else {}


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    cloud = Cloud()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(gcloud, "run", cloud.run)
    # These need a process of their own; test_tpu_launcher.py runs them.
    monkeypatch.setattr(launch_module, "Simulator", lambda accelerator: None)
    monkeypatch.setattr(launch_module, "_check_memory", lambda *_: {})
    monkeypatch.setattr(launch_module, "_start_watcher", lambda folder, lock: lock.close())
    return cloud


@pytest.fixture
def launch(cloud, gs, gs_pairs, capfd):
    """Returns the job's watcher or, if `refused`, the message."""

    def run(*launcher_flags, changes=None, workdir=gs, refused=False):
        words = ["run", "--name=pod", "--zone=us-west4-a", "--accelerator=v4-16", "--project=p"]
        settings = SMALL | {"data.path": gs_pairs} | (changes or {})
        words += [
            "--detach",
            *launcher_flags,
            "--",
            "--config=pretrain/tiny",
            f"--workdir={workdir}",
        ]
        if not refused:
            tpu.main([*words, *flags(settings)])
            return JobFolder(SLICE).exists() and watcher.Watcher(JobFolder(SLICE))
        with pytest.raises(SystemExit, match="2"):
            tpu.main([*words, *flags(settings)])
        assert not cloud.verbs
        assert not JobFolder(SLICE).exists()
        return capfd.readouterr().err

    return run


@pytest.fixture
def training(launch, cloud):
    watching = launch()
    advance(watching, 3)
    assert cloud.verbs == ["create"]
    cloud.become("ACTIVE", "READY")
    advance(watching)
    assert cloud.verbs == ["create", "scp", "ssh"]
    cloud.verbs.clear()
    return watching


def advance(watching, times=1):
    for _ in range(times):
        if not watching.job.ended:
            watching.advance()


def exits(watching, *codes):
    """Lets the workers exit with these codes, from the last worker to the first."""
    for time, code in enumerate(codes):
        worker = 1 - time
        (job.reports_folder(watching.job) / f"{worker}.log").write_text(
            f"0%\r50%\nlast of {worker}\n"
        )
        (job.reports_folder(watching.job) / f"{worker}.exit").write_text(f"{code} {time}.5\n")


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
        (["--idle_seconds=30"], {}, "--idle_seconds"),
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


def test_a_crash_shows_the_first_workers_log_and_is_not_tried_again(training, cloud, caplog):
    exits(training, 1, 134)
    advance(training, 5)
    assert (training.job.outcome, training.job.ended, cloud.verbs) == ("failed", True, ["delete"])
    assert "The end of worker 1's log:\n50%\nlast of 1" in caplog.text


@pytest.mark.parametrize(
    ("queued", "running", "codes", "delay"),
    [
        ("SUSPENDED", None, [], 0),
        ("ACTIVE", "PREEMPTED", [143, 143], 0),
        ("SUSPENDING", "DELETING", [1, 1], 2),  # The trainers fail before the API knows why.
        ("ACTIVE", "REPAIRING", [1, 1], 0),
        ("ACTIVE", "READY", [134], 0),  # Worker 0 is never heard from again.
    ],
)
def test_a_preempted_or_lost_machine_is_replaced(training, cloud, queued, running, codes, delay):
    exits(training, *codes)
    advance(training, delay)
    cloud.become(queued, running, stateInitiator="SERVICE")
    advance(training, job.SILENT_POLLS + 4)
    assert (training.job.outcome, cloud.verbs) == (None, ["delete", "create"])


def test_after_sigterm_a_healthy_slice_is_kept_but_not_for_ever(training, cloud):
    for _ in range(watcher.MAX_RESTARTS + 1):
        exits(training, 143, 143)
        advance(training, 2)
    assert cloud.verbs == ["scp", "ssh"] * watcher.MAX_RESTARTS + ["delete"]
    assert "no new checkpoint" in training.job.message


def test_a_slice_that_its_user_deletes_is_not_created_again(training, cloud):
    cloud.become("SUSPENDED", None, stateInitiator="USER")
    advance(training, 5)
    assert (training.job.outcome, cloud.verbs) == ("failed", ["delete"])


def test_a_strangers_slice_of_the_same_name_is_not_deleted(training, cloud):
    cloud.queue(None)
    advance(training, 3)
    assert (training.job.ended, cloud.verbs) == (True, [])


@pytest.mark.parametrize(
    ("codes", "state"), [([0, 0], "READY"), ([1, 1], "READY"), ([], "PREEMPTED")]
)
def test_an_existing_tpu_is_used_and_never_deleted(launch, cloud, codes, state):
    cloud.become(None, "READY")
    watching = launch()
    advance(watching)
    exits(watching, *codes)
    cloud.become(None, state)
    advance(watching, 6)
    assert (watching.job.ended, cloud.verbs) == (True, ["scp", "ssh"])
    assert watching.job.outcome == ("finished" if codes == [0, 0] else "failed")


def test_a_job_has_not_ended_until_its_slice_is_seen_to_be_gone(training, cloud):
    exits(training, 0, 0)
    for verb in ("list", "delete"):
        cloud.failing = {verb}
        with pytest.raises(gcloud.GcloudError):
            advance(training)
    cloud.failing = set()
    successor = watcher.Watcher(JobFolder(SLICE))
    assert (successor.job.outcome, successor.job.ended) == ("finished", False)
    advance(successor, 2)
    assert (successor.job.ended, cloud.verbs) == (True, ["delete"])


@pytest.mark.parametrize(("verb", "deleted"), [("create", False), ("ssh", True)])
def test_a_refusal_by_gcloud_ends_the_job_with_its_words(launch, cloud, verb, deleted):
    watching, cloud.failing = launch(), {verb}
    advance(watching)
    if cloud.resource:
        cloud.become("ACTIVE", "READY")
    advance(watching, watcher.MAX_FAILED_CALLS + 1)
    assert (watching.job.ended, watching.job.message) == (True, f"{verb} was refused")
    assert ("delete" in cloud.verbs) == deleted


@pytest.mark.parametrize("obeyed", [True, False])
def test_stop_lets_the_workers_save_and_then_deletes(training, cloud, obeyed):
    JobFolder(SLICE).stop_request.touch()
    advance(training)
    assert cloud.verbs == ["ssh"]
    if obeyed:
        exits(training, 143, 143)
    advance(training, 2 if obeyed else 12)
    assert (training.job.outcome, training.job.ended) == ("stopped", True)
    assert cloud.verbs[-1] == "delete"


def test_a_worker_that_is_stopped_alone_brings_a_restart(training, cloud):
    exits(training, 143)
    advance(training, 4)
    assert cloud.verbs == ["scp", "ssh"]


def test_stop_does_not_claim_to_have_stopped_an_existing_tpu_that_is_silent(launch, cloud):
    cloud.become(None, "READY")
    watching = launch()
    advance(watching)
    JobFolder(SLICE).stop_request.touch()
    advance(watching, 12)
    assert "may still be training" in watching.job.message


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
