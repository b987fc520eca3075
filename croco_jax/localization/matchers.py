"""Builds the matcher that a config describes, and loads its weights.

The functions that load a network import JAX, Flax and Orbax themselves, so that SIFT does without.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from croco_jax.errors import InputError
from croco_jax.localization.settings import (
    FlowMatcherSettings,
    LocalizeSettings,
    Mast3rSettings,
    RomaSettings,
    SiftSettings,
)
from croco_jax.matching import mast3r, sift
from croco_jax.matching.matcher import Matcher, MatchImage, Points, RecentCache
from croco_jax.matching.two_view import CROPS
from croco_jax.utils import files
from croco_jax.utils.stage import Stage

if TYPE_CHECKING:
    from croco_jax.localization.pointmap_model import PointmapModel
    from croco_jax.models.dedode import DeDoDe
    from croco_jax.models.roma import RoMa


class PointmapModels(NamedTuple):
    """The pointmap models that match and that give the dense cloud, which are often one."""

    matcher: "PointmapModel | None" = None
    dense: "PointmapModel | None" = None


def load_pointmap_models(
    settings: LocalizeSettings, open_stage: Callable[..., Stage]
) -> PointmapModels:
    """Loads those that `settings` name. `open_stage` takes a cache's name and its dependencies."""
    config, dense_name, matcher = settings.matcher, settings.dense.model, None

    def load(section: str, name: str) -> "PointmapModel":
        from croco_jax.localization.pointmap_model import PointmapModel

        dtype = getattr(config, "dtype", "auto")
        stage = open_stage(f"{section}_encodings", name, _weights_version(name), dtype)
        return PointmapModel(name, f"{section}.model", dtype, stage)

    if isinstance(config, Mast3rSettings):
        matcher = load("matcher", config.model)
        if not matcher.has_descriptors:
            raise InputError(
                f"matcher.model={config.model}: has no descriptors to match by, as MASt3R has. It "
                "can still give a dense cloud, with --config=localize/sift_sfm "
                f"--config.dense.model={config.model}"
            )
        if dense_name in ("matcher", config.model):
            return PointmapModels(matcher, matcher)
    return PointmapModels(matcher, load("dense", dense_name) if dense_name else None)


def build(
    settings: LocalizeSettings, keypoint_stage: Stage, pointmaps: "PointmapModel | None" = None
) -> Matcher:
    """Returns the matcher of `settings`. Its keypoints are cached in `keypoint_stage`.

    MASt3R's matcher needs its model, as `pointmaps`.
    """
    config = settings.matcher
    cached_frames = max(settings.pairs.neighbours, settings.pairs.reach) + 2
    if isinstance(config, SiftSettings):
        return sift.Sift(config.keypoints, config.ratio, cached_frames, keypoint_stage)

    if isinstance(config, Mast3rSettings):
        assert pointmaps
        detect = functools.partial(mast3r.detect, count=config.keypoints, stage=keypoint_stage)
        return mast3r.ReciprocalKeypoints(
            functools.partial(pointmaps.transfer, count=config.keypoints),
            RecentCache(detect, cached_frames),
            config.min_confidence,
            config.radius,
            config.tolerance,
        )

    from croco_jax.matching import dense, networks

    if isinstance(config, FlowMatcherSettings):
        flow_warper = dense.FlowWarper(_flow_predictor(config.model), config.tolerance)
        corners = functools.partial(dense.detect_corners, count=config.keypoints)
        return dense.KeypointsThroughWarps(
            flow_warper, RecentCache(corners, cached_frames), config.min_certainty, config.tolerance
        )

    crops_per_frame = 1 if settings.effort.crops == "never" else len(CROPS)
    sizes = config.coarse_size, config.fine_size
    warper = networks.RomaWarper(*load_roma(config), sizes, cached_frames * crops_per_frame)
    if not config.detector:
        return dense.SamplesOfWarps(warper, config.keypoints, settings.seed)
    detector = networks.DedodeDetector(
        *load_dedode(config.detector, config.dtype), config.detector_size, config.keypoints
    )

    def keypoints(image: MatchImage) -> Points:
        return keypoint_stage.array(image.key, lambda: detector(image))

    return dense.KeypointsThroughWarps(
        warper, RecentCache(keypoints, cached_frames), config.min_certainty, config.tolerance
    )


def sift_detector(
    settings: LocalizeSettings, keypoint_stage: Stage
) -> Callable[[MatchImage], sift.Features]:
    """Returns the detector for retrieval, which shares its features with the SIFT matcher."""
    count = (
        settings.matcher.keypoints
        if isinstance(settings.matcher, SiftSettings | Mast3rSettings)
        else 1000
    )
    return functools.partial(sift.detect, count=count, stage=keypoint_stage)


def signature(settings: LocalizeSettings) -> list[Any]:
    """Returns what cached matches depend on: the matcher's settings and its weights' versions."""
    versions = [_weights_version(name) for name in _model_names(settings)]
    return [settings.matcher.model_dump(), versions]


def require_extras(settings: LocalizeSettings) -> None:
    """Raises an `InputError` before any work if a model needs an extra that is not installed."""
    for name in filter(
        None, [*_model_names(settings), settings.revisits.model, settings.dense.model]
    ):
        from croco_jax.weights import model_files

        model_files.require_extras(name)


def _model_names(settings: LocalizeSettings) -> list[str]:
    values = settings.matcher.model_dump()
    return [values[key] for key in ("weights", "dinov2", "detector", "model") if values.get(key)]


def _weights_version(name: str) -> Any:
    """Returns a file's size and time, or the latest checkpoint of a run, which may train on."""
    from croco_jax.weights import checkpoints

    path = files.any_path(name)
    return files.size_and_mtime(path) or (path.is_dir() and str(checkpoints.latest(path)))


def load_roma(settings: RomaSettings) -> tuple["RoMa", dict[str, Any]]:
    """Returns RoMa and its variables, which include those of its DINOv2 encoder."""
    import jax
    import jax.numpy as jnp

    from croco_jax.models.roma import RoMa
    from croco_jax.tasks import descriptors
    from croco_jax.training import devices
    from croco_jax.weights import matchers as weights

    compute = devices.configure(settings.dtype)
    variables = weights.read(settings.weights, weights.roma)
    encoder, encoder_variables = descriptors.read_encoder(settings.dinov2, compute)
    if (encoder.width, encoder.patch_size, encoder.layer_scale) != (1024, 14, True):
        raise InputError(f"{settings.dinov2}: is not DINOv2 ViT-L/14, which RoMa needs")
    model = RoMa(encoder.clone(grid_offset=0.1), compute.dtype)
    variables.setdefault("params", {})["encoder"] = encoder_variables["params"]

    def encode_and_match(model: RoMa, image: jax.Array) -> Any:
        encoding = model.encode(image, image)
        return model(encoding, encoding)

    blank = jnp.zeros((1, 28, 28, 3))
    initialize = functools.partial(model.init, jax.random.key(0), blank, method=encode_and_match)
    _check_shapes(settings.weights, "RoMa", variables, jax.eval_shape(initialize))
    return model, variables


def load_dedode(name: str, dtype: str) -> tuple["DeDoDe", dict[str, Any]]:
    """Returns the DeDoDe detector with activations of `dtype`, and the variables in `name`."""
    import jax
    import jax.numpy as jnp

    from croco_jax.models.dedode import DeDoDe
    from croco_jax.training import devices
    from croco_jax.weights import matchers as weights

    model, variables = DeDoDe(devices.configure(dtype).dtype), weights.read(name, weights.dedode)
    initialize = functools.partial(model.init, jax.random.key(0), jnp.zeros((1, 16, 16, 3)))
    _check_shapes(name, "the DeDoDe detector L", variables, jax.eval_shape(initialize))
    return model, variables


def _check_shapes(name: str, network: str, variables: Any, expected: Any) -> None:
    """Refuses `variables` that lack an `expected` array, or have it in another shape."""
    from croco_jax.weights import model_files

    mismatches = model_files.shape_mismatches(variables, expected)
    if keys := [key for key, (_, expected_shape) in mismatches.items() if expected_shape]:
        raise InputError(f"{name}: does not hold the weights of {network}; {keys[0]} does not fit")


def _flow_predictor(name: str) -> Callable[[Any, Any], dict[str, Any]]:
    """Loads a flow model, as the function that `dense.FlowWarper` takes."""
    import jax.numpy as jnp

    from croco_jax.inference import model as inference
    from croco_jax.losses import dense as losses
    from croco_jax.tasks.flow_stereo import Flow
    from croco_jax.training import devices

    devices.configure()
    model = inference.load(name)
    if not isinstance(task := model.task, Flow):
        raise InputError(f"matcher.model={name}: is not a flow model")

    def predict(first: Any, second: Any) -> dict[str, Any]:
        outputs = model.predict(first, second)
        if "uncertainty" not in outputs:
            return outputs
        # The Laplacian's scale is the expected error, in pixels of the size that the model saw.
        log_scale = losses.log_scale(jnp.asarray(outputs["uncertainty"]), task.settings.scale)
        shrunk_by = first.shape[0] / task.working_size(first.shape[:2])[0]
        return outputs | {"error": shrunk_by * np.exp(log_scale)}

    return predict
