"""The settings of `localize`, which `docs/config.md` lists with their defaults."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from croco_jax.config import Settings
from croco_jax.matching.two_view import Rematching, Verification

UnitInterval = Annotated[float, pydantic.Field(ge=0, le=1)]
Side = Annotated[int, pydantic.Field(ge=16, le=4096)]
Count = Annotated[int, pydantic.Field(ge=8, le=100_000)]


class ImageSettings(Settings):
    """The settings for preparing a frame for matching (`picture.*`).

    Attributes:
        quarter_turns: The clockwise rotations by 90 degrees that make it upright. None reads EXIF.
        crop: The left, top, right and bottom that are kept, as fractions of the upright image.
        longest_side: A larger image is shrunk to this many pixels.
    """

    quarter_turns: Annotated[int, pydantic.Field(ge=0, le=3)] | None
    crop: tuple[UnitInterval, UnitInterval, UnitInterval, UnitInterval]
    longest_side: Side

    @pydantic.field_validator("crop")
    @classmethod
    def _is_a_box(cls, crop: tuple[float, ...]) -> tuple[float, ...]:
        if crop[0] >= crop[2] or crop[1] >= crop[3]:
            raise ValueError("must be the (left, top, right, bottom) that is kept")
        return crop


class SiftSettings(Settings):
    """The settings of the RootSIFT matcher.

    Attributes:
        keypoints: The largest number of keypoints per image.
        ratio: The threshold of Lowe's ratio test.
    """

    name: Literal["sift"]
    keypoints: Count
    ratio: UnitInterval


class RomaSettings(Settings):
    """The settings of the RoMa matcher. Sizes are (height, width).

    Attributes:
        weights: The name or file of RoMa's weights.
        dinov2: The name or file of its encoder, DINOv2 ViT-L/14.
        detector: The name or file of DeDoDe's weights. With None, the warps are sampled instead.
        keypoints: The number of keypoints per image or, without a detector, of samples per pair.
        coarse_size: The input size of RoMa's coarse pass.
        fine_size: The input size of its fine pass.
        detector_size: The input size of DeDoDe.
        min_certainty: A keypoint at which the warp is less certain gets no match.
        tolerance: How near to its match a warped keypoint must land, as a fraction of the longer
            side.
        dtype: The type of the activations.
    """

    name: Literal["roma"]
    weights: str
    dinov2: str
    detector: str | None
    keypoints: Count
    coarse_size: tuple[Side, Side]
    fine_size: tuple[Side, Side]
    detector_size: tuple[Side, Side]
    min_certainty: UnitInterval
    tolerance: UnitInterval
    dtype: Literal["auto", "float32", "bfloat16"]

    @pydantic.field_validator("coarse_size")
    @classmethod
    def _in_patches(cls, size: tuple[int, int]) -> tuple[int, int]:
        if any(side % 14 for side in size):
            raise ValueError("its sides must be multiples of 14")
        return size


class FlowMatcherSettings(Settings):
    """The settings for matching corners through an optical flow model.

    Attributes:
        model: The flow model, as any MODEL.
        keypoints: The largest number of corners per image.
        min_certainty: A corner at which the flow is less certain gets no match.
        tolerance: How near to its match a warped corner must land, as a fraction of the longer
            side. It is also the forward-backward error at which certainty is 0.5.
    """

    name: Literal["flow"]
    model: str
    keypoints: Count
    min_certainty: UnitInterval
    tolerance: Annotated[float, pydantic.Field(gt=0, le=1)]

    @pydantic.field_validator("model")
    @classmethod
    def _is_given(cls, model: str) -> str:
        if not model:
            raise ValueError("give a flow model, as --config.matcher.model=MODEL")
        return model


class Mast3rSettings(Settings):
    """The settings for matching keypoints by a pointmap model's descriptors.

    Attributes:
        model: MASt3R, or any other pointmap MODEL with descriptors.
        keypoints: The largest number of keypoints per image.
        min_confidence: A keypoint whose descriptor has less confidence gets no match.
        radius: How near to each other two keypoints that look alike must land, in the network's
            pixels.
        tolerance: How near two others must land, as a fraction of the longer side. They are used
            only in a pair that has few of the first kind.
        dtype: The type of the activations.
    """

    name: Literal["mast3r"]
    model: Annotated[str, pydantic.Field(min_length=1)]
    keypoints: Count
    min_confidence: NonNegativeFloat
    radius: Annotated[float, pydantic.Field(gt=0, le=16)]
    tolerance: UnitInterval
    dtype: Literal["auto", "float32", "bfloat16"]


class DenseSettings(Settings):
    """The settings of the dense cloud (`dense.*`).

    Attributes:
        model: The pointmap MODEL that predicts each frame's depth, or "matcher" for
            `matcher.model`. None writes no dense cloud.
        max_points: The largest number of points.
    """

    model: Annotated[str, pydantic.Field(min_length=1)] | None = None
    max_points: Annotated[int, pydantic.Field(ge=1000, le=10**9)] = 2_000_000


class PairMatchingSettings(Settings):
    """The settings for choosing the pairs to match (`pairs.*`).

    Attributes:
        neighbours: Each frame is matched with this many frames before it.
        reach: Where those have little parallax, some frames up to this far back are matched too.
        extra: A file of the user's own loop closures.
        retrieved: A frame that is in no order is matched with this many similar frames, which VLAD
            retrieves. It finds loop closures too. 0 turns both off.
    """

    neighbours: Annotated[int, pydantic.Field(ge=1, le=32)]
    reach: Annotated[int, pydantic.Field(ge=1, le=256)]
    extra: str | None
    retrieved: Annotated[int, pydantic.Field(ge=0, le=128)] = 0


class LoopClosureSettings(Settings):
    """The settings of loop closure by image retrieval (`revisits.*`).

    Attributes:
        model: The MODEL whose encoder gives global descriptors. None turns retrieval off.
        min_gap: The frames of a candidate pair are more than this many positions apart.
        max_distance: The largest cosine distance between their descriptors.
        most: The largest number of candidates per frame. None sets no limit.
        min_certainty: A candidate is rejected if the mean certainty of its warps is lower.
        min_inliers: A candidate is rejected if it has fewer inliers.
    """

    model: str | None
    min_gap: NonNegativeInt
    max_distance: NonNegativeFloat
    most: PositiveInt | None
    min_certainty: UnitInterval
    min_inliers: PositiveInt


class SfmSettings(Settings):
    """The settings of structure from motion (`sfm.*`).

    Attributes:
        mapper: COLMAP's mapper. With None, motions come from essential matrices alone.
        window: The number of frames that are reconstructed at once. None takes all.
        enough: Short tracks are dropped as long as every pair keeps this many matches.
        refine_distortion: Whether bundle adjustment refines the distortion of intrinsics that were
            given without one.
        join: Whether to join submaps by their common points, scale the others by speed, and repair
            a reconstructed motion that the pair's own matches contradict.
    """

    mapper: Literal["incremental", "global"] | None
    window: Annotated[int, pydantic.Field(ge=8)] | None
    enough: Annotated[int, pydantic.Field(ge=50)] | None
    refine_distortion: bool
    join: bool


class LocalizeSettings(Settings):
    """A whole `localize` config.

    Attributes:
        seed: Seeds RANSAC, the sampling of matches and COLMAP.
        step: The median distance between frames in metres, which gives the result its scale.
        travel: The camera's direction along its optical axis, if known. It gives the sign of a
            translation that comes from an essential matrix.
        max_seconds: Frames further apart in time get no motion, unless a submap holds both.
        check_camera: Whether to refuse a zoom, and intrinsics that the reconstruction contradicts.
        picture: How a frame is rotated, cropped and shrunk for matching.
        matcher: The feature matcher.
        effort: Re-matching of pairs with few inliers.
        verification: Geometric verification.
        pairs: Sequential matching.
        revisits: Loop closure by image retrieval.
        sfm: Structure from motion.
        dense: The dense cloud.
    """

    seed: Annotated[int, pydantic.Field(ge=0, lt=2**31)]
    step: PositiveFloat | None
    travel: Literal["forwards", "backwards"] | None
    max_seconds: PositiveFloat | None
    check_camera: bool = True
    picture: ImageSettings
    matcher: Annotated[
        SiftSettings | RomaSettings | FlowMatcherSettings | Mast3rSettings,
        pydantic.Field(discriminator="name"),
    ]
    effort: Rematching
    verification: Verification
    pairs: PairMatchingSettings
    revisits: LoopClosureSettings
    sfm: SfmSettings
    dense: DenseSettings = DenseSettings()

    @property
    def has_keypoints(self) -> bool:
        """Whether pairs share keypoints. Samples of a dense warp do not, and so form no tracks."""
        return not isinstance(self.matcher, RomaSettings) or bool(self.matcher.detector)

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.sfm.mapper and not self.has_keypoints:
            raise ValueError("sfm.mapper needs keypoints, so matcher.detector must be set")
        if self.dense.model == "matcher" and not isinstance(self.matcher, Mast3rSettings):
            raise ValueError("this matcher has no pointmaps, so dense.model must name a MODEL")
        if self.pairs.extra == "":
            raise ValueError("this config needs a file of pairs, as --config.pairs.extra=FILE")
        if not self.sfm.mapper and (self.revisits.model or self.pairs.extra):
            raise ValueError("loop closure (revisits.model, pairs.extra) needs an sfm.mapper")
        return self
