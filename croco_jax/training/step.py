"""The training step: one jitted function for one device or many."""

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
    step: Array  # Updates made so far.
    variables: Variables
    optimizer: optax.OptState


def initial_state(variables: Variables, optimizer: optax.GradientTransformation) -> State:
    return State(jnp.zeros((), jnp.int32), variables, optimizer.init(variables["params"]))


def gradients(
    task: TrainingTask,
    variables: Variables,
    batch: Batch,
    key: Array,
    accumulate: int = 1,
    frozen: Sequence[str] = (),
) -> tuple[Array, Variables, Any]:
    """The loss, the task's new state and the gradient, taken in `accumulate` pieces.

    The state has the task's scalars under `LOGGED`.
    """
    params = variables["params"]
    state = {name: tree for name, tree in variables.items() if name != "params"}

    @functools.partial(jax.value_and_grad, has_aux=True)
    def differentiate(params: Any, state: Variables, piece: Batch, key: Array) -> Any:
        params = params | {name: jax.lax.stop_gradient(params[name]) for name in frozen}
        loss, updated = task.loss({**state, "params": params}, piece, key)
        return loss, state | {LOGGED: {}} | updated

    if accumulate == 1:
        (loss, state), grads = differentiate(params, state, batch, key)
        return loss, state, grads

    def add_piece(carry: Any, inputs: Any) -> Any:
        state, total = carry
        (loss, state), grads = differentiate(params, state, *inputs)
        scalars = loss, state.pop(LOGGED)
        return (state, jax.tree.map(lambda a, b: a + b / accumulate, total, grads)), scalars

    # A piece is every n-th example, not a run of them, so that it spans all devices.
    pieces = jax.tree.map(lambda x: x.reshape(-1, accumulate, *x.shape[1:]).swapaxes(0, 1), batch)
    start = (state, optax.tree.zeros_like(params))
    (state, grads), scalars = jax.lax.scan(
        add_piece, start, (pieces, jax.random.split(key, accumulate))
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
    """A jitted `(state, batch) -> (state, scalars)` that reuses the memory of the given state.

    `layout` holds the state's shardings. By default, every device has all of it. `steps` is the
    run's length.
    """

    def train_step(state: State, batch: Batch) -> tuple[State, dict[str, Array]]:
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        batch = {**batch, PROGRESS: jnp.full(len(batch["first"]), state.step / steps)}
        with sharding.shard_activations(mesh):
            loss, collections, grads = gradients(
                task, state.variables, batch, key, accumulate, frozen
            )
        params, logged = state.variables["params"], collections.pop(LOGGED)
        updates, moments = optimizer.update(grads, state.optimizer, params)
        variables = {**collections, "params": optax.apply_updates(params, updates)}
        scalars = {"loss": loss, "gradient_norm": optax.tree.norm(grads), **logged}
        return State(state.step + 1, variables, moments), scalars

    everywhere = sharding.replicated(mesh)
    return jax.jit(
        train_step,
        in_shardings=(layout or everywhere, sharding.batch_sharding(mesh)),
        out_shardings=(layout or everywhere, everywhere),
        donate_argnums=0,
    )
