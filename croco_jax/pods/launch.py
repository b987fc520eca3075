"""Launching a job: checking its run before a slice is paid for, and starting its watcher.

The checks come in order of cost: the config, then the data and the run's folder, then the slice,
and last the step's memory, for which the step is compiled.
"""

import contextlib
import logging
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import jax
import numpy as np

from croco_jax import config, tasks
from croco_jax.data import pipeline, splits
from croco_jax.data.records import DamagedRecordError
from croco_jax.errors import InputError, RunError
from croco_jax.pods import bundle, gcloud, shipping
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
from croco_jax.utils import buckets, files
from croco_jax.weights import checkpoints, downloads, model_files

_log = logging.getLogger(__name__)


def _dataset_paths(settings: TrainSettings) -> list[tuple[str, str]]:
    """Returns each dataset's path, after the config key that names it."""
    values = {
        "data.path": settings.data.path,
        "data.validation_path": settings.data.named_validation,
    }
    return [
        (key, path) for key, paths in values.items() for path, _ in pipeline.split_paths(paths, key)
    ]


def _require_in_bucket(settings: TrainSettings, key: str, path: str) -> None:
    """Refuses a dataset, or a list of its frames, that only this machine can read."""
    reason = "must be on gs://, since a slice's disks start empty and go with it"
    if not buckets.is_bucket_path(path):
        task = settings.task["name"]
        if task == "completion":
            remedy = f"copy it with `gcloud storage rsync --recursive {path} gs://BUCKET/pairs`"
        else:
            hints = settings.data.task_paths.get("hints") or "HINTS"
            options = f" --hints={hints}" if task == "depth_hints" else ""
            remedy = f"pack it with `croco-jax pack {path}{options} --out=gs://BUCKET/DATASET`"
        raise InputError(f"{key}={path}: {reason}; {remedy}")
    _, at, split = path.rpartition("@")
    if at and split.lower().endswith(splits.LISTS) and not buckets.is_bucket_path(split):
        raise InputError(f"{key}={path}: the list {split} {reason}; copy it to the bucket")


def _check_config(settings: TrainSettings, workdir: str | None, accelerator: Accelerator) -> str:
    """Makes the checks that need no network, and returns the URL of the run's folder."""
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
    for key, path in _dataset_paths(settings):
        _require_in_bucket(settings, key, path)
    init_from = settings.init_from
    on_hub = downloads.hub_repository(init_from) and not Path(init_from).exists()
    reachable = buckets.is_bucket_path(init_from) or on_hub
    if init_from and (model_files.needs_torch(init_from) or not reachable):
        raise InputError(
            f"init_from={init_from}: workers can read a run or a .safetensors file on gs://, or "
            "hf:OWNER/NAME; `croco-jax export` makes such a file"
        )
    return workdir.rstrip("/")


def _check_region(settings: TrainSettings, zone: str) -> None:
    """Refuses a dataset whose bucket is in another region than `zone`."""
    for key, path in _dataset_paths(settings):
        region = buckets.region(path)
        if region and not zone.startswith(f"{region}-"):
            raise InputError(
                f"{key}={path}: is in {region} and the slice in {zone}, so every epoch would be "
                "billed as a transfer between regions. Copy it there, or pass --ignore=region"
            )


def _check_data(settings: TrainSettings, workdir: str) -> tuple[run.RunSetup, int]:
    """Opens everything that the trainer will, and returns it with the run's last saved step."""
    setup = run.RunSetup(settings, files.any_path(workdir), tasks.Compute())
    with setup.locked():
        if setup.latest()["step"] >= setup.total_steps:
            setup.recover()  # If it is intact, no trainer will start and look at it.
        step = setup.stored()["step"]
    if setup.resumes and not step:  # Its only checkpoint is damaged, so `init_from` is not read.
        return setup, step
    for mixture in filter(None, (setup.data, setup.validation)):
        for dataset in mixture.datasets:
            with contextlib.suppress(DamagedRecordError):  # The trainer will leave it out.
                for maker in setup.task.example_makers():
                    maker.training_example(dataset[0], np.random.default_rng(0))
    if not step:
        shapes = jax.eval_shape(setup.task.init, jax.random.key(0))
        warm_start.warm_start(setup.pretrained, shapes, setup.config, settings.frozen)
    return setup, step


def _check_memory(
    settings: TrainSettings, simulator: Simulator, examples: int, ignored: Collection[str]
) -> dict[str, Any]:
    """Returns the plan for an epoch of `examples`, and refuses a step that would not fit."""
    plan = make_plan(settings, simulator, examples, search="memory" not in ignored)
    _log.info(describe(plan))
    if not plan["fits"] and "memory" not in ignored:
        raise InputError(
            f"the step would not fit in the memory of {plan['accelerator']}; --ignore=memory "
            f"goes on all the same. {describe_suggestion(plan['suggestion'])}"
        )
    return plan


class PendingJob(NamedTuple):
    """A job that has passed the checks that need no network, and has not been launched yet.

    Attributes:
        job: Its initial state.
        settings: The validated config.
        config_name: The value of `--config`.
        values: The resolved config, with the user's overrides.
        simulator: Compiles the step for the requested accelerator.
        shipment: The plug-ins that the workers get.
    """

    job: Job
    settings: TrainSettings
    config_name: str
    values: dict[str, Any]
    simulator: Simulator
    shipment: shipping.Shipment

    @classmethod
    def checked(
        cls,
        request: LaunchRequest,
        config_name: str,
        workdir: str | None,
        overrides: list[str],
        ignored: Collection[str],
    ) -> Self:
        """Resolves and checks the config of a launch.

        Args:
            request: The flags of `launch/tpu.sh run`.
            config_name: The value of `--config` among its training flags.
            workdir: The value of `--workdir`.
            overrides: The `--config.KEY=VALUE` flags.
            ignored: The checks that `--ignore` names.
        """
        accelerator = Accelerator.named(request.accelerator)
        values = config.resolve(config_name, overrides)
        settings = TrainSettings.of(values, config.explicit_keys(config_name, overrides))
        simulator = Simulator(accelerator)
        workdir = _check_config(settings, workdir, accelerator)
        shipment = shipping.checked(settings.model_dump(), check_imports="imports" not in ignored)
        job = Job(request=request, workdir=workdir, token=secrets.token_hex(8))
        return cls(job, settings, config_name, values, simulator, shipment)


def dry_run(pending: PendingJob, ignored: Collection[str]) -> dict[str, Any]:
    """Prints the gcloud commands of an undisturbed job, and touches neither gcloud nor a bucket.

    Args:
        pending: The job.
        ignored: The checks that `--ignore` names.

    Returns:
        The result to print, with the plan.
    """
    plan = _check_memory(pending.settings, pending.simulator, HABITAT_PAIRS, ignored)
    job = pending.job.model_copy(update={"attempt": "ATTEMPT"})
    for command in (
        *gcloud.list_commands(job.request),
        gcloud.create_command(job),
        gcloud.upload_command(job),
        gcloud.start_command(job, ["ADDRESS..."]),
        gcloud.delete_command(job),
    ):
        print(shlex.join(command))
    shipment = pending.shipment
    if shipment.files:
        sent = dict.fromkeys(name.partition("/")[0] for name in shipment.files)
        _log.info(f"Each worker would get these plug-ins and modules: {', '.join(sent)}")
    _log.info(
        f"Each worker would run: LIBTPU_INIT_ARGS={shlex.quote(bundle.libtpu_flags(job))} "
        f"croco-jax train {shlex.join(shipment.worker_flags(job.request.train_flags))}\n"
        "A dry run does not open the datasets or the run's folder, and reads no quota."
    )
    return {"name": job.request.name, "state": "dry run", "plan": plan}


def _use_existing(job: Job) -> None:
    """Lets the job use a TPU of its name if there is one, and refuses one that is unsuitable."""
    request, tpu = job.request, gcloud.find_slice(job.request)
    if tpu is None:
        return
    label = f"{request.name} in {request.zone}"
    if tpu.token:
        raise InputError(
            f"{label}: is the slice of a run launched from elsewhere; choose a new --name"
        )
    if tpu.accelerator != request.accelerator:
        raise InputError(
            f"{label}: exists, and is a {tpu.accelerator}, not a {request.accelerator}"
        )
    if tpu.health in (gcloud.Health.LOST, gcloud.Health.REMOVED):
        raise InputError(f"{label}: exists, and is {tpu.state}; delete it, or choose a new --name")
    job.creates = False
    _log.info(f"{label} exists. It is used as it is, and will not be deleted.")


def _check_addresses(request: LaunchRequest) -> None:
    """Refuses a slice that has more hosts than the project has external IP addresses left."""
    hosts, free = Accelerator.named(request.accelerator).hosts, gcloud.free_addresses(request)
    if free is not None and free < hosts:
        raise InputError(
            f"--accelerator={request.accelerator}: needs {hosts} external IP addresses, and the "
            f"quota IN_USE_ADDRESSES has {max(free, 0)} left in {request.region}. Ask Google to "
            "raise it, use --internal_ips, or pass --ignore=quota"
        )


def _refuse_shared_workdir(job: Job, folder: JobFolder) -> None:
    """Refuses the workdir of another job, which holds no lock there while it waits for a slice."""
    for other in folder.all_jobs():
        if other.workdir == job.workdir and not other.ended:
            raise InputError(
                f"{job.workdir}: is the folder of {other.request.name} in {other.request.zone}, "
                "which has not ended; stop that first"
            )


def launch(pending: PendingJob, folder: JobFolder, ignored: Collection[str]) -> Job:
    """Makes the remaining checks, stores the job and its bundle, and starts its watcher.

    Args:
        pending: The job.
        folder: Where the job is stored on this machine.
        ignored: The checks that `--ignore` names.

    Returns:
        The job. If its run had already finished, it has `ended` and nothing was started.
    """
    job = pending.job
    setup, job.step = _check_data(pending.settings, job.workdir)
    if job.step >= setup.total_steps:
        _log.info(f"{job.workdir} has finished its {job.step} steps")
        return job.model_copy(update={"outcome": "finished", "ended": True})
    if "region" not in ignored:
        _check_region(pending.settings, job.request.zone)
    if not job.request.project:
        job.request = job.request.model_copy(update={"project": gcloud.default_project()})
    _refuse_shared_workdir(job, folder)
    gcloud.check_ssh()
    _use_existing(job)
    if job.creates and not job.request.internal_ips and "quota" not in ignored:
        _check_addresses(job.request)
    _check_memory(TrainSettings.of(setup.config), pending.simulator, setup.data.size, ignored)

    lock = folder.lock()
    if not lock or (folder.exists() and not folder.read().ended):
        raise InputError(f"{job.request.name}: another command has launched it meanwhile")
    bundle.write(folder, job, pending.config_name, pending.values, pending.shipment)
    folder.stop_request.unlink(missing_ok=True)
    folder.log.write_text("")
    folder.write(job)
    _start_watcher(folder, lock)
    return job


def _start_watcher(folder: JobFolder, lock: IO) -> None:
    """Starts a detached watcher, which inherits the folder's `lock`."""
    flags = [f"--name={folder.slice_id.name}", f"--zone={folder.slice_id.zone}"]
    with lock, folder.log.open("ab") as log:
        subprocess.Popen(
            [sys.executable, "-P", "-m", "croco_jax.cli.tpu", "watch", *flags],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def ensure_watcher(folder: JobFolder) -> None:
    """Starts a watcher for the job in `folder`, unless one is running."""
    if lock := folder.lock():
        _log.info("Its watcher was not running, and is started again.")
        _start_watcher(folder, lock)


def follow(folder: JobFolder) -> Job:
    """Shows the watcher's log until the job in `folder` has ended, and returns that job."""
    with folder.log.open(errors="replace") as log:
        sys.stderr.writelines(log.readlines()[-20:])
        while True:
            watched = folder.is_watched()
            print(log.read(), end="", file=sys.stderr, flush=True)
            if not watched:
                break
            time.sleep(0.5)
    job = folder.read()
    if not job.ended:
        raise RunError("the watcher has died, and the slice may be up; run the same command again")
    return job
