"""Warm starts into and out of pointmap models, whose images are normalised differently."""

import functools
import itertools
import logging

import jax
import numpy as np
import pytest
import timm
import torch

import croco_jax
from croco_jax import tasks
from croco_jax.errors import InputError
from croco_jax.models import patches, pointmap
from croco_jax.torch import load_backbone
from croco_jax.training import warm_start
from croco_jax.weights import dust3r, model_files, tensor_files
from tests import oracles
from tests.helpers import assert_trees_equal, make_config, to_torch
from tests.weights.pointmaps import LINEAR, NARROW, SMALL, write_export

CROCO = oracles.FOLDER / "croco_tiny_v2.pth"
PLUGIN = """
import croco_jax
from croco_jax.tasks.pointmap.task import Pointmap

class Mine(Pointmap):
    pass

croco_jax.register_task("mine", Mine)
"""


def start(recipe, init_from, changes=None):
    """Returns a new run's task, its variables, and the parts of which nothing was loaded."""
    config = make_config(recipe, {"init_from": init_from} | (changes or {}))
    pretrained = warm_start.read_pretrained(config, None)
    task = tasks.build(config, tasks.Compute())
    variables = warm_start.warm_start(
        pretrained, jax.eval_shape(task.init, jax.random.key(0)), config, ()
    )
    loaded = {
        part: {isinstance(array, np.ndarray) for array in jax.tree.leaves(tree)}
        for part, tree in variables["params"].items()
    }
    assert all(len(kinds) == 1 for kinds in loaded.values()), "a part is loaded only partly"
    return task, variables, {part for part, kinds in loaded.items() if kinds == {False}}


def assert_same_tokens(task, variables, normalize, source, photo):
    image, encoder = photo[None, :32, :48], {"params": variables["params"]["encoder"]}
    tokens = jax.jit(task.module.encoder.apply)(encoder, normalize(image))
    expected = croco_jax.load(source).features(image)
    np.testing.assert_allclose(tokens.reshape(expected.shape), expected, atol=2e-5)


def test_croco_starts_both_decoders_and_keeps_its_features(photo):
    task, variables, new = start("pointmap/dust3r_224", CROCO)
    assert new == {"head", "second_head"}
    old = model_files.read_model(CROCO).variables["params"]["decoder"]
    for name in ("block_0", "block_1"):
        assert_trees_equal(variables["params"]["decoder"][name], old[name])
        assert_trees_equal(variables["params"]["decoder"][f"second_{name}"], old[name])
    assert_same_tokens(task, variables, pointmap.normalize, CROCO, photo)


def test_the_recipes_chain_from_linear_heads_to_dpt_and_to_mast3r(tmp_path):
    _, variables, new = start("pointmap/dust3r_512", LINEAR, NARROW)
    assert new == {"head", "second_head"}
    old = model_files.read_model(LINEAR).variables["params"]
    for part in ("encoder", "decoder"):
        assert_trees_equal(variables["params"][part], old[part])

    _, saved = write_export(tmp_path / "dpt.pth", "dust3r_512", NARROW)
    _, variables, new = start("pointmap/mast3r", tmp_path / "dpt.pth", SMALL | NARROW)
    assert new == {"descriptor_head", "second_descriptor_head"}
    for part, tree in saved.variables["params"].items():
        assert_trees_equal(variables["params"][part], tree)
    wider = SMALL | NARROW | {"model.head.last": 9}
    assert {"head", "second_head"} < start("pointmap/mast3r", tmp_path / "dpt.pth", wider)[2]


def test_dust3r_starts_another_task_and_keeps_its_features(photo):
    task, variables, new = start("flow/tiny", LINEAR, {"task.image_size": (32, 48)})
    assert new == {"head"}
    assert_same_tokens(task, variables, patches.normalize, LINEAR, photo)


def test_a_model_with_other_heads_still_gives_its_encoder_and_decoders(tmp_path, caplog):
    content = torch.load(LINEAR, weights_only=False)
    content["args"].model = content["args"].model.replace("('exp', -inf", "('square', -inf")
    torch.save(content, path := tmp_path / "square.pth")
    with pytest.raises(InputError, match="init_from can still"):
        croco_jax.load(path)
    with caplog.at_level(logging.WARNING):
        _, variables, new = start("pointmap/dust3r_224", path)
    assert new == {"head", "second_head"} and "depth_mode" in caplog.text
    old = model_files.read_model(LINEAR).variables["params"]
    assert_trees_equal(variables["params"]["decoder"], old["decoder"])


@pytest.mark.long
def test_its_encoder_in_timm_takes_imagenet_s_statistics(tmp_path, cli, photo):
    write_export(tmp_path / "model.pth", "dust3r_224", {"model.positions": "cosine"})
    cli("export", tmp_path / "model.pth", f"--out={tmp_path / 'vit.pth'}", "--format=timm")
    stored, image = torch.load(tmp_path / "vit.pth"), photo[None, :24, :40]
    norm = functools.partial(torch.nn.LayerNorm, eps=stored["norm_eps"])
    theirs = timm.models.VisionTransformer(**stored["timm_kwargs"], norm_layer=norm)
    theirs.load_state_dict(stored["model"], strict=True)
    ours = croco_jax.load(tmp_path / "model.pth").features(image).reshape(1, 15, -1)
    np.testing.assert_allclose(theirs.forward_features(to_torch(image)).detach(), ours, atol=2e-5)


@pytest.mark.long
def test_the_copied_decoder_trains_on_its_own(tmp_path, cli):
    flags = [f"--config.init_from={CROCO}", "--config.data.path=rooms:1", "--config.steps=3"]
    flags += ["--config.data.batch_size=2", "--config.freeze=encoder"]
    cli("train", "--config=pointmap/tiny", f"--workdir={tmp_path}", *flags)
    assert "left new: decoder/second_block" not in cli.stderr
    old = model_files.read_model(CROCO).variables["params"]["decoder"]
    new = model_files.read_model(tmp_path).variables["params"]["decoder"]
    kernels = [
        block["mlp"]["up"]["kernel"]
        for block in (old["block_0"], new["block_0"], new["second_block_0"])
    ]
    for one, other in itertools.combinations(kernels, 2):
        assert 0 < np.abs(one - other).max() < 0.02


@pytest.mark.long
def test_a_plug_in_s_pointmap_task_is_exported_and_warm_starts(
    forget_plugins, tmp_path, cli, photo
):
    _, saved = write_export(tmp_path / "ours.pth", "tiny", {})
    (tmp_path / "mine.py").write_text(PLUGIN)
    config = saved.config | {"task": saved.config["task"] | {"name": "mine"}}
    tensor_files.write(tmp_path / "a.pth", dust3r.to_tensor_file(saved._replace(config=config)))
    cli("export", tmp_path / "a.pth", f"--out={tmp_path / 'b.pth'}", "--plugin=mine.py")
    assert_trees_equal(croco_jax.load(tmp_path / "b.pth").variables, saved.variables)
    forget_plugins()
    task, variables, _ = start("depth/tiny", tmp_path / "b.pth", {"task.image_size": (32, 48)})
    assert_same_tokens(task, variables, patches.normalize, tmp_path / "ours.pth", photo)
    ours, theirs = (load_backbone(tmp_path / name).encoder for name in ("ours.pth", "b.pth"))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
