"""The failures that the command line reports without a traceback."""

import concurrent.futures
import errno
import os

# What the operating system reports when it, and not the input, is at fault.
_SYSTEM_ERRORS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
)
# Libraries in C++ and Rust pass such an error on as text, and so does a worker process.
_SYSTEM_MESSAGES = (
    *map(os.strerror, _SYSTEM_ERRORS),
    "database or disk is full",  # SQLite.
    "std::bad_alloc",
    "Insufficient memory",  # OpenCV.
    # TensorStore and ArrayRecord, of a bucket.
    *("retry attempts failed", "Retry policy exhausted", "UNAVAILABLE:", "DEADLINE_EXCEEDED:"),
)
# The base classes of a failed request in Python, aiohttp, requests, httpx, gcsfs and Google's
# clients. They are given by name, since importing those libraries takes a second.
_NETWORK_ERRORS = {
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "Timeout"),
    *("ChunkedEncodingError", "TransportError", "ChecksumError"),
    *("ServerError", "RetryError", "TooManyRequests"),
}
# What the operating system reports of a wrong path.
_PATH_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)
_PATH_CODES = (errno.ENAMETOOLONG, errno.ELOOP, errno.EROFS, errno.EINVAL)


class InputError(ValueError):
    """A file, flag or config is wrong. The message names it and the cause."""


class UnusableFileError(InputError):
    """A video or mesh cannot be used. A command that has other sources may go on without it."""


class DamagedFileError(InputError):
    """A stored file is not what was written. The message names it and the remedy."""


class RunError(RuntimeError):
    """A run cannot go on, through no fault in its input."""

    exit_code = 1


class DivergedError(RunError):
    """Training produced a value that is not finite."""


class StoppedError(RunError):
    """A run has saved a checkpoint and stopped, because it received SIGTERM."""

    exit_code = 143


def _http_status(error: BaseException) -> str:
    """Returns the status of an error of gcsfs, such as "503", and "" for any other error."""
    return str(getattr(error, "code", "")) if type(error).__name__ == "HttpError" else ""


def _is_network_error(error: BaseException) -> bool:
    return _http_status(error).startswith(("408", "429", "5")) or any(
        base.__name__ in _NETWORK_ERRORS for base in type(error).__mro__
    )


def is_bad_input(error: BaseException) -> bool:
    """Tells whether `error` says that a file, flag, config, path or account is wrong.

    Running the command again cannot mend that.
    """
    if isinstance(error, RunError) or system_failure(error):
        return False
    if isinstance(error, OSError):
        # A bucket's refusal has no number.
        forbidden = str(error).startswith("Forbidden")
        return isinstance(error, _PATH_ERRORS) or error.errno in _PATH_CODES or forbidden
    return isinstance(error, InputError) or _http_status(error) == "401"


def system_failure(error: BaseException | None) -> str | None:
    """Describes the failure of the machine or the network that caused `error`, if one did.

    A full disk or a lost connection says nothing about the file at which it struck. Code that
    skips, remakes or sets aside a damaged file must therefore let such an error through.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, concurrent.futures.BrokenExecutor):
            return "a worker process was killed, perhaps because memory ran out"
        if isinstance(error, MemoryError):
            return f"memory ran out ({error})" if str(error) else "memory ran out"
        if _is_network_error(error):
            return f"a connection failed ({str(error) or type(error).__name__})"
        if isinstance(error, OSError) and error.errno in _SYSTEM_ERRORS:
            return f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if isinstance(error, FileNotFoundError) and "No usable temporary" in str(error.strerror):
            return str(error.strerror)  # What `tempfile` makes of a full disk.
        # The message of an `OSError` with a number may quote a file's name, which proves nothing.
        if not getattr(error, "errno", None):
            for line in reversed(str(error).splitlines()):
                if any(message in line for message in _SYSTEM_MESSAGES):
                    return line.strip()[:500]
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return None
