"""The ArrayRecord shards of a TFDS dataset: writing them, and reading them as one sequence."""

import bisect
import itertools
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from croco_jax.errors import InputError
from croco_jax.utils import buckets, files, host

_LOCAL_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
# Neighbouring records come in one request, of up to this size. ArrayRecord's own data source has
# no such option.
_BUCKET_OPTIONS = "readahead_buffer_size:8M,max_parallelism:0,footer_prefetch_bytes:128k"
_SPLIT = "train"


def shard_path(folder: Path, dataset: str, index: int, count: int) -> Path:
    """Returns the path that TFDS gives shard `index` of `count`, for `dataset` in `folder`."""
    return folder / f"{dataset}-{_SPLIT}.array_record-{index:05d}-of-{count:05d}"


def require_shard(shard: Path) -> None:
    """Raises an `InputError` if the file `shard` is missing."""
    if not shard.exists():
        raise InputError(f"{shard}: is missing from the dataset")


def scratch(out: Path, name: str) -> Path:
    """Returns the local folder in which the shards of the dataset `out` are written first.

    That is its subfolder `name`, or a cache folder if `out` is in a bucket, to which ArrayRecord
    cannot write.
    """
    if buckets.is_bucket_path(out):
        return host.cache_folder() / "uploads" / files.digest(str(out))
    return out / name


def write_shard(shard: Path, records: Iterable[bytes]) -> None:
    """Writes serialised `records` to the file `shard`, and flushes it to disk."""
    from array_record.python.array_record_module import ArrayRecordWriter

    shard.parent.mkdir(exist_ok=True)
    # One record per group allows random access. The records do not compress further.
    writer = ArrayRecordWriter(str(shard), "group_size:1,uncompressed")
    try:
        for record in records:
            writer.write(record)
    finally:
        writer.close()
    with shard.open("rb") as file:
        os.fsync(file.fileno())


def write_tfds_metadata(
    folder: Path, dataset: str, version: int, features: Any, description: str, lengths: list[int]
) -> None:
    """Writes the metadata that makes a folder of shards a TFDS dataset.

    Args:
        folder: Holds the shards, named by `shard_path`.
        dataset: The TFDS name.
        version: The major version.
        features: The `tfds.features.FeaturesDict` of an example.
        description: The text that TFDS shows for the dataset.
        lengths: The number of records in each shard.
    """
    import tensorflow_datasets as tfds

    identity = tfds.core.DatasetIdentity(
        dataset, tfds.core.Version(f"{version}.0.0"), str(folder), module_name=""
    )
    info = tfds.core.DatasetInfo(builder=identity, features=features, description=description)
    info.set_file_format("array_record")
    template = tfds.core.ShardedFileTemplate(
        data_dir=folder, dataset_name=dataset, split=_SPLIT, filetype_suffix="array_record"
    )
    size = sum(
        shard_path(folder, dataset, n, len(lengths)).stat().st_size for n in range(len(lengths))
    )
    split = tfds.core.SplitInfo(_SPLIT, lengths, size, filename_template=template)
    info.set_splits(tfds.core.SplitDict([split]))
    info.write_to_directory(folder)


class ExampleReader:
    """Reads and parses the TFDS examples of several shards, as one sequence.

    Any thread may read, and the reader can be pickled for a loader process. A file is opened when
    it is first read.

    Args:
        lengths: For the path of each shard, on disk or in a bucket, its number of records.
        dataset: Names the dataset in error messages.
    """

    def __init__(self, lengths: dict[str, int], dataset: str):
        # Imported here and not when reading, because threads that import TFDS at once deadlock.
        from array_record.python.array_record_module import ArrayRecordReader
        from tensorflow_datasets.proto import tf_example_pb2

        self._dataset, self._message = dataset, tf_example_pb2.Example
        self._lengths, self._paths, self._open = lengths, list(lengths), ArrayRecordReader
        self._starts = [0, *itertools.accumulate(lengths.values())]
        self._readers: list[Any] = [None] * len(lengths)
        self._locks = [threading.Lock() for _ in lengths]
        # A reader of a bucket holds about three descriptors, and more while it is busy.
        host.allow_open_files(sum(8 if buckets.is_bucket_path(path) else 1 for path in lengths))

    def __reduce__(self) -> tuple:
        return ExampleReader, (self._lengths, self._dataset)

    def __len__(self) -> int:
        return self._starts[-1]

    def _reader(self, number: int) -> Any:
        with self._locks[number]:
            if self._readers[number] is None:
                path = self._paths[number]
                options = _BUCKET_OPTIONS if buckets.is_bucket_path(path) else _LOCAL_OPTIONS
                reader = self._open(path, options, file_reader_buffer_size=32768)
                if not reader.ok():
                    reader.close()  # Raises what went wrong.
                self._readers[number] = reader
            return self._readers[number]

    def _serialized(self, start: int, stop: int) -> list[bytes]:
        records: list[bytes] = []
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            records += self._reader(number).read(list(range(start - first, end - first)))
            start = end
        return records

    def read(self, start: int, stop: int) -> list[Any]:
        """Returns the feature maps of the examples from `start` up to `stop`.

        A bucket sends neighbouring records in one request.
        """
        try:
            serialized = self._serialized(start, stop)
            return [self._message.FromString(record).features.feature for record in serialized]
        except (RuntimeError, IndexError) as error:
            raise InputError(
                f"{self._dataset}: record {start} is damaged or out of reach ({error})"
            ) from error

    def __getitem__(self, index: int) -> Any:
        return self.read(index, index + 1)[0]
