"""The training step."""

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from croco_jax.training import sharding, step
from tests.helpers import make_task, random_batch

KEY = jax.random.key(0)


def test_the_step_donates_its_state():
    task, optimizer, mesh = make_task(), optax.adamw(1e-3), sharding.make_mesh()
    state = step.initial_state(jax.jit(task.init)(KEY), optimizer)
    state = jax.device_put(state, sharding.replicated(mesh))
    batch = jax.device_put(random_batch(), sharding.batch_sharding(mesh))
    with jax.transfer_guard("disallow"):
        step.make_step(task, optimizer, mesh, 0)(state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("micro_batches", [2, 8])
def test_gradient_accumulation_gives_the_gradient_of_the_whole_batch(micro_batches):
    task, batch = make_task(), random_batch()
    variables = jax.jit(task.init)(KEY)

    def whole(params):
        return task.loss(variables | {"params": params}, batch, KEY)[0]

    expected = jax.jit(jax.value_and_grad(whole))(variables["params"])
    gradients = jax.jit(step.gradients, static_argnums=(0, 4))
    loss, _, grads = gradients(task, variables, batch, KEY, micro_batches)
    np.testing.assert_allclose(ravel_pytree((loss, grads))[0], ravel_pytree(expected)[0], atol=1e-5)
