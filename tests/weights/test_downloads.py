"""Downloading released weights, from a server on loopback."""

import functools
import http.server
import shutil
import threading

import huggingface_hub
import pytest

import croco_jax
from croco_jax.weights import downloads
from tests import oracles
from tests.helpers import assert_trees_equal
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
