"""A run's config, data and folder, checked against each other. It needs no accelerator."""

from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import config, tasks
from croco_jax.data import image_ids, pipeline
from croco_jax.errors import InputError
from croco_jax.training import environment, held_out, inheriting, logs, resuming
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints

CONFIG, MARKER = "config.json", ".croco-jax-run"
OUTPUTS = (CONFIG, environment.FILE, checkpoints.FOLDER, *logs.OUTPUTS)


def _refuse_unused(settings: TrainSettings, task: tasks.Task) -> None:
    """Refuses a setting of the user's that would have no effect."""
    values = config.flatten(settings.model_dump())
    unused = settings.unused_settings() | getattr(task, "unused_settings", dict)()
    for key, reason in unused.items():
        within = (k for k in values if k == key or k.startswith(f"{key}."))
        # A whole section that a task lacks is in no recipe of it, and so can only be the user's.
        if any(values[k] and (k in settings.explicit or k != key) for k in within):
            raise InputError(f"{key}: would have no effect, since {reason}")


class Inputs:
    """Reads, and writes nothing.

    Attributes:
        origin: The model of `init_from`, unless the run resumes.
        validation_seen: Whether the model of `init_from` has trained on the validation data.
        chooses_best: Whether the validation loss decides the best checkpoint.
        about: What identifies the run. Every checkpoint holds it.
    """

    def __init__(self, settings: TrainSettings, workdir: Path, compute: tasks.Compute):
        self.workdir, self.config = workdir, settings.model_dump(mode="json")
        checkpoints.check_folder(workdir)
        latest = checkpoints.latest(workdir)
        earlier = checkpoints.read_about(latest) if latest else None
        defaults, explicit = resuming.defaults_of(earlier), settings.explicit
        if earlier and defaults < resuming.DEFAULTS:
            resuming.restore_defaults(self.config, earlier, explicit)
            explicit = frozenset()  # Its sizes were inherited even where the user had set them.
        self.origin = inheriting.read_origin(self.config, workdir, explicit)
        data, task = TrainSettings.of(self.config).data, tasks.build(self.config, compute)
        if not earlier:
            _refuse_unused(settings, task)
        self.data = pipeline.Mixture.open(data.path, data.opener(task), "data.path")
        for key, value in task.settings_from(self.data.datasets).items():
            given = self.config["task"].get(key)
            if f"task.{key}" in explicit and given and value and not np.array_equal(given, value):
                raise InputError(f"task.{key}={given}: the training data has {value}")
            self.config["task"][key] = value or given or value
        self.task = task = tasks.build(self.config, compute)
        self.total_steps = settings.total_steps(self.data.size)
        if settings.profiled and settings.profiled.start > self.total_steps:
            raise InputError(
                f"profile_steps={settings.profile_steps}: the run has {self.total_steps} steps"
            )
        identities = {"data.path": self.data.identity()}
        if not task.additive:  # Then it changes more than the rounding.
            identities["optimizer.accumulate"] = str(settings.optimizer.accumulate)

        trained = set().union(*map(held_out.ids_of, self.data.datasets))
        lenient = defaults < resuming.DEFAULTS
        found = held_out.open_validation(data, task, self.data, trained, lenient)
        self.validation = found.data if found else None
        if found:
            identities[held_out.KEY] = found.data.identity()
        elif earlier and lenient and data.validation_path and held_out.KEY in earlier["data"]:
            identities[held_out.KEY] = earlier["data"][held_out.KEY]
        before = earlier.get("trained_on") if earlier else self.origin and self.origin.trained_on
        inherited = image_ids.decode(before or "") - trained
        self.validation_seen = bool(found and held_out.any_seen(found.data.datasets, inherited))
        self.chooses_best = bool(found and found.chooses_best) and not self.validation_seen
        self.about = {
            "config": self.config,
            "data": identities,
            "total_steps": self.total_steps,
            "defaults": defaults,
            "trained_on": image_ids.encode(trained | inherited),
        }

    def stored(self) -> dict[str, Any]:
        """What the last checkpoint says of itself. That of another run is refused."""
        latest = checkpoints.latest(self.workdir)
        if latest is None:
            return {"step": 0, "scalars": {}, "best": None}
        stored = checkpoints.read_about(latest)
        resuming.check_same_run(self.workdir, stored, self.about)
        return stored
