"""Each failure gives one message, and only bad input gives exit code 2."""

import errno
import logging
import multiprocessing
import os
import signal

import aiohttp
import pytest
from gcsfs.retry import HttpError

from croco_jax.cli import configs
from croco_jax.errors import DamagedFileError, InputError, RunError, system_failure
from croco_jax.utils import files, host, messages


def from_system(code, name="out/file"):
    return OSError(code, os.strerror(code), name)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (InputError("a.jpg: is no image"), 2, "is no image"),
        (DamagedFileError("a.pth: is damaged"), 2, "is damaged"),
        (from_system(errno.ENOENT), 2, "out/file"),
        (from_system(errno.ENOENT, "No space left on device.jpg"), 2, "No such file"),
        (from_system(errno.EACCES), 2, "out/file"),
        (from_system(errno.ENAMETOOLONG), 2, "too long"),
        (from_system(errno.ENOSPC), 1, "out/file: No space left on device; when"),
        (from_system(errno.EMFILE), 1, "Too many open files"),
        (caused(InputError("a.jpg: is no image"), from_system(errno.EIO)), 1, "Input/output"),
        (RuntimeError("RESOURCE_EXHAUSTED: write() failed: No space left on device"), 1, "write()"),
        (OSError("64 requested and 0 written"), 1, "requested"),
        (ConnectionResetError("by peer"), 1, "connection failed"),
        (HttpError({"code": 503, "message": "Backend Error"}), 1, "Backend Error"),
        (HttpError({"code": 401, "message": "Invalid Credentials"}), 2, "Invalid Credentials"),
        (OSError("Forbidden: b/bucket/o"), 2, "Forbidden"),
        (aiohttp.ServerDisconnectedError(), 1, "connection failed"),
        (MemoryError(), 1, "memory ran out"),
        (RunError("it diverged"), 1, "diverged"),
    ],
)
def test_a_failure_gives_one_line_and_its_exit_code(cli, monkeypatch, error, code, words):
    def fail(_):
        raise error

    monkeypatch.setattr(configs, "run", fail)
    (line,) = cli.refuses("configs", code=code).splitlines()
    assert line.startswith("croco-jax configs: ")
    assert words in line


def test_a_fault_in_the_program_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(configs, "run", lambda _: {}["key"])
    with pytest.raises(KeyError):
        cli("configs")


def kill_self(_):
    assert multiprocessing.parent_process()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.processes
def test_a_killed_worker_gives_one_message(cli, monkeypatch):
    def run(_):
        with host.process_map(2) as map_:
            return list(map_(kill_self, range(2)))

    monkeypatch.setattr(configs, "run", run)
    assert "a worker process was killed" in cli.refuses("configs", code=1)


def test_a_full_disk_is_named_by_the_file_that_was_being_written(tmp_path):
    with pytest.raises(OSError) as failure, files.atomic_file(tmp_path / "model"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert system_failure(failure.value) == f"{tmp_path / 'model'}: No space left on device"


def test_verbose_shows_the_log_of_orbax(cli, finished_run, tmp_path):
    export = ("export", finished_run, f"--out={tmp_path / 'model.safetensors'}")
    cli(*export, "--verbose")
    assert messages.is_verbose()
    assert "BasePyTreeCheckpointHandler" in cli.stderr
    cli(*export)
    assert not messages.is_verbose()
    assert logging.getLogger("absl").level > logging.ERROR
    assert "BasePyTreeCheckpointHandler" not in cli.stderr
