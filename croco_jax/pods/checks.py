"""Finding the mistakes in a run before a slice is paid for."""

import logging
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from croco_jax import buckets, files, folders, tasks
from croco_jax.data import pipeline
from croco_jax.errors import InputError
from croco_jax.training import inputs, planning, starting
from croco_jax.training.accelerators import Accelerator
from croco_jax.training.settings import TrainSettings
from croco_jax.training.simulation import Simulator
from croco_jax.weights import checkpoints, reading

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
    if not workdir or not buckets.holds(workdir):
        raise InputError(
            f"--workdir={workdir or ''}: must be on gs://, or the run would be lost with the slice"
        )
    checkpoints.check_folder(workdir)
    for key, path in _datasets(settings):
        if not buckets.holds(path):
            raise InputError(
                f"{key}={path}: must be on gs://, since a slice's disks start empty and go with "
                f"it; copy it with `gcloud storage rsync --recursive {path} gs://BUCKET/pairs`"
            )
    origin = settings.init_from
    reachable = buckets.holds(origin) or origin.startswith("hf:")
    if origin and (reading.needs_torch(origin) or not reachable):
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


def check_data(settings: TrainSettings, workdir: str) -> tuple[inputs.Inputs, int]:
    """Opens all that the trainer will. Also returns the step that the run has saved."""
    given = inputs.Inputs(settings, files.any_path(workdir), tasks.Compute())
    with folders.held(given.workdir, inputs.MARKER, inputs.OUTPUTS):
        step = given.stored()["step"]
    for mixture in filter(None, (given.data, given.validation)):
        for dataset in mixture.datasets:
            given.task.training_example(dataset[0], np.random.default_rng(0))
    if not step:
        shapes = jax.eval_shape(given.task.init, jax.random.key(0))
        starting.start_from(given.origin, shapes, given.config, settings.frozen)
    return given, step


def check_memory(
    settings: TrainSettings, simulator: Simulator, examples: int, ignored: Collection[str]
) -> dict[str, Any]:
    plan = planning.plan(settings, simulator, examples, search="memory" not in ignored)
    _log.info(planning.describe(plan))
    if not plan["fits"] and "memory" not in ignored:
        raise InputError(
            f"the step would not fit in the memory of {plan['accelerator']}; --ignore=memory "
            f"goes on all the same. {planning.describe_suggestion(plan['suggestion'])}"
        )
    return plan
