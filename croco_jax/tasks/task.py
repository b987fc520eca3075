"""What the trainer needs to know of a task."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from croco_jax.config import Settings
from croco_jax.data.pipeline import Dataset, Example
from croco_jax.formats.images import Image

Batch = Mapping[str, Array]
Variables = dict[str, Any]  # Flax collections. "params" is trained; any others are state.
Predict = Callable[[Example], Example]  # A task's `predict`, compiled, with its variables.
Score = Callable[[Sequence[Dataset]], dict[str, Any]]  # Its `summarize` of all their examples.

PROGRESS = "progress"  # In a training batch: for each example, the share of the run that is done.
LOGGED = "logged"  # Among the collections that `loss` gives: scalars for the run's log.
PIXELS_AT_ONCE = 32 * 224 * 224  # Of the images in one call of a `Predict`.


class Task(Protocol):
    """Built as `Task(config["task"], config["model"], compute)`.

    The methods that make examples run on the host, maybe in another process. Those that take
    variables are pure and run under `jax.jit`.

    A task may also have `unused_settings()`, which maps the config's keys that would have no effect
    to the reason, and `published`, the settings in which its published protocol differs.

    Attributes:
        additive: Whether a batch's loss is the mean of its pieces' losses.
    """

    additive: bool

    @property
    def settings(self) -> Settings: ...

    @property
    def module(self) -> nn.Module: ...

    def open(self, path: str, split: str | None = None, use: str = "train") -> Dataset:
        """`use` is "train", "validation" or "test", and decides the split unless one is named."""

    def settings_from(self, datasets: Sequence[Any]) -> dict[str, Any]:
        """The keys of `task` that the training data decides, such as its classes."""

    def head_meaning(self) -> Any:
        """Equal for two tasks if the trained head of one is right for the other."""

    def training_example(self, record: Any, rng: np.random.Generator) -> Example:
        """A record of a dataset, augmented. All examples have the same shapes."""

    def blank_example(self) -> Example:
        """Valid, and with the shapes and types of a training example, but made without data."""

    def evaluation_example(self, dataset: Dataset, index: int) -> Example:
        """The same every time."""

    def init(self, key: Array) -> Variables: ...

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """The scalar to minimise on a global batch, and the collections that it updates."""

    def metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        """A tree of arrays with a row for each example: mostly, a sum and a count."""

    def summarize(self, rows: dict[str, Any]) -> dict[str, float]:
        """From the `metrics` of all examples, on the host. "loss" chooses the best checkpoint."""

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        """The result of the task's published protocol."""

    def predict(self, variables: Variables, batch: Batch) -> dict[str, Array]: ...

    def infer(self, predict: Predict, views: Sequence[np.ndarray]) -> Example:
        """Results for a user's images (uint8, [b, h, w, 3] for each view), at their own size.

        Further keywords are the options of `Model.predict`.
        """

    def picture(self, batch: Example, outputs: Example) -> Image:
        """A sheet of some examples, whose views are "first" and "second", and their outputs."""
