"""The PyTorch modules of DUSt3R and MASt3R, against Flax's and the official code's outputs."""

import jax
import numpy as np
import pytest
import torch

from croco_jax.torch import load, load_backbone, names, normalize
from croco_jax.weights import dust3r
from tests import oracles
from tests.torch_modules.exported import error
from tests.torch_modules.test_parity import TOLERANCE, channels_first
from tests.weights.pointmaps import HUB, NARROW, write_export, write_official

MODELS = {
    "tiny": {},
    "mast3r": NARROW
    | {"model.head.taps": (0, 2, 1, 2), "model.decoder.normalize_reference": False},
    "dust3r_224": {"model.positions": "cosine", "model.encoder.family": "dinov2"},
}


def views(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [2 * torch.rand(2, 3, *size, generator=generator) - 1 for size in sizes]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    path = tmp_path_factory.mktemp("pointmap") / "model.safetensors"
    write_export(path, "mast3r", NARROW)
    return path


@pytest.mark.long
@pytest.mark.parametrize("recipe", MODELS)
def test_outputs_and_gradients_for_views_of_two_shapes(recipe, tmp_path):
    task, saved = write_export(tmp_path / "model.pth", recipe, MODELS[recipe])
    model, images = load(tmp_path / "model.pth"), views((24, 40), (40, 16))

    @jax.jit
    def differentiate(params):
        arrays = [image.movedim(1, -1).numpy() for image in images]
        outputs, pull_back = jax.vjp(
            lambda params: task.module.apply(saved.variables | {"params": params}, *arrays), params
        )
        rng = np.random.default_rng(1)
        weights = {k: rng.normal(size=x.shape).astype(np.float32) for k, x in outputs.items()}
        return outputs, weights, pull_back(weights)[0]

    expected, weights, gradients = jax.device_get(differentiate(saved.variables["params"]))
    outputs = model(*images)
    assert outputs.keys() == expected.keys()
    sum((outputs[k] * torch.tensor(channels_first(x))).sum() for k, x in weights.items()).backward()
    errors = {k: error(outputs[k].detach(), channels_first(x)) for k, x in expected.items()}
    tensors = dust3r.to_tensor_file(saved._replace(variables={"params": gradients})).tensors
    state = names.to_state_dict(tensors)
    assert state.keys() == dict(model.named_parameters()).keys()
    for name, parameter in model.named_parameters():
        # What a softmax cancels has only rounding errors for a gradient.
        scale = np.abs(state["encoder.embed.weight" if name.endswith("key.bias") else name]).max()
        errors[name] = np.abs(parameter.grad.numpy() - state[name]).max() / scale
    worst = max(errors, key=errors.get)
    print(f"worst: {errors[worst]:.1e} ({worst})")
    assert errors[worst] <= TOLERANCE, worst


def official_point_loss(oracle, outputs):
    """Computes DUSt3R's loss from its definition, for the oracle's ground truth."""
    fx, fy, cx, cy = oracle["truth/intrinsics"]
    rows, columns = np.mgrid[:48, :80]
    rays = np.stack([(columns - cx) / fx, (rows - cy) / fy, np.ones((48, 80))], -1)
    truth = []
    for view in "12":
        motion = np.linalg.inv(oracle["truth/world_from_camera1"])
        motion = motion @ oracle[f"truth/world_from_camera{view}"]
        points = rays * oracle[f"truth/depth{view}"][..., None]
        truth.append(np.einsum("bij,bhwj->bihw", motion[:, :3, :3], points))
        truth[-1] += motion[:, :3, 3, None, None]
    valid = torch.tensor(np.stack([oracle[f"truth/depth{view}"] > 0 for view in "12"]))

    def scaled(points):
        mean = (points.norm(dim=2) * valid).sum((0, 2, 3)) / valid.sum((0, 2, 3))
        return points / mean[:, None, None, None]

    points, confidence = (
        torch.stack([outputs[name], outputs[f"second_{name}"]]) for name in ("points", "confidence")
    )
    errors = (scaled(points) - scaled(torch.tensor(np.stack(truth)).float())).norm(dim=2)
    costs = confidence * errors - 0.2 * confidence.log()
    return sum(cost[known].mean() for cost, known in zip(costs, valid, strict=True))


@pytest.mark.parametrize(
    "name",
    [
        "dust3r_tiny_linear",
        pytest.param("dust3r_tiny_dpt", marks=pytest.mark.long),
        pytest.param("mast3r_tiny", marks=pytest.mark.long),
    ],
)
def test_the_official_outputs_and_gradients(name, cli, tmp_path):
    oracle, out = oracles.Oracle("pointmaps"), tmp_path / "model.safetensors"
    cli("export", write_official(tmp_path / "official.pth", name), f"--out={out}")
    model = load(out)
    first, second, portrait = (
        model.normalize(torch.tensor(oracle[view]).movedim(-1, 1))
        for view in ("image1", "image2", "portrait2")
    )
    with torch.set_grad_enabled(name != "mast3r_tiny"):
        outputs = model(first, second)
    for key, value in outputs.items():
        value = (value.movedim(1, -1) if value.ndim == 4 else value).detach()
        rows, columns = (5, 7) if key.endswith("descriptors") else (3, 3)
        view = 2 if key.startswith("second_") else 1
        oracle.check(f"{name}/{key.removeprefix('second_')}{view}", value[:, ::rows, ::columns])
    if name == "mast3r_tiny":
        assert len(outputs) == 8
        return
    with torch.no_grad():
        points = model(first, portrait)["second_points"].movedim(1, -1)
    oracle.check(f"{name}/portrait/points2", points[:, ::3, ::3])
    loss = official_point_loss(oracle, outputs)
    loss.backward()
    oracle.check(f"{name}/loss", loss.detach())
    prefix = f"{name}/grad/"
    keys = names.to_state_dict({k.removeprefix(prefix): k for k in oracle.arrays if prefix in k})
    assert len(keys) >= 4
    for parameter, key in keys.items():
        oracle.check(key, model.get_parameter(parameter).grad)


def test_an_exported_folder_loads_and_an_official_one_is_to_be_exported(export, cli, tmp_path):
    cli("export", export, f"--out={tmp_path / 'hub'}")
    torch.testing.assert_close(load(tmp_path / "hub").state_dict(), load(export).state_dict())
    with pytest.raises(ValueError, match=r"not an export of croco_jax; `croco-jax export \S+_hub "):
        load(HUB)


def test_it_learns_under_autocast_with_float32_heads(export):
    model, images = load(export, drop_path=0.1).train(), views((16, 24), (16, 24))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    torch.manual_seed(0)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            outputs = model(*images)
        losses.append(sum((x - 0.2).square().mean() for x in outputs.values()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    assert all(not torch.equal(x, x.bfloat16().float()) for x in outputs.values())
    # DistributedDataParallel refuses a parameter that gets no gradient.
    assert all(x.grad is not None for x in model.parameters())


def test_its_backbone_takes_the_images_of_every_other(export):
    model, backbone = load(export), load_backbone(export)
    images = torch.randint(256, (2, 3, 16, 24), dtype=torch.uint8)
    torch.testing.assert_close(model.normalize(images), model.normalize(images / 255))
    expected = model.encoder(model.normalize(images))
    torch.testing.assert_close(backbone.encoder(normalize(images)), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        backbone.decoder.blocks.state_dict(), model.decoder.blocks.state_dict()
    )


@pytest.mark.long
def test_it_compiles_to_one_graph_and_leaves_no_tensor_behind(export):
    model, images = load(export), views((24, 40), (40, 16))
    torch.compiler.reset()
    with torch.no_grad():
        outputs = torch.compile(model, fullgraph=True, backend="eager")(*images)
        torch.testing.assert_close(outputs, model(*images))
    assert all(x.is_meta for x in model.to("meta")(*(x.to("meta") for x in images)).values())
