"""Heads, losses, metrics and optimisers against SciPy and PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.spatial
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from croco_jax import tasks
from croco_jax.geometry.procrustes import nearest_rotation
from croco_jax.losses import dense as losses
from croco_jax.losses.pose import pose_loss
from croco_jax.metrics import dense as metrics
from croco_jax.metrics import pooling
from croco_jax.models import heads
from croco_jax.models.encoder import Encoder
from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from croco_jax.weights import name_tables
from tests.helpers import make_config


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def scipy_rotation(matrix):
    return Rotation.align_vectors(matrix.T, np.eye(3))[0].as_matrix()


def test_procrustes_is_scipys_also_for_reflections(rng):
    matrices = rng.normal(size=(40, 3, 3)).astype(np.float32)
    assert (np.linalg.det(matrices) < 0).any()
    np.testing.assert_allclose(
        nearest_rotation(matrices), [scipy_rotation(m) for m in matrices], atol=2e-5
    )


def test_its_gradient_is_the_slope_of_scipys_also_at_a_rotation(rng):
    weights, steps = rng.normal(size=(3, 3)), 1e-5 * np.eye(9).reshape(9, 3, 3)
    gradient = jax.jit(jax.grad(lambda m: (nearest_rotation(m) * weights).sum()))
    for matrix in (
        np.eye(3),
        Rotation.random(random_state=0).as_matrix(),
        *rng.normal(size=(4, 3, 3)),
    ):
        slopes = [
            ((scipy_rotation(matrix + s) - scipy_rotation(matrix - s)) * weights).sum() / 2e-5
            for s in steps
        ]
        np.testing.assert_allclose(gradient(matrix).ravel(), slopes, rtol=1e-3, atol=1e-4)
    assert np.isfinite(gradient(np.zeros((3, 3)))).all()


def test_pose_loss_is_the_chordal_distance_and_the_weighted_translation(rng):
    a, b, s, t = (
        Rotation.random(5, random_state=1),
        Rotation.random(5, random_state=2),
        *rng.normal(size=(2, 5, 3)),
    )
    ours = pose_loss(np.dstack([a.as_matrix(), s]), np.dstack([b.as_matrix(), t]), 100)
    theirs = (
        8 * np.sin((a.inv() * b).magnitude() / 2) ** 2 + 100 * np.linalg.norm(s - t, axis=1) ** 2
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("name", ["absolute", "squared", "berhu"])
def test_masked_losses_and_their_gradients_are_torchs(rng, name):
    found, truth = rng.normal(size=(2, 3, 5, 6, 1 if name == "berhu" else 2)).astype(np.float32)
    truth[rng.random((3, 5, 6)) < 0.3] = np.nan
    x, known = torch.tensor(found, requires_grad=True), np.isfinite(truth)
    a, b = x[known], torch.tensor(truth[known])
    if name == "berhu":  # It is L1, plus the square's excess over Huber's, over the knee.
        knee = 0.2 * (a - b).abs().max().item()
        theirs = F.l1_loss(a, b) + (F.mse_loss(a, b) / 2 - F.huber_loss(a, b, delta=knee)) / knee
    else:
        theirs = (F.l1_loss if name == "absolute" else F.mse_loss)(a, b)
    theirs.backward()

    def ours(x):
        return pooling.mean(
            pooling.tally(getattr(losses, name)(losses.error(x, truth)), losses.known(truth))
        )

    value, gradient = jax.jit(jax.value_and_grad(ours))(found)
    np.testing.assert_allclose(value, theirs.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, x.grad, rtol=1e-4, atol=1e-7)


def scored(name, raw, batch, changes=None):
    task = tasks.build(make_config(name, changes or {}), tasks.Compute())
    rows = jax.jit(lambda: {"loss": task.losses(raw, batch), **task.scores(raw, batch)})()
    return task.summarize(jax.device_get(rows))


def test_segmentation_scores_are_those_of_a_confusion_matrix(rng):
    logits, labels = (
        rng.normal(size=(3, 8, 9, 6)).astype(np.float32),
        rng.integers(5, size=(3, 8, 9)).astype(np.uint8),
    )
    logits[..., 5] = -9  # Class 5 is only predicted, and class 6 is nowhere.
    ours = scored("segmentation/tiny", logits, {"labels": labels}, {"task.classes": 6})
    truth, found = labels[labels > 0], logits.argmax(-1)[labels > 0] + 1
    ious = [1 - scipy.spatial.distance.jaccard(truth == n, found == n) for n in range(1, 6)]
    loss = F.cross_entropy(
        torch.tensor(logits).movedim(-1, 1), torch.tensor(labels).long() - 1, ignore_index=-1
    )
    theirs = {"miou": np.mean(ious), "pixel_accuracy": np.mean(truth == found), "loss": loss.item()}
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_probe_scores_are_timms(rng):
    from timm.utils import accuracy

    logits, classes = rng.normal(size=(50, 9)).astype(np.float32), rng.integers(9, size=50)
    ours = scored("probe/tiny", logits, {"class": classes}, {"task.classes": 9})
    theirs = accuracy(torch.tensor(logits), torch.tensor(classes), topk=(1, 5))
    np.testing.assert_allclose([ours["top1"], ours["top5"]], np.array(theirs) / 100, rtol=1e-5)


def test_depth_scores_by_hand():
    truth, found = np.array([[[2, 4]], [[np.nan, 1]]]), np.array([[[2.4, 2.6]], [[7, 1.9]]])
    logs = np.log([1.2, 0.65, 1.9])
    assert pooling.pooled(metrics.depth(found, truth)) == pytest.approx(
        {
            "abs_rel": (0.2 + 0.35 + 0.9) / 3,
            "sq_rel": (0.08 + 0.49 + 0.81) / 3,
            "rmse": ((0.16 + 1.96 + 0.81) / 3) ** 0.5,
            "rmse_log": np.linalg.norm(logs) / 3**0.5,
            "delta1": 1 / 3,
            "delta2": 2 / 3,
            "delta3": 1,
        }
    )


def test_flow_scores_by_speed_and_kittis_outliers_by_hand():
    truth = np.array([[[[3, 4], [0, 10], [100, 0], [0, 60], [np.nan, np.nan]]]])
    scores = pooling.pooled(
        metrics.displacement(truth + np.array([[0, 1], [4, 0], [0, 4], [0, 6], [9, 9]]), truth, ())
    )
    wanted = {"epe": 3.75, "epe_of_zero": 43.75, "outliers": 50}
    wanted |= {"epe_speed_0_10": 1, "epe_speed_10_40": 4, "epe_speed_40_up": 5}
    assert {name: scores[name] for name in wanted} == pytest.approx(wanted)


def test_pose_errors_are_those_of_the_composed_camera(rng):
    def poses(seed):
        matrices = np.tile(np.eye(4), (7, 1, 1))
        matrices[:, :3] = np.dstack(
            [Rotation.random(7, random_state=seed).as_matrix(), rng.normal(size=(7, 3))]
        )
        return matrices

    retrieved, query, found = poses(1), poses(2), poses(3)
    ours = scored(
        "pose/tiny", found[:, :3], {"second_from_first": query @ np.linalg.inv(retrieved)}
    )
    placed, true = np.linalg.inv(found @ retrieved), np.linalg.inv(query)
    turns = Rotation.from_matrix(placed[:, :3, :3].mT @ true[:, :3, :3]).magnitude()
    assert ours["median_rotation_deg"] == pytest.approx(np.degrees(np.median(turns)), rel=1e-4)
    assert ours["median_translation_m"] == pytest.approx(
        np.median(np.linalg.norm((placed - true)[:, :3, 3], axis=1)), rel=1e-4
    )


@torch.no_grad()
def test_the_convnext_head_is_timms_blocks_between_a_pixel_shuffle_and_a_resize(rng):
    from timm.models.convnext import ConvNeXtBlock

    tokens, head = rng.normal(size=(2, 3, 4, 10)).astype(np.float32), heads.ConvNextHead(5, 8, 1, 2)
    params = jax.jit(lambda key: head.init(key, [tokens], (24, 32)))(jax.random.key(0))["params"]
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), params)
    state = name_tables.to_torch({"params": {"head": params}}, name_tables.downstream((3, 4)))
    state = {name.removeprefix("head."): torch.tensor(x) for name, x in state.items()}
    block = ConvNeXtBlock(8, ls_init_value=None)
    layers = {"conv_dw": "dwconv", "norm": "norm", "mlp.fc1": "pwconv1", "mlp.fc2": "pwconv2"}
    block.load_state_dict(
        {
            f"{a}.{k}": state[f"blocks.0.{b}.{k}"]
            for a, b in layers.items()
            for k in ("weight", "bias")
        }
    )
    cells = F.linear(torch.tensor(tokens), state["proj_dec.weight"], state["proj_dec.bias"])
    x = F.pixel_shuffle(cells.reshape(2, 3, 4, 4, 8).permute(0, 4, 3, 1, 2).flatten(1, 2), 2)
    x = F.conv2d(block(x), state["final_layer.weight"], state["final_layer.bias"])
    theirs = F.interpolate(x, (24, 32), mode="bilinear").permute(0, 2, 3, 1)
    ours = jax.jit(lambda p: head.apply({"params": p}, [tokens], (24, 32)))(params)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_probe_normalises_by_the_batch_only_in_training(rng):
    tokens, head = rng.normal(3, 2, (6, 2, 2, 4)).astype(np.float32), heads.ProbeHead(4)
    variables = head.init(jax.random.key(0), [tokens], ())
    variables["params"]["probe"]["kernel"] = np.eye(4, dtype=np.float32)
    pooled = torch.tensor(tokens).mean(dim=(1, 2))
    trained, state = head.apply(variables, [tokens], (), mutable=["batch_stats"])
    np.testing.assert_allclose(
        trained, F.batch_norm(pooled, None, None, training=True, eps=1e-6), atol=1e-5
    )
    stats = [torch.tensor(np.array(state["batch_stats"]["norm"][name])) for name in ("mean", "var")]
    np.testing.assert_allclose(stats[0], 0.1 * pooled.mean(0), rtol=1e-5)
    np.testing.assert_allclose(
        head.apply(variables | state, [tokens], ()),
        F.batch_norm(pooled, *stats, eps=1e-6),
        atol=1e-5,
    )


@pytest.mark.parametrize("remat", [False, True])
def test_drop_path_skips_whole_branches_of_later_blocks_and_only_in_training(remat):
    encoder = Encoder(8, 2, 2, drop_path=0.5, patch_size=4, grid=(2, 2), remat=remat)
    images = np.ones((400, 8, 8, 3), np.float32)
    variables = jax.jit(encoder.init)(jax.random.key(0), images[:1])
    layers = jax.jit(lambda rngs: encoder.apply(variables, images, rngs=rngs, method="layers"))

    def outcomes(tokens):
        return np.unique(np.round(tokens.reshape(400, -1), 3), axis=0, return_counts=True)[1]

    first, last = layers({"dropout": jax.random.key(1)})
    assert len(outcomes(first)) == len(outcomes(layers({})[1])) == 1
    np.testing.assert_allclose(outcomes(last), [100] * 4, atol=30)


def optimizer_of(name, changes):
    settings = TrainSettings.of(make_config(name, changes)).optimizer
    return settings, make_optimizer(settings, lambda _: 0.5)


def test_layer_decay_counts_on_through_the_decoder():
    one = {"bias": jnp.ones(1)}
    stack = {"embed": one, "block_0": one, "block_1": one, "norm": one}
    params = {"encoder": stack, "decoder": stack, "head": {"out": one}}
    _, optimizer = optimizer_of("depth/nyu_b16", {"optimizer.layer_decay": 0.5})
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    powers = jax.tree.map(lambda x: round(-np.log2(-x.item() / 0.5)), updates)
    assert [[powers[s][part]["bias"] for part in stack] for s in ("encoder", "decoder")] == [
        [5, 4, 3, 3],
        [3, 2, 1, 1],
    ]
    assert powers["head"]["out"]["bias"] == 0


def test_lars_is_timms(rng):
    from timm.optim import Lars

    params = {"kernel": rng.normal(size=(4, 3)).astype(np.float32), "bias": np.ones(3, np.float32)}
    theirs = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
    groups = [{"params": [theirs["kernel"]], "always_adapt": True}, {"params": [theirs["bias"]]}]
    lars, (_, ours) = (
        Lars(groups, lr=0.5, momentum=0.9, trust_coeff=0.001),
        optimizer_of("probe/imagenet_b16", {}),
    )
    state = ours.init(params)
    for _ in range(4):
        grads = {name: rng.normal(size=x.shape).astype(np.float32) for name, x in params.items()}
        updates, state = ours.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        for name, x in theirs.items():
            x.grad = torch.tensor(grads[name])
        lars.step()
    for name, x in theirs.items():
        np.testing.assert_allclose(params[name], x.detach(), rtol=1e-5)


def test_fine_tuning_warms_up_from_its_initial_rate():
    schedule = make_schedule(optimizer_of("depth/nyu_b16", {})[0], 128, 2000)
    np.testing.assert_allclose(
        [schedule(n) for n in (0, 50, 100, 1050, 2000)], [1e-6, 5.05e-5, 1e-4, 5e-5, 0], atol=1e-10
    )
