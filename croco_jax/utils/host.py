"""The machine that this process runs on.

Doing work side by side, in threads or processes.
"""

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
    """Those that this process may use, which a scheduler can limit."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def release_memory() -> None:
    """Gives back to the system what has been freed, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_memory() -> None:
    """From now on glibc reuses large blocks, where it would map and zero each anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(most_mappings, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "croco_jax"


def in_cluster() -> bool:
    """Whether this process was started as one of a job's several."""
    return "JAX_COORDINATOR_ADDRESS" in os.environ


def exit_at_once(code: int) -> NoReturn:
    """From any thread, without waiting for other threads or hosts."""
    sys.stderr.flush()
    os._exit(code)


def allow_open_files(count: int) -> None:
    """Raises the soft limit, often 1,024, towards `count` more files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
    with contextlib.suppress(ValueError):  # macOS has a ceiling below its hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_REQUESTS_AT_ONCE = 32
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Many at a time, since each request to a bucket takes tens of milliseconds."""
    with concurrent.futures.ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(function, items))


@contextlib.contextmanager
def _stoppable(pool: concurrent.futures.Executor) -> Iterator[concurrent.futures.Executor]:
    """After Ctrl-C or an error, work that has not begun is dropped."""
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def thread_pool(threads: int | None = None) -> Iterator[concurrent.futures.Executor]:
    """By default a thread a core, for work in NumPy, whose own threads would else fight these."""
    import threadpoolctl

    with (
        threadpoolctl.threadpool_limits(1, "blas"),
        _stoppable(concurrent.futures.ThreadPoolExecutor(threads or cores())) as pool,
    ):
        yield pool


@contextlib.contextmanager
def process_map(processes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over so many new processes or, for one, in this one."""
    if processes == 1:
        yield map
        return
    context = multiprocessing.get_context("spawn")
    with _stoppable(
        concurrent.futures.ProcessPoolExecutor(processes, context, start_worker)
    ) as pool:
        yield pool.map


def start_worker(*_: object) -> None:
    """Called in a worker process, so that it is heard and does not outlive a killed parent."""
    messages.show_messages()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
