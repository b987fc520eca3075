"""Evaluation of a model on held-out data, and the checks that the data really is held out.

`Evaluator` computes a task's metrics, and `Visualizer` draws its sample images. Datasets are
compared by the ids of their images, so an overlap is found even in a renamed or packed copy.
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

VALIDATION_KEY = "data.validation_path"
_VISUALIZED_EXAMPLES = 8
# The fraction of a source's own held-out split that may also be in its training split. Published
# splits have a few duplicates between them; ImageNet's do.
_MAX_DUPLICATES = 0.01


class Evaluator:
    """Computes a task's metrics. Each example counts once, on any number of devices and hosts.

    Args:
        task: Defines the examples and the metrics.
        mesh: The device mesh.
        batch_size: The global batch size, which is rounded up to a multiple of the device count.
        limit: The most examples to score. By default all are scored.
        strict: Whether an unreadable image or a damaged record is an error. If not, a few such
            examples are left out with a warning, so that they do not end a training run.
    """

    def __init__(
        self,
        task: EvaluationTask,
        mesh: Mesh,
        batch_size: int,
        limit: int | None = None,
        strict: bool = True,
    ):
        def example_metrics(variables: Variables, batch: Batch) -> tuple[Any, jax.Array]:
            with sharding.shard_activations(mesh):
                return task.example_metrics(variables, batch), batch["real"]

        self._task, self._mesh, self._options = task, mesh, (batch_size, limit, strict)
        self._example_metrics = jax.jit(example_metrics, out_shardings=sharding.replicated(mesh))

    def __call__(
        self,
        variables: Variables,
        datasets: Sequence[pipeline.Dataset],
        on_batch: Callable[[], None] = lambda: None,
    ) -> dict[str, float]:
        """Returns the metrics of `variables` on `datasets`. `on_batch` runs after each batch."""
        local_batches, results = _LocalBatches(self._task, datasets, self._mesh, *self._options), []
        with contextlib.closing(
            sharding.prefetch_to_device(iter(local_batches), self._mesh)
        ) as batches:
            for batch in messages.progress_bar(
                "evaluate",
                "batch",
                iterable=batches,
                total=len(local_batches),
                leave=False,
                delay=3,
            ):
                results.append(self._example_metrics(variables, batch))
                results[-2:-1] = jax.device_get(results[-2:-1])  # While the last one runs.
                on_batch()
        rows, real = pooling.joined(jax.device_get(results))
        count = local_batches.count
        if (lost := count - int(real.sum())) > pipeline.max_unreadable(count):
            raise InputError(
                f"{VALIDATION_KEY}: {lost} of its {count} scored examples cannot be read; mend the "
                "files that the warnings name"
            )
        return self._task.aggregate_metrics(jax.tree.map(lambda array: array[real], rows))


def predictor(task: InferenceTask, variables: Variables, mesh: Mesh, batch_size: int) -> Predict:
    """Returns the task's `forward` as a function of a NumPy batch that every host has whole.

    Args:
        task: Defines `forward`.
        variables: The model's collections, on the devices.
        mesh: The device mesh, over which each batch is spread.
        batch_size: About how many examples run at a time.
    """
    predict = jax.jit(task.forward, out_shardings=sharding.replicated(mesh))

    def run(batch: pipeline.Example) -> pipeline.Example:
        count, results = len(batch["first"]), []
        size = math.ceil(min(count, batch_size) / mesh.size) * mesh.size
        for start in range(0, count, size):
            rows = np.minimum(start + sharding.local_rows(mesh, size), count - 1)
            local_batch = {name: array[rows] for name, array in batch.items()}
            results.append(predict(variables, sharding.to_devices(local_batch, mesh)))
        return {
            name: array[:count] for name, array in pooling.joined(jax.device_get(results)).items()
        }

    return run


class Visualizer:
    """Draws the same few examples of `datasets` each time, so that steps can be compared."""

    def __init__(self, task: Task, datasets: Sequence[pipeline.Dataset], mesh: Mesh):
        def predict(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
            with sharding.shard_activations(mesh):
                return first_rows(task.forward(variables, batch))

        def first_rows(arrays: Any) -> Any:
            return jax.tree.map(lambda array: array[:_VISUALIZED_EXAMPLES], arrays)

        on_every_host = functools.partial(jax.jit, out_shardings=sharding.replicated(mesh))
        [local_batch] = _LocalBatches(
            task, datasets, mesh, _VISUALIZED_EXAMPLES, _VISUALIZED_EXAMPLES, strict=False
        )
        self._task, self._predict = task, on_every_host(predict)
        self._batch = sharding.to_devices(local_batch, mesh)
        self._examples = jax.device_get(on_every_host(first_rows)(self._batch))

    def outputs(self, variables: Variables) -> pipeline.Example:
        """Returns the outputs of the model with `variables` for the examples, on the host."""
        return jax.device_get(self._predict(variables, self._batch))

    def visualize(self, outputs: pipeline.Example) -> Image:
        """Returns the task's visualisation of the examples and their `outputs`."""
        real = self._examples["real"]
        return self._task.picture(*jax.tree.map(lambda x: x[real], (self._examples, outputs)))


class _LocalBatches:
    """This host's part of the batches that hold each example once, or `limit` of the examples.

    The last batch is padded, and its key "real" marks the rows that are not padding. Unless
    `strict`, an unreadable example becomes padding too.
    """

    def __init__(
        self,
        task: EvaluationTask,
        datasets: Sequence[pipeline.Dataset],
        mesh: Mesh,
        batch_size: int,
        limit: int | None,
        strict: bool,
    ):
        total, size = sum(map(len, datasets)), math.ceil(batch_size / mesh.size) * mesh.size
        self.count = count = min(total, limit or total)
        self._starts, self._rows = range(0, count, size), sharding.local_rows(mesh, size)
        self._read = functools.partial(
            pipeline.evaluation_batch, datasets, task.evaluation_example, count, strict=strict
        )

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Generator[pipeline.Example, None, None]:
        return (self._read(start + self._rows) for start in self._starts)


class Validation(NamedTuple):
    """The held-out data of a run.

    Attributes:
        data: The datasets.
        chooses_best: Whether their loss may choose the best checkpoint. It is False for a test
            split that the user has not named.
    """

    data: pipeline.Mixture
    chooses_best: bool = True


def open_validation(
    settings: DataSettings, task: Task, training: pipeline.Mixture, trained: set[int], lenient: bool
) -> Validation | None:
    """Opens `data.validation_path`, and refuses it if it overlaps the training data.

    Args:
        settings: The config's `data` section.
        task: Opens the datasets.
        training: The datasets of `data.path`.
        trained: Their image ids.
        lenient: Whether to go on without validation instead of refusing. That is for a run that
            began with release 0.4.0, which allowed such an overlap.

    Returns:
        The validation data, or None if the run has none.
    """
    if not settings.validation_path:
        return None
    opener = settings.opener(task, splits.VALIDATION)
    sources = [
        splits.parse_path(path) for path, _ in pipeline.split_paths(settings.path, "data.path")
    ]
    if settings.validation_path == AUTO:
        training_splits = {
            path: named
            for (path, named), dataset in zip(sources, training.datasets, strict=True)
            if isinstance(dataset, DatasetSplit) and dataset.has_validation
        }
        paths, datasets = [], []
        for path, named in training_splits.items():
            dataset = opener(path)
            # A run on DIR@all has chosen to train on the validation split too.
            if not (named and _overlaps(dataset, trained, same_source=False)):
                paths.append(path)
                datasets.append(dataset)
        data = pipeline.Mixture(datasets, None, training.in_bucket)
    else:
        paths = [path for path, _ in pipeline.split_paths(settings.validation_path, VALIDATION_KEY)]
        data = pipeline.Mixture.open(settings.validation_path, opener, VALIDATION_KEY)
    if not data.datasets:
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
    """Tells whether a model has trained on images of `datasets`, and warns if so.

    Args:
        datasets: The datasets to be scored.
        ids: The ids of the images on which the model has trained.
        source: The model's `data.path`, if it is known.
    """
    seen = bool(ids) and any(
        _overlaps(d, ids, getattr(d, "path", None) == source) for d in datasets
    )
    if seen:
        _log.warning("The model was trained on images of this data, so its score is not held out")
    return seen


def describe_split(saved: SavedModel, datasets: Sequence[pipeline.Dataset]) -> dict[str, Any]:
    """Returns the result keys "split" and "trained_on" for the model `saved` on `datasets`.

    "trained_on" is None if the model does not record its training images.
    """
    trained_on = None
    if saved.trained_on is not None:
        source = saved.config.get("data", {}).get("path", "")
        trained_on = any_seen(datasets, image_ids.decode(saved.trained_on), source)
    elif {d.fingerprint for d in datasets} & set(re.findall(r"\w+", saved.training_data)):
        trained_on = True
    return {"split": split_names(datasets), "trained_on": trained_on}


def split_names(datasets: Sequence[pipeline.Dataset]) -> str:
    """Returns the distinct names of the splits of `datasets`, separated by commas."""
    names = (d.split if isinstance(d, DatasetSplit) else splits.ALL for d in datasets)
    return ",".join(dict.fromkeys(names))


def dataset_image_ids(dataset: pipeline.Dataset) -> set[int]:
    """Returns the ids of a dataset's images, and an id for its fingerprint.

    A dataset of a user's own class may have only the fingerprint.
    """
    ids = dataset.image_ids() if isinstance(dataset, DatasetSplit) else set()
    return ids | {_fingerprint_id(dataset.fingerprint)}


def _fingerprint_id(fingerprint: str) -> int:
    return image_ids.name_id("dataset", fingerprint)


def _overlaps(dataset: pipeline.Dataset, trained: set[int], same_source: bool) -> bool:
    """Tells whether `dataset` has images among the `trained` ids.

    The validation or test split of the source that was trained on may have a few.
    """
    ids = dataset_image_ids(dataset)
    is_own_split = same_source and split_names([dataset]) in (splits.VALIDATION, splits.TEST)
    return len(ids & trained) > (_MAX_DUPLICATES * len(ids) if is_own_split else 0)
