"""Output folders: one command writes at a time, and never over a file of the user's.

Every verb takes its output folder with `held`, and writes its results with `publish`. The hidden
file `.croco-jax-files` lists the names that were published, and `require_ours` refuses to replace
any other.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from croco_jax.errors import InputError, RunError
from croco_jax.utils import files, host, locks

LOCK = ".croco-jax-lock"
_FILE_LIST = ".croco-jax-files"
_FINISHED_SHARDS = ".shards"

_Item = TypeVar("_Item")


class JobShard(NamedTuple):
    """One of several commands that fill a folder in parallel, with no coordinator.

    All of them must get the same sources and settings.

    Attributes:
        number: This command's `--shard_index`.
        total: The `--shard_count`.
    """

    number: int = 0
    total: int = 1

    @classmethod
    def checked(cls, index: int | None, count: int | None) -> Self:
        """Returns the shard that the two flags name, or the whole job if neither is given."""
        if index is None and count is None:
            return cls()
        if index is None or count is None or not 0 <= index < count:
            raise InputError(
                "--shard_index and --shard_count go together: I from 0 to N - 1, and N"
            )
        return cls(index, count)

    def select(self, items: Sequence[_Item]) -> Sequence[_Item]:
        """Returns the items that this command works on."""
        return items[self.number :: self.total]

    def finish(self, folder: Path, job: Any) -> bool:
        """Records that this shard is finished, and returns whether all shards now are.

        Args:
            folder: The output folder.
            job: A JSON value that describes the whole job. Shards of another job do not count.
        """
        if self.total == 1:
            return True

        def record(number: int) -> Path:
            return folder / _FINISHED_SHARDS / f"{number}-of-{self.total}"

        def is_finished(number: int) -> bool:
            with contextlib.suppress(FileNotFoundError):
                return record(number).read_bytes() == files.digest(job).encode()
            return False

        files.write_atomically(record(self.number), files.digest(job))
        return all(host.map_in_threads(is_finished, range(self.total)))


def _forget_finished(folder: Path, number: int, total: int) -> None:
    """Deletes this shard's record of finishing, and those of jobs with another shard count."""
    if (folder / _FINISHED_SHARDS).exists():
        for record in files.list_folder(folder / _FINISHED_SHARDS):
            its_number, _, its_total = record.name.partition("-of-")
            if its_number == str(number) or its_total != str(total):
                record.unlink(missing_ok=True)


def _conflicting_locks(folder: Path, total: int) -> list[Path]:
    """Returns the locks of commands whose shard count is not `total`."""
    form = re.compile(re.escape(LOCK) + r"(-\d+-of-\d+)?")
    found = (path for path in folder.iterdir() if form.fullmatch(path.name))
    return [lock for lock in found if int(lock.name.partition("-of-")[2] or 1) != total]


@contextlib.contextmanager
def held(
    folder: Path, marker: str, outputs: Iterable[str], shard: JobShard | None = None
) -> Iterator[None]:
    """Creates and locks an output folder for the length of a `with` block.

    Args:
        folder: A local path, or one in a bucket.
        marker: The file that shows the folder to be this verb's. The caller must write it first.
        outputs: The names that the verb writes. If one exists and `marker` does not, it is the
            user's file, and the folder is refused.
        shard: For a verb whose work several commands can share.

    Raises:
        InputError: If the folder is refused.
        RunError: If another command is writing into it.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the output must be a folder")
    if not (folder / marker).exists():
        for name in outputs:
            # Another shard may have begun just now.
            if (folder / name).exists() and not (folder / marker).exists():
                raise not_ours(folder, name)
    folder.mkdir(parents=True, exist_ok=True)
    number, total = shard or JobShard()
    own_lock = folder / (f"{LOCK}-{number}-of-{total}" if total > 1 else LOCK)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locks.locked(own_lock))
            for lock in _conflicting_locks(folder, total):
                with locks.locked(lock, timeout=2):  # The other shards test it too.
                    pass
        except TimeoutError:
            raise RunError(f"{folder}: another croco-jax command is writing here") from None
        if not (folder / marker).exists():
            (folder / _FILE_LIST).touch()
        if shard:
            _forget_finished(folder, number, total)
        yield


def not_ours(folder: Path, name: str | Path) -> InputError:
    """Returns the error for the user's file `name`, which a result would replace."""
    return InputError(
        f"{folder}: holds a '{name}' that this command did not write; move it, or choose another "
        "folder"
    )


def _our_names(folder: Path, listed: Iterable[str] | None) -> set[str] | None:
    """Returns None if there is no list at all, as in a folder copied without its hidden files."""
    if (folder / _FILE_LIST).exists():
        lines = os.fsdecode((folder / _FILE_LIST).read_bytes()).split("\n")
        return {*(line.replace("\0", "\n") for line in lines if line), *(listed or ())}
    return None if listed is None else set(listed)


def published(folder: Path) -> set[str]:
    """Returns the relative paths of the results that all verbs have published in `folder`."""
    return _our_names(folder, None) or set()


def _write_file_list(folder: Path, names: Iterable[str]) -> None:
    # A name may hold a line break and bytes that are not UTF-8, but never a null.
    lines = sorted(name.replace("\n", "\0") for name in names)
    files.write_atomically(folder / _FILE_LIST, os.fsencode("\n".join(lines)))


def require_ours(folder: Path, names: Iterable[str], listed: Iterable[str] | None = None) -> None:
    """Refuses a `held` folder in which one of `names` is a file of the user's.

    Args:
        folder: The output folder.
        names: Paths relative to it, which are about to be replaced.
        listed: Further names that are ours, for a stored format that lists its own files.
    """
    ours = _our_names(folder, listed)
    if ours is not None:
        for name in names:
            if name not in ours and (folder / name).exists():
                raise not_ours(folder, name)


def publish(
    folder: Path, contents: Mapping[str, bytes | Path], replaces: Collection[str] | None = None
) -> None:
    """Writes results into a `held` folder, unless one would replace a file of the user's.

    Args:
        folder: The output folder.
        contents: For each relative path, its bytes or a file to copy.
        replaces: The results of this verb's earlier run. They are ours, and those that are not
            among `contents` are deleted. What other verbs have published stays.
    """
    ours = _our_names(folder, replaces)
    require_ours(folder, contents, ours)
    if ours is not None:  # First, so that an interrupted command finds its own files listed.
        _write_file_list(folder, {*ours, *contents})
    for name, content in contents.items():
        files.write_atomically(
            folder / name, content.read_bytes() if isinstance(content, Path) else content
        )
    if ours and (stale := set(replaces or ()) - contents.keys()):
        for name in stale:
            if ".." not in name and not name.startswith("/"):  # The user may have edited a list.
                (folder / name).unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # Its folder still holds something.
                    for parent in Path(name).parents[:-1]:
                        (folder / parent).rmdir()
        _write_file_list(folder, {*ours, *contents} - stale)
