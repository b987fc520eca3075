"""The files of a run's checkpoints, local or in a bucket: finding, verifying and removing them.

TensorStore does not notice a flipped bit in an array, so each checkpoint lists the size and CRC32C
of its files in `checksums.json`. A bucket keeps both for every object, so there neither writing
nor verifying that list downloads an array.
"""

import contextlib
import itertools
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from croco_jax.errors import DamagedFileError, InputError, RunError, system_failure
from croco_jax.utils import buckets, files, host

FOLDER = "checkpoints"
CHECKSUMS, _CHECKSUMS_FORMAT = "checksums.json", 1
TEMPORARY = ".orbax-checkpoint-tmp"  # Orbax's suffix for a local folder that is being written.
_COMMITTED = "commit_success.txt"
# In a bucket, either shows that a checkpoint is finished. Release 0.4.0 wrote only the first.
_MARKERS = (_COMMITTED, CHECKSUMS)
# Orbax writes these after the checksums. Nothing reads their content.
_UNCHECKED = (_COMMITTED, "_CHECKPOINT_METADATA")
# What a step's folder holds. Release 0.4.0 also wrote the last.
_CONTENTS = {*_MARKERS, *_UNCHECKED, "about", "optimizer", "variables", "metrics"}
_STEP = "(0|[1-9][0-9]*)"  # The name of a step's folder. One such as 0100 is the user's.


class DamagedCheckpointError(DamagedFileError):
    """A file of a checkpoint is not what was saved.

    Attributes:
        fault: The file and what is wrong with it, without the remedy.
    """

    def __init__(self, fault: str):
        super().__init__(
            f"{fault}, so this checkpoint cannot be read. Name an earlier step's folder instead, "
            "or rerun the `croco-jax train` command, which falls back on one"
        )
        self.fault = fault


@contextlib.contextmanager
def reaching(folder: Path) -> Iterator[None]:
    """Turns a bucket's failure to answer for `folder` into a `RunError`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:  # Those of gcsfs, aiohttp and google.auth have no common base.
        if not buckets.is_bucket_path(folder):
            raise
        raise RunError(
            f"{folder}: is out of reach ({system_failure(error) or str(error)[:300]}); when the "
            "cause is gone, run the same command again"
        ) from error


def _entries(run: Path) -> list[Path]:
    try:
        return files.list_folder(run / FOLDER)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_finished(folder: Path) -> bool:
    """Orbax renames a local step's folder when it is finished. A bucket cannot rename."""
    if not re.fullmatch(_STEP, folder.name):
        return False
    if not buckets.is_bucket_path(folder):
        return not folder.is_file()
    return any((folder / name).exists() for name in _MARKERS)


def saved_steps(run: Path) -> list[int]:
    """Returns the steps of a run's finished checkpoints, in increasing order."""
    with reaching(run):
        entries = _entries(run)
        finished = itertools.compress(entries, host.map_in_threads(_is_finished, entries))
    return [int(folder.name) for folder in finished]


def step_folder(run: Path, step: int) -> Path:
    """Returns the folder of the checkpoint that `run` saves at `step`."""
    return files.absolute(run) / FOLDER / str(step)


def _file_names(folder: Path) -> list[str]:
    """Returns the paths of all files below `folder`, relative to it."""
    if buckets.is_bucket_path(folder):
        import fsspec

        prefix = str(folder).removeprefix(buckets.PREFIX) + "/"
        found = fsspec.filesystem("gcs").find(str(folder))
        return [name.removeprefix(prefix) for name in found if not name.endswith("/")]
    walk = files.walk(folder, strict=True)
    return [(at / name).relative_to(folder).as_posix() for at, _, names in walk for name in names]


def _checksums(folder: Path) -> dict[str, str]:
    names = [name for name in _file_names(folder) if name not in _UNCHECKED]
    values = host.map_in_threads(files.checksum, [folder / name for name in names])
    return dict(zip(names, values, strict=True))


def write_checksums(folder: Path) -> None:
    """Records the checksums of a checkpoint that all hosts have written, before it is committed."""
    record = {"format": _CHECKSUMS_FORMAT, "files": _checksums(folder)}
    files.write_record(folder / CHECKSUMS, record)


def verify(folder: Path, items: tuple[str, ...] = ("",)) -> None:
    """Compares the files of the checkpoint `folder` with its checksums.

    Args:
        folder: A step's folder.
        items: How the paths of the files to verify begin. By default, all are verified.

    Raises:
        DamagedCheckpointError: If a file is missing or differs.
    """

    def fault(name: str) -> str | None:
        try:
            matches = files.checksum(folder / name) == expected[name]
        except FileNotFoundError:
            return f"{folder / name}: is missing"
        return None if matches else f"{folder / name}: is damaged (it does not match its checksum)"

    with reaching(folder):
        try:
            record = files.read_record(folder / CHECKSUMS)
        except FileNotFoundError as error:
            raise DamagedCheckpointError(f"{folder / CHECKSUMS}: is missing") from error
        except DamagedFileError as error:
            raise DamagedCheckpointError(f"{folder / CHECKSUMS}: is damaged") from error
        files.check_format(folder / CHECKSUMS, record, _CHECKSUMS_FORMAT)
        expected = record["files"]
        names = [name for name in expected if name.startswith(items)]
        faults = list(filter(None, host.map_in_threads(fault, names)))
    if faults:
        others = f", and {len(faults) - 1} more files are at fault" if faults[1:] else ""
        raise DamagedCheckpointError(faults[0] + others)


def _remove_tree(folder: Path) -> None:
    if buckets.is_bucket_path(folder):
        with contextlib.suppress(FileNotFoundError):  # It held only its markers.
            folder.rmtree()  # type: ignore[attr-defined]
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def delete(folder: Path) -> None:
    """Deletes a checkpoint. A kill midway leaves an unfinished one, and never a damaged one."""
    if buckets.is_bucket_path(folder):
        for name in _MARKERS:
            (folder / name).unlink(missing_ok=True)
    else:
        folder = folder.rename(folder.with_name(folder.name + TEMPORARY))
    _remove_tree(folder)


def _is_leftover(entry: Path) -> bool:
    """Tells whether `entry`, which is no finished checkpoint, is a part of one."""
    if re.fullmatch(f"{_STEP}{re.escape(TEMPORARY)}.*", entry.name):
        return True
    if not (re.fullmatch(_STEP, entry.name) and buckets.is_bucket_path(entry)):
        return False
    names = {name.partition("/")[0] for name in _file_names(entry)}
    return not names or bool(names & _CONTENTS)


def delete_unfinished(run: Path) -> None:
    """Deletes what an interrupted save or deletion has left in `run`, which must be locked."""
    with reaching(run):
        finished = set(map(str, saved_steps(run)))
        for entry in _entries(run):
            if entry.name not in finished and _is_leftover(entry):
                _remove_tree(entry)


def set_aside(folder: Path) -> Path:
    """Moves a damaged checkpoint to a name that is not a step's, and returns the new folder."""
    if not buckets.is_bucket_path(folder):
        return folder.rename(folder.with_name(f"{folder.name}.damaged-{secrets.token_hex(4)}"))

    def copy(name: str) -> None:
        with (folder / name).open("rb") as source, (target / name).open("wb") as destination:
            shutil.copyfileobj(source, destination)

    with reaching(folder), host.thread_pool(8) as pool:
        # The name follows from the content, so the next attempt completes an interrupted copy.
        target = folder.with_name(f"{folder.name}.damaged-{files.digest(_checksums(folder))[:8]}")
        list(pool.map(copy, _file_names(folder)))
        delete(folder)
    return target
