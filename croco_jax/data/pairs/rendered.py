"""The `rooms` section of a config, with which a run renders its own pairs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from croco_jax import files
from croco_jax.data.pairs import building
from croco_jax.data.pairs.settings import PairSettings
from croco_jax.data.pairs.sources import Room


class RoomSettings(PairSettings):
    count: pydantic.PositiveInt
    unseen: pydantic.PositiveInt  # Further rooms, for validation.


class Rendered(NamedTuple):
    training: Path
    unseen: Path


def render_rooms(section: Mapping[str, Any], folder: Path, write: bool = True) -> Rendered:
    """Without `write`, only says where another host puts them."""
    settings = RoomSettings.checked(section, "rooms.")
    # Other settings get other folders, which leaves the data of an existing run as it is.
    folder /= files.digest(settings.stored())[:8]
    rendered = Rendered(folder / "training", folder / "unseen")
    rooms = [Room(number) for number in range(settings.count + settings.unseen)]
    if write:
        for some, out in zip(
            (rooms[: settings.count], rooms[settings.count :]), rendered, strict=True
        ):
            building.build({room.identity(): room for room in some}, out, settings)
    return rendered
