"""Local locks. Those in a bucket are tested in test_buckets.py."""

import subprocess

import pytest

from croco_jax.utils import locks


def is_free(file):
    try:
        with locks.locked(file):
            return True
    except TimeoutError:
        return False


def test_a_held_lock_excludes_both_kinds(tmp_path):
    file = tmp_path / "lock"
    with locks.locked(file):
        assert not is_free(file)
        assert locks.inheritable_lock(file) is None
    assert is_free(file)


def test_an_inheritable_lock_excludes_both_kinds(tmp_path):
    file = tmp_path / "lock"
    with locks.inheritable_lock(file):
        assert not is_free(file)
        assert locks.inheritable_lock(file) is None
    assert is_free(file)


def test_a_lock_is_released_after_an_error(tmp_path):
    with pytest.raises(KeyboardInterrupt), locks.locked(tmp_path / "lock"):
        raise KeyboardInterrupt
    assert is_free(tmp_path / "lock")


def test_an_inherited_lock_lasts_until_the_child_dies(tmp_path):
    file = tmp_path / "lock"
    with locks.inheritable_lock(file) as lock:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock.fileno()])
    with child:
        assert not is_free(file)
        child.kill()
    assert is_free(file)
