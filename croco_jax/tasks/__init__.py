"""One file a task: its examples, model, loss, metrics and picture."""

from collections.abc import Callable, Mapping
from typing import Any

from croco_jax.errors import InputError
from croco_jax.models.compute import Compute
from croco_jax.tasks.completion import Completion
from croco_jax.tasks.depth import Depth
from croco_jax.tasks.depth_hints.task import DepthHints
from croco_jax.tasks.flow_stereo import Flow, Stereo
from croco_jax.tasks.pose import Pose
from croco_jax.tasks.probe import Probe
from croco_jax.tasks.relative_improvement import RelativeImprovement
from croco_jax.tasks.segmentation import Segmentation
from croco_jax.tasks.task import Task
from croco_jax.tasks.taskonomy import Taskonomy

TASKS: dict[str, Callable[[Mapping[str, Any], Mapping[str, Any], Compute], Task]] = {
    "completion": Completion,
    "relative_improvement": RelativeImprovement,
    "flow": Flow,
    "stereo": Stereo,
    "pose": Pose,
    "depth": Depth,
    "segmentation": Segmentation,
    "taskonomy": Taskonomy,
    "probe": Probe,
    "depth_hints": DepthHints,
}


def build(config: Mapping[str, Any], compute: Compute) -> Task:
    """The task that a config's `task` and `model` sections describe."""
    settings = dict(config["task"])
    name = settings.pop("name", None)
    if name not in TASKS:
        raise InputError(f"task.name={name!r}: must be one of {', '.join(TASKS)}")
    return TASKS[name](settings, config["model"], compute)
