"""Starting one model from the weights of another."""

import collections
import logging
from typing import Any

from flax import traverse_util

from croco_jax.errors import InputError

_log = logging.getLogger(__name__)


def _summary(names: list[str]) -> str:
    """Such as "encoder (52), head (2)"."""
    counts = collections.Counter(name.split("/")[1] for name in names)
    return ", ".join(f"{part} ({count})" for part, count in counts.items()) or "nothing"


def transfer(fresh: dict[str, Any], given: dict[str, Any], origin: str) -> dict[str, Any]:
    """`fresh` variables, with each array replaced by the given one of its name and shape."""
    ours, theirs = (traverse_util.flatten_dict(tree, sep="/") for tree in (fresh, given))
    fitting = {n: theirs[n] for n in ours if n in theirs and theirs[n].shape == ours[n].shape}
    if not any(array.ndim > 1 for array in fitting.values()):
        raise InputError(f"init_from={origin}: none of its weights fit this model")
    _log.info(
        f"From {origin}: loaded {_summary(list(fitting))}; "
        f"left new {_summary([name for name in ours if name not in fitting])}; "
        f"not used {_summary([name for name in theirs if name not in fitting])}"
    )
    return traverse_util.unflatten_dict(ours | fitting, sep="/")
