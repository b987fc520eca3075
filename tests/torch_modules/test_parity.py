"""The PyTorch modules' outputs and gradients, against Flax's and the official code's."""

import argparse
import json

import jax
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import croco_jax
from croco_jax.geometry import procrustes
from croco_jax.torch import load, names, normalize
from croco_jax.torch.positions import sine_cosine_table
from croco_jax.torch.procrustes import nearest_rotation
from croco_jax.weights import croco
from tests import oracles
from tests.helpers import DINOV2, fetched
from tests.torch_modules import exported
from tests.torch_modules.exported import error

TOLERANCE = 1e-5  # The tightest in oracles/tolerances.json.
QUICK = ("croco_v2", "pose", "depth_dinov2")


def channels_first(array):
    return np.moveaxis(array, -1, 1) if array.ndim == 4 else array


def compare(model, task, saved, inputs, training=False):
    """Compares the output, and the gradients of every parameter and image."""

    def run(params, images):
        arguments = [*images, *(x.numpy() for x in inputs if x.ndim == 2)]
        output, _ = task.module.apply(
            saved.variables | {"params": params}, *arguments, mutable=["batch_stats"] * training
        )
        return output[0] if isinstance(output, list) else output

    @jax.jit
    def differentiate(params, images):
        output, pull_back = jax.vjp(run, params, images)
        weights = np.random.default_rng(1).normal(size=output.shape).astype(np.float32)
        return output, weights, pull_back(weights)

    images = [x.requires_grad_() for x in inputs if x.ndim == 4]
    expected, weights, (gradients, image_gradients) = jax.device_get(
        differentiate(
            saved.variables["params"], [x.detach().movedim(1, -1).numpy() for x in images]
        )
    )
    output = model.train(training)(*inputs)
    if saved.config["task"]["name"] == "depth_hints":
        [output] = output
    model.zero_grad()
    output.backward(torch.tensor(channels_first(weights)))

    errors = {"output": error(output.detach(), channels_first(expected))}
    for number, (image, gradient) in enumerate(zip(images, image_gradients, strict=True)):
        if image.grad is None:  # MAE's second view.
            assert not gradient.any()
        else:
            errors[f"image {number}"] = error(image.grad, channels_first(gradient))
    state = croco.to_tensor_file(saved._replace(variables={"params": gradients})).tensors
    state = names.to_state_dict(state)
    assert state.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        ours = np.zeros(parameter.shape) if parameter.grad is None else parameter.grad.numpy()
        # What a softmax or a batch norm cancels has only rounding errors for a gradient.
        cancelled = name.endswith("key.bias") or (training and name.startswith("encoder.norm."))
        scale = np.abs(state["encoder.embed.weight" if cancelled else name]).max()
        errors[name] = np.abs(ours - state[name]).max() / (scale or 1)
    worst = max(errors, key=errors.get)
    print(f"output: {errors['output']:.1e}; worst: {errors[worst]:.1e} ({worst})")
    assert all(value <= TOLERANCE for value in errors.values()), (worst, errors[worst])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in QUICK)) for n in exported.MODELS]
)
def test_outputs_and_gradients_at_another_size(name, tmp_path):
    path = tmp_path / ("model.pth" if len(name) % 2 else "model.safetensors")
    task, saved = exported.write(path, name)
    patch = saved.config["model"]["patch_size"]
    inputs = exported.views(task, None if name == "pose" else (5 * patch, 2 * patch))
    if not saved.config["model"].get("head"):
        visible = torch.tensor([[9, 0, 4], [1, 2, 3], [7, 8, 5]], dtype=torch.int32)
        inputs = [inputs[0], exported.views(task)[1], visible]
    compare(load(path), task, saved, inputs)


@pytest.mark.long
@pytest.mark.parametrize("name", ["relative_improvement", "mae"])
def test_one_unmasked_view(name, tmp_path):
    task, saved = exported.write(tmp_path / "model.pth", name)
    compare(load(tmp_path / "model.pth"), task, saved, exported.views(task)[:1])


@pytest.mark.long
def test_a_probe_trains_on_the_statistics_of_the_batch(tmp_path):
    task, saved = exported.write(tmp_path / "model.pth", "probe")
    model = load(tmp_path / "model.pth")
    before = model.head.norm.running_mean.clone()
    compare(model, task, saved, exported.views(task, batch=8), training=True)
    assert not torch.equal(model.head.norm.running_mean, before)


@pytest.mark.long
def test_the_released_dinov2_gives_the_tokens_of_transformers(cli, tmp_path, photo):
    import transformers

    folder = fetched(DINOV2)
    cli("export", folder, f"--out={tmp_path / 'dinov2.safetensors'}")
    images = as_input(photo[None, :112, :154])
    with torch.no_grad():
        ours = load(tmp_path / "dinov2.safetensors")(images)
        theirs = transformers.Dinov2Model.from_pretrained(folder)(images).last_hidden_state[:, 1:]
    flax = croco_jax.load(folder).features(photo[:112, :154]).reshape(ours.shape)
    assert max(error(ours, theirs.numpy()), error(ours, flax)) <= 2e-5  # As for RoMa's DINOv2.


def as_input(images):
    return normalize(torch.tensor(images).movedim(-1, 1))


@pytest.mark.parametrize("name", ["croco_tiny_v1", "croco_tiny_v2"])
def test_the_official_completion_and_its_gradients(name, cli, tmp_path):
    oracle, out = oracles.Oracle(name), tmp_path / "model.pth"
    heads = ["--enc_num_heads=3", "--dec_num_heads=4"] if "v1" in name else []
    cli("export", oracles.FOLDER / f"{name}.pth", f"--out={out}", *heads)
    model, first, second = load(out), as_input(oracle["image1"]), as_input(oracle["image2"])
    predicted = model(first, second, torch.tensor(oracles.visible(oracle["mask"])))
    oracle.check("prediction", predicted.detach())
    oracle.check("encoded2", model.encoder(second).detach())

    patches = first.unfold(2, 16, 16).unfold(3, 16, 16).movedim(1, -1).reshape(predicted.shape)
    variance, mean = torch.var_mean(patches, -1, keepdim=True)
    errors = (predicted - (patches - mean) / (variance + 1e-6).sqrt()).square().mean(-1)
    loss = errors[torch.tensor(oracle["mask"], dtype=torch.bool)].mean()
    loss.backward()
    oracle.check("loss", loss.detach())
    keys = names.to_state_dict({k[5:]: k for k in oracle.arrays if k.startswith("grad/")})
    assert len(keys) == 9
    for parameter, key in keys.items():
        oracle.check(key, model.get_parameter(parameter).grad)
    oracle.check(
        "grad_norm", torch.cat([x.grad.ravel() for x in model.parameters()]).double().norm()
    )


@pytest.mark.parametrize(
    "name", ["narrow", *(pytest.param(n, marks=pytest.mark.long) for n in ("stereo", "flow"))]
)
def test_the_official_stereo_and_flow(name, cli, tmp_path):
    oracle, official = (
        oracles.Oracle("croco_stereoflow"),
        oracles.FOLDER / "croco_stereo_narrow.pth",
    )
    if name != "narrow":
        manifest, official = f"croco_{name}_tiny", tmp_path / "official.pth"
        args = argparse.Namespace(
            task=name,
            croco_args=json.loads((oracles.FOLDER / f"{manifest}.json").read_text())["croco_args"],
            criterion="LaplacianLossBounded()",
            tile_conf_mode="conf_expsigmoid_10_5",
        )
        state = {key: torch.tensor(x) for key, x in oracles.state_dict(manifest).items()}
        torch.save({"model": state, "args": args}, official)
    cli("export", official, f"--out={tmp_path / 'model.pth'}")
    views = (as_input(oracle[view][:, :64, :96]) for view in ("image1", "image2"))
    oracle.check(f"{name}/output", load(tmp_path / "model.pth")(*views).detach().movedim(1, -1))


def test_a_new_sine_cosine_table_is_the_official_one():
    theirs = oracles.Oracle("croco_released")["fixed/enc_pos_embed"]
    np.testing.assert_allclose(sine_cosine_table(768, (14, 14)), theirs, atol=2e-6)


def test_the_nearest_rotation_and_its_gradient():
    rng = np.random.default_rng(0)
    half_turns = [np.diag(signs) for signs in ([1, -1, -1], [-1, 1, -1], [-1, -1, 1])]
    matrices = np.concatenate(
        [
            [np.eye(3), *half_turns, np.diag([3, 2, -1]), np.diag([1, 1, 0])],
            Rotation.random(20, 0).as_matrix(),
            rng.normal(size=(100, 3, 3)) * 10 ** rng.uniform(-3, 3, (100, 1, 1)),
        ]
    )
    weights = rng.normal(size=matrices.shape)
    with jax.enable_x64():  # Ours by SVD, exact enough to be the reference.
        expected, pull_back = jax.vjp(procrustes.nearest_rotation, matrices)
        expected, [gradients] = jax.device_get((expected, pull_back(weights)))
    matrices = torch.tensor(matrices, dtype=torch.float32, requires_grad=True)
    with torch.autocast("cpu"):
        rotations = nearest_rotation(matrices)
    rotations.backward(torch.tensor(weights))
    assert error(rotations.detach(), expected) <= TOLERANCE
    assert max(map(error, matrices.grad, gradients)) <= 10 * TOLERANCE  # Some are near-singular.


def test_a_matrix_with_many_nearest_rotations_gets_one_of_them():
    matrices = torch.stack([torch.zeros(3, 3), -torch.eye(3), torch.ones(3, 3)]).requires_grad_()
    rotations = nearest_rotation(matrices)
    rotations[:, 0].sum().backward()
    torch.testing.assert_close(rotations @ rotations.mT, torch.eye(3).expand(3, 3, 3))
    torch.testing.assert_close((rotations * matrices).sum((1, 2)), torch.tensor([0.0, 1, 3]))
    assert matrices.grad.isfinite().all()
