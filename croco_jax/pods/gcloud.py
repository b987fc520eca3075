"""Every call to gcloud. Names and flags are those of the Cloud TPU API v2 and gcloud 528."""

import enum
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

from croco_jax.errors import InputError, RunError
from croco_jax.pods.job import Job, JobFolder, LaunchRequest
from croco_jax.training.accelerators import Accelerator

_LABEL = "croco-jax"  # The key of the label whose value is a job's token.
_LOST_NODE_STATES = ("PREEMPTED", "TERMINATED", "STOPPED", "UNKNOWN")
# Of google.rpc.Code: INVALID_ARGUMENT, NOT_FOUND, PERMISSION_DENIED, FAILED_PRECONDITION,
# OUT_OF_RANGE, UNIMPLEMENTED and UNAUTHENTICATED.
_REFUSAL_CODES = (3, 5, 7, 9, 11, 12, 16)


class GcloudError(RunError):
    """A failed call to gcloud, which says nothing about the state of the slice."""


class Health(enum.Enum):
    """The many states of a queued resource and its node, reduced to those that matter here."""

    WAITING = "waiting"  # It is queued, starting or under repair.
    READY = "ready"
    LOST = "lost"  # Google has preempted it, or could not provide it.
    REMOVED = "removed"  # Somebody is deleting it.


class Failure(enum.Enum):
    """The reason why a queued resource is FAILED."""

    UNAVAILABLE = "unavailable"  # No capacity, a preemption, or an error of Google's own.
    QUOTA = "quota"
    REFUSED = "refused"  # A permission is missing, or an argument is wrong.


class Slice(NamedTuple):
    """A TPU slice, as gcloud describes it.

    Attributes:
        health: What its state means for a job.
        state: Its state in Google's words, for messages.
        token: The token of the job that created it, or None if no job did.
        accelerator: Its type and size, such as `v4-16`.
        addresses: Each worker's internal IP address.
        failure: Why the request for it has failed, if it has.
        suspending: Whether Google is taking it down. Only afterwards does it give a failure.
    """

    health: Health
    state: str
    token: str | None
    accelerator: str | None
    addresses: list[str]
    failure: Failure | None
    suspending: bool


def _ssh_key() -> Path:
    return Path.home() / ".ssh" / "google_compute_engine"


def _succeeds(*command: str | Path) -> bool:
    return not subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode


def _key_has_passphrase() -> bool:
    """Returns whether gcloud's SSH key has a passphrase. One that it makes for us has none."""
    return _ssh_key().exists() and not _succeeds("ssh-keygen", "-y", "-P", "", "-f", _ssh_key())


def check_ssh() -> None:
    """Refuses an SSH key that has a passphrase and is not in the agent."""
    if _key_has_passphrase() and not _succeeds("ssh-add", "-T", f"{_ssh_key()}.pub"):
        raise InputError(f"{_ssh_key()}: has a passphrase; run `ssh-add {_ssh_key()}` first")


def run(command: list[str], folder: Path | None = None, seconds: int = 900) -> str:
    """Runs a gcloud `command` in `folder`, and returns its standard output.

    Raises:
        GcloudError: If it fails, or takes longer than `seconds`.
    """
    environment = dict(os.environ)
    # With --worker=all, gcloud refuses an SSH agent that holds other keys than its own.
    if "--worker=all" in command and not _key_has_passphrase():
        environment.pop("SSH_AUTH_SOCK", None)
    try:
        process = subprocess.run(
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
    if process.returncode:
        # Every worker may print the same lines.
        lines = list(dict.fromkeys(process.stderr.strip().splitlines()))
        raise GcloudError("\n  ".join([f"{' '.join(command[:5])} failed:", *lines[-20:]]))
    return process.stdout


def default_project() -> str:
    """Returns the project in gcloud's configuration, and raises `InputError` if there is none."""
    if project := run(["gcloud", "config", "get-value", "project"]).strip():
        return project
    raise InputError("give --project, or set one with `gcloud config set project`")


def _health(queue_state: dict[str, Any], node: dict[str, Any]) -> Health:
    state, node_state = queue_state.get("state"), node.get("state")
    suspended = state in ("SUSPENDING", "SUSPENDED")
    if state == "DELETING" or (suspended and queue_state.get("stateInitiator") == "USER"):
        return Health.REMOVED
    if suspended or state == "FAILED" or node_state in _LOST_NODE_STATES:
        return Health.LOST
    in_maintenance = node.get("health") == "UNHEALTHY_MAINTENANCE"
    ready = node_state == "READY" and state in ("ACTIVE", None) and not in_maintenance
    return Health.READY if ready else Health.WAITING


def _failure(status: dict[str, Any]) -> Failure:
    """Classifies a `google.rpc.Status`.

    Its code is not enough: 8 is for both quota and capacity, and a slice that is preempted while it
    is being created gets 3.
    """
    message = status.get("message", "").lower()
    if re.search(r"\bquota\b|\blimit\b", message):
        return Failure.QUOTA
    if status.get("code") in _REFUSAL_CODES and not re.search("capacity|preempted", message):
        return Failure.REFUSED
    return Failure.UNAVAILABLE


def _parse_slice(resource: dict[str, Any], node: dict[str, Any]) -> Slice | None:
    """Combines the queued resource and the node of one name, either of which may be empty."""
    if not resource and not node:
        return None
    queue_state = resource.get("state", {})
    [node_spec, *_] = resource.get("tpu", {}).get("nodeSpec") or [{}]
    requested_node = node_spec.get("node", {})
    error = queue_state.get("failedData", {}).get("error", {})
    words = [queue_state.get("state"), node.get("state"), error.get("message")]
    endpoints_per_worker = len(node.get("networkConfigs", [])) or 1
    endpoints = node.get("networkEndpoints", [])[::endpoints_per_worker]
    return Slice(
        health=_health(queue_state, node),
        state=", ".join(filter(None, words)),
        token=(node.get("labels", {}) | requested_node.get("labels", {})).get(_LABEL),
        accelerator=(node or requested_node).get("acceleratorType"),
        addresses=[endpoint.get("ipAddress", "") for endpoint in endpoints],
        failure=_failure(error) if queue_state.get("state") == "FAILED" else None,
        suspending=queue_state.get("state") == "SUSPENDING",
    )


def find_slice(request: LaunchRequest) -> Slice | None:
    """Returns the slice that has the request's name and zone, or None if there is none."""

    def named_item(command: list[str]) -> dict[str, Any]:
        items = json.loads(run(command))
        return next((item for item in items if item["name"].endswith(f"/{request.name}")), {})

    return _parse_slice(*map(named_item, list_commands(request)))


def free_addresses(request: LaunchRequest) -> int | None:
    """Returns how many more external IP addresses the project may use in the request's region.

    The result is None if this account may not read the quota.
    """
    flags = [f"--project={request.project}", "--format=json", "--quiet"]
    try:
        region = json.loads(
            run(["gcloud", "compute", "regions", "describe", request.region, *flags])
        )
    except GcloudError:
        return None
    quotas = (each for each in region.get("quotas", []) if each["metric"] == "IN_USE_ADDRESSES")
    return next((int(quota["limit"] - quota.get("usage", 0)) for quota in quotas), None)


def _command(request: LaunchRequest, *words: str, **flags: str | bool | None) -> list[str]:
    """Returns `gcloud compute tpus WORDS FLAGS`, without the flags that are None or False."""
    flags |= {"zone": request.zone, "project": request.project, "quiet": True}
    given = ((f"--{name.replace('_', '-')}", value) for name, value in flags.items() if value)
    options = [flag if value is True else f"{flag}={value}" for flag, value in given]
    return ["gcloud", "compute", "tpus", *words, *options]


def _on_all_workers(job: Job, *words: str, **flags: str) -> list[str]:
    request = job.request
    return _command(
        request, "tpu-vm", *words, worker="all", internal_ip=request.internal_ips, **flags
    )


def _worker_folder(job: Job) -> str:
    return f"croco-jax-{job.token}"


def list_commands(request: LaunchRequest) -> list[list[str]]:
    """Returns the two commands that list the queued resources and the nodes in a request's zone."""
    # `describe` would fail alike when there is no such slice and when there is no network.
    return [
        _command(request, kind, "list", format="json") for kind in ("queued-resources", "tpu-vm")
    ]


def create_command(job: Job) -> list[str]:
    """Returns the command that requests the job's slice. It must run in the `JobFolder`."""
    request = job.request
    return _command(
        request,
        *("queued-resources", "create", request.name),
        node_id=request.name,
        accelerator_type=request.accelerator,
        runtime_version=request.runtime_version
        or Accelerator.named(request.accelerator).chip.runtime,
        labels=f"{_LABEL}={job.token}",
        metadata_from_file=f"startup-script={JobFolder.GUARD}",
        **request.model_dump(
            include={"spot", "reserved", "service_account", "network", "subnetwork", "internal_ips"}
        ),
    )


def upload_command(job: Job) -> list[str]:
    """Returns the command that copies the bundle to all workers. It must run in the `JobFolder`."""
    target = f"{job.request.name}:{_worker_folder(job)}.tar.gz"
    return _on_all_workers(job, "scp", JobFolder.BUNDLE, target)


def start_command(job: Job, addresses: list[str]) -> list[str]:
    """Returns the command that unpacks the bundle and starts the workers at `addresses`.

    It holds nothing that the user wrote and that would need quoting: all that is in the bundle.
    """
    folder = _worker_folder(job)
    script = (
        f"mkdir -p {folder} && tar -xzf {folder}.tar.gz -C {folder} && "
        f"bash {folder}/launch/worker.sh start {job.attempt} {' '.join(addresses)}"
    )
    return _on_all_workers(job, "ssh", job.request.name, command=script)


def stop_command(job: Job) -> list[str]:
    """Returns the command that sends SIGTERM to the job's trainers, which then save and exit."""
    script = f"bash {_worker_folder(job)}/launch/worker.sh stop"
    return _on_all_workers(job, "ssh", job.request.name, command=script)


def delete_command(job: Job) -> list[str]:
    """Returns the command that deletes the job's queued resource together with its node."""
    return _command(job.request, "queued-resources", "delete", job.request.name, force=True)
