"""Cross-view completion: masking, and the model's options in pre-training."""

import jax
import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.tasks.completion import random_masking
from tests.helpers import SMALL, make_config, random_batch


def test_masking_hides_a_fixed_number_of_patches_and_each_equally_often():
    rng = np.random.default_rng(0)
    visible = np.stack([random_masking(196, 0.9, rng) for _ in range(4000)])
    assert visible.shape == (4000, 20)  # 176.4 masked patches are rounded down.
    assert (np.diff(visible) > 0).all()
    np.testing.assert_allclose(np.bincount(visible.ravel()) / 4000, [20 / 196] * 196, atol=0.02)


@pytest.mark.parametrize("name", ["completion", "relative_improvement"])
def test_drop_path_acts_in_pre_training_and_not_in_its_scores(name):
    values = make_config(overrides=SMALL | {"task.name": name, "model.encoder.depth": 2})
    plain = tasks.build(values, tasks.Compute())
    values["model"]["drop_path"] = 0.5
    task, batch, key = tasks.build(values, tasks.Compute()), random_batch(), jax.random.key(0)
    variables = jax.jit(task.init)(key)

    def both(own):
        return own.loss(variables, batch, key)[0], own.forward(variables, batch)["loss"]

    (trained, scored), (plainly, expected) = jax.jit(lambda: (both(task), both(plain)))()
    assert abs(trained - plainly) > 1e-4 and not task.additive
    np.testing.assert_allclose(scored, expected, rtol=1e-6)


def test_start_matching_acts_in_pre_training():
    values = make_config()
    values["model"]["start_matching"] = True
    params = jax.jit(tasks.build(values, tasks.Compute()).init)(jax.random.key(0))["params"]
    cross = params["decoder"]["block_0"]["cross"]
    np.testing.assert_array_equal(cross["query"]["kernel"], cross["key"]["kernel"])
