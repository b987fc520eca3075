"""The `task` section of a pointmap config."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from croco_jax.data.frame_pairs import Overlap
from croco_jax.data.spatial import Chance
from croco_jax.tasks.architecture import Side
from croco_jax.tasks.supervised import SupervisedSettings

_Degrees = Annotated[float, Field(ge=0, le=45)]


class PointmapSettings(SupervisedSettings):
    """The `task` section of DUSt3R and MASt3R. `docs/config.md` describes each key.

    The defaults of the losses are the papers'.
    """

    other_sizes: tuple[tuple[Side, Side], ...] = ()
    metric: bool = False
    float32_heads: bool = True
    # The pairs and their augmentation.
    frame_gap: PositiveInt | None = None
    min_overlap: Overlap = 0.3
    loop_closures: bool = True
    swap: bool = True
    monocular: Chance = 0.0
    max_zoom: Annotated[float, Field(ge=1, le=8)] = 1.0
    turn: _Degrees = 0.0
    shared_turn: _Degrees = 0.0
    mirror: Chance = 0.0
    upside_down: Chance = 0.0
    # The point loss.
    confidence_weight: NonNegativeFloat = 0.2
    # The matching loss, for a model with descriptors.
    matching_weight: NonNegativeFloat = 0.075
    matching_confidence_weight: NonNegativeFloat = 10.0
    temperature: PositiveFloat = 0.05
    matches: Annotated[int, Field(ge=2)] = 8192
    negatives: Annotated[float, Field(ge=0, lt=1)] = 0.5

    @property
    def sizes(self) -> tuple[tuple[int, int], ...]:
        """The distinct (height, width) of training batches, `image_size` first."""
        return tuple(dict.fromkeys((self.image_size, *self.other_sizes)))
