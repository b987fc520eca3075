"""A launched run, and the folder on the user's machine that remembers it."""

import fcntl
import os
from pathlib import Path
from typing import IO, Annotated, Literal

import pydantic

from croco_jax import files
from croco_jax.config import Settings
from croco_jax.errors import InputError

FORMAT = 1

_Name = Annotated[str, pydantic.Field(pattern=r"^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$")]


class Place(Settings):
    name: _Name
    zone: Annotated[str, pydantic.Field(pattern=r"^[a-z]+-[a-z]+\d+-[a-z0-9-]+$")]


class Request(Place):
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

    request: Request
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
        file = self._lock.open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def watched(self) -> bool:
        if lock := self.lock():
            lock.close()
        return lock is None
