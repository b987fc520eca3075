"""What the launcher sends of a job's plug-ins, and the jobs that it refuses."""

import shutil
import sys
from pathlib import Path

import pytest

from croco_jax import plugins
from croco_jax.errors import InputError
from croco_jax.pods import shipping
from tests import manual
from tests.helpers import make_config

pytestmark = pytest.mark.usefixtures("forget_plugins")


@pytest.fixture
def shipment(monkeypatch):
    """Returns the function that gives the shipment of plug-ins, without starting a process."""
    monkeypatch.setattr(shipping, "_check_start", lambda *_: None)

    def of(*arguments, config="log_depth.py", check_imports=True):
        plugins.load(arguments)
        return shipping.checked(make_config(config, {}), check_imports)

    return of


def test_a_package_is_sent_with_its_files_and_the_modules_that_it_imports(shipment):
    Path("lib/.git").mkdir(parents=True)
    for name in ("lib/classes.txt", "lib/.git/config", "lib/__init__.py", "later.py"):
        Path(name).touch()
    Path("lib/plots.py").write_text("import torch")  # Nothing imports this file.
    Path("lib/task.py").write_text(
        "import typing, cv2, my_task\n"
        "if typing.TYPE_CHECKING:\n    import torch\n"
        "try:\n    import timm\nexcept ImportError:\n    pass\n"
        "def augment():\n    import later\n"
    )
    sent = shipment("lib/task.py")
    inside = {f"lib/{name}" for name in ("__init__.py", "task.py", "plots.py", "classes.txt")}
    assert sent.files.keys() == {*inside, "my_task.py", "later.py"}
    given = ["--plugin", "lib/task.py", "--config=a b", "--config.x=(1, 2)", "--plugin=lib/task.py"]
    assert sent.worker_flags(given) == ["--config=a b", "--config.x=(1, 2)", "--plugin=lib.task"]


def test_an_installed_plugin_is_sent_only_if_the_job_uses_it(shipment):
    manual.install_plugin("good", Path("my_task.py").read_text())
    manual.install_plugin("unrelated", "import timm")
    assert (shipment().targets, list(shipment().files)) == (["good"], ["good.py"])
    assert shipment(config="depth/tiny") == shipping.Shipment()


def test_a_package_that_the_workers_lack_is_refused_with_the_remedy(shipment):
    Path("helper.py").write_text("def memory():\n    import timm")
    Path("hungry.py").write_text("import my_task, helper")
    with pytest.raises(InputError, match=r"helper.py, line 2: imports timm.*requirements.txt"):
        shipment("hungry.py")
    assert "helper.py" in shipment("hungry.py", check_imports=False).files


@pytest.mark.long
@pytest.mark.parametrize("name", ["log_depth", "depth"])  # It may also replace one of ours.
def test_a_task_that_only_the_config_registers_is_refused(launch, name):
    sys.path.append(str(Path.cwd()))
    patch = f"import my_task, croco_jax.tasks\ncroco_jax.tasks.TASKS['{name}'] = my_task.LogDepth\n"
    config = Path("log_depth.py").read_text().replace("log_depth", name)
    Path("sneaky.py").write_text(patch + config)
    changes = {"data.path": "gs://absent/data"}
    message = launch("--dry_run", config="sneaky.py", changes=changes, refused=True)
    assert "no worker could start: no plug-in registers LogDepth" in message


@pytest.mark.long
def test_a_plugin_that_reads_a_file_beside_it_is_refused(launch):
    shutil.copy("my_task.py", "classes.txt")
    Path("reading.py").write_text("import my_task\nopen('classes.txt').close()")
    options = {"config": "log_depth.py", "changes": {"data.path": "gs://absent/data"}}
    message = launch("--dry_run", "--plugin=reading.py", refused=True, **options)
    assert "reading.py, line 2" in message
    assert "inside a plug-in's package" in message
