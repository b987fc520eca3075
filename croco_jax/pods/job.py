"""A launched run, and the folder on the user's machine that remembers it.

What the workers of one attempt have put in the run's folder, and what that means.
"""

import enum
import os
from pathlib import Path
from typing import IO, Annotated, Any, Literal, NamedTuple

import pydantic

from croco_jax.config import Settings
from croco_jax.errors import InputError, StoppedError
from croco_jax.utils import files, host, locks

FORMAT = 1

_Name = Annotated[str, pydantic.Field(pattern=r"^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$")]


class Place(Settings):
    name: _Name
    zone: Annotated[str, pydantic.Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z0-9-]+$")]


class LaunchRequest(Place):
    """The flags of `launch/tpu.sh run`."""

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
    def _outlasts_a_poll(cls, seconds: int, given: pydantic.ValidationInfo) -> int:
        if seconds < 16 * given.data.get("poll_seconds", 0):
            raise ValueError("must be at least 16 polls, or a slice at work could seem idle")
        return seconds


class Job(pydantic.BaseModel):
    """All that a watcher needs to carry on where another has died.

    Attributes:
        token: The label of the slices that this job creates. No other slice is ever deleted.
        creates: False on a TPU that was there before.
        requested: A slice has been asked for, so if it is missing, somebody has deleted it.
        replacing: The slice is to be deleted, and another created.
        attempt: Names the latest start of the workers, and the folder of their reports.
        setbacks: Restarts since the run last had a new checkpoint, which was of `step`.
        outcome: Known once the run is over; the job has `ended` once its slice is gone too.
    """

    request: LaunchRequest
    workdir: str
    token: str
    creates: bool = True
    requested: bool = False
    replacing: bool = False
    attempt: str | None = None
    phase: Literal["waiting", "starting", "training"] = "waiting"
    hosts: int = 0
    restarts: int = 0
    setbacks: int = 0
    step: int = 0
    outcome: Literal["finished", "failed", "stopped"] | None = None
    message: str = ""
    failed_worker: int | None = None
    ended: bool = False

    @property
    def reports(self) -> str:
        return f"{self.workdir}/pod"


class JobFolder:
    BUNDLE, GUARD = "bundle.tar.gz", "guard.sh"

    def __init__(self, place: Place):
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self.place = place
        self.path = state.absolute() / "croco_jax" / "pods" / place.zone / place.name
        self.log, self.stop_request = self.path / "watcher.log", self.path / "stop"
        self._job, self._lock = self.path / "job.json", self.path / "lock"

    def exists(self) -> bool:
        return self._job.exists()

    def read(self) -> Job:
        if not self.exists():
            raise InputError(
                f"no run named {self.place.name} in {self.place.zone} was launched from here"
            )
        stored = files.read_json(self._job)
        files.check_format(self._job, stored, FORMAT)
        return Job.model_validate(stored)

    def all_jobs(self) -> list[Job]:
        """Of every name and zone."""
        found = self.path.parents[1].glob(f"*/*/{self._job.name}")
        return [JobFolder(Place(name=f.parent.name, zone=f.parents[1].name)).read() for f in found]

    def write(self, job: Job) -> None:
        files.write_json(self._job, {"format": FORMAT, **job.model_dump()})

    def lock(self) -> IO | None:
        """An open file that holds the folder, also in a process that inherits it; None if held."""
        self.path.mkdir(parents=True, exist_ok=True)
        return locks.inheritable_lock(self._lock)

    def watched(self) -> bool:
        if lock := self.lock():
            lock.close()
        return lock is None


STOPPED = StoppedError.exit_code
SILENT_POLLS = 10
_DOUBTFUL_POLLS = 3  # A preemption can break the trainers before the API admits to it.


class Verdict(enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"  # By SIGTERM.
    SILENT = "silent"  # A machine is gone.
    CRASHED = "crashed"


class Exit(NamedTuple):
    time: float
    worker: int
    code: int


def reports_folder(job: Job) -> Path:
    return files.any_path(f"{job.reports}/{job.attempt}")


def read_log(job: Job, worker: int) -> str:
    """With the last state of each progress bar."""
    try:
        text = (reports_folder(job) / f"{worker}.log").read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return "\n".join(line.rstrip().rpartition("\r")[2] for line in text.rstrip().split("\n"))


class Reports:
    """It counts polls, not seconds, so that a laptop's sleep is not the workers' silence."""

    def __init__(self, job: Job):
        self._job = job
        self.exits: list[Exit] = []  # The earliest first.
        self._uploaded: dict[int, int] = {}
        self._quiet = dict.fromkeys(range(job.hosts), 0)  # Of those that have not exited.
        self._polls_since_exit = 0

    def _read(self, worker: int) -> Exit | int:
        """The worker's exit or, until then, the time of its last upload."""
        try:
            code, time = (reports_folder(self._job) / f"{worker}.exit").read_text().split()
            return Exit(float(time), worker, int(code))
        except FileNotFoundError:
            log: Any = reports_folder(self._job) / f"{worker}.log"
            return log.stat().mtime if log.exists() else 0

    def poll(self) -> Verdict:
        workers = list(self._quiet)
        for worker, news in zip(workers, host.map_in_threads(self._read, workers), strict=True):
            if isinstance(news, Exit):
                self.exits = sorted([*self.exits, news])
                del self._quiet[worker]
            else:
                self._quiet[worker] = (self._quiet[worker] + 1) * (
                    self._uploaded.get(worker) == news
                )
                self._uploaded[worker] = news
        self._polls_since_exit += bool(self.exits)

        quietest = max(self._quiet.values(), default=0)
        if any(done.code == 0 for done in self.exits):  # Hosts succeed together or not at all.
            return Verdict.FINISHED
        if quietest >= SILENT_POLLS:
            return Verdict.SILENT
        if not self.exits:
            return Verdict.RUNNING
        if self.exits[0].code == STOPPED:
            # One that was stopped before it had joined the others leaves them waiting.
            saving = self._quiet and self._polls_since_exit < _DOUBTFUL_POLLS
            return Verdict.RUNNING if saving else Verdict.INTERRUPTED
        # The peers of a lost machine fail too, so each machine must have been heard from since.
        certain = self._polls_since_exit - quietest >= _DOUBTFUL_POLLS
        return Verdict.CRASHED if certain else Verdict.RUNNING
