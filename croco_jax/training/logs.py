"""What a run reports: `metrics.jsonl`, TensorBoard events and sample sheets."""

import json
from pathlib import Path
from typing import Any

from croco_jax import files
from croco_jax.formats import images

METRICS, EVENTS, SAMPLES = "metrics.jsonl", "tensorboard", "samples"


def sample_path(run: Path, step: int) -> Path:
    return run / SAMPLES / f"step-{step:08d}.png"


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except ValueError:  # The line that was being written when the run was killed.
        return False


class Logs:
    """Continues after `step`. What an earlier attempt logged beyond it is dropped."""

    def __init__(self, run: Path, step: int):
        import tensorboardX

        self._run, path = run, run / METRICS
        lines = path.read_bytes().splitlines() if path.exists() else []
        files.write_atomically(path, b"".join(row + b"\n" for row in lines if _is_up_to(row, step)))
        for sheet in (run / SAMPLES).glob("step-" + "[0-9]" * 8 + ".png"):
            if int(sheet.stem.removeprefix("step-")) > step:
                sheet.unlink()
        self._metrics = path.open("a", encoding="utf-8")
        self._events = tensorboardX.SummaryWriter(
            str((run / EVENTS).absolute()), purge_step=step + 1
        )

    def scalars(self, step: int, values: dict[str, Any]) -> None:
        print(json.dumps({"step": step, **values}), file=self._metrics, flush=True)
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self._events.flush()

    def picture(self, step: int, sheet: images.Image) -> None:
        files.write_atomically(sample_path(self._run, step), images.encode_png(sheet))
        self._events.add_image("samples", sheet, step, dataformats="HWC")

    def close(self) -> None:
        self._metrics.close()
        self._events.close()
