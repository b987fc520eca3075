"""What a config means for a mesh: the state, the batches and the step.

The training loop, the same for every task and any number of hosts.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from croco_jax.data import pipeline
from croco_jax.errors import DivergedError, StoppedError
from croco_jax.tasks.task import Batch, TrainingTask, Variables
from croco_jax.training import (
    costs,
    devices,
    distributed,
    evaluation,
    logs,
    run,
    sharding,
    warm_start,
)
from croco_jax.training.distributed import STEPS_AHEAD, StopRequest, Watchdog
from croco_jax.training.evaluation import Evaluator, Visualizer
from croco_jax.training.logs import Profiler, SpeedMeter
from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from croco_jax.training.step import State, initial_state, make_step
from croco_jax.utils import files, host, messages, output_folder
from croco_jax.weights import checkpoints

_log = logging.getLogger(__name__)

_MOST_KEPT = 2**30  # Bytes. More would add too much to the peak, which is during a save.


class Recipe:
    """`mesh` may be abstract, for a step that is only lowered."""

    def __init__(self, settings: TrainSettings, task: TrainingTask, mesh: Any, total_steps: int):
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
        size, split = self.settings.data.batch_size, sharding.batch_sharding(self.mesh)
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
        rows = sharding.local_rows(self.mesh, data.batch_size)
        workers = devices.loader_workers(data.workers)
        return sharding.prefetch_to_device(
            stream.batches(task.blank_example(), rows, workers), self.mesh
        )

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


def train(settings: TrainSettings, workdir: Path) -> dict[str, Any]:
    """Trains, or continues to, and returns the last line of the metrics."""
    distributed.join()  # It has a time limit of its own.
    with Watchdog(settings.hang_timeout) as watchdog:  # Starting a device can hang too.
        return _Trainer(settings, workdir, watchdog).run()


class _Trainer:
    """Building one checks the config and the data; nothing is written before `run`."""

    _saver: checkpoints.Checkpoints
    _logs: logs.Logs | None = None  # Only the leading host has them.

    def __init__(self, settings: TrainSettings, workdir: Path, watchdog: Watchdog):
        self.settings, self.workdir, data = settings, workdir, settings.data
        self._began = time.perf_counter()
        self.compute = devices.configure_training(settings)
        if not (settings.hang_timeout or host.in_cluster()) and jax.default_backend() == "cpu":
            watchdog.stop()  # There, one step of a large model can take hours.
        self.mesh = mesh = sharding.make_mesh(settings.fsdp)
        watchdog.feed(extra_seconds=3600 if settings.init_from else 0)  # It may be downloaded.
        self.inputs = given = run.RunSetup(settings, workdir, self.compute)
        watchdog.feed()
        self.recipe = Recipe(settings, given.task, mesh, given.total_steps)
        piece = data.batch_size // settings.optimizer.accumulate
        self.evaluator = Evaluator(given.task, mesh, piece, data.validation_examples)
        self.sampler = Visualizer(given.task, (given.validation or given.data).datasets, mesh)
        self._stop, self._watchdog = StopRequest(mesh), watchdog

    def run(self) -> dict[str, Any]:
        total = self.inputs.total_steps
        with self._stop, contextlib.ExitStack() as stack:
            if distributed.is_main_process():
                stack.enter_context(output_folder.held(self.workdir, run.MARKER, run.OUTPUTS))
            distributed.wait_for_all("lock")
            stored = self.inputs.stored()
            step, self._last, self._best = stored["step"], stored["scalars"], stored["best"]
            self._began -= self._last.get("wall_seconds", 0)  # It counts on after a resume.
            distributed.require_same(
                [self.inputs.about, step], "the hosts differ in their config, data or checkpoints"
            )
            if step < total:
                step = self._loop(self._prepare(step, stack), step)
            else:
                _log.info(f"{self.workdir} has finished its {step} steps")
        if step < total:
            raise StoppedError(
                f"stopped by SIGTERM, and saved step {step}; run it again to continue"
            )
        result = {
            "step": total,
            **self._last,
            "picture": str(logs.sample_path(self.workdir, total)),
        }
        if validation := self.inputs.validation:
            result["split"] = evaluation.split_names(validation.datasets)
            result["trained_on"] = self.inputs.validation_seen
        else:  # What an earlier release scored on training data.
            result = {k: v for k, v in result.items() if not k.startswith("validation/")}
        has_best = self._best and self.inputs.chooses_best
        return result | ({"best_step": self._best["step"]} if has_best else {})

    def _prepare(self, start: int, stack: contextlib.ExitStack) -> State:
        """Opens the run's checkpoints and logs, and gives the state at `start`."""
        state = None if start else self._new_state()
        if distributed.is_main_process():
            (self.workdir / run.MARKER).touch()
            files.write_json(self.workdir / run.CONFIG, self.inputs.config)
            run.record_environment(self.workdir, start, str(self.compute.dtype))
        distributed.wait_for_all("marker")
        distributed.require_same(
            (self.workdir / run.MARKER).exists(),
            f"{self.workdir}: is not one folder for all hosts; use gs:// or a shared file system",
        )
        keep = self.settings.keep
        self._saver = checkpoints.Checkpoints(self.workdir, keep.last, keep.every)
        stack.callback(self._saver.close)
        if state is None:
            _, *shapes = self.recipe.state_shapes
            state = self.recipe.state_at(start, *self._saver.restore(start, *shapes))
        if distributed.is_main_process():
            self._logs = stack.enter_context(contextlib.closing(logs.Logs(self.workdir, start)))
        self._announce(start)
        return state

    def _new_state(self) -> State:
        state, given = self.recipe.new_state(), self.inputs
        variables = warm_start.warm_start(
            given.origin, state.variables, given.config, self.settings.frozen
        )
        given.origin = None  # Frees its copy of the weights.
        return self.recipe.state_at(0, variables, state.optimizer)

    def _announce(self, start: int) -> None:
        total, examples = self.inputs.total_steps, self.inputs.data.size
        hosts, group = jax.process_count(), self.mesh.shape["fsdp"]
        _log.info(
            f"{f'Resuming at step {start:,}' if start else 'Training'}: "
            f"{self.recipe.parameters:,} parameters, {total:,} steps "
            f"({total * self.settings.data.batch_size / examples:.3g} epochs of {examples:,} "
            f"examples), {self.compute.dtype} on {devices.describe()}"
            + f" in {hosts} hosts" * (hosts > 1)
            + f", weights split {group} ways" * (group > 1)
        )

    def _loop(self, state: State, start: int) -> int:
        """Returns the step that it has reached and saved."""
        settings, total = self.settings, self.inputs.total_steps
        intervals = settings.log_every, settings.eval_every, settings.checkpoint_every
        self._watchdog.feed()
        train_step = self.recipe.compile_step()
        self._watchdog.feed()
        unread: list[dict[str, jax.Array]] = []  # Left on the device until something is due.
        meter = SpeedMeter(
            TrainSettings.of(self.inputs.config),
            str(self.compute.dtype),
            self.inputs.data.in_bucket,
        )
        profiler = Profiler(range(0), self.workdir)
        if self._logs:
            profiler = Profiler(settings.profiled, self._logs.profile_folder)
            if settings.profiled and settings.profiled[-1] <= start:
                _log.info(f"profile_steps={settings.profile_steps}: these steps are already done")
        with (
            contextlib.closing(meter),
            contextlib.closing(profiler),
            contextlib.closing(
                self.recipe.batches(self.inputs.data, range(start, total))
            ) as batches,
            messages.progress_bar("train", "step", total=total, initial=start) as bar,
        ):
            for step, batch in enumerate(meter.timed(batches), start + 1):
                with profiler.step(step, state):
                    state, scalars = train_step(state, batch)
                meter.count_step(scalars)
                unread.append(scalars)
                if len(unread) > STEPS_AHEAD:
                    jax.block_until_ready(unread[-1 - STEPS_AHEAD])
                self._watchdog.feed()
                bar.update()
                stopping = self._stop.agreed()
                logged, evaluated, saved = (step % n == 0 or step == total for n in intervals)
                if not (logged or evaluated or saved or stopping):
                    continue

                values = self._read(unread, step) | meter.read()
                values["wall_seconds"] = round(time.perf_counter() - self._began, 2)
                self._report(state, step, values, logged, evaluated, saved or stopping)
                bar.set_postfix_str(f"loss {values['loss']:.4f}", refresh=False)
                if stopping:
                    break
                unread = []
                meter.restart()
        return step

    def _report(
        self,
        state: State,
        step: int,
        values: dict[str, float],
        logged: bool,
        evaluated: bool,
        saved: bool,
    ) -> None:
        self._saver.check()
        if evaluated or saved:
            # The last update may have ruined the weights; no loss has shown that yet.
            outputs = self.sampler.outputs(state.variables)
            self._require_finite(outputs, step)
        self._last = values = values | (self._validate(state.variables, step) if evaluated else {})
        if self._logs and evaluated:
            self._logs.picture(step, self.sampler.picture(outputs))
        if self._logs and (logged or evaluated):
            self._logs.scalars(step, values)
        score = values.get("validation/loss") if self.inputs.chooses_best else None
        if score is not None and (self._best is None or score < self._best["loss"]):
            self._best, saved = {"step": step, "loss": score}, True
        if saved:
            if self._logs:
                self._logs.flush()  # A resumed run will not log these steps again.
            about = self.inputs.about | {"scalars": values, "best": self._best}
            self._saver.save(step, state.variables, state.optimizer, about, score)
        self._watchdog.feed()

    def _validate(self, variables: Variables, step: int) -> dict[str, float]:
        data = self.inputs.validation
        scores = self.evaluator(variables, data.datasets, self._watchdog.feed) if data else {}
        scores = {f"validation/{name}": value for name, value in scores.items()}
        self._require_finite(scores, step)
        return scores

    def _read(self, unread: list[dict[str, jax.Array]], step: int) -> dict[str, float]:
        """Checks the scalars of the steps up to `step`, and returns the last."""
        history = jax.device_get(unread)
        for number, scalars in enumerate(history, step - len(history) + 1):
            self._require_finite(scalars, number)
        values = {name: float(value) for name, value in history[-1].items()}
        return values | {"learning_rate": float(self.recipe.schedule(step - 1))}

    def _require_finite(self, values: dict[str, Any], step: int) -> None:
        if bad := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise DivergedError(
                f"non-finite {' and '.join(bad)} at step {step}. The run has stopped, and the "
                f"checkpoints in {self.workdir} are from before. Try a lower "
                "optimizer.learning_rate, in a new --workdir."
            )
