"""One part of a pair dataset: a TFDS dataset of its own, made from one source."""

import csv
import hashlib
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax import files
from croco_jax.data.pairs import records

FORMAT = 1
RECEIPT = "part.json"
CSV_HEADER = "first,second,overlap\n"
_NAME, _SPLIT = "croco_pairs", "train"


class Part(NamedTuple):
    """A folder and its `part.json`.

    Attributes:
        shards: The number of records in each file.
        digest: A hash of the images, in order.
        content: A hash of the source, wherever it lies.
        signature: A hash of everything that the part was made from.
    """

    folder: Path
    scene: str
    shards: list[int]
    digest: str
    content: str
    signature: str
    settings: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Part":
        stored = files.read_json(folder / RECEIPT)
        files.check_format(folder / RECEIPT, stored, FORMAT)
        return cls(folder, *(stored[field] for field in cls._fields[1:]))


class Shard(NamedTuple):
    length: int
    digest: str
    table: str  # Its rows of pairs.csv.


def shard_path(folder: Path, index: int, count: int) -> Path:
    return folder / f"{_NAME}-{_SPLIT}.array_record-{index:05d}-of-{count:05d}"


def _as_text(name: str) -> str:
    """The same path, in a form that a spreadsheet does not run as a formula."""
    return f"./{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def write_shard(path: Path, pairs: Iterable[records.Record]) -> Shard:
    from array_record.python.array_record_module import ArrayRecordWriter

    path.parent.mkdir(exist_ok=True)
    length, digest, table = 0, hashlib.sha256(), io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    # A record a group allows random access. JPEG does not compress further.
    writer = ArrayRecordWriter(str(path), "group_size:1,uncompressed")
    try:
        for record in pairs:
            writer.write(records.serialize(record))
            length += 1
            digest.update(record.first + record.second)
            overlap = "" if math.isnan(record.overlap) else f"{record.overlap:.4f}"
            rows.writerow([_as_text(record.first_name), _as_text(record.second_name), overlap])
    finally:
        writer.close()
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return Shard(length, digest.hexdigest(), table.getvalue())


def describe(part: Part, shards: list[Shard]) -> None:
    """Writes what makes a folder of shards a TFDS dataset and a part."""
    import tensorflow_datasets as tfds

    identity = tfds.core.DatasetIdentity(
        _NAME, tfds.core.Version(f"{FORMAT}.0.0"), str(part.folder), module_name=""
    )
    info = tfds.core.DatasetInfo(
        builder=identity,
        features=records.features(),
        description="Co-visible image pairs. Read the images with SkipDecoding: they are JPEG.",
    )
    info.set_file_format("array_record")
    template = tfds.core.ShardedFileTemplate(
        data_dir=part.folder, dataset_name=_NAME, split=_SPLIT, filetype_suffix="array_record"
    )
    size = sum(shard_path(part.folder, n, len(shards)).stat().st_size for n in range(len(shards)))
    split = tfds.core.SplitInfo(_SPLIT, part.shards, size, filename_template=template)
    info.set_splits(tfds.core.SplitDict([split]))
    info.write_to_directory(part.folder)
    files.write_atomically(part.folder / "pairs.csv", CSV_HEADER + "".join(s.table for s in shards))
    stored = {field: value for field, value in part._asdict().items() if field != "folder"}
    files.write_json(part.folder / RECEIPT, {"format": FORMAT, **stored})
