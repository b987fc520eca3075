"""Google Cloud Storage: paths, and a lock where there is no `flock`."""

import contextlib
import functools
import json
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, cast

from croco_jax.errors import InputError
from croco_jax.utils import host

PREFIX = "gs://"
LEASE_SECONDS = 15.0


def is_bucket_path(path: str | PurePath) -> bool:
    return str(path).startswith(PREFIX)


def _bucket_and_name(path: str | PurePath) -> tuple[str, str]:
    bucket, _, name = str(path).removeprefix(PREFIX).partition("/")
    return bucket, name


def path(url: str) -> Path:
    """An `epath.Path`, which has the methods of `pathlib.Path` that a bucket can offer.

    Raises:
        InputError: If the bucket cannot be reached.
    """
    from etils import epath

    _check_access(_bucket_and_name(url)[0])
    return cast(Path, epath.Path(url))


def region(url: str) -> str | None:
    """Such as "us-west4". None for a bucket in several, or if this account may not ask."""
    import fsspec

    about = fsspec.filesystem("gcs").info(_bucket_and_name(url)[0])
    return about["location"].lower() if about.get("locationType") == "region" else None


@functools.cache
def _check_access(bucket: str) -> None:
    """Also keeps `mkdir` from creating a bucket whose name was mistyped."""
    import fsspec
    from etils import epath

    # gcsfs would remember a listing for ever, and miss what other hosts have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    try:
        found = bool(bucket) and epath.Path(PREFIX + bucket).exists()
    except Exception as error:  # Those of gcsfs, aiohttp and google.auth have no common base.
        raise InputError(
            f"{PREFIX}{bucket}: cannot be read ({error}); outside Google Cloud, sign in with "
            "`gcloud auth application-default login`"
        ) from error
    if not found:
        raise InputError(f"{PREFIX}{bucket}: no such bucket, or this account may not see it")


class _Lease:
    """An object that its holder rewrites all the time, each time on condition that nobody else
    has. One that has stood still for `LEASE_SECONDS` belonged to a process that is gone."""

    def __init__(self, file: Path):
        import tensorstore

        bucket, self._name = _bucket_and_name(file)
        self._store = tensorstore.KvStore.open({"driver": "gcs", "bucket": bucket}).result()
        self._file, self._generation = file, b""

    def take(self) -> bool:
        with self._failing_as_a_file():
            found = self._store.read(self._name).result()
        self._generation = found.stamp.generation
        if found.state == "value":
            # An empty one was copied from a local folder.
            age = time.time() - json.loads(found.value or b"{}").get("time", 0)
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
            raise OSError(f"{self._file}: cannot be written ({error})") from error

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
def locked(file: Path) -> Iterator[None]:
    """Raises `TimeoutError` if a living process holds `file`."""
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
