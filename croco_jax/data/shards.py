"""ArrayRecord files, on disk or in a bucket, as one sequence of serialised records."""

import bisect
import itertools
import threading
from typing import Any

from croco_jax import buckets, host

_LOCAL = "readahead_buffer_size:0,max_parallelism:0"
# Neighbouring records come in one request, of up to this size. ArrayRecord's own data source
# cannot be told so.
_IN_BUCKET = "readahead_buffer_size:8M,max_parallelism:0,footer_prefetch_bytes:128k"


class Shards:
    """For any number of threads. Files are opened when they are first read, also in a copy."""

    def __init__(self, lengths: dict[str, int]):
        from array_record.python.array_record_module import ArrayRecordReader

        self._lengths, self._paths, self._open = lengths, list(lengths), ArrayRecordReader
        self._starts = [0, *itertools.accumulate(lengths.values())]
        self._readers: list[Any] = [None] * len(lengths)
        self._locks = [threading.Lock() for _ in lengths]
        # A reader of a bucket holds about three descriptors, and more while it is busy.
        host.allow_open_files(sum(8 if buckets.holds(path) else 1 for path in lengths))

    def __reduce__(self) -> tuple:
        return Shards, (self._lengths,)

    def __len__(self) -> int:
        return self._starts[-1]

    def _reader(self, number: int) -> Any:
        with self._locks[number]:
            if self._readers[number] is None:
                path = self._paths[number]
                options = _IN_BUCKET if buckets.holds(path) else _LOCAL
                reader = self._open(path, options, file_reader_buffer_size=32768)
                if not reader.ok():
                    reader.close()  # Raises what went wrong.
                self._readers[number] = reader
            return self._readers[number]

    def read(self, start: int, stop: int) -> list[bytes]:
        records: list[bytes] = []
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            first, end = self._starts[number], min(stop, self._starts[number + 1])
            records += self._reader(number).read(list(range(start - first, end - first)))
            start = end
        return records
