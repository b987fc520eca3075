"""What a user can choose about making pairs."""

from typing import Annotated

import pydantic

from croco_jax.config import Settings


class PairSettings(Settings):
    """See `croco-jax pairs --help` for the meaning of each."""

    min_overlap: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    max_pairs: pydantic.PositiveInt | None = None
    size: Annotated[int, pydantic.Field(ge=16, le=4096)] = 256
    frames: tuple[int, int] | None = None
    spread: Annotated[float, pydantic.Field(ge=0.02, le=1)] = 1.0
    seed: pydantic.NonNegativeInt = 0
