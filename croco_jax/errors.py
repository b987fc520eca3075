"""The failures that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, flag or config is wrong. The message names it and the cause."""


class UnusableFileError(InputError):
    """A video or mesh cannot be used. A command that has other sources may go on without it."""


class RunError(RuntimeError):
    """A run cannot go on, through no fault in its input."""

    exit_code = 1


class DivergedError(RunError):
    """Training produced a value that is not finite."""


class StoppedError(RunError):
    """A run has saved a checkpoint and stopped, because it received SIGTERM."""

    exit_code = 143
