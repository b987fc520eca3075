"""The official files of DUSt3R and MASt3R: both layouts, in and out."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

import croco_jax
from croco_jax.errors import InputError
from croco_jax.models import pointmap
from croco_jax.weights import dust3r, model_files, tensor_files
from croco_jax.weights.tensor_files import TensorFile
from tests import oracles
from tests.helpers import assert_trees_equal
from tests.weights.pointmaps import HUB, LINEAR, NARROW, constructor, write_export, write_official

RELEASED_MAST3R = constructor("mast3r_vitl_512")


def changed(tmp_path, change):
    content = torch.load(LINEAR, weights_only=False)
    change(content)
    torch.save(content, tmp_path / "changed.pth")
    return tmp_path / "changed.pth"


def with_text(old, new):
    def change(content):
        assert old in content["args"].model
        content["args"].model = content["args"].model.replace(old, new)

    return change


def hollow(manifest):
    """Returns a manifest's state dict, with tensors that take no memory."""
    specs = json.loads((oracles.FOLDER / f"{manifest}.json").read_text())["tensors"]
    return {name: np.broadcast_to(np.float32(0), spec["shape"]) for name, spec in specs.items()}


def config_of(manifest, text, **args):
    content = TensorFile(hollow(manifest), {"args": {"model": text, **args}})
    return dust3r._official_config(Path(manifest), content, None, {}, None)


def test_both_layouts_give_the_official_outputs():
    oracle, model = oracles.Oracle("pointmaps"), croco_jax.load(LINEAR)
    views = [pointmap.normalize(oracle[name]) for name in ("image1", "image2")]
    outputs = jax.jit(model.module.apply)(model.variables, *views)
    oracle.check("dust3r_tiny_linear/points2", outputs["second_points"][:, ::3, ::3])
    for other in map(croco_jax.load, (HUB, HUB / "model.safetensors")):
        assert other.config == model.config
        assert_trees_equal(other.variables, model.variables)


@pytest.mark.parametrize(
    ("manifest", "side", "image_size", "metric"),
    [
        ("dust3r_vitl_512_dpt", 224, [224, 224], False),
        ("dust3r_vitl_512_dpt", 512, [384, 512], False),
        ("mast3r_vitl_512", 512, [384, 512], True),
    ],
)
def test_the_task_of_a_released_model(manifest, side, image_size, metric):
    config = config_of(manifest, constructor(manifest).replace("512", str(side)))
    assert config["task"] == {"name": "pointmap", "image_size": image_size, "metric": metric}
    assert dust3r.official_obstacle(config["model"]) is None


@pytest.mark.parametrize(("mode", "metric"), [("'avg_dis'", False), ("'?avg_dis'", True)])
def test_a_training_checkpoint_says_whether_it_is_metric(mode, metric):
    criterion = f"ConfLoss(Regr3D(L21, norm_mode={mode}), alpha=0.2)"
    for manifest in ("dust3r_tiny_dpt", "mast3r_tiny"):
        config = config_of(manifest, constructor(manifest), train_criterion=criterion)
        assert config["task"]["metric"] == metric


@pytest.mark.parametrize(
    "change",
    [
        with_text("head_type='linear'", "freeze='encoder', landscape_only=True"),
        with_text("-inf, inf", "-float('inf'), float(\"inf\")"),
        with_text("depth_mode=('exp', -inf, inf), conf_mode=('exp', 1, inf), ", ""),
        lambda c: c.update(optimizer={"state": {0: {"exp_avg": torch.ones(2)}}}, best_so_far=1.5),
    ],
)
def test_what_changes_no_output_is_passed_over(tmp_path, change):
    saved, expected = (model_files.read_model(path) for path in (changed(tmp_path, change), LINEAR))
    assert (saved.config, saved.unplaced) == (expected.config, ())
    assert_trees_equal(saved.variables, expected.variables)


def test_a_file_without_a_second_decoder_gets_a_copy_of_the_first(tmp_path):
    def change(content):
        content["model"] = {k: v for k, v in content["model"].items() if "dec_blocks2" not in k}

    decoder = croco_jax.load(changed(tmp_path, change)).variables["params"]["decoder"]
    assert_trees_equal(decoder["second_block_1"], decoder["block_1"])


def test_a_bare_state_dict_is_asked_for_what_it_does_not_say(tmp_path):
    path = changed(tmp_path, lambda content: content.pop("args"))
    with pytest.raises(InputError, match="--img_size=512"):
        croco_jax.load(path)
    with pytest.raises(InputError, match="--enc_num_heads=N --dec_num_heads=N"):
        croco_jax.load(path, img_size=80)
    model = croco_jax.load(path, img_size=80, enc_num_heads=3, dec_num_heads=2)
    assert model.module == croco_jax.load(LINEAR).module


@pytest.mark.parametrize(
    ("old", "new", "shown"),
    [
        ("('exp', -inf, inf)", "('square', -inf, inf)", r"depth_mode=\('square'"),
        ("('exp', 1, inf)", "None", "conf_mode=None"),
        ("('exp', 1, inf)", "('exp', 1, 50)", r"conf_mode=\('exp', 1, 50\)"),
        ("catmlp+dpt", "catconv", "head_type='catconv'"),
        ("two_confs=True, ", "", "two_confs=False"),
        (", desc_conf_mode=('exp', 0, inf)", "", "desc_conf_mode=None"),
        ("two_confs", "desc_mode='raw', two_confs", "desc_mode='raw'"),
        ("ManyAR_PatchEmbed", "Dino", "patch_embed_cls='Dino'"),
        ("two_confs", "use_offsets=True, two_confs", "setting use_offsets"),
        ("AsymmetricMASt3R", "Other", "class Other"),
        ("desc24", "desc16", "says output_mode='pts3d.desc16'"),
        ("enc_depth=24", "enc_depth=__import__('os').getpid()", "never run"),
    ],
)
def test_what_is_not_computed_here_is_refused_by_name(old, new, shown):
    assert old in RELEASED_MAST3R
    with pytest.raises(InputError, match=shown):
        config_of("mast3r_vitl_512", RELEASED_MAST3R.replace(old, new))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda c: c["model"].pop("dec_blocks2.1.norm1.bias"), "second_block_1/attention_norm"),
        (lambda c: c["model"].update({"downstream_head3.x": torch.ones(1)}), "downstream_head3.x"),
        (lambda c: c["model"].pop("downstream_head1.proj.weight"), "make no DUSt3R"),
        (lambda c: c["model"].update({"downstream_head2.proj.bias": torch.ones(5)}), "make no"),
        (lambda c: c.update(args=argparse.Namespace(model="os.system('x')")), "not a call"),
        (lambda c: [c["model"].pop(k) for k in list(c["model"]) if "_head" in k], "has neither"),
        (lambda c: c.update(croco_jax={"format": 2}), "format version 2"),
        (with_text("dec_depth=2", "dec_depth=3"), "but its tensors have 2"),
        (with_text("(80, 80)", "None"), "make no DUSt3R"),
    ],
)
def test_a_file_that_makes_no_whole_model_is_refused(tmp_path, cli, change, shown):
    path = changed(tmp_path, change)
    message = cli.refuses("export", path, f"--out={tmp_path / 'out.pth'}")
    assert shown in message and str(path) in message


@pytest.mark.parametrize(
    "manifest",
    [
        "dust3r_tiny_linear",
        pytest.param("dust3r_tiny_dpt", marks=pytest.mark.long),
        pytest.param("mast3r_tiny", marks=pytest.mark.long),
    ],
)
def test_every_tensor_comes_back_bit_for_bit(tmp_path, cli, manifest):
    source = write_official(tmp_path / "official.pth", manifest)
    cli("export", source, f"--out={tmp_path / 'hub'}")
    # Only the official layout is left: config.json, and tensors without our metadata.
    weights = tmp_path / "hub" / "model.safetensors"
    safetensors.numpy.save_file(tensor_files.read(weights).tensors, weights)
    cli("export", tmp_path / "hub", f"--out={tmp_path / 'a.safetensors'}")
    cli("export", tmp_path / "a.safetensors", f"--out={tmp_path / 'b.pth'}")
    assert "cannot express" not in cli.stderr
    before, after = (torch.load(path, weights_only=False) for path in (source, tmp_path / "b.pth"))
    assert before["model"].keys() == after["model"].keys()
    for name, tensor in before["model"].items():
        assert torch.equal(tensor.view(torch.int32), after["model"][name].view(torch.int32)), name
    assert config_of(manifest, after["args"].model) == config_of(manifest, before["args"].model)


def test_a_tensor_with_two_names_may_be_stored_under_either(tmp_path):
    _, saved = write_export(tmp_path / "both.safetensors", "mast3r", NARROW)
    tensors, extras = tensor_files.read(tmp_path / "both.safetensors")
    for dropped in ("layer_rn.", "_rn.weight"):
        kept = {name: tensor for name, tensor in tensors.items() if dropped not in name}
        assert len(kept) == len(tensors) - 8
        tensor_files.write(tmp_path / "one.safetensors", TensorFile(kept, extras))
        assert_trees_equal(croco_jax.load(tmp_path / "one.safetensors").variables, saved.variables)


@pytest.mark.parametrize(
    ("recipe", "changes", "shown"),
    [
        ("tiny", {}, "descriptors only beside a DPT head"),
        ("dust3r_512", NARROW, "at least 10 decoder blocks"),
        ("dust3r_224", {"model.positions": "cosine"}, "with RoPE"),
    ],
)
def test_a_model_without_an_official_class_loses_nothing(tmp_path, cli, recipe, changes, shown):
    task, saved = write_export(tmp_path / "a.pth", recipe, changes)
    cli("export", tmp_path / "a.pth", f"--out={tmp_path / 'hub'}")
    assert "cannot express" in cli.stderr and shown in cli.stderr
    # The official loaders fail on these, where they might otherwise ignore some tensors.
    assert "args" not in torch.load(tmp_path / "a.pth", weights_only=True)
    assert json.loads((tmp_path / "hub" / "config.json").read_text()).keys() == {"croco_jax"}
    model = croco_jax.load(tmp_path / "hub")
    assert (model.module, model.task.settings) == (task.module, task.settings)
    assert_trees_equal(model.variables, saved.variables)


@pytest.mark.parametrize("change", [{"last": 32}, {"taps": (0, 4, 8, 12)}, {"features": 128}])
def test_the_official_dpt_head_has_one_form(change):
    model = config_of("mast3r_vitl_512", RELEASED_MAST3R)["model"]
    assert "always has" in dust3r.official_obstacle(model | {"head": model["head"] | change})


def test_a_folder_replaces_only_an_earlier_export(tmp_path, cli):
    theirs, ours, notes = shutil.copytree(HUB, tmp_path / "theirs"), *map(tmp_path.joinpath, "ab")
    notes.mkdir()
    (notes / "config.json").write_text("{}")
    for _ in range(2):
        cli("export", LINEAR, f"--out={ours}")
    for model, out in ((LINEAR, theirs), (ours, ours), (LINEAR, notes)):
        before = {path: path.read_bytes() for path in out.iterdir()}
        assert "--overwrite" in cli.refuses("export", model, f"--out={out}")
        assert before == {path: path.read_bytes() for path in out.iterdir()}
    cli("export", LINEAR, f"--out={notes}", "--overwrite")
    assert croco_jax.load(notes).config == croco_jax.load(LINEAR).config


def test_a_folder_keeps_another_config_beside_an_exported_file(tmp_path, cli):
    cli("export", LINEAR, f"--out={tmp_path / 'model.safetensors'}")
    (tmp_path / "config.json").write_text("{}")
    assert "--overwrite" in cli.refuses("export", LINEAR, f"--out={tmp_path}")
    (tmp_path / "checkpoints").mkdir()
    assert "is a run" in cli.refuses("export", LINEAR, f"--out={tmp_path}", "--overwrite")
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_model_is_in_memory_once_while_it_is_read(tmp_path):
    path = tmp_path / "model.safetensors"
    write_export(path, "dust3r_224", {"model.encoder.width": 192, "model.encoder.depth": 12})
    tracemalloc.start()
    try:
        saved = model_files.read_model(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.9 < peak / path.stat().st_size < 1.3
    kernel = saved.variables["params"]["encoder"]["embed"]["kernel"]
    on_cpu = jax.device_put(kernel, jax.devices("cpu")[0])
    assert on_cpu.unsafe_buffer_pointer() == kernel.ctypes.data


OFFICIAL_LOADER = """
import sys, torch
from mast3r.model import AsymmetricMASt3R
from dust3r.model import AsymmetricCroCo3DStereo
official = AsymmetricMASt3R if sys.argv[1] == "mast3r" else AsymmetricCroCo3DStereo
views = [{"img": x, "instance": [str(n)]} for n, x in enumerate(torch.load("views.pt"))]
models = [official.from_pretrained(source).eval() for source in ("model.pth", "hub")]
models[0].load_state_dict(torch.load("model.pth")["model"], strict=True)
with torch.no_grad():
    torch.save([model(*views) for model in models], "outputs.pt")
"""


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["dust3r_224", "dust3r_512", "mast3r"])
def test_the_official_code_runs_our_exports(tmp_path, cli, recipe):
    if not (checkout := os.environ.get("MAST3R_OFFICIAL_CHECKOUT")):
        pytest.skip("needs naver/mast3r with its submodules, in MAST3R_OFFICIAL_CHECKOUT")
    changes = {"model.rope_base": 30.5, "model.mlp_ratio": 2.5}
    if recipe != "dust3r_224":
        changes = {"model.patch_size": 16, "task.image_size": (48, 80), "model.decoder.depth": 10}
    task, saved = write_export(tmp_path / "model.pth", recipe, changes)
    cli("export", tmp_path / "model.pth", f"--out={tmp_path / 'hub'}")
    rng = np.random.default_rng(0)
    views = [rng.uniform(-1, 1, (1, *size, 3)).astype("f4") for size in ((48, 80), (80, 32))]
    torch.save([torch.tensor(view).movedim(-1, 1) for view in views], tmp_path / "views.pt")
    # The official loader predates PyTorch's `weights_only`, which refuses a file's `args`.
    environment = {"PYTHONPATH": checkout, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    subprocess.run(
        [sys.executable, "-c", OFFICIAL_LOADER, recipe],
        cwd=tmp_path,
        env=os.environ | environment | {"HF_HUB_OFFLINE": "1"},
        check=True,
    )
    ours = jax.jit(task.module.apply)(saved.variables, *views)
    names = {"pts3d": "points", "pts3d_in_other_view": "points", "conf": "confidence"}
    names |= {"desc": "descriptors", "desc_conf": "descriptor_confidence"}
    for first, second in torch.load(tmp_path / "outputs.pt"):
        theirs = {names[key]: value for key, value in first.items()}
        theirs |= {f"second_{names[key]}": value for key, value in second.items()}
        assert theirs.keys() == ours.keys()
        errors = [
            np.abs(ours[k] - x.numpy()).max() / float(x.abs().max()) for k, x in theirs.items()
        ]
        print("largest error:", max(errors))
        assert max(errors) < 2e-5
