"""What a user can choose about making pairs."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic

from croco_jax.config import Settings
from croco_jax.data import splits

_Item = TypeVar("_Item")
_Share = Annotated[float, pydantic.Field(ge=0, lt=1)]
_BETWEEN = 0.03  # Of a capture, which neither split gets.
_ALWAYS_STORED = {"min_overlap", "max_pairs", "size", "frames", "spread", "seed"}


class PairSettings(Settings):
    """See `croco-jax pairs --help` for the meaning of each. `split` is that of one part."""

    min_overlap: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    max_pairs: pydantic.PositiveInt | None = None
    size: Annotated[int, pydantic.Field(ge=16, le=4096)] = 256
    frames: tuple[int, int] | None = None
    spread: Annotated[float, pydantic.Field(ge=0.02, le=1)] = 1.0
    seed: pydantic.NonNegativeInt = 0
    method: Literal["mined", "consecutive", "transformed"] = "mined"
    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    hold_out_scenes: _Share | None = None
    hold_out_frames: _Share | None = None
    split: Literal["train", "validation"] = "train"

    @pydantic.model_validator(mode="after")
    def _one_way_to_hold_out(self) -> Self:
        if self.hold_out_scenes and self.hold_out_frames:
            raise ValueError("hold out either scenes or frames")
        return self

    def stored(self) -> dict[str, Any]:
        """What a part depends on. Newer keys' defaults are left out, so older parts stay valid."""
        changed = self.model_dump(exclude_defaults=True, exclude={"hold_out_scenes"})
        return self.model_dump(include=_ALWAYS_STORED) | changed

    def takes(self, number: int) -> bool:
        first, last = self.frames or (0, math.inf)
        return first <= number <= last

    def stretch(self, frames: Sequence[_Item], number: Callable[[_Item], int]) -> list[_Item]:
        """Those of a capture's frames, in order of time, that this part may use."""
        taken = [frame for frame in frames if self.takes(number(frame))]
        if not self.hold_out_frames:
            return taken
        held_out = len(taken) - round(len(taken) * (1 - self.hold_out_frames))
        assigned = splits.of_frames(len(taken), held_out, splits.VALIDATION, _BETWEEN)
        return [frame for frame, split in zip(taken, assigned, strict=True) if split == self.split]
