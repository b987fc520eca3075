"""DUSt3R's and MASt3R's outputs, losses and gradients against the official code's."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import croco_jax
from croco_jax import tasks
from croco_jax.geometry import sampling
from croco_jax.losses.pointmap import matching_loss, point_loss
from croco_jax.metrics import pooling
from croco_jax.models.pointmap import normalize
from croco_jax.tasks.descriptors import GlobalDescriptor
from croco_jax.weights import dust3r, name_tables
from croco_jax.weights.tensor_files import TensorFile
from tests import oracles

ORACLE = oracles.Oracle("pointmaps")
FIRST, SECOND, PORTRAIT = (ORACLE[name] for name in ("image1", "image2", "portrait2"))
LINEAR = oracles.FOLDER / "dust3r_tiny_linear.pth"


def load(name):
    constructor = json.loads((oracles.FOLDER / f"{name}.json").read_text())["model"]
    content = TensorFile(oracles.state_dict(name), {"args": {"model": constructor}})
    saved = dust3r.read(Path(name), content, None, {}, None)
    return tasks.build(saved.config, tasks.Compute()).module, saved


def of_both(outputs, name):
    return outputs[name], outputs[f"second_{name}"]


def check_outputs(name, outputs, step, descriptor_steps):
    maps = ["points", "confidence"]
    if "mast3r" in name:
        maps += ["descriptors", "descriptor_confidence"]
    assert len(outputs) == 2 * len(maps)
    for key in maps:
        rows, columns = descriptor_steps if key == "descriptors" else (step, step)
        for view, values in enumerate(of_both(outputs, key), 1):
            ORACLE.check(f"{name}/{key}{view}", values[:, ::rows, ::columns])


def true_points(view):
    """Returns a view's ground truth in the first camera's frame, with NaN where it is unknown."""
    fx, fy, cx, cy = ORACLE["truth/intrinsics"].astype(float)
    depth = ORACLE[f"truth/depth{view}"]
    y, x = np.indices(depth.shape[1:])
    rays = np.stack([(x - cx) / fx, (y - cy) / fy, np.ones(x.shape)], axis=-1)
    points = rays * np.where(depth > 0, depth, np.nan)[..., None]
    first, own = (ORACLE[f"truth/world_from_camera{n}"].astype(float) for n in (1, view))
    pose = np.linalg.inv(first) @ own
    moved = np.einsum("bij,bhwj->bhwi", pose[:, :3, :3], points) + pose[:, None, None, :3, 3]
    return moved.astype(np.float32)


def losses_of(outputs):
    is_mast3r = "descriptors" in outputs
    tallies = point_loss(
        of_both(outputs, "points"),
        of_both(outputs, "confidence"),
        (true_points(1), true_points(2)),
        ORACLE["truth/is_metric"] & is_mast3r,
    )
    points = sum(map(pooling.mean, tallies))
    if not is_mast3r:
        return {"loss": points}
    tally = matching_loss(
        of_both(outputs, "descriptors"),
        of_both(outputs, "descriptor_confidence"),
        (ORACLE["truth/matches1"], ORACLE["truth/matches2"]),
        ORACLE["truth/matches_valid"],
    )
    matching = pooling.mean(tally)
    return {"loss": points + 0.075 * matching, "point_loss": points, "matching_loss": matching}


@pytest.mark.parametrize(
    "name",
    [
        "dust3r_tiny_linear",
        pytest.param("dust3r_tiny_dpt", marks=pytest.mark.release),
        pytest.param("mast3r_tiny", marks=pytest.mark.long),
    ],
)
def test_outputs_losses_and_gradients_of_a_tiny_model(name):
    """The grid of 3x5 patches is odd both ways, so DPT crops its coarsest level."""
    module, saved = load(name)

    def loss(params):
        variables = saved.variables | {"params": params}
        outputs = module.apply(variables, normalize(FIRST), normalize(SECOND))
        losses = losses_of(outputs)
        return losses["loss"], (outputs, losses)

    gradients, (outputs, losses) = jax.jit(jax.grad(loss, has_aux=True))(saved.variables["params"])
    check_outputs(name, outputs, 3, (5, 7))
    for key, value in losses.items():
        ORACLE.check(f"{name}/{key}", value)
    named = name_tables.to_torch({"params": gradients}, dust3r.name_table(saved.config))
    keys = [key for key in ORACLE.arrays if key.startswith(f"{name}/grad/")]
    assert len(keys) == 6
    for key in keys:
        ORACLE.check(key, named[key.removeprefix(f"{name}/grad/")])

    outputs = jax.jit(module.apply)(saved.variables, normalize(FIRST), normalize(PORTRAIT))
    ORACLE.check(f"{name}/portrait/points2", outputs["second_points"][:, ::3, ::3])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "count"), [("dust3r_vitl_512_dpt", 571_171_208), ("mast3r_vitl_512", 688_638_856)]
)
def test_outputs_of_a_released_architecture(name, count):
    module, saved = load(name)
    assert sum(array.size for array in jax.tree.leaves(saved.variables)) == count
    images = (normalize(ORACLE[f"released/image{view}"]) for view in (1, 2))
    check_outputs(name, jax.jit(module.apply)(saved.variables, *images), 5, (11, 13))


@pytest.mark.long
def test_features_and_retrieval_normalise_images_as_the_network_does():
    model = croco_jax.load(LINEAR)
    assert model.view_count == 2

    @jax.jit
    def tokens(first, second):
        network = model.module.bind(model.variables)
        encoded = [network.encode(normalize(x)).reshape(len(x), -1, 48) for x in (first, second)]
        grids = [(x.shape[1] // 16, x.shape[2] // 16) for x in (first, second)]
        return encoded[0], network.decoder(encoded[0], grids[0], encoded[1], grids[1])[0][-1]

    photo = sampling.resize(FIRST[0], (192, 256))  # The size at which retrieval encodes.
    features = model.features(photo, [1, -1], reference=PORTRAIT[0])
    expected = [np.asarray(x[0]) for x in tokens(photo[None], PORTRAIT[:1])]
    for ours, theirs in zip(features, expected, strict=True):
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, atol=1e-4)
    [descriptor], mean = GlobalDescriptor(str(LINEAR))(lambda x: x, [photo]), expected[0].mean(0)
    np.testing.assert_allclose(descriptor, mean / np.linalg.norm(mean), atol=1e-5)
