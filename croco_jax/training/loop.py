"""The training loop, the same for every task."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from croco_jax import files, host, tasks
from croco_jax.data import pipeline
from croco_jax.errors import DivergedError, InputError
from croco_jax.training import devices, logs, resuming, starting
from croco_jax.training.evaluation import Evaluator, Sampler
from croco_jax.training.optimizer import make_optimizer, make_schedule
from croco_jax.training.settings import TrainSettings
from croco_jax.training.step import State, initial_state, make_step
from croco_jax.weights import checkpoints

_log = logging.getLogger(__name__)

_CONFIG = "config.json"
_MARKER = ".croco-jax-run"
_OUTPUTS = (_CONFIG, checkpoints.FOLDER, logs.METRICS, logs.EVENTS, logs.SAMPLES)

_Best = dict[str, float] | None  # The "step" with the least validation "loss" so far.


class Trainer:
    """Building one checks the config and the data; nothing is written before `run`."""

    def __init__(self, config: dict[str, Any], workdir: Path):
        self.settings = settings = TrainSettings.checked(config, "")
        self.workdir, self.config = workdir, settings.model_dump(mode="json")
        checkpoints.check_folder(workdir)
        self.compute = devices.configure(settings.dtype, settings.deterministic)
        self.origin = starting.read_origin(self.config, workdir)
        self.task = task = tasks.build(self.config, self.compute)
        self.mesh = devices.make_mesh()
        data, accumulate = settings.data, settings.optimizer.accumulate
        if data.batch_size % (self.mesh.size * accumulate):
            raise InputError(
                f"data.batch_size={data.batch_size}: must be a multiple of the {self.mesh.size} "
                f"devices times optimizer.accumulate={accumulate}"
            )

        self.data = pipeline.Mixture.open(data.path, task.open, "data.path")
        self.total_steps = settings.total_steps(self.data.size)
        self.schedule = make_schedule(settings.optimizer, data.batch_size, self.total_steps)
        self.optimizer = make_optimizer(settings.optimizer, self.schedule, settings.frozen)
        identities = {"data.path": self.data.identity()}
        self.evaluator, pictured = None, self.data
        if data.validation_path:
            pictured = pipeline.Mixture.open(
                data.validation_path, task.open, "data.validation_path"
            )
            identities["data.validation_path"] = pictured.identity()
            piece = data.batch_size // accumulate
            self.evaluator = Evaluator(
                task, pictured.datasets, self.mesh, piece, data.validation_examples
            )
        self.sampler = Sampler(task, pictured.datasets, self.mesh)
        self.about = {"config": self.config, "data": identities, "total_steps": self.total_steps}

    def run(self) -> dict[str, Any]:
        """Trains, or continues to, and returns the last line of the metrics."""
        with files.output_folder(self.workdir, _MARKER, _OUTPUTS), contextlib.ExitStack() as stack:
            start, last, best = 0, {}, None
            if latest := checkpoints.latest(self.workdir):
                stored = checkpoints.read_about(latest)
                resuming.check_same_run(self.workdir, stored, self.about)
                start, last, best = stored["step"], stored["scalars"], stored["best"]
            if start < self.total_steps:
                state = None if start else self._new_state()
                (self.workdir / _MARKER).touch()
                files.write_json(self.workdir / _CONFIG, self.config)
                keep = self.settings.keep
                saver = checkpoints.Checkpoints(self.workdir, keep.last, keep.every)
                stack.callback(saver.close)
                state = state or self._restored_state(saver, start)
                log = stack.enter_context(contextlib.closing(logs.Logs(self.workdir, start)))
                self._announce(state, start)
                last, best = self._loop(state, start, best, saver, log)
            else:
                _log.info(f"{self.workdir} has finished its {start} steps")
        picture = logs.sample_path(self.workdir, self.total_steps)
        result = {"step": self.total_steps, **last, "picture": str(picture)}
        return result | ({"best_step": best["step"]} if best else {})

    def _initialize(self, key: jax.Array) -> State:
        return initial_state(self.task.init(key), self.optimizer)

    def _new_state(self) -> State:
        everywhere = devices.replicated(self.mesh)
        initialize = jax.jit(self._initialize, out_shardings=everywhere)
        state = initialize(jax.random.key(self.settings.seed))
        variables = starting.start_from(
            self.origin, state.variables, self.config, self.settings.frozen
        )
        self.origin = None  # Frees its copy of the weights.
        return state._replace(variables=jax.device_put(variables, everywhere))

    def _restored_state(self, saver: checkpoints.Checkpoints, step: int) -> State:
        everywhere = devices.replicated(self.mesh)
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
            jax.eval_shape(self._initialize, jax.random.key(0)),
        )
        restored = saver.restore(step, shapes.variables, shapes.optimizer)
        return State(jax.device_put(np.int32(step), everywhere), *restored)

    def _announce(self, state: State, start: int) -> None:
        parameters = sum(array.size for array in jax.tree.leaves(state.variables["params"]))
        epochs = self.total_steps * self.settings.data.batch_size / self.data.size
        _log.info(
            f"{f'Resuming at step {start:,}' if start else 'Training'}: {parameters:,} parameters, "
            f"{self.total_steps:,} steps ({epochs:.3g} epochs of {self.data.size:,} examples), "
            f"{self.compute.dtype} on {self.mesh.size} x {jax.devices()[0].device_kind}"
        )

    def _loop(
        self,
        state: State,
        start: int,
        best: _Best,
        saver: checkpoints.Checkpoints,
        log: logs.Logs,
    ) -> tuple[dict[str, float], _Best]:
        settings, data, total = self.settings, self.settings.data, self.total_steps
        train_step = make_step(
            self.task,
            self.optimizer,
            self.mesh,
            settings.seed,
            settings.optimizer.accumulate,
            settings.frozen,
        )
        example = self.task.training_example(self.data.datasets[0][0], np.random.default_rng(0))
        batch_bytes = data.batch_size * sum(array.nbytes for array in example.values())
        workers = devices.loader_workers(batch_bytes) if data.workers is None else data.workers
        source = pipeline.training_batches(
            self.data,
            self.task.training_example,
            data.batch_size,
            settings.seed,
            range(start, total),
            workers,
        )
        unread: list[dict[str, jax.Array]] = []  # Left on the device until something is due.
        clock = time.perf_counter()
        with (
            contextlib.closing(devices.send_ahead(source, self.mesh)) as batches,
            host.progress_bar("train", "step", total=total, initial=start) as bar,
        ):
            for step, batch in enumerate(batches, start + 1):
                state, scalars = train_step(state, batch)
                unread.append(scalars)
                bar.update()
                logged, evaluated, saved = (
                    step % every == 0 or step == total
                    for every in (
                        settings.log_every,
                        settings.eval_every,
                        settings.checkpoint_every,
                    )
                )
                if not (logged or evaluated or saved):
                    continue

                values = self._read(unread, step)
                rate = len(unread) * data.batch_size / (time.perf_counter() - clock)
                values["examples_per_second"] = round(rate, 2)
                if evaluated or saved:
                    # The last update may have ruined the weights; no loss has shown that yet.
                    outputs = self.sampler.outputs(state.variables)
                    self._require_finite(outputs, step)
                if evaluated:
                    log.picture(step, self.sampler.picture(outputs))
                    scores = self.evaluator(state.variables) if self.evaluator else {}
                    validation = {f"validation/{name}": value for name, value in scores.items()}
                    self._require_finite(validation, step)
                    values |= validation
                if logged or evaluated:
                    log.scalars(step, values)
                score = values.get("validation/loss")
                if score is not None and (best is None or score < best["loss"]):
                    best, saved = {"step": step, "loss": score}, True
                if saved:
                    about = self.about | {"scalars": values, "best": best}
                    saver.save(step, state.variables, state.optimizer, about, score)
                bar.set_postfix_str(f"loss {values['loss']:.4f}", refresh=False)
                unread, clock = [], time.perf_counter()
        return values, best

    def _read(self, unread: list[dict[str, jax.Array]], step: int) -> dict[str, float]:
        """Checks the scalars of the steps up to `step`, and returns the last."""
        history = jax.device_get(unread)
        for number, scalars in enumerate(history, step - len(history) + 1):
            self._require_finite(scalars, number)
        values = {name: float(value) for name, value in history[-1].items()}
        return values | {"learning_rate": float(self.schedule(step - 1))}

    def _require_finite(self, values: dict[str, Any], step: int) -> None:
        if bad := [name for name, value in values.items() if not np.isfinite(value).all()]:
            raise DivergedError(
                f"non-finite {' and '.join(bad)} at step {step}. The run has stopped, and the "
                f"checkpoints in {self.workdir} are from before. Try a lower "
                "optimizer.learning_rate, in a new --workdir."
            )
