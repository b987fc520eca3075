"""Commands as real processes, alone or as the hosts of a job on loopback.

They are forked from a server that has done the imports, which saves each several seconds.
"""

import atexit
import contextlib
import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

from tests.helpers import wait_until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["croco_jax.training.loop", "grain", "tensorflow_datasets.public_api", "pytest"]
)


def _run(arguments, environment, devices, log, before):
    import jax

    from croco_jax.cli.main import main

    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        if before:
            before()
        main(arguments)
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips them, and JAX leaves the cluster in one.


class Host:
    def __init__(self, arguments, environment, devices, before, log):
        self.log, arguments = log, [str(word) for word in arguments]
        log.touch()
        job = arguments, os.environ | environment, devices, log, before
        self.process = _context.Process(target=_run, args=job)
        self.process.start()

    @property
    def output(self):
        return self.log.read_text()

    def send(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        self.process.join(300)
        return self.process.exitcode

    def run_until(self, condition):
        wait_until(lambda: condition() or not self.process.is_alive())
        assert self.process.is_alive(), self.output


@contextlib.contextmanager
def started(arguments, hosts=1, devices=1, before=None):
    """Starts a command on each host, and yields the hosts.

    `arguments` may be a function of the host's number. `before` runs in each process.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = dict.fromkeys(["JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_BIND_ADDRESS"], address)
    cluster["JAX_NUM_PROCESSES"] = str(hosts)
    with tempfile.TemporaryDirectory() as logs:
        job = [
            Host(
                arguments(n) if callable(arguments) else arguments,
                cluster | {"JAX_PROCESS_ID": str(n)} if hosts > 1 else {},
                devices,
                before,
                Path(logs, str(n)),
            )
            for n in range(hosts)
        ]
        try:
            yield job
        finally:
            for host in job:
                host.process.kill()
                host.process.join()


def finish(arguments, code=0, **options):
    """Runs a command to its end, and returns the first host's output."""
    with started(arguments, **options) as job:
        for host in job:
            assert host.wait() == code, host.output
        return job[0].output
