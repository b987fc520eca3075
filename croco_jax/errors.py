"""The failures that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, flag or config is wrong. The message names it and the cause."""


class UnusableFileError(InputError):
    """A video or mesh is of no use, and a command that has others may go on without it."""


class RunError(RuntimeError):
    """A run cannot go on, through no fault in its input."""

    exit_code = 1


class DivergedError(RunError):
    """Training produced a value that is not finite."""


class StoppedError(RunError):
    """A run has saved and stopped, because it got SIGTERM."""

    exit_code = 143
