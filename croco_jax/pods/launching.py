"""Starting a job's watcher, or finding it again, and following it."""

import logging
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Collection
from typing import IO, Any, NamedTuple

from croco_jax import config
from croco_jax.errors import InputError, RunError
from croco_jax.pods import bundle, checks, gcloud
from croco_jax.pods.job import Job, JobFolder, Request
from croco_jax.training import planning
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.settings import TrainSettings
from croco_jax.training.simulation import Simulator

_log = logging.getLogger(__name__)


class Draft(NamedTuple):
    """A job whose config has passed the checks that need no network."""

    job: Job
    settings: TrainSettings
    config_name: str
    values: dict[str, Any]
    simulator: Simulator

    @classmethod
    def of(cls, request: Request, name: str, workdir: str | None, overrides: list[str]) -> "Draft":
        accelerator, values = (
            Accelerator.named(request.accelerator),
            config.resolve(name, overrides),
        )
        settings = TrainSettings.of(values, config.explicit_keys(name, overrides))
        simulator = Simulator(accelerator)
        workdir = checks.check_config(settings, workdir, accelerator)
        job = Job(request=request, workdir=workdir, token=secrets.token_hex(8))
        return cls(job, settings, name, values, simulator)


def rehearse(draft: Draft, ignored: Collection[str]) -> dict[str, Any]:
    """Prints the commands of an undisturbed job. It touches neither gcloud nor a bucket."""
    plan = checks.check_memory(draft.settings, draft.simulator, planning.HABITAT_PAIRS, ignored)
    job = draft.job.model_copy(update={"attempt": "ATTEMPT"})
    for command in (
        *gcloud.listings(job.request),
        gcloud.creation(job),
        gcloud.shipping(job),
        gcloud.starting(job, ["ADDRESS..."]),
        gcloud.deletion(job),
    ):
        print(shlex.join(command))
    _log.info(
        f"Each worker would run: LIBTPU_INIT_ARGS={shlex.quote(bundle.libtpu_flags(job))} "
        f"croco-jax train {shlex.join(job.request.train_flags)}\n"
        "A dry run does not open the datasets or the run's folder."
    )
    return {"name": job.request.name, "state": "dry run", "plan": plan}


def _use_existing(job: Job) -> None:
    request, found = job.request, gcloud.look(job.request)
    if found is None:
        return
    what = f"{request.name} in {request.zone}"
    if found.token:
        raise InputError(
            f"{what}: is the slice of a run launched from elsewhere; choose a new --name"
        )
    if found.accelerator != request.accelerator:
        raise InputError(
            f"{what}: exists, and is a {found.accelerator}, not a {request.accelerator}"
        )
    if found.health in (gcloud.Health.LOST, gcloud.Health.REMOVED):
        raise InputError(f"{what}: exists, and is {found.state}; delete it, or choose a new --name")
    job.creates = False
    _log.info(f"{what} exists. It is used as it is, and will not be deleted.")


def _refuse_shared_folder(job: Job, folder: JobFolder) -> None:
    """A job that waits for a slice does not hold its folder's lock."""
    for other in folder.all_jobs():
        if other.workdir == job.workdir and not other.ended:
            raise InputError(
                f"{job.workdir}: is the folder of {other.request.name} in {other.request.zone}, "
                "which has not ended; stop that first"
            )


def launch(draft: Draft, folder: JobFolder, ignored: Collection[str]) -> Job:
    """Returns a job that is watched, or that has ended because its run had finished before."""
    job = draft.job
    given, job.step = checks.check_data(draft.settings, job.workdir)
    if job.step >= given.total_steps:
        _log.info(f"{job.workdir} has finished its {job.step} steps")
        return job.model_copy(update={"outcome": "finished", "ended": True})
    if "region" not in ignored:
        checks.check_region(draft.settings, job.request.zone)
    if not job.request.project:
        job.request = job.request.model_copy(update={"project": gcloud.default_project()})
    _refuse_shared_folder(job, folder)
    gcloud.check_ssh()
    _use_existing(job)
    checks.check_memory(TrainSettings.of(given.config), draft.simulator, given.data.size, ignored)

    lock = folder.lock()
    if not lock or (folder.exists() and not folder.read().ended):
        raise InputError(f"{job.request.name}: another command has launched it meanwhile")
    bundle.write(folder, job, draft.config_name, draft.values)
    folder.stop_request.unlink(missing_ok=True)
    folder.log.write_text("")
    folder.write(job)
    _start_watcher(folder, lock)
    return job


def _start_watcher(folder: JobFolder, lock: IO) -> None:
    place = [f"--name={folder.place.name}", f"--zone={folder.place.zone}"]
    with lock, folder.log.open("ab") as log:
        subprocess.Popen(
            [sys.executable, "-P", "-m", "croco_jax.cli.tpu", "watch", *place],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def ensure_watcher(folder: JobFolder) -> None:
    if lock := folder.lock():
        _log.info("Its watcher was not running, and is started again.")
        _start_watcher(folder, lock)


def follow(folder: JobFolder) -> Job:
    """Shows the watcher's log until the job has ended."""
    with folder.log.open(errors="replace") as log:
        sys.stderr.writelines(log.readlines()[-20:])
        while True:
            watched = folder.watched()
            print(log.read(), end="", file=sys.stderr, flush=True)
            if not watched:
                break
            time.sleep(0.5)
    job = folder.read()
    if not job.ended:
        raise RunError("the watcher has died, and the slice may be up; run the same command again")
    return job
