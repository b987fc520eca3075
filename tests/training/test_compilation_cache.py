"""The persistent cache of compiled programs, when it is damaged and when hosts share it."""

import errno

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from croco_jax.training import compilation_cache
from tests import damage

pytestmark = pytest.mark.filterwarnings("error:Error .* compilation cache")


@pytest.fixture
def folder(tmp_path):
    names = "jax_compilation_cache_dir", "jax_enable_compilation_cache"
    before = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.enable()
    reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    reset_cache()


def is_found():
    """Runs a program as a new process would, and tells whether it came from the cache."""
    events = []

    def listen(event, **_):
        events.append(event)

    jax.monitoring.register_event_listener(listen)
    np.testing.assert_array_equal(jax.jit(lambda x: 3 * x + 1)(np.arange(3)), [1, 4, 7])
    jax.monitoring.unregister_event_listener(listen)
    return "/jax/compilation_cache/cache_hits" in events


@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_damaged_entry_is_replaced_without_a_warning(folder, kind):
    assert [is_found(), is_found()] == [False, True]
    [entry] = folder.iterdir()
    damage.apply(kind, entry)
    assert [is_found(), is_found()] == [False, True]


def test_a_full_disk_leaves_no_entry(folder, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(jax._src.path.Path(folder)), "write_bytes", write_half)
    assert not is_found()
    assert not list(folder.iterdir())


def test_the_hosts_of_a_run_use_no_cache_but_the_one_in_its_folder(folder, monkeypatch):
    jax.config.update("jax_compilation_cache_dir", None)
    with monkeypatch.context() as patch:
        patch.setattr(compilation_cache.host, "in_cluster", lambda: True)
        patch.setattr(jax, "default_backend", lambda: "gpu")
        compilation_cache.enable()
    assert [is_found(), is_found()] == [False, False]
    compilation_cache.share(folder)
    assert [is_found(), is_found()] == [False, True]
    assert len(list((folder / "xla").iterdir())) == 1
