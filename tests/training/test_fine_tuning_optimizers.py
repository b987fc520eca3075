"""The optimisers and the schedule of fine-tuning: layer-wise decay, LARS and warm-up."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from tests.helpers import make_config


@pytest.fixture
def rng():
    return np.random.default_rng(0)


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


def test_layer_decay_is_the_same_for_two_decoders_in_lockstep():
    one = {"bias": jnp.ones(1)}
    blocks = {f"{view}block_{n}": one for view in ("", "second_") for n in range(2)}
    params = {"encoder": {"block_0": one}, "decoder": blocks}
    _, optimizer = optimizer_of("depth/nyu_b16", {"optimizer.layer_decay": 0.5})
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    rates = [-updates["decoder"][name]["bias"].item() for name in blocks]
    assert rates == pytest.approx([0.125, 0.25, 0.125, 0.25], rel=1e-4)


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
