"""launch/tpu.sh from end to end, with a stand-in for gcloud and for Cloud Storage."""

import configparser
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from croco_jax import config
from croco_jax.training.run import ENVIRONMENT_FILE, git_commit
from croco_jax.utils import files
from croco_jax.weights import checkpoints
from tests import damage, hosts, manual
from tests.helpers import (
    SMALL,
    assert_trees_equal,
    flags,
    losses,
    read_metrics,
    wait_until,
    write_program,
    write_seven_scenes,
)
from tests.pods.conftest import largest_file

CHECKOUT = Path(__file__).parents[2]
AWKWARD = """a "b" 'c' (d) $HOME $(touch x) `e` ; \\ ü"""


class Laptop:
    def __init__(self, folder):
        self.folder = folder
        stand_in = shlex.join([sys.executable, str(CHECKOUT / "tests" / "stand_in_gcloud.py")])
        write_program(folder / "bin" / "gcloud", f'exec {stand_in} "$@"')
        write_program(folder / "bin" / "sudo", "exit 0")
        # Workers install for real, but for the TPU's own library.
        (folder / "overrides.txt").write_text("libtpu; sys_platform == 'none'")
        path = [folder / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.environment = os.environ | {
            "PATH": os.pathsep.join(map(str, path)),
            "HOME": str(folder),
            "PYTHON": sys.executable,
            "STAND_IN": str(folder),
            "XDG_STATE_HOME": str(folder / "state"),
            "JAX_PLATFORMS": "cpu",
            "UV_OVERRIDE": str(folder / "overrides.txt"),
            # As the disk images of a real slice would not, workers share what is slow to make.
            "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def start(self, verb, *words):
        arguments = [CHECKOUT / "launch/tpu.sh", verb, "--name=pod", "--zone=us-west4-a", *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(arguments, env=self.environment, cwd=self.folder, **pipes)

    def finish(self, process, code=0):
        self.out, self.err = process.communicate(timeout=600)
        assert process.returncode == code, self.err
        assert code == 1 or "Traceback" not in self.err
        return None if code else json.loads(self.out.splitlines()[-1])

    def __call__(self, verb, *words, code=0):
        return self.finish(self.start(verb, *words), code)

    def cloud(self, *words):
        subprocess.run([self.folder / "bin/gcloud", *words], env=self.environment, check=True)

    def calls(self, verb):
        """Returns who made each call of a kind."""
        path = self.folder / "calls"
        calls = map(json.loads, path.read_text().splitlines()) if path.exists() else []
        return [call[0] for call in calls if call[4:6] == [verb, "pod"]]

    @property
    def job(self):
        return json.loads(next(self.folder.glob("state/**/job.json")).read_text())

    @property
    def has_slice(self):
        return any((self.folder / f"{k}.json").exists() for k in ("queued-resources", "tpu-vm"))

    def go_away(self):
        for process in psutil.process_iter(["cmdline"]):
            watcher = {"croco_jax.cli.tpu", "watch"} <= set(process.info["cmdline"] or ())
            if watcher and process.environ().get("STAND_IN") == str(self.folder):
                process.kill()


@pytest.fixture
def laptop(tmp_path):
    laptop = Laptop(tmp_path)
    yield laptop
    laptop.go_away()
    laptop.cloud("power-off")


def run_flags(workdir, data, changes=None, config="pretrain/tiny", idle=600, base=SMALL):
    settings = base | {"data.path": data} | (changes or {})
    return [
        *("--accelerator=v4-16", "--spot", "--poll_seconds=2", f"--idle_seconds={idle}", "--"),
        *(f"--config={config}", f"--workdir={workdir}", *flags(settings)),
    ]


@pytest.mark.long
def test_a_preempted_run_with_a_damaged_checkpoint_ends_as_an_undisturbed_one(laptop, gs, gs_pairs):
    run = files.any_path(f"{gs}/{AWKWARD}")
    changes = {"steps": 150, "checkpoint_every": 30, "eval_every": 150, "log_every": 5, "fsdp": 2}
    words = run_flags(run, gs_pairs, changes | {"task.image_size": "(32, 32)"})
    assert laptop("run", "--detach", *words)["state"] == "waiting"
    assert "so it fits" in laptop.err

    second = laptop.start("run", *words)
    wait_until(lambda: checkpoints.saved_steps(run)[1:] or second.poll() is not None, every=0.2)
    assert second.poll() is None, second.stderr.read()
    laptop.cloud("preempt")
    *_, saved, newest = checkpoints.saved_steps(run)
    assert newest < 150
    damage.apply("flipped", largest_file(checkpoints.step_folder(run, newest)))
    result = laptop.finish(second)
    assert "Reattaching" in laptop.err
    assert (result["state"], result["step"], result["restarts"]) == ("finished", 150, 1)
    assert laptop.calls("create") == laptop.calls("delete") == ["laptop"] * 2
    assert not laptop.has_slice

    laptop("logs")
    assert "Installing" in laptop.out
    assert "is set aside" in laptop.out
    assert f"Resuming at step {saved}: " in laptop.out
    assert "2 x cpu in 2 hosts" in laptop.out
    starts = files.read_json(run / ENVIRONMENT_FILE)["starts"]
    assert [start["commit"] for start in starts] == [git_commit()] * 2
    straight = laptop.folder / "straight"
    words = run_flags(straight, gs_pairs, changes)
    hosts.finish(["train", *words[words.index("--") + 1 :]], hosts=2)
    assert_trees_equal(*(checkpoints.read_run(r).variables for r in (run, straight)))
    assert losses(run) == losses(straight)


@pytest.mark.long
def test_depth_hints_trains_from_the_bucket(laptop, gs, gs_footage, cli):
    small = {"task.image_size": (64, 64), "model.resnet.width": 4, "data.batch_size": 8}
    small |= {"steps": 2, "log_every": 1}
    result = laptop("run", *run_flags(gs, gs_footage, config="depth_hints/tiny", base=small))
    assert (result["state"], result["step"], result["restarts"]) == ("finished", 2, 0)
    assert not laptop.has_slice

    local = laptop.folder / "local"
    folders = {"data.path": laptop.folder / "rig", "data.hints": laptop.folder / "hints"}
    cli("train", "--config=depth_hints/tiny", f"--workdir={local}", *flags(small | folders))
    on_pod, expected = (read_metrics(run)[0]["loss"] for run in (files.any_path(gs), local))
    assert on_pod == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
def test_pointmaps_of_two_shapes_train_from_a_pack_in_the_bucket(laptop, gs, cli):
    capture = write_seven_scenes(laptop.folder / "wall", [0.1 * n for n in range(6)])
    cli("pack", capture, f"--out={gs}-scan")
    small = {"task.image_size": (24, 32), "task.other_sizes": ((16, 32),), "data.batch_size": 8}
    small |= {"model.encoder.depth": 1, "model.decoder.depth": 1, "steps": 2, "log_every": 1}
    result = laptop("run", *run_flags(gs, f"{gs}-scan", config="pointmap/tiny", base=small))
    assert (result["state"], result["step"], result["restarts"]) == ("finished", 2, 0)
    assert "Batches have 2 shapes" in laptop.err
    assert not laptop.has_slice

    local = laptop.folder / "local"
    cli(
        "train",
        "--config=pointmap/tiny",
        f"--workdir={local}",
        *flags(small | {"data.path": capture}),
    )
    assert losses(files.any_path(gs)) == pytest.approx(losses(local), rel=1e-3)


@pytest.mark.long
def test_plugins_train_on_the_workers_and_in_their_loaders(laptop, gs, cli):
    manual.write_plugins(laptop.folder)
    (laptop.folder / "lib").mkdir()
    (laptop.folder / "lib/__init__.py").write_text("import my_head")
    cli("pack", "rooms:1", "--kinds=depth", "--size=48", f"--out={gs}-rooms")
    small = {"steps": 2, "data.batch_size": 8, "data.workers": 1, "model.encoder.depth": 1}
    small |= {"model.head.kind": "mlp", "model.head.options.hidden": 5}
    words = run_flags(gs, f"{gs}-rooms", config="log_depth.py", base=small)
    result = laptop("run", "--plugin=my_task.py", *words, "--plugin=lib")
    assert (result["state"], result["step"], result["restarts"]) == ("finished", 2, 0)
    saved = checkpoints.read_run(files.any_path(gs))
    assert saved.variables["params"]["head"]["Dense_1"]["bias"].shape == (5,)
    assert saved.plugins == {"task": "my_task", "head": "lib"}


@pytest.mark.long
def test_with_the_laptop_gone_a_failed_run_deletes_its_slice_and_keeps_its_log(
    laptop, gs, gs_pairs
):
    write_program(laptop.folder / "bin" / "python3", "echo 'No module named pip'; exit 7")
    (laptop.folder / "mine.py").write_text(
        "import numpy\n"
        "from croco_jax.config import load\n"
        "def get_config():\n"
        "    config = load('pretrain/tiny')\n"
        "    config.optimizer.b1 = numpy.sqrt(0.25)\n"
        "    return config\n"
    )
    words = run_flags(gs, gs_pairs, config="mine.py", idle=32)
    laptop("run", "--detach", *words)
    wait_until(lambda: laptop.job["phase"] == "training")
    laptop.go_away()
    [shipped] = laptop.folder.glob("worker-1/*/config.py")
    assert config.load(str(shipped)).optimizer.b1 == 0.5
    wait_until(lambda: not laptop.has_slice, 60)
    assert set(laptop.calls("delete")) == {"worker"}

    status = laptop("status")
    assert (status["slice"], status["watched"]) == (None, False)
    laptop("run", *words, "--config.seed=1", code=2)
    assert "is running with other flags" in laptop.err
    laptop("run", *words, code=1)
    assert "failed with exit code 7: No module named pip" in laptop.err
    assert len(laptop.calls("create")) == 1


@pytest.mark.long
def test_a_dry_run_prints_the_commands_and_calls_nothing(laptop):
    words = run_flags("gs://absent/run", f"gs://absent/{AWKWARD}")
    assert laptop("run", "--dry_run", "--project=p", *words)["plan"]["fits"]
    commands = [shlex.split(line) for line in laptop.out.splitlines()[:-1]]
    assert [command[4] for command in commands] == [
        "list",
        "list",
        "create",
        "scp",
        "ssh",
        "delete",
    ]
    assert {"--runtime-version=tpu-ubuntu2204-base", "--spot", "--project=p"} < set(commands[2])
    assert shlex.join(words[words.index("--") + 1 :]) in laptop.err
    assert not (laptop.folder / "calls").exists()
    assert not (laptop.folder / "state").exists()


@pytest.mark.long
def test_a_step_that_would_not_fit_creates_nothing(laptop, gs, gs_pairs):
    huge = {"data.batch_size": 2**20, "task.image_size": (128, 128)}
    laptop("run", *run_flags(gs, gs_pairs, huge), code=2)
    assert "would not fit" in laptop.err
    assert 1 < laptop.err.count("Compiling the step") <= 8  # The search for flags gives up in time.
    assert not laptop.calls("create")


def test_the_workers_install_every_subpackage():
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    found = {
        ".".join(["croco_jax", *path.parent.relative_to(base).parts])
        for folder, base in (("croco_jax", CHECKOUT / "croco_jax"), ("configs", CHECKOUT))
        for path in (CHECKOUT / folder).rglob("*.py")
    }
    assert set(setup["options"]["packages"].split()) == found


def test_the_pinned_environment_meets_the_packages_requirements():
    lines = (CHECKOUT / "launch/requirements.txt").read_text().lower().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    for needed in map(Requirement, setup["options"]["install_requires"].lower().split()):
        assert versions[needed.name] in needed.specifier, needed
    assert [pin.extras for pin in pins if pin.name == "jax"] == [{"tpu"}]
