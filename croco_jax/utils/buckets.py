"""Paths in Google Cloud Storage."""

import functools
from pathlib import Path, PurePath
from typing import Any, cast

from croco_jax.errors import InputError, RunError, system_failure

PREFIX = "gs://"


def is_bucket_path(path: str | PurePath) -> bool:
    """Returns whether `path` starts with gs://."""
    return str(path).startswith(PREFIX)


def bucket_and_name(path: str | PurePath) -> tuple[str, str]:
    """Splits a gs:// path into the bucket and the name of the object in it."""
    bucket, _, name = str(path).removeprefix(PREFIX).partition("/")
    return bucket, name


def path(url: str) -> Path:
    """Returns `url` as an `epath.Path`, which has most methods of `pathlib.Path`.

    Raises:
        InputError: If the bucket does not exist, or this account may not read it.
        RunError: If Cloud Storage is out of reach.
    """
    from etils import epath

    if "\n" in url or "\r" in url:
        raise InputError(f"{url!r}: Invalid GCS object name, since it holds a line break")
    _check_access(bucket_and_name(url)[0])
    return cast(Path, epath.Path(url))


def region(url: str) -> str | None:
    """Returns the region of the bucket in `url`, such as "us-west4".

    The result is None for a multi-region bucket, and if this account may not ask.
    """
    about = _file_system().info(bucket_and_name(url)[0])
    return about["location"].lower() if about.get("locationType") == "region" else None


@functools.cache
def _file_system() -> Any:
    """Sets up the gcsfs that `epath` and Orbax will use, and returns it."""
    import fsspec
    import gcsfs

    class FileSystem(gcsfs.GCSFileSystem):
        # gcsfs takes an empty bucket for a missing one, unless the account has the permission
        # storage.buckets.get, which objectAdmin lacks.
        async def _info(self, path: str, *args: Any, **options: Any) -> dict[str, Any]:
            try:
                return await super()._info(path, *args, **options)
            except FileNotFoundError:
                bucket, name, _ = self.split_path(path)
                if name:
                    raise
                await self._call("GET", "b/{}/o", bucket, maxResults=1)
                return {"name": bucket, "size": 0, "type": "directory"}

        # gcsfs answers False when it cannot connect, so a run's folder could seem to be missing.
        async def _isdir(self, path: str) -> bool:
            try:
                return (await self._info(path))["type"] == "directory"
            except FileNotFoundError:
                return False

    fsspec.register_implementation("gcs", FileSystem, clobber=True)
    # gcsfs would remember a listing for ever, and miss what other hosts have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return fsspec.filesystem("gcs")


@functools.cache
def _check_access(bucket: str) -> None:
    """Refuses a bucket that cannot be read, so that `mkdir` never creates a mistyped one."""
    if not bucket:
        raise InputError(f"{PREFIX}: names no bucket")
    try:
        _file_system().info(bucket)
    except FileNotFoundError as error:
        raise InputError(f"{PREFIX}{bucket}: no such bucket") from error
    except Exception as error:  # Those of gcsfs, aiohttp and google.auth have no common base.
        if cause := system_failure(error):
            raise RunError(f"{PREFIX}{bucket}: is out of reach ({cause})") from error
        reason = " ".join(str(error).split())
        raise InputError(
            f"{PREFIX}{bucket}: cannot be read ({reason}). The account needs "
            "roles/storage.objectAdmin; outside Google Cloud, sign in with "
            "`gcloud auth application-default login`"
        ) from error
