"""Logging and progress bars, on stderr."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import tqdm
import tqdm.contrib.logging

_VERBOSE = "CROCO_JAX_VERBOSE"  # Worker processes inherit the environment.


def set_verbose(verbose: bool) -> None:
    """Turns the logs of libraries on or off, in this process and those that it starts."""
    os.environ[_VERBOSE] = "1" if verbose else ""


def is_verbose() -> bool:
    """Tells whether the command has the flag `--verbose`."""
    return bool(os.environ.get(_VERBOSE))


def show_messages() -> None:
    """Sends this package's log to stderr and, with `--verbose`, that of Orbax and Grain."""
    # Orbax, through absl, warns of what is routine. These libraries also log the traceback of an
    # error that is then raised; asyncio does so for each array of a checkpoint whose save fails.
    libraries = dict.fromkeys(("absl", "asyncio", "gcsfs"), logging.CRITICAL)
    for name, quiet_level in {"croco_jax": logging.INFO, **libraries}.items():
        logger = logging.getLogger(name)
        logger.handlers = [logging.StreamHandler(sys.stderr)]
        logger.setLevel(logging.INFO if is_verbose() else quiet_level)
        logger.propagate = False
    sys.unraisablehook = _show_unraisable


def _show_unraisable(report: Any) -> None:
    # After one read or write has failed, TensorStore's others finish with nobody waiting for them.
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Shows only the first message from each line of code, in a loop over many frames.

    Messages appear above a progress bar, and not on its line.
    """
    first_from: dict[tuple[str, int], logging.LogRecord] = {}

    def is_first(record: logging.LogRecord) -> bool:
        is_shown = first_from.setdefault((record.pathname, record.lineno), record) is record
        return is_shown or is_verbose()

    with contextlib.ExitStack() as stack:
        logger = logging.getLogger("croco_jax")
        stack.enter_context(tqdm.contrib.logging.logging_redirect_tqdm([logger]))
        for handler in logger.handlers:
            handler.addFilter(is_first)
            stack.callback(handler.removeFilter, is_first)
        yield


def progress_bar(label: str, unit: str, **options: Any) -> tqdm.tqdm:
    """Returns a progress bar on stderr, which is seldom redrawn if stderr is a log file.

    Args:
        label: The name of the work.
        unit: The name of one item.
        **options: Further arguments of `tqdm`, such as `total`.
    """
    interval = 0.5 if sys.stderr.isatty() else 30
    # Steps are dispatched in bursts, so the time left needs a long average.
    return tqdm.tqdm(
        desc=label,
        unit=unit,
        mininterval=interval,
        maxinterval=60,
        miniters=0,
        smoothing=0.03,
        disable=logging.getLogger("croco_jax").level > logging.INFO,
        **options,
    )
