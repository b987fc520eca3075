"""Keeping what a model has trained on apart from what it is validated and scored on."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from croco_jax.data import image_ids, pipeline, splits
from croco_jax.data.splits import DatasetSplit
from croco_jax.errors import InputError
from croco_jax.training.settings import AUTO, DataSettings
from croco_jax.weights.saved import Saved

_log = logging.getLogger(__name__)

KEY = "data.validation_path"
# Published splits have a few duplicates between them; ImageNet's do.
_DUPLICATES = 0.01


def _fingerprint_id(fingerprint: str) -> int:
    return image_ids.of_name("dataset", fingerprint)


def ids_of(dataset: pipeline.Dataset) -> set[int]:
    """A dataset of a user's own kind may tell no more than its fingerprint."""
    own = dataset.image_ids() if isinstance(dataset, DatasetSplit) else set()
    return own | {_fingerprint_id(dataset.fingerprint)}


def split_names(datasets: Sequence[pipeline.Dataset]) -> str:
    names = (d.split if isinstance(d, DatasetSplit) else splits.ALL for d in datasets)
    return ",".join(dict.fromkeys(names))


def _overlaps(dataset: pipeline.Dataset, trained: set[int], same_source: bool) -> bool:
    ids = ids_of(dataset)
    is_own_split = same_source and split_names([dataset]) in (splits.VALIDATION, splits.TEST)
    return len(ids & trained) > (_DUPLICATES * len(ids) if is_own_split else 0)


class Validation(NamedTuple):
    """The held-out data of a run.

    Attributes:
        chooses_best: False for a test split that the user has not named.
    """

    data: pipeline.Mixture
    chooses_best: bool = True


def open_validation(
    settings: DataSettings, task: Any, training: pipeline.Mixture, trained: set[int], lenient: bool
) -> Validation | None:
    """Opens `data.validation_path`, and refuses it if it has images among the `trained` ids.

    A `lenient` run, which began before that was refused, goes on without validation instead.
    """
    opener, automatic = settings.opener(task, splits.VALIDATION), settings.validation_path == AUTO
    sources = [splits.of_path(path) for path, _ in pipeline.split_paths(settings.path, "data.path")]
    if automatic:
        having = {
            path: named
            for (path, named), dataset in zip(sources, training.datasets, strict=True)
            if isinstance(dataset, DatasetSplit) and dataset.has_validation
        }
        opened = {path: opener(path) for path in having}
        # A run on DIR@all has chosen to train on the validation split too.
        datasets = [
            d for p, d in opened.items() if not (having[p] and _overlaps(d, trained, False))
        ]
        paths = [path for path, dataset in opened.items() if dataset in datasets]
        data = pipeline.Mixture(datasets, None, training.in_bucket)
    elif settings.validation_path:
        paths = [path for path, _ in pipeline.split_paths(settings.validation_path, KEY)]
        data = pipeline.Mixture.open(settings.validation_path, opener, KEY)
    if not settings.validation_path or not data.datasets:
        return None
    unnamed_test = False
    for path, dataset in zip(paths, data.datasets, strict=True):
        (folder, named), split = splits.of_path(path), split_names([dataset])
        if _overlaps(dataset, trained, (folder, None) in sources):
            problem = f"{KEY}: the split '{split}' of {folder} has images that data.path trains on"
            if lenient:
                _log.warning(f"{problem}, so this run continues without validation")
                return None
            raise InputError(
                f"{problem}. Hold some out, as `pairs --hold_out_frames=0.1` does, name other "
                f"data, or train without validation: --config.{KEY}=None"
            )
        if split == splits.TEST and not named:
            unnamed_test = True
            _log.info(
                f"{folder}: has no validation split. Its test split is scored, but chooses the "
                f"best checkpoint only if you name it, as {folder}@test"
            )
    return Validation(data, chooses_best=not unnamed_test)


def any_seen(datasets: Sequence[pipeline.Dataset], ids: set[int], source: str = "") -> bool:
    """Tells whether a model that trained on `ids`, of the dataset `source`, has seen these."""
    seen = bool(ids) and any(
        _overlaps(d, ids, getattr(d, "path", None) == source) for d in datasets
    )
    if seen:
        _log.warning("The model was trained on images of this data, so its score is not held out")
    return seen


def describe(saved: Saved, datasets: Sequence[pipeline.Dataset]) -> dict[str, Any]:
    """Returns a result's "split", and "trained_on", which is None where the model cannot tell."""
    trained_on = None
    if saved.trained_on is not None:
        source = saved.config.get("data", {}).get("path", "")
        trained_on = any_seen(datasets, image_ids.decode(saved.trained_on), source)
    elif {d.fingerprint for d in datasets} & set(re.findall(r"\w+", saved.training_data)):
        trained_on = True
    return {"split": split_names(datasets), "trained_on": trained_on}
