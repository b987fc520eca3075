"""Finding the mistakes in a run before a slice is paid for.

Starting a job's watcher, or finding it again, and following it.
"""

import logging
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Collection
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from croco_jax import config, tasks
from croco_jax.data import pipeline
from croco_jax.errors import InputError, RunError
from croco_jax.pods import bundle, gcloud
from croco_jax.pods.job import Job, JobFolder, LaunchRequest
from croco_jax.training import run, warm_start
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.plan import (
    HABITAT_PAIRS,
    Simulator,
    describe,
    describe_suggestion,
    make_plan,
)
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import buckets, files, output_folder
from croco_jax.weights import checkpoints, model_files

_log = logging.getLogger(__name__)


def _datasets(settings: TrainSettings) -> list[tuple[str, str]]:
    given = {
        "data.path": settings.data.path,
        "data.validation_path": settings.data.named_validation,
    }
    return [
        (key, path) for key, paths in given.items() for path, _ in pipeline.split_paths(paths, key)
    ]


def check_config(settings: TrainSettings, workdir: str | None, accelerator: Accelerator) -> str:
    """Needs no network. Returns the run's folder."""
    if not accelerator.chip.runtime:
        raise InputError(f"--accelerator={accelerator.name}: is no TPU; see launch/slurm.sh")
    settings.check_batch(accelerator.chips)
    tasks.build(settings.model_dump(), tasks.Compute())
    if not settings.data.path:
        raise InputError("data.path is not set; give a dataset with --config.data.path=gs://...")
    if not workdir or not buckets.is_bucket_path(workdir):
        raise InputError(
            f"--workdir={workdir or ''}: must be on gs://, or the run would be lost with the slice"
        )
    checkpoints.check_folder(workdir)
    for key, path in _datasets(settings):
        if not buckets.is_bucket_path(path):
            raise InputError(
                f"{key}={path}: must be on gs://, since a slice's disks start empty and go with "
                f"it; copy it with `gcloud storage rsync --recursive {path} gs://BUCKET/pairs`"
            )
    origin = settings.init_from
    reachable = buckets.is_bucket_path(origin) or origin.startswith("hf:")
    if origin and (model_files.needs_torch(origin) or not reachable):
        raise InputError(
            f"init_from={origin}: workers can read a run or a .safetensors file on gs://, or "
            "hf:OWNER/NAME; `croco-jax export` makes such a file"
        )
    return workdir.rstrip("/")


def check_region(settings: TrainSettings, zone: str) -> None:
    for key, path in _datasets(settings):
        region = buckets.region(path)
        if region and not zone.startswith(f"{region}-"):
            raise InputError(
                f"{key}={path}: is in {region} and the slice in {zone}, so every epoch would be "
                "billed as a transfer between regions. Copy it there, or pass --ignore=region"
            )


def check_data(settings: TrainSettings, workdir: str) -> tuple[run.RunSetup, int]:
    """Opens all that the trainer will. Also returns the step that the run has saved."""
    given = run.RunSetup(settings, files.any_path(workdir), tasks.Compute())
    with output_folder.held(given.workdir, run.MARKER, run.OUTPUTS):
        step = given.stored()["step"]
    for mixture in filter(None, (given.data, given.validation)):
        for dataset in mixture.datasets:
            given.task.training_example(dataset[0], np.random.default_rng(0))
    if not step:
        shapes = jax.eval_shape(given.task.init, jax.random.key(0))
        warm_start.warm_start(given.origin, shapes, given.config, settings.frozen)
    return given, step


def check_memory(
    settings: TrainSettings, simulator: Simulator, examples: int, ignored: Collection[str]
) -> dict[str, Any]:
    plan = make_plan(settings, simulator, examples, search="memory" not in ignored)
    _log.info(describe(plan))
    if not plan["fits"] and "memory" not in ignored:
        raise InputError(
            f"the step would not fit in the memory of {plan['accelerator']}; --ignore=memory "
            f"goes on all the same. {describe_suggestion(plan['suggestion'])}"
        )
    return plan


class Draft(NamedTuple):
    """A job whose config has passed the checks that need no network."""

    job: Job
    settings: TrainSettings
    config_name: str
    values: dict[str, Any]
    simulator: Simulator

    @classmethod
    def of(
        cls, request: LaunchRequest, name: str, workdir: str | None, overrides: list[str]
    ) -> "Draft":
        accelerator, values = (
            Accelerator.named(request.accelerator),
            config.resolve(name, overrides),
        )
        settings = TrainSettings.of(values, config.explicit_keys(name, overrides))
        simulator = Simulator(accelerator)
        workdir = check_config(settings, workdir, accelerator)
        job = Job(request=request, workdir=workdir, token=secrets.token_hex(8))
        return cls(job, settings, name, values, simulator)


def dry_run(draft: Draft, ignored: Collection[str]) -> dict[str, Any]:
    """Prints the commands of an undisturbed job. It touches neither gcloud nor a bucket."""
    plan = check_memory(draft.settings, draft.simulator, HABITAT_PAIRS, ignored)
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
    given, job.step = check_data(draft.settings, job.workdir)
    if job.step >= given.total_steps:
        _log.info(f"{job.workdir} has finished its {job.step} steps")
        return job.model_copy(update={"outcome": "finished", "ended": True})
    if "region" not in ignored:
        check_region(draft.settings, job.request.zone)
    if not job.request.project:
        job.request = job.request.model_copy(update={"project": gcloud.default_project()})
    _refuse_shared_folder(job, folder)
    gcloud.check_ssh()
    _use_existing(job)
    check_memory(TrainSettings.of(given.config), draft.simulator, given.data.size, ignored)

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
