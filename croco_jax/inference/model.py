"""`croco_jax.load`, and the `Model` that it returns.

Unlike a warm start, loading a model for use requires every one of its weights to be in place.
"""

import functools
import inspect
import logging
import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.typing import DTypeLike

from croco_jax import config, tasks
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.geometry.cameras import Camera
from croco_jax.metrics import pooling
from croco_jax.models import patches
from croco_jax.models.compute import Compute, avoid_faulty_cpu_kernels, safe_compiler_options
from croco_jax.models.encoder import Encoder
from croco_jax.tasks.architecture import MAX_PATCHES, Architecture
from croco_jax.tasks.task import PIXELS_AT_ONCE, Task
from croco_jax.weights import croco, model_files, monodepth
from croco_jax.weights.checkpoints import SavedModel

_log = logging.getLogger(__name__)


class EncoderOnly(nn.Module):
    """Wraps an encoder, so that its variables have the same names as in every other model."""

    encoder: Encoder

    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns the encoder's tokens for normalised `images`."""
        return self.encoder(images)


class OpenedModel(NamedTuple):
    """A saved model, with the module and the task that its config describes."""

    saved: SavedModel
    module: Any  # With an `encoder`, and maybe a `decoder`.
    task: Task | None  # None for an encoder alone.


def load(model: str | Path, *, dtype: DTypeLike = "float32", **settings: Any) -> "Model":
    """Loads a trained model for prediction and feature extraction.

    Args:
        model: A run's folder or one step in it; a `.pth` or `.safetensors` file, official or
            exported; a released name such as "CroCo_V2_ViTLarge_BaseDecoder"; or MAE or DINOv2 on
            Hugging Face, such as "facebook/dinov2-small". Names are downloaded once.
        dtype: The type of the activations. "bfloat16" is quicker on a GPU or TPU.
        **settings: What a file does not say, as arguments of the official constructor, such as
            `enc_num_heads=3`; and `norm_pix_loss=False` for a model that predicts raw pixels.
    """
    avoid_faulty_cpu_kernels()  # For the user's own `jax.jit` of the module.
    compute = Compute.choose(dtype)
    return Model(open_model(model, settings, compute), compute)


class Model:
    """A trained model.

    An image is a path, a Pillow image, or an array of 8 or 16 bits: grey, RGB or RGBA, channels
    last. A batch is an array [b, h, w, c] or a list. Results are NumPy arrays, with a batch axis
    if the input has one.

    Attributes:
        module: The Flax module, which takes images after `patches.normalize` or, for pointmaps,
            `pointmap.normalize`.
        variables: Its collections.
        task: Its `Task`, or None for an encoder alone.
        config: The `model` and `task` sections that describe it.
    """

    def __init__(self, opened: OpenedModel, compute: Compute):
        self._precision = compute.precision()
        self.module, self.config, self.task = opened.module, opened.saved.config, opened.task
        self.variables = jax.device_put(opened.saved.variables)
        jit = functools.partial(jax.jit, compiler_options=safe_compiler_options())
        self._predict = jit(self.task.forward) if self.task else None
        self._features = jit(self._layers, static_argnames=("layers", "class_token"))

    def _run_in_chunks(self, function: Callable[..., Any], batch: dict[str, np.ndarray]) -> Any:
        pixels = max(math.prod(array.shape[1:3]) for array in batch.values() if array.ndim == 4)
        encoder = getattr(self.module, "encoder", None)  # A plug-in's module may have none.
        if (count := pixels // getattr(encoder, "patch_size", 16) ** 2) > MAX_PATCHES:
            raise InputError(
                f"an image has {count:,} patches, more than {MAX_PATCHES:,}; shrink it"
            )
        size = max(1, PIXELS_AT_ONCE // pixels)
        with jax.default_matmul_precision(self._precision):
            chunks = [
                jax.device_get(
                    function(self.variables, {k: v[at : at + size] for k, v in batch.items()})
                )
                for at in range(0, len(batch["first"]), size)
            ]
        return pooling.joined(chunks)

    @property
    def options(self) -> list[str]:
        """The keywords that `predict` takes for this model's task."""
        return list(inspect.signature(self.task.infer).parameters)[2:] if self.task else []

    @property
    def view_count(self) -> int:
        """The number of images that one prediction needs: 1 or 2."""
        kind = getattr(getattr(self.module, "decoder", None), "kind", "single")
        return len(getattr(self.task, "views", ())) or (1 if kind == "single" else 2)

    def require_task(self) -> Task:
        """Returns the task, and refuses a model that has none."""
        if self.task is None:
            raise InputError(
                "this model is an encoder alone: it has features, but predicts nothing"
            )
        return self.task

    def run(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Runs the task's compiled `forward` on a `batch` that its `infer` has prepared."""
        assert self._predict
        return self._run_in_chunks(self._predict, batch)

    def intrinsics_of(self, photo: Path, given: Any) -> Any:
        """Returns the intrinsics of a photo once it is upright, or None if they are unknown.

        Args:
            photo: The file, whose EXIF data may give a rotation and a focal length.
            given: The user's fx, fy, cx, cy, for the pixels as stored or upright. With None, the
                EXIF focal length is taken.
        """
        size, (focal, quarter_turns) = (
            images.read_size(photo),
            images.read_exif(photo, by_sensor=False),
        )
        if given is None:
            if not focal or (self.task and not self.task.takes_any_camera):
                return None
            _log.info(f"{photo}: its EXIF focal length is taken, which is {focal:.0f} pixels")
            return list(Camera.centred(focal, size[::-1] if quarter_turns % 2 else size))
        if not quarter_turns or np.shape(given) != (4,) or Camera(*given).fits_rotated(size):
            return given
        return list(Camera(*given).rotated(quarter_turns, size))

    def with_cameras(self, first: Any, second: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Returns `options` with the intrinsics of the upright views, as far as they are known.

        For a model that takes "second_intrinsics", those of `first` hold for `second` too if it
        seems to be from the same camera, and each photo in a list has its own EXIF data.

        Args:
            first: An image or a batch, as `predict` takes it.
            second: The second view, or None.
            options: The user's options.
        """
        given, second_given = options.get("intrinsics"), options.get("second_intrinsics")

        def upright(image: Any, known: Any) -> Any:
            return self.intrinsics_of(photo, known) if (photo := _path_of(image)) else known

        if "second_intrinsics" not in self.options:
            takes_one = "intrinsics" in self.options
            return options | ({"intrinsics": upright(first, given)} if takes_one else {})

        def of_pair(one: Any, other: Any) -> tuple[Any, Any]:
            known = second_given
            if known is None and given is not None and other is not None:
                sizes = [_stored_size(one), _stored_size(other)]
                if is_same_camera((_path_of(one), _path_of(other)), sizes):
                    known = _as_stored(given, _path_of(one))
            return upright(one, given), upright(other, known)

        if any(isinstance(view, list | tuple) for view in (first, second)):
            others = [None] * len(first) if second is None else second
            pairs = [of_pair(*pair) for pair in zip(first, others, strict=True)]
            cameras = [
                own if any(one is not None for one in own) else None
                for own in zip(*pairs, strict=True)
            ]
        else:
            cameras = list(of_pair(first, second))
        return options | dict(zip(("intrinsics", "second_intrinsics"), cameras, strict=True))

    def predict(self, first: Any, second: Any = None, **options: Any) -> dict[str, np.ndarray]:
        """Returns the task's named results, with maps at their image's size.

        Args:
            first: An image or a batch.
            second: The second view, for a two-view model.
            **options: The task's options, such as `intrinsics`. `docs/python.md` lists them, and
                the results.
        """
        task = self.require_task()
        if unknown := options.keys() - set(self.options):
            takes = ", ".join(self.options) or "none"
            raise InputError(f"{min(unknown)}: is no option of this model, which takes {takes}")
        views, batched = read_views(first, second)
        outputs = task.infer(self.run, views, **self.with_cameras(first, second, options))
        if batched:
            return outputs
        return {name: np.asarray(array[0]) for name, array in outputs.items()}

    def _layers(
        self,
        variables: Any,
        batch: dict[str, jax.Array],
        layers: tuple[int, ...],
        class_token: bool,
    ) -> list[jax.Array]:
        model = self.module.bind(variables)
        normalize = getattr(self.task, "normalize", patches.normalize)
        views = {name: normalize(view) for name, view in batch.items()}
        grids = {
            n: patches.patch_grid(v.shape[1:3], model.encoder.patch_size) for n, v in views.items()
        }
        outputs = model.encoder.layers(views["first"])
        if class_token:
            return [outputs[layer][:, 0].astype(jnp.float32) for layer in layers]
        outputs = [tokens[:, int(model.encoder.class_token) :] for tokens in outputs]
        if "second" in views:
            reference = model.encoder(views["second"])
            outputs += model.decoder.layers(
                outputs[-1], grids["first"], None, reference, grids["second"]
            )
        shape = len(views["first"]), *grids["first"], -1
        return [outputs[layer].reshape(shape).astype(jnp.float32) for layer in layers]

    def features(
        self,
        image: Any,
        layers: int | Sequence[int] = -1,
        *,
        reference: Any = None,
        class_token: bool = False,
    ) -> Any:
        """Returns the output of a block, [rows, columns, width], or a list for several `layers`.

        Args:
            image: An image or a batch of any size, which is not resized. Its last row and column
                are repeated to fill the last patches, so cell (r, c) is always the patch at pixel
                (r, c) x patch size.
            layers: Blocks, counted from 0 or, if negative, from the end. The last block of the
                encoder and of the decoder are given after their final norm.
            reference: A second view. The decoder's blocks then follow the encoder's in the count.
            class_token: Gives the class token, [width], of an encoder that has one.
        """
        encoder, decoder = (getattr(self.module, name, None) for name in ("encoder", "decoder"))
        if not isinstance(encoder, Encoder):
            raise InputError(
                "features: this model's encoder is a ResNet or a plug-in's, not our ViT"
            )
        is_single = decoder is None or getattr(decoder, "kind", None) == "single"
        if reference is not None and (is_single or class_token):
            raise InputError("reference: needs a model with a two-view decoder, and no class_token")
        if class_token and not encoder.class_token:
            raise InputError("class_token: this encoder has none; average the patches instead")
        depth = encoder.depth + (decoder.depth if decoder and reference is not None else 0)
        chosen = np.ravel(np.asarray(layers)).tolist()
        if not chosen or not all(isinstance(n, int) and -depth <= n < depth for n in chosen):
            raise InputError(f"layers={layers}: the blocks are 0 to {depth - 1}, or -{depth} to -1")

        views, batched = read_views(image, reference)
        batch = {}
        for name, view in zip(("first", "second"), views, strict=False):
            rows, columns = (-side % encoder.patch_size for side in view.shape[1:3])
            batch[name] = np.pad(view, ((0, 0), (0, rows), (0, columns), (0, 0)), mode="edge")
        run = functools.partial(self._features, layers=tuple(chosen), class_token=class_token)
        outputs = [array if batched else array[0] for array in self._run_in_chunks(run, batch)]
        return outputs[0] if isinstance(layers, numbers.Integral) else outputs


def _path_of(image: Any) -> Path | None:
    return Path(image).expanduser() if isinstance(image, str | os.PathLike) else None


def _stored_size(image: Any) -> tuple[int, ...]:
    """Returns the height and width of an image or a batch, or of a file before it is rotated."""
    path = _path_of(image)
    return images.read_size(path) if path else _read_images(image).shape[-3:-1]


def _as_stored(intrinsics: Any, photo: Path | None) -> Any:
    """Returns `intrinsics` for a photo's pixels as they are stored, if they are for it upright."""
    if photo is None or np.shape(intrinsics) != (4,):
        return intrinsics
    camera, size = Camera(*intrinsics), images.read_size(photo)
    quarter_turns = images.read_exif(photo)[1]
    is_upright = quarter_turns % 2 and camera.fits_rotated(size)
    return list(camera.rotated(-quarter_turns, size[::-1])) if is_upright else intrinsics


def is_same_camera(photos: Sequence[Path | None], sizes: Sequence[tuple[int, ...]]) -> bool:
    """Tells whether two views have one size and, if both files state one, one focal length.

    Args:
        photos: The file of each view, if it has one.
        sizes: The height and width of each. Of two files, the stored sizes are compared instead.
    """
    first, second = photos
    if not (first and second):
        return sizes[0] == sizes[1]
    focals = {images.read_exif(photo, by_sensor=False)[0] for photo in (first, second)} - {None}
    return len(focals) < 2 and images.read_size(first) == images.read_size(second)


def read_views(*sources: Any) -> tuple[list[np.ndarray], bool]:
    """Returns a uint8 batch for each source, and whether the first source was a batch.

    Each of `sources` is an image or a batch in any form that `Model` takes. None is skipped.
    """
    views = [_read_images(source) for source in sources if source is not None]
    batches = [view if view.ndim == 4 else view[None] for view in views]
    if len({len(batch) for batch in batches}) != 1:
        raise InputError(f"the views must be equally many, not {[len(b) for b in batches]}")
    return batches, views[0].ndim == 4


def _read_images(source: Any) -> np.ndarray:
    """Returns an image as uint8 [h, w, 3], or a batch or a list of them as [b, h, w, 3]."""
    if isinstance(source, str | os.PathLike):
        return images.read_photo(Path(source).expanduser())
    if isinstance(source, PIL.Image.Image):
        return images.read_photo(source)
    if not isinstance(source, list | tuple):
        return images.from_array(np.asarray(source))
    rows = [_read_images(item) for item in source]
    if len({row.shape for row in rows}) != 1 or rows[0].ndim != 3:
        raise InputError(f"a list must hold images of one size, not {[r.shape for r in rows[:8]]}")
    return np.stack(rows)


def open_model(
    model: str | Path,
    settings: Mapping[str, Any],
    compute: Compute,
    overrides: Sequence[str] = (),
    scoring: bool = False,
) -> OpenedModel:
    """Reads a model, builds its task, and checks that all its weights fit and are finite.

    Args:
        model: Anything that `load` takes.
        settings: What a file does not say, as for `load`.
        compute: How the model computes.
        overrides: Flags such as `--config.task.KEY=VALUE`.
        scoring: Whether to take the settings of the task's published protocol, before `overrides`.
    """
    saved = model_files.read_model(model, settings)
    if saved.unplaced:
        raise InputError(
            f"{model}: is of another model: CroCo has no {_abbreviate(list(saved.unplaced))}. "
            "--config.init_from can still train from the parts that fit"
        )
    try:
        tasks.require_plugins(saved)
        if overrides or scoring:
            saved = _overridden(saved, overrides, scoring)
        opened, shapes = _build(saved, compute)
    except InputError as error:
        raise InputError(f"{model}: {error}") from error
    if wrong := model_files.shape_mismatches(saved.variables, shapes):
        details = [
            f"{name} ({actual or 'missing'}, should be {expected or 'absent'})"
            for name, (actual, expected) in wrong.items()
        ]
        raise InputError(
            f"{model}: its weights do not fit its architecture: {_abbreviate(details)}"
        )
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(saved.variables)):
        raise InputError(f"{model}: some of its weights are not finite")
    return opened


def _overridden(saved: SavedModel, overrides: Sequence[str], scoring: bool) -> SavedModel:
    if "name" not in saved.config["task"]:
        if not overrides:
            return saved
        raise InputError("is an encoder alone, which has no task to override")
    built = tasks.build(saved.config, Compute())
    settings = built.settings.model_dump()
    if scoring:
        settings |= built.published_settings
    task = config.overridden({"task": settings}, overrides)["task"]
    return saved._replace(config=saved.config | {"task": saved.config["task"] | task})


def _build(saved: SavedModel, compute: Compute) -> tuple[OpenedModel, Any]:
    """Builds the module and the task of `saved`. It also returns the shapes of their variables."""
    key = jax.random.key(0)
    if "name" in saved.config["task"]:
        task = tasks.build(saved.config, compute)
        task.training_data_path = saved.config.get("data", {}).get("path", "")
        return OpenedModel(saved, task.module, task), jax.eval_shape(task.init, key)
    if monodepth.is_resnet(saved.config):
        raise InputError("is a ResNet alone, which serves only as init_from for depth_hints")
    architecture = Architecture.checked(saved.config["model"], "model.")
    module = EncoderOnly(architecture.make_encoder(croco.grid_of(saved.config), compute))
    patch = jnp.zeros((1, architecture.patch_size, architecture.patch_size, 3))
    return OpenedModel(saved, module, None), jax.eval_shape(module.init, key, patch)


def _abbreviate(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
