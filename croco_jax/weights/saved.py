"""A model as it comes out of any file or folder."""

from typing import Any, NamedTuple

EXPORT_FORMAT = 1
OURS = "croco_jax"  # In an exported file, the entry for what the official layout cannot say.


class Saved(NamedTuple):
    """Not yet checked against its own architecture.

    Attributes:
        config: The `model` and `task` sections. An encoder alone has no decoder, and of `task`
            only the `image_size`.
        variables: Flax collections of NumPy arrays.
        step: Of the run that it comes from.
        unplaced: Names of tensors in the file that no model here has.
        trained_on: The encoded ids of the images that it, and the models that it started from,
            trained on. None for official weights, and for those of release 0.4.0.
        training_data: A run's datasets and their fingerprints, in words.
    """

    config: dict[str, Any]
    variables: dict[str, Any]
    step: int | None = None
    unplaced: tuple[str, ...] = ()
    trained_on: str | None = None
    training_data: str = ""
