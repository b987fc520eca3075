"""Downloading released weights, from a server on loopback."""

import functools
import hashlib
import http.server
import os
import shutil
import subprocess
import sys
import threading

import huggingface_hub
import pytest

import croco_jax
from croco_jax.weights import downloads
from tests import oracles
from tests.helpers import assert_trees_equal
from tests.weights.pointmaps import HUB, LINEAR
from tests.weights.test_tensor_files import flipped

V2 = oracles.FOLDER / "croco_tiny_v2.pth"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a folder on loopback in place of the official address, and lists the requests."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def end_headers(self):  # With what Hugging Face's client asks of a file.
            self.send_header("X-Repo-Commit", "0" * 40)
            if (file := folder / self.path.lstrip("/")).is_file():
                self.send_header("ETag", hashlib.sha256(file.read_bytes()).hexdigest())
            super().end_headers()

        def copyfile(self, source, output):
            output.write(source.read(1000 if (folder / "cut").exists() else -1))

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever).start()
        monkeypatch.setenv("CROCO_JAX_WEIGHTS_URL", f"http://127.0.0.1:{httpd.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield folder, requests
        httpd.shutdown()


def test_a_released_name_is_downloaded_once_and_only_whole(server, tmp_path, cli):
    (folder, requests), name = server, "CroCo_V2_ViTLarge_BaseDecoder"
    arguments = ("export", name, f"--out={tmp_path / 'out.safetensors'}")
    assert "404 Client Error" in cli.refuses(*arguments)
    (folder / f"{name}.pth").write_text("<html>Sign in to this network</html>")
    assert "not a PyTorch file" in cli.refuses(*arguments)
    shutil.copy(V2, folder / f"{name}.pth")
    (folder / "cut").touch()
    assert "download failed" in cli.refuses(*arguments, code=1)
    assert not list((tmp_path / "cache" / "croco_jax" / "weights").iterdir())

    (folder / "cut").unlink()
    requests.clear()
    cli(*arguments)
    assert "CC BY-NC-SA 4.0" in cli.stderr
    assert "100%" in cli.stderr
    assert croco_jax.load(name).config["model"]["positions"] == "rope"
    for typo in (f"{name}.pth", "runs/typo"):
        assert "no such file" in cli.refuses("export", typo, arguments[-1])
    assert requests == [f"/{name}.pth"]


@pytest.mark.parametrize("name", downloads.POINTMAPS)
def test_a_mirror_serves_the_pointmap_models_too(server, tmp_path, cli, monkeypatch, name):
    folder, requests = server
    shutil.copy(LINEAR, folder / f"{name}.pth")
    cli("export", name, f"--out={tmp_path / 'out.safetensors'}")
    assert "CC BY-NC-SA 4.0" in cli.stderr
    assert ("CHECKPOINTS_NOTICE" in cli.stderr) == name.startswith("MASt3R")
    monkeypatch.delenv("CROCO_JAX_WEIGHTS_URL")
    assert downloads.is_released_file(name)
    assert requests == [f"/{name}.pth"]


FROM_THE_HUB = """
import sys
sys.modules["torch"] = None
import croco_jax
from croco_jax.cli.main import main
main(["export", sys.argv[1], "--out=model.safetensors"])
for prefix in ("", "naver/", "hf:naver/"):
    print(croco_jax.load(prefix + sys.argv[1]).config["task"]["name"])
main(["export", sys.argv[2], "--out=model.safetensors"])
"""


@pytest.mark.long
def test_a_pointmap_model_comes_from_the_hub_once_and_without_torch(server, tmp_path):
    (folder, requests), (absent, *_, name) = server, downloads.POINTMAPS
    shutil.copytree(HUB, folder / "naver" / name / "resolve" / "main")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment["HF_ENDPOINT"] = environment.pop("CROCO_JAX_WEIGHTS_URL").rstrip("/")
    done = subprocess.run(
        [sys.executable, "-c", FROM_THE_HUB, name, absent],
        cwd=tmp_path,
        env=environment | {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("pointmap\n" * 3), done.stderr
    assert done.stderr.count("CC BY-NC-SA 4.0") == done.stderr.count("CHECKPOINTS_NOTICE") == 1
    assert sum(path.endswith("model.safetensors") for path in requests) == 2  # HEAD and GET.
    assert done.returncode == 2 and f"ComputerVision/DUSt3R/{absent}.pth" in done.stderr


def test_a_damaged_cached_file_is_downloaded_again(server):
    folder, requests = server
    shutil.copy(V2, folder / "CroCo.pth")
    path, content = downloads.read_released("CroCo")
    for damaged in (b"", V2.read_bytes()[:5000], flipped(V2.read_bytes())):
        path.write_bytes(damaged)
        assert_trees_equal(downloads.read_released("CroCo")[1].tensors, content.tensors)
    assert len(requests) == 4
    assert path.read_bytes() == V2.read_bytes()


@pytest.mark.parametrize(
    "checksum",
    [  # Of "abc", by `git hash-object` and by `sha256sum`.
        "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f",
        "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    ],
)
def test_a_damaged_file_from_the_hub_is_downloaded_again(tmp_path, monkeypatch, checksum):
    blob, link, forced = tmp_path / checksum, tmp_path / "config.json", []
    link.symlink_to(blob)

    def download(*_, force_download):
        forced.append(force_download)
        return link

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: str(link))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for content, expected in ((b"abc", []), (b"abb", [True])):
        blob.write_bytes(content)
        assert downloads.hub_file("owner/name", "config.json") == link
        assert forced == expected
