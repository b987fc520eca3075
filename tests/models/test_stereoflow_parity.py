"""CroCo-Stereo and CroCo-Flow against the official code's outputs."""

import argparse
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import croco_jax
from croco_jax import config, tasks
from croco_jax.losses import dense as losses
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.models import patches
from croco_jax.tasks import tiling
from croco_jax.weights import croco
from croco_jax.weights.checkpoints import SavedModel
from tests import oracles

ORACLE = oracles.Oracle("croco_stereoflow")
NARROW = oracles.FOLDER / "croco_stereo_narrow.pth"
FIRST, SECOND = ORACLE["image1"], ORACLE["image2"]
ARGS = {
    "stereo": {"criterion": "LaplacianLossBounded2()", "tile_conf_mode": "conf_expsigmoid_15_3"},
    "flow": {"criterion": "LaplacianLossBounded()", "tile_conf_mode": "conf_expsigmoid_10_5"},
}
SCALES = {"": "unbounded", "Bounded": "bounded", "Bounded2": "log_bounded"}


def manifest(name):
    return json.loads((oracles.FOLDER / f"{name}.json").read_text())


def ground_truth_of(name):
    truth = ORACLE["gt_flow" if name == "flow" else "gt_stereo"]
    return np.where(np.isfinite(truth), truth, np.nan)


@pytest.fixture(
    scope="module",
    params=[
        "stereo",
        pytest.param("flow", marks=pytest.mark.release),
        pytest.param("narrow", marks=pytest.mark.long),
    ],
)
def official_file(request, tmp_path_factory):
    name = request.param
    if name == "narrow":
        return name, NARROW
    state = {k: torch.from_numpy(v) for k, v in oracles.state_dict(f"croco_{name}_tiny").items()}
    croco_args = manifest(f"croco_{name}_tiny")["croco_args"]
    args = argparse.Namespace(task=name, crop=[64, 96], croco_args=croco_args, **ARGS[name])
    path = tmp_path_factory.mktemp("official") / f"croco{name}.pth"
    torch.save({"model": state, "args": args}, path)
    return name, path


def test_an_official_file_gives_the_official_tiles_and_their_blend(official_file):
    name, path = official_file
    model, field = croco_jax.load(path), "flow" if name == "flow" else "disparity"
    tiled = model.predict(FIRST, SECOND)
    ORACLE.check(f"{name}/tiled", np.atleast_3d(tiled[field][0])[None])
    ORACLE.check(f"{name}/tiled_confidence", tiled["uncertainty"])

    tiles = list(tiling.tiles(FIRST.shape[1:3], (64, 96), 0.7))
    first, second, truth = (
        np.stack([x[0][t.window()] for t in tiles]) for x in (FIRST, SECOND, ground_truth_of(name))
    )
    apply = jax.jit(
        lambda *inputs: model.module.apply(
            *inputs, capture_intermediates=name == "stereo", mutable=["intermediates"]
        )
    )
    raw, captured = apply(model.variables, patches.normalize(first), patches.normalize(second))
    ORACLE.check(f"{name}/output", raw[:1])
    totals, counts = model.task.losses(raw, {field: truth})
    ORACLE.check(f"{name}/tiled_loss", np.mean(totals / counts))
    if name != "stereo":  # Only its oracle has the head's intermediate maps.
        return
    head = captured["intermediates"]["head"]
    for level in (1, 2, 3, 4):
        ORACLE.check(
            f"stereo/layer_rn/{level}", head[f"level_{level}"]["__call__"][0][:1, ..., ::16]
        )
        ORACLE.check(f"stereo/refinenet/{level}", head[f"fused_{level}"][0][:1, ..., ::32])


def test_the_weighting_of_the_eth3d_model(cli, tmp_path):
    content = torch.load(NARROW, weights_only=False)
    content["args"].tile_conf_mode, content["args"].criterion = "conf_expbeta3", "LaplacianLoss()"
    torch.save(content, tmp_path / "eth3d.pth")
    disparity = croco_jax.load(tmp_path / "eth3d.pth").predict(FIRST, SECOND)["disparity"]
    ORACLE.check("narrow/tiled_expbeta3", disparity[..., None])

    content["args"].criterion = "__import__('os').system('false')"
    torch.save(content, tmp_path / "odd.pth")
    message = cli.refuses("export", tmp_path / "odd.pth", f"--out={tmp_path / 'x.pth'}")
    assert "its criterion '__import__'" in message


@pytest.mark.parametrize("name", ["stereo", "flow"])
def test_losses_and_metrics(name):
    raw, truth = ORACLE[f"{name}/output"], ground_truth_of(name)[:, :64, :96]
    for suffix, scale in SCALES.items():
        values = losses.laplacian(losses.error(raw[..., :-1], truth), raw[..., -1], scale)
        ORACLE.check(
            f"{name}/LaplacianLoss{suffix}",
            pooling.mean(pooling.tally(values, losses.known(truth))),
        )
    scores = pooling.pooled(metrics.displacement(raw[..., :-1], truth, (0.5, 1, 2, 3, 5)))
    order = {"stereo": "epe rmse bad_0.5 bad_1 bad_2 bad_3", "flow": "l1 epe bad_1 bad_3 bad_5"}[
        name
    ]
    np.testing.assert_allclose(
        [scores[key] for key in order.split()], ORACLE[f"{name}/metrics"], 1e-5
    )


def test_an_official_file_comes_back_bit_for_bit(official_file, cli, tmp_path):
    cli("export", official_file[1], f"--out={tmp_path / 'a.safetensors'}")
    cli("export", tmp_path / "a.safetensors", f"--out={tmp_path / 'b.pth'}")
    theirs, ours = (
        torch.load(p, weights_only=False) for p in (official_file[1], tmp_path / "b.pth")
    )
    torch.testing.assert_close(ours["model"], dict(theirs["model"]), rtol=0, atol=0)
    for key in ("task", "crop", "criterion", "tile_conf_mode"):
        assert getattr(ours["args"], key) == getattr(theirs["args"], key)


@pytest.mark.parametrize("name", ["stereo", "flow"])
def test_the_recipes_have_the_released_tensors(name):
    values = config.resolve(f"{name}/croco_{name}", [])
    task = tasks.build(values, tasks.Compute())
    released = manifest(f"croco_{name}_vitl_base")
    assert list(task.module.head.taps) == released["hooks"]
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    variables = jax.tree.map(lambda x: np.zeros(x.shape, bool), shapes)
    tensors, extras = croco.to_tensor_file(SavedModel(values, variables))
    expected = {
        k: v.get("shape") or released["tensors"][v["of"]]["shape"]
        for k, v in released["tensors"].items()
    }
    assert {key: list(tensor.shape) for key, tensor in tensors.items()} == expected
    assert ARGS[name].items() <= extras["args"].items()


OFFICIAL_LOADER = """
import sys, torch
from models.croco_downstream import CroCoDownstreamBinocular, CroCoDownstreamMonocularEncoder
from models.head_downstream import PixelwiseTaskWithDPT
file, views = torch.load(sys.argv[1], weights_only=False), torch.load(sys.argv[2])
head = PixelwiseTaskWithDPT(num_channels=int(sys.argv[3]))
if len(views) == 2:
    model = CroCoDownstreamBinocular(head, **file["args"].croco_args)
else:
    model = CroCoDownstreamMonocularEncoder(head, **file["croco_kwargs"])
model.load_state_dict(file["model"], strict=True)
torch.save(model.eval()(*views).detach(), sys.argv[2])
"""


@pytest.mark.parametrize("recipe", ["flow/croco_flow", "depth/nyu_b16"])
def test_the_official_classes_run_our_exports(recipe, tmp_path):
    from croco_jax.weights import tensor_files
    from tests.helpers import make_config, to_torch

    if not (checkout := os.environ.get("CROCO_OFFICIAL_CHECKOUT")):
        pytest.skip("needs a checkout of naver/croco, in CROCO_OFFICIAL_CHECKOUT")
    small = {
        "task.image_size": (64, 64),
        "model.encoder.width": 32,
        "model.encoder.heads": 2,
        "model.encoder.depth": 4,
    }
    if "flow" in recipe:
        small |= {"model.decoder.width": 32, "model.decoder.heads": 2, "model.decoder.depth": 8}
    values = make_config(recipe, small)
    task = tasks.build(values, tasks.Compute())
    variables = jax.jit(task.init)(jax.random.key(0))
    tensor_files.write(tmp_path / "m.pth", croco.to_tensor_file(SavedModel(values, variables)))
    views = [view[:, :64, :64] for view in (FIRST, SECOND)][: len(task.views)]
    torch.save([to_torch(view) for view in views], tmp_path / "io.pt")
    arguments = [tmp_path / "m.pth", tmp_path / "io.pt", str(task.channels)]
    subprocess.run([sys.executable, "-c", OFFICIAL_LOADER, *arguments], cwd=checkout, check=True)
    ours = jax.jit(task.module.apply)(variables, *map(patches.normalize, views))
    theirs = torch.load(tmp_path / "io.pt").permute(0, 2, 3, 1).numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())


def test_a_head_that_the_official_script_would_misread_gets_no_args():
    values = config.resolve("flow/croco_flow", ["--config.model.head.taps=(23,24,25,35)"])
    assert "args" not in croco.to_tensor_file(SavedModel(values, {})).extras
