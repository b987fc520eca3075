"""PyTorch files out."""

import functools
import importlib
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors
import timm
import torch

import croco_jax
from croco_jax.weights import checkpoints, tensor_files
from tests import oracles
from tests.helpers import SMALL, assert_trees_equal, make_config, make_task, to_torch

V2 = oracles.FOLDER / "croco_tiny_v2.pth"


def save_run(folder, changes):
    """Writes a run with random weights, of which none is left at a telling 0 or 1."""
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(make_task(changes).init, jax.random.key(0)),
    )
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    saver = checkpoints.Checkpoints(folder, 1, None)
    saver.save(
        1, variables, {"a": np.ones(1)}, {"config": make_config(overrides=SMALL | changes)}, None
    )
    saver.close()
    return folder


@pytest.mark.parametrize(
    "name", ["croco_tiny_v1", "croco_tiny_v2", "croco_tiny_v2_checkpoint-last"]
)
def test_every_tensor_comes_back_bit_for_bit(tmp_path, cli, name):
    source, middle, out = (
        oracles.FOLDER / f"{name}.pth",
        tmp_path / "a.safetensors",
        tmp_path / "b.pth",
    )
    heads = ["--enc_num_heads=3", "--dec_num_heads=4"] if "v1" in name else []
    cli("export", source, f"--out={middle}", *heads)
    assert cli("export", middle, f"--out={out}") == {"file": str(out)}
    before, after = tensor_files.read(source).tensors, torch.load(out, weights_only=True)
    assert after["croco_kwargs"].items() >= oracles.kwargs(name[:13]).items()
    assert before.keys() == after["model"].keys()
    for key, tensor in after["model"].items():
        assert (tensor.shape, tensor.numpy().tobytes()) == (
            before[key].shape,
            before[key].tobytes(),
        )


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model.decoder.kind": "cat", "task.target": "pixels"}, "dec_view_embed"),
        (
            {"model.decoder.kind": "single", "model.positions": "cosine"},
            "dec_blocks.0.norm3.weight",
        ),
        ({"model.encoder.family": "dinov2", "task.image_size": (16, 40)}, "enc_learned_pos_embed"),
    ],
)
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_models_without_an_official_class_lose_nothing(tmp_path, cli, changes, name, suffix):
    run, out = save_run(tmp_path / "run", changes), tmp_path / f"model{suffix}"
    cli("export", run, f"--out={out}")
    assert "cannot express" in cli.stderr
    assert name in tensor_files.read(out).tensors
    before, after = croco_jax.load(run), croco_jax.load(out)
    assert (before.module, before.task.settings) == (after.module, after.task.settings)
    assert_trees_equal(before.variables, after.variables)


@pytest.mark.release
def test_safetensors_need_no_torch_grain_or_tfds(finished_run, tmp_path):
    script = f"""
import sys
sys.modules.update(torch=None, grain=None, tensorflow_datasets=None, array_record=None)
import croco_jax, numpy
from croco_jax.cli.main import main
main(["export", {str(finished_run)!r}, "--out=model.safetensors"])
image = numpy.zeros((32, 32, 3), "uint8")
print(croco_jax.load("model.safetensors").predict(image, image)["image"].shape)
main(["export", "model.safetensors", "--out=model.pth"])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.endswith("(32, 32, 3)\n"), done.stderr
    assert done.returncode == 2
    assert "[torch]" in done.stderr
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["croco_kwargs"])["enc_embed_dim"] == 16


@pytest.mark.parametrize(
    "family", [pytest.param("trained", marks=pytest.mark.long), "mae", "dinov2"]
)
def test_timm_gives_our_features(tmp_path, cli, train, photo, family):
    run, out = tmp_path / "run", tmp_path / "encoder.pth"
    changes = {"model.positions": "cosine", "task.image_size": (32, 48), "model.encoder.depth": 2}
    if family == "trained":
        cli(*train(run, changes | {"data.validation_path": ""}))
    else:
        save_run(run, changes | {"model.encoder.family": family})
    cli("export", run, f"--out={out}", "--format=timm")
    stored = torch.load(out)
    norm = functools.partial(torch.nn.LayerNorm, eps=stored["norm_eps"])
    theirs = timm.models.VisionTransformer(**stored["timm_kwargs"], norm_layer=norm)
    theirs.load_state_dict(stored["model"], strict=True)
    image = photo[None, :32, :48]
    expected = theirs.forward_features(to_torch(image))[:, -24:].detach().numpy()
    np.testing.assert_allclose(
        croco_jax.load(run).features(image).reshape(1, 24, -1), expected, atol=2e-5
    )


def test_timm_cannot_take_rope(tmp_path, cli):
    assert "RoPE" in cli.refuses("export", V2, f"--out={tmp_path / 'a.pth'}", "--format=timm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [
        {"model.positions": "rope"},
        {"model.positions": "cosine", "task.image_size": (32, 48)},
        {
            "model.rope_base": 30.5,
            "model.mlp_ratio": 2.5,
            "model.decoder.normalize_reference": False,
        },
    ],
)
def test_the_official_code_gives_our_outputs(tmp_path, cli, train, photo, monkeypatch, changes):
    if not (checkout := os.environ.get("CROCO_OFFICIAL_CHECKOUT")):
        pytest.skip("needs a checkout of naver/croco, in the folder CROCO_OFFICIAL_CHECKOUT")
    monkeypatch.syspath_prepend(checkout)
    cli(*train(tmp_path / "run", changes | {"steps": 60, "eval_every": 60, "checkpoint_every": 60}))
    cli("export", tmp_path / "run", f"--out={tmp_path / 'model.pth'}")
    stored = torch.load(tmp_path / "model.pth")
    theirs = importlib.import_module("models.croco").CroCoNet(**stored["croco_kwargs"])
    theirs.load_state_dict(stored["model"], strict=True)
    theirs.patchify = lambda images: images  # Makes only the loss's target, and only of squares.

    height, width = changes.get("task.image_size", (32, 32))
    first, second = photo[None, :height, :width], photo[None, 5 : height + 5, 9 : width + 9]
    with torch.no_grad():
        expected, hidden, _ = (
            tensor.numpy() for tensor in theirs(to_torch(first), to_torch(second))
        )
    ours = croco_jax.load(tmp_path / "run").predict(first, second, hidden=hidden)["patches"]
    print("largest difference:", np.abs(ours - expected).max())
    np.testing.assert_allclose(ours, expected, atol=2e-5, rtol=0)


def test_only_an_earlier_export_is_replaced_and_only_by_a_whole_file(tmp_path, cli, monkeypatch):
    theirs, ours = shutil.copy(V2, tmp_path / "theirs.pth"), tmp_path / "ours.pth"
    assert "--overwrite" in cli.refuses("export", V2, f"--out={theirs}")
    assert "must end in" in cli.refuses("export", V2, f"--out={tmp_path / 'a.onnx'}")
    for _ in range(2):
        cli("export", V2, f"--out={ours}")
    assert "--overwrite" in cli.refuses("export", ours, f"--out={ours}")

    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    before = ours.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space" in cli.refuses("export", V2, f"--out={ours}", code=1)
    assert (ours.read_bytes(), theirs.read_bytes()) == (before, V2.read_bytes())
    assert sorted(tmp_path.iterdir()) == [ours, theirs]
