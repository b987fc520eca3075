"""Reading a pair dataset: all the parts in its folder, as one sequence."""

from pathlib import Path
from typing import NamedTuple

from croco_jax import buckets, files, host
from croco_jax.data.pairs import parts, records
from croco_jax.errors import InputError

MARKER, PARTS, UNFINISHED = "dataset.json", "parts", "unfinished"


class _File(NamedTuple):
    """Tells ArrayRecord a file's length, which spares it opening thousands at the start."""

    filename: str
    skip: int
    take: int
    examples_in_shard: int


def read_parts(folder: Path) -> list[parts.Part]:
    """In an order that does not depend on where the sources lay."""
    entries = files.listing(folder / PARTS) if (folder / PARTS).is_dir() else []
    found = filter(None, files.for_each(_part_in, entries))
    return sorted(found, key=lambda part: (part.scene, part.digest))


def _part_in(entry: Path) -> parts.Part | None:
    try:
        return parts.Part.read(entry)
    except (FileNotFoundError, NotADirectoryError):
        # A stray file, or a part whose upload `pairs` did not finish.
        if not entry.is_dir() or (entry.parents[1] / UNFINISHED).exists():
            return None
        raise InputError(
            f"{entry}: has no {parts.RECEIPT}; copy it again, or delete that folder"
        ) from None


def _require(shard: Path) -> None:
    if not shard.exists():
        raise InputError(f"{shard}: is missing from the dataset")


class PairDataset:
    """Random access to records, from any thread. It can be sent to worker processes.

    Attributes:
        fingerprint: Equal for datasets of the same images in the same order, wherever they lie.
    """

    def __init__(self, folder: Path, found: list[parts.Part]):
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        lengths = {
            parts.shard_path(part.folder, index, len(part.shards)): length
            for part in found
            for index, length in enumerate(part.shards)
            if length
        }
        if not lengths:
            raise InputError(f"{folder}: holds no pairs")
        files.for_each(_require, lengths)
        shards = [_File(str(path), 0, length, length) for path, length in lengths.items()]
        # A reader of a bucket holds about three descriptors, and more while it is busy.
        host.allow_open_files(len(shards) * (8 if buckets.holds(folder) else 1))
        self._folder, self._source = str(folder), ArrayRecordDataSource(shards)
        self._parse = records.Parser()
        self.fingerprint = files.digest([part.digest for part in found])

    @classmethod
    def open(cls, path: str | Path) -> "PairDataset":
        folder = files.any_path(path)
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder")
        if not (folder / MARKER).is_file():
            raise InputError(
                f"{folder}: is not a pair dataset (it has no {MARKER}); make one with "
                "`croco-jax pairs SOURCE --out=DIR`"
            )
        files.check_format(folder / MARKER, files.read_json(folder / MARKER), parts.FORMAT)
        if (folder / UNFINISHED).exists():
            raise InputError(
                f"{folder}: `croco-jax pairs` has not finished here; run it again, or delete "
                f"{folder / UNFINISHED} to use the pairs made so far"
            )
        return cls(folder, read_parts(folder))

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> records.Record:
        if not 0 <= index < len(self):
            raise IndexError(index)
        try:
            return self._parse(self._source[index])
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"{self._folder}: record {index} is damaged or out of reach ({error})"
            ) from error
