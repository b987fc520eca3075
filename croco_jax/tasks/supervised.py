"""What the tasks with labels share: the model, the datasets and the plumbing around a loss."""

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

_MOST_ENLARGED = 4096**2


class SupervisedSettings(Settings):
    image_size: tuple[Side, Side]
    short_side: Side | None = None
    test_split: str | None = None
    color: Photometric = Photometric()


_Settings = TypeVar("_Settings", bound=SupervisedSettings)


class Supervised(Task, Generic[_Settings]):
    """A `Task`, once the abstract methods, `infer` and `picture` are given."""

    Settings: type[_Settings]
    views: ClassVar[tuple[str, ...]] = VIEWS[:1]
    head_kinds: ClassVar[tuple[str, ...]] = heads.DENSE
    head_settings: ClassVar[tuple[str, ...]] = ()  # The settings that say what the head gives.
    settings: _Settings
    module: Downstream

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        self.settings = self.Settings.checked(task, "task.")
        self.size = self.settings.image_size
        architecture = Architecture.checked(model, "model.")
        grid, head = grid_of(self.size, architecture.patch_size), architecture.head
        if head is None or head.kind not in self.head_kinds:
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
        self.module = Downstream(encoder, decoder, head.make(self.channels, depths, compute))

    @property
    @abc.abstractmethod
    def channels(self) -> int:
        """Of the head's output."""

    @property
    @abc.abstractmethod
    def kinds(self) -> Sequence[str]:
        """Of the datasets that it takes, in order of preference."""

    @abc.abstractmethod
    def blank_labels(self) -> Example: ...

    @abc.abstractmethod
    def example(self, record: Record, rng: np.random.Generator | None) -> Sample:
        """The views and labels at the training size: augmented or, without `rng`, for testing."""

    @abc.abstractmethod
    def outputs(self, raw: Array) -> dict[str, Array]:
        """What the head's output means."""

    @abc.abstractmethod
    def losses(self, raw: Array, batch: Batch) -> pooling.Tally: ...

    @abc.abstractmethod
    def scores(self, raw: Array, batch: Batch) -> dict[str, Any]:
        """What `aggregate_metrics` needs of each example."""

    @abc.abstractmethod
    def protocol(self) -> dict[str, Any]:
        """How `evaluate` sizes, crops and scales."""

    def labelled(
        self, path: str, split: str | None, use: str, short_side: int | None
    ) -> LabelledDataset:
        split = split or (self.settings.test_split if use == TEST else None)
        room_size = self.settings.short_side or max(self.size)
        find = functools.partial(pack.find_examples, room_size=room_size)
        return LabelledDataset.open(path, self.kinds, split, use, short_side, find)

    def open(self, path: str, split: str | None = None, use: str = TRAIN) -> Any:
        return self.labelled(path, split, use, self.settings.short_side)

    def unused_settings(self) -> dict[str, str]:
        return self._unused

    def head_signature(self) -> Any:
        return (
            type(self),
            self.module.head,
            self.settings.model_dump(include=set(self.head_settings)),
        )

    @property
    def sizing(self) -> str:
        """`working_size`, in words."""
        side = self.settings.short_side
        return f"{f'short side {side}' if side else 'as stored'}, or the least that holds the input"

    def working_size(self, size: tuple[int, ...]) -> sampling.Size:
        """With `task.short_side`, but no smaller than the network's input."""
        side = self.settings.short_side
        height, width = sampling.with_short_side(size, side) if side else size
        fits = height >= self.size[0] and width >= self.size[1]
        height, width = (height, width) if fits else sampling.size_covering(size, self.size)
        if height * width > max(_MOST_ENLARGED, size[0] * size[1]):
            raise InputError(
                f"an image of {size[1]}x{size[0]} is too narrow: to hold the network's input it "
                f"would be enlarged to {width}x{height}, more than {_MOST_ENLARGED:,} pixels"
            )
        return height, width

    def fitted(self, sample: Sample) -> Sample:
        return spatial.resize_sample(sample, self.working_size(sample["first"].shape[:2]))

    def _chosen(self, sample: Sample) -> Example:
        typed = {
            name: np.asarray(sample[name], like.dtype) for name, like in self.blank_labels().items()
        }
        return {name: np.ascontiguousarray(sample[name]) for name in self.views} | typed

    def training_example(self, record: Record, rng: np.random.Generator) -> Example:
        return self.settings.color.apply(self._chosen(self.example(record, rng)), rng)

    def blank_example(self) -> Example:
        views = {name: np.zeros((*self.size, 3), np.uint8) for name in self.views}
        return self.settings.color.apply(views | self.blank_labels(), np.random.default_rng(0))

    def evaluation_example(self, dataset: Any, index: int) -> Example:
        return self._chosen(self.example(dataset[index], None))

    def init(self, key: Array) -> Variables:
        variables = dict(
            self.module.init(key, *(jnp.zeros((1, *self.size, 3)) for _ in self.views))
        )
        if self._start_matching:
            variables["params"]["decoder"] = start_matching(variables["params"]["decoder"])
        return variables

    def _apply(self, variables: Variables, batch: Batch, **options: Any) -> Any:
        views = (patches.normalize(photometric.jittered_view(batch, name)) for name in self.views)
        return self.module.apply(variables, *views, **options)

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        raw, state = self._apply(variables, batch, rngs={"dropout": key}, mutable=["batch_stats"])
        return pooling.mean(self.losses(raw, batch)), dict(state)

    def example_metrics(self, variables: Variables, batch: Batch) -> dict[str, Any]:
        def alone(raw: Array, example: Batch) -> pooling.Tally:
            """As a batch of one, since a loss may depend on its whole batch."""
            total, count = self.losses(*jax.tree.map(lambda x: x[None], (raw, example)))
            return total[0], count[0]

        raw = self._apply(variables, batch)
        return {"loss": jax.vmap(alone)(raw, batch), **self.scores(raw, batch)}

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.outputs(self._apply(variables, batch))

    def stated(self, datasets: Sequence[Any], **more: Any) -> dict[str, Any]:
        """The part of a result that says how it was had."""
        data = [dataset.describe() for dataset in datasets]
        protocol = {"data": data, "input_size": list(self.size), **self.protocol(), **more}
        return {"examples": sum(map(len, datasets)), "protocol": protocol}

    def evaluate(self, datasets: Sequence[Any], score: Score, predict: Predict) -> dict[str, Any]:
        return score(datasets) | self.stated(datasets)

    def tiled(self, predict: Predict, views: Sequence[np.ndarray], name: str) -> np.ndarray:
        """A one-view network's output `name`, [b, h, w, c], at the images' own size."""
        self.check_views(views)
        size = views[0].shape[1], views[0].shape[2]
        shrunk = sampling.resize_all(views[0], self.working_size(size))
        maps = (tiling.dense(predict, image, self.size, name) for image in shrunk)
        return np.stack([sampling.resize_map(values, size) for values in maps])

    def check_views(self, views: Sequence[np.ndarray]) -> None:
        if len(views) != len(self.views):
            wanted = "two images" if len(self.views) > 1 else "one image"
            raise InputError(f"this model takes {wanted}, not {len(views)}")
