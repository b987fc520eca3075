"""The `Task` protocol, through which training, evaluation and inference use a task.

Each of the three depends on its own part: `TrainingTask`, `EvaluationTask` or `InferenceTask`.
`Task` joins them, and adds what is needed to set up a run. A new task subclasses `Task`, or
`supervised.Supervised` if it has labels, and implements the abstract methods.

Methods that take `variables` are pure and run under `jax.jit`. The others run on the host, in
NumPy. Those that make examples may run in a loader process, so a task must be picklable.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from croco_jax import config
from croco_jax.data.pipeline import Dataset, Example
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.formats.images import Image
from croco_jax.metrics import pooling
from croco_jax.models.compute import Compute
from croco_jax.tasks.pretrained import VitWarmStart, WarmStartRules

Batch = Mapping[str, Array]  # Stacked examples, on the devices.
Variables = dict[str, Any]  # Flax collections. "params" is trained; any others are state.
# A task's `forward`, compiled and bound to its variables. It takes and returns NumPy batches.
Predict = Callable[[Example], Example]
# Returns a task's aggregated `example_metrics` over all examples of the datasets.
Score = Callable[[Sequence[Dataset]], dict[str, Any]]

PROGRESS = "progress"  # In a training batch: the fraction of the run that is done, per example.
LOGGED = "logged"  # Among the collections that `loss` returns: scalars for the run's log.
PIXELS_AT_ONCE = 32 * 224 * 224  # The most pixels of one view that go through the model together.


class ExampleMaker(Protocol):
    """Makes training examples of one shape. Every task is one.

    An example is a dictionary of arrays. It holds the uint8 image "first", [h, w, 3], and for a
    two-view task "second". Its other keys are the task's own.
    """

    @abstractmethod
    def training_example(self, record: Any, rng: np.random.Generator) -> Example:
        """Returns an augmented example, with the shapes and types of `blank_example`.

        Args:
            record: An item of a dataset that `Task.open` returned.
            rng: The only source of randomness, so that a run can be resumed exactly.
        """

    @abstractmethod
    def blank_example(self) -> Example:
        """Returns a valid dummy example with the shapes and types of a training example.

        The step is compiled, planned and benchmarked with it, so it must need no data.
        """


class TrainingTask(ExampleMaker, Protocol):
    """What the training step and its input pipeline need of a task.

    Attributes:
        additive: Whether the loss of a batch is the mean of the losses of its micro-batches. If
            not, gradient accumulation changes the results, and is fixed for the life of a run.
    """

    additive: bool = False

    def example_makers(self) -> Sequence[ExampleMaker]:
        """Returns a maker of examples for each shape of batch, such as each aspect ratio.

        One of them makes the whole batch of a step, and all have equally many steps. The step is
        compiled once for each shape, so `loss` must take its sizes from the batch. By default the
        task itself makes all examples.
        """
        return [self]

    @abstractmethod
    def init(self, key: Array) -> Variables:
        """Returns the model's initial variables, drawn with the JAX random `key`."""

    @abstractmethod
    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the scalar loss to minimise, and the collections that the model has updated.

        Args:
            variables: The model's collections.
            batch: Training examples: the global batch, or one micro-batch of it. The trainer adds
                `PROGRESS`.
            key: A JAX random key, which differs for each step and micro-batch.

        Returns:
            The loss, and a dictionary that may hold state such as "batch_stats" and, under
            `LOGGED`, named scalars for the run's log.
        """


class EvaluationTask(Protocol):
    """What validation and `croco-jax evaluate` need of a task.

    Attributes:
        published_settings: The values of `task` keys that the published evaluation protocol uses.
            `croco-jax evaluate` puts them in place of the model's own.
    """

    published_settings: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def evaluation_example(self, dataset: Dataset, index: int) -> Example:
        """Returns example `index` of `dataset` without augmentation, the same on every call."""

    @abstractmethod
    def example_metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        """Returns per-example statistics, from which `aggregate_metrics` computes the metrics.

        Args:
            variables: The model's collections.
            batch: Evaluation examples. Some may be padding, whose rows are dropped afterwards.

        Returns:
            A tree of arrays with one row per example. An entry is usually a sum and a count
            (`pooling.Tally`).
        """

    def aggregate_metrics(self, rows: dict[str, Any]) -> dict[str, float]:
        """Returns the metrics of a dataset. By default, each is a total sum over a total count.

        The lowest "loss" chooses the best checkpoint of a run.

        Args:
            rows: The `example_metrics` of all examples, concatenated as NumPy arrays.
        """
        return pooling.pooled(rows)

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        """Returns the result of `croco-jax evaluate`, by the task's published protocol.

        By default it has the same metrics as validation, and the number of examples.

        Args:
            datasets: The datasets to score, from `Task.open`.
            score: Computes the validation metrics of any datasets.
            predict: Runs the model, for a protocol that needs more, such as tiling whole images.
        """
        return score(datasets) | {"examples": sum(map(len, datasets))}


class InferenceTask(Protocol):
    """What `Model.predict` and a run's sample images need of a task.

    Attributes:
        takes_any_camera: Whether `infer`, if it has the option `intrinsics`, allows for another
            camera. If not, the focal length in a photo's EXIF data is ignored.
        training_data_path: The `data.path` on which a loaded model was trained, if that is known.
        points_are_derived: Whether the "points" of `infer` follow from its "depth" and the
            intrinsics. A sequence then keeps only a thinned point cloud of them.
    """

    takes_any_camera: bool = True
    training_data_path: str = ""
    points_are_derived: bool = False

    @abstractmethod
    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Runs the model once, and returns its named outputs with one row per example.

        Args:
            variables: The model's collections.
            batch: Evaluation examples, or the inputs that `infer` or `evaluate` has prepared.
        """

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        """Returns named results for a user's images, at the images' own size.

        It does the resizing, tiling and post-processing around `forward`. Keyword parameters that
        a task adds become the options of `Model.predict`. A task without it can still be trained.

        Args:
            predict: Runs `forward`.
            views: One uint8 batch [b, h, w, 3] per view, of any size.
        """
        raise InputError(f"{type(self).__name__}: this task does not implement `infer`")

    @abstractmethod
    def picture(self, batch: Example, outputs: Example) -> Image:
        """Returns a visualisation of some examples and their outputs, as one uint8 RGB image.

        Args:
            batch: During training, evaluation examples with their ground truth. For
                `croco-jax predict`, only the views "first" and "second".
            outputs: During training, the outputs of `forward`. Otherwise those of `infer`.
        """


class Task(TrainingTask, EvaluationTask, InferenceTask, Protocol):
    """A whole task, as `tasks.build` makes it from a config.

    Attributes:
        Settings: The class that validates the config's `task` section.
        extra_data_keys: The keys of the config's `data` section that only this task takes. Each is
            a path that `open` receives as a keyword if it is set. Such a path may change when a
            run resumes, so the dataset's fingerprint must cover what is read from it.
        settings: The validated `task` section.
        module: The Flax model, which has an `encoder`.
    """

    Settings: type[config.Settings]
    extra_data_keys: ClassVar[tuple[str, ...]] = ()
    settings: config.Settings
    module: nn.Module

    @abstractmethod
    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        """Validates the settings and describes the model. It reads no data and no weights.

        Args:
            task: The config's `task` section, without `name`.
            model: The config's `model` section.
            compute: The type of the activations, and whether to use cuDNN and rematerialisation.
        """

    @abstractmethod
    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> Dataset:
        """Opens a dataset.

        Args:
            path: One dataset of `data.path` or `--data`. It may end in `@SPLIT`.
            split: The split that the user has asked for with `--split`, if any.
            use: "train", "validation" or "test". It decides the split unless one is named.
        """

    def settings_from_data(self, datasets: Sequence[Any]) -> dict[str, Any]:
        """Returns the `task` keys that the training `datasets` decide, such as the classes.

        The trainer writes them into the run's config, and builds the task again.
        """
        return {}

    def unused_settings(self) -> dict[str, str]:
        """Returns the dotted config keys that would have no effect, each with the reason.

        A new run is refused if the user has set one of them.
        """
        return {}

    @classmethod
    def warm_start_rules(cls, model: Mapping[str, Any]) -> WarmStartRules:
        """Returns how a model with the config section `model` takes pre-trained weights."""
        return VitWarmStart()

    def head_signature(self) -> Any:
        """Returns a value that is equal for two tasks if the head of one can warm-start the other.

        Equal shapes are not enough: the outputs must also have the same units and classes.
        """
        return type(self)
