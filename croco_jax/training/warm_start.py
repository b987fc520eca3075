"""The warm start of a new run from the pre-trained weights that `init_from` names.

`read_pretrained` runs before the task is built, because the config may take sizes from the
pre-trained model. `warm_start` then copies the weights that fit, and checks `freeze`. The task
supplies the steps that depend on its kind of model (`tasks/pretrained.py`).
"""

import collections
import logging
from collections.abc import Collection, Sequence
from typing import Any

import natsort

from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.tasks.pretrained import WarmStartRules
from croco_jax.tasks.task import Variables
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import model_files
from croco_jax.weights.checkpoints import SavedModel

_log = logging.getLogger(__name__)

_HEADS = ("head", "second_head")  # The parts that `model.head` describes.


def read_pretrained(
    config: dict[str, Any], stored: dict[str, Any] | None, explicit: Collection[str] = ()
) -> SavedModel | None:
    """Reads the model of `init_from`, and adapts `config` to it in place.

    Args:
        config: The run's config.
        stored: The config in the run's checkpoints, if it has any. A run that resumes is adapted
            to that instead, since the pre-trained model may be gone.
        explicit: The dotted keys that the user has set, which keep their values.

    Returns:
        The pre-trained model, or None if `init_from` is empty or the run resumes.
    """
    if not config["init_from"]:
        return None
    rules = _rules(config)
    if stored:
        rules.adapt_config(config, stored, explicit)
        return None
    pretrained = rules.read(config)
    rules.adapt_config(config, pretrained.config, explicit)
    return pretrained


def with_inherited_sizes(settings: TrainSettings) -> TrainSettings:
    """Returns `settings` with the model sizes that a new run would take from `init_from`."""
    config = settings.model_dump()
    if settings.inherit_sizes:
        read_pretrained(config, None, settings.explicit)
    return TrainSettings.of(config)


def warm_start(
    pretrained: SavedModel | None, fresh: Variables, config: dict[str, Any], frozen: Sequence[str]
) -> Variables:
    """Returns a new run's variables, with pre-trained weights wherever they fit.

    Args:
        pretrained: The result of `read_pretrained`. None trains from scratch.
        fresh: The randomly initialised variables, or only their shapes.
        config: The run's config, after `read_pretrained` has adapted it.
        frozen: The top-level parts of the model that will not be trained, such as "encoder".

    Raises:
        InputError: If the weights do not suit the model, or a frozen part would stay random.
    """
    parts = set(fresh["params"])
    if frozen and not set(frozen) < parts:
        raise InputError(
            f"freeze={config['freeze']}: name some, not all, of {', '.join(sorted(parts))}"
        )
    if pretrained is None:
        if frozen:
            raise InputError(f"freeze={config['freeze']}: needs init_from, or it would stay random")
        return fresh

    transfer = model_files.transfer(fresh, _without_incompatible_head(pretrained, config))
    _rules(config).check_transfer(config, pretrained.config, transfer.loaded)
    untrained = [n for n in transfer.new if n.startswith("params/") and n.split("/")[1] in frozen]
    if untrained:
        raise InputError(
            f"freeze={config['freeze']}: {config['init_from']} has no weights for "
            f"{_name_parts(untrained, transfer.loaded + transfer.new)}, which would stay random"
        )
    _log_transfer(config["init_from"], transfer, pretrained.unplaced)
    return transfer.variables


def _rules(config: dict[str, Any]) -> WarmStartRules:
    return tasks.task_class(config).warm_start_rules(config["model"])


def _without_incompatible_head(pretrained: SavedModel, config: dict[str, Any]) -> Variables:
    """Returns the pre-trained variables, without a head whose signature differs from the task's."""
    if not (pretrained.config["model"].get("head") and config["model"].get("head")):
        return pretrained.variables
    if missing := tasks.missing_plugins(pretrained):
        reason = f"needs {missing}"
    else:
        source, target = (tasks.build(c, tasks.Compute()) for c in (pretrained.config, config))
        if source.head_signature() == target.head_signature():
            return pretrained.variables
        reason = "is for another task, unit, size or classes"
    _log.info(f"The head of init_from {reason}, and is left out")
    return {
        collection: {part: tree for part, tree in parts.items() if part not in _HEADS}
        for collection, parts in pretrained.variables.items()
    }


def _name_parts(names: Sequence[str], among: Sequence[str]) -> str:
    """Names arrays by whole parts ("encoder") where it can, else by layers ("decoder/block_8")."""
    totals = collections.Counter(name.split("/")[1] for name in among)
    counts = collections.Counter(name.split("/")[1] for name in names)
    paths = (name.split("/")[1:3] for name in names)
    labels = {path[0] if counts[path[0]] == totals[path[0]] else "/".join(path) for path in paths}
    return ", ".join(natsort.natsorted(labels)) or "nothing"


def _log_transfer(name: str, transfer: model_files.Transfer, unplaced: Sequence[str]) -> None:
    taken = transfer.loaded + transfer.resized
    unused = [_name_parts(transfer.unused, taken + transfer.unused)] if transfer.unused else []
    unused += sorted({tensor.split(".")[0] for tensor in unplaced})
    _log.info(
        f"init_from={name}\n"
        f"  loaded:   {_name_parts(taken, taken + transfer.new)} ({len(taken)} arrays)\n"
        f"  resized:  {_name_parts(transfer.resized, taken + transfer.new)}\n"
        f"  left new: {_name_parts(transfer.new, taken + transfer.new)}\n"
        f"  not used: {', '.join(unused) or 'nothing'}"
    )
