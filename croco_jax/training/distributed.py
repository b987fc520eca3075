"""Coordination of a job's hosts: joining, barriers, stopping on SIGTERM and detecting hangs.

`join`, `wait_for_all`, `require_same` and `StopRequest.agreed` are collective operations, which
every host must call.
"""

import collections
import faulthandler
import logging
import os
import signal
import sys
import threading
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from croco_jax.errors import InputError
from croco_jax.training import sharding
from croco_jax.utils import files, host

_START_SECONDS = 900  # Hosts finish installing at different times.
_HEARTBEAT_SECONDS = 60
_HANG_SECONDS = 900
STEPS_AHEAD = 2  # How far the host runs ahead of the devices: enough to keep them busy.


def _integer_variable(name: str) -> int | None:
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
    count, index = _integer_variable("JAX_NUM_PROCESSES"), _integer_variable("JAX_PROCESS_ID")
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
    # JAX's handler would swallow SIGTERM. The trainer installs its own once it can save.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if index:
        logging.getLogger("croco_jax").setLevel(logging.WARNING)


def is_main_process() -> bool:
    """Tells whether this is the one process that writes the run's config and logs."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    """Blocks until every host has reached the barrier called `name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def require_same(value: Any, message: str) -> None:
    """Raises `InputError(message)` unless `value`, which JSON must hold, is equal on all hosts."""
    if jax.process_count() > 1:
        digest = np.frombuffer(files.digest(value).encode(), np.uint8)
        if (multihost_utils.process_allgather(digest) != digest).any():
            raise InputError(message)


class StopRequest:
    """A context that catches SIGTERM on any host of `mesh`, and stops all at the same step."""

    def __init__(self, mesh: Mesh):
        self._received = False
        self._votes: collections.deque[jax.Array] = collections.deque()
        local_devices = len(mesh.local_devices)
        self._no, self._yes = (
            sharding.to_devices(np.full(local_devices, vote, np.int32), mesh) for vote in (0, 1)
        )
        self._any_vote = jax.jit(jnp.max, out_shardings=sharding.replicated(mesh))

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        # The other hosts may still need this one to finish, and it is about to exit anyway.
        handler = signal.SIG_IGN if host.in_cluster() else self._previous or signal.SIG_DFL
        signal.signal(signal.SIGTERM, handler)

    def _receive(self, *_: object) -> None:
        self._received = True

    def agreed(self) -> bool:
        """Tells whether all hosts stop after this step. Call it once per step.

        With several hosts, each vote is read `STEPS_AHEAD` steps later, so the devices never wait.
        """
        if jax.process_count() == 1:
            return self._received
        self._votes.append(self._any_vote(self._yes if self._received else self._no))
        return len(self._votes) > STEPS_AHEAD and bool(self._votes.popleft())


class Watchdog:
    """A context that ends the process, printing all stacks, if it is not fed for `seconds`."""

    def __init__(self, seconds: int | None):
        self._seconds, self._waited = seconds or _HANG_SECONDS, 0
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Turns the watchdog off for good."""
        self._finished.set()

    def feed(self, extra_seconds: int = 0) -> None:
        """Restarts the countdown, with `extra_seconds` more for this one wait."""
        self._waited = -extra_seconds

    def _watch(self) -> None:
        # It counts instead of reading a clock, so that a suspended process has not hung.
        while not self._finished.wait(1):
            self._waited += 1
            if self._waited == self._seconds:
                faulthandler.dump_traceback()
                print(
                    f"croco-jax train: no step has finished for {self._seconds} s, so the run is "
                    "taken to hang, where the stacks above show. If compiling, loading or a step "
                    "takes this long, raise hang_timeout.",
                    file=sys.stderr,
                )
                host.exit_at_once(1)
