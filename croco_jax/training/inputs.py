"""A run's config, data and folder, checked against each other. It needs no accelerator."""

from pathlib import Path
from typing import Any

from croco_jax import tasks
from croco_jax.data import pipeline
from croco_jax.errors import InputError
from croco_jax.training import environment, inheriting, logs, resuming
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints

CONFIG, MARKER = "config.json", ".croco-jax-run"
OUTPUTS = (CONFIG, environment.FILE, checkpoints.FOLDER, *logs.OUTPUTS)


class Inputs:
    """Reads, and writes nothing.

    Attributes:
        origin: The model of `init_from`, unless the run resumes.
        about: What identifies the run. Every checkpoint holds it.
    """

    def __init__(self, settings: TrainSettings, workdir: Path, compute: tasks.Compute):
        self.workdir, self.config, data = workdir, settings.model_dump(mode="json"), settings.data
        checkpoints.check_folder(workdir)
        self.origin = inheriting.read_origin(self.config, workdir)
        task = tasks.build(self.config, compute)
        self.data = pipeline.Mixture.open(data.path, data.opener(task), "data.path")
        self.config["task"] |= task.settings_from(self.data.datasets)
        self.task = task = tasks.build(self.config, compute)
        self.total_steps = settings.total_steps(self.data.size)
        if settings.profiled and settings.profiled.start > self.total_steps:
            raise InputError(
                f"profile_steps={settings.profile_steps}: the run has {self.total_steps} steps"
            )
        identities = {"data.path": self.data.identity()}
        if not task.additive:  # Then it changes more than the rounding.
            identities["optimizer.accumulate"] = str(settings.optimizer.accumulate)
        self.validation = None
        if data.validation_path:
            key = "data.validation_path"
            held_out = data.opener(task, "validation")
            self.validation = pipeline.Mixture.open(data.validation_path, held_out, key)
            identities[key] = self.validation.identity()
        self.about = {"config": self.config, "data": identities, "total_steps": self.total_steps}

    def stored(self) -> dict[str, Any]:
        """What the last checkpoint says of itself. That of another run is refused."""
        latest = checkpoints.latest(self.workdir)
        if latest is None:
            return {"step": 0, "scalars": {}, "best": None}
        stored = checkpoints.read_about(latest)
        resuming.check_same_run(self.workdir, stored, self.about)
        return stored
