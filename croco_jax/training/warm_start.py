"""Reading the model of `init_from`, and the sizes that a config takes from it.

A new run's first weights: `init_from` and `freeze`.
"""

import collections
import contextlib
import functools
import logging
import operator
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import natsort

from croco_jax import tasks
from croco_jax.config import flatten
from croco_jax.errors import InputError
from croco_jax.tasks.architecture import Architecture
from croco_jax.tasks.task import Variables
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoints, croco, model_files, monodepth
from croco_jax.weights.checkpoints import SavedModel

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


def _read_resnet(config: dict[str, Any]) -> SavedModel:
    origin = model_files.read_model(config["init_from"])
    if origin.config["model"] != config["model"]:
        theirs = flatten(origin.config["model"]) if monodepth.is_resnet(origin.config) else {}
        flags = " ".join(f"--config.model.{key}={value}" for key, value in theirs.items())
        raise InputError(
            f"init_from={config['init_from']}: needs {flags or 'a ViT (depth_hints/croco_b16)'}"
        )
    return origin._replace(variables=monodepth.with_pose_encoder(origin.variables))


def read_pretrained(
    config: dict[str, Any], workdir: Path | None, explicit: Collection[str] = ()
) -> SavedModel | None:
    """The model of `init_from`, whose encoder family `config` takes if it names none.

    With `inherit_sizes`, it takes its sizes too. A run that resumes does not need that model,
    which may be gone.
    """
    if not config["init_from"]:
        return None
    if monodepth.is_resnet(config):
        return None if workdir and checkpoints.latest(workdir) else _read_resnet(config)
    Architecture.checked(config["model"], "model.")
    origin = None
    if latest := workdir and checkpoints.latest(workdir):
        known = checkpoints.read_metadata(latest)["config"]
    else:
        # The config stands in for the head counts and positions that a file does not state.
        assumed = croco.model_kwargs(config["model"])
        # A sine-cosine model would have stored its tables, so a file without them has RoPE.
        assumed["pos_embed"] = f"RoPE{config['model']['rope_base']}"
        origin = model_files.read_model(config["init_from"], fallback=assumed)
        known = origin.config
        if monodepth.is_resnet(known):
            raise InputError(f"init_from={config['init_from']}: is a ResNet, and this model a ViT")
    if config.get("inherit_sizes"):
        _inherit(config, known["model"], explicit)
    encoder = config["model"]["encoder"]
    encoder["family"] = encoder.get("family") or known["model"]["encoder"].get("family")
    return origin


def with_inherited_sizes(settings: TrainSettings) -> TrainSettings:
    """With the sizes that a new run would inherit."""
    config = settings.model_dump()
    if settings.inherit_sizes:
        read_pretrained(config, None, settings.explicit)
    return TrainSettings.of(config)


def _usable(origin: SavedModel, config: dict[str, Any]) -> Variables:
    """Without a head whose outputs would mean something else here, even if it fits."""
    if not (origin.config["model"].get("head") and config["model"].get("head")):
        return origin.variables
    theirs, ours = (tasks.build(c, tasks.Compute()).head_meaning() for c in (origin.config, config))
    if theirs == ours:
        return origin.variables
    _log.info("The head of init_from is for another task, unit, size or classes, and is left out")
    return {
        collection: {part: tree for part, tree in parts.items() if part != "head"}
        for collection, parts in origin.variables.items()
    }


def _meaning(model: dict[str, Any], stack: str) -> dict[str, Any]:
    """The settings that change what a stack's weights compute, without changing their shapes."""
    meaning = {f"{stack}.heads": model[stack]["heads"]}
    if stack == "encoder":
        meaning["encoder.family"] = model["encoder"].get("family") or "croco"
    if meaning.get("encoder.family", "croco") == "croco":
        meaning["positions"] = model["positions"]
        meaning |= {"rope_base": model["rope_base"]} if model["positions"] == "rope" else {}
    return meaning


def _summary(names: Sequence[str], among: Sequence[str]) -> str:
    """Names a whole part ("encoder") where it can, else its pieces ("decoder/block_8")."""
    wholes = collections.Counter(name.split("/")[1] for name in among)
    counts = collections.Counter(name.split("/")[1] for name in names)
    pieces = (name.split("/")[1:3] for name in names)
    labels = {path[0] if counts[path[0]] == wholes[path[0]] else "/".join(path) for path in pieces}
    return ", ".join(natsort.natsorted(labels)) or "nothing"


def _report(name: str, done: model_files.Transfer, unplaced: Sequence[str]) -> None:
    taken = done.loaded + done.resized
    unused = [_summary(done.unused, taken + done.unused)] * bool(done.unused)
    unused += sorted({tensor.split(".")[0] for tensor in unplaced})
    _log.info(
        f"init_from={name}\n"
        f"  loaded:   {_summary(taken, taken + done.new)} ({len(taken)} arrays)\n"
        f"  resized:  {_summary(done.resized, taken + done.new)}\n"
        f"  left new: {_summary(done.new, taken + done.new)}\n"
        f"  not used: {', '.join(unused) or 'nothing'}"
    )


def _require_same_meaning(
    name: str, done: model_files.Transfer, theirs: dict[str, Any], ours: dict[str, Any]
) -> None:
    stacks = [
        s
        for s in ("encoder", "decoder")
        if f"params/{s}/block_0/attention/qkv/kernel" in done.loaded
    ]
    if not stacks:
        sizes = " ".join(
            f"--config.model.encoder.{k}={theirs['encoder'][k]}"
            for k in ("width", "depth", "heads")
        )
        raise InputError(
            f"init_from={name}: none of its weights fit this model; its encoder needs {sizes}"
        )
    flags = {
        f"--config.model.{key}={value}"
        for stack in stacks
        for key, value in _meaning(theirs, stack).items()
        if _meaning(ours, stack).get(key, value) != value
    }
    if flags:
        raise InputError(
            f"init_from={name}: its weights have the right shapes, but would compute something "
            f"else in this model; they need {' '.join(sorted(flags))}"
        )


def warm_start(
    origin: SavedModel | None, fresh: Variables, config: dict[str, Any], frozen: Sequence[str]
) -> Variables:
    parts = set(fresh["params"])
    if frozen and not set(frozen) < parts:
        raise InputError(
            f"freeze={config['freeze']}: name some, not all, of {', '.join(sorted(parts))}"
        )
    if origin is None:
        if frozen:
            raise InputError(f"freeze={config['freeze']}: needs init_from, or it would stay random")
        return fresh

    name, done = config["init_from"], model_files.transfer(fresh, _usable(origin, config))
    if not monodepth.is_resnet(config):
        _require_same_meaning(name, done, origin.config["model"], config["model"])
    if untrained := [n for n in done.new if n.split("/")[1] in frozen and n.startswith("params/")]:
        raise InputError(
            f"freeze={config['freeze']}: {name} has no weights for "
            f"{_summary(untrained, done.loaded + done.new)}, which would stay random"
        )
    _report(name, done, origin.unplaced)
    return done.variables
