"""A run's logs: `metrics.jsonl`, TensorBoard events, sample images, throughput and profiles."""

import collections
import concurrent.futures
import contextlib
import json
import logging
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from croco_jax.formats import images
from croco_jax.tasks.task import Batch
from croco_jax.training import accelerators, costs, devices
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import buckets, files, host

_log = logging.getLogger(__name__)

OUTPUTS = METRICS, EVENTS, SAMPLES, PROFILE = "metrics.jsonl", "tensorboard", "samples", "profile"
_UPLOAD_SECONDS = 30
_EVENTS_FILE_BYTES = 4_000_000
_MIN_WAIT_FOR_WARNING = 5.0  # Seconds. A shorter wait for input may be only the loader starting.


def sample_path(run: Path, step: int) -> Path:
    """Returns the path of the sample image that the `run` writes at `step`."""
    return run / SAMPLES / f"step-{step:08d}.png"


class Logs:
    """The writer of a run's metrics and sample images.

    Args:
        run: The run's folder, local or in a bucket.
        step: The step after which the run continues. What an earlier attempt logged beyond it is
            dropped.
    """

    def __init__(self, run: Path, step: int):
        self._mirror = _BucketMirror(run) if buckets.is_bucket_path(run) else None
        self._folder = self._mirror.folder if self._mirror else run
        self.profile_folder = self._folder / PROFILE
        lines = (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []
        kept = b"".join(line + b"\n" for line in lines if _is_up_to(line, step))
        files.write_atomically(self._folder / METRICS, kept)
        for sample in files.list_folder(run / SAMPLES) if (run / SAMPLES).is_dir() else ():
            if (number := re.fullmatch(r"step-(\d+)\.png", sample.name)) and int(number[1]) > step:
                sample.unlink()
        self._metrics = (self._folder / METRICS).open("a", encoding="utf-8")
        self._start_events(step)

    def _start_events(self, step: int) -> None:
        self._image_bytes = 0
        self._events = _summary_writer()(
            str((self._folder / EVENTS).absolute()),
            purge_step=step + 1,
            filename_suffix=f".{step:08d}",
        )

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        """Writes the named `values` of `step` to `metrics.jsonl` and to TensorBoard."""
        print(json.dumps({"step": step, **values}), file=self._metrics, flush=True)
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()
        if self._mirror and self._image_bytes > _EVENTS_FILE_BYTES:
            self._events.close()  # Otherwise each upload would send all earlier images again.
            self._start_events(step)
        if self._mirror and self._mirror.due():
            self._mirror.start()

    def sample_image(self, step: int, image: images.Image) -> None:
        """Writes the sample `image` of `step` to `samples/` and to TensorBoard."""
        encoded = images.encode_png(image)
        files.write_atomically(sample_path(self._folder, step), encoded)
        self._events.add_image("samples", image, step, dataformats="HWC")
        self._image_bytes += len(encoded)

    def flush(self) -> None:
        """Waits until everything that was logged is in the bucket, if the run is in one."""
        if self._mirror:
            self._mirror.start()
            self._mirror.wait()

    def close(self) -> None:
        """Closes the files, and finishes any upload."""
        self._metrics.close()
        self._events.close()
        if self._mirror:
            self.flush()
            self._mirror.close()


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except ValueError:  # The line that was being written when the run was killed.
        return False


def _summary_writer() -> Any:
    """Imports tensorboardX's writer without PyTorch, which it would load for a type hint.

    That import would take seconds.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        import tensorboardX
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]
    return tensorboardX.SummaryWriter


class _BucketMirror:
    """A local folder whose files are uploaded to a bucket in the background.

    Logs cannot be written there directly, because an object cannot be appended to.
    """

    def __init__(self, target: Path):
        self.folder, self._target = Path(tempfile.mkdtemp(prefix="croco-jax-logs-")), target
        self._pool = concurrent.futures.ThreadPoolExecutor(1)
        self._upload = self._pool.submit(lambda: None)
        self._sent: dict[Path, int] = {}
        self._time = -float("inf")

    def due(self) -> bool:
        return self._upload.done() and time.monotonic() - self._time > _UPLOAD_SECONDS

    def wait(self) -> None:
        self._upload.result()

    def start(self) -> None:
        self.wait()
        self._upload, self._time = self._pool.submit(self._send), time.monotonic()

    def _send(self) -> None:
        for file in filter(Path.is_file, self.folder.rglob("[!.]*")):
            if self._sent.get(file) != file.stat().st_size:  # Files here only grow.
                content = file.read_bytes()
                files.write_atomically(self._target / file.relative_to(self.folder), content)
                self._sent[file] = len(content)

    def close(self) -> None:
        self._pool.shutdown()
        shutil.rmtree(self.folder)


class SpeedMeter:
    """Measures a run's throughput, input wait and FLOPs utilisation between two log lines.

    The host runs ahead of the devices, so its own wait for a batch costs nothing while they are
    busy. Only the part of the wait in which they have finished their last step is counted.

    Args:
        settings: The run's config.
        dtype: The type of the activations, which decides the chips' peak FLOP/s.
        in_bucket: Whether the training data is read from a bucket.
    """

    def __init__(self, settings: TrainSettings, dtype: str, in_bucket: bool):
        self._batch_size, self._advice = settings.data.batch_size, input_advice(settings, in_bucket)
        self._ideal_step_seconds = None
        if chip := accelerators.chip_of(jax.devices()[0].device_kind):
            peak = chip.peak_flops(dtype, devices.matmul_precision()) * jax.device_count()
            self._ideal_step_seconds = costs.flops_per_example(settings) * self._batch_size / peak
        self._watcher = concurrent.futures.ThreadPoolExecutor(1)
        self._step_end: concurrent.futures.Future[float] | None = None
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._warned = False
        self.restart()

    def restart(self) -> None:
        """Begins an interval, leaving out what came before, such as validation."""
        self._start, self._steps, self._waited = time.perf_counter(), 0, 0.0

    def timed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yields `batches`. The first interval begins when the loader has started."""
        asked = time.perf_counter()
        for batch in batches:
            if self._step_end is None:
                self.restart()
            elif self._step_end.done():
                self._waited += time.perf_counter() - max(asked, self._step_end.result())
            yield batch
            asked = time.perf_counter()

    def count_step(self, outputs: Any) -> None:
        """Counts the step that has just been dispatched, which ends when `outputs` are ready."""
        self._steps += 1
        self._step_end = self._watcher.submit(_time_when_ready, outputs)

    def read(self) -> dict[str, float]:
        """Returns the interval's figures. Call it when its last step has finished."""
        seconds = time.perf_counter() - self._start
        values = {
            "examples_per_second": round(self._steps * self._batch_size / seconds, 2),
            "input_wait_share": round(self._waited / seconds, 3),
            "peak_memory_bytes": devices.peak_memory(),
        }
        if self._ideal_step_seconds:
            values["model_flops_utilization"] = self._steps * self._ideal_step_seconds / seconds
        self._totals["waited"] += self._waited
        self._totals["all"] += seconds
        waited, fraction = self._totals["waited"], self._totals["waited"] / self._totals["all"]
        if fraction > 0.5 and waited > _MIN_WAIT_FOR_WARNING and not self._warned:
            _log.warning(
                f"This run has waited for input {fraction:.0%} of the time. {self._advice}"
            )
            self._warned = True
        return values

    def close(self) -> None:
        """Stops the thread that waits for steps to end."""
        self._watcher.shutdown(wait=False, cancel_futures=True)


def _time_when_ready(arrays: Any) -> float:
    jax.block_until_ready(arrays)
    return time.perf_counter()


def input_advice(settings: TrainSettings, in_bucket: bool) -> str:
    """Returns advice on how to load examples faster.

    Args:
        settings: The run's config.
        in_bucket: Whether the training data is read from a bucket.
    """
    workers, cores = devices.loader_workers(settings.data.workers), host.cores()
    advice = (
        f"Its {workers} loader processes already use most of this host's {cores} cores, so use a "
        "host with more cores or a faster disk, or store smaller images."
    )
    suggested = min(cores - 1, max(8, 2 * workers))
    if suggested > 1.25 * workers:
        advice = (
            f"It has {workers} loader processes on {cores} cores, so run the same command with "
            f"--config.data.workers={suggested}."
        )
    if in_bucket and settings.data.block_size < 32:
        advice += (
            " Each block of records is also a request to the bucket: copy the data to a local "
            "disk, or start a new run with --config.data.block_size=32."
        )
    return advice


class Profiler:
    """Writes one trace of `steps` into `folder`, for Perfetto or XProf."""

    def __init__(self, steps: range, folder: Path):
        self._steps, self._folder, self._tracing = steps, folder, False

    @contextlib.contextmanager
    def step(self, number: int, state: Any) -> Iterator[None]:
        """Wraps the dispatch of step `number`, whose input is `state`."""
        if (number in self._steps) != self._tracing:
            jax.block_until_ready(state)  # The steps before this one must have ended.
            if self._tracing:
                self.close()
            else:
                start_trace(self._folder)
                self._tracing = True
        with jax.profiler.StepTraceAnnotation("train", step_num=number):
            yield

    def close(self) -> None:
        """Ends the trace, if one is running."""
        if self._tracing:
            self._tracing = False
            jax.profiler.stop_trace()


def start_trace(folder: str | Path) -> None:
    """Starts a profile in `folder`, for Perfetto or XProf. `jax.profiler.stop_trace` ends it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # It would slow the host and flood the trace.
    jax.profiler.start_trace(folder, create_perfetto_trace=True, profiler_options=options)
