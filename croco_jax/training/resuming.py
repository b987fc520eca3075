"""Deciding whether a command continues the run that is in its folder."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from croco_jax import config
from croco_jax.errors import InputError
from croco_jax.training.settings import AUTO, TrainSettings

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
    "data.hints",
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
    whole = TrainSettings.of(about["config"]).model_dump()  # With keys that are newer than the run.
    values = {k: v for k, v in config.flatten(whole).items() if k not in _FREE}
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
