"""What the watcher does in each state of a slice and of its workers."""

import pytest

from croco_jax.pods import gcloud, job, watcher
from croco_jax.pods.job import JobFolder
from tests.pods.conftest import SLICE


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
