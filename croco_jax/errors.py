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
_SYSTEM_MESSAGES = (*map(os.strerror, _SYSTEM_ERRORS), "database or disk is full", "std::bad_alloc")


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
        if isinstance(error, ConnectionError | TimeoutError):
            return f"a connection failed ({str(error) or type(error).__name__})"
        if isinstance(error, OSError) and error.errno in _SYSTEM_ERRORS:
            return f"{error.filename}: {error.strerror}" if error.filename else str(error)
        # The message of an `OSError` with a number may quote a file's name, which proves nothing.
        if not getattr(error, "errno", None):
            for line in reversed(str(error).splitlines()):
                if any(message in line for message in _SYSTEM_MESSAGES):
                    return line.strip()[:500]
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return None
