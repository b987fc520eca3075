"""The matcher that a config describes, with its weights."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from croco_jax.errors import InputError
from croco_jax.inference import model as inference
from croco_jax.localization.settings import (
    FlowMatcherSettings,
    LocalizeSettings,
    RomaSettings,
    SiftSettings,
)
from croco_jax.losses import dense as losses
from croco_jax.matching import dense, networks
from croco_jax.matching.matcher import Matcher, MatchImage, Points, RecentCache
from croco_jax.matching.sift import Sift
from croco_jax.matching.two_view import CROPS
from croco_jax.models.dedode import DeDoDe
from croco_jax.models.roma import RoMa
from croco_jax.tasks import descriptors
from croco_jax.tasks.flow_stereo import Flow
from croco_jax.training import devices
from croco_jax.utils import files
from croco_jax.utils.stage import Stage
from croco_jax.weights import checkpoints, model_files
from croco_jax.weights import matchers as weights


def _require_fit(name: str, kind: str, variables: Any, initialize: Callable[[], Any]) -> None:
    misfits = model_files.misfits(variables, jax.eval_shape(initialize))
    if odd := [key for key, (_, wanted) in misfits.items() if wanted]:
        raise InputError(f"{name}: does not hold the weights of {kind}; {odd[0]} does not fit")


def _both_stages(model: nn.Module, image: jax.Array) -> Any:
    encoding = model.encode(image, image)
    return model(encoding, encoding)


def load_roma(settings: RomaSettings) -> tuple[RoMa, dict[str, Any]]:
    compute = devices.configure(settings.dtype)
    variables = weights.read(settings.weights, weights.roma)
    encoder, of_encoder = descriptors.read_encoder(settings.dinov2, compute)
    if (encoder.width, encoder.patch_size, encoder.layer_scale) != (1024, 14, True):
        raise InputError(f"{settings.dinov2}: is not DINOv2 ViT-L/14, which RoMa needs")
    model = RoMa(encoder.clone(grid_offset=0.1), compute.dtype)
    variables.setdefault("params", {})["encoder"] = of_encoder["params"]
    blank = jnp.zeros((1, 28, 28, 3))
    initialize = functools.partial(model.init, jax.random.key(0), blank, method=_both_stages)
    _require_fit(settings.weights, "RoMa", variables, initialize)
    return model, variables


def load_dedode(name: str, dtype: str) -> tuple[DeDoDe, dict[str, Any]]:
    model, variables = DeDoDe(devices.configure(dtype).dtype), weights.read(name, weights.dedode)
    initialize = functools.partial(model.init, jax.random.key(0), jnp.zeros((1, 16, 16, 3)))
    _require_fit(name, "the DeDoDe detector L", variables, initialize)
    return model, variables


def _flow_predictor(name: str) -> Callable[[Any, Any], dict[str, Any]]:
    devices.configure()
    model = inference.load(name)
    if not isinstance(task := model.task, Flow):
        raise InputError(f"matcher.model={name}: is not a flow model")

    def predict(first: Any, second: Any) -> dict[str, Any]:
        outputs = model.predict(first, second)
        if "uncertainty" not in outputs:
            return outputs
        shrunk_by = first.shape[0] / task.working_size(first.shape[:2])[0]
        return outputs | {
            "error": shrunk_by
            * np.exp(losses.log_scale(jnp.asarray(outputs["uncertainty"]), task.settings.scale))
        }

    return predict


def _state(name: str) -> Any:
    """Of a file, or of a run, which may have trained on since."""
    path = files.any_path(name)
    return files.size_and_mtime(path) or (path.is_dir() and str(checkpoints.latest(path)))


def _models(settings: LocalizeSettings) -> list[str]:
    values = settings.matcher.model_dump()
    return [values[key] for key in ("weights", "dinov2", "detector", "model") if values.get(key)]


def require_extras(settings: LocalizeSettings) -> None:
    for name in filter(None, [*_models(settings), settings.revisits.model]):
        model_files.require_extras(name)


def identity(settings: LocalizeSettings) -> list[Any]:
    """What the matches depend on: the settings, and the state of any file that they name."""
    return [settings.matcher.model_dump(), [_state(name) for name in _models(settings)]]


def build(settings: LocalizeSettings, keypoints: Stage) -> Matcher:
    own, frames = settings.matcher, max(settings.pairs.neighbours, settings.pairs.reach) + 2
    if isinstance(own, SiftSettings):
        return Sift(own.keypoints, own.ratio, frames)
    if isinstance(own, FlowMatcherSettings):
        flows = dense.FlowWarper(_flow_predictor(own.model), own.tolerance)
        corners = RecentCache(functools.partial(dense.corners, count=own.keypoints), frames)
        return dense.KeypointsThroughWarps(flows, corners, own.min_certainty, own.tolerance)
    parts = 1 if settings.effort.crops == "never" else len(CROPS)
    warper = networks.RomaWarper(*load_roma(own), (own.coarse_size, own.fine_size), frames * parts)
    if not own.detector:
        return dense.SamplesOfWarps(warper, own.keypoints, settings.seed)
    detect = networks.DedodeDetector(
        *load_dedode(own.detector, own.dtype), own.detector_size, own.keypoints
    )

    def stored(picture: MatchImage) -> Points:
        return keypoints.array(picture.key, lambda: detect(picture))

    return dense.KeypointsThroughWarps(
        warper, RecentCache(stored, frames), own.min_certainty, own.tolerance
    )
