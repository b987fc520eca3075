"""The training step, with gradient accumulation: one jitted function for one device or many."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from croco_jax.tasks.task import LOGGED, PROGRESS, Batch, TrainingTask, Variables
from croco_jax.training import sharding


class State(NamedTuple):
    """The training state: the step count, the model's variables and the optimiser's state."""

    step: Array  # Updates made so far.
    variables: Variables
    optimizer: optax.OptState


def initial_state(variables: Variables, optimizer: optax.GradientTransformation) -> State:
    """Returns the state at step 0 for the given model variables and optimiser."""
    return State(jnp.zeros((), jnp.int32), variables, optimizer.init(variables["params"]))


def gradients(
    task: TrainingTask,
    variables: Variables,
    batch: Batch,
    key: Array,
    accumulate: int = 1,
    frozen: Sequence[str] = (),
) -> tuple[Array, Variables, Any]:
    """Computes the loss and its gradient, with gradient accumulation over micro-batches.

    Args:
        task: Defines the loss.
        variables: The model's collections. The gradient is taken with respect to "params".
        batch: The global batch.
        key: A JAX random key, which is split among the micro-batches.
        accumulate: The number of micro-batches. It must divide the batch size.
        frozen: The top-level parts of "params" whose gradient is zero.

    Returns:
        The mean loss, the updated collections other than "params", and the mean gradient. The
        collections include the task's scalars under `LOGGED`.
    """
    params = variables["params"]
    state = {name: tree for name, tree in variables.items() if name != "params"}

    @functools.partial(jax.value_and_grad, has_aux=True)
    def differentiate(params: Any, state: Variables, micro_batch: Batch, key: Array) -> Any:
        params = params | {name: jax.lax.stop_gradient(params[name]) for name in frozen}
        loss, updated = task.loss({**state, "params": params}, micro_batch, key)
        return loss, state | {LOGGED: {}} | updated

    if accumulate == 1:
        (loss, state), grads = differentiate(params, state, batch, key)
        return loss, state, grads

    def add_micro_batch(carry: Any, inputs: Any) -> Any:
        state, total = carry
        (loss, state), grads = differentiate(params, state, *inputs)
        scalars = loss, state.pop(LOGGED)
        return (state, jax.tree.map(lambda a, b: a + b / accumulate, total, grads)), scalars

    # A micro-batch takes every n-th example, not a contiguous block, so that it spans all devices.
    micro_batches = jax.tree.map(
        lambda x: x.reshape(-1, accumulate, *x.shape[1:]).swapaxes(0, 1), batch
    )
    start = (state, optax.tree.zeros_like(params))
    (state, grads), scalars = jax.lax.scan(
        add_micro_batch, start, (micro_batches, jax.random.split(key, accumulate))
    )
    loss, logged = jax.tree.map(jnp.mean, scalars)
    return loss, state | {LOGGED: logged}, grads


def make_step(
    task: TrainingTask,
    optimizer: optax.GradientTransformation,
    mesh: Any,
    seed: int,
    accumulate: int = 1,
    frozen: Sequence[str] = (),
    layout: Any = None,
    steps: int = 1,
) -> Any:
    """Returns the jitted training step, `(state, batch) -> (state, scalars)`.

    The step donates the state that it is given, which must not be used afterwards.

    Args:
        task: Defines the loss.
        optimizer: Turns gradients into updates.
        mesh: The device mesh, over which the batch is split.
        seed: The run's seed. Each step folds its number into it.
        accumulate: The number of micro-batches for gradient accumulation.
        frozen: The top-level parts of the model that get no gradient.
        layout: The shardings of the state. By default it is replicated on every device.
        steps: The run's length, from which the batch's `PROGRESS` is computed.
    """

    def train_step(state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        batch = {**batch, PROGRESS: jnp.full(len(batch["first"]), state.step / steps)}
        with sharding.shard_activations(mesh):
            loss, collections, grads = gradients(
                task, state.variables, batch, key, accumulate, frozen
            )
        params, logged = state.variables["params"], collections.pop(LOGGED)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, params)
        variables = {**collections, "params": optax.apply_updates(params, updates)}
        scalars = {"loss": loss, "gradient_norm": optax.tree.norm(grads), **logged}
        return State(state.step + 1, variables, optimizer_state), scalars

    replicated = sharding.replicated(mesh)
    return jax.jit(
        train_step,
        in_shardings=(layout or replicated, sharding.batch_sharding(mesh)),
        out_shardings=(layout or replicated, replicated),
        donate_argnums=0,
    )
