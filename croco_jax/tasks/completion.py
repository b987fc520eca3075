"""Cross-view completion, CroCo's pre-training task (arXiv:2210.10716).

Masking hides most patches of the first view, and the model predicts them with the help of a second
view, the reference. `random_masking` draws the mask, and `losses/completion.py` has the completion
loss.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float

from croco_jax.config import Settings
from croco_jax.data import photometric, spatial, splits
from croco_jax.data.pair_dataset import PairDataset, PairRecord, StrideCurriculum, StridedPairs
from croco_jax.data.pipeline import Dataset, Example
from croco_jax.data.samples import VIEWS
from croco_jax.data.splits import TRAIN
from croco_jax.errors import InputError
from croco_jax.formats import images, visualization
from croco_jax.geometry import sampling
from croco_jax.losses.completion import completion_loss, patch_statistics
from croco_jax.models import patches
from croco_jax.models.compute import Compute
from croco_jax.models.croco import CroCo
from croco_jax.models.decoder import start_matching
from croco_jax.tasks.architecture import Architecture, Side, grid_of
from croco_jax.tasks.task import Batch, Predict, Task, Variables

_UNRELATED_SEARCH = 1000  # The most records to look through for an unrelated view.


class CompletionSettings(Settings):
    """The `task` section of pre-training. `docs/config.md` describes each key."""

    image_size: tuple[Side, Side]
    mask_ratio: Annotated[float, pydantic.Field(gt=0, lt=1)]
    target: Literal["standardized", "pixels"]
    crop_ratio: Annotated[float, pydantic.Field(ge=0.1, le=1)]
    color_jitter: Annotated[float, pydantic.Field(ge=0, lt=1)]
    swap_views: bool
    flip: bool
    recolor: bool
    stride_every: pydantic.PositiveInt | None = None
    stride_growth: pydantic.PositiveInt | None = None
    stride_most: pydantic.PositiveInt | None = None


def random_masking(count: int, mask_ratio: float, rng: np.random.Generator) -> np.ndarray:
    """Draws the mask of one image, uniformly among all masks of its size.

    Args:
        count: The number of the image's patches.
        mask_ratio: The fraction of them to mask. Their number is rounded down.
        rng: The source of randomness.

    Returns:
        The sorted int32 indices of the patches that stay visible, counted row by row.
    """
    order = rng.permutation(count)
    return np.sort(order[int(mask_ratio * count) :]).astype(np.int32)


class Completion(Task):
    """The cross-view completion task.

    Examples hold the uint8 images "first" and "second", and "visible", the indices of the patches
    of the first that are not masked. A training example may also hold "first_jitter" and
    "second_jitter", which `loss` applies on the device.
    """

    Settings = CompletionSettings
    settings: CompletionSettings
    module: CroCo

    def __init__(self, task: Mapping[str, Any], model: Mapping[str, Any], compute: Compute):
        self.settings = CompletionSettings.checked(task, "task.")
        self._architecture = architecture = Architecture.checked(model, "model.")
        self.additive = not architecture.drop_path  # Each micro-batch drops other branches.
        self._patch_size, size = architecture.patch_size, self.settings.image_size
        grid = grid_of(size, self._patch_size)
        self._patch_count = grid[0] * grid[1]
        if self.settings.mask_ratio * self._patch_count < 1:
            raise InputError(
                f"task.mask_ratio hides none of the image's {self._patch_count} patches"
            )
        ratio = self.settings.crop_ratio
        self._window_size = round(size[0] / ratio), round(size[1] / ratio)
        self.module = CroCo(
            architecture.make_encoder(grid, compute), architecture.make_decoder(grid, compute)
        )

    def open(self, path: str, split: str | None = None, use: str = "train") -> Dataset:
        """Opens a pair dataset, for training with the stride curriculum if there is one."""
        folder, named = splits.parse_path(path)
        dataset, settings = PairDataset.open(folder, named or split, use), self.settings
        if use == TRAIN and settings.stride_every:
            curriculum = StrideCurriculum(
                settings.stride_every, settings.stride_growth or 1, settings.stride_most
            )
            return StridedPairs(dataset, curriculum, folder)
        return dataset

    def unused_settings(self) -> dict[str, str]:
        """Returns the keys that pre-training ignores, each with the reason."""
        unused = self._architecture.unused_settings()
        unused["model.head"] = "pre-training always predicts patches by a linear layer"
        if not self.settings.stride_every:
            reason = "task.stride_every is not set"
            unused |= {"task.stride_growth": reason, "task.stride_most": reason}
        return unused

    def _view(
        self, encoded: bytes, position: float, rng: np.random.Generator | None
    ) -> images.Image:
        """Decodes an image, takes the window at `position` (0 to 1) and crops it to the input."""
        image = spatial.largest_window(
            images.decode_jpeg(encoded, self._window_size), self._window_size, position
        )
        return spatial.crop_image(image, self.settings.image_size, rng)

    def _jitter(self, name: str, rng: np.random.Generator) -> Example:
        strength = self.settings.color_jitter
        return {f"{name}_jitter": photometric.draw_jitter(strength, rng)} if strength else {}

    def _visible(self, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
        """Draws the visible patches among `count`, by default those of a training image."""
        return random_masking(count or self._patch_count, self.settings.mask_ratio, rng)

    def training_example(self, record: PairRecord, rng: np.random.Generator) -> Example:
        """Returns an augmented pair, with a random mask for the first view."""
        views = [record.first, record.second]
        if self.settings.swap_views and rng.random() < 0.5:
            views.reverse()
        # Both views of a wide pair take the same window, which keeps their overlap.
        position, pair = rng.random(), []
        jitters: Example = {}
        for name, view in zip(VIEWS, views, strict=True):
            pair.append(self._view(view, position, rng))
            jitters |= self._jitter(name, rng)
        if self.settings.flip:
            pair = spatial.flip_views(pair, rng)
        if self.settings.recolor:
            pair = photometric.permute_channels(pair, rng)
        return {"first": pair[0], "second": pair[1], "visible": self._visible(rng), **jitters}

    def blank_example(self) -> Example:
        """Returns two black views with a mask."""
        image, rng = np.zeros((*self.settings.image_size, 3), np.uint8), np.random.default_rng(0)
        jitters = self._jitter("first", rng) | self._jitter("second", rng)
        return {"first": image, "second": image, "visible": self._visible(rng), **jitters}

    def evaluation_example(self, dataset: Dataset, index: int) -> Example:
        """Returns a centre-cropped pair, with a mask fixed by `index` and an unrelated view."""
        record = dataset[index]
        unrelated = unrelated_view(dataset, index, record)
        return {
            "first": self._view(record.first, 0.5, None),
            "second": self._view(record.second, 0.5, None),
            "unrelated": self._view(unrelated or record.second, 0.5, None),
            "has_unrelated": np.array(unrelated is not None),
            "visible": self._visible(np.random.default_rng(index)),
        }

    def init(self, key: Array) -> Variables:
        """Returns random variables, with the decoder set up for `model.start_matching`."""
        image = jnp.zeros((1, *self.settings.image_size, 3))
        variables = dict(self.module.init(key, image, image))
        if self._architecture.start_matching:
            variables["params"]["decoder"] = start_matching(variables["params"]["decoder"])
        return variables

    def _complete(
        self, variables: Variables, batch: Batch, reference: str, key: Array | None = None
    ) -> dict[str, Array]:
        """Completes the first view from the view named `reference`, and computes the loss.

        Stochastic depth (`model.drop_path`) acts only with a `key`, as in training.
        """
        rngs = None if key is None else {"dropout": key}
        first, second = patches.normalize(batch["first"]), patches.normalize(batch[reference])
        target = patches.normalized_patches(batch["first"], self._patch_size)
        outputs: Any = self.module.apply(variables, first, second, batch["visible"], rngs=rngs)
        predicted = outputs[..., : target.shape[-1]]
        hidden = patches.hidden_mask(batch["visible"], target.shape[1])
        standardize = self.settings.target == "standardized"
        loss = completion_loss(predicted, target, hidden, standardize)

        # The rest is for visualisation. Training does not use it, so XLA drops it from the step.
        # A standardised patch has no mean or contrast, so the image takes the ground truth's.
        mean, deviation = patch_statistics(target) if standardize else (0.0, 1.0)
        grid = patches.patch_grid(first.shape[1:3], self._patch_size)

        def filled_image(filling: Array | float) -> Array:
            filled = jnp.where(hidden[..., None], filling, target)
            return patches.denormalize(patches.unpatchify(filled, grid, self._patch_size))

        image = filled_image(predicted * deviation + mean)
        return {"patches": predicted, "loss": loss, "image": image, "masked": filled_image(0.0)}

    def loss(self, variables: Variables, batch: Batch, key: Array) -> tuple[Array, Variables]:
        """Returns the mean completion loss of the batch, after colour jitter."""
        jittered = {name: photometric.jittered_view(batch, name) for name in VIEWS}
        return self._complete(variables, {**batch, **jittered}, "second", key)["loss"].mean(), {}

    def example_metrics(
        self, variables: Variables, batch: Batch
    ) -> dict[str, tuple[Float[Array, " b"], Float[Array, " b"]]]:
        """Returns the loss with the true reference view and with an unrelated one.

        Their difference shows how much the model uses its second view.
        """
        matching, unrelated = (
            self._complete(variables, batch, name)["loss"] for name in ("second", "unrelated")
        )
        counted = batch["has_unrelated"].astype(jnp.float32)
        return {
            "loss": (matching, jnp.ones_like(matching)),
            "loss_unrelated_reference": (unrelated * counted, counted),
        }

    def forward(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Returns the predicted "patches", the "loss", and the "masked" and completed "image"."""
        return self._complete(variables, batch, "second")

    def _working_size(self, size: tuple[int, ...]) -> tuple[int, int]:
        """Returns a size with the aspect ratio of `size` and about training's number of patches."""
        scale = math.sqrt(self._patch_count / math.prod(size))
        rows, columns = (min(max(1, round(side * scale)), self._patch_count) for side in size)
        return rows * self._patch_size, columns * self._patch_size

    def _size_for_mask(self, size: tuple[int, ...], hidden: np.ndarray | None) -> tuple[int, ...]:
        """Returns `size` if `hidden` has a flag for each of its patches, else the working size."""
        working, area = self._working_size(size), self._patch_size**2
        if hidden is None:
            return working
        options = [s for s in (size, working) if not np.remainder(s, self._patch_size).any()]
        for option in options:
            if hidden.shape[-1:] == (math.prod(option) // area,):
                return option
        counts = " or ".join(
            f"{math.prod(s) // area} (at {s[0]}x{s[1]})" for s in dict.fromkeys(options)
        )
        raise InputError(f"hidden: has shape {hidden.shape}, but an image has {counts} patches")

    def infer(
        self, predict: Predict, views: Sequence[np.ndarray], hidden: Any = None, seed: int = 0
    ) -> Example:
        """Masks the first view and completes it from the second.

        Args:
            predict: Runs `forward`.
            views: The images to complete and their references. A single-view model needs only the
                first.
            hidden: The mask, as one boolean per patch, in one row or in a row per image. If it has
                a flag for each patch of the first view, the model runs at that view's own size.
                Otherwise it runs at about the training size.
            seed: Draws one mask for all images, if `hidden` is None.
        """
        if len(views) < 2 and self.module.decoder.kind != "single":
            raise InputError("this model needs two images: the one to complete, and a reference")
        first, second = views[0], views[-1]
        size, hidden = first.shape[1:3], None if hidden is None else np.asarray(hidden)
        height, width = self._size_for_mask(size, hidden)
        grid = patches.patch_grid((height, width), self._patch_size)
        at_own_size = hidden is not None and (height, width) == size
        if not at_own_size or np.remainder(second.shape[1:3], self._patch_size).any():
            second = sampling.resize_all(second, self._working_size(second.shape[1:3]))
        inputs = {"first": sampling.resize_all(first, (height, width)), "second": second}
        if hidden is None:
            hidden = np.ones(math.prod(grid), bool)
            hidden[self._visible(np.random.default_rng(seed), len(hidden))] = False
        hidden = _checked_mask(hidden, len(first))

        # A compiled program has one number of visible patches, so rows go in groups.
        outputs, counts = {"hidden": np.array(hidden)}, hidden.sum(axis=1)
        for count in np.unique(counts):
            rows = counts == count
            visible = np.nonzero(~hidden[rows])[1].reshape(rows.sum(), -1).astype(np.int32)
            group = {name: batch[rows] for name, batch in inputs.items()} | {"visible": visible}
            for name, values in predict(group).items():
                outputs.setdefault(name, np.empty((len(first), *values.shape[1:]), values.dtype))
                outputs[name][rows] = values
        covered = hidden.reshape(-1, *grid, 1)
        for axis in (0, 1):  # Each pixel takes its patch's flag.
            covered = covered.take(np.arange(size[axis]) * grid[axis] // size[axis], axis + 1)
        return outputs | {
            "image": np.where(covered, sampling.resize_all(outputs["image"], size), first),
            "masked": np.where(covered, patches.denormalize(jnp.zeros(3)), first),
            "grid": np.tile(grid, (len(first), 1)),
        }

    def picture(self, batch: Example, outputs: Example) -> images.Image:
        """Returns a grid of the reference, masked view, completion and ground truth."""
        columns = (batch["second"], outputs["masked"], outputs["image"], batch["first"])
        reference = "reference (unused)" if self.module.decoder.kind == "single" else "reference"
        captions = [reference, "masked view", "completion", "ground truth"]
        return visualization.image_grid(list(zip(*columns, strict=True)), [captions])


def unrelated_view(dataset: Dataset, index: int, record: PairRecord) -> bytes | None:
    """Returns an encoded view from half-way round `dataset`, or None if there is no other.

    Records are in order of scene, then of time, so the view is from another scene or a distant
    time.

    Args:
        dataset: The pair dataset.
        index: The position of `record` in it.
        record: The pair whose own two views must be avoided.
    """
    taken = {(record.scene, record.first_name), (record.scene, record.second_name)}
    for offset in range(min(len(dataset), _UNRELATED_SEARCH)):
        other = dataset[(index + len(dataset) // 2 + offset) % len(dataset)]
        for name, image in ((other.second_name, other.second), (other.first_name, other.first)):
            if (other.scene, name) not in taken:
                return image
    return None


def _checked_mask(hidden: np.ndarray, count: int) -> np.ndarray:
    """Validates the user's mask `hidden`, and returns it with a row for each of `count` images."""
    if hidden.shape[:-1] not in ((), (1,), (count,)) or not np.isin(hidden, (0, 1)).all():
        raise InputError(f"hidden: must be booleans, in one row or {count}")
    if hidden.all(axis=-1).any():
        raise InputError("hidden: must leave at least one patch of each image visible")
    return np.broadcast_to(hidden.astype(bool), (count, hidden.shape[-1]))
