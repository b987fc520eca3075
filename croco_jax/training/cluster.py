"""The hosts of one job. Every function but `leads` must be called by all of them."""

import logging
import os
import signal
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from croco_jax import files, host
from croco_jax.errors import InputError

_START_SECONDS = 900  # Hosts finish installing at different times.
_HEARTBEAT_SECONDS = 60


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    if text is not None and not text.isdecimal():
        raise InputError(f"{name}={text}: must be a whole number")
    return None if text is None else int(text)


def join() -> None:
    """Connects to the other hosts, if the environment names a coordinator.

    Call it before anything touches a device. JAX then ends this process when a peer has died.
    """
    if not host.in_cluster() or jax.distributed.is_initialized():
        return
    count, index = _number("JAX_NUM_PROCESSES"), _number("JAX_PROCESS_ID")
    try:
        jax.distributed.initialize(
            num_processes=count,
            process_id=index,
            # Only if it has to does JAX ask Slurm, Kubernetes or the cloud's metadata server.
            cluster_detection_method=None if None in (count, index) else "deactivate",
            initialization_timeout=_START_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except ValueError as error:
        raise InputError(
            f"JAX_COORDINATOR_ADDRESS is set, and JAX_NUM_PROCESSES and JAX_PROCESS_ID must go "
            f"with it ({error})"
        ) from error
    # JAX has put in a handler that would swallow it. The trainer has its own once it can save.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if index:
        logging.getLogger("croco_jax").setLevel(logging.WARNING)


def leads() -> bool:
    """Whether this is the one host that writes what all have."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def require_same(value: Any, complaint: str) -> None:
    """`value` is anything that JSON can hold."""
    if jax.process_count() > 1:
        ours = np.frombuffer(files.digest(value).encode(), np.uint8)
        if (multihost_utils.process_allgather(ours) != ours).any():
            raise InputError(complaint)
