"""The state of a launched job: on the user's machine, and as its workers report it.

A job is one `launch/tpu.sh run`. An attempt is one start of its workers, and a preemption leads to
a new attempt. Each worker uploads `N.log` while it trains, and `N.exit` when it has exited.
"""

import contextlib
import enum
import os
import re
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple

import pydantic

from croco_jax.config import Settings
from croco_jax.errors import DamagedFileError, InputError, StoppedError
from croco_jax.utils import files, host, locks

FORMAT = 1
SIGTERM_EXIT_CODE = StoppedError.exit_code
BAD_INPUT_EXIT_CODE = 2
SILENT_POLLS = 10  # A worker that uploads nothing for this many polls is taken to be gone.
_GRACE_POLLS = 3  # A preemption can break the trainers before the API reports it.

Outcome = Literal["finished", "failed", "stopped"]


class SliceId(Settings):
    """The `name` and `zone` of a TPU slice, which also identify its job."""

    name: Annotated[str, pydantic.Field(pattern=r"^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$")]
    zone: Annotated[str, pydantic.Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z0-9-]+$")]

    @property
    def region(self) -> str:
        """The zone's region, such as "us-west4"."""
        return "-".join(self.zone.split("-")[:2])


class LaunchRequest(SliceId):
    """The flags of `launch/tpu.sh run`. Those after `--` are the `train_flags`."""

    accelerator: str
    project: str | None
    spot: bool
    reserved: bool
    runtime_version: str | None
    libtpu_flags: str | None
    service_account: str | None
    network: str | None
    subnetwork: str | None
    internal_ips: bool
    poll_seconds: pydantic.PositiveInt
    idle_seconds: pydantic.PositiveInt
    train_flags: list[str]

    @pydantic.field_validator("idle_seconds")
    @classmethod
    def _outlasts_a_poll(cls, seconds: int, info: pydantic.ValidationInfo) -> int:
        if seconds < 16 * info.data.get("poll_seconds", 0):
            raise ValueError("must be at least 16 polls, or a slice at work could seem idle")
        return seconds


class Job(pydantic.BaseModel):
    """Everything that a watcher needs to carry on where another has died. It is stored as JSON.

    Attributes:
        request: The user's flags.
        workdir: The run's folder, in a bucket.
        token: The random label of the slices that this job creates. No other slice is deleted.
        checksums: Those of the files that are sent to each slice, by their names.
        creates: Whether the job creates its slices. It is False on a TPU that existed before.
        requested: Whether a slice has been requested. If it is then missing, somebody deleted it.
        replacing: Whether the slice is to be deleted, and another one created.
        attempt: The name of the current attempt, and of the folder with its workers' reports.
        phase: How far the current attempt has got.
        hosts: The number of workers.
        restarts: The number of attempts after the first.
        setbacks: The number of restarts since the run last saved a new checkpoint.
        crashes: How many of those followed a trainer's failure.
        step: The step of that checkpoint.
        outcome: How the run ended, or None while it goes on.
        message: The explanation of the outcome, for the user.
        failed_worker: After a crash, the worker that exited first.
        ended: Whether the outcome is known and the slice has been released too.
    """

    request: LaunchRequest
    workdir: str
    token: str
    checksums: dict[str, str] = {}
    creates: bool = True
    requested: bool = False
    replacing: bool = False
    attempt: str | None = None
    phase: Literal["waiting", "starting", "training"] = "waiting"
    hosts: int = 0
    restarts: int = 0
    setbacks: int = 0
    crashes: int = 0
    step: int = 0
    outcome: Outcome | None = None
    message: str = ""
    failed_worker: int | None = None
    ended: bool = False

    @property
    def reports_url(self) -> str:
        """The folder in the bucket below which the workers of all attempts report."""
        return f"{self.workdir}/pod"


class JobFolder:
    """The folder on the user's machine that holds the job of the slice `slice_id`.

    Attributes:
        path: The folder itself.
        log: The watcher's log file.
        stop_request: A file whose presence tells the watcher to stop the job.
    """

    BUNDLE, GUARD = "bundle.tar.gz", "guard.sh"

    def __init__(self, slice_id: SliceId):
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self.slice_id = slice_id
        self.path = state.absolute() / "croco_jax" / "pods" / slice_id.zone / slice_id.name
        self.log, self.stop_request = self.path / "watcher.log", self.path / "stop"
        self._job, self._lock = self.path / "job.json", self.path / "lock"

    def exists(self) -> bool:
        """Returns whether a job of this name has been launched from this machine."""
        return self._job.exists()

    def read(self) -> Job:
        """Returns the stored job, and raises `InputError` if there is none."""
        if not self.exists():
            raise InputError(
                f"no run named {self.slice_id.name} in {self.slice_id.zone} was launched from here"
            )
        remedy = (
            "if its slice is still up, delete that with `gcloud compute tpus queued-resources "
            f"delete {self.slice_id.name} --zone={self.slice_id.zone} --force`. Then delete this "
            "file, and `run` again to continue from the last checkpoint"
        )
        stored = files.read_record(self._job, remedy)
        files.check_format(self._job, stored, FORMAT)
        try:
            return Job.model_validate(stored)
        except pydantic.ValidationError as error:
            raise DamagedFileError(
                f"{self._job}: is damaged (it holds no job); {remedy}"
            ) from error

    def write(self, job: Job) -> None:
        """Stores `job` atomically."""
        files.write_record(self._job, {"format": FORMAT, **job.model_dump()})

    def damaged_file(self, job: Job) -> Path | None:
        """Returns a file for the slice that is missing, or has changed since `job` was launched."""
        for name, checksum in job.checksums.items():
            if not (file := self.path / name).exists() or files.checksum(file) != checksum:
                return file
        return None

    def all_jobs(self) -> list[Job]:
        """Returns the jobs of every name and zone that were launched from this machine."""
        folders = (path.parent for path in self.path.parents[1].glob(f"*/*/{self._job.name}"))
        return [JobFolder(SliceId(name=f.name, zone=f.parent.name)).read() for f in folders]

    def lock(self) -> IO | None:
        """Returns the folder's lock for a watcher to inherit, or None if it is already held."""
        self.path.mkdir(parents=True, exist_ok=True)
        return locks.inheritable_lock(self._lock)

    def is_watched(self) -> bool:
        """Returns whether a watcher is running, which holds the lock for as long as it lives."""
        if lock := self.lock():
            lock.close()
        return lock is None


class AttemptStatus(enum.Enum):
    """The state of an attempt, according to its workers' reports."""

    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"  # The first worker to exit had got SIGTERM.
    SILENT = "silent"  # A worker has stopped reporting, so its machine is gone.
    CRASHED = "crashed"


class WorkerExit(NamedTuple):
    """The Unix `time` at which a `worker` exited, and its exit `code`."""

    time: float
    worker: int
    code: int


def reports_folder(job: Job) -> Path:
    """Returns the folder to which the workers of the job's current attempt report."""
    return files.any_path(f"{job.reports_url}/{job.attempt}")


def read_log(job: Job, worker: int) -> str:
    """Returns a worker's log so far, with only the last state of each progress bar."""
    try:
        text = (reports_folder(job) / f"{worker}.log").read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return "\n".join(line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n"))


class AttemptMonitor:
    """Follows the workers' reports during the current attempt of `job`.

    It counts polls and not seconds, so that a laptop's sleep is not taken for the workers' silence.

    Attributes:
        exits: The exits that have been seen, the earliest first.
    """

    def __init__(self, job: Job):
        self._job = job
        self.exits: list[WorkerExit] = []
        self._last_upload: dict[int, int] = {}
        self._silent_polls = dict.fromkeys(range(job.hosts), 0)  # For workers yet to exit.
        self._polls_since_exit = 0

    def _read_report(self, worker: int) -> WorkerExit | int:
        """Returns the worker's exit or, until then, the time of its last upload.

        A worker whose report is damaged counts as silent, which leads to a new attempt.
        """
        with contextlib.suppress(FileNotFoundError):
            report = (reports_folder(self._job) / f"{worker}.exit").read_bytes()
            # Workers of release 0.4.0 do not repeat the code.
            if match := re.fullmatch(rb"(\d+) (\d+\.\d+)( \1)?\n", report):
                return WorkerExit(float(match[2]), worker, int(match[1]))
        log: Any = reports_folder(self._job) / f"{worker}.log"
        return log.stat().mtime if log.exists() else 0

    def poll(self) -> AttemptStatus:
        """Reads the reports of the workers that have not exited, and returns the status."""
        workers = list(self._silent_polls)
        reports = host.map_in_threads(self._read_report, workers)
        for worker, report in zip(workers, reports, strict=True):
            if isinstance(report, WorkerExit):
                self.exits = sorted([*self.exits, report])
                del self._silent_polls[worker]
            elif report == self._last_upload.get(worker):
                self._silent_polls[worker] += 1
            else:
                self._last_upload[worker], self._silent_polls[worker] = report, 0
        if self.exits:
            self._polls_since_exit += 1
        return self._status()

    def _status(self) -> AttemptStatus:
        longest_silence = max(self._silent_polls.values(), default=0)
        if any(exited.code == 0 for exited in self.exits):  # Hosts succeed together or not at all.
            return AttemptStatus.FINISHED
        if longest_silence >= SILENT_POLLS:
            return AttemptStatus.SILENT
        if not self.exits:
            return AttemptStatus.RUNNING
        if self.exits[0].code == SIGTERM_EXIT_CODE:
            # The others get only a little time to save: a worker that was stopped before it had
            # joined them would leave them waiting.
            saving = self._silent_polls and self._polls_since_exit < _GRACE_POLLS
            return AttemptStatus.RUNNING if saving else AttemptStatus.INTERRUPTED
        # The peers of a lost machine fail too, so it is a crash only if all have reported since.
        all_reported = self._polls_since_exit - longest_silence >= _GRACE_POLLS
        return AttemptStatus.CRASHED if all_reported else AttemptStatus.RUNNING
