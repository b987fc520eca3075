"""The software and the devices that a run has trained with, as its `environment.json`.

Deciding whether a command continues the run that is in its folder.

A run's config, data and folder, checked against each other. It needs no accelerator.
"""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

import croco_jax
from croco_jax import config, tasks
from croco_jax.data import image_ids, pipeline
from croco_jax.errors import InputError
from croco_jax.training import devices, evaluation, logs, warm_start
from croco_jax.training.settings import AUTO, TrainSettings
from croco_jax.utils import files
from croco_jax.weights import checkpoints

ENVIRONMENT_FILE, FORMAT = "environment.json", 1
_PACKAGES = re.compile(
    r"jax(lib|-cuda.*)?|libtpu|nvidia-(cudnn|cublas|nccl).*|flax|optax|orbax-checkpoint|grain"
    r"|numpy|opencv-python.*|pillow|simplejpeg"
)


def git_commit() -> str | None:
    """Returns the commit of this code, with "-dirty" if it was edited; None for a plain wheel."""
    if shipped := os.environ.get("CROCO_JAX_COMMIT"):  # A pod's workers get no repository.
        return shipped
    checkout = Path(croco_jax.__file__).parents[1]
    if (checkout / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        return done.stdout.strip() or None
    for installed in importlib.metadata.distributions(name="croco_jax"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")  # PEP 610.
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for installed in importlib.metadata.distributions():
        name = (installed.name or "").lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, installed.version)
    own = {"croco_jax": croco_jax.__version__, "python": platform.python_version()}
    return own | dict(sorted(found.items()))


def record_environment(run: Path, step: int, dtype: str) -> None:
    """Adds this start, from `step`, to those of the run whose steps were kept."""
    starts = []
    if (path := run / ENVIRONMENT_FILE).exists():
        stored = files.read_json(path)
        files.check_format(path, stored, FORMAT)
        starts = [start for start in stored["starts"] if start["step"] < step]
    this = {
        "step": step,
        "commit": git_commit(),
        "versions": _versions(),
        "devices": devices.describe(),
        "hosts": jax.process_count(),
        "dtype": dtype,
        "matmul_precision": devices.matmul_precision(),
        "flags": {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")},
    }
    files.write_json(path, {"format": FORMAT, "starts": [*starts, this]})


# These change the parameters by rounding at most. Datasets are compared by content, so they may
# move, and the run's length is compared in steps.
_FREE = {
    "log_every",
    "eval_every",
    "checkpoint_every",
    "keep.last",
    "keep.every",
    "deterministic",
    "fsdp",
    "remat",
    "hang_timeout",
    "profile_steps",
    "optimizer.accumulate",
    "data.workers",
    "data.path",
    "data.validation_path",
    "steps",
    "epochs",
}


# A checkpoint says with which version of the recipes' defaults its run began. Release 0.4.0's is 1.
DEFAULTS = 2
# For a run that began with version 1: each changed key's default then and now, and the new keys.
_CHANGED = {
    ("task", "frame_gap"): (10, None),
    ("task", "turn"): (4.0, 6.0),
    ("data", "validation_path"): ("", AUTO),
}
_ADDED = ("task.min_overlap", "task.cameras", "optimizer.accumulate")


def defaults_of(stored: dict[str, Any] | None) -> int:
    return stored.get("defaults", 1) if stored else DEFAULTS


def restore_defaults(
    values: dict[str, Any], stored: dict[str, Any], explicit: Collection[str]
) -> None:
    """Gives a config the defaults with which its run began, so that the same command resumes it."""
    for (section, key), (then, now) in _CHANGED.items():
        untouched = f"{section}.{key}" not in explicit and values[section].get(key, then) == now
        if untouched and stored["config"][section].get(key) == then:
            values[section][key] = then


def _compared(about: dict[str, Any]) -> dict[str, Any]:
    settings = TrainSettings.of(about["config"])  # It fills in keys that are newer than the run.
    free = _FREE | {f"data.{key}" for key in settings.data.task_paths}
    values = {k: v for k, v in config.flatten(settings.model_dump()).items() if k not in free}
    return json.loads(json.dumps(values | about["data"]))  # Tuples become lists, as when stored.


def check_same_run(run: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Both hold "config", "data" (each dataset's identity) and "total_steps"."""
    old, new = _compared(stored), _compared(wanted)
    if "data.validation_path" not in old:  # No best checkpoint depends on it yet.
        new.pop("data.validation_path", None)
    new = {key: value for key, value in new.items() if key in old or key not in _ADDED}
    changes = [
        f"  {key}: was {old.get(key)!r}, now {new.get(key)!r}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
    if wanted["total_steps"] < stored["total_steps"]:
        changes.append(
            f"  steps: was {stored['total_steps']}, now {wanted['total_steps']} "
            "(a run can only be lengthened)"
        )
    if changes:
        raise InputError(
            "\n".join([f"{run}: holds a run with other settings:", *changes])
            + "\nUndo the change, or choose another --workdir; --config.init_from starts a new "
            "run from this one's weights."
        )


CONFIG, MARKER = "config.json", ".croco-jax-run"
OUTPUTS = (CONFIG, ENVIRONMENT_FILE, checkpoints.FOLDER, *logs.OUTPUTS)


def _refuse_unused(settings: TrainSettings, task: tasks.Task) -> None:
    """Refuses a setting of the user's that would have no effect."""
    values = config.flatten(settings.model_dump())
    unused = settings.unused_settings() | task.unused_settings()
    for key, reason in unused.items():
        within = (k for k in values if k == key or k.startswith(f"{key}."))
        # A whole section that a task lacks is in no recipe of it, and so can only be the user's.
        if any(values[k] and (k in settings.explicit or k != key) for k in within):
            raise InputError(f"{key}: would have no effect, since {reason}")


class RunSetup:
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
        earlier = checkpoints.read_metadata(latest) if latest else None
        defaults, explicit = defaults_of(earlier), settings.explicit
        if earlier and defaults < DEFAULTS:
            restore_defaults(self.config, earlier, explicit)
            explicit = frozenset()  # Its sizes were inherited even where the user had set them.
        self.origin = warm_start.read_pretrained(self.config, workdir, explicit)
        data, task = TrainSettings.of(self.config).data, tasks.build(self.config, compute)
        if not earlier:
            _refuse_unused(settings, task)
        self.data = pipeline.Mixture.open(data.path, data.opener(task), "data.path")
        for key, value in task.settings_from_data(self.data.datasets).items():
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

        trained = set().union(*map(evaluation.dataset_image_ids, self.data.datasets))
        lenient = defaults < DEFAULTS
        found = evaluation.open_validation(data, task, self.data, trained, lenient)
        self.validation = found.data if found else None
        if found:
            identities[evaluation.VALIDATION_KEY] = found.data.identity()
        elif (
            earlier
            and lenient
            and data.validation_path
            and evaluation.VALIDATION_KEY in earlier["data"]
        ):
            identities[evaluation.VALIDATION_KEY] = earlier["data"][evaluation.VALIDATION_KEY]
        before = earlier.get("trained_on") if earlier else self.origin and self.origin.trained_on
        inherited = image_ids.decode(before or "") - trained
        self.validation_seen = bool(found and evaluation.any_seen(found.data.datasets, inherited))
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
        stored = checkpoints.read_metadata(latest)
        check_same_run(self.workdir, stored, self.about)
        return stored
