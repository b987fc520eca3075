"""The machine that this process runs on: its cores and memory, and pools of workers on it."""

import concurrent.futures
import contextlib
import ctypes
import multiprocessing
import os
import platform
import resource
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from croco_jax.utils import messages


def cores() -> int:
    """Returns the number of cores that this process may use, which a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    """Returns the machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory() -> int:
    """Returns the peak resident memory of this process, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_memory() -> None:
    """Returns freed memory to the system, which glibc would otherwise keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_memory() -> None:
    """Makes glibc reuse large blocks of memory, instead of mapping and zeroing each anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def cache_folder() -> Path:
    """Returns the user's cache folder for downloads, compiled programs and rendered rooms."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "croco_jax"


def in_cluster() -> bool:
    """Returns whether this process is one host of a multi-host job."""
    return "JAX_COORDINATOR_ADDRESS" in os.environ


def exit_at_once(code: int) -> NoReturn:
    """Ends the process with `code`, from any thread and without waiting for threads or hosts."""
    sys.stderr.flush()
    os._exit(code)


def allow_open_files(count: int) -> None:
    """Raises the soft limit on open files, often 1,024, by up to `count`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
    with contextlib.suppress(ValueError):  # macOS has a ceiling below its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_REQUESTS_AT_ONCE = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Applies `function` to many `items` at once, to hide the latency of a disk or a bucket."""
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def _stoppable(pool: concurrent.futures.Executor) -> Iterator[concurrent.futures.Executor]:
    """Yields `pool`, and after Ctrl-C or an error cancels the work that has not begun."""
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def thread_pool(threads: int | None = None) -> Iterator[concurrent.futures.Executor]:
    """Yields a pool of `threads`, by default one for each core. BLAS is limited to one thread."""
    import threadpoolctl

    with (
        threadpoolctl.threadpool_limits(1, "blas"),
        _stoppable(concurrent.futures.ThreadPoolExecutor(threads or cores())) as pool,
    ):
        yield pool


@contextlib.contextmanager
def process_map(processes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yields a `map` that runs in `processes` new processes or, if that is 1, in this one."""
    if processes == 1:
        yield map
        return
    context = multiprocessing.get_context("spawn")
    with _stoppable(
        concurrent.futures.ProcessPoolExecutor(processes, context, start_worker)
    ) as pool:
        yield pool.map


def start_worker(*_: object) -> None:
    """Sets a worker process up to show its log and to exit when its parent is killed."""
    messages.show_messages()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
