"""Logging and progress bars, on stderr."""

import logging
import sys
from typing import Any

import tqdm


def show_messages() -> None:
    """Sends this package's log to stderr."""
    logger = logging.getLogger("croco_jax")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Orbax warns of what is routine, and logs the tracebacks of errors that it then raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    sys.unraisablehook = _show_unraisable


def _show_unraisable(report: Any) -> None:
    # After one read or write has failed, TensorStore's others finish with nobody waiting for them.
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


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
