"""What a config means for a mesh: the state, the batches and the step."""

import functools
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from croco_jax import host
from croco_jax.data import pipeline
from croco_jax.tasks.task import Batch, Task
from croco_jax.training import costs, devices, sharding
from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from croco_jax.training.step import State, initial_state, make_step

_MOST_KEPT = 2**30  # Bytes. More would add too much to the peak, which is during a save.


class Recipe:
    """`mesh` may be abstract, for a step that is only lowered."""

    def __init__(self, settings: TrainSettings, task: Task, mesh: Any, total_steps: int):
        settings.check_batch(mesh.size)
        self.settings, self.task, self.mesh = settings, task, mesh
        self.total_steps = total_steps
        self.schedule = make_schedule(settings.optimizer, settings.data.batch_size, total_steps)
        self.optimizer = make_optimizer(settings.optimizer, self.schedule, settings.frozen)

    def _initialize(self, key: jax.Array) -> State:
        return initial_state(self.task.init(key), self.optimizer)

    @functools.cached_property
    def state_shapes(self) -> State:
        """With their shardings."""
        return sharding.with_layout(jax.eval_shape(self._initialize, jax.random.key(0)), self.mesh)

    @property
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        size, split = self.settings.data.batch_size, sharding.by_example(self.mesh)
        return {
            name: jax.ShapeDtypeStruct((size, *array.shape), array.dtype, sharding=split)
            for name, array in self.task.blank_example().items()
        }

    @property
    def parameters(self) -> int:
        return sum(array.size for array in jax.tree.leaves(self.state_shapes.variables["params"]))

    def new_state(self) -> State:
        initialize = jax.jit(self._initialize, out_shardings=sharding.layout_of(self.state_shapes))
        return initialize(jax.random.key(self.settings.seed))

    def state_at(self, step: int, variables: Any, optimizer: Any) -> State:
        state = State(np.asarray(step, np.int32), variables, optimizer)  # type: ignore[arg-type]
        return sharding.place(state, sharding.layout_of(self.state_shapes))

    def batches(self, mixture: pipeline.Mixture, steps: range) -> Generator[Batch, None, None]:
        """On the devices. Close it to stop its threads and workers."""
        data, seed, task = self.settings.data, self.settings.seed, self.task
        stream = pipeline.Stream(
            mixture, task.training_example, data.batch_size, seed, steps, data.block_size
        )
        rows = sharding.own_rows(self.mesh, data.batch_size)
        workers = devices.loader_workers(data.workers)
        return sharding.send_ahead(stream.batches(task.blank_example(), rows, workers), self.mesh)

    def make_step(self) -> Any:
        settings, layout = self.settings, sharding.layout_of(self.state_shapes)
        options = settings.seed, settings.optimizer.accumulate, settings.frozen
        return make_step(self.task, self.optimizer, self.mesh, *options, layout, self.total_steps)

    def lower_step(self) -> Any:
        return self.make_step().lower(self.state_shapes, self.batch_shapes)

    def compile_step(self) -> Any:
        """Compiles the step to be run in this process."""
        compiled = self.lower_step().compile()
        host.release_memory()  # For ViT-B, the compiler leaves most of a gigabyte.
        if jax.default_backend() == "cpu" and costs.memory(compiled)["working"] < _MOST_KEPT:
            host.keep_memory()  # XLA frees a step's working memory after each.
        return compiled
