"""Writing labelled datasets as shards, on all cores, and only what is not there yet."""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from croco_jax.data import packed, records
from croco_jax.data.labelled import LabelledSource
from croco_jax.data.records import write_shard
from croco_jax.data.samples import Collection, Entry, decode_sample
from croco_jax.errors import InputError
from croco_jax.utils import buckets, files, host, locks, messages, output_folder
from croco_jax.utils.stage import Stage, run_once

_log = logging.getLogger(__name__)

_SCRATCH = ".scratch"
_A_SHARD = 400  # Examples, unless that would make more than `_MOST_SHARDS`.
_MOST_SHARDS = 512


def _write_shard(path: Path, fields: packed.Fields, entries: list[Entry], stamp: str) -> int:
    def write() -> dict[str, Any]:
        features = packed.features(fields)
        with files.atomic_file(path) as partial:
            write_shard(
                partial, (packed.serialize(features, e.name, e.read(*e.source)) for e in entries)
            )
        return {}

    run_once(path.parent.with_name(f"{path.name}.json"), stamp, write, lambda _: [path])
    return len(entries)


def _stamp(collection: Collection, entries: list[Entry]) -> str:
    """Changes when one of their files is touched."""
    stats = (path.stat() for entry in entries for path in collection.files_of(entry))
    numbers = [part for entry in entries for part in entry.source if isinstance(part, int | float)]
    # What has no files, such as rooms, is told apart by its fingerprint.
    touched = [(s.st_size, s.st_mtime_ns) for s in stats] or collection.fingerprint
    return files.digest([touched, numbers])


def _write(collection: Collection, draft: Path) -> None:
    entries, first = collection.entries, collection.entries[0]
    fields = packed.fields_of(decode_sample(first.name, first.read(*first.source)))
    size = max(_A_SHARD, math.ceil(len(entries) / _MOST_SHARDS))
    pieces = [entries[at : at + size] for at in range(0, len(entries), size)]
    stamps = [_stamp(collection, piece) for piece in pieces]
    paths = [
        records.shard_path(draft, packed.TFDS_NAME, n, len(pieces)) for n in range(len(pieces))
    ]
    with (
        messages.progress_bar(f"pack {collection.kind}", "example", total=len(entries)) as bar,
        host.process_map(min(host.cores(), len(pieces))) as run,
    ):
        for count in run(_write_shard, paths, [fields] * len(pieces), pieces, stamps):
            bar.update(count)
    for stray in draft.glob(".*.partial"):  # Of a process that was killed.
        stray.unlink()
    lengths = [len(piece) for piece in pieces]
    description = (
        f"{collection.layout}. The splits are in {packed.INDEX}. Read images with SkipDecoding."
    )
    records.write_tfds_metadata(
        draft, packed.TFDS_NAME, packed.FORMAT, packed.features(fields), description, lengths
    )
    packed.write_index(draft, collection, fields, lengths, _stamp(collection, entries))


def _is_there(folder: Path, collection: Collection) -> bool:
    if not (folder / packed.INDEX).exists():
        return False
    index = files.read_json(folder / packed.INDEX)
    if index["fingerprint"] != collection.fingerprint:
        raise InputError(
            f"{folder}: holds other data, or this dataset before it changed; choose another --out, "
            "or delete that folder"
        )
    return index["stamp"] == _stamp(collection, collection.entries)


def pack(collections: Sequence[Collection], out: Path) -> None:
    """Each collection must be of another kind. Other kinds that `out` has stay."""
    kinds, marker = [collection.kind for collection in collections], out / packed.MARKER
    with output_folder.held(out, packed.MARKER, [*kinds, _SCRATCH]):
        before: Any = (
            files.read_json(marker) if marker.exists() else {"format": packed.FORMAT, "kinds": []}
        )
        files.check_format(marker, before, packed.FORMAT)
        output_folder.require_ours(out, kinds, listed=before["kinds"])
        missing = [c for c in collections if not _is_there(out / c.kind, c)]
        files.write_json(marker, before | {"kinds": sorted({*before["kinds"], *kinds})})
        scratch = records.scratch(out, _SCRATCH)
        for collection in missing:
            # A file that stopped this may have been mended since, which changes the fingerprint.
            names = files.digest([collection.layout, [entry.name for entry in collection.entries]])
            draft = Stage(scratch / collection.kind, names).folder / "part"
            _write(collection, draft)
            (out / collection.kind / packed.INDEX).unlink(missing_ok=True)
            if not buckets.is_bucket_path(out) and (out / collection.kind).exists():
                shutil.rmtree(out / collection.kind)
            files.move_folder(draft, out / collection.kind, last=packed.INDEX)
        shutil.rmtree(scratch, ignore_errors=True)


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
            pack([source.first_of([kind])], folder)
    collection = packed.read_collection(folder, kind)
    assert collection
    return collection
