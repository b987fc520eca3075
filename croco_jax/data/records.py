"""The ArrayRecord shards of a TFDS dataset: writing them, and reading them as one sequence."""

import bisect
import collections
import functools
import itertools
import os
import re
import resource
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from croco_jax.errors import DamagedFileError, RunError, system_failure
from croco_jax.formats.images import UnreadableImageError
from croco_jax.utils import buckets, files, host

_LOCAL_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
# Neighbouring records come in one request, of up to this size. ArrayRecord's own data source has
# no such option.
_BUCKET_OPTIONS = "readahead_buffer_size:8M,max_parallelism:0,footer_prefetch_bytes:128k"
TFDS_METADATA = ("dataset_info.json", "features.json")  # What `write_tfds_metadata` writes.
_SPLIT = "train"
_COPY_AGAIN = "copy or make the dataset again"
_MAX_DESCRIPTORS = 2048  # For all shards of a process. The largest packed dataset fits.
_DESCRIPTORS_PER_CONNECTION = 3  # The socket, and two with which libcurl wakes itself.
# What ArrayRecord says of bytes that it has read and refuses. Of one truncation it says nothing.
_DAMAGE = re.compile(r"Riegeli/records file|should be at least 64KB|^$")
_READ_ERRORS = (RuntimeError, IndexError, UnicodeError)  # The last, if it quotes an odd path.


class DamagedRecordError(DamagedFileError, UnreadableImageError):
    """A stored record is damaged. Training leaves it out, as it does an unreadable image."""


def shard_path(folder: Path, dataset: str, index: int, count: int) -> Path:
    """Returns the path that TFDS gives shard `index` of `count`, for `dataset` in `folder`."""
    return folder / f"{dataset}-{_SPLIT}.array_record-{index:05d}-of-{count:05d}"


def require_shard(shard: Path, remedy: str = _COPY_AGAIN) -> None:
    """Raises a `DamagedFileError` that ends with `remedy` if the file `shard` is missing."""
    if not shard.exists():
        raise DamagedFileError(f"{shard}: is missing from the dataset; {remedy}")


def folder_checksums(folder: Path) -> dict[str, str]:
    """Returns the checksum of each file in `folder`, by name, for `require_intact`."""
    return {file.name: files.checksum(file) for file in files.list_folder(folder)}


def require_intact(folder: Path, checksums: Mapping[str, str], remedy: str) -> None:
    """Raises a `DamagedFileError` that ends with `remedy` unless the files have their `checksums`.

    Local files are read whole. In a bucket, nothing is downloaded.
    """
    for name, stored in checksums.items():
        try:
            intact = files.checksum(folder / name) == stored
        except FileNotFoundError as error:
            raise DamagedFileError(f"{folder / name}: is missing; {remedy}") from error
        if not intact:
            raise DamagedFileError(
                f"{folder / name}: is damaged (it does not match its checksum); {remedy}"
            )


def scratch(out: Path, name: str) -> Path:
    """Returns the local folder in which the shards of the dataset `out` are written first.

    That is its subfolder `name`, or a cache folder if `out` is in a bucket, to which ArrayRecord
    cannot write.
    """
    if buckets.is_bucket_path(out):
        return host.cache_folder() / "uploads" / files.digest(str(out))
    return out / name


def write_shard(shard: Path, records: Iterable[bytes]) -> None:
    """Writes serialised examples to the file `shard`, and flushes it to disk.

    The same `records` give the same bytes, in any process.
    """
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    shard.parent.mkdir(exist_ok=True)
    # One record per group allows random access. The records do not compress further.
    writer = ArrayRecordWriter(os.fsencode(shard), "group_size:1,uncompressed")
    try:
        for record in records:
            # TFDS leaves the order of an example's features to the process's hash seed.
            example = tf_example_pb2.Example.FromString(record)
            writer.write(example.SerializeToString(deterministic=True))
    finally:
        writer.close()  # Only this reports a write that has failed, as on a full disk.
    with shard.open("rb") as file:
        os.fsync(file.fileno())


def write_tfds_metadata(
    folder: Path,
    dataset: str,
    version: int,
    features: Any,
    description: str,
    lengths: list[int],
    size: int | None = None,
) -> None:
    """Writes the metadata that makes a folder of shards a TFDS dataset.

    Args:
        folder: Holds the shards, named by `shard_path`.
        dataset: The TFDS name.
        version: The major version.
        features: The `tfds.features.FeaturesDict` of an example.
        description: The text that TFDS shows for the dataset.
        lengths: The number of records in each shard.
        size: The shards' total bytes, if they are not all in `folder`.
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
    size = size or sum(
        shard_path(folder, dataset, n, len(lengths)).stat().st_size for n in range(len(lengths))
    )
    split = tfds.core.SplitInfo(_SPLIT, lengths, size, filename_template=template)
    info.set_splits(tfds.core.SplitDict([split]))
    info.write_to_directory(folder)


class _Shard:
    """One ArrayRecord file, which any thread may read. It is opened whenever it is needed."""

    def __init__(self, path: str):
        self.path, self._in_bucket = path, buckets.is_bucket_path(path)
        self._lock, self._reader = threading.Lock(), None
        self._requests = 0  # In flight. A reader keeps a connection for each that it has had.

    def close(self) -> None:
        """Frees the file or the connections, as soon as no thread is reading from them."""
        self._reader = None  # Its own `close` would break those reads, and keep the connections.

    def _open(self) -> Any:
        from array_record.python.array_record_module import ArrayRecordReader

        options = _BUCKET_OPTIONS if self._in_bucket else _LOCAL_OPTIONS
        reader = ArrayRecordReader(os.fsencode(self.path), options, file_reader_buffer_size=32768)
        if not reader.ok():
            reader.close()  # Raises what went wrong.
        return reader

    def read(self, indices: range) -> list[bytes]:
        """Returns the records at `indices`, or raises ArrayRecord's error."""
        with self._lock:
            reader = self._reader = self._reader or self._open()
            self._requests += 1
            descriptors = _DESCRIPTORS_PER_CONNECTION * self._requests if self._in_bucket else 1
            _open_shards.use(self, descriptors)
        try:
            return reader.read(list(indices))
        finally:
            with self._lock:
                self._requests -= 1


class _OpenShards:
    """The open shards of this process. Of too many, the least recently read are closed.

    They may take a third of the process's limit on open files, up to `_MAX_DESCRIPTORS`. Under a
    limit of 1,024, the shards that the loader's threads are just opening can take another third.
    """

    def __init__(self) -> None:
        self._descriptors: collections.OrderedDict[_Shard, int] = collections.OrderedDict()
        self._total = 0
        self._lock = threading.RLock()  # The garbage collector may call `close` at any time.

    @functools.cached_property
    def _limit(self) -> int:
        host.allow_open_files(3 * _MAX_DESCRIPTORS)
        return min(_MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)

    def use(self, shard: _Shard, descriptors: int) -> None:
        """Notes that `shard` is being read, and that it now holds at least so many descriptors."""
        with self._lock:
            before = self._descriptors.pop(shard, 0)
            self._descriptors[shard] = max(before, descriptors)
            self._total += max(0, descriptors - before)
            while self._total > self._limit:
                self.close([next(iter(self._descriptors))])

    def close(self, shards: Iterable[_Shard]) -> None:
        """Closes those of `shards` that are open."""
        with self._lock:
            for shard in shards:
                held = self._descriptors.pop(shard, 0)
                self._total -= held
                shard.close()


_open_shards = _OpenShards()


def _damage(path: str, error: Exception) -> str | None:
    """Describes the damage that `error` shows in the shard `path`, or returns None if none.

    Raises:
        PermissionError: If this account may not read the shard.
    """
    if system_failure(error):
        return None
    if isinstance(error, IndexError):
        return "the file has too few records"
    if _DAMAGE.search(str(error)):
        return "the file is corrupt or truncated"
    # For a bucket, ArrayRecord reports a missing or empty object as it does any failed request.
    try:
        with files.any_path(path).open("rb") as file:
            return None if file.read(1) else "the file is empty"
    except FileNotFoundError:
        return "the file is missing"


class ExampleReader:
    """Reads and parses the TFDS examples of several shards, as one sequence.

    Any thread may read, and the reader can be pickled for a loader process. All readers of a
    process together keep a bounded number of files and connections open.

    Args:
        lengths: For the path of each shard, on disk or in a bucket, its number of records.
        dataset: Names the dataset in error messages.
        remedy: Ends the message about a damaged record.
    """

    def __init__(self, lengths: dict[str, int], dataset: str, remedy: str = _COPY_AGAIN):
        # Imported here and not when reading, because threads that import TFDS at once deadlock.
        import array_record.python.array_record_module  # noqa: F401
        from tensorflow_datasets.proto import tf_example_pb2

        self._lengths, self._dataset, self._remedy = lengths, dataset, remedy
        self._message, self._shards = tf_example_pb2.Example, list(map(_Shard, lengths))
        self._starts = [0, *itertools.accumulate(lengths.values())]
        weakref.finalize(self, _open_shards.close, self._shards).atexit = False

    def __reduce__(self) -> tuple:
        return ExampleReader, (self._lengths, self._dataset, self._remedy)

    def __len__(self) -> int:
        return self._starts[-1]

    def _read_shard(self, shard: _Shard, indices: range) -> list[bytes]:
        try:
            return shard.read(indices)
        except _READ_ERRORS:
            # The bytes may have been damaged on their way, or the file replaced since it was
            # opened. Only what fails twice may change a batch.
            _open_shards.close([shard])
        try:
            return shard.read(indices)
        except _READ_ERRORS as error:
            if not (cause := _damage(shard.path, error)):
                raise RunError(
                    f"{self._dataset}: cannot be read at present ({error}); when the cause is "
                    "gone, run the same command again"
                ) from error
            which = f"one of the records {indices[0]} to" if len(indices) > 1 else "record"
            raise DamagedRecordError(
                f"{shard.path}: {which} {indices[-1]} is damaged ({cause}); {self._remedy}"
            ) from error

    def read(self, start: int, stop: int) -> list[Any]:
        """Returns the feature maps of the examples from `start` up to `stop`.

        A bucket sends neighbouring records in one request.

        Raises:
            DamagedRecordError: If one of them fails its checksum, or its shard is lost.
            RunError: If the disk, the bucket or the machine fails.
        """
        records: list[bytes] = []
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            records += self._read_shard(self._shards[number], range(start - first, end - first))
            start = end
        return [self._message.FromString(record).features.feature for record in records]

    def __getitem__(self, index: int) -> Any:
        return self.read(index, index + 1)[0]
