"""One part of a pair dataset: a TFDS dataset of its own, made from one source."""

import csv
import hashlib
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax import files
from croco_jax.data import image_ids, shards
from croco_jax.data.pairs import records
from croco_jax.data.splits import TRAIN
from croco_jax.formats import tables

FORMAT = 1
RECEIPT, IMAGE_IDS = "part.json", "image_ids.txt"
CSV_HEADER = "first,second,overlap\n"
_NAME = "croco_pairs"


class Part(NamedTuple):
    """A folder and its `part.json`.

    Attributes:
        shards: The number of records in each file.
        digest: A hash of the images, in order.
        content: A hash of the source, wherever it lies.
        signature: A hash of everything that the part was made from.
        counts: Of what was dropped or is worth knowing.
        shots: Of consecutive frames: the number of records in each unbroken run.
        identity: `Source.identity`. Release 0.4.0 did not store this and the next.
        hold_out_scenes: The share that decided its split.
    """

    folder: Path
    scene: str
    shards: list[int]
    digest: str
    content: str
    signature: str
    settings: dict[str, Any]
    counts: Mapping[str, int] = {}
    shots: Sequence[int] = ()
    identity: str = ""
    hold_out_scenes: float | None = None

    @property
    def split(self) -> str:
        return self.settings.get("split", TRAIN)

    @classmethod
    def read(cls, folder: Path) -> "Part":
        stored = files.read_json(folder / RECEIPT)
        files.check_format(folder / RECEIPT, stored, FORMAT)
        return cls(folder, **{field: stored[field] for field in cls._fields[1:] if field in stored})


class Shard(NamedTuple):
    length: int
    digest: str
    table: str  # Its rows of pairs.csv.
    counts: Mapping[str, int] = {}


def shard_path(folder: Path, index: int, count: int) -> Path:
    return shards.path(folder, _NAME, index, count)


def write_shard(path: Path, pairs: Iterable[records.Record]) -> Shard:
    digest, rows = hashlib.sha256(), []

    def serialized() -> Iterator[bytes]:
        for record in pairs:
            digest.update(record.first + record.second)
            overlap = "" if math.isnan(record.overlap) else f"{record.overlap:.4f}"
            rows.append(
                [tables.as_text(record.first_name), tables.as_text(record.second_name), overlap]
            )
            yield records.serialize(record)

    shards.write(path, serialized())
    return Shard(len(rows), digest.hexdigest(), tables.encode_csv(rows).decode())


def describe(part: Part, written: list[Shard], image_id: Callable[[str], int] | None) -> None:
    """Writes what makes a folder of shards a TFDS dataset and a part."""
    description = "Co-visible image pairs. Read the images with SkipDecoding: they are JPEG."
    shards.describe(part.folder, _NAME, FORMAT, records.features(), description, part.shards)
    files.write_atomically(
        part.folder / "pairs.csv", CSV_HEADER + "".join(s.table for s in written)
    )
    if image_id:
        rows = (row for shard in written for row in csv.reader(io.StringIO(shard.table)))
        some = image_ids.sample(
            {name for row in rows for name in row[:2]}, str, image_ids.MOST_FILES
        )
        files.write_atomically(part.folder / IMAGE_IDS, image_ids.encode(map(image_id, some)))
    write_receipt(part)


def write_receipt(part: Part) -> None:
    stored = {field: value for field, value in part._asdict().items() if field != "folder"}
    files.write_json(part.folder / RECEIPT, {"format": FORMAT, **stored})


def shots_of(table: str) -> list[int]:
    """The lengths of the runs of rows in which each pair starts where the last one ended."""
    lengths, last = [], None
    for first, second, _ in csv.reader(io.StringIO(table)):
        lengths += [0] * (first != last)
        lengths[-1], last = lengths[-1] + 1, second
    return lengths
