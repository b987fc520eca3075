"""The set-up of a run: its config and datasets, whether it resumes, and its `environment.json`."""

import contextlib
import importlib.metadata
import json
import logging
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
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.training import devices, evaluation, logs, recovery, warm_start
from croco_jax.training.evaluation import VALIDATION_KEY
from croco_jax.training.settings import AUTO, TrainSettings
from croco_jax.utils import files, output_folder
from croco_jax.weights import checkpoints

_log = logging.getLogger(__name__)

CONFIG, MARKER = "config.json", ".croco-jax-run"
ENVIRONMENT_FILE, _ENVIRONMENT_FORMAT = "environment.json", 1
OUTPUTS = (CONFIG, ENVIRONMENT_FILE, checkpoints.FOLDER, *logs.OUTPUTS)
_AT_STEP_0: dict[str, Any] = {"step": 0, "scalars": {}}

# The keys that may change when a run resumes. They affect the parameters by rounding at most.
# Datasets are compared by content, so they may move, and the run's length is compared in steps.
_MAY_CHANGE = {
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

# Each checkpoint records the version of the recipes' defaults with which its run began.
_DEFAULTS_VERSION = 2
# For a run that began with version 1, in release 0.4.0: the old and the new value of each default
# that has changed, and the keys that it did not record.
_CHANGED_DEFAULTS = {
    ("task", "frame_gap"): (10, None),
    ("task", "turn"): (4.0, 6.0),
    ("data", "validation_path"): ("", AUTO),
}
_ADDED_KEYS = ("task.min_overlap", "task.cameras", "optimizer.accumulate")

# The packages whose versions `environment.json` records.
_PACKAGES = re.compile(
    r"jax(lib|-cuda.*)?|libtpu|nvidia-(cudnn|cublas|nccl).*|flax|optax|orbax-checkpoint|grain"
    r"|numpy|opencv-python.*|pillow|simplejpeg"
)


class RunSetup:
    """A run's config, task and datasets, opened and checked against each other.

    It needs no accelerator, and only `locked` and `recover` write, so the pod launcher can check a
    run in advance.

    Args:
        settings: The config, as the user gave it.
        workdir: The run's folder, which need not exist yet.
        compute: How the task's model computes.

    Attributes:
        config: The config, with what it takes from `init_from` and from the training data.
        task: The task of that config.
        pretrained: The model of `init_from`, unless the run resumes.
        resumes: Whether the folder has a checkpoint with readable metadata.
        data: The training datasets.
        total_steps: The run's length.
        validation: The validation datasets, if there are any.
        validation_seen: Whether the model of `init_from` has trained on the validation data.
        chooses_best: Whether the validation loss decides the best checkpoint.
        metadata: What identifies the run. Every checkpoint holds it.
    """

    def __init__(self, settings: TrainSettings, workdir: Path, compute: tasks.Compute):
        self.workdir, self.config = workdir, settings.model_dump(mode="json")
        checkpoints.check_folder(workdir)
        # What is taken from it is the same in all of a run's checkpoints.
        earlier = recovery.latest_metadata(workdir) or {}
        self.resumes = bool(earlier)
        defaults_version = earlier.get("defaults", 1) if earlier else _DEFAULTS_VERSION
        has_old_defaults, explicit = defaults_version < _DEFAULTS_VERSION, settings.explicit
        if has_old_defaults:
            _restore_defaults(self.config, earlier, explicit)
            explicit = frozenset()  # Its sizes were inherited even where the user had set them.
        self.pretrained = warm_start.read_pretrained(self.config, earlier.get("config"), explicit)
        data, task = TrainSettings.of(self.config).data, tasks.build(self.config, compute)
        if not earlier:
            _refuse_unused(settings, task)

        self.data = pipeline.Mixture.open(data.path, data.opener(task), "data.path")
        for key, value in task.settings_from_data(self.data.datasets).items():
            given = self.config["task"].get(key)
            if f"task.{key}" in explicit and given and value and not np.array_equal(given, value):
                raise InputError(f"task.{key}={given}: the training data has {value}")
            if value or not given:  # An empty value does not replace one that the config has.
                self.config["task"][key] = value
        self.task = task = tasks.build(self.config, compute)
        self.total_steps = settings.total_steps(self.data.size)
        if settings.profiled and settings.profiled.start > self.total_steps:
            raise InputError(
                f"profile_steps={settings.profile_steps}: the run has {self.total_steps} steps"
            )
        identities = {"data.path": self.data.identity()}
        if not task.additive:  # Gradient accumulation then changes more than the rounding.
            identities["optimizer.accumulate"] = str(settings.optimizer.accumulate)

        trained = set().union(*map(evaluation.dataset_image_ids, self.data.datasets))
        held_out = evaluation.open_validation(data, task, self.data, trained, has_old_defaults)
        self.validation = held_out.data if held_out else None
        if held_out:
            identities[VALIDATION_KEY] = held_out.data.identity()
        elif has_old_defaults and data.validation_path and VALIDATION_KEY in earlier["data"]:
            # Its validation data overlaps training and was dropped, but it is still the same run.
            identities[VALIDATION_KEY] = earlier["data"][VALIDATION_KEY]

        if earlier:
            trained_before = earlier.get("trained_on")
        else:
            trained_before = self.pretrained.trained_on if self.pretrained else None
        inherited = image_ids.decode(trained_before or "") - trained
        self.validation_seen = self.chooses_best = False
        if held_out:
            self.validation_seen = evaluation.any_seen(held_out.data.datasets, inherited)
            self.chooses_best = held_out.chooses_best and not self.validation_seen
        self.metadata = {
            "config": self.config,
            "data": identities,
            "total_steps": self.total_steps,
            "defaults": defaults_version,
            "trained_on": image_ids.encode(trained | inherited),
        }
        if labels := tasks.plugin_labels(self.config):
            self.metadata["plugins"] = labels

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """Creates and locks the run's folder for a `with` block, and refuses one of the user's."""
        # Its checkpoints show a folder to be a run's, even if the marker is lost.
        return output_folder.held(self.workdir, MARKER, () if self.resumes else OUTPUTS)

    def stored(self) -> dict[str, Any]:
        """Returns the metadata of the latest intact checkpoint, or that of step 0 if none is.

        Raises:
            InputError: If the checkpoint belongs to a run with other settings or data, or if the
                run cannot recover from the damage to its checkpoints.
        """
        stored = self._resumption(read_arrays=False).metadata or _AT_STEP_0
        if stored["step"] == self.total_steps and not stored["has_checksums"]:
            # No trainer will start for a finished run, and find what is wrong with it.
            return self._resumption(read_arrays=True).metadata or _AT_STEP_0
        return stored

    def latest(self) -> dict[str, Any]:
        """Does what `stored` does, but verifies only metadata, which is cheap on every host."""
        if metadata := recovery.latest_metadata(self.workdir):
            _require_same_run(self.workdir, metadata, self.metadata)
        return metadata or _AT_STEP_0

    def recover(self) -> None:
        """Sets damaged checkpoints aside. Only the host that has locked the folder calls it."""
        recovery.set_aside_damaged(self.workdir, self._resumption(read_arrays=True))

    def _resumption(self, read_arrays: bool) -> recovery.Resumption:
        self.latest()  # Also a damaged checkpoint can show that the command is another run's.
        return recovery.find(self.workdir, self.config["checkpoint_every"], read_arrays)


def _refuse_unused(settings: TrainSettings, task: tasks.Task) -> None:
    """Refuses a setting of the user's that would have no effect."""
    values = config.flatten(settings.model_dump())
    unused = settings.unused_settings() | task.unused_settings()
    for key, reason in unused.items():
        within = (k for k in values if k == key or k.startswith(f"{key}."))
        # A section that the task has no use for is in none of its recipes, so the user added it.
        if any(values[k] and (k in settings.explicit or k != key) for k in within):
            raise InputError(f"{key}: would have no effect, since {reason}")


def _restore_defaults(
    values: dict[str, Any], stored: dict[str, Any], explicit: Collection[str]
) -> None:
    """Gives a config the defaults with which its run began, so the same command resumes it."""
    for (section, key), (old, new) in _CHANGED_DEFAULTS.items():
        untouched = f"{section}.{key}" not in explicit and values[section].get(key, old) == new
        if untouched and stored["config"][section].get(key) == old:
            values[section][key] = old


def _require_same_run(run: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuses to resume unless the `wanted` metadata describes the same run as the `stored`.

    Both hold "config", "data" (the identity of each dataset) and "total_steps".
    """
    old, new = _comparable(stored), _comparable(wanted)
    if "data.validation_path" not in old:  # No best checkpoint depends on it yet.
        new.pop("data.validation_path", None)
    new = {key: value for key, value in new.items() if key in old or key not in _ADDED_KEYS}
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
        if not stored["has_checksums"]:
            path = checkpoints.step_folder(run, stored["step"]) / checkpoints.METADATA
            changes.append(f"(If you changed nothing, {path} is damaged; move that step away.)")
        raise InputError(
            "\n".join([f"{run}: holds a run with other settings:", *changes])
            + "\nUndo the change, or choose another --workdir; --config.init_from starts a new "
            "run from this one's weights."
        )


def _comparable(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings and dataset identities that must not change, by their dotted keys."""
    settings = TrainSettings.of(metadata["config"])  # It fills in keys that are newer than the run.
    ignored = _MAY_CHANGE | {f"data.{key}" for key in settings.data.task_paths}
    values = {k: v for k, v in config.flatten(settings.model_dump()).items() if k not in ignored}
    return json.loads(json.dumps(values | metadata["data"]))  # Tuples become lists, as when stored.


def record_environment(run: Path, step: int, dtype: str) -> None:
    """Adds the software and devices of this start to the run's `environment.json`.

    Args:
        run: The run's folder.
        step: The step from which it starts. Entries from this step on are dropped, since their work
            was lost.
        dtype: The type of the activations.
    """
    starts = [start for start in _recorded_starts(run) if start["step"] < step]
    this_start = {
        "step": step,
        "commit": git_commit(),
        "versions": _versions(),
        "devices": devices.describe(),
        "hosts": jax.process_count(),
        "dtype": dtype,
        "matmul_precision": devices.matmul_precision(),
        "flags": {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")},
    }
    record = {"format": _ENVIRONMENT_FORMAT, "starts": [*starts, this_start]}
    files.write_record(run / ENVIRONMENT_FILE, record)


def _recorded_starts(run: Path) -> list[dict[str, Any]]:
    """Returns the entries of `environment.json`, or none, with a warning, if it is damaged."""
    if not (path := run / ENVIRONMENT_FILE).exists():
        return []
    try:
        stored = files.read_record(path, "the earlier starts' record is lost, and nothing else")
    except DamagedFileError as error:
        _log.warning(str(error))
        return []
    files.check_format(path, stored, _ENVIRONMENT_FORMAT)
    return stored["starts"]


def mend_records(run: Path, values: dict[str, Any]) -> None:
    """Verifies the JSON files of a finished `run`, whose checkpoint has the config `values`."""
    _recorded_starts(run)
    with contextlib.suppress(InputError, FileNotFoundError):
        if files.read_json(run / CONFIG) == values:
            return
    files.write_json(run / CONFIG, values)
    _log.warning(f"{run / CONFIG}: differed from the last checkpoint's, and is written again")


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
        source = json.loads(installed.read_text("direct_url.json") or "{}")  # PEP 610.
        return source.get("vcs_info", {}).get("commit_id")
    return None


def _versions() -> dict[str, str]:
    versions: dict[str, str] = {}
    for installed in importlib.metadata.distributions():
        name = (installed.name or "").lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            versions.setdefault(name, installed.version)
    core = {"croco_jax": croco_jax.__version__, "python": platform.python_version()}
    return core | dict(sorted(versions.items()))
