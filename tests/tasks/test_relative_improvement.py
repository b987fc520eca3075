"""The relative-improvement objective."""

import json

import jax
import numpy as np
import torch

import croco_jax
from croco_jax.tasks import relative_improvement


def test_the_loss_and_its_gradients_are_those_of_the_formula_in_pytorch():
    rng = np.random.default_rng(0)
    values, hidden = (
        rng.random((3, 2, 5, 4), np.float32),
        np.tile([True, False, True, True, False], (2, 1)),
    )
    a, m, c = theirs = [torch.tensor(x, requires_grad=True) for x in values]
    expected = (a + m + ((m - a).detach() - m.detach() * c) ** 2)[torch.tensor(hidden)].mean()
    expected.backward()

    def loss(values):
        return sum(relative_improvement.objective(*values, hidden).values()).mean()

    ours, gradients = jax.value_and_grad(loss)(values)
    np.testing.assert_allclose(ours, expected.item(), rtol=1e-6)
    np.testing.assert_allclose(gradients, [x.grad for x in theirs], atol=1e-7)


def test_it_trains_predicts_a_map_and_exports(cli, train, tmp_path, photo):
    cli(*train(tmp_path / "run", {"task.name": "relative_improvement", "steps": 2}))
    logged = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    terms = [logged[f"loss_{name}"] for name in ("aided", "alone", "map")]
    np.testing.assert_allclose(sum(terms), logged["loss"], rtol=1e-5)
    assert terms[0] != terms[1]

    cli("export", tmp_path / "run", f"--out={tmp_path / 'a.safetensors'}")
    model = croco_jax.load(tmp_path / "a.safetensors")
    one, other = (model.predict(photo[:100], photo[100:200], seed=seed) for seed in (0, 1))
    assert one["covisibility"].shape == (100, 224)
    np.testing.assert_array_equal(one["covisibility"], other["covisibility"])  # No mask is in it.
    assert (
        np.abs(one["covisibility"] - model.predict(photo[:100], photo[:100])["covisibility"]).max()
        > 0
    )
