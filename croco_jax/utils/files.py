"""Paths, folder listings, atomic writes, JSON files and checksums.

A `Path` from `any_path` may be in a bucket. `atomic_file` and the walks need a local one; the other
functions take both.
"""

import base64
import collections
import contextlib
import errno
import hashlib
import itertools
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import natsort

from croco_jax.errors import DamagedFileError, InputError
from croco_jax.utils import buckets

# NumPy parses a header with `ast`, which in Python 3.11 fails when two threads do it at once.
NUMPY_LOAD_LOCK = threading.Lock()
_CHECKSUM = "checksum"

_MAX_DESCRIBED_FOLDERS = 2000


def local_path(path: str | Path) -> Path:
    """Returns a local path. A URL is refused, since `Path` would make a folder `gs:` of it."""
    if "://" in str(path):
        raise InputError(
            f"{path}: must be a local path; only run folders and datasets may be on gs://"
        )
    if not str(path):
        raise InputError("a path is empty")
    return Path(path).expanduser()


def any_path(path: str | Path) -> Path:
    """Returns a local path or, for a gs:// URL, one in a bucket."""
    return buckets.path(str(path)) if buckets.is_bucket_path(path) else local_path(path)


def absolute(path: Path) -> Path:
    """Makes a local path absolute, and leaves one in a bucket as it is."""
    return path if buckets.is_bucket_path(path) else path.absolute()


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _in_natural_order(names: Iterable[str]) -> list[str]:
    return natsort.natsorted(sorted(names), alg=natsort.ns.IGNORECASE)


def list_folder(folder: Path) -> list[Path]:
    """Lists a folder in natural order (2 before 10), without hidden entries such as `._a.jpg`."""
    names = filter(_is_visible, (entry.name for entry in folder.iterdir()))
    return [folder / name for name in _in_natural_order(names)]


def walk(root: Path, strict: bool = False) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Walks a local folder as `os.walk` does, following links and skipping hidden entries.

    Args:
        root: The top folder.
        strict: Raise an error for a folder that cannot be read, instead of skipping it.

    Yields:
        A folder, and the sorted names of its subfolders and of its files. The caller may prune or
        reorder the subfolders in place.
    """

    def on_error(error: OSError) -> None:
        if strict:
            raise error

    ancestors_of: dict[str, frozenset[str]] = {}
    for folder, subfolders, names in os.walk(root, onerror=on_error, followlinks=True):
        real, ancestors = os.path.realpath(folder), ancestors_of.pop(folder, frozenset())
        if real in ancestors:  # Links may loop.
            subfolders.clear()
            continue
        subfolders[:] = sorted(filter(_is_visible, subfolders))
        yield Path(folder), subfolders, sorted(filter(_is_visible, names))
        # The keys are spelt as `os.walk` spells them, which `Path` would not do below ".".
        below = (os.path.join(folder, name) for name in subfolders)  # noqa: PTH118
        ancestors_of |= dict.fromkeys(below, ancestors | {real})


def walk_listings(root: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yields each folder of a `walk` once, however many links lead to it, with its `list_folder`.

    The caller may empty that list to skip everything below the folder.
    """
    seen = set()
    for folder, subfolders, names in walk(root, strict=True):
        entries = []
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            entries = [folder / name for name in _in_natural_order([*subfolders, *names])]
            yield folder, entries
        is_folder = set(subfolders)
        subfolders[:] = [entry.name for entry in entries if entry.name in is_folder]


def describe_contents(root: Path) -> str:
    """Lists in words the commonest kinds of file below `root`, each with a folder that has them."""
    counts: collections.Counter[str] = collections.Counter()
    folders = collections.defaultdict(list)
    listings = walk(root)
    for folder, _, names in itertools.islice(listings, _MAX_DESCRIBED_FOLDERS):
        here = collections.Counter(Path(name).suffix.lower() or "other" for name in names)
        counts += here
        for suffix in here:
            folders[suffix].append(f"{folder.relative_to(root).as_posix()}/")

    def described(suffix: str, count: int) -> str:
        shown = folders[suffix] if len(folders[suffix]) <= 2 else [*folders[suffix][:2], "..."]
        where = "" if shown == ["./"] else f" in {', '.join(shown)}"
        return f"{count} {suffix} {'files' if count > 1 else 'file'}{where}"

    kinds = list(itertools.starmap(described, counts.most_common(5)))
    more = len(counts) > len(kinds) or next(listings, None)
    return "; ".join([*kinds, "and more"] if more else kinds) or "no files"


def by_lowercase_name(folder: Path) -> dict[str, Path]:
    """Returns the entries of a folder under their lower-case names."""
    return {entry.name.lower(): entry for entry in list_folder(folder)}


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a temporary file, which replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # `write` names no file.
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Writes `content` so that a killed process leaves the old file or the new one, whole."""
    content = content.encode() if isinstance(content, str) else content
    if buckets.is_bucket_path(path):  # An object appears whole or not at all.
        path.write_bytes(content)
        return
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def move_folder(source: Path, target: Path, last: str) -> None:
    """Moves the local folder `source`, which has no subfolders, to `target`.

    A bucket cannot rename, so its files are uploaded one by one. The file named `last` goes last,
    and so shows that the folder is complete.
    """
    if not buckets.is_bucket_path(target):
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
        return
    for file in sorted(source.iterdir(), key=lambda file: file.name == last):
        with file.open("rb") as local, (target / file.name).open("wb") as remote:
            shutil.copyfileobj(local, remote)
    shutil.rmtree(source)


def write_json(path: Path, value: Any) -> None:
    """Writes `value` atomically, as indented JSON."""
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Reads a JSON file, and raises `InputError` if it is not valid."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from error


def with_checksum(value: dict[str, Any]) -> dict[str, Any]:
    """Returns `value` as JSON holds it, with the key "checksum" over the rest for `checked`."""
    stored = json.loads(json.dumps(value))
    stored.pop(_CHECKSUM, None)
    return stored | {_CHECKSUM: digest(stored)}


def checked(path: Path, stored: Any, remedy: str = "") -> dict[str, Any]:
    """Verifies `stored`, the JSON in `path`, and returns it without its checksum.

    Release 0.4.0 wrote no checksums, so one may be absent.

    Raises:
        DamagedFileError: If it is not an object or fails its checksum. The message ends with
            `remedy`.
    """
    if not isinstance(stored, dict):
        raise _damaged(path, "it holds no JSON object", remedy)
    content = {key: value for key, value in stored.items() if key != _CHECKSUM}
    # Damage to the key itself must not pass for a file that never had a checksum.
    misspelt = any(len(key) == 8 and sum(map(str.__ne__, key, _CHECKSUM)) == 1 for key in content)
    if misspelt or (_CHECKSUM in stored and stored[_CHECKSUM] != digest(content)):
        raise _damaged(path, "it does not match its checksum", remedy)
    return content


def _damaged(path: Path, cause: str, remedy: str) -> DamagedFileError:
    return DamagedFileError(
        f"{path}: is damaged ({cause}); {remedy or 'rerun the command that wrote it'}"
    )


def write_record(path: Path, value: dict[str, Any]) -> None:
    """Writes `value` atomically, as JSON with a checksum."""
    write_json(path, with_checksum(value))


def read_record(path: Path, remedy: str = "") -> dict[str, Any]:
    """Reads what `write_record` wrote, or raises a `DamagedFileError` that ends with `remedy`."""
    content = path.read_bytes()
    try:
        stored = json.loads(content)
    except ValueError as error:
        raise _damaged(path, "it is not valid JSON", remedy) from error
    return checked(path, stored, remedy)


def checksum(path: Path) -> str:
    """Returns the size and CRC32C of a file, such as "9:e3069283".

    A bucket keeps both for every object, so there nothing is downloaded.
    """
    if buckets.is_bucket_path(path):
        import fsspec

        about = fsspec.filesystem("gcs").info(str(path))
        return f"{about['size']}:{base64.b64decode(about['crc32c']).hex()}"
    import google_crc32c

    crc = google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc.update(block)
        return f"{file.tell()}:{crc.digest().hex()}"


def checksum_of(content: bytes) -> str:
    """Returns the `checksum` that a file with this `content` has."""
    import google_crc32c

    return f"{len(content)}:{google_crc32c.value(content):08x}"


def check_format(path: Path, stored: Any, supported: int) -> None:
    """Refuses `stored`, the JSON in `path`, unless its format version is `supported`."""
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path}: was not written by croco-jax")
    if version != supported:
        raise InputError(
            f"{path}: has format version {version}, and this release reads version {supported}; "
            "upgrade croco_jax"
        )


def printable(name: str) -> str:
    """Replaces the bytes of a file name that are not UTF-8, which other libraries cannot take."""
    return os.fsencode(name).decode(errors="replace")


def size_and_mtime(name: str | Path) -> tuple[int, int] | None:
    """Returns the size and modification time of a local file, or None if `name` is not one."""
    path = Path(name).expanduser()
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def digest(value: Any) -> str:
    """Returns a short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
