"""The files that are sent to a slice: a snapshot of the checkout, plug-ins and the job's settings.

The guard is sent separately, as the slice's startup script. It deletes the slice once that is idle.
"""

import ast
import io
import shlex
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from croco_jax import config
from croco_jax.errors import InputError
from croco_jax.pods.job import Job, JobFolder
from croco_jax.pods.shipping import CHECKOUT, PLUGINS, Shipment
from croco_jax.training import run
from croco_jax.training.accelerators import Accelerator
from croco_jax.utils import files

# Only these are sent, so that data, runs and credentials in the checkout stay on this machine.
_SHIPPED = ("croco_jax", "configs", "launch", "setup.cfg", "pyproject.toml", "README.md", "LICENSE")

# These overlap collectives with computation, as MaxText's do (benchmarks/xla_flags_library.py).
_ASYNC_ALL_GATHER = "--xla_enable_async_all_gather=true"
_OVERLAP = (
    _ASYNC_ALL_GATHER,
    "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
    "--xla_tpu_data_parallel_opt_different_sized_ops=true",
    "--xla_tpu_overlap_compute_collective_tc=true",
)
_FUSION = (
    "--xla_tpu_enable_async_collective_fusion=true",
    "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
    "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
)
# With that fusion, libtpu refuses to start on v5p and v6e, and asks for this flag.
_NO_FUSION = "--xla_tpu_enable_async_collective_fusion=false"
_LIBTPU_FLAGS = {
    "v4": (_ASYNC_ALL_GATHER,),
    "v5litepod": (*_OVERLAP, *_FUSION),
    "v5p": (*_OVERLAP, _NO_FUSION),
    "v6e": (*_OVERLAP, _NO_FUSION),
}


def libtpu_flags(job: Job) -> str:
    """Returns the job's `LIBTPU_INIT_ARGS`: the user's, or ours for its TPU generation, if any."""
    if job.request.libtpu_flags is not None:
        return job.request.libtpu_flags
    return " ".join(_LIBTPU_FLAGS.get(Accelerator.named(job.request.accelerator).kind, ()))


def _shell_variables(**values: Any) -> str:
    """Returns quoted Bash assignments. A list becomes an array."""
    lines = []
    for name, value in values.items():
        quoted = f"({shlex.join(value)})" if isinstance(value, list) else shlex.quote(str(value))
        lines.append(f"{name}={quoted}\n")
    return "".join(lines)


def _common_variables(job: Job) -> str:
    """Returns the assignments that both the guard and the workers need."""
    times = job.request.model_dump(include={"idle_seconds", "poll_seconds"})
    return _shell_variables(token=job.token, **times)


def _guard_script(job: Job) -> str:
    head, marker, body = (CHECKOUT / "launch" / "guard.sh").read_text().partition("this line.\n")
    address = job.request.model_dump(include={"name", "zone", "project"})
    return head + marker + _common_variables(job) + _shell_variables(**address) + body


def _source_only(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    name = Path(member.name).name
    return None if name == "__pycache__" or name.startswith(".") else member


def _python_literal(values: dict[str, Any]) -> str:
    with np.printoptions(legacy="1.25"):  # This prints NumPy's scalars as plain numbers.
        text = repr(values)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InputError("--config: may hold only numbers, text, tuples and sections") from None
    return text


def write(
    folder: JobFolder, job: Job, config_name: str, values: dict[str, Any], shipment: Shipment
) -> None:
    """Writes the bundle and the guard script, and gives `job` their checksums.

    Args:
        folder: Where both files go.
        job: The job that they are for.
        config_name: The value of `--config`.
        values: The resolved config. A config file of the user's may read other files, so these
            values are sent in its place.
        shipment: The job's plug-ins.
    """
    arguments, generated = shipment.worker_flags(job.request.train_flags), {}
    if config_name not in config.names():
        generated["config.py"] = f"def get_config():\n    return {_python_literal(values)}\n"
        arguments.append("--config=config.py")
        # Plain values no longer show which sizes the user has set, which `inherit_sizes` must keep.
        flat, explicit = config.flatten(values), config.explicit_keys(config_name, [])
        if values.get("inherit_sizes") and values["init_from"]:
            model_keys = sorted(key for key in explicit if key.startswith("model."))
            arguments += [f"--config.{key}={flat[key]}" for key in model_keys]
    generated["job.sh"] = _common_variables(job) + _shell_variables(
        reports=job.reports_url,
        guarded="yes" if job.creates else "",
        libtpu_flags=libtpu_flags(job),
        commit=run.git_commit() or "",
        arguments=arguments,
    )
    with tarfile.open(folder.path / folder.BUNDLE, "w:gz", dereference=True) as archive:
        for name in _SHIPPED:
            archive.add(CHECKOUT / name, name, filter=_source_only)
        for name, path in shipment.files.items():
            archive.add(path, f"{PLUGINS}/{name}")
        for name, text in generated.items():
            member, content = tarfile.TarInfo(name), text.encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (folder.path / folder.GUARD).write_text(_guard_script(job))
    job.checksums = {
        name: files.checksum(folder.path / name) for name in (folder.BUNDLE, folder.GUARD)
    }
