"""`Supervised`, the base class of tasks with ground truth. `docs/extending.md` has an example."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from croco_jax.config import Settings
from croco_jax.data import photometric, spatial
from croco_jax.data.labelled import LabelledDataset, Record
from croco_jax.data.photometric import Photometric
from croco_jax.data.pipeline import Example
from croco_jax.data.samples import VIEWS, Sample
from croco_jax.data.splits import TEST, TRAIN
from croco_jax.errors import InputError
from croco_jax.geometry import sampling
from croco_jax.metrics import pooling
from croco_jax.models import patches
from croco_jax.models.compute import Compute
from croco_jax.models.decoder import start_matching
from croco_jax.models.downstream import Downstream
from croco_jax.prepare import pack
from croco_jax.tasks import heads, tiling
from croco_jax.tasks.architecture import Architecture, Side, grid_of
from croco_jax.tasks.task import Batch, Predict, Score, Task, Variables

_MAX_ENLARGED_PIXELS = 4096**2


class SupervisedSettings(Settings):
    """The `task` keys that all supervised tasks have.

    Attributes:
        image_size: The height and width of the network's input, in pixels.
        short_side: The short side to which images are resized before cropping. None keeps their
            size.
        test_split: The split that `evaluate` scores unless one is named.
        color: The photometric augmentation.
    """

    image_size: tuple[Side, Side]
    short_side: Side | None = None
    test_split: str | None = None
    color: Photometric = Photometric()


_Settings = TypeVar("_Settings", bound=SupervisedSettings)


class Supervised(Task, Generic[_Settings]):
    """A task that trains an encoder, a head and, for two views, a decoder on ground truth.

    It provides the model, the datasets, colour jitter and evaluation. In the methods that a
    subclass implements, `raw` is the head's output: [b, h, w, channels] for a dense head.

    Attributes:
        Settings: The class that validates the config's `task` section.
        views: The names of the input images: ("first",) or ("first", "second").
        head_kinds: The values of `model.head.kind` that the task accepts. If they are all
            ours, it accepts a plug-in's head too.
        head_settings: The `task` keys that define what the head's output means, such as its unit. A
            warm start keeps a pre-trained head only if they are equal.
        normalize: Maps uint8 images to the network's input. The default has ImageNet's statistics.
        size: The height and width of the network's input.
    """

    Settings: type[_Settings]
    views: ClassVar[tuple[str, ...]] = VIEWS[:1]
    head_kinds: ClassVar[tuple[str, ...]] = heads.DENSE
    head_settings: ClassVar[tuple[str, ...]] = ()
    normalize = staticmethod(patches.normalize)
    settings: _Settings
    module: Downstream

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        self.settings = self.Settings.checked(task, "task.")
        self.size = self.settings.image_size
        self._unused: dict[str, str] = {}
        self._start_matching = False
        self.module = self.make_module(model, compute)

    def make_module(self, model: Mapping[str, Any], compute: Compute) -> Any:
        """Returns the network that the config's `model` section describes.

        A subclass may return any Flax module that maps the normalised views to `raw`.
        """
        architecture = Architecture.checked(model, "model.")
        grid, head = grid_of(self.size, architecture.patch_size), architecture.head
        if head is None or not heads.is_among(head.kind, self.head_kinds):
            raise InputError(f"model.head.kind: this task takes {' or '.join(self.head_kinds)}")
        decoder = None
        if len(self.views) > 1:
            decoder = architecture.make_decoder(grid, compute, masked=False)
            if decoder.kind == "single":
                raise InputError("model.decoder.kind=single: this task must read its second view")
        elif architecture.decoder:
            raise InputError("model.decoder: must be None, since this task has one view")
        self._unused = architecture.unused_settings()
        self._start_matching = architecture.start_matching and decoder is not None
        depths = architecture.encoder.depth, decoder.depth if decoder else 0
        encoder = architecture.make_encoder(grid, compute)
        return Downstream(encoder, decoder, head.make(self.channels, depths, compute))

    # What a subclass implements, together with `picture` and `infer`.

    @property
    @abc.abstractmethod
    def channels(self) -> int:
        """The number of channels of the head's output."""

    @property
    @abc.abstractmethod
    def kinds(self) -> Sequence[str]:
        """The kinds of sample that the task takes (`data/samples.py`), in order of preference."""

    @abc.abstractmethod
    def blank_labels(self) -> Example:
        """Returns valid dummy ground truth, which fixes its names, shapes and types."""

    @abc.abstractmethod
    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """Returns the views and the ground truth of one record, at the network's input size.

        Args:
            record: A dataset's item, whose `load()` returns its arrays.
            rng: The only source of randomness for augmentation. It is None in evaluation.
        """

    @abc.abstractmethod
    def outputs(self, raw: Array) -> dict[str, Array]:
        """Converts the head's output `raw` to named predictions in their units, under jit."""

    @abc.abstractmethod
    def losses(self, raw: Array, batch: Batch) -> pooling.Tally:
        """Returns the sum of the loss and the number of its terms for each example, under jit.

        Args:
            raw: The head's output.
            batch: The examples. Unknown ground truth in a float map is NaN.
        """

    @abc.abstractmethod
    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """Returns the per-example statistics of each metric, under jit.

        Args:
            raw: The head's output.
            batch: The examples, with their ground truth.

        Returns:
            A sum and a count per example for each metric's name. A task that returns anything else
            also overrides `aggregate_metrics`.
        """

    @abc.abstractmethod
    def protocol(self) -> dict[str, Any]:
        """Describes in words how evaluation resizes, crops and scales, for the result."""

    # The `Task` protocol, in terms of the methods above.

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> Any:
        """Opens a labelled dataset, whose samples are shrunk to `task.short_side`."""
        return self.open_labelled(path, split, use, self.settings.short_side)

    def unused_settings(self) -> dict[str, str]:
        """Returns the `model` keys for which this architecture has no use."""
        return self._unused

    def head_signature(self) -> Any:
        """Returns the task's class, the head's module and the values of `head_settings`."""
        return (
            type(self),
            getattr(self.module, "head", self.module),
            self.settings.model_dump(include=set(self.head_settings)),
        )

    def training_example(self, record: Record, rng: np.random.Generator) -> Example:
        """Returns the augmented `example` of `record`, with photometric augmentation."""
        return self.settings.color.apply(self._select_arrays(self.example(record, rng)), rng)

    def blank_example(self) -> Example:
        """Returns black views with `blank_labels`."""
        views = {name: np.zeros((*self.size, 3), np.uint8) for name in self.views}
        return self.settings.color.apply(views | self.blank_labels(), np.random.default_rng(0))

    def evaluation_example(self, dataset: Any, index: int) -> Example:
        """Returns the `example` of a record without augmentation."""
        return self._select_arrays(self.example(dataset[index], None))

    def init(self, key: Array) -> Variables:
        """Returns random variables, with the decoder set up for `model.start_matching`."""
        variables = dict(
            self.module.init(key, *(jnp.zeros((1, *self.size, 3)) for _ in self.views))
        )
        if self._start_matching:
            variables["params"]["decoder"] = start_matching(variables["params"]["decoder"])
        return variables

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the mean of `losses` over all terms in the batch, and any batch statistics."""
        raw, state = self._apply(variables, batch, rngs={"dropout": key}, mutable=["batch_stats"])
        return pooling.mean(self.losses(raw, batch)), dict(state)

    def example_metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        """Returns each example's loss and `scores`."""

        def single_loss(raw: Array, example: Batch) -> pooling.Tally:
            """Computes the loss in a batch of one, since a loss may depend on its whole batch."""
            total, count = self.losses(*jax.tree.map(lambda x: x[None], (raw, example)))
            return total[0], count[0]

        raw = self._apply(variables, batch)
        return {"loss": jax.vmap(single_loss)(raw, batch), **self.scores(raw, batch)}

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Returns the `outputs` of the model for `batch`."""
        return self.outputs(self._apply(variables, batch))

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        """Returns the validation metrics of `datasets`, and how they were computed."""
        return score(datasets) | self.describe_protocol(datasets)

    # Helpers for subclasses.

    def open_labelled(
        self, path: str, split: str | None, use: str, short_side: int | None
    ) -> LabelledDataset:
        """Opens a dataset of one of the task's `kinds`.

        Args:
            path: The dataset, as for `Task.open`.
            split: The split that the user has asked for, if any.
            use: "train", "validation" or "test".
            short_side: The short side to which larger samples are shrunk as they are read, or None.
        """
        if not split:
            split = self.settings.test_split if use == TEST else None
        room_size = self.settings.short_side or max(self.size)
        find = functools.partial(pack.find_examples, room_size=room_size)
        return LabelledDataset.open(path, self.kinds, split, use, short_side, find)

    @property
    def sizing(self) -> str:
        """A description of `working_size`, for `protocol`."""
        side = self.settings.short_side
        size = f"short side {side}" if side else "as stored"
        return f"{size}, or the least that holds the input"

    def working_size(self, size: tuple[int, ...]) -> sampling.Size:
        """Returns the height and width at which an image of `size` is processed.

        Its short side is `task.short_side`, if that is set, but it always covers the network's
        input.
        """
        side = self.settings.short_side
        height, width = sampling.with_short_side(size, side) if side else size
        if height < self.size[0] or width < self.size[1]:
            height, width = sampling.size_covering(size, self.size)
        if height * width > max(_MAX_ENLARGED_PIXELS, size[0] * size[1]):
            raise InputError(
                f"an image of {size[1]}x{size[0]} is too narrow: to hold the network's input it "
                f"would be enlarged to {width}x{height}, more than {_MAX_ENLARGED_PIXELS:,} pixels"
            )
        return height, width

    def fitted(self, sample: Sample) -> Sample:
        """Resizes a `sample`, with its ground truth, to its `working_size`."""
        return spatial.resize_sample(sample, self.working_size(sample["first"].shape[:2]))

    def tiled(self, predict: Predict, views: Sequence[np.ndarray], name: str) -> np.ndarray:
        """Runs a one-view model over whole images in overlapping tiles, and blends one output.

        Args:
            predict: Runs `forward`.
            views: One uint8 batch [b, h, w, 3].
            name: The key of the dense output.

        Returns:
            That output at the images' own size, [b, h, w, c].
        """
        self.check_views(views)
        size = views[0].shape[1], views[0].shape[2]
        resized = sampling.resize_all(views[0], self.working_size(size))
        maps = (tiling.predict_dense(predict, image, self.size, name) for image in resized)
        return np.stack([sampling.resize_map(values, size) for values in maps])

    def check_views(self, views: Sequence[np.ndarray]) -> None:
        """Refuses `views` unless there are as many as the task takes."""
        if len(views) != len(self.views):
            wanted = "two images" if len(self.views) > 1 else "one image"
            raise InputError(f"this model takes {wanted}, not {len(views)}")

    def describe_protocol(self, datasets: Sequence[Any], **details: Any) -> dict[str, Any]:
        """Returns the result keys "examples" and "protocol", which takes any `details` too."""
        data = [dataset.describe() for dataset in datasets]
        protocol = {"data": data, "input_size": list(self.size), **self.protocol(), **details}
        return {"examples": sum(map(len, datasets)), "protocol": protocol}

    def _select_arrays(self, sample: Sample) -> Example:
        """Returns the views and the ground truth of a sample, with the types of `blank_labels`."""
        typed = {
            name: np.asarray(sample[name], like.dtype) for name, like in self.blank_labels().items()
        }
        return {name: np.ascontiguousarray(sample[name]) for name in self.views} | typed

    def _apply(self, variables: Variables, batch: Batch, **options: Any) -> Any:
        views = (self.normalize(photometric.jittered_view(batch, name)) for name in self.views)
        return self.module.apply(variables, *views, **options)
