"""The tasks, each with its examples, model, loss, metrics and visualisation.

`task.py` defines the `Task` protocol, and `TASKS` lists the classes by their `task.name`. A
plug-in adds to it with `register_task`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from croco_jax import plugins
from croco_jax.errors import InputError
from croco_jax.models.compute import Compute
from croco_jax.tasks import heads
from croco_jax.tasks.architecture import Architecture
from croco_jax.tasks.completion import Completion
from croco_jax.tasks.depth import Depth
from croco_jax.tasks.depth_hints.task import DepthHints
from croco_jax.tasks.flow_stereo import Flow, Stereo
from croco_jax.tasks.pointmap.task import Pointmap
from croco_jax.tasks.pose import RelativePose
from croco_jax.tasks.probe import Probe
from croco_jax.tasks.relative_improvement import RelativeImprovement
from croco_jax.tasks.segmentation import Segmentation
from croco_jax.tasks.supervised import Supervised
from croco_jax.tasks.task import Task
from croco_jax.tasks.taskonomy import Taskonomy
from croco_jax.weights.checkpoints import SavedModel

TASKS: dict[str, type[Task]] = {
    "completion": Completion,
    "relative_improvement": RelativeImprovement,
    "flow": Flow,
    "stereo": Stereo,
    "pose": RelativePose,
    "pointmap": Pointmap,
    "depth": Depth,
    "segmentation": Segmentation,
    "taskonomy": Taskonomy,
    "probe": Probe,
    "depth_hints": DepthHints,
}


def register_task(name: str, cls: type[Task]) -> None:
    """Makes a task available to every config whose `task.name` is `name`.

    Args:
        name: A name that no other task has.
        cls: A subclass of `Supervised` or of `Task`, at the top level of a module, from which
            loader processes import it.
    """
    if not (inspect.isclass(cls) and Task in cls.__mro__):
        raise InputError(f"register_task: {cls!r} is no subclass of Supervised or Task")
    if missing := sorted(cls.__abstractmethods__):
        raise InputError(f"register_task: {cls.__name__} does not define {', '.join(missing)}")
    if not hasattr(cls, "Settings") and issubclass(cls, Supervised):
        raise InputError(f"register_task: {cls.__name__} needs `Settings = SupervisedSettings`")
    plugins.register(TASKS, "task", name, cls)


def find(config: Mapping[str, Any]) -> type[Task] | None:
    """Returns the class that a config's `task.name` names, or None if there is none."""
    plugins.load_installed()
    return TASKS.get(config["task"].get("name"))


def task_class(config: Mapping[str, Any]) -> type[Task]:
    """Returns the class that a config's `task.name` names, and refuses an unknown name."""
    if cls := find(config):
        return cls
    name = config["task"].get("name")
    raise InputError(f"task.name={name!r}: must be one of {', '.join(TASKS)}; {plugins.HINT}")


def _head_kind(config: Mapping[str, Any]) -> str | None:
    """Returns `model.head.kind`, unless a task's own `model` section gives it another meaning."""
    head = config["model"].get("head")
    is_ours = isinstance(head, Mapping) and Architecture.describes(config["model"])
    return head["kind"] if is_ours and isinstance(head.get("kind"), str) else None


def plugin_classes(config: Mapping[str, Any]) -> dict[str, type]:
    """Returns the classes that `config` takes from plug-ins, under the keys "task" and "head"."""
    classes = {"task": find(config), "head": heads.HEADS.get(_head_kind(config) or "")}
    return {key: cls for key, cls in classes.items() if cls and not plugins.is_built_in(cls)}


def plugin_labels(config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the plug-ins that `config` needs, as `SavedModel.plugins` records them."""
    return {key: plugins.label(cls) for key, cls in plugin_classes(config).items()}


def missing_plugins(saved: SavedModel) -> str | None:
    """Names the task and the head of `saved` that nothing has registered, or returns None."""
    missing = {}
    if not find(saved.config) and "name" in saved.config["task"]:
        missing["task"] = saved.config["task"]["name"]
    if (kind := _head_kind(saved.config)) and kind not in heads.HEADS:
        missing["head"] = kind
    descriptions = (
        f"the {key} {name!r} of "
        + (f"the plug-in {saved.plugins[key]}" if key in saved.plugins else "a plug-in")
        for key, name in missing.items()
    )
    return " and ".join(descriptions) or None


def require_plugins(saved: SavedModel) -> None:
    """Refuses a model whose task or head nothing has registered."""
    if missing := missing_plugins(saved):
        raise InputError(
            f"needs {missing}. Name it with --plugin=FILE_OR_MODULE, install its package, or "
            "import it before croco_jax.load. Without it, the model still serves as init_from"
        )


def build(config: Mapping[str, Any], compute: Compute) -> Task:
    """Returns the task that the sections `task` and `model` of `config` describe.

    Args:
        config: A run's config, or that of a saved model.
        compute: The type of the activations, and whether to use cuDNN and rematerialisation.
    """
    settings = {key: value for key, value in config["task"].items() if key != "name"}
    return task_class(config)(settings, config["model"], compute)
