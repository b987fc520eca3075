"""Orbax checkpoints, and `SavedModel`, the form in which weights from any source are read.

A checkpoint is the folder `<run>/checkpoints/<step>/`, with the items `variables`, `optimizer` and
`about` (JSON metadata). The metadata holds the config, so a step's folder is a whole model wherever
it is copied.
"""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from croco_jax.errors import InputError, RunError
from croco_jax.utils import buckets, files, host

FORMAT = 1  # The format version of checkpoints.
FOLDER = "checkpoints"
_COMMITTED = "commit_success.txt"  # The last file that Orbax writes of a step.

EXPORT_FORMAT = 1  # The format version of exported files.
EXPORT_KEY = (
    "croco_jax"  # An export's key for the metadata that the official layout has no place for.
)


class SavedModel(NamedTuple):
    """A model's config and variables as read from storage, not yet checked against each other.

    Attributes:
        config: The `model` and `task` sections. For an encoder alone, the decoder is None and
            `task` has at most the `image_size`.
        variables: The Flax collections, as NumPy arrays.
        step: The training step, if it comes from a checkpoint.
        unplaced: The names of the file's tensors that no name table maps to a variable.
        trained_on: The encoded ids of the images that it, and the models that it was warm-started
            from, trained on. None for official weights, and for those of release 0.4.0.
        training_data: A description of the run's datasets, with their fingerprints.
    """

    config: dict[str, Any]
    variables: dict[str, Any]
    step: int | None = None
    unplaced: tuple[str, ...] = ()
    trained_on: str | None = None
    training_data: str = ""


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turns any failure to read the checkpoint `folder` into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Orbax wraps what TensorStore reports in a bare Exception.
        raise InputError(
            f"{folder}: the checkpoint cannot be read ({str(error)[:300]}); move it away to fall "
            "back on an earlier one"
        ) from error


def check_folder(run: Path | str) -> None:
    """Refuses a `run` folder whose path has a character that Orbax would misread."""
    # Orbax reads the path as a glob pattern, and then silently saves unreadable checkpoints.
    # It also reads a bucket's path as a URL, and drops what follows a # or a ?.
    names = [run] if buckets.is_bucket_path(run) else [Path(run).absolute(), Path(run).resolve()]
    for character in "[#?*" if buckets.is_bucket_path(run) else "[":
        if any(character in str(name) for name in names):
            raise InputError(
                f"{names[0]}: checkpoints cannot be saved under a path with '{character}' in it"
            )


def saved_steps(run: Path) -> list[int]:
    """Returns the steps of a run's finished checkpoints, in increasing order.

    Orbax renames a local step's folder when it is finished, and marks one in a bucket with a file.
    """
    entries = files.list_folder(run / FOLDER) if (run / FOLDER).is_dir() else []
    steps = [entry for entry in entries if entry.name.isdecimal()]
    if buckets.is_bucket_path(run):
        done = host.map_in_threads(lambda step: (step / _COMMITTED).exists(), steps)
        steps = list(itertools.compress(steps, done))
    return [int(step.name) for step in steps]


def latest(run: Path) -> Path | None:
    """Returns the folder of a run's latest checkpoint, or None if it has none."""
    steps = saved_steps(run)
    return run / FOLDER / str(steps[-1]) if steps else None


def read_metadata(folder: Path) -> dict[str, Any]:
    """Reads the JSON metadata of the checkpoint `folder`, and checks its format version."""
    with _reading(folder):
        metadata = files.read_json(folder / "about" / "metadata")
    files.check_format(folder, metadata, FORMAT)
    return metadata


def read_run(path: Path) -> SavedModel:
    """Reads the model of a checkpoint. `path` is a step's folder, or a run's for its latest."""
    last = latest(path)
    folder = files.absolute(last or path)
    if not last and not (folder / "about").is_dir():
        raise InputError(f"{path}: is neither a run's folder with a checkpoint nor a step in one")
    metadata = read_metadata(folder)
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
        shapes = reader.metadata(folder / "variables").item_metadata.tree
        # As NumPy arrays, because the devices that saved them may not be here.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        variables = reader.restore(folder / "variables", restore_args=as_numpy)
    return SavedModel(
        metadata["config"],
        variables,
        metadata["step"],
        trained_on=metadata.get("trained_on"),
        training_data=metadata.get("data", {}).get("data.path", ""),
    )


def _validation_loss(metrics: dict[str, float]) -> float:
    return metrics["loss"]


class Checkpoints:
    """The checkpoints of one run, which are saved in the background.

    The checkpoint with the lowest validation loss is always kept.

    Args:
        run: The run's folder.
        last: How many of the latest checkpoints to keep.
        every: An interval in steps at which checkpoints are kept too, or None.
    """

    def __init__(self, run: Path, last: int, every: int | None):
        policies = ocp.checkpoint_managers
        keep = [
            policies.LatestN(last),
            policies.BestN(
                get_metric_fn=_validation_loss,
                reverse=True,
                n=1,
                keep_checkpoints_without_metrics=False,
            ),
            *([policies.EveryNSteps(every)] if every else []),
        ]
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(keep),
            best_fn=_validation_loss,
            best_mode="min",
            cleanup_tmp_directories=True,
        )
        self._folder = files.absolute(run) / FOLDER
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(
        self,
        step: int,
        variables: Any,
        optimizer: Any,
        about: dict[str, Any],
        validation_loss: float | None,
    ) -> None:
        """Starts a save, and returns once the arrays are copied and may be donated.

        Args:
            step: The number of training steps done.
            variables: The model's Flax collections.
            optimizer: The optimiser's state.
            about: The metadata to store as JSON, which includes the config.
            validation_loss: The loss by which the best checkpoint is chosen, if there is one.
        """
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(variables),
            optimizer=ocp.args.StandardSave(optimizer),
            about=ocp.args.JsonSave({"format": FORMAT, "step": step, **about}),
        )
        metrics = None if validation_loss is None else {"loss": validation_loss}
        with self._writing():
            self._manager.save(step, args=items, metrics=metrics, force=True)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._writing():
            self._manager.check_for_errors()

    def restore(self, step: int, variables: Any, optimizer: Any) -> tuple[Any, Any]:
        """Returns the variables and the optimiser's state that were saved at `step`.

        `variables` and `optimizer` are trees of shapes with shardings, which the results follow.
        """
        items = ocp.args.Composite(
            variables=ocp.args.StandardRestore(variables),
            optimizer=ocp.args.StandardRestore(optimizer),
        )
        with _reading(self._folder / str(step)):
            restored = self._manager.restore(step, args=items)
        return restored["variables"], restored["optimizer"]

    def close(self) -> None:
        """Waits for the save in progress, and closes the manager."""
        with self._writing():
            self._manager.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(
                f"{self._folder}: a checkpoint could not be saved ({str(error)[:1000]}). The "
                "earlier ones are intact; when the cause is gone, run the same command again."
            ) from error
