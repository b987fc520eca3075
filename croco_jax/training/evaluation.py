"""Scoring and picturing a model on fixed examples."""

import collections
import contextlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from croco_jax import host
from croco_jax.data import pipeline
from croco_jax.formats.images import Image
from croco_jax.tasks.task import Batch, Task, Variables
from croco_jax.training import devices

_PICTURED = 8


def _whole_shares(batch_size: int, mesh: Mesh) -> int:
    return math.ceil(batch_size / mesh.size) * mesh.size


class Evaluator:
    """Counts every example once, whatever the batch size and the number of devices."""

    def __init__(
        self,
        task: Task,
        datasets: Sequence[pipeline.Dataset],
        mesh: Mesh,
        batch_size: int,
        limit: int | None = None,
    ):
        def totals(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
            return {
                name: jnp.stack(sum_and_count).sum(axis=1, where=batch["real"])
                for name, sum_and_count in task.metrics(variables, batch).items()
            }

        self._mesh, self._totals = mesh, jax.jit(totals)
        self._batches, self._count = pipeline.evaluation_batches(
            datasets, task.evaluation_example, _whole_shares(batch_size, mesh), limit
        )

    def __call__(self, variables: Variables) -> dict[str, float]:
        """Each metric's mean. One that counted nothing is left out."""
        with contextlib.closing(devices.send_ahead(self._batches, self._mesh)) as batches:
            bar = host.progress_bar(
                "evaluate", "batch", iterable=batches, total=self._count, leave=False, delay=3
            )
            results = jax.device_get([self._totals(variables, batch) for batch in bar])
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        for result in results:
            for name, sum_and_count in result.items():
                totals[name] += sum_and_count
        return {name: float(total / count) for name, (total, count) in totals.items() if count}


class Sampler:
    """Predicts the same few examples each time, so that sheets can be compared."""

    def __init__(self, task: Task, datasets: Sequence[pipeline.Dataset], mesh: Mesh):
        batches, _ = pipeline.evaluation_batches(
            datasets, task.evaluation_example, _whole_shares(_PICTURED, mesh), _PICTURED
        )
        [self._batch] = batches
        self._task, self._predict = task, jax.jit(task.predict)
        self._on_devices = jax.device_put(self._batch, devices.by_example(mesh))

    def outputs(self, variables: Variables) -> pipeline.Example:
        return jax.device_get(self._predict(variables, self._on_devices))

    def picture(self, outputs: pipeline.Example) -> Image:
        real = self._batch["real"]
        return self._task.picture(*jax.tree.map(lambda x: x[real], (self._batch, outputs)))
