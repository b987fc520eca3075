"""JAX's persistent compilation cache: where it is kept, and a checksum on each of its entries."""

import contextlib
import os
import zlib
from pathlib import Path

import jax
from jax._src import compilation_cache, lru_cache

from croco_jax.utils import host

FOLDER = "xla"


class _CheckedCache(lru_cache.LRUCache):
    """A cache in which a damaged entry is a miss, and is replaced by the program compiled next.

    JAX itself warns of such an entry at every start and keeps it, or loads it if it decompresses.
    """

    # Other JAX programs may share the folder, and cannot read these entries.
    _KEY_SUFFIX = "-crc32"

    def get(self, key: str) -> bytes | None:
        entry = super().get(key + self._KEY_SUFFIX) or b""
        checksum, program = entry[:4], entry[4:]
        return program if program and checksum == zlib.crc32(program).to_bytes(4) else None

    def put(self, key: str, value: bytes) -> None:
        key += self._KEY_SUFFIX
        file = self.path / f"{key}{lru_cache._CACHE_SUFFIX}"
        file.unlink(missing_ok=True)
        try:
            super().put(key, zlib.crc32(value).to_bytes(4) + value)
        except OSError:  # The command does not need the entry, and may need the space.
            with contextlib.suppress(OSError):
                file.unlink()


def _folder() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def enable() -> None:
    """Turns the cache on, in the user's cache folder unless JAX_COMPILATION_CACHE_DIR is set.

    Several hosts must share one folder, so they have no default until `share` gives them one. Only
    the first host writes entries, and one that compiles alone waits for the others to autotune.
    """
    compilation_cache.LRUCache = _CheckedCache  # type: ignore[misc]  # JAX has no public way.
    if _folder() is None and not host.in_cluster():
        jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / FOLDER))
    if host.in_cluster() and jax.default_backend() == "cpu":
        # Only the first CPU host ever finds its program in the cache. With JAX 0.12, that program
        # and the others' newly compiled ones then hang in their first all-reduce.
        jax.config.update("jax_enable_compilation_cache", False)
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA would keep its autotuning results beside the programs, without checksums.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    # cuDNN's partitioning rule puts a memory address into the program, which no cache would match.
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)


def share(run: Path) -> None:
    """Keeps the cache in the folder of a `run`, which all its hosts can read, if it has none."""
    if _folder() is None:
        jax.config.update("jax_compilation_cache_dir", str(run / FOLDER))
        compilation_cache.reset_cache()
