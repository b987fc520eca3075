"""The software and the devices that a run has trained with, as its `environment.json`."""

import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import jax

import croco_jax
from croco_jax import files
from croco_jax.training import devices

FILE, FORMAT = "environment.json", 1
_PACKAGES = re.compile(
    r"jax(lib|-cuda.*)?|libtpu|nvidia-(cudnn|cublas|nccl).*|flax|optax|orbax-checkpoint|grain"
    r"|numpy|opencv-python.*|pillow|simplejpeg"
)


def git_commit() -> str | None:
    """Returns the commit of this code, with "-dirty" if it was edited; None for a plain wheel."""
    if shipped := os.environ.get("CROCO_JAX_COMMIT"):  # A pod's workers get no repository.
        return shipped
    checkout = Path(croco_jax.__file__).parents[1]
    if (checkout / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        return done.stdout.strip() or None
    for installed in importlib.metadata.distributions(name="croco_jax"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")  # PEP 610.
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _versions() -> dict[str, str]:
    found: dict[str, str] = {}
    for installed in importlib.metadata.distributions():
        name = (installed.name or "").lower().replace("_", "-")
        if _PACKAGES.fullmatch(name):
            found.setdefault(name, installed.version)
    own = {"croco_jax": croco_jax.__version__, "python": platform.python_version()}
    return own | dict(sorted(found.items()))


def record(run: Path, step: int, dtype: str) -> None:
    """Adds this start, from `step`, to those of the run whose steps were kept."""
    starts = []
    if (path := run / FILE).exists():
        stored = files.read_json(path)
        files.check_format(path, stored, FORMAT)
        starts = [start for start in stored["starts"] if start["step"] < step]
    this = {
        "step": step,
        "commit": git_commit(),
        "versions": _versions(),
        "devices": devices.describe(),
        "hosts": jax.process_count(),
        "dtype": dtype,
        "matmul_precision": devices.matmul_precision(),
        "flags": {name: os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")},
    }
    files.write_json(path, {"format": FORMAT, "starts": [*starts, this]})
