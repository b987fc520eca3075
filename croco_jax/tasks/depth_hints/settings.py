"""The config of Depth Hints, the networks that it describes, and their warm start."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import PositiveFloat

from croco_jax.config import Settings, flatten
from croco_jax.data import spatial
from croco_jax.data.photometric import Photometric
from croco_jax.errors import InputError
from croco_jax.losses.depth_hints import Distance, Rule
from croco_jax.models.compute import Compute
from croco_jax.models.monodepth import Monodepth, PoseDecoder, UNetDecoder
from croco_jax.models.resnet import ResNet
from croco_jax.tasks import heads
from croco_jax.tasks.architecture import Architecture, Side, grid_of
from croco_jax.tasks.training_camera import TrainingCamera
from croco_jax.weights import model_files, monodepth
from croco_jax.weights.checkpoints import SavedModel


class DepthHintsSettings(Settings):
    """The `task` section of Depth Hints. `docs/config.md` describes each key."""

    image_size: tuple[Side, Side]
    frames: Literal["stereo", "mono_stereo"] = "stereo"
    hint_loss: Rule = "selective"
    distance: Distance = "log_l1"
    hints: Literal["fused", "random"] = "fused"
    left_right_check: PositiveFloat | None = None
    automask: bool = True
    smoothness: pydantic.NonNegativeFloat = 0.0
    mirror: spatial.Chance = 0.5
    color: Photometric = Photometric()
    start_depth: Annotated[float, pydantic.Field(gt=0.1, lt=100)] | None = None
    unit: PositiveFloat | None = None
    focal: PositiveFloat | None = None
    shared_focal_y: PositiveFloat | None = None
    cameras: tuple[TrainingCamera, ...] = ()
    baselines: tuple[tuple[PositiveFloat, PositiveFloat], ...] = ()
    post_process: bool = False
    test_post_process: bool = True
    max_depth: PositiveFloat = 80.0
    median_scaling: bool = False
    improved_truth: str = ""


class _ResNetSettings(Settings):
    depth: Literal[18, 50]
    width: Annotated[int, pydantic.Field(gt=0, le=1024, multiple_of=4)]


class _ResNetModelSettings(Settings):
    resnet: _ResNetSettings


def make_module(
    settings: DepthHintsSettings, model: Mapping[str, Any], compute: Compute
) -> Monodepth:
    """Returns the depth network, with a pose network for `task.frames=mono_stereo`.

    Args:
        settings: The config's `task` section.
        model: Its `model` section, which has `resnet` alone or describes a ViT with a dense head.
        compute: The type of the activations, and whether to use rematerialisation.
    """
    channels = 3 if settings.hint_loss == "uncertain" else 1
    size = settings.image_size
    depth, width = 18, 64  # Beside a ViT, the pose encoder is a ResNet-18.
    parts: list[Any]
    if "resnet" in model:
        resnet = _ResNetModelSettings.checked(model, "model.").resnet
        depth, width = resnet.depth, resnet.width
        if any(side % 32 or side < 64 for side in size):
            raise InputError(f"task.image_size={size}: must be multiples of 32, from 64")
        parts = [
            ResNet(depth, width, compute.dtype, compute.remat),
            UNetDecoder(channels, width // 4, compute.dtype),
        ]
    else:
        vit = Architecture.checked(model, "model.")
        if vit.decoder or not vit.head or not heads.is_among(vit.head.kind, heads.DENSE):
            raise InputError("model: this task takes no decoder, and a dense head such as dpt")
        encoder = vit.make_encoder(grid_of(size, vit.patch_size), compute)
        parts = [encoder, vit.head.make(channels, (encoder.depth, 0), compute)]
    if settings.frames == "mono_stereo":
        parts += [
            ResNet(depth, width, compute.dtype, compute.remat),
            PoseDecoder(4 * width, compute.dtype),
        ]
    return Monodepth(*parts)


class ResNetWarmStart:
    """The `WarmStartRules` of a ResNet, which needs weights of the same depth and width."""

    def read(self, config: dict[str, Any]) -> SavedModel:
        """Reads the ResNet that `init_from` names, which also starts the pose encoder."""
        pretrained = model_files.read_model(config["init_from"])
        if pretrained.config["model"] != config["model"]:
            needed = "a ViT (depth_hints/croco_b16)"
            if monodepth.is_resnet(pretrained.config):
                sizes = flatten(pretrained.config["model"])
                needed = " ".join(f"--config.model.{key}={value}" for key, value in sizes.items())
            raise InputError(f"init_from={config['init_from']}: needs {needed}")
        return pretrained._replace(variables=monodepth.with_pose_encoder(pretrained.variables))

    def adapt_config(
        self, config: dict[str, Any], pretrained: dict[str, Any], explicit: Collection[str]
    ) -> None:
        """Changes nothing, since a ResNet inherits no sizes."""

    def check_transfer(
        self, config: dict[str, Any], pretrained: dict[str, Any], loaded: Collection[str]
    ) -> None:
        """Accepts any transfer, since `read` has required the same architecture."""
