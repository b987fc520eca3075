"""Output folders: one command writes at a time, and only over what it wrote itself.

Several commands that fill one folder side by side, with nobody to coordinate them.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import filelock

from croco_jax.errors import InputError
from croco_jax.utils import buckets, files, host

LOCK, _WRITTEN = ".croco-jax-lock", ".croco-jax-files"


def not_ours(folder: Path, name: str | Path) -> InputError:
    return InputError(
        f"{folder}: holds a '{name}' that this command did not write; move it, or choose another "
        "folder"
    )


def _locked(lock: Path, seconds: float = 0) -> Any:
    return (
        buckets.locked(lock) if buckets.is_bucket_path(lock) else filelock.FileLock(lock, seconds)
    )


def _rivals(folder: Path, count: int) -> list[Path]:
    """The locks of commands that divide the work in another way."""
    form = re.compile(re.escape(LOCK) + r"(-\d+-of-\d+)?")
    locks = (path for path in folder.iterdir() if form.fullmatch(path.name))
    return [lock for lock in locks if int(lock.name.partition("-of-")[2] or 1) != count]


@contextlib.contextmanager
def held(
    folder: Path, marker: str, outputs: Iterable[str], share: tuple[int, int] | None = None
) -> Iterator[None]:
    """Holds `folder` for one command or, with its `share` (index, count), for one of several.

    The caller must write `marker` before any of `outputs`: where it is missing, files of those
    names are somebody else's, and the folder is refused.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, and the output must be a folder")
    if not (folder / marker).exists():
        for name in outputs:
            # Another share may have begun just now.
            if (folder / name).exists() and not (folder / marker).exists():
                raise not_ours(folder, name)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(
                _locked(folder / (f"{LOCK}-{share[0]}-of-{share[1]}" if share else LOCK))
            )
            for lock in _rivals(folder, share[1] if share else 1):
                with _locked(lock, 2):  # The other shares look at it too.
                    pass
        except TimeoutError as error:
            raise InputError(f"{folder}: another croco-jax command is writing here") from error
        if not (folder / marker).exists():
            (folder / _WRITTEN).touch()
        yield


def ours(folder: Path, names: Iterable[str]) -> list[str]:
    """Those that `publish` has written. In a folder from before it kept a list, all."""
    if not (folder / _WRITTEN).exists():
        return list(names)
    written = (folder / _WRITTEN).read_text().splitlines()
    return [name for name in names if name in written]


def publish(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes results into a `held` folder, unless a file of the user's has one of their names."""
    there = [name for name in contents if (folder / name).exists()]
    if theirs := set(there) - set(ours(folder, there)):
        raise not_ours(folder, min(theirs))
    if (folder / _WRITTEN).exists():
        names = {*(folder / _WRITTEN).read_text().splitlines(), *contents}
        files.write_atomically(folder / _WRITTEN, "\n".join(sorted(names)))
    for name, content in contents.items():
        files.write_atomically(folder / name, content)


_Item = TypeVar("_Item")
_DONE = ".shards"


class JobShard(NamedTuple):
    """This command's place among them. Each must get the same sources and settings."""

    number: int = 0
    among: int = 1

    @classmethod
    def checked(cls, index: int | None, count: int | None) -> "JobShard":
        if (index is None) != (count is None) or not 0 <= (index or 0) < (
            1 if count is None else count
        ):
            raise InputError(
                "--shard_index and --shard_count go together: I from 0 to N - 1, and N"
            )
        return cls(index or 0, count or 1)

    def of(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.number :: self.among]

    @contextlib.contextmanager
    def output_folder(self, out: Path, marker: str, outputs: Iterable[str]) -> Iterator[None]:
        with held(out, marker, outputs, self if self.among > 1 else None):
            for receipt in files.list_folder(out / _DONE) if (out / _DONE).exists() else ():
                number, _, among = receipt.name.partition("-of-")
                if number == str(self.number) or among != str(self.among):
                    receipt.unlink(missing_ok=True)
            yield

    def finish(self, out: Path, job: Any) -> bool:
        """Reports this share of `job` done, and tells whether all now are."""
        if self.among == 1:
            return True

        def receipt(number: int) -> Path:
            return out / _DONE / f"{number}-of-{self.among}"

        def done(number: int) -> bool:
            with contextlib.suppress(FileNotFoundError):
                return receipt(number).read_text() == files.digest(job)
            return False

        files.write_atomically(receipt(self.number), files.digest(job))
        return all(host.map_in_threads(done, range(self.among)))
