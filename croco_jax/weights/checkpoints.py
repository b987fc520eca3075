"""Orbax checkpoints, and `SavedModel`, the form in which weights from any source are read.

A checkpoint is the folder `<run>/checkpoints/<step>/`, with the items `variables`, `optimizer` and
`about` (JSON metadata), and their checksums. The metadata holds the config, so a step's folder is a
whole model wherever it is copied.
"""

import concurrent.futures
import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from croco_jax.errors import DamagedFileError, InputError, RunError, is_bad_input, system_failure
from croco_jax.utils import buckets, files
from croco_jax.weights import checkpoint_files
from croco_jax.weights.checkpoint_files import (
    CHECKSUMS,
    FOLDER,
    DamagedCheckpointError,
    reaching,
    saved_steps,
    step_folder,
)

_log = logging.getLogger(__name__)

FORMAT = 1  # The format version of checkpoints.
METADATA = "about/metadata"
MODEL_ITEMS = ("about/", "variables/")  # All that is needed to use a model.
# TensorStore's names for a read that failed, and that says nothing about the file.
_NOT_READ = re.compile(
    "ABORTED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|UNAVAILABLE"
)

EXPORT_FORMAT = 1  # The format version of exported files.
# An export's key for the metadata that the official layout has no place for.
EXPORT_KEY = "croco_jax"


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
        plugins: The names of the plug-ins that provided its "task" and its "head", for messages.
    """

    config: dict[str, Any]
    variables: dict[str, Any]
    step: int | None = None
    unplaced: tuple[str, ...] = ()
    trained_on: str | None = None
    training_data: str = ""
    plugins: Mapping[str, str] = {}


class UnreadableCheckpointError(DamagedCheckpointError):
    """Orbax fails on a checkpoint. Without checksums, the cause may or may not be damage."""


def _cause(error: BaseException) -> str:
    """Returns the innermost message, since Orbax wraps that of TensorStore in its own."""
    while error.__cause__:
        error = error.__cause__
    if system_error := re.search(r"\[os_error_code='(\d+)'\]", str(error)):
        return os.strerror(int(system_error[1]))
    # TensorStore appends its source locations and its whole spec.
    return re.split(r" \[(?:source loc|tensorstore_spec)", str(error) or repr(error))[0][:500]


@contextlib.contextmanager
def _reading(folder: Path, verified: bool) -> Iterator[None]:
    """Explains Orbax's failure to read `folder`, which was `verified` by its checksums or not."""
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore reports in a bare Exception.
        cause = _cause(error)
        if system_failure(error) or _NOT_READ.search(f"{error} {cause}") or _is_refusal(error):
            raise RunError(
                f"{folder}: the checkpoint could not be read ({cause}); when the cause is gone, "
                "run the same command again"
            ) from error
        if verified:
            raise RunError(
                f"{folder}: is undamaged, but could not be read ({cause}). Use the versions of "
                "the packages that the run's environment.json lists"
            ) from error
        raise UnreadableCheckpointError(f"{folder}: Orbax fails on it ({cause})") from error


def _is_refusal(error: Exception) -> bool:
    """Tells whether access was denied, for which gcsfs raises a plain `OSError` or a 401."""
    refused = isinstance(error, OSError) or is_bad_input(error)
    return refused and not isinstance(error, FileNotFoundError)


def check_folder(run: Path | str) -> None:
    """Refuses a `run` folder whose path has a character that Orbax would misread."""
    # Orbax reads the path as a glob pattern, and then silently saves unreadable checkpoints.
    # It also reads a bucket's path as a URL, and drops what follows a # or a ?.
    names = [run] if buckets.is_bucket_path(run) else [Path(run).absolute(), Path(run).resolve()]
    if buckets.is_bucket_path(run) and {"\r", "\n"} & set(str(run)):
        raise InputError(f"{str(run)!r}: Invalid GCS object name; it has a line break")
    for character in "[#?*" if buckets.is_bucket_path(run) else "[":
        if any(character in str(name) for name in names):
            raise InputError(
                f"{names[0]}: checkpoints cannot be saved under a path with '{character}' in it"
            )


def latest(run: Path) -> Path | None:
    """Returns the folder of a run's latest checkpoint, or None if it has none."""
    steps = saved_steps(run)
    return run / FOLDER / str(steps[-1]) if steps else None


def read_metadata(folder: Path) -> dict[str, Any]:
    """Reads the JSON metadata of the checkpoint `folder`, and checks its format version.

    Its key "has_checksums" is False for a checkpoint of release 0.4.0.

    Raises:
        DamagedCheckpointError: If the metadata is missing or damaged.
    """
    path = folder / METADATA
    with reaching(folder):
        try:
            metadata = files.read_record(path)
        except FileNotFoundError as error:
            raise DamagedCheckpointError(f"{path}: is missing") from error
        except DamagedFileError as error:
            raise DamagedCheckpointError(f"{path}: is damaged") from error
    if "format" in metadata:
        files.check_format(folder, metadata, FORMAT)
    metadata.setdefault("has_checksums", False)
    if not (metadata["has_checksums"] or metadata.keys() >= {"format", "step", "config"}):
        raise DamagedCheckpointError(f"{path}: is damaged (it lacks a key)")
    return metadata


def _readable_metadata(run: Path) -> Iterator[dict[str, Any]]:
    """Yields the metadata of a run's checkpoints, the latest first, except what is damaged."""
    for step in reversed(saved_steps(run)):
        with contextlib.suppress(DamagedCheckpointError):
            yield read_metadata(step_folder(run, step))


def read_item(folder: Path, verified: bool = False) -> Any:
    """Reads `variables` or `optimizer` as NumPy arrays, without waiting for other hosts.

    Args:
        folder: The item's folder, within a step's.
        verified: Whether its files are known to match their checksums.
    """
    # A Checkpointer would look for Orbax's metadata of the step, which is one folder up.
    with _reading(folder, verified), contextlib.closing(ocp.PyTreeCheckpointHandler()) as reader:
        shapes = reader.metadata(folder).tree
        # As NumPy arrays, because the devices that saved them may not be here.
        as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), shapes)
        return reader.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))


def read_run(path: Path) -> SavedModel:
    """Reads the model of a checkpoint. `path` is a step's folder, or a run's for its latest.

    Raises:
        DamagedCheckpointError: If a file of the model is damaged. Nothing is set aside.
    """
    last = latest(path)
    folder = files.absolute(last or path)
    with reaching(folder):
        verified = (folder / CHECKSUMS).exists()
        if not (last or verified or (folder / "about").is_dir()):
            raise InputError(
                f"{path}: is neither a run's folder with a checkpoint nor a step in one"
            )
    metadata = read_metadata(folder)
    if verified:
        checkpoint_files.verify(folder, MODEL_ITEMS)
    elif metadata["has_checksums"]:
        _log.warning(f"{folder / CHECKSUMS}: is missing, so damaged weights would go unnoticed")
    return SavedModel(
        metadata["config"],
        read_item(folder / "variables", verified),
        metadata["step"],
        trained_on=metadata.get("trained_on"),
        training_data=metadata.get("data", {}).get("data.path", ""),
        plugins=metadata.get("plugins", {}),
    )


def restore(folder: Path, variables: Any, optimizer: Any) -> tuple[Any, Any]:
    """Returns the variables and the optimiser's state of a checkpoint that is known to be intact.

    `variables` and `optimizer` are trees of shapes with shardings, which the results follow.
    """
    with (
        _reading(folder, verified=True),
        contextlib.closing(ocp.StandardCheckpointHandler()) as reader,
    ):
        return (
            reader.restore(folder / "variables", args=ocp.args.StandardRestore(variables)),
            reader.restore(folder / "optimizer", args=ocp.args.StandardRestore(optimizer)),
        )


def best_checkpoint(run: Path) -> dict[str, Any] | None:
    """Returns the "step" and the validation "loss" of the best checkpoint that `run` still has."""
    checkpoints = _readable_metadata(run)
    newest = next(checkpoints, {})
    if not newest.get("best") or newest["best"]["step"] in saved_steps(run):
        return newest.get("best")
    scores = {
        m["step"]: m.get("scalars", {}).get("validation/loss") for m in (newest, *checkpoints)
    }
    ranked = sorted((loss, step) for step, loss in scores.items() if loss is not None)
    return {"step": ranked[0][1], "loss": ranked[0][0]} if ranked else None


class Checkpoints:
    """Saves the checkpoints of one run in the background, and deletes those that are not kept.

    The checkpoint with the lowest validation loss is always kept, and so is each one with which
    the run has ever finished. Orbax's `CheckpointManager` is not used, because it reads unchecked
    files of every checkpoint, and fails or deletes the best one if they are damaged.

    Args:
        run: The run's folder.
        last: How many of the latest checkpoints to keep.
        every: An interval in steps at which checkpoints are kept too, or None.

    Attributes:
        best: The `best_checkpoint`, including the save in progress.
    """

    def __init__(self, run: Path, last: int, every: int | None):
        self._run, self._last, self._every = run, last, every
        self.best = best_checkpoint(run)
        # Orbax calls this on the first host, when all have written and before it commits.
        options = ocp.options.AsyncOptions(post_finalization_callback=self._write_checksums)
        self._writer = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(), async_options=options
        )
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._pending: concurrent.futures.Future[None] | None = None

    def improves(self, validation_loss: float | None) -> bool:
        """Tells whether a checkpoint with this loss would be the best."""
        if validation_loss is None:
            return False
        return self.best is None or validation_loss < self.best["loss"]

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
            about: The metadata to store as JSON, with "config" and the run's "total_steps".
            validation_loss: The loss by which the best checkpoint is chosen, if there is one.
        """
        self._wait()
        if self.improves(validation_loss):
            self.best = {"step": step, "loss": validation_loss}
        ours = {"format": FORMAT, "step": step, "best": self.best, "has_checksums": True}
        items = ocp.args.Composite(
            variables=ocp.args.StandardSave(variables),
            optimizer=ocp.args.StandardSave(optimizer),
            about=ocp.args.JsonSave(files.with_checksum(about | ours)),
        )
        self._folder = step_folder(self._run, step)
        with self._writing():
            self._writer.save(self._folder, args=items)
        self._pending = self._thread.submit(self._finish)

    def _write_checksums(self) -> None:
        folder = self._folder
        if not buckets.is_bucket_path(folder):
            folder = folder.with_name(folder.name + checkpoint_files.TEMPORARY)
        checkpoint_files.write_checksums(folder)

    def _finish(self) -> None:
        """Waits until the save is committed, and only then deletes older checkpoints."""
        self._writer.wait_until_finished()
        if jax.process_index() == 0:
            for step in saved_steps(self._run)[: -self._last]:
                if not self._is_kept(step):
                    checkpoint_files.delete(step_folder(self._run, step))

    def _is_kept(self, step: int) -> bool:
        if (self._every and step % self._every == 0) or (self.best and step == self.best["step"]):
            return True
        try:
            return read_metadata(step_folder(self._run, step)).get("total_steps") == step
        except InputError:  # Without its metadata, it may be one with which the run has finished.
            return True

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._pending and self._pending.done():
            self._wait()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._writing():
                pending.result()

    def close(self) -> None:
        """Waits for the save in progress."""
        with self._thread:
            self._wait()
        with self._writing():
            self._writer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(
                f"{self._run / FOLDER}: a checkpoint could not be saved ({_cause(error)}). The "
                "earlier ones are intact; when the cause is gone, run the same command again."
            ) from error
