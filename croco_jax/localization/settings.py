"""The keys of a `localize` config. `docs/config.md` gives their meanings."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from croco_jax.config import Settings
from croco_jax.matching.two_view import Rematching, Verification

Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Side = Annotated[int, pydantic.Field(ge=16, le=4096)]
Count = Annotated[int, pydantic.Field(ge=8, le=100_000)]


class ImageSettings(Settings):
    quarter_turns: Annotated[int, pydantic.Field(ge=0, le=3)] | None
    crop: tuple[Share, Share, Share, Share]
    longest_side: Side

    @pydantic.field_validator("crop")
    @classmethod
    def _is_a_box(cls, crop: tuple[float, ...]) -> tuple[float, ...]:
        if crop[0] >= crop[2] or crop[1] >= crop[3]:
            raise ValueError("must be the (left, top, right, bottom) that is kept")
        return crop


class SiftSettings(Settings):
    name: Literal["sift"]
    keypoints: Count
    ratio: Share


class RomaSettings(Settings):
    name: Literal["roma"]
    weights: str
    dinov2: str
    detector: str | None
    keypoints: Count
    coarse_size: tuple[Side, Side]
    fine_size: tuple[Side, Side]
    detector_size: tuple[Side, Side]
    min_certainty: Share
    tolerance: Share
    dtype: Literal["auto", "float32", "bfloat16"]

    @pydantic.field_validator("coarse_size")
    @classmethod
    def _in_patches(cls, size: tuple[int, int]) -> tuple[int, int]:
        if any(side % 14 for side in size):
            raise ValueError("its sides must be multiples of 14")
        return size


class FlowMatcherSettings(Settings):
    name: Literal["flow"]
    model: str
    keypoints: Count
    min_certainty: Share
    tolerance: Annotated[float, pydantic.Field(gt=0, le=1)]

    @pydantic.field_validator("model")
    @classmethod
    def _is_given(cls, model: str) -> str:
        if not model:
            raise ValueError("give a flow model, as --config.matcher.model=MODEL")
        return model


class PairMatchingSettings(Settings):
    neighbours: Annotated[int, pydantic.Field(ge=1, le=32)]
    reach: Annotated[int, pydantic.Field(ge=1, le=256)]
    extra: str | None


class LoopClosureSettings(Settings):
    model: str | None
    min_gap: NonNegativeInt
    max_distance: NonNegativeFloat
    most: PositiveInt | None
    min_certainty: Share
    min_inliers: PositiveInt


class SfmSettings(Settings):
    mapper: Literal["incremental", "global"] | None
    window: Annotated[int, pydantic.Field(ge=8)] | None
    enough: Annotated[int, pydantic.Field(ge=50)] | None
    refine_distortion: bool
    join: bool


class LocalizeSettings(Settings):
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**31)]
    step: PositiveFloat | None
    travel: Literal["forwards", "backwards"] | None
    max_seconds: PositiveFloat | None
    check_camera: bool = True
    picture: ImageSettings
    matcher: Annotated[
        SiftSettings | RomaSettings | FlowMatcherSettings, pydantic.Field(discriminator="name")
    ]
    effort: Rematching
    verification: Verification
    pairs: PairMatchingSettings
    revisits: LoopClosureSettings
    sfm: SfmSettings

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> Self:
        if isinstance(self.matcher, RomaSettings) and not self.matcher.detector and self.sfm.mapper:
            raise ValueError("sfm.mapper needs keypoints, so matcher.detector must be set")
        if self.pairs.extra == "":
            raise ValueError("this config needs a file of pairs, as --config.pairs.extra=FILE")
        if not self.sfm.mapper and (self.revisits.model or self.pairs.extra):
            raise ValueError("revisits and extra pairs are of use only with an sfm.mapper")
        return self
