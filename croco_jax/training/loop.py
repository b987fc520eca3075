"""The training loop, which is the same for every task and any number of hosts.

`train` runs it. `RunSetup` (run.py) opens the data and checks the config, `StepBuilder` makes the
state, the batches and the compiled step (step.py), and `_Trainer` logs, validates and saves.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from croco_jax.data import pipeline
from croco_jax.errors import DivergedError, StoppedError
from croco_jax.formats import images
from croco_jax.tasks.task import Batch, TrainingTask, Variables
from croco_jax.training import (
    compilation_cache,
    costs,
    devices,
    distributed,
    evaluation,
    logs,
    memory,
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
from croco_jax.utils import files, host, messages
from croco_jax.weights import checkpoints

BatchShapes = dict[str, jax.ShapeDtypeStruct]

_log = logging.getLogger(__name__)

# On a CPU, a step's working memory up to this size is kept for the next step. More would add too
# much to the peak, which is during a save.
_MAX_KEPT_BYTES = 2**30
_RECOVERY_SECONDS = 1800  # Setting a checkpoint aside in a bucket copies gigabytes.


def train(settings: TrainSettings, workdir: Path) -> dict[str, Any]:
    """Starts or resumes a run, and trains it to its last step.

    Args:
        settings: The config.
        workdir: The run's folder, local or in a bucket.

    Returns:
        The last line of the metrics, with the path of the last sample image and, if the run has
        validation data, its split and the best step.

    Raises:
        DivergedError: If the loss, the gradient or an output is not finite.
        StoppedError: If SIGTERM has stopped the run, after a checkpoint was saved.
    """
    distributed.join()  # It has a time limit of its own.
    # Starting a device can hang too.
    with Watchdog(settings.hang_timeout) as watchdog, memory.explained(memory.TRAINING_REMEDY):
        return _Trainer(settings, workdir, watchdog).run()


class _Trainer:
    """One attempt at a run. Building it checks the config and the data, and writes nothing."""

    _saver: checkpoints.Checkpoints
    _logs: logs.Logs | None = None  # Only the main process has them.

    def __init__(self, settings: TrainSettings, workdir: Path, watchdog: Watchdog):
        self.settings, self.workdir, data = settings, workdir, settings.data
        self._start_time = time.perf_counter()
        self.compute = devices.configure_training(settings)
        if not (settings.hang_timeout or host.in_cluster()) and jax.default_backend() == "cpu":
            watchdog.stop()  # There, one step of a large model can take hours.
        self.mesh = mesh = sharding.make_mesh(settings.fsdp)
        watchdog.feed(extra_seconds=3600 if settings.init_from else 0)  # It may be downloaded.
        self.setup = setup = run.RunSetup(settings, workdir, self.compute)
        watchdog.feed()
        self.builder = StepBuilder(settings, setup.task, mesh, setup.total_steps)
        self.builder.require_inputs_fit()
        micro_batch_size = data.batch_size // settings.optimizer.accumulate
        self.evaluator = Evaluator(
            setup.task, mesh, micro_batch_size, data.validation_examples, strict=False
        )
        self.visualizer = Visualizer(setup.task, (setup.validation or setup.data).datasets, mesh)
        self._stop, self._watchdog = StopRequest(mesh), watchdog

    def run(self) -> dict[str, Any]:
        """Locks the run's folder, trains the remaining steps, and returns the result."""
        total = self.setup.total_steps
        with self._stop, contextlib.ExitStack() as stack:
            if distributed.is_main_process():
                stack.enter_context(self.setup.locked())
            distributed.wait_for_all("lock")
            compilation_cache.share(self.workdir)
            stored = self._recover()
            step, self._last_scalars = stored["step"], stored["scalars"]
            # The wall time goes on counting after a resume.
            self._start_time -= self._last_scalars.get("wall_seconds", 0)
            distributed.require_same(
                [self.setup.metadata, step], "the hosts differ in their config, data or checkpoints"
            )
            if step < total:
                step = self._loop(self._open_run(step, stack), step)
            else:
                _log.info(f"{self.workdir} has finished its {step} steps")
                self._mend_finished_run(stored)
        if step < total:
            raise StoppedError(
                f"stopped by SIGTERM, and saved step {step}; run it again to continue"
            )
        result = {
            "step": total,
            **self._last_scalars,
            "picture": str(logs.sample_path(self.workdir, total)),
        }
        if validation := self.setup.validation:
            result["split"] = evaluation.split_names(validation.datasets)
            result["trained_on"] = self.setup.validation_seen
        else:  # Release 0.4.0 may have logged validation scores from the training data.
            result = {k: v for k, v in result.items() if not k.startswith("validation/")}
        if self.setup.chooses_best and (best := checkpoints.best_checkpoint(self.workdir)):
            result["best_step"] = best["step"]
        return result

    def _recover(self) -> dict[str, Any]:
        """Sets damaged checkpoints aside, and returns the metadata from which all hosts resume."""
        self._watchdog.feed(extra_seconds=_RECOVERY_SECONDS)
        if distributed.is_main_process():
            self.setup.recover()
        else:
            self.setup.latest()  # It refuses another run's command as the main process does.
        distributed.wait_for_all("recovery")
        stored = self.setup.latest()
        if self.setup.resumes and not stored["step"]:  # It needs `init_from` after all.
            self.setup = run.RunSetup(self.settings, self.workdir, self.compute)
        if distributed.is_main_process():
            logs.warn_of_damage(self.workdir, stored)
        self._watchdog.feed()
        return stored

    def _mend_finished_run(self, stored: dict[str, Any]) -> None:
        """Writes the config and the last sample image again if they are damaged or missing."""
        lacks_sample = logs.lacks_sample(self.workdir, stored)
        distributed.wait_for_all("mend")  # All hosts must have looked before the first writes.
        if distributed.is_main_process():
            run.mend_records(self.workdir, stored["config"])
        if lacks_sample:
            outputs = self.visualizer.outputs(self._restore(stored["step"]).variables)
            if distributed.is_main_process():
                path = logs.sample_path(self.workdir, stored["step"])
                files.write_atomically(path, images.encode_png(self.visualizer.visualize(outputs)))
                _log.warning(f"{path}: was damaged or missing, and is written again")

    def _restore(self, step: int) -> State:
        _, *shapes = self.builder.state_shapes
        folder = checkpoints.step_folder(self.workdir, step)
        return self.builder.state_at(step, *checkpoints.restore(folder, *shapes))

    def _open_run(self, start: int, stack: contextlib.ExitStack) -> State:
        """Opens the run's checkpoints and logs, and returns the state at step `start`."""
        state = None if start else self._new_state()
        if distributed.is_main_process():
            (self.workdir / run.MARKER).touch()
            files.write_json(self.workdir / run.CONFIG, self.setup.config)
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
            state = self._restore(start)
        if distributed.is_main_process():
            self._logs = stack.enter_context(contextlib.closing(logs.Logs(self.workdir, start)))
        self._log_start(start)
        return state

    def _new_state(self) -> State:
        """Returns the state at step 0, after any warm start."""
        state, setup = self.builder.new_state(), self.setup
        variables = warm_start.warm_start(
            setup.pretrained, state.variables, setup.config, self.settings.frozen
        )
        setup.pretrained = None  # Frees its copy of the weights.
        return self.builder.state_at(0, variables, state.optimizer)

    def _log_start(self, start: int) -> None:
        total, examples = self.setup.total_steps, self.setup.data.size
        hosts, group = jax.process_count(), self.mesh.shape["fsdp"]
        action = f"Resuming at step {start:,}" if start else "Training"
        message = (
            f"{action}: {self.builder.parameters:,} parameters, {total:,} steps "
            f"({total * self.settings.data.batch_size / examples:.3g} epochs of {examples:,} "
            f"examples), {self.compute.dtype} on {devices.describe()}"
        )
        if hosts > 1:
            message += f" in {hosts} hosts"
        if group > 1:
            message += f", weights split {group} ways"
        _log.info(message)

    def _loop(self, state: State, start: int) -> int:
        """Trains from step `start`, and returns the step that it has reached and saved."""
        settings, total = self.settings, self.setup.total_steps
        intervals = settings.log_every, settings.eval_every, settings.checkpoint_every
        self._watchdog.feed()
        train_step = self.builder.compile_step(self._watchdog.feed)
        unread: list[dict[str, jax.Array]] = []  # Scalars stay on the device until they are due.
        meter = SpeedMeter(
            TrainSettings.of(self.setup.config), str(self.compute.dtype), self.setup.data.in_bucket
        )
        profiler = Profiler(range(0), self.workdir)
        if self._logs:
            profiler = Profiler(settings.profiled, self._logs.profile_folder)
            if settings.profiled and settings.profiled[-1] <= start:
                _log.info(f"profile_steps={settings.profile_steps}: these steps are already done")
        steps = range(start, total)
        with (
            contextlib.closing(meter),
            contextlib.closing(profiler),
            contextlib.closing(self.builder.batches(self.setup.data, steps)) as batches,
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
                saved = saved or step % (settings.keep.every or total) == 0
                if not (logged or evaluated or saved or stopping):
                    continue

                values = self._read_scalars(unread, step) | meter.read()
                values["wall_seconds"] = round(time.perf_counter() - self._start_time, 2)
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
        """Does the logging, validation and saving that are due after `step`."""
        self._saver.check()
        if evaluated or saved:
            # A checkpoint is saved only if the model's outputs are finite, since no loss has yet
            # been computed after the last update.
            outputs = self.visualizer.outputs(state.variables)
            self._require_finite(outputs, step)
        if evaluated:
            values = values | self._validate(state.variables, step)
        self._last_scalars = values
        if self._logs and evaluated:
            self._logs.sample_image(step, self.visualizer.visualize(outputs))
        if self._logs and (logged or evaluated):
            self._logs.scalars(step, values)
        score = values.get("validation/loss") if self.setup.chooses_best else None
        if saved or self._saver.improves(score):
            metadata = self.setup.metadata | {"scalars": values}
            if self._logs:  # Orbax writes the metadata of the same host.
                self._logs.flush()  # A resumed run will not log these steps again.
                metadata["logs"] = self._logs.checksums(step, step == self.setup.total_steps)
            self._saver.save(step, state.variables, state.optimizer, metadata, score)
        self._watchdog.feed()

    def _validate(self, variables: Variables, step: int) -> dict[str, float]:
        data = self.setup.validation
        scores = self.evaluator(variables, data.datasets, self._watchdog.feed) if data else {}
        scores = {f"validation/{name}": value for name, value in scores.items()}
        self._require_finite(scores, step)
        return scores

    def _read_scalars(self, unread: list[dict[str, jax.Array]], step: int) -> dict[str, float]:
        """Checks the scalars of the steps up to `step`, and returns the last."""
        history = jax.device_get(unread)
        for number, scalars in enumerate(history, step - len(history) + 1):
            self._require_finite(scalars, number)
        values = {name: float(value) for name, value in history[-1].items()}
        return values | {"learning_rate": float(self.builder.schedule(step - 1))}

    def _require_finite(self, values: dict[str, Any], step: int) -> None:
        if bad := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise DivergedError(
                f"non-finite {' and '.join(bad)} at step {step}. The run has stopped, and the "
                f"checkpoints in {self.workdir} are from before. Try a lower "
                "optimizer.learning_rate, in a new --workdir."
            )


class StepBuilder:
    """Makes the training state, the input batches and the step that a config describes.

    Args:
        settings: The config.
        task: The task that it describes.
        mesh: The device mesh. It may be abstract, for a step that is only lowered.
        total_steps: The run's length, which the learning-rate schedule spans.
    """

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
        """The shapes, types and shardings of the training state."""
        return sharding.with_layout(jax.eval_shape(self._initialize, jax.random.key(0)), self.mesh)

    @functools.cached_property
    def all_batch_shapes(self) -> list[BatchShapes]:
        """The shapes, types and shardings of each distinct global batch, the largest first."""
        size, split = self.settings.data.batch_size, sharding.batch_sharding(self.mesh)
        batches = (
            {
                name: jax.ShapeDtypeStruct((size, *array.shape), array.dtype, sharding=split)
                for name, array in maker.blank_example().items()
            }
            for maker in self.task.example_makers()
        )
        distinct = {_signature(batch): batch for batch in batches}
        return sorted(distinct.values(), key=memory.bytes_per_device, reverse=True)

    @property
    def batch_shapes(self) -> BatchShapes:
        """The shapes, types and shardings of the largest global batch."""
        return self.all_batch_shapes[0]

    @property
    def parameters(self) -> int:
        """The number of the model's parameters."""
        return sum(array.size for array in jax.tree.leaves(self.state_shapes.variables["params"]))

    def require_inputs_fit(self) -> None:
        """Refuses a state or a batch that this machine cannot hold, without allocating either."""
        memory.require_fits(
            memory.bytes_per_device(self.batch_shapes),
            f"data.batch_size={self.settings.data.batch_size}",
            "Lower it, or task.image_size",
        )
        memory.require_fits(
            memory.bytes_per_device(self.state_shapes),
            f"model (of {self.parameters:,} parameters)",
            "Make the model smaller, or raise fsdp",
        )

    def new_state(self) -> State:
        """Returns a randomly initialised state on the devices."""
        initialize = jax.jit(self._initialize, out_shardings=sharding.layout_of(self.state_shapes))
        return initialize(jax.random.key(self.settings.seed))

    def state_at(self, step: int, variables: Any, optimizer: Any) -> State:
        """Returns the state at `step` on the devices, from `variables` and `optimizer` state."""
        state = State(np.asarray(step, np.int32), variables, optimizer)  # type: ignore[arg-type]
        return sharding.place(state, sharding.layout_of(self.state_shapes))

    def batches(self, mixture: pipeline.Mixture, steps: range) -> Generator[Batch, None, None]:
        """Yields the batch of `mixture` for each of `steps`, on the devices.

        Close the generator to stop its threads and loader processes.
        """
        data, seed, makers = self.settings.data, self.settings.seed, self.task.example_makers()
        preparers = [maker.training_example for maker in makers]
        stream = pipeline.Stream(mixture, preparers, data.batch_size, seed, steps, data.block_size)
        rows = sharding.local_rows(self.mesh, data.batch_size)
        workers = devices.loader_workers(data.workers)
        blanks = [maker.blank_example() for maker in makers]
        return sharding.prefetch_to_device(stream.batches(blanks, rows, workers), self.mesh)

    def make_step(self) -> Any:
        """Returns the jitted training step."""
        return make_step(
            self.task,
            self.optimizer,
            self.mesh,
            seed=self.settings.seed,
            accumulate=self.settings.optimizer.accumulate,
            frozen=self.settings.frozen,
            layout=sharding.layout_of(self.state_shapes),
            steps=self.total_steps,
        )

    def lower_step(self, batch: BatchShapes | None = None) -> Any:
        """Lowers the step for a `batch`, by default the largest. It needs no data or weights."""
        return self.make_step().lower(self.state_shapes, batch or self.batch_shapes)

    def compile_step(self, on_compiled: Callable[[], None] = lambda: None) -> Any:
        """Returns the step to be run in this process, compiled for every shape of batch.

        Args:
            on_compiled: Called after each shape, as a sign of progress.
        """
        programs, count = {}, len(self.all_batch_shapes)
        for number, batch in enumerate(self.all_batch_shapes, 1):
            if count > 1:
                size = "x".join(map(str, batch["first"].shape[1:3]))
                _log.info(f"Compiling the step for shape {number} of {count}, {size}")
            programs[_signature(batch)] = self._compile(batch)
            on_compiled()
        return lambda state, batch: programs[_signature(batch)](state, batch)

    def _compile(self, batch: BatchShapes) -> Any:
        compiled = self.lower_step(batch).compile()
        host.release_memory()  # For ViT-B, the compiler leaves most of a gigabyte.
        if jax.default_backend() == "cpu":  # An accelerator reports it when it runs out.
            needed, size = costs.memory(compiled), self.settings.data.batch_size
            memory.require_fits(
                sum(needed.values()), f"data.batch_size={size}", memory.TRAINING_REMEDY
            )
            if batch is self.batch_shapes and needed["working"] < _MAX_KEPT_BYTES:
                host.keep_memory()  # XLA frees a step's working memory after each.
        return compiled


def _signature(batch: Batch | BatchShapes) -> frozenset[tuple[str, tuple[int, ...]]]:
    """Returns the names and shapes of a batch's arrays, which select its compiled step."""
    return frozenset((name, array.shape) for name, array in batch.items())
