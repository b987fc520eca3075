"""The detached process that keeps a job going until its run is over and its slice is gone."""

import datetime
import logging
import time

from croco_jax.pods import gcloud
from croco_jax.pods.gcloud import Failure, GcloudError, Health, Slice
from croco_jax.pods.job import (
    BAD_INPUT_EXIT_CODE,
    SIGTERM_EXIT_CODE,
    AttemptMonitor,
    AttemptStatus,
    JobFolder,
    Outcome,
    WorkerExit,
    read_log,
    reports_folder,
)
from croco_jax.utils import files
from croco_jax.weights import checkpoints

_log = logging.getLogger(__name__)

MAX_RESTARTS = 10  # In a row, without a new checkpoint.
# Fewer of those may follow a crash, since a bug or a divergence would recur on a paid slice.
MAX_CRASHES = 3
MAX_FAILED_CALLS = 10  # In a row, to start the workers or to create a slice again.
_MAX_STOP_POLLS = 8  # The time that the workers get to save after `launch/tpu.sh stop`.
_CRASH_LOG_LINES = 60


class Watcher:
    """The state machine that creates a slice, starts its workers and replaces it when it is lost.

    It stores the job in `folder` after every step, so that another watcher can take over.
    """

    def __init__(self, folder: JobFolder):
        self._folder, self.job = folder, folder.read()
        self._monitor = AttemptMonitor(self.job)
        self._failed_calls = self._stop_polls = 0
        self._last_messages: dict[str, str] = {}

    def run(self) -> None:
        """Calls `advance` once per poll until the job has ended."""
        while True:
            try:
                self.advance()
            except Exception as error:  # Usually the network is down. The slice still costs money.
                self._report("error", f"Will try again: {error}")
            if self.job.ended:
                return
            time.sleep(self.job.request.poll_seconds)

    def advance(self) -> None:
        """Looks up the slice and takes one step. Every step is safe to take twice."""
        job = self.job
        tpu = gcloud.find_slice(job.request)
        if tpu and job.creates and tpu.token != job.token:
            self._end("failed", f"Another slice has taken the name {job.request.name}.")
            tpu = None
        if tpu:
            job.requested = True
            self._report("slice", f"The slice is {tpu.state}")
        was_releasing = job.outcome or job.replacing
        try:
            if self._folder.stop_request.exists() and not job.outcome:
                self._stop(tpu.health if tpu else Health.REMOVED)
            elif job.phase == "training" and not job.outcome:
                self._supervise(tpu)
            elif not was_releasing:
                self._bring_up(tpu)
        finally:
            self._folder.write(job)
        if tpu and job.creates and (job.outcome or job.replacing):
            self._report("event", "Deleting the slice")
            gcloud.run(gcloud.delete_command(job))
        elif was_releasing:
            # Even a failed create may leave a slice, so only a later look-up shows that none is.
            job.ended, job.replacing, job.requested = bool(job.outcome), False, False
            self._failed_calls = 0
            self._folder.write(job)

    def _bring_up(self, tpu: Slice | None) -> None:
        """Requests a slice, and starts the workers once it is ready."""
        job = self.job
        if damaged := self._folder.damaged_file(job):
            self._end("failed", f"{damaged}: is damaged. The same command writes it again.")
        elif tpu is None and job.creates and not job.requested:
            self._report("event", f"Asking for a {job.request.accelerator} in {job.request.zone}")
            # If the first request fails, the user has made a mistake. A later one may fail only
            # because the quota of the lost slice has not been returned yet.
            max_failures = MAX_FAILED_CALLS if job.restarts else 1
            job.requested = self._call(gcloud.create_command(job), max_failures)
        elif tpu is None or tpu.health is Health.REMOVED:
            self._end_as_deleted()
        # Once the job has had a slice, the quota suffices, and the lost slice may still hold it.
        elif tpu.failure is Failure.REFUSED or (tpu.failure is Failure.QUOTA and not job.attempt):
            self._end("failed", f"Google refused the request: {tpu.state}")
        elif tpu.failure:
            self._restart(tpu, f"Google could not provide the slice ({tpu.state})", replace=True)
        elif tpu.health is Health.LOST and not tpu.suspending:
            self._restart(tpu, f"The slice is lost ({tpu.state})", replace=True)
        elif tpu.health is Health.READY:
            self._start_workers(tpu)

    def _start_workers(self, tpu: Slice) -> None:
        job = self.job
        if job.phase == "waiting":
            now = datetime.datetime.now(datetime.UTC)
            job.attempt, job.hosts = f"{now:%Y%m%d-%H%M%S}-{job.restarts}", len(tpu.addresses)
            job.phase, self._monitor, self._failed_calls = "starting", AttemptMonitor(job), 0
            self._folder.write(job)
            self._report("event", f"Starting {job.hosts} workers; logs go to {reports_folder(job)}")
        commands = gcloud.upload_command(job), gcloud.start_command(job, tpu.addresses)
        if all(self._call(command, MAX_FAILED_CALLS) for command in commands):
            job.phase, self._failed_calls = "training", 0

    def _supervise(self, tpu: Slice | None) -> None:
        """Ends or restarts a job that is training, if its workers or its slice call for that."""
        job = self.job
        status = self._monitor.poll()
        self._report("log", read_log(job, 0).rpartition("\n")[2])
        exits = self._monitor.exits
        if status is AttemptStatus.FINISHED:
            self._end("finished", f"The run in {job.workdir} has finished.")
        elif tpu is None or tpu.health is Health.REMOVED:
            if exits and exits[0].code != SIGTERM_EXIT_CODE:  # The guard deletes it after a crash.
                self._end_as_crashed()
            self._end_as_deleted()
        elif tpu.health is Health.LOST:
            self._restart(tpu, f"The slice is lost ({tpu.state})", replace=True)
        elif status is AttemptStatus.SILENT:
            self._restart(tpu, "A worker has gone silent", replace=True)
        elif status is AttemptStatus.CRASHED and tpu.health is Health.READY:
            self._retry_after_crash(tpu)
        elif status is not AttemptStatus.RUNNING:
            self._restart(tpu, "The run was interrupted", replace=tpu.health is not Health.READY)

    def _note_progress(self) -> None:
        """Forgets the job's setbacks if its run has saved a new checkpoint."""
        job = self.job
        step = max(checkpoints.saved_steps(files.any_path(job.workdir)), default=0)
        if step > job.step:
            job.setbacks = job.crashes = 0
        job.step = step  # It falls when the trainer has set a damaged checkpoint aside.

    def _retry_after_crash(self, tpu: Slice) -> None:
        """Restarts the workers, unless their input is at fault or they keep failing."""
        self._note_progress()
        cause = self._cause_of_crash()
        if cause.code == BAD_INPUT_EXIT_CODE or self.job.crashes + 1 >= MAX_CRASHES:
            self._end_as_crashed()
        else:
            self._restart(tpu, self._describe_crash(cause), replace=False)
            self.job.crashes += 1

    def _restart(self, tpu: Slice, reason: str, replace: bool) -> None:
        """Prepares another attempt, on a new slice if `replace`, unless that is hopeless."""
        job = self.job
        self._note_progress()
        job.setbacks += 1
        if tpu.health is Health.LOST and not job.creates:
            self._end("failed", f"{reason}. It was not created here, so it is not created again.")
        elif job.setbacks > MAX_RESTARTS and tpu.failure:
            self._end("failed", f"{reason}. Try again later, or in another zone.")
        elif job.setbacks > MAX_RESTARTS:
            self._end("failed", f"{reason}, after {MAX_RESTARTS} restarts with no new checkpoint.")
        else:
            job.phase, job.replacing = "waiting", replace and job.creates
            job.restarts += 1
            self._report("event", f"{reason}; trying again, with step {job.step:,} saved")

    def _stop(self, health: Health) -> None:
        """Gives the workers a few polls to save, and then ends the job whether or not they have."""
        job = self.job
        self._stop_polls += 1
        if job.creates:
            may_be_training = job.phase == "training" and health is Health.READY
        else:  # The TPU will not be deleted, so nothing else would end its trainers.
            may_be_training = bool(job.attempt) and health in (Health.READY, Health.WAITING)
        if may_be_training and self._stop_polls <= _MAX_STOP_POLLS:
            self._monitor.poll()
            if len(self._monitor.exits) < job.hosts:
                self._report("event", "Asking the workers to save and stop")
                gcloud.run(gcloud.stop_command(job), seconds=45)
                return
        elif may_be_training and not job.creates:
            self._end("failed", "The workers did not answer, and may still be training.")
        self._end("stopped", "Stopped on request.")

    def _cause_of_crash(self) -> WorkerExit:
        """Returns the first exit for bad input or, if there is none, the first exit."""
        exits = self._monitor.exits
        return next((each for each in exits if each.code == BAD_INPUT_EXIT_CODE), exits[0])

    def _describe_crash(self, cause: WorkerExit) -> str:
        last_line = read_log(self.job, cause.worker).rpartition("\n")[2]
        return f"Worker {cause.worker} failed with exit code {cause.code}: {last_line}"

    def _end_as_crashed(self) -> None:
        cause = self._cause_of_crash()
        lines = read_log(self.job, cause.worker).split("\n")[-_CRASH_LOG_LINES:]
        self.job.failed_worker = cause.worker
        _log.info("\n".join([f"The end of worker {cause.worker}'s log:", *lines]))
        self._end("failed", self._describe_crash(cause))

    def _end_as_deleted(self) -> None:
        self._end(
            "failed",
            "The slice was deleted, by somebody or by itself for being idle. The same command "
            "continues from the last checkpoint.",
        )

    def _end(self, outcome: Outcome, message: str) -> None:
        """Records the job's outcome, unless it already has one."""
        if not self.job.outcome:
            self.job.outcome, self.job.message = outcome, message
            self._report("event", message)

    def _call(self, command: list[str], max_failures: int) -> bool:
        """Returns whether a gcloud command succeeded. `max_failures` in a row end the job."""
        try:
            gcloud.run(command, self._folder.path)
        except GcloudError as error:
            self._failed_calls += 1
            if self._failed_calls >= max_failures:
                self._end("failed", str(error))
            else:
                self._report("error", f"Will try again: {error}")
            return False
        return True

    def _report(self, topic: str, text: str) -> None:
        """Logs `text`, unless it repeats the last message on the same `topic`."""
        if text and self._last_messages.get(topic) != text:
            _log.info(f"{time.strftime('%b %d %H:%M:%S')}  {text}")
        self._last_messages[topic] = text
