"""The detached process that keeps a job going until it is over and its slice is gone."""

import datetime
import logging
import time
from typing import Literal

from croco_jax.pods import gcloud, job
from croco_jax.pods.gcloud import GcloudError, Health, Slice
from croco_jax.pods.job import STOPPED, JobFolder, Reports, Verdict, read_log, reports_folder
from croco_jax.utils import files
from croco_jax.weights import checkpoints

_log = logging.getLogger(__name__)

MOST_SETBACKS = 10  # Restarts in a row that brought no new checkpoint.
MOST_REFUSALS = 10  # Failed tries in a row to start the workers, or to create a slice again.
_STOP_POLLS = 8
_LOG_LINES = 60


class Watcher:
    """Each `advance` looks at the slice and takes one step, which is safe to take twice."""

    def __init__(self, folder: JobFolder):
        self._folder, self.job = folder, folder.read()
        self._reports = Reports(self.job)
        self._refusals = self._stop_polls = 0
        self._said: dict[str, str] = {}

    def run(self) -> None:
        while True:
            try:
                self.advance()
            except Exception as error:  # Mostly a laptop without a network. The slice still costs.
                self._say("error", f"Will try again: {error}")
            if self.job.ended:
                return
            time.sleep(self.job.request.poll_seconds)

    def advance(self) -> None:
        job = self.job
        found = gcloud.look(job.request)
        if found and job.creates and found.token != job.token:
            self._end("failed", f"Another slice has taken the name {job.request.name}.")
            found = None
        if found:
            job.requested = True
            self._say("slice", f"The slice is {found.state}")
        releasing = job.outcome or job.replacing
        try:
            if self._folder.stop_request.exists() and not job.outcome:
                self._stop(found.health if found else Health.REMOVED)
            elif job.phase == "training" and not job.outcome:
                self._supervise(found)
            elif not releasing:
                self._bring_up(found)
        finally:
            self._folder.write(job)
        if found and job.creates and (job.outcome or job.replacing):
            self._say("event", "Deleting the slice")
            gcloud.run(gcloud.deletion(job))
        elif releasing:  # Only now is it sure that no slice is left, even by a create that failed.
            job.ended, job.replacing, job.requested = bool(job.outcome), False, False
            self._refusals = 0
            self._folder.write(job)

    def _say(self, topic: str, text: str) -> None:
        """Only news."""
        if text and self._said.get(topic) != text:
            _log.info(f"{time.strftime('%b %d %H:%M:%S')}  {text}")
        self._said[topic] = text

    def _end(self, outcome: Literal["finished", "failed", "stopped"], message: str) -> None:
        if not self.job.outcome:
            self.job.outcome, self.job.message = outcome, message
            self._say("event", message)

    def _bring_up(self, found: Slice | None) -> None:
        job = self.job
        if found is None and job.creates and not job.requested:
            self._say("event", f"Asking for a {job.request.accelerator} in {job.request.zone}")
            # The first refusal is a mistake of the user's; later ones are quota that is not back.
            job.requested = self._try(gcloud.creation(job), MOST_REFUSALS if job.restarts else 1)
        elif found is None or found.health is Health.REMOVED:
            self._deleted()
        elif found.health is Health.LOST:
            self._setback(found, f"The slice is lost ({found.state})", replace=True)
        elif found.health is Health.READY:
            self._start(found)

    def _try(self, command: list[str], tries: int) -> bool:
        try:
            gcloud.run(command, self._folder.path)
        except GcloudError as error:
            self._refusals += 1
            if self._refusals >= tries:
                self._end("failed", str(error))
            else:
                self._say("error", f"Will try again: {error}")
            return False
        return True

    def _start(self, found: Slice) -> None:
        job = self.job
        if job.phase == "waiting":
            now = datetime.datetime.now(datetime.UTC)
            job.attempt, job.hosts = f"{now:%Y%m%d-%H%M%S}-{job.restarts}", len(found.addresses)
            job.phase, self._reports, self._refusals = "starting", Reports(job), 0
            self._folder.write(job)
            self._say("event", f"Starting {job.hosts} workers; logs go to {reports_folder(job)}")
        commands = gcloud.shipping(job), gcloud.starting(job, found.addresses)
        if all(self._try(command, MOST_REFUSALS) for command in commands):
            job.phase, self._refusals = "training", 0

    def _supervise(self, found: Slice | None) -> None:
        job, health = self.job, found.health if found else Health.REMOVED
        verdict = self._reports.poll()
        self._say("log", read_log(job, 0).rpartition("\n")[2])
        exits = self._reports.exits
        if verdict is Verdict.FINISHED:
            self._end("finished", f"The run in {job.workdir} has finished.")
        elif found is None or health is Health.REMOVED:
            if exits and exits[0].code != STOPPED:
                self._crashed()
            self._deleted()
        elif health is Health.LOST:
            self._setback(found, f"The slice is lost ({found.state})", replace=True)
        elif verdict is Verdict.SILENT:
            self._setback(found, "A worker has gone silent", replace=True)
        elif verdict is Verdict.CRASHED and health is Health.READY:
            self._crashed()
        elif verdict is not Verdict.RUNNING:
            self._setback(found, "The run was interrupted", replace=health is not Health.READY)

    def _stop(self, health: Health) -> None:
        """Gives the workers some time to save, but no failure may keep the slice."""
        job, self._stop_polls = self.job, self._stop_polls + 1
        at_work = job.phase == "training" and health is Health.READY
        if not job.creates:  # Nothing else will end its trainers.
            at_work = bool(job.attempt) and health in (Health.READY, Health.WAITING)
        if at_work and self._stop_polls <= _STOP_POLLS:
            self._reports.poll()
            if len(self._reports.exits) < job.hosts:
                self._say("event", "Asking the workers to save and stop")
                gcloud.run(gcloud.stopping(job), seconds=45)
                return
        elif at_work and not job.creates:
            self._end("failed", "The workers did not answer, and may still be training.")
        self._end("stopped", "Stopped on request.")

    def _crashed(self) -> None:
        _, worker, code = self._reports.exits[0]
        lines = job.read_log(self.job, worker).split("\n")[-_LOG_LINES:]
        self.job.failed_worker = worker
        _log.info("\n".join([f"The end of worker {worker}'s log:", *lines]))
        self._end("failed", f"Worker {worker} failed with exit code {code}: {lines[-1]}")

    def _deleted(self) -> None:
        self._end(
            "failed",
            "The slice was deleted, by somebody or by itself for being idle. The same command "
            "continues from the last checkpoint.",
        )

    def _setback(self, found: Slice, what: str, replace: bool) -> None:
        job = self.job
        step = max(checkpoints.saved_steps(files.any_path(job.workdir)), default=0)
        job.setbacks, job.step = 1 if step > job.step else job.setbacks + 1, step
        if found.health is Health.LOST and not job.creates:
            self._end("failed", f"{what}. It was not created here, so it is not created again.")
        elif job.setbacks > MOST_SETBACKS:
            self._end("failed", f"{what}, after {MOST_SETBACKS} restarts with no new checkpoint.")
        else:
            job.phase, job.replacing = "waiting", replace and job.creates
            job.restarts += 1
            self._say("event", f"{what}; the run will resume at step {step:,}")
