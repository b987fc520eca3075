"""Reading a MODEL for use, which needs every one of its weights to be in place."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from croco_jax import config, tasks
from croco_jax.errors import InputError
from croco_jax.models.encoder import Encoder
from croco_jax.tasks.architecture import Architecture
from croco_jax.tasks.compute import Compute
from croco_jax.tasks.depth_hints import DepthHints
from croco_jax.tasks.task import Task
from croco_jax.weights import monodepth, official, reading, transfer
from croco_jax.weights.saved import Saved


class EncoderAlone(nn.Module):
    """Gives an encoder the place in the variables that it has in every other model."""

    encoder: Encoder

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.encoder(images)


class Opened(NamedTuple):
    saved: Saved
    module: Any  # With an `encoder`, and maybe a `decoder`.
    task: Task | None  # None for an encoder alone.


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _build(saved: Saved, compute: Compute) -> tuple[Opened, Any]:
    key = jax.random.key(0)
    if "name" in saved.config["task"]:
        task = tasks.build(saved.config, compute)
        if isinstance(task, DepthHints):
            task.training_footage = saved.config.get("data", {}).get("path", "")
        return Opened(saved, task.module, task), jax.eval_shape(task.init, key)
    if monodepth.is_used_by(saved.config):
        raise InputError("is a ResNet alone, which serves only as init_from for depth_hints")
    architecture = Architecture.checked(saved.config["model"], "model.")
    module = EncoderAlone(architecture.make_encoder(official.grid_of(saved.config), compute))
    patch = jnp.zeros((1, architecture.patch_size, architecture.patch_size, 3))
    return Opened(saved, module, None), jax.eval_shape(module.init, key, patch)


def _overridden(saved: Saved, overrides: Sequence[str], scoring: bool) -> Saved:
    if "name" not in saved.config["task"]:
        if not overrides:
            return saved
        raise InputError("is an encoder alone, which has no task to override")
    built = tasks.build(saved.config, Compute())
    settings = built.settings.model_dump() | (getattr(built, "published", {}) if scoring else {})
    task = config.overridden({"task": settings}, overrides)["task"]
    return saved._replace(config=saved.config | {"task": saved.config["task"] | task})


def open_model(
    model: str | Path,
    given: Mapping[str, Any],
    compute: Compute,
    overrides: Sequence[str] = (),
    scoring: bool = False,
) -> Opened:
    """`overrides` are words like `--config.task.KEY=VALUE`.

    For `scoring`, they start from the settings of the task's published protocol.
    """
    saved = reading.read_model(model, given)
    if saved.unplaced:
        raise InputError(
            f"{model}: is of another model: CroCo has no {_some(list(saved.unplaced))}. "
            "--config.init_from can still train from the parts that fit"
        )
    try:
        saved = _overridden(saved, overrides, scoring) if overrides or scoring else saved
        opened, shapes = _build(saved, compute)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error
    if wrong := transfer.misfits(saved.variables, shapes):
        details = [
            f"{name} ({found or 'missing'}, should be {wanted or 'absent'})"
            for name, (found, wanted) in wrong.items()
        ]
        raise InputError(f"{model}: its weights do not fit its architecture: {_some(details)}")
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(saved.variables)):
        raise InputError(f"{model}: some of its weights are not finite")
    return opened
