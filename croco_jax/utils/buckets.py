"""Paths in Google Cloud Storage."""

import functools
from pathlib import Path, PurePath
from typing import cast

from croco_jax.errors import InputError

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
        InputError: If the bucket cannot be reached.
    """
    from etils import epath

    _check_access(bucket_and_name(url)[0])
    return cast(Path, epath.Path(url))


def region(url: str) -> str | None:
    """Returns the region of the bucket in `url`, such as "us-west4".

    The result is None for a multi-region bucket, and if this account may not ask.
    """
    import fsspec

    about = fsspec.filesystem("gcs").info(bucket_and_name(url)[0])
    return about["location"].lower() if about.get("locationType") == "region" else None


@functools.cache
def _check_access(bucket: str) -> None:
    """Refuses a bucket that cannot be read, so that `mkdir` never creates a mistyped one."""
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
