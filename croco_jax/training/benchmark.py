"""`croco-jax benchmark`, which times the trainer's own step on this machine."""

import contextlib
import itertools
import math
import time
from collections.abc import Generator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from croco_jax import tasks
from croco_jax.data import pipeline
from croco_jax.tasks.task import Batch
from croco_jax.training import costs, devices, logs, memory, sharding
from croco_jax.training.loop import StepBuilder
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import host

_STEPS = 1_000_000  # The length of the schedule and the input stream. No benchmark gets that far.


def benchmark(settings: TrainSettings, steps: int, with_input: bool, trace: str | None) -> dict:
    """Times the training step, and returns the result of `croco-jax benchmark`.

    Args:
        settings: The config.
        steps: The number of steps to time, after a warm-up.
        with_input: Whether to read `data.path` as training does.
        trace: A folder for a profile of three more steps, or None.
    """
    with (
        memory.explained(memory.TRAINING_REMEDY),
        contextlib.closing(Bench(settings, with_input)) as bench,
    ):
        # With input, the warm-up uses up the batches that were loaded during the first step.
        # Records come a block at a time, so only whole blocks show the wait for them.
        # Likewise, only whole rounds of the task's shapes have the mean cost.
        shapes = len(bench.builder.task.example_makers())
        cycle = math.lcm(settings.data.block_size if with_input else 1, shapes)
        bench.seconds(math.ceil((8 if with_input else 2) / cycle) * cycle)
        seconds = bench.seconds(math.ceil(steps / cycle) * cycle)
        peak_memory = devices.peak_memory()
        if trace:
            logs.start_trace(trace)
            try:
                bench.seconds(3)
            finally:
                jax.profiler.stop_trace()
    low, median, high = np.percentile(seconds, [10, 50, 90]).tolist()
    # A loader that is too slow shows as a few long steps, which a median would hide.
    typical = float(np.mean(seconds)) if with_input or shapes > 1 else median
    rate = settings.data.batch_size / typical
    flops = rate * costs.flops_per_example(settings)
    ceiling = product_flops_per_second(bench.compute.dtype) * jax.device_count()
    return {
        "examples_per_second": rate,
        "tflops": flops / 1e12,
        "ceiling_tflops": ceiling / 1e12,
        "share_of_ceiling": flops / ceiling,
        "step_seconds": {"median": median, "p10": low, "p90": high},
        "compile_seconds": bench.compile_seconds,
        "peak_memory_bytes": peak_memory,
        "batch_size": settings.data.batch_size,
        "batch_shapes": len(bench.builder.all_batch_shapes),
        "dtype": str(bench.compute.dtype),
        "devices": devices.describe(),
        "with_input": with_input,
    }


def describe(result: dict[str, Any]) -> str:
    """Returns a `result` of `benchmark` as text for the user."""
    seconds, shapes = result["step_seconds"], result["batch_shapes"]
    in_turn = f", for {shapes} shapes of batch in turn" if shapes > 1 else ""
    return (
        f"{result['examples_per_second']:,.2f} examples a second, at batch {result['batch_size']} "
        f"in {result['dtype']} on {result['devices']}, "
        f"{'with' if result['with_input'] else 'without'} the input pipeline\n"
        f"  step:      {seconds['median']:.4g} s; 80% took {seconds['p10']:.4g} to "
        f"{seconds['p90']:.4g} s{in_turn}\n"
        f"  products:  {result['tflops']:.3g} TFLOP/s, {result['share_of_ceiling']:.0%} of the "
        f"{result['ceiling_tflops']:.3g} that large matrices reach here\n"
        f"  memory:    {result['peak_memory_bytes'] / 1e9:.2f} GB at its peak\n"
        f"  compiling: {result['compile_seconds']:.1f} s"
    )


class Bench:
    """A compiled training step with its state, ready to be timed.

    Args:
        settings: The config.
        with_input: Whether to read `data.path` as training does, instead of repeating one synthetic
            batch of each shape, which stays on the devices.
    """

    def __init__(self, settings: TrainSettings, with_input: bool = False):
        self.compute = devices.configure_training(settings)
        task = tasks.build(settings.model_dump(), self.compute)
        self.builder = builder = StepBuilder(
            settings, task, sharding.make_mesh(settings.fsdp), _STEPS
        )
        if with_input:
            data = pipeline.Mixture.open(
                settings.data.path, settings.data.opener(task), "data.path"
            )
            self._batches = builder.batches(data, range(_STEPS))
        else:
            self._batches = self._synthetic_batches()
        builder.require_inputs_fit()
        start = time.perf_counter()
        self._step = builder.compile_step()
        self.compile_seconds = time.perf_counter() - start
        self._state = jax.block_until_ready(builder.new_state())
        host.release_memory()

    def _synthetic_batches(self) -> Generator[Batch, None, None]:
        makers = self.builder.task.example_makers()
        yield from itertools.cycle(self._synthetic_batch(maker.blank_example()) for maker in makers)

    def _synthetic_batch(self, blank: pipeline.Example) -> Batch:
        mesh, rng = self.builder.mesh, np.random.default_rng(0)
        rows = len(sharding.local_rows(mesh, self.builder.settings.data.batch_size))
        local_batch = {name: np.stack([array] * rows) for name, array in blank.items()}
        for array in local_batch.values():
            # Images get random pixels, because chips multiply zeros faster.
            if array.dtype == np.uint8 and array.ndim == 4:
                array[:] = rng.integers(256, size=array.shape, dtype=np.uint8)
        return sharding.to_devices(local_batch, mesh)

    def seconds(self, steps: int) -> list[float]:
        """Runs `steps` steps, and returns the seconds from the end of each to that of the next.

        As in training, each step is dispatched while the one before it runs.
        """
        ends, running = [time.perf_counter()], None
        for batch in itertools.chain(itertools.islice(self._batches, steps), [None]):
            previous = running
            if batch:
                self._state, running = self._step(self._state, batch)
            if previous:
                jax.block_until_ready(previous)
                ends.append(time.perf_counter())
        return np.diff(ends).tolist()

    def close(self) -> None:
        """Stops the input pipeline."""
        self._batches.close()


def product_flops_per_second(dtype: Any) -> float:
    """Measures the best FLOP/s that one device reaches on large square matrices of `dtype`."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = jax.random.normal(jax.random.key(0), (side, side), dtype), jax.jit(jnp.dot)
    best = np.inf
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([product(matrix, matrix) for _ in range(4)])
        best = min(best, (time.perf_counter() - start) / 4)
    return 2 * side**3 / best
