"""Seconds from the command to the first training step, with compiled programs in the cache.

python benchmarks/start.py --config=pretrain/croco_b16 --config.data.path=PAIRS [--config.KEY=VALUE]
"""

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
            ends = []
            while len(ends) < 2:
                if trainer.poll() is not None:
                    sys.exit("The trainer ended before its second step.")
                if metrics.exists() and metrics.read_text().count("\n") > len(ends):
                    ends.append(time.perf_counter() - start)
                time.sleep(0.01)
            trainer.kill()
    return ends[0], ends[1] - ends[0]


def report(flags, warm=False):
    if not warm:
        _once(flags)
    print("\nThe first step ended after {:.1f} s; the next took {:.1f} s".format(*_once(flags)))


if __name__ == "__main__":
    report(sys.argv[1:])
