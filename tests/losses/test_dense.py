"""Per-pixel losses and their gradients, against PyTorch."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from croco_jax.losses import dense as losses
from croco_jax.metrics import pooling


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", ["absolute", "squared", "berhu"])
def test_dense_losses_and_their_gradients_are_torchs_where_there_is_ground_truth(rng, name):
    predicted, truth = rng.normal(size=(2, 3, 5, 6, 1 if name == "berhu" else 2)).astype(np.float32)
    truth[rng.random((3, 5, 6)) < 0.3] = np.nan
    x, known = torch.tensor(predicted, requires_grad=True), np.isfinite(truth)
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

    value, gradient = jax.jit(jax.value_and_grad(ours))(predicted)
    np.testing.assert_allclose(value, theirs.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, x.grad, rtol=1e-4, atol=1e-7)
