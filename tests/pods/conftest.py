"""A launcher that runs in this process, against a stand-in for gcloud."""

import json

import pytest

from croco_jax.cli import tpu
from croco_jax.pods import gcloud, watcher
from croco_jax.pods import launch as launch_module
from croco_jax.pods.job import JobFolder, SliceId
from tests.helpers import SMALL, flags
from tests.rigs import write_rig

SLICE = SliceId(name="pod", zone="us-west4-a")


def largest_file(checkpoint):
    """Returns the file with most of the weights of a checkpoint in the bucket."""
    found = [*checkpoint.glob("variables/d/*"), *checkpoint.glob("variables/*/d/*")]
    return max(found, key=lambda file: file.stat().length)


class Cloud:
    """Answers in place of gcloud, and keeps the verbs that it was given."""

    def __init__(self):
        self.resource, self.node, self.verbs, self.failing = {}, {}, [], set()
        self.addresses = {"limit": 8.0, "usage": 1.0}

    def run(self, command, folder=None, seconds=None):
        if command[2:5] == ["regions", "describe", "us-west4"]:
            if not self.addresses:
                raise gcloud.GcloudError("Required 'compute.regions.get' permission")
            quotas = [{"metric": "CPUS", "limit": 0.0, "usage": 0.0}]
            return json.dumps(
                {"quotas": [*quotas, {"metric": "IN_USE_ADDRESSES"} | self.addresses]}
            )
        kind, verb = command[3:5]
        if verb in self.failing:
            raise gcloud.GcloudError(f"{verb} was refused")
        if verb == "list":
            items = [{"name": "x/old-pod", "state": "READY"}]
            if item := self.node if kind == "tpu-vm" else self.resource:
                items.append(item | {"name": "x/pod"})
            return json.dumps(items)
        self.verbs.append(verb)
        if verb == "create":
            self.queue(next(word for word in command if "--labels" in word).split("=")[-1])
        if verb == "delete":
            self.resource, self.node = {}, {}
        return ""

    def queue(self, token):
        node = {"labels": {"croco-jax": token} if token else {}, "acceleratorType": "v4-16"}
        self.resource = {"tpu": {"nodeSpec": [{"node": node}]}}
        self.become("WAITING_FOR_RESOURCES", None)

    def become(self, queued, running, **more):
        if queued:
            self.resource["state"] = {"state": queued, **more}
        endpoints = [{"ipAddress": f"127.0.0.{n}"} for n in (2, 3)]
        node = {"state": running, "acceleratorType": "v4-16", "networkEndpoints": endpoints}
        self.node = node if running else {}


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    cloud = Cloud()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setattr(gcloud, "run", cloud.run)
    # These need a process of their own; test_tpu_launcher.py runs them.
    monkeypatch.setattr(launch_module, "Simulator", lambda accelerator: None)
    monkeypatch.setattr(launch_module, "_check_memory", lambda *_: {})
    monkeypatch.setattr(launch_module, "_start_watcher", lambda folder, lock: lock.close())
    return cloud


@pytest.fixture
def gs_footage(gs, tmp_path, cli):
    """Returns stereo footage with its hints, packed in the bucket."""
    write_rig(tmp_path / "rig")
    cli("hints", tmp_path / "rig", f"--out={tmp_path / 'hints'}")
    cli("pack", tmp_path / "rig", f"--hints={tmp_path / 'hints'}", f"--out={gs}-footage")
    return f"{gs}-footage"


@pytest.fixture
def launch(cloud, gs, gs_pairs, capfd):
    """Returns the job's watcher or, if `refused`, the message."""

    def run(*launcher_flags, changes=None, workdir=gs, refused=False, config=None):
        words = ["run", "--name=pod", "--zone=us-west4-a", "--accelerator=v4-16", "--project=p"]
        settings = changes if config else SMALL | {"data.path": gs_pairs} | (changes or {})
        words += [
            "--detach",
            *launcher_flags,
            "--",
            f"--config={config or 'pretrain/tiny'}",
            f"--workdir={workdir}",
        ]
        if not refused:
            tpu.main([*words, *flags(settings)])
            return JobFolder(SLICE).exists() and watcher.Watcher(JobFolder(SLICE))
        with pytest.raises(SystemExit, match="2"):
            tpu.main([*words, *flags(settings)])
        assert not cloud.verbs
        assert not JobFolder(SLICE).exists()
        return capfd.readouterr().err

    return run
