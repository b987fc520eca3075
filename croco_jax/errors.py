"""The failures that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, flag or config is wrong. The message names it and the cause."""


class DivergedError(RuntimeError):
    """Training produced a value that is not finite."""
