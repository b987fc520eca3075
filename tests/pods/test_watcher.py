"""What the watcher does in each state of a slice and of its workers."""

import pytest

from croco_jax.pods import gcloud, job, watcher
from croco_jax.pods.job import JobFolder
from tests import damage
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


def test_bad_input_shows_the_workers_log_and_is_not_tried_again(training, cloud, caplog):
    exits(training, 2, 134)
    advance(training, 5)
    assert (training.job.outcome, training.job.ended, cloud.verbs) == ("failed", True, ["delete"])
    assert "The end of worker 1's log:\n50%\nlast of 1" in caplog.text


def test_another_failure_is_tried_again_while_the_run_makes_progress(training, cloud, monkeypatch):
    for saved in (0, 10, 20, 30, *[30] * (watcher.MAX_CRASHES - 1)):
        assert not training.job.outcome
        monkeypatch.setattr(watcher.checkpoints, "saved_steps", lambda _, saved=saved: [saved])
        exits(training, 1, 134)
        advance(training, 4)
    assert cloud.verbs == ["scp", "ssh"] * (watcher.MAX_CRASHES + 2) + ["delete"]
    assert training.job.message == "Worker 1 failed with exit code 1: last of 1"


ADDRESSES = 8, "You have reached IN_USE_ADDRESSES limit. [EID: 0x1]"


def fail(watching, cloud, code, message):
    """Fails the request as Google does, which gives its reason only after suspending it."""
    cloud.become("SUSPENDING", None, stateInitiator="SERVICE")
    advance(watching, 2)
    cloud.become("FAILED", None, failedData={"error": {"code": code, "message": message}})
    advance(watching, 3)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ADDRESSES,
        (8, "Quota 'TPUV5sPreemptibleLitepodPerProjectPerRegionForTPUAPI' exhausted."),
        (7, "User does not have permission to submit requests for accelerator type v4-16"),
        (3, "Cloud TPU received a bad request. The subnetwork does not exist"),
    ],
)
def test_a_refused_request_ends_the_job_with_googles_reason(launch, cloud, code, message):
    watching = launch()
    advance(watching)
    fail(watching, cloud, code, message)
    assert (watching.job.outcome, watching.job.ended) == ("failed", True)
    assert message in watching.job.message
    assert cloud.verbs == ["create", "delete"]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (8, 'There is no more capacity in the zone "us-west4-a"; you can try in another zone'),
        (3, "Cloud TPU received a bad request. update is not supported while in state PREEMPTED"),
        (13, "an internal error has occurred"),
    ],
)
def test_a_request_that_google_could_not_meet_is_repeated(launch, cloud, code, message):
    watching = launch()
    advance(watching)
    for _ in range(watcher.MAX_RESTARTS + 1):
        fail(watching, cloud, code, message)
    assert cloud.verbs == ["create", "delete"] * (watcher.MAX_RESTARTS + 1)
    assert message in watching.job.message
    assert "checkpoint" not in watching.job.message


def test_quota_that_a_preempted_slice_still_holds_does_not_end_the_job(training, cloud):
    cloud.become("SUSPENDED", None, stateInitiator="SERVICE")
    advance(training, 3)
    fail(training, cloud, *ADDRESSES)
    assert (training.job.outcome, cloud.verbs) == (None, ["delete", "create"] * 2)


@pytest.mark.parametrize("report", [b"", b"1 17", b"0 17.5 1\n", b"\xb1 17.5 1\n"])
def test_a_damaged_exit_report_brings_a_restart(training, cloud, report):
    for worker in (0, 1):
        (job.reports_folder(training.job) / f"{worker}.exit").write_bytes(report)
    advance(training, job.SILENT_POLLS + 3)
    assert (training.job.outcome, cloud.verbs) == (None, ["delete", "create"])


@pytest.mark.parametrize("kind", damage.KINDS)
@pytest.mark.parametrize("name", [JobFolder.BUNDLE, JobFolder.GUARD])
def test_a_damaged_file_is_never_sent_to_a_slice(launch, cloud, name, kind):
    watching = launch()
    damage.apply(kind, JobFolder(SLICE).path / name)
    advance(watching, 2)
    assert (watching.job.ended, cloud.verbs) == (True, [])
    assert f"{name}: is damaged" in watching.job.message
    advance(launch())
    assert cloud.verbs == ["create"]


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
    ("codes", "state"), [([0, 0], "READY"), ([2, 2], "READY"), ([], "PREEMPTED")]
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
