"""The choice of the checkpoint from which a run resumes, when some may be damaged.

A checkpoint is set aside only on evidence against it: a file is missing or fails its checksum.
Any other failure to read it, such as a bucket that is out of reach, ends the command and changes
nothing.
"""

import contextlib
import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from croco_jax.errors import DamagedFileError
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import checkpoint_files, checkpoints
from croco_jax.weights.checkpoint_files import DamagedCheckpointError, step_folder
from croco_jax.weights.checkpoints import UnreadableCheckpointError

_log = logging.getLogger(__name__)


class _MetadataForm(pydantic.BaseModel):
    """What resuming needs of a checkpoint's metadata."""

    config: dict[str, Any]
    data: dict[str, Any]
    total_steps: int
    scalars: dict[str, float]
    best: dict[Literal["step", "loss"], float] | None


class Resumption(NamedTuple):
    """Where a run continues.

    Attributes:
        metadata: That of the latest intact checkpoint, or None if the run starts at step 0.
        damaged: What is wrong with each later checkpoint, by its step.
    """

    metadata: dict[str, Any] | None
    damaged: dict[int, DamagedCheckpointError]


def _read_metadata(run: Path, step: int) -> dict[str, Any]:
    """Reads a checkpoint's metadata and, if it has no checksum, checks its form instead."""
    metadata = checkpoints.read_metadata(folder := step_folder(run, step))
    if not metadata["has_checksums"]:
        fault = f"{folder / checkpoints.METADATA}: is damaged"
        try:
            TrainSettings.of(_MetadataForm.model_validate(metadata).config)
        except ValueError as error:
            raise UnreadableCheckpointError(fault) from error
        if metadata["step"] != step:
            raise UnreadableCheckpointError(fault)
    return metadata


def latest_metadata(run: Path) -> dict[str, Any] | None:
    """Returns the latest metadata of `run` that is not damaged. No other file is verified."""
    for step in reversed(checkpoints.saved_steps(run)):
        with contextlib.suppress(DamagedCheckpointError):
            return _read_metadata(run, step)
    return None


def _verified_metadata(run: Path, step: int, read_arrays: bool) -> dict[str, Any]:
    metadata, folder = _read_metadata(run, step), step_folder(run, step)
    if metadata["has_checksums"] or (folder / checkpoint_files.CHECKSUMS).exists():
        checkpoint_files.verify(folder)
    elif read_arrays:
        checkpoints.read_item(folder / "variables")
        checkpoints.read_item(folder / "optimizer")
    return metadata


def find(run: Path, checkpoint_every: int, read_arrays: bool) -> Resumption:
    """Finds the latest intact checkpoint of `run`, and writes nothing.

    Args:
        run: The run's folder.
        checkpoint_every: The steps between checkpoints. With no intact checkpoint, the run starts
            again only if that loses no more than these.
        read_arrays: Whether to test a checkpoint of release 0.4.0, which has no checksums, by
            reading it. If that fails, it counts as damaged only if an earlier one can be read.

    Raises:
        DamagedFileError: If no checkpoint is intact, which suggests a common cause.
    """
    damaged: dict[int, DamagedCheckpointError] = {}
    for step in reversed(checkpoints.saved_steps(run)):
        try:
            with checkpoint_files.reaching(run):
                return Resumption(_verified_metadata(run, step, read_arrays), damaged)
        except DamagedCheckpointError as error:
            damaged[step] = error
    in_doubt = any(isinstance(error, UnreadableCheckpointError) for error in damaged.values())
    if in_doubt or max(damaged, default=0) > checkpoint_every:
        faults = "".join(f"  {error.fault}\n" for error in list(damaged.values())[:5])
        raise DamagedFileError(
            f"{run}: none of its checkpoints can be resumed, and all are left as they are:\n"
            f"{faults}Restore one from a copy, or start again in another --workdir. If a step's "
            "weights are intact, --config.init_from can name its folder."
        )
    return Resumption(None, damaged)


def set_aside_damaged(run: Path, resumption: Resumption) -> None:
    """Makes the checkpoint of `resumption` the latest of `run`, and its best one usable.

    One host calls it, while it holds the run's lock and before the others look for checkpoints.
    """
    checkpoint_files.delete_unfinished(run)
    start = resumption.metadata["step"] if resumption.metadata else 0
    for step, error in resumption.damaged.items():
        _set_aside(run, step, error, f"The run continues from step {start:,}.")
    while (best := checkpoints.best_checkpoint(run)) and best["step"] != start:
        folder = step_folder(run, best["step"])
        try:
            if checkpoints.read_metadata(folder)["has_checksums"]:
                checkpoint_files.verify(folder, checkpoints.MODEL_ITEMS)
            return
        except DamagedCheckpointError as error:
            _set_aside(run, best["step"], error, "It had the lowest validation loss.")


def _set_aside(run: Path, step: int, error: DamagedCheckpointError, consequence: str) -> None:
    target = checkpoint_files.set_aside(step_folder(run, step))
    _log.warning(f"{error.fault}. This checkpoint is set aside as {target}. {consequence}")
