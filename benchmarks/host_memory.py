"""The memory of a trainer and its loader processes over thousands of steps.

python benchmarks/host_memory.py PAIRS [--config.KEY=VALUE ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SETTINGS = {
    "steps": 6000,
    "checkpoint_every": 100,
    "data.workers": 2,
    "task.image_size": (32, 32),
    "model.encoder.depth": 1,
    "model.decoder.depth": 1,
}


def main(pairs, *overrides):
    with tempfile.TemporaryDirectory() as run:
        settings = SETTINGS | {"data.path": pairs}
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        command = ["train", "--config=pretrain/tiny", f"--workdir={run}", *flags, *overrides]
        trainer = psutil.Popen(
            [sys.executable, "-m", "croco_jax", *command], stdout=subprocess.DEVNULL
        )
        metrics, due = Path(run, "metrics.jsonl"), 900
        while trainer.poll() is None:
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            if lines and (step := json.loads(lines[-1])["step"]) >= due:
                own, *rest = (
                    p.memory_full_info().pss / 1e6 for p in (trainer, *trainer.children())
                )
                print(f"step {step}: trainer {own:.0f} MB, loaders {sum(rest):.0f} MB", flush=True)
                due += 1000
            time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
