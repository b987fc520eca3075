"""Installing as a stranger does: into an empty environment, away from the checkout."""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import PIL.Image
import pytest

from croco_jax import config
from tests import manual
from tests.helpers import flags
from tests.test_manual import words_of

pytestmark = pytest.mark.release

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--no-python-downloads"]
# Ends any Python process, workers too, before it can look up a name or connect.
OFFLINE = """
import os, sys

def refuse(event, arguments):
    reaching = event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple)
    if reaching or event in ("socket.getaddrinfo", "socket.gethostbyname"):
        print("It tried the network:", event, arguments, file=sys.stderr, flush=True)
        os._exit(99)

sys.addaudithook(refuse)
"""
DEMO = {"rooms.count": 6, "rooms.unseen": 2, "rooms.max_pairs": 10, "rooms.size": 32}
DEMO |= {
    "task.image_size": (32, 32),
    "model.decoder.depth": 1,
    "model.encoder.depth": 1,
    "steps": 300,
}


def run(*words, code=0, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """Returns a wheel and a git URL of the files as they are now."""
    source, wheels = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("wheels")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.stdout.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    for words in ("init", "add .", "-c user.name=test -c user.email= commit -m all"):
        run("git", *words.split(), cwd=source)
    run(*UV, "build", "--wheel", f"--out-dir={wheels}", source)
    return {"wheel": next(wheels.glob("*.whl")), "git": f"croco_jax @ git+{source.as_uri()}"}


def test_the_wheel_has_every_module_and_config(origins):
    ours = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("croco_jax/**/*.py")}
    ours |= {f"croco_jax/{path.relative_to(ROOT)}" for path in ROOT.glob("configs/**/*.py")}
    with zipfile.ZipFile(origins["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if name.endswith(".py")} == ours


def follow_extending(croco_jax, folder, install):
    """Follows docs/extending.md, and then installs its task as a package."""
    manual.write_plugins(folder)
    results = {}
    for language, block in manual.blocks("extending.md"):
        for words in words_of(block) if language == "sh" else ():
            with contextlib.chdir(folder):
                more = manual.shrinking(words) + ["--config.data.workers=1"] * ("train" in words)
            results[words[1]] = json.loads(croco_jax(*words[1:], *more).stdout.splitlines()[-1])
    assert (results["pack"]["kinds"], results["pairs"]["pairs"]) == ({"flow": 1}, 21)

    scoring = "evaluate", "log_depth.safetensors", "--data=rooms:1"
    assert "the plug-in my_task.py" in croco_jax(*scoring, code=2).stderr
    (project := folder.with_name("project")).mkdir()
    (folder / "my_task.py").rename(project / "my_package.py")
    [entry_point] = [block for kind, block in manual.blocks("extending.md") if kind == "toml"]
    (project / "pyproject.toml").write_text(f'[project]\nname="mine"\nversion="1"\n{entry_point}')
    install(project)
    scores = json.loads(croco_jax(*scoring).stdout.splitlines()[-1])
    assert scores["abs_rel"] == pytest.approx(results["evaluate"]["abs_rel"])


@pytest.mark.parametrize(("python", "jax"), [("3.11", "0.10."), (">=3.12", "0.12.")])
def test_the_demo_runs_offline_from_a_wheel_and_from_git(origins, tmp_path, python, jax):
    venv, folder = tmp_path / "venv", tmp_path / "work"
    folder.mkdir()
    run(*UV, "venv", "--no-project", f"--python={python}", venv, cwd=folder)
    (tmp_path / "sitecustomize.py").write_text(OFFLINE)
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)}

    def croco_jax(*words, code=0):
        return run(venv / "bin/croco-jax", *words, code=code, cwd=folder, env=environment)

    for kind, origin in origins.items():
        install = "pip", "install", f"--python={venv}", "--reinstall-package=croco_jax", origin
        run(*UV, *install, cwd=folder)
        assert json.loads(croco_jax("configs").stdout.splitlines()[-1])["configs"] == config.names()
        # The same workdir, so that the rooms are rendered once.
        shutil.rmtree(folder / "runs/demo/checkpoints", ignore_errors=True)
        done = croco_jax("train", "--config=demo", *flags(DEMO))
        result = json.loads(done.stdout.splitlines()[-1])
        assert result["validation/loss"] < 0.7 * result["validation/loss_unrelated_reference"]
        assert f"Open {result['picture']}" in done.stderr
        assert PIL.Image.open(folder / result["picture"]).height > 1000
        [start] = json.loads((folder / "runs/demo/environment.json").read_text())["starts"]
        assert len(start["commit"] or "") == {"wheel": 0, "git": 40}[kind]

    assert next(venv.glob("lib/*/site-packages/jax-*")).name.startswith(f"jax-{jax}")
    assert "[torch]" in croco_jax("export", "runs/demo", "--out=demo.pth", code=2).stderr
    # A mistyped path, which has the form of a name in TFDS.
    assert "no such folder" in croco_jax("pack", "mnist", "--out=packed", code=2).stderr
    if python == "3.11":
        install = functools.partial(run, *UV, "pip", "install", f"--python={venv}", cwd=folder)
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        follow_extending(croco_jax, folder, install)
