"""Packing datasets into shards, on all cores, where they are missing, stale or damaged.

The stored format is described in `data/packed.py`. `pack_footage.py` supplies the records of stereo
footage, and this module those of labelled datasets.
"""

import functools
import io
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from croco_jax.data import packed, records
from croco_jax.data.labelled import LabelledSource
from croco_jax.data.samples import Collection, Entry, decode_sample
from croco_jax.errors import DamagedFileError, InputError
from croco_jax.utils import buckets, files, host, locks, messages, output_folder
from croco_jax.utils.stage import Stage, run_once

_log = logging.getLogger(__name__)

_Item = TypeVar("_Item")

_SCRATCH = ".scratch"
_EXAMPLES_PER_SHARD = 400  # Shards grow beyond this if there would be more than `_MAX_SHARDS`.
_MAX_SHARDS = 512
_RECORDS_PER_READ = 8


class Shard(NamedTuple):
    """A shard that is to be written. It is sent to a worker process.

    Attributes:
        serialize: Yields each record, with a JSON value that the index needs to know of it.
        length: The number of records.
        signature: A hash that changes when one of their source files is touched.
    """

    serialize: Callable[[], Iterator[tuple[bytes, Any]]]
    length: int
    signature: str


class Contents(NamedTuple):
    """The examples of one kind, ready for packing.

    Attributes:
        kind: One of `packed.ALL_KINDS`.
        index_type: The type of the kind's index.
        layout: See `packed.Index`.
        fingerprint: See `packed.Index`.
        stamp: See `packed.Index`.
        names: The names of the examples.
        shards: The shards, in order.
        features: Returns the TFDS features of a record.
        describe: Returns what `index_type` adds to `packed.Index`, given the values that came with
            the records.
        check_replaces: Refuses the index of an earlier command whose data must not be replaced.
    """

    kind: str
    index_type: type[packed.Index]
    layout: str
    fingerprint: str
    stamp: str
    names: Sequence[str]
    shards: Sequence[Shard]
    features: Callable[[], Any]
    describe: Callable[[list[Any]], dict[str, Any]]
    check_replaces: Callable[[Any], None] = lambda _: None


def in_shards(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    """Divides `items`, one for each record, among shards."""
    size = max(_EXAMPLES_PER_SHARD, math.ceil(len(items) / _MAX_SHARDS))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _write_shard(path: Path, shard: Shard) -> list[Any]:
    """Writes a shard unless an interrupted command has, and returns its records' values."""

    def write() -> dict[str, Any]:
        values = []

        def serialized() -> Iterator[bytes]:
            for record, value in shard.serialize():
                values.append(value)
                yield record

        with files.atomic_file(path) as partial:
            records.write_shard(partial, serialized())
        return {"values": values}

    record = path.parent.with_name(f"{path.name}.json")
    return run_once(record, shard.signature, write, lambda _: [path])["values"]


def _write_shards(contents: Contents, numbers: Sequence[int], draft: Path) -> list[Any]:
    """Writes these shards into the local folder `draft`, and returns their records' values."""
    count, values = len(contents.shards), []
    paths = [records.shard_path(draft, packed.TFDS_NAME, n, count) for n in numbers]
    shards = [contents.shards[n] for n in numbers]
    draft.mkdir(exist_ok=True)
    for leftover in set(draft.iterdir()) - set(paths):  # From a command that was killed.
        leftover.unlink()
    if not shards:
        return []
    total = sum(shard.length for shard in shards)
    with (
        messages.progress_bar(f"pack {contents.kind}", "example", total=total) as bar,
        host.process_map(min(host.cores(), len(shards))) as run,
    ):
        for of_shard in run(_write_shard, paths, shards):
            values += of_shard
            bar.update(len(of_shard))
    return values


def _write_tfds_metadata(contents: Contents, draft: Path, **size: int) -> None:
    description = (
        f"{contents.layout}. The splits are in {packed.INDEX}. Read images with SkipDecoding."
    )
    lengths = [shard.length for shard in contents.shards]
    records.write_tfds_metadata(
        draft, packed.TFDS_NAME, packed.FORMAT, contents.features(), description, lengths, **size
    )


def _write_all(contents: Contents, draft: Path, target: Path) -> None:
    """Writes all files of a kind in the local folder `draft`, and then moves them to `target`."""
    values = _write_shards(contents, range(len(contents.shards)), draft)
    _write_tfds_metadata(contents, draft)
    contents.index_type(
        layout=contents.layout,
        fingerprint=contents.fingerprint,
        stamp=contents.stamp,
        shards=[shard.length for shard in contents.shards],
        checksums=records.folder_checksums(draft),
        **contents.describe(values),
    ).write(draft / packed.INDEX)
    (target / packed.INDEX).unlink(missing_ok=True)
    if target.exists():
        for path in list(target.iterdir()):  # An earlier command may have had more shards.
            if path.name.startswith(packed.TFDS_NAME):
                path.unlink()
    _move_files(draft, target)


def _move_files(draft: Path, target: Path) -> None:
    """Moves the files of `draft` among those of `target`. The index goes last."""
    if buckets.is_bucket_path(target) or not target.exists():
        files.move_folder(draft, target, last=packed.INDEX)
        return
    for path in sorted(draft.iterdir(), key=lambda path: path.name == packed.INDEX):
        path.replace(target / path.name)


def _damage(path: Path, index: packed.Index, length: int | None) -> str | None:
    """Describes the damage to a shard of `length` records or to a JSON file, if there is any."""
    remedy = "it is made again"
    try:
        records.require_shard(path, remedy)
        if path.name in index.checksums:
            records.require_intact(path.parent, {path.name: index.checksums[path.name]}, remedy)
        elif length:  # Release 0.4.0 stored no checksums, but each record has one.
            reader = records.ExampleReader({str(path): length}, str(path.parent), remedy)
            for start in range(0, length, _RECORDS_PER_READ):
                reader.read(start, min(start + _RECORDS_PER_READ, length))
        else:
            files.read_record(path, remedy)
    except DamagedFileError as error:
        return str(error)
    return None


def _damaged_files(folder: Path, index: packed.Index) -> list[Path]:
    """Returns the files of the kind in `folder` that are missing or damaged, and names them."""
    lengths = dict(zip(index.shard_paths(folder), index.shards, strict=True))
    paths = [*lengths, *(folder / name for name in records.TFDS_METADATA)]
    found = host.map_in_threads(lambda path: _damage(path, index, lengths.get(path)), paths)
    for description in filter(None, found):
        _log.warning(description)
    return [path for path, description in zip(paths, found, strict=True) if description]


def _size(path: Path) -> int:
    with path.open("rb") as file:  # `stat` has other fields in a bucket.
        return file.seek(0, io.SEEK_END)


def _repair(
    contents: Contents, index: packed.Index, damaged: list[Path], draft: Path, target: Path
) -> None:
    """Writes the `damaged` files of `target` again. A run may go on reading the others."""
    paths = index.shard_paths(target)
    _write_shards(contents, [n for n, path in enumerate(paths) if path in damaged], draft)
    if set(damaged) - set(paths):
        present = (draft / path.name if path in damaged else path for path in paths)
        _write_tfds_metadata(contents, draft, size=sum(host.map_in_threads(_size, present)))
    # Another release of a library may write other bytes for the same examples.
    checksums = index.checksums | records.folder_checksums(draft)
    index.model_copy(update={"checksums": checksums}).write(draft / packed.INDEX)
    _move_files(draft, target)


def _current_index(folder: Path, contents: Contents) -> packed.Index | None:
    """Returns the index in `folder` if it is that of `contents`. Other data there is refused."""
    if not (folder / packed.INDEX).exists():
        return None
    try:
        index = contents.index_type.read(folder / packed.INDEX)
    except DamagedFileError:
        _log.warning(f"{folder / packed.INDEX}: is damaged, so its folder is packed again")
        return None
    if index.fingerprint != contents.fingerprint:
        raise InputError(
            f"{folder}: holds other data, or this dataset before it changed; choose another --out, "
            "or delete that folder"
        )
    contents.check_replaces(index)
    is_current = index.stamp == contents.stamp
    return index if is_current and index.shards == [s.length for s in contents.shards] else None


def _listed_kinds(out: Path, found: list[str]) -> list[str]:
    """Returns the kinds that `packed.json` lists, given those that were `found` beside it."""
    try:
        return packed.Marker.read(out / packed.MARKER).kinds
    except DamagedFileError:
        if (out / packed.MARKER).exists():
            if not found and not records.scratch(out, _SCRATCH).exists():
                raise output_folder.not_ours(out, packed.MARKER) from None
            _log.warning(f"{out / packed.MARKER}: is damaged, so it is written again")
        return []


def pack(all_contents: Sequence[Contents], out: Path) -> None:
    """Packs each kind of example into a subfolder that is named for it, such as `flow`.

    Args:
        all_contents: No two of them may be of the same kind.
        out: A local folder, or one in a bucket. Other kinds that it already holds are kept.
    """
    kinds = [contents.kind for contents in all_contents]
    found = packed.kinds_in(out, kinds)
    # A folder with shards is ours even if it has lost its marker.
    with output_folder.held(out, packed.MARKER, [] if found else [*kinds, _SCRATCH]):
        listed = _listed_kinds(out, found)
        output_folder.require_ours(out, kinds, listed=[*listed, *found])
        indexes = [_current_index(out / contents.kind, contents) for contents in all_contents]
        if listed != (now := sorted({*listed, *found, *kinds})):
            packed.Marker(kinds=now).write(out / packed.MARKER)
        scratch = records.scratch(out, _SCRATCH)
        for contents, index in zip(all_contents, indexes, strict=True):
            target = out / contents.kind
            if index and not (damaged := _damaged_files(target, index)):
                continue
            # Finished shards are kept under the examples' names, and not under the fingerprint,
            # which changes when the user mends the file that stopped an earlier command.
            names = files.digest([contents.layout, contents.names])
            draft = Stage(scratch / contents.kind, names).folder / "part"
            if index:
                _repair(contents, index, damaged, draft, target)
            else:
                _write_all(contents, draft, target)
        shutil.rmtree(scratch, ignore_errors=True)


def _signature(collection: Collection, entries: Sequence[Entry]) -> str:
    """Returns a hash of some entries that changes when one of their files is touched."""
    stats = (path.stat() for entry in entries for path in collection.files_of(entry))
    numbers = [part for entry in entries for part in entry.source if isinstance(part, int | float)]
    # A collection without files, such as the built-in rooms, is known by its fingerprint.
    state = [(stat.st_size, stat.st_mtime_ns) for stat in stats] or collection.fingerprint
    return files.digest([state, numbers])


def _fields(first: Entry) -> packed.Fields:
    return packed.fields_of(decode_sample(first.name, first.read(*first.source)))


def _serialize(first: Entry, entries: Sequence[Entry]) -> Iterator[tuple[bytes, None]]:
    """Yields the records of `entries`, which must have the fields of the dataset's `first`."""
    features = packed.features(_fields(first))
    return ((packed.serialize(features, e.name, e.read(*e.source)), None) for e in entries)


def labelled_contents(collection: Collection) -> Contents:
    """Returns a collection of labelled examples, ready for packing."""
    entries, first = collection.entries, collection.entries[0]
    shards = [
        Shard(functools.partial(_serialize, first, part), len(part), _signature(collection, part))
        for part in in_shards(entries)
    ]
    return Contents(
        collection.kind,
        packed.LabelledIndex,
        collection.layout,
        collection.fingerprint,
        _signature(collection, entries),
        [entry.name for entry in entries],
        shards,
        features=lambda: packed.features(_fields(first)),
        describe=lambda _: packed.describe(collection, _fields(first)),
    )


def find_examples(name: str, kinds: Sequence[str], room_size: int) -> Collection:
    """Returns the first of `kinds` that a dataset has, ready for reading in any order.

    The built-in rooms render quickly only room by room, so they are packed once into the user's
    cache.

    Args:
        name: A folder, a packed dataset, a TFDS name or rooms.
        kinds: Kinds of example, in order of preference.
        room_size: The side of rendered images, in pixels.
    """
    source = LabelledSource(name, room_size)
    if not source.rooms:
        return source.first_of(kinds)
    from croco_jax.data.rooms import dataset

    kind = next((kind for kind in kinds if kind in dataset.KINDS), None)
    if kind is None:
        return source.first_of(kinds)  # Raises the error that lists the known layouts.
    folder = host.cache_folder() / "rooms" / dataset.fingerprint(kind, source.rooms, room_size)
    with locks.locked(folder.with_suffix(".lock"), timeout=-1):
        if not (folder / kind / packed.INDEX).exists():
            _log.info(f"Rendering {name} into {folder}")
        pack([labelled_contents(source.first_of([kind]))], folder)  # It also repairs the cache.
    collection = packed.read_collection(folder, kind)
    assert collection
    return collection
