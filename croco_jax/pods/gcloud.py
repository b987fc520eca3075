"""Every call to gcloud. Names and flags are those of the Cloud TPU API v2 and gcloud 528."""

import enum
import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.errors import InputError, RunError
from croco_jax.pods.job import Job, JobFolder, LaunchRequest
from croco_jax.training.accelerators import Accelerator

LABEL = "croco-jax"


class GcloudError(RunError):
    """A call failed. That says nothing about the slice."""


class Health(enum.Enum):
    WAITING = "waiting"  # Queued, starting or under repair.
    READY = "ready"
    LOST = "lost"  # Google has taken it, or could not give it.
    REMOVED = "removed"  # Somebody is deleting it.


class Slice(NamedTuple):
    health: Health
    state: str  # In Google's words.
    token: str | None
    accelerator: str | None
    addresses: list[str]


def _health(queued: dict[str, Any], node: dict[str, Any]) -> Health:
    state, running = queued.get("state"), node.get("state")
    if state == "DELETING" or (
        state in ("SUSPENDING", "SUSPENDED") and queued.get("stateInitiator") == "USER"
    ):
        return Health.REMOVED
    gone = ("PREEMPTED", "TERMINATED", "STOPPED", "UNKNOWN")
    if state in ("SUSPENDING", "SUSPENDED", "FAILED") or running in gone:
        return Health.LOST
    maintained = node.get("health") == "UNHEALTHY_MAINTENANCE"
    ready = running == "READY" and state in ("ACTIVE", None) and not maintained
    return Health.READY if ready else Health.WAITING


def read_slice(resource: dict[str, Any], node: dict[str, Any]) -> Slice | None:
    """From the queued resource and the node of one name, each of which may be empty."""
    if not resource and not node:
        return None
    queued = resource.get("state", {})
    [specification, *_] = resource.get("tpu", {}).get("nodeSpec") or [{}]
    wanted = specification.get("node", {})
    words = [queued.get("state"), node.get("state")]
    words.append(queued.get("failedData", {}).get("error", {}).get("message"))
    endpoints = node.get("networkEndpoints", [])[:: len(node.get("networkConfigs", [])) or 1]
    return Slice(
        _health(queued, node),
        ", ".join(filter(None, words)),
        (node.get("labels", {}) | wanted.get("labels", {})).get(LABEL),
        (node or wanted).get("acceleratorType"),
        [endpoint.get("ipAddress", "") for endpoint in endpoints],
    )


def _ssh_key() -> Path:
    return Path.home() / ".ssh" / "google_compute_engine"


def _succeeds(*command: str | Path) -> bool:
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode


def _needs_agent() -> bool:
    """Whether gcloud's key has a passphrase. The one that it makes for us has none."""
    return _ssh_key().exists() and not _succeeds("ssh-keygen", "-y", "-P", "", "-f", _ssh_key())


def check_ssh() -> None:
    if _needs_agent() and not _succeeds("ssh-add", "-T", f"{_ssh_key()}.pub"):
        raise InputError(f"{_ssh_key()}: has a passphrase; run `ssh-add {_ssh_key()}` first")


def run(command: list[str], folder: Path | None = None, seconds: int = 900) -> str:
    environment = dict(os.environ)
    if "--worker=all" in command and not _needs_agent():  # It refuses an agent with other keys.
        environment.pop("SSH_AUTH_SOCK", None)
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
        )
    except FileNotFoundError:
        raise InputError("gcloud is not on the PATH; install the Google Cloud CLI") from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"{' '.join(command[:5])}: no answer in {seconds} s") from None
    if done.returncode:
        said = list(dict.fromkeys(done.stderr.strip().splitlines()))  # Once, not once a worker.
        raise GcloudError("\n  ".join([f"{' '.join(command[:5])} failed:", *said[-20:]]))
    return done.stdout


def default_project() -> str:
    if project := run(["gcloud", "config", "get-value", "project"]).strip():
        return project
    raise InputError("give --project, or set one with `gcloud config set project`")


def _command(request: LaunchRequest, *words: str, **flags: str | bool | None) -> list[str]:
    flags |= {"zone": request.zone, "project": request.project, "quiet": True}
    given = ((f"--{name.replace('_', '-')}", value) for name, value in flags.items() if value)
    rest = [flag if value is True else f"{flag}={value}" for flag, value in given]
    return ["gcloud", "compute", "tpus", *words, *rest]


def listings(request: LaunchRequest) -> list[list[str]]:
    # Not `describe`, which fails alike when there is no such slice and when there is no network.
    return [
        _command(request, kind, "list", format="json") for kind in ("queued-resources", "tpu-vm")
    ]


def look(request: LaunchRequest) -> Slice | None:
    def ours(command: list[str]) -> dict[str, Any]:
        found = json.loads(run(command))
        return next((item for item in found if item["name"].endswith(f"/{request.name}")), {})

    return read_slice(*map(ours, listings(request)))


def creation(job: Job) -> list[str]:
    """To be run in the job's folder, as is `shipping`."""
    request = job.request
    return _command(
        request,
        *("queued-resources", "create", request.name),
        node_id=request.name,
        accelerator_type=request.accelerator,
        runtime_version=request.runtime_version
        or Accelerator.named(request.accelerator).chip.runtime,
        labels=f"{LABEL}={job.token}",
        metadata_from_file=f"startup-script={JobFolder.GUARD}",
        **request.model_dump(
            include={"spot", "reserved", "service_account", "network", "subnetwork", "internal_ips"}
        ),
    )


def deletion(job: Job) -> list[str]:
    return _command(job.request, "queued-resources", "delete", job.request.name, force=True)


def _on_all_workers(job: Job, *words: str, **flags: str) -> list[str]:
    request = job.request
    return _command(
        request, "tpu-vm", *words, worker="all", internal_ip=request.internal_ips, **flags
    )


def _home(job: Job) -> str:
    return f"croco-jax-{job.token}"


def shipping(job: Job) -> list[str]:
    return _on_all_workers(job, "scp", JobFolder.BUNDLE, f"{job.request.name}:{_home(job)}.tar.gz")


def starting(job: Job, addresses: list[str]) -> list[str]:
    """Nothing that the user wrote is in the command: it travels in the bundle."""
    home = _home(job)
    script = (
        f"mkdir -p {home} && tar -xzf {home}.tar.gz -C {home} && "
        f"bash {home}/launch/worker.sh start {job.attempt} {' '.join(addresses)}"
    )
    return _on_all_workers(job, "ssh", job.request.name, command=script)


def stopping(job: Job) -> list[str]:
    script = f"bash {_home(job)}/launch/worker.sh stop"
    return _on_all_workers(job, "ssh", job.request.name, command=script)
