"""Seconds from the command to the first training step, with compiled programs in the cache.

python benchmarks/start.py --config=pretrain/croco_b16 --config.data.path=PAIRS [--config.KEY=VALUE]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _once(flags):
    with tempfile.TemporaryDirectory() as run:
        command = ["-m", "croco_jax", "train", *flags, f"--workdir={run}", "--config.log_every=1"]
        metrics, start = Path(run, "metrics.jsonl"), time.perf_counter()
        with subprocess.Popen([sys.executable, *command]) as trainer:
            while not (metrics.exists() and "\n" in metrics.read_text()):
                if trainer.poll() is not None:
                    sys.exit("The trainer ended before its first step.")
                time.sleep(0.02)
            ended = time.perf_counter() - start
            trainer.kill()
        batch_size = json.loads(Path(run, "config.json").read_text())["data"]["batch_size"]
        rate = json.loads(metrics.read_text().split("\n")[0])["examples_per_second"]
    return ended - batch_size / rate, ended


def report(flags, warm=False):
    if not warm:
        _once(flags)
    print("\nThe first step began after {:.1f} s and ended after {:.1f} s".format(*_once(flags)))


if __name__ == "__main__":
    report(sys.argv[1:])
