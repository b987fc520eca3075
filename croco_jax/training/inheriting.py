"""Reading the model of `init_from`, and the sizes that a config takes from it."""

import contextlib
import functools
import logging
import operator
from collections.abc import Collection
from pathlib import Path
from typing import Any

from croco_jax.config import flatten
from croco_jax.errors import InputError
from croco_jax.tasks.architecture import Architecture
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints, monodepth, official, reading
from croco_jax.weights.saved import Saved

_log = logging.getLogger(__name__)


def _inherit(config: dict[str, Any], theirs: dict[str, Any], explicit: Collection[str]) -> None:
    """Takes the sizes of the stacks that both models have, and the patch if it fits the image.

    What the user has set stays.
    """
    model, before = config["model"], flatten(config["model"])
    model["encoder"], model["mlp_ratio"] = dict(theirs["encoder"]), theirs["mlp_ratio"]
    if model["decoder"] and theirs["decoder"] and theirs["decoder"]["kind"] != "single":
        model["decoder"] = dict(theirs["decoder"])
    if theirs["encoder"].get("family") in (None, "croco"):
        model |= {key: theirs[key] for key in ("positions", "rope_base")}
    with contextlib.suppress(KeyError, TypeError):  # The task will say what is wrong with its size.
        if not any(side % theirs["patch_size"] for side in config["task"]["image_size"]):
            model["patch_size"] = theirs["patch_size"]
    for key in (key for key in before if f"model.{key}" in explicit):
        *sections, leaf = key.split(".")
        functools.reduce(operator.getitem, sections, model)[leaf] = before[key]
    changed = [
        f"model.{k}={v}" for k, v in flatten(model).items() if before.get(k) not in (v, None)
    ]
    if changed:
        _log.info(f"From init_from, since inherit_sizes is True: {', '.join(changed)}")


def _read_resnet(config: dict[str, Any]) -> Saved:
    origin = reading.read_model(config["init_from"])
    if origin.config["model"] != config["model"]:
        theirs = flatten(origin.config["model"]) if monodepth.is_used_by(origin.config) else {}
        flags = " ".join(f"--config.model.{key}={value}" for key, value in theirs.items())
        raise InputError(
            f"init_from={config['init_from']}: needs {flags or 'a ViT (depth_hints/croco_b16)'}"
        )
    return origin._replace(variables=monodepth.with_pose_encoder(origin.variables))


def read_origin(
    config: dict[str, Any], workdir: Path | None, explicit: Collection[str] = ()
) -> Saved | None:
    """The model of `init_from`, whose encoder family `config` takes if it names none.

    With `inherit_sizes`, it takes its sizes too. A run that resumes does not need that model,
    which may be gone.
    """
    if not config["init_from"]:
        return None
    if monodepth.is_used_by(config):
        return None if workdir and checkpoints.latest(workdir) else _read_resnet(config)
    Architecture.checked(config["model"], "model.")
    origin = None
    if latest := workdir and checkpoints.latest(workdir):
        known = checkpoints.read_about(latest)["config"]
    else:
        # The config stands in for the head counts and positions that a file does not state.
        assumed = official.model_kwargs(config["model"])
        # A sine-cosine model would have stored its tables, so a file without them has RoPE.
        assumed["pos_embed"] = f"RoPE{config['model']['rope_base']}"
        origin = reading.read_model(config["init_from"], fallback=assumed)
        known = origin.config
        if monodepth.is_used_by(known):
            raise InputError(f"init_from={config['init_from']}: is a ResNet, and this model a ViT")
    if config.get("inherit_sizes"):
        _inherit(config, known["model"], explicit)
    encoder = config["model"]["encoder"]
    encoder["family"] = encoder.get("family") or known["model"]["encoder"].get("family")
    return origin


def as_trained(settings: TrainSettings) -> TrainSettings:
    """With the sizes that a new run would inherit."""
    config = settings.model_dump()
    if settings.inherit_sizes:
        read_origin(config, None, settings.explicit)
    return TrainSettings.of(config)
