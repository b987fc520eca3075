"""Locks between processes, on a local disk or in a bucket."""

import contextlib
import fcntl
import json
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from croco_jax.utils import buckets, host

LEASE_SECONDS = 15.0


def locked(file: Path, timeout: float = 0) -> contextlib.AbstractContextManager:
    """Holds the lock `file` for the length of a `with` block. A process that dies releases it.

    Args:
        file: A local path, or one in a bucket.
        timeout: Seconds to wait for a local lock, or -1 to wait without limit. In a bucket, the
            wait is at most `LEASE_SECONDS`.

    Raises:
        TimeoutError: If another process still holds the lock.
    """
    return _leased(file) if buckets.is_bucket_path(file) else filelock.FileLock(file, timeout)


def inheritable_lock(file: Path) -> IO | None:
    """Takes the local lock `file` so that a child process can inherit it.

    Returns:
        An open file, or None if another process holds the lock. The lock lasts until every
        process that has this file has closed it.
    """
    opened = file.open("a")
    try:
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        opened.close()
        return None
    return opened


class _Lease:
    """A lock in a bucket, where there is no `flock`.

    The holder keeps rewriting an object, each time on condition that nobody else has written it.
    An object that has not changed for `LEASE_SECONDS` belonged to a process that is gone.
    """

    def __init__(self, file: Path):
        import tensorstore

        bucket, self._name = buckets.bucket_and_name(file)
        self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result()
        self._file, self._generation = file, b""

    def take(self) -> bool:
        with self._failing_as_a_file():
            found = self._store.read(self._name).result()
        self._generation = found.stamp.generation
        if found.state == "value":
            age = 0.0
            with contextlib.suppress(ValueError, KeyError, TypeError):  # It is damaged.
                # An empty one was copied from a local folder.
                age = time.time() - (json.loads(found.value)["time"] if found.value else 0)
            time.sleep(min(LEASE_SECONDS, max(0, LEASE_SECONDS - age)))
        return self.renew()

    def renew(self) -> bool:
        return self._write(json.dumps({"host": socket.gethostname(), "time": time.time()}))

    def release(self) -> None:
        self._write(None)

    @contextlib.contextmanager
    def _failing_as_a_file(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # What TensorStore raises for every failed request.
            kind = PermissionError if "PERMISSION_DENIED" in str(error) else OSError
            raise kind(f"{self._file}: cannot be written ({error})") from error

    def _write(self, content: Any) -> bool:
        with self._failing_as_a_file():
            done = self._store.write(self._name, content, if_equal=self._generation).result()
            if not done.generation and content:
                # A write that was sent again, after its answer got lost, fails its own condition.
                found = self._store.read(self._name).result()
                done = found.stamp if found.value == content.encode() else done
        self._generation = done.generation or self._generation
        return bool(done.generation)


@contextlib.contextmanager
def _leased(file: Path) -> Iterator[None]:
    lease, finished = _Lease(file), threading.Event()
    if not lease.take():
        raise TimeoutError(file)

    def keep() -> None:
        while not finished.wait(LEASE_SECONDS / 5):
            with contextlib.suppress(OSError):
                if not lease.renew():
                    print(f"{file.parent}: another command has taken over", file=sys.stderr)
                    host.exit_at_once(1)

    thread = threading.Thread(target=keep, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        lease.release()
