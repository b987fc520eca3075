"""Ending a run early: in order on SIGTERM, and by force when it hangs."""

import collections
import faulthandler
import signal
import sys
import threading
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from croco_jax import host
from croco_jax.training import sharding

STEPS_AHEAD = 2  # How far the host runs ahead of the devices: enough to keep them busy.
_HANG_SECONDS = 900


class StopRequest:
    """Catches SIGTERM, and tells every host of it at the same step."""

    def __init__(self, mesh: Mesh):
        self._received = False
        self._votes: collections.deque[jax.Array] = collections.deque()
        share = len(mesh.local_devices)
        self._no, self._yes = (
            sharding.to_devices(np.full(share, vote, np.int32), mesh) for vote in (0, 1)
        )
        self._count = jax.jit(jnp.max, out_shardings=sharding.replicated(mesh))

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
        """Call it once a step. A vote is read some steps later, so the devices never wait."""
        if jax.process_count() == 1:
            return self._received
        self._votes.append(self._count(self._yes if self._received else self._no))
        return len(self._votes) > STEPS_AHEAD and bool(self._votes.popleft())


class Watchdog:
    """Ends the process, with every thread's stack, if it is not fed for `seconds`."""

    def __init__(self, seconds: int | None):
        self._seconds, self._waited = seconds or _HANG_SECONDS, 0
        self._finished = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._finished.set()

    def feed(self, extra_seconds: int = 0) -> None:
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
