"""Takes the place of gcloud. A worker is local processes with a folder and an address.

It knows the commands, flags and JSON of gcloud 528 that the launcher uses, and refuses others.
$STAND_IN is its folder. `preempt`, `stand-up NAME` and `power-off` are its own.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
import zlib
from pathlib import Path

import psutil

ROOT = Path(os.environ["STAND_IN"])
HOSTS = 2
FLAGS = {
    "queued-resources create": "node-id= accelerator-type= runtime-version= labels= "
    "metadata-from-file= service-account= network= subnetwork= spot reserved internal-ips",
    "queued-resources delete": "force async",
    "queued-resources describe": "format=",
    "queued-resources list": "format=",
    "tpu-vm list": "format=",
    "tpu-vm ssh": "worker= command= internal-ip",
    "tpu-vm scp": "worker= internal-ip",
}


def address(worker):
    """The coordinator's port is fixed, so each test has its own part of 127.0.0.0/8."""
    return "127.{}.{}.{}".format(*zlib.crc32(bytes(ROOT)).to_bytes(4)[:2], worker + 2)


def home(worker):
    return ROOT / f"worker-{worker}"


def read(kind):
    path = ROOT / f"{kind}.json"
    return json.loads(path.read_text()) if path.exists() else None


def write(kind, value):
    (ROOT / "partial").write_text(json.dumps(value))
    (ROOT / "partial").replace(ROOT / f"{kind}.json")


def on_workers(script):
    processes = []
    for worker in range(HOSTS):
        own = {"HOME": home(worker), "TMPDIR": home(worker) / "tmp", "STAND_IN_WORKER": ROOT}
        own |= {"SSH_CONNECTION": f"127.0.0.1 50000 {address(worker)} 22"}
        environment = {
            k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")
        }
        processes.append(
            subprocess.Popen(["bash", "-c", script], cwd=home(worker), env=environment | own)
        )
    return max([process.wait() for process in processes])


def stand_up(name, accelerator="v4-16"):
    for worker in range(HOSTS):
        (home(worker) / "tmp").mkdir(parents=True)
    endpoints = [{"ipAddress": address(worker)} for worker in range(HOSTS)]
    node = {"name": f"projects/p/locations/z/nodes/{name}", "acceleratorType": accelerator}
    write("tpu-vm", node | {"state": "READY", "networkEndpoints": endpoints})


def power_off():
    """Kills what this slice's workers have started, and wipes their disks."""
    (ROOT / "tpu-vm.json").unlink(missing_ok=True)
    for _ in range(3):  # A shell may start something meanwhile.
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("STAND_IN_WORKER") == str(ROOT)
                if ours and process.pid != os.getpid():
                    process.kill()
    for worker in range(HOSTS):
        shutil.rmtree(home(worker), ignore_errors=True)


def create(name, flags):
    if read("queued-resources") or flags.node_id != name:
        sys.exit("ERROR: ALREADY_EXISTS")
    labels = dict([flags.labels.split("=")])
    node = {"acceleratorType": flags.accelerator_type, "labels": labels}
    resource = {"name": f"projects/p/locations/z/queuedResources/{name}"}
    resource |= {"tpu": {"nodeSpec": [{"node": node}]}, "state": {"state": "ACTIVE"}}
    write("queued-resources", resource)
    stand_up(name, flags.accelerator_type)
    on_workers(Path(flags.metadata_from_file.removeprefix("startup-script=")).read_text())


def tpus(kind, verb, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs="*")
    for flag in f"{FLAGS[f'{kind} {verb}']} zone= project= quiet".split():
        parser.add_argument("--" + flag.strip("="), action="store" if "=" in flag else "store_true")
    flags, found = parser.parse_args(words), read(kind)
    assert flags.zone and flags.project and flags.quiet
    if verb == "list":
        return print(json.dumps([found] if found else []))
    if verb == "create":
        return create(flags.names[0], flags)
    name, _, target = flags.names[-1].partition(":")
    if not found or not found["name"].endswith(f"/{name}"):
        sys.exit("ERROR: NOT_FOUND")
    if verb == "describe":
        print(found["state"]["state"])
    elif verb == "delete":
        assert flags.force
        power_off()
        (ROOT / "queued-resources.json").unlink(missing_ok=True)
    elif verb == "scp":
        for worker in range(HOSTS):
            shutil.copy(flags.names[0], home(worker) / target)
    else:
        sys.exit(on_workers(flags.command))


def main(words):
    with (ROOT / "calls").open("a") as calls:
        print(
            json.dumps(["worker" if "STAND_IN_WORKER" in os.environ else "laptop", *words]),
            file=calls,
        )
    match words:
        case ["config", "get-value", "project"]:
            print("test-project")
        case ["compute", "regions", "describe", "us-west4", _, "--format=json", "--quiet"]:
            quota = {"metric": "IN_USE_ADDRESSES", "limit": 8.0, "usage": 0.0}
            print(json.dumps({"quotas": [quota]}))
        case ["compute", "tpus", kind, verb, *rest]:
            tpus(kind, verb, rest)
        case ["storage", "cp", source, target, "--quiet"]:
            bucket, _, name = target.removeprefix("gs://").partition("/")
            query = urllib.parse.urlencode({"uploadType": "media", "name": name})
            url = f"{os.environ['STORAGE_EMULATOR_HOST']}/upload/storage/v1/b/{bucket}/o?{query}"
            urllib.request.urlopen(url, Path(source).read_bytes()).close()
        case ["preempt"]:
            power_off()
            state = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
            write("queued-resources", read("queued-resources") | {"state": state})
        case ["stand-up", name]:
            stand_up(name)
        case ["power-off"]:
            power_off()
        case _:
            sys.exit(f"ERROR: (gcloud) Invalid choice: {words}")


if __name__ == "__main__":
    main(sys.argv[1:])
