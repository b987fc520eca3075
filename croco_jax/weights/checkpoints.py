"""A model as it comes out of any file or folder.

Orbax checkpoints: `<run>/checkpoints/<step>/{variables,optimizer,about}`.

A step's folder holds the config too, so it is a whole model wherever it is copied.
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

EXPORT_FORMAT = 1
OURS = "croco_jax"  # In an exported file, the entry for what the official layout cannot say.


class SavedModel(NamedTuple):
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


FORMAT = 1
FOLDER = "checkpoints"
_COMMITTED = "commit_success.txt"  # The last file that Orbax writes of a step.


@contextlib.contextmanager
def _reading(folder: Path) -> Iterator[None]:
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
    # Orbax reads the path as a glob pattern, and then saves unreadable checkpoints without a word.
    # It also reads a bucket's path as a URL, and drops what follows a # or a ?.
    names = [run] if buckets.is_bucket_path(run) else [Path(run).absolute(), Path(run).resolve()]
    for sign in "[#?*" if buckets.is_bucket_path(run) else "[":
        if any(sign in str(name) for name in names):
            raise InputError(
                f"{names[0]}: checkpoints cannot be saved under a path with '{sign}' in it"
            )


def saved_steps(run: Path) -> list[int]:
    """Only finished ones. Orbax renames a finished local step, and marks one in a bucket."""
    entries = files.list_folder(run / FOLDER) if (run / FOLDER).is_dir() else []
    steps = [entry for entry in entries if entry.name.isdecimal()]
    if buckets.is_bucket_path(run):
        done = host.map_in_threads(lambda step: (step / _COMMITTED).exists(), steps)
        steps = list(itertools.compress(steps, done))
    return [int(step.name) for step in steps]


def latest(run: Path) -> Path | None:
    """The folder of the run's last checkpoint."""
    steps = saved_steps(run)
    return run / FOLDER / str(steps[-1]) if steps else None


def read_metadata(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        about = files.read_json(folder / "about" / "metadata")
    files.check_format(folder, about, FORMAT)
    return about


def read_run(path: Path) -> SavedModel:
    """The latest step of a run's folder, or the step whose folder is given."""
    last = latest(path)
    folder = files.absolute(last or path)
    if not last and not (folder / "about").is_dir():
        raise InputError(f"{path}: is neither a run's folder with a checkpoint nor a step in one")
    about = read_metadata(folder)
    with _reading(folder), ocp.PyTreeCheckpointer() as reader:
        shapes = reader.metadata(folder / "variables").item_metadata.tree
        # As NumPy arrays, because the devices that saved them may not be here.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        variables = reader.restore(folder / "variables", restore_args=as_numpy)
    data = about.get("trained_on"), about.get("data", {}).get("data.path", "")
    return SavedModel(about["config"], variables, about["step"], (), *data)


def _validation_loss(metrics: dict[str, float]) -> float:
    return metrics["loss"]


class Checkpoints:
    """Saves in the background. Keeps the `last` few, one `every` so many steps, and the best."""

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
        """Returns once the arrays are copied, so that they may be donated to the next step."""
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
        """Takes trees of shapes with shardings, and gives trees of arrays laid out so."""
        items = ocp.args.Composite(
            variables=ocp.args.StandardRestore(variables),
            optimizer=ocp.args.StandardRestore(optimizer),
        )
        with _reading(self._folder / str(step)):
            restored = self._manager.restore(step, args=items)
        return restored["variables"], restored["optimizer"]

    def close(self) -> None:
        """Waits for the save in progress."""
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
