"""Which files `croco_jax.torch` loads and refuses, and that it needs nothing else of ours."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import croco_jax
from croco_jax.errors import DamagedFileError
from croco_jax.models import patches
from croco_jax.torch import exports, load, load_backbone, normalize
from croco_jax.weights import checkpoints, tensor_files
from tests import damage, oracles
from tests.torch_modules import exported
from tests.torch_modules.exported import error

SUFFIXES = ".pth", ".safetensors"


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    """Returns the content of a flow model's export."""
    path = tmp_path_factory.mktemp("flow") / "flow.pth"
    exported.write(path, "flow")
    return tensor_files.read(path)


def rewritten(path, content, tensors=None, **metadata):
    extras = content.extras | {"croco_jax": content.extras["croco_jax"] | metadata}
    tensor_files.write(path, tensor_files.TensorFile(tensors or content.tensors, extras))
    return path


def refusal(path):
    with pytest.raises(ValueError) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def test_an_export_of_0_4_0(tmp_path, photo):
    with tarfile.open(Path(__file__).parents[1] / "specimens/format_1.tar.gz") as archive:
        archive.extract("./model.safetensors", tmp_path, filter="data")
    path, views = tmp_path / "model.safetensors", (photo[None, :16, :16], photo[None, 8:24, :16])
    flax, model = croco_jax.load(path), load(str(path))
    expected = flax.module.apply(flax.variables, *map(patches.normalize, views))
    outputs = model(*(normalize(torch.tensor(view).movedim(-1, 1)) for view in views))
    assert error(outputs.detach(), np.asarray(expected)) <= 1e-5
    assert model.task["mask_ratio"] == 0.5 and not model.training


WITHOUT_JAX = """
import sys, torch
import croco_torch
assert "croco_jax" not in sys.modules
import croco_jax
views = torch.rand(2, 1, 3, 24, 32)
outputs = [
    package.load(file)(*views)
    for package in (croco_torch, croco_jax.torch)
    for file in ("flow.pth", "flow.safetensors")
]
assert all(torch.equal(outputs[0], output) for output in outputs)
assert not {"jax", "jaxlib", "flax"} & sys.modules.keys()
print(list(outputs[0].shape))
"""


def test_the_package_and_a_copy_of_it_run_without_jax(flow, tmp_path):
    shutil.copytree(Path(exports.__file__).parent, tmp_path / "croco_torch")
    for suffix in SUFFIXES:
        tensor_files.write(tmp_path / f"flow{suffix}", flow)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_JAX], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[1, 2, 24, 32]\n", done.stderr


@pytest.mark.parametrize("kind", damage.KINDS)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_export_is_refused_or_unharmed(flow, tmp_path, suffix, kind):
    path = rewritten(tmp_path / f"flow{suffix}", flow)
    whole, state, refused = path.read_bytes(), load(path).state_dict(), 0
    for seed in range(10):
        path.write_bytes(whole)
        damage.apply(kind, path, seed)
        try:  # A ZIP archive has bytes that nothing reads.
            torch.testing.assert_close(load(path).state_dict(), state, rtol=0, atol=0)
        except ValueError:
            refused += "export, download or copy it again" in refusal(path)
    assert refused >= 8


def test_a_tensor_that_one_bit_flags_as_a_folder_is_refused(flow, tmp_path):
    path = rewritten(tmp_path / "flow.pth", flow)
    content = bytearray(path.read_bytes())
    entry = content.rindex(b"PK\x01\x02", 0, content.rindex(b"/data/3"))  # In the ZIP directory.
    content[entry + 38] ^= 0x10
    path.write_bytes(content)
    assert "damaged" in refusal(path)
    with pytest.raises(DamagedFileError):
        croco_jax.load(path)


def test_an_export_that_was_edited_and_saved_again_is_not_damaged(flow, tmp_path):
    path = rewritten(tmp_path / "flow.safetensors", flow)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    halved = {name: torch.tensor(array).bfloat16() for name, array in flow.tensors.items()}
    safetensors.torch.save_file(halved, path, metadata)
    torch.testing.assert_close(load(path).head.out.bias, halved["head.patches.bias"].float())


def test_other_files_are_refused_with_the_remedy(flow, tmp_path, cli):
    assert exports.FORMAT == checkpoints.EXPORT_FORMAT
    assert "format version 2" in refusal(rewritten(tmp_path / "new.pth", flow, format=2))
    for other in (tmp_path, oracles.FOLDER / "croco_tiny_v2.pth", Path("CroCo")):
        assert f"croco-jax export {other} --out=" in refusal(other)
    for suffix in SUFFIXES:
        with pytest.raises(FileNotFoundError, match="absent"):
            load(tmp_path / f"absent{suffix}")

    exported.write(tmp_path / "mae.pth", "mae")
    cli("export", tmp_path / "mae.pth", f"--out={tmp_path / 'timm.safetensors'}", "--format=timm")
    assert "without --format=timm" in refusal(tmp_path / "timm.safetensors")
    resnet = {"encoder.encoder.conv1.weight": np.zeros((4, 3, 7, 7), np.float32)}
    assert "--out=FOLDER" in refusal(rewritten(tmp_path / "r18.pth", flow, resnet))
    torch.save({"model": {}, "hook": print}, tmp_path / "code.pth")
    assert "plain weights" in refusal(tmp_path / "code.pth")


def test_missing_surplus_and_infinite_tensors_are_refused(flow, tmp_path):
    path, bias = tmp_path / "flow.pth", flow.tensors["enc_norm.bias"]
    fewer = {name: x for name, x in flow.tensors.items() if name != "enc_norm.bias"}
    assert "encoder.norm.bias" in refusal(rewritten(path, flow, fewer))
    assert "surplus" in refusal(rewritten(path, flow, flow.tensors | {"surplus": bias}))
    assert "not finite" in refusal(rewritten(path, flow, fewer | {"enc_norm.bias": bias + np.inf}))


def test_an_unknown_head_is_refused_by_name_and_its_backbone_loads(flow, tmp_path):
    tensors = flow.tensors | {"head.mine.weight": np.ones(3, np.float32)}
    path = rewritten(tmp_path / "mine.pth", flow, tensors, head={"kind": "mine"})
    assert "the head 'mine'" in refusal(path)
    views = torch.rand(2, 1, 3, 16, 24)
    maps = load_backbone(path)(*views)
    assert [list(one.shape) for one in maps] == [[1, 16, 2, 3], [1, 24, 2, 3], [1, 24, 2, 3]]
    torch.testing.assert_close(maps, load(rewritten(path, flow)).features(*views))


@pytest.mark.long
def test_depth_hints_loads_without_its_pose_network(tmp_path):
    task, _ = exported.write(tmp_path / "video.pth", "depth_hints", {"task.frames": "mono_stereo"})
    assert "pose.net.0.bias" in tensor_files.read(tmp_path / "video.pth").tensors
    [raw] = load(tmp_path / "video.pth")(*exported.views(task))
    assert raw.shape == (3, 3, *exported.SIZE)
