"""Scoring and picturing a model on fixed examples.

Keeping what a model has trained on apart from what it is validated and scored on.
"""

import contextlib
import functools
import logging
import math
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from croco_jax.data import image_ids, pipeline, splits
from croco_jax.data.splits import DatasetSplit
from croco_jax.errors import InputError
from croco_jax.formats.images import Image
from croco_jax.metrics import pooling
from croco_jax.tasks.task import Batch, EvaluationTask, InferenceTask, Predict, Task, Variables
from croco_jax.training import sharding
from croco_jax.training.settings import AUTO, DataSettings
from croco_jax.utils import messages
from croco_jax.weights.checkpoints import SavedModel

_log = logging.getLogger(__name__)

_PICTURED = 8


class _Shares:
    """This host's part of the batches that hold each example once, or `limit` of them."""

    def __init__(
        self,
        task: EvaluationTask,
        datasets: Sequence[pipeline.Dataset],
        mesh: Mesh,
        batch_size: int,
        limit: int | None,
    ):
        total, size = sum(map(len, datasets)), math.ceil(batch_size / mesh.size) * mesh.size
        count = min(total, limit or total)
        self._starts, self._rows = range(0, count, size), sharding.local_rows(mesh, size)
        self._read = functools.partial(
            pipeline.evaluation_batch, datasets, task.evaluation_example, count
        )

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Generator[pipeline.Example, None, None]:
        return (self._read(start + self._rows) for start in self._starts)


class Evaluator:
    """Counts every example once, whatever the batch size and the number of devices and hosts."""

    def __init__(self, task: EvaluationTask, mesh: Mesh, batch_size: int, limit: int | None = None):
        def rows(variables: Variables, batch: Batch) -> tuple[Any, jax.Array]:
            with sharding.shard_activations(mesh):
                return task.example_metrics(variables, batch), batch["real"]

        self._task, self._mesh, self._sizes = task, mesh, (batch_size, limit)
        self._rows = jax.jit(rows, out_shardings=sharding.replicated(mesh))

    def __call__(
        self,
        variables: Variables,
        datasets: Sequence[pipeline.Dataset],
        on_batch: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        shares, results = _Shares(self._task, datasets, self._mesh, *self._sizes), []
        with contextlib.closing(sharding.prefetch_to_device(iter(shares), self._mesh)) as batches:
            for batch in messages.progress_bar(
                "evaluate", "batch", iterable=batches, total=len(shares), leave=False, delay=3
            ):
                results.append(self._rows(variables, batch))
                results[-2:-1] = jax.device_get(results[-2:-1])  # While the last one runs.
                on_batch()
        rows, real = pooling.joined(jax.device_get(results))
        return self._task.aggregate_metrics(jax.tree.map(lambda array: array[real], rows))


def predictor(task: InferenceTask, variables: Variables, mesh: Mesh, batch_size: int) -> Predict:
    """Spreads a batch that every host has over all devices, `batch_size` at a time."""
    predict = jax.jit(task.forward, out_shardings=sharding.replicated(mesh))

    def run(batch: pipeline.Example) -> pipeline.Example:
        count, results = len(batch["first"]), []
        size = math.ceil(min(count, batch_size) / mesh.size) * mesh.size
        for start in range(0, count, size):
            rows = np.minimum(start + sharding.local_rows(mesh, size), count - 1)
            share = {name: array[rows] for name, array in batch.items()}
            results.append(predict(variables, sharding.to_devices(share, mesh)))
        return {
            name: array[:count] for name, array in pooling.joined(jax.device_get(results)).items()
        }

    return run


class Visualizer:
    """Predicts the same few examples each time, so that sheets can be compared."""

    def __init__(self, task: Task, datasets: Sequence[pipeline.Dataset], mesh: Mesh):
        def predict(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
            with sharding.shard_activations(mesh):
                return first_rows(task.forward(variables, batch))

        def first_rows(arrays: Any) -> Any:
            return jax.tree.map(lambda array: array[:_PICTURED], arrays)

        on_every_host = functools.partial(jax.jit, out_shardings=sharding.replicated(mesh))
        [share] = _Shares(task, datasets, mesh, _PICTURED, _PICTURED)
        self._task, self._predict = task, on_every_host(predict)
        self._batch = sharding.to_devices(share, mesh)
        self._pictured = jax.device_get(on_every_host(first_rows)(self._batch))

    def outputs(self, variables: Variables) -> pipeline.Example:
        return jax.device_get(self._predict(variables, self._batch))

    def picture(self, outputs: pipeline.Example) -> Image:
        real = self._pictured["real"]
        return self._task.picture(*jax.tree.map(lambda x: x[real], (self._pictured, outputs)))


VALIDATION_KEY = "data.validation_path"
# Published splits have a few duplicates between them; ImageNet's do.
_DUPLICATES = 0.01


def _fingerprint_id(fingerprint: str) -> int:
    return image_ids.name_id("dataset", fingerprint)


def dataset_image_ids(dataset: pipeline.Dataset) -> set[int]:
    """A dataset of a user's own kind may tell no more than its fingerprint."""
    own = dataset.image_ids() if isinstance(dataset, DatasetSplit) else set()
    return own | {_fingerprint_id(dataset.fingerprint)}


def split_names(datasets: Sequence[pipeline.Dataset]) -> str:
    names = (d.split if isinstance(d, DatasetSplit) else splits.ALL for d in datasets)
    return ",".join(dict.fromkeys(names))


def _overlaps(dataset: pipeline.Dataset, trained: set[int], same_source: bool) -> bool:
    ids = dataset_image_ids(dataset)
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
    settings: DataSettings, task: Task, training: pipeline.Mixture, trained: set[int], lenient: bool
) -> Validation | None:
    """Opens `data.validation_path`, and refuses it if it has images among the `trained` ids.

    A `lenient` run, which began before that was refused, goes on without validation instead.
    """
    opener, automatic = settings.opener(task, splits.VALIDATION), settings.validation_path == AUTO
    sources = [
        splits.parse_path(path) for path, _ in pipeline.split_paths(settings.path, "data.path")
    ]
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
        paths = [path for path, _ in pipeline.split_paths(settings.validation_path, VALIDATION_KEY)]
        data = pipeline.Mixture.open(settings.validation_path, opener, VALIDATION_KEY)
    if not settings.validation_path or not data.datasets:
        return None
    unnamed_test = False
    for path, dataset in zip(paths, data.datasets, strict=True):
        (folder, named), split = splits.parse_path(path), split_names([dataset])
        if _overlaps(dataset, trained, (folder, None) in sources):
            problem = (
                f"{VALIDATION_KEY}: the split '{split}' of {folder} has images that "
                "data.path trains on"
            )
            if lenient:
                _log.warning(f"{problem}, so this run continues without validation")
                return None
            raise InputError(
                f"{problem}. Hold some out, as `pairs --hold_out_frames=0.1` does, name other "
                f"data, or train without validation: --config.{VALIDATION_KEY}=None"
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


def describe_split(saved: SavedModel, datasets: Sequence[pipeline.Dataset]) -> dict[str, Any]:
    """Returns a result's "split", and "trained_on", which is None where the model cannot tell."""
    trained_on = None
    if saved.trained_on is not None:
        source = saved.config.get("data", {}).get("path", "")
        trained_on = any_seen(datasets, image_ids.decode(saved.trained_on), source)
    elif {d.fingerprint for d in datasets} & set(re.findall(r"\w+", saved.training_data)):
        trained_on = True
    return {"split": split_names(datasets), "trained_on": trained_on}
