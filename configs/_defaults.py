"""The settings that a training config may leave out, which flags can override all the same.

They are read from the classes that check a config, so a new setting or task needs no entry here.
"""

from collections.abc import Mapping
from typing import Any

from croco_jax import tasks
from croco_jax.tasks.architecture import Architecture
from croco_jax.training.settings import TrainSettings


def get_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the default of every setting that applies to `config`, in nested sections."""
    defaults = TrainSettings.defaults(config)
    task = tasks.task_class(config)
    if settings := getattr(task, "Settings", None):
        defaults["task"] = settings.defaults(config["task"])
    if "resnet" in config["model"]:
        del defaults["inherit_sizes"]  # It copies the sizes of a ViT.
    elif Architecture.describes(config["model"]):
        defaults["model"] = Architecture.defaults(config["model"])
    return defaults
