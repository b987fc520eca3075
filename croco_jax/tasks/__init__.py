"""The tasks, each with its examples, model, loss, metrics and visualisation.

`task.py` defines the `Task` protocol, and `TASKS` lists the classes by their `task.name`.
"""

from collections.abc import Mapping
from typing import Any

from croco_jax.errors import InputError
from croco_jax.models.compute import Compute
from croco_jax.tasks.completion import Completion
from croco_jax.tasks.depth import Depth
from croco_jax.tasks.depth_hints.task import DepthHints
from croco_jax.tasks.flow_stereo import Flow, Stereo
from croco_jax.tasks.pose import RelativePose
from croco_jax.tasks.probe import Probe
from croco_jax.tasks.relative_improvement import RelativeImprovement
from croco_jax.tasks.segmentation import Segmentation
from croco_jax.tasks.task import Task
from croco_jax.tasks.taskonomy import Taskonomy

TASKS: dict[str, type[Task]] = {
    "completion": Completion,
    "relative_improvement": RelativeImprovement,
    "flow": Flow,
    "stereo": Stereo,
    "pose": RelativePose,
    "depth": Depth,
    "segmentation": Segmentation,
    "taskonomy": Taskonomy,
    "probe": Probe,
    "depth_hints": DepthHints,
}


def task_class(config: Mapping[str, Any]) -> type[Task]:
    """Returns the class that a config's `task.name` names."""
    name = config["task"].get("name")
    if name not in TASKS:
        raise InputError(f"task.name={name!r}: must be one of {', '.join(TASKS)}")
    return TASKS[name]


def build(config: Mapping[str, Any], compute: Compute) -> Task:
    """Returns the task that the sections `task` and `model` of `config` describe.

    Args:
        config: A run's config, or that of a saved model.
        compute: The type of the activations, and whether to use cuDNN and rematerialisation.
    """
    settings = {key: value for key, value in config["task"].items() if key != "name"}
    return task_class(config)(settings, config["model"], compute)
