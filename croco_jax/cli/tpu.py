"""Train on a Cloud TPU slice, and resume after preemptions. See docs/pods.md.

  launch/tpu.sh run --name=b16 --zone=us-west4-a --accelerator=v5litepod-16 --spot -- \\
    --config=pretrain/croco_b16 --workdir=gs://BUCKET/runs/b16 --config.data.path=gs://BUCKET/pairs
  launch/tpu.sh status|logs|stop --name=b16 --zone=us-west4-a

The flags after -- go to `croco-jax train` on every worker.
"""

import argparse
import contextlib
import json
import logging
import sys
from typing import Any

from croco_jax import plugins
from croco_jax.cli import main as commands
from croco_jax.errors import InputError, RunError
from croco_jax.pods import gcloud
from croco_jax.pods.job import Job, JobFolder, LaunchRequest, SliceId, read_log, reports_folder
from croco_jax.training.accelerators import Accelerator
from croco_jax.utils import files, messages

_log = logging.getLogger("croco_jax.cli.tpu")


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--accelerator", required=True, help="v4-N, v5litepod-N, v5p-N or v6e-N")
    capacity = parser.add_mutually_exclusive_group().add_argument
    capacity("--spot", action="store_true", help="use preemptible capacity (default: on demand)")
    capacity("--reserved", action="store_true", help="use the project's reservation")
    add("--dry_run", action="store_true", help="print the gcloud commands, and run none")
    add("--detach", action="store_true", help="return once the watcher has started")
    add(
        "--ignore",
        action="append",
        default=[],
        choices=("imports", "memory", "quota", "region"),
        help="continue although this check fails",
    )
    add(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="as for `croco-jax train`, before or after --; it is sent to the workers",
    )
    add("--runtime_version", help="the TPU's software version (default: by accelerator)")
    add("--libtpu_flags", help="replaces the default LIBTPU_INIT_ARGS")
    add("--service_account", help="the slice's service account (default: Compute Engine's)")
    add("--network", help="the slice's VPC network")
    add("--subnetwork", help="the slice's subnetwork")
    add(
        "--internal_ips",
        action="store_true",
        help="give the workers no public IP addresses; launch from inside their network",
    )
    add(
        "--poll_seconds",
        type=int,
        default=20,
        metavar="S",
        help="time between checks of the slice and its workers (default: 20)",
    )
    add(
        "--idle_seconds",
        type=int,
        default=1200,
        metavar="S",
        help="idle time after which the slice deletes itself (default: 1200)",
    )


def _parse(arguments: list[str]) -> argparse.Namespace:
    options: dict[str, Any] = {"allow_abbrev": False}
    parser = argparse.ArgumentParser(
        "launch/tpu.sh", None, __doc__, formatter_class=argparse.RawTextHelpFormatter, **options
    )
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, function in _VERBS.items():
        # A verb's docstring is its help text. One without a docstring is not listed.
        listed: dict[str, Any] = {"help": function.__doc__} if function.__doc__ else {}
        verb = verbs.add_parser(name, description=function.__doc__, **listed, **options)
        verb.add_argument("--name", required=True, help="the name of a new or existing TPU")
        verb.add_argument("--zone", required=True, help="its zone, such as us-west4-a")
        verb.add_argument("--project", help="the Google Cloud project (default: gcloud's)")
        verb.add_argument("--verbose", action="store_true", help="as for `croco-jax train`")
        if name == "run":
            _add_run_flags(verb)
        if name == "logs":
            verb.add_argument(
                "--worker",
                type=int,
                help="whose log to show (default: the worker that failed, or 0)",
            )
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = parser.parse_args(arguments[:split])
    flags.train_flags = arguments[split + 1 :]
    return flags


def _summary(job: Job) -> dict[str, Any]:
    return {
        "name": job.request.name,
        "state": job.outcome or job.phase,
        "workdir": job.workdir,
        "restarts": job.restarts,
        "message": job.message,
    }


def _latest_metrics(job: Job) -> dict[str, Any]:
    """Returns the last readable line of the run's metrics, or nothing if there is none."""
    metrics = files.any_path(job.workdir) / "metrics.jsonl"
    for line in reversed(metrics.read_bytes().splitlines() if metrics.exists() else []):
        with contextlib.suppress(ValueError, TypeError):
            return dict(json.loads(line))
    return {}


def _refuse_other_flags(job: Job, request: LaunchRequest) -> None:
    """Refuses to reattach to a running job with other flags than it was launched with."""
    old, new = job.request.model_dump(), request.model_dump()
    new["project"] = new["project"] or old["project"]
    if changed := [f"{key} was {old[key]}" for key in old if old[key] != new[key]]:
        raise InputError(
            f"{request.name}: is running with other flags ({'; '.join(changed)}); stop it first"
        )


def _run(flags: argparse.Namespace, folder: JobFolder) -> dict[str, Any]:
    """Check a run, create a slice, train and watch, or reattach to the run of that name."""
    from croco_jax.pods import launch

    if not flags.train_flags:
        raise InputError("give the flags of `croco-jax train` after --")
    if flags.verbose:
        flags.train_flags.append("--verbose")
    flags.train_flags += [f"--plugin={name}" for name in flags.plugin]
    train = commands.parse(["train", *flags.train_flags])
    flags.accelerator = Accelerator.named(flags.accelerator).name
    request = LaunchRequest.checked(
        {name: getattr(flags, name) for name in LaunchRequest.model_fields}, "--"
    )
    if not flags.dry_run and folder.exists() and not (job := folder.read()).ended:
        _refuse_other_flags(job, request)
        _log.info(f"Reattaching to {request.name}, which keeps the code that it was launched with.")
        launch.ensure_watcher(folder)
    else:
        plugins.load(train.plugin)
        pending = launch.PendingJob.checked(
            request, train.config, train.workdir, train.overrides, flags.ignore
        )
        if flags.dry_run:
            return launch.dry_run(pending, flags.ignore)
        job = launch.launch(pending, folder, flags.ignore)
    if not (flags.detach or job.ended):
        _log.info("Ctrl-C leaves the run going; `launch/tpu.sh stop` ends it.")
        try:
            job = launch.follow(folder)
        except KeyboardInterrupt:
            _log.info(f"\n{request.name} goes on, and its slice still costs money.")
            sys.exit(130)
    if job.outcome in ("failed", "stopped"):
        raise RunError(job.message)
    return _summary(job) | _latest_metrics(job)


def _status(flags: argparse.Namespace, folder: JobFolder) -> dict[str, Any]:
    """Show the state of the run, of its slice and of its watcher."""
    job, watched = folder.read(), folder.is_watched()
    if not (watched or job.ended):
        _log.warning("Its watcher is not running, so a lost slice is not replaced; `run` it again.")
    tpu = gcloud.find_slice(job.request)
    state = {"slice": tpu.state if tpu else None, "watched": watched}
    return _summary(job) | state | _latest_metrics(job)


def _logs(flags: argparse.Namespace, folder: JobFolder) -> dict[str, Any]:
    """Show the watcher's log and a worker's, also after the slice is gone."""
    job = folder.read()
    worker = (job.failed_worker or 0) if flags.worker is None else flags.worker
    if job.attempt and not 0 <= worker < job.hosts:
        raise InputError(f"--worker={worker}: the workers are 0 to {job.hosts - 1}")
    print(f"==> watcher <==\n{folder.log.read_text(errors='replace')}")
    if job.attempt:
        print(f"==> worker {worker} <==\n{read_log(job, worker)}")
    workers = str(reports_folder(job)) if job.attempt else None
    return {"watcher": str(folder.log), "workers": workers}


def _stop(flags: argparse.Namespace, folder: JobFolder) -> dict[str, Any]:
    """Save a checkpoint, end the run, and delete the slice if it was created for it."""
    from croco_jax.pods import launch

    if not (job := folder.read()).ended:
        folder.stop_request.touch()
        launch.ensure_watcher(folder)
        job = launch.follow(folder)
        if job.outcome == "failed":
            raise RunError(job.message)
    return _summary(job)


def _watch(flags: argparse.Namespace, folder: JobFolder) -> dict[str, Any]:
    # `run` starts this verb in the background. It has no docstring, so --help does not list it.
    from croco_jax.pods.watcher import Watcher

    Watcher(folder).run()
    sys.exit()


_VERBS = {"run": _run, "status": _status, "logs": _logs, "stop": _stop, "watch": _watch}


def main(arguments: list[str]) -> None:
    """Runs `launch/tpu.sh` with these command-line `arguments`."""
    flags = _parse(arguments)
    messages.set_verbose(flags.verbose)

    def command() -> dict[str, Any]:
        folder = JobFolder(SliceId.checked({"name": flags.name, "zone": flags.zone}, "--"))
        if flags.verb != "run" and flags.project not in (None, folder.read().request.project):
            raise InputError(f"{flags.name}: was launched in {folder.read().request.project}")
        return _VERBS[flags.verb](flags, folder)

    commands.report(f"launch/tpu.sh {flags.verb}", command)


if __name__ == "__main__":
    main(sys.argv[1:])
