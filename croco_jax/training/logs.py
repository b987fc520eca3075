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
import zlib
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
        kept = _metrics_up_to(run, step)
        files.write_atomically(self._folder / METRICS, kept)
        self._metrics_crc = zlib.crc32(kept)
        for sample in files.list_folder(run / SAMPLES) if (run / SAMPLES).is_dir() else ():
            if (number := re.fullmatch(r"step-(\d+)\.png", sample.name)) and int(number[1]) > step:
                sample.unlink()
        self._events = _EventsFile(self._folder / EVENTS, step)

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        """Writes the named `values` of `step` to `metrics.jsonl` and to TensorBoard."""
        line = json.dumps({"step": step, **values}).encode() + b"\n"
        with _naming(self._folder / METRICS), (self._folder / METRICS).open("ab") as file:
            file.write(line)
        self._metrics_crc = zlib.crc32(line, self._metrics_crc)
        self._events.scalars(step, values)
        if self._mirror and self._events.image_bytes > _EVENTS_FILE_BYTES:
            self._events.close()  # Otherwise each upload would send all earlier images again.
            self._events = _EventsFile(self._folder / EVENTS, step)
        if self._mirror and self._mirror.due():
            self._mirror.start()

    def sample_image(self, step: int, image: images.Image) -> None:
        """Writes the sample `image` of `step` to `samples/` and to TensorBoard."""
        encoded = images.encode_png(image)
        files.write_atomically(sample_path(self._folder, step), encoded)
        self._events.image(step, encoded, image.shape)

    def checksums(self, step: int, finished: bool) -> dict[str, Any]:
        """Returns what the checkpoint of `step` holds of the logs, for `warn_of_damage`.

        That is a CRC of the metrics so far and, once the run has `finished`, the checksums of its
        last sample image and of the events files in this writer's folder.
        """
        paths = [sample_path(self._folder, step), *(self._folder / EVENTS).glob("events.*")]
        whole = {str(p.relative_to(self._folder)): files.checksum(p) for p in paths if finished}
        return {"metrics": self._metrics_crc, "files": whole}

    def flush(self) -> None:
        """Waits until everything that was logged is in the bucket, if the run is in one."""
        if self._mirror:
            self._mirror.start()
            self._mirror.wait()

    def close(self) -> None:
        """Closes the files, and finishes any upload."""
        self._events.close()
        if self._mirror:
            with contextlib.closing(self._mirror):
                self.flush()


def _metrics_up_to(run: Path, step: int) -> bytes:
    """Returns the lines of `metrics.jsonl` up to `step`, except those that are torn or damaged."""

    def is_kept(line: bytes) -> bool:
        try:
            return json.loads(line)["step"] <= step
        except (ValueError, KeyError, TypeError):
            return False

    lines = (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []
    return b"".join(line + b"\n" for line in filter(is_kept, lines))


def _differs(run: Path, name: str, stored: dict[str, Any]) -> bool:
    expected = stored.get("logs", {}).get("files", {}).get(name)
    return bool(expected and (run / name).exists() and files.checksum(run / name) != expected)


def warn_of_damage(run: Path, stored: dict[str, Any]) -> None:
    """Names the logs that differ from what the checkpoint with the metadata `stored` records."""
    if "logs" not in stored:  # Release 0.4.0 recorded nothing.
        return
    if zlib.crc32(_metrics_up_to(run, stored["step"])) != stored["logs"]["metrics"]:
        _log.warning(
            f"{run / METRICS}: is damaged, so some of its figures up to step {stored['step']:,} "
            f"are wrong or missing. The model is not affected; read them from {EVENTS}/ instead."
        )
    for name in stored["logs"]["files"]:
        if name.startswith(EVENTS) and _differs(run, name, stored):
            _log.warning(
                f"{run / name}: is damaged, so TensorBoard shows only a part of it. The model is "
                f"not affected; read the figures from {METRICS} instead."
            )


def lacks_sample(run: Path, stored: dict[str, Any]) -> bool:
    """Tells whether the sample image of the checkpoint `stored` is missing or damaged."""
    name = str(sample_path(Path(), stored["step"]))
    return not (run / name).exists() or _differs(run, name, stored)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Adds `path` to the error of a failed write, which names no file."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


class _EventsFile:
    """A TensorBoard file in `folder`, which replaces what earlier ones hold beyond `step`.

    tensorboardX's `SummaryWriter` is not used: on a full disk, its thread dies with a traceback,
    and later calls wait for it for ever.
    """

    def __init__(self, folder: Path, step: int):
        # tensorboardX would load PyTorch for a type hint, which takes seconds.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        try:
            from tensorboardX import event_file_writer, summary
            from tensorboardX.proto import event_pb2
        finally:
            if sys.modules["torch"] is None:
                del sys.modules["torch"]
        self._event, self._summary = event_pb2.Event, summary
        self._folder, self.image_bytes = folder, 0
        folder.mkdir(exist_ok=True)
        prefix = str(folder.absolute() / "events")
        self._writer = event_file_writer.EventsWriter(prefix, f".{step:08d}")
        self._write(step + 1, session_log={"status": event_pb2.SessionLog.START})

    def _write(self, step: int, **content: Any) -> None:
        with _naming(self._folder):
            self._writer.write_event(self._event(wall_time=time.time(), step=step, **content))
            self._writer.flush()

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        entries = [self._summary.scalar(name, value).value[0] for name, value in values.items()]
        self._write(step, summary={"value": entries})

    def image(self, step: int, png: bytes, shape: tuple[int, ...]) -> None:
        image = dict(zip(("height", "width", "colorspace"), shape, strict=True))
        entry = {"tag": "samples", "image": image | {"encoded_image_string": png}}
        self._write(step, summary={"value": [entry]})
        self.image_bytes += len(png)

    def close(self) -> None:
        with _naming(self._folder):
            self._writer.close()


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
