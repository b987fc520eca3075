import asyncio
import contextlib
import gc
import json
import os
import sys
import types
from pathlib import Path

import cv2
import hypothesis
import jax
import pytest
import threadpoolctl

from croco_jax import plugins, tasks
from croco_jax.cli.main import main
from croco_jax.data.readers import registry
from croco_jax.tasks import heads
from croco_jax.training import devices
from croco_jax.utils import files, host
from tests import bucket, manual, oracles
from tests.helpers import SMALL, copy_folder, flags, write_seven_scenes

# The suite's time is compiling. These flags cut it to a quarter; the install checks do without.
QUICK = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):  # A flag that XLA does not know is fatal.
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    QUICK += " --xla_llvm_disable_expensive_passes=true"
os.environ.setdefault("XLA_FLAGS", QUICK)
devices.set_flags()
# Several tests run at once, and idle threads would spin on the cores that the others need.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
threadpoolctl.threadpool_limits(1)
cv2.setNumThreads(1)
# Accelerators round the inputs of float32 products unless told not to.
jax.config.update("jax_default_matmul_precision", "highest")
# Tests compile the same small programs again and again.
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no core is idle at the end."""
    slow = {
        *("matcher_parity", "croco_parity", "depth_hints_parity", "stereoflow_parity"),
        *("pairs_from_rgbd", "pairs_build", "localize", "localize_real", "self_calibration"),
        *("distributed", "loop", "fine_tuning", "learning", "install", "manual"),
    }
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in slow)
    gc.freeze()  # Or each collection goes through all that PyTorch and JAX have imported.


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    # The caches of Hugging Face and uv follow the same variable, and should stay where they are.
    os.environ.setdefault("HF_HOME", str(host.cache_folder().parent / "huggingface"))
    os.environ.setdefault("UV_CACHE_DIR", str(host.cache_folder().parent / "uv"))
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")
    jax.config.update("jax_compilation_cache_dir", str(host.cache_folder() / "xla"))


@pytest.fixture(scope="session", autouse=True)
def storage():
    """Yields the address of the stand-in for Cloud Storage. No test can reach the real one."""
    with bucket.serving() as address:
        os.environ.update(bucket.environment(address))
        yield address


@pytest.fixture
def quick_retries(monkeypatch):
    """Takes away the half minute for which gcsfs waits between its six tries of a request."""
    patched = types.SimpleNamespace(**vars(asyncio) | {"sleep": lambda _: asyncio.sleep(0)})
    monkeypatch.setattr("gcsfs.retry.asyncio", patched)


@pytest.fixture(autouse=True)
def _no_new_processes(request, monkeypatch):
    """Runs process pools in this process, since each new one would spend seconds on imports."""
    if not request.node.get_closest_marker("processes"):
        monkeypatch.setattr(host, "process_map", lambda _: contextlib.nullcontext(map))


@pytest.fixture
def forget_plugins(tmp_path, monkeypatch):
    """Enters a folder with the plug-ins of extending.md, and yields the function `forget`.

    That forgets every plug-in, as a new process would, and is also called after the test.
    """
    tables = tasks.TASKS, heads.HEADS, registry._READERS
    before, search = [dict(table) for table in tables], list(sys.path)

    def forget():
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)
        plugins._loaded.clear()
        plugins._entry_points.cache_clear()
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        sys.path[:] = search

    manual.write_plugins(tmp_path)
    monkeypatch.chdir(tmp_path)
    forget()
    yield forget
    forget()


@pytest.fixture
def gs(request):
    """Returns the URL of an empty folder in the stand-in's bucket."""
    return f"gs://{bucket.NAME}/{files.digest(request.node.nodeid)}"


@pytest.fixture(scope="session")
def real_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("CROCO_JAX_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs samples of real datasets, in the folder CROCO_JAX_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def cases(real_data):
    if not (folder := real_data.with_name("cases")).is_dir():
        pytest.skip("needs the inputs that 0.4.0 got wrong, in cases/ beside CROCO_JAX_TEST_DATA")
    return folder


@pytest.fixture
def cli(capfd):
    """Runs a command and returns its result; `cli.refuses` expects exit 2 and returns stderr."""

    def run(*arguments):
        capfd.readouterr()
        main([str(argument) for argument in arguments])
        out, run.stderr = capfd.readouterr()
        return json.loads(out.splitlines()[-1])

    def refuses(*arguments, code=2):
        with pytest.raises(SystemExit) as stop:
            run(*arguments)
        out, err = capfd.readouterr()
        assert (stop.value.code, out) == (code, "")
        assert "Traceback" not in err
        return err

    run.refuses = refuses
    return run


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Returns the folder of a dataset of 21 pairs."""
    folder = tmp_path_factory.mktemp("pairs")
    write_seven_scenes(folder / "wall", [0.05 * n for n in range(7)])
    main(["pairs", str(folder / "wall"), f"--out={folder / 'out'}"])
    return folder / "out"


@pytest.fixture(scope="session")
def unseen_pairs(tmp_path_factory):
    """Returns a dataset of 21 pairs from another stretch of the wall."""
    folder = tmp_path_factory.mktemp("unseen")
    write_seven_scenes(folder / "wall", [1 + 0.05 * n for n in range(7)])
    main(["pairs", str(folder / "wall"), f"--out={folder / 'out'}"])
    return folder / "out"


@pytest.fixture(scope="session")
def gs_pairs(pairs):
    """Returns a copy of `pairs` in the bucket."""
    return copy_folder(pairs, f"gs://{bucket.NAME}/pairs")


@pytest.fixture(scope="session")
def gs_unseen(unseen_pairs):
    return copy_folder(unseen_pairs, f"gs://{bucket.NAME}/unseen")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, pairs, unseen_pairs):
    """Returns a run of six steps of the small model. Do not change it."""
    folder = tmp_path_factory.mktemp("run")
    settings = SMALL | {"data.path": pairs, "data.validation_path": unseen_pairs}
    main(["train", "--config=pretrain/tiny", f"--workdir={folder}", *flags(settings)])
    return folder


@pytest.fixture
def train(pairs, unseen_pairs):
    """Returns a function that gives the command of `finished_run`, with changes."""

    def arguments(workdir, changes=None, config="pretrain/tiny"):
        settings = (
            SMALL | {"data.path": pairs, "data.validation_path": unseen_pairs} | (changes or {})
        )
        return ["train", f"--config={config}", f"--workdir={workdir}", *flags(settings)]

    return arguments


@pytest.fixture(scope="session")
def photo():
    """Returns a real photograph, 224x224."""
    return oracles.Oracle("croco_released")["image1"][0]
