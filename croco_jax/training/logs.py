"""What a run reports: `metrics.jsonl`, TensorBoard events and sample sheets."""

import concurrent.futures
import json
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from croco_jax import buckets, files
from croco_jax.formats import images

OUTPUTS = METRICS, EVENTS, SAMPLES, PROFILE = "metrics.jsonl", "tensorboard", "samples", "profile"
_UPLOAD_SECONDS = 30
_EVENTS_FILE_BYTES = 4_000_000


def sample_path(run: Path, step: int) -> Path:
    return run / SAMPLES / f"step-{step:08d}.png"


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except ValueError:  # The line that was being written when the run was killed.
        return False


def _summary_writer() -> Any:
    """tensorboardX would import PyTorch, for a type hint, which takes seconds."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    try:
        import tensorboardX
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]
    return tensorboardX.SummaryWriter


class _Mirror:
    """A local folder whose files are uploaded in the background. Objects cannot be appended to."""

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


class Logs:
    """Continues after `step`. What an earlier attempt logged beyond it is dropped."""

    def __init__(self, run: Path, step: int):
        self._mirror = _Mirror(run) if buckets.holds(run) else None
        self._folder = self._mirror.folder if self._mirror else run
        self.profile_folder = self._folder / PROFILE
        lines = (run / METRICS).read_bytes().splitlines() if (run / METRICS).exists() else []
        kept = b"".join(line + b"\n" for line in lines if _is_up_to(line, step))
        files.write_atomically(self._folder / METRICS, kept)
        for sheet in files.listing(run / SAMPLES) if (run / SAMPLES).is_dir() else ():
            if (number := re.fullmatch(r"step-(\d+)\.png", sheet.name)) and int(number[1]) > step:
                sheet.unlink()
        self._metrics = (self._folder / METRICS).open("a", encoding="utf-8")
        self._start_events(step)

    def _start_events(self, step: int) -> None:
        self._picture_bytes = 0
        self._events = _summary_writer()(
            str((self._folder / EVENTS).absolute()),
            purge_step=step + 1,
            filename_suffix=f".{step:08d}",
        )

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        print(json.dumps({"step": step, **values}), file=self._metrics, flush=True)
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()
        if self._mirror and self._picture_bytes > _EVENTS_FILE_BYTES:
            self._events.close()  # Or each upload would send all earlier pictures again.
            self._start_events(step)
        if self._mirror and self._mirror.due():
            self._mirror.start()

    def picture(self, step: int, sheet: images.Image) -> None:
        encoded = images.encode_png(sheet)
        files.write_atomically(sample_path(self._folder, step), encoded)
        self._events.add_image("samples", sheet, step, dataformats="HWC")
        self._picture_bytes += len(encoded)

    def flush(self) -> None:
        """Returns when what was logged would outlive this machine."""
        if self._mirror:
            self._mirror.start()
            self._mirror.wait()

    def close(self) -> None:
        self._metrics.close()
        self._events.close()
        if self._mirror:
            self.flush()
            self._mirror.close()
