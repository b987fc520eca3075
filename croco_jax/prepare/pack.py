"""Packing labelled datasets into shards, on all cores, where they are missing or stale.

The stored format is described in `data/packed.py`.
"""

import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from croco_jax.data import packed, records
from croco_jax.data.labelled import LabelledSource
from croco_jax.data.samples import Collection, Entry, decode_sample
from croco_jax.errors import InputError
from croco_jax.utils import buckets, files, host, locks, messages, output_folder
from croco_jax.utils.stage import Stage, run_once

_log = logging.getLogger(__name__)

_SCRATCH = ".scratch"
_EXAMPLES_PER_SHARD = 400  # Shards grow beyond this if there would be more than `_MAX_SHARDS`.
_MAX_SHARDS = 512


def _signature(collection: Collection, entries: list[Entry]) -> str:
    """Returns a hash of some entries that changes when one of their files is touched."""
    stats = (path.stat() for entry in entries for path in collection.files_of(entry))
    numbers = [part for entry in entries for part in entry.source if isinstance(part, int | float)]
    # A collection without files, such as the built-in rooms, is known by its fingerprint.
    state = [(stat.st_size, stat.st_mtime_ns) for stat in stats] or collection.fingerprint
    return files.digest([state, numbers])


def _write_shard(path: Path, fields: packed.Fields, entries: list[Entry], signature: str) -> int:
    """Writes one shard, unless an interrupted command has finished it, and returns its length."""

    def write() -> dict[str, Any]:
        features = packed.features(fields)
        examples = (packed.serialize(features, e.name, e.read(*e.source)) for e in entries)
        with files.atomic_file(path) as partial:
            records.write_shard(partial, examples)
        return {}

    run_once(path.parent.with_name(f"{path.name}.json"), signature, write, lambda _: [path])
    return len(entries)


def _write_collection(collection: Collection, draft: Path) -> None:
    """Writes a collection's shards, TFDS metadata and index into the local folder `draft`."""
    entries, first = collection.entries, collection.entries[0]
    fields = packed.fields_of(decode_sample(first.name, first.read(*first.source)))
    size = max(_EXAMPLES_PER_SHARD, math.ceil(len(entries) / _MAX_SHARDS))
    shards = [entries[start : start + size] for start in range(0, len(entries), size)]
    count = len(shards)
    signatures = [_signature(collection, shard) for shard in shards]
    paths = [records.shard_path(draft, packed.TFDS_NAME, n, count) for n in range(count)]
    with (
        messages.progress_bar(f"pack {collection.kind}", "example", total=len(entries)) as bar,
        host.process_map(min(host.cores(), count)) as run,
    ):
        for length in run(_write_shard, paths, [fields] * count, shards, signatures):
            bar.update(length)
    for leftover in draft.glob(".*.partial"):  # A process that was killed leaves these.
        leftover.unlink()
    lengths = [len(shard) for shard in shards]
    description = (
        f"{collection.layout}. The splits are in {packed.INDEX}. Read images with SkipDecoding."
    )
    records.write_tfds_metadata(
        draft, packed.TFDS_NAME, packed.FORMAT, packed.features(fields), description, lengths
    )
    packed.write_index(draft, collection, fields, lengths, _signature(collection, entries))


def _is_up_to_date(folder: Path, collection: Collection) -> bool:
    """Returns whether `folder` holds the collection as it is now. Other data there is refused."""
    if not (folder / packed.INDEX).exists():
        return False
    index = files.read_json(folder / packed.INDEX)
    if index["fingerprint"] != collection.fingerprint:
        raise InputError(
            f"{folder}: holds other data, or this dataset before it changed; choose another --out, "
            "or delete that folder"
        )
    return index["stamp"] == _signature(collection, collection.entries)


def pack(collections: Sequence[Collection], out: Path) -> None:
    """Packs each collection into a subfolder that is named for its kind, such as `flow`.

    Args:
        collections: No two of them may be of the same kind.
        out: A local folder, or one in a bucket. Other kinds that it already holds are kept.
    """
    kinds, marker = [collection.kind for collection in collections], out / packed.MARKER
    with output_folder.held(out, packed.MARKER, [*kinds, _SCRATCH]):
        stored: Any = {"format": packed.FORMAT, "kinds": []}
        if marker.exists():
            stored = files.read_json(marker)
        files.check_format(marker, stored, packed.FORMAT)
        output_folder.require_ours(out, kinds, listed=stored["kinds"])
        stale = [c for c in collections if not _is_up_to_date(out / c.kind, c)]
        files.write_json(marker, stored | {"kinds": sorted({*stored["kinds"], *kinds})})
        scratch = records.scratch(out, _SCRATCH)
        for collection in stale:
            # Finished shards are kept under the examples' names, and not under the fingerprint,
            # which changes when the user mends the file that stopped an earlier command.
            names = files.digest([collection.layout, [entry.name for entry in collection.entries]])
            draft = Stage(scratch / collection.kind, names).folder / "part"
            _write_collection(collection, draft)
            target = out / collection.kind
            (target / packed.INDEX).unlink(missing_ok=True)
            if not buckets.is_bucket_path(out) and target.exists():
                shutil.rmtree(target)
            files.move_folder(draft, target, last=packed.INDEX)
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
