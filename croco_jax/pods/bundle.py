"""What travels to a slice: the checkout as it is now, the job's settings, and the guard."""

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
from croco_jax.training import run
from croco_jax.training.accelerators import Accelerator

CHECKOUT = Path(__file__).parents[2]
# Named, so that data, runs and credentials in the checkout stay at home.
_SHIPPED = ("croco_jax", "configs", "launch", "setup.cfg", "pyproject.toml", "README.md", "LICENSE")

# They overlap collectives with arithmetic. Google's MaxText sets the same on v4 and on v5e.
_V4_FLAGS = "--xla_enable_async_all_gather=true"
_LATER_FLAGS = " ".join(
    [
        _V4_FLAGS,
        "--xla_tpu_enable_data_parallel_all_reduce_opt=true",
        "--xla_tpu_data_parallel_opt_different_sized_ops=true",
        "--xla_tpu_enable_async_collective_fusion=true",
        "--xla_tpu_enable_async_collective_fusion_fuse_all_gather=true",
        "--xla_tpu_enable_async_collective_fusion_multiple_steps=true",
        "--xla_tpu_overlap_compute_collective_tc=true",
    ]
)


def _assignments(**values: Any) -> str:
    return "".join(
        f"{name}=({shlex.join(value)})\n"
        if isinstance(value, list)
        else f"{name}={shlex.quote(str(value))}\n"
        for name, value in values.items()
    )


def _shared(job: Job) -> str:
    times = job.request.model_dump(include={"idle_seconds", "poll_seconds"})
    return _assignments(token=job.token, **times)


def guard(job: Job) -> str:
    head, marker, body = (CHECKOUT / "launch" / "guard.sh").read_text().partition("this line.\n")
    place = job.request.model_dump(include={"name", "zone", "project"})
    return head + marker + _shared(job) + _assignments(**place) + body


def libtpu_flags(job: Job) -> str:
    if job.request.libtpu_flags is not None:
        return job.request.libtpu_flags
    return _V4_FLAGS if Accelerator.named(job.request.accelerator).kind == "v4" else _LATER_FLAGS


def _source_only(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    name = Path(member.name).name
    return None if name == "__pycache__" or name.startswith(".") else member


def _literal(values: dict[str, Any]) -> str:
    with np.printoptions(legacy="1.25"):  # NumPy's numbers as plain ones.
        text = repr(values)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InputError("--config: may hold only numbers, text, tuples and sections") from None
    return text


def write(folder: JobFolder, job: Job, config_name: str, values: dict[str, Any]) -> None:
    """A config file of the user's may read others, so its `values` travel in its place."""
    arguments, extras = list(job.request.train_flags), {}
    if config_name not in config.names():
        extras["config.py"] = f"def get_config():\n    return {_literal(values)}\n"
        arguments.append("--config=config.py")
        # Plain values no longer show which sizes `inherit_sizes` must leave as the user set them.
        flat, own = config.flatten(values), config.explicit_keys(config_name, [])
        if values.get("inherit_sizes") and values["init_from"]:
            arguments += [f"--config.{k}={flat[k]}" for k in sorted(own) if k.startswith("model.")]
    extras["job.sh"] = _shared(job) + _assignments(
        reports=job.reports,
        guarded="yes" * job.creates,
        libtpu_flags=libtpu_flags(job),
        commit=run.git_commit() or "",
        arguments=arguments,
    )
    with tarfile.open(folder.path / folder.BUNDLE, "w:gz", dereference=True) as archive:
        for name in _SHIPPED:
            archive.add(CHECKOUT / name, name, filter=_source_only)
        for name, text in extras.items():
            member, content = tarfile.TarInfo(name), text.encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (folder.path / folder.GUARD).write_text(guard(job))
