"""Trains `depth_hints/tiny` on one KITTI drive, with and without hints, and scores it on two.

python benchmarks/depth_hints_tiny.py TRAINED_DRIVE OTHER_DRIVE OUT [SEED...]
"""

import itertools
import json
import sys
import time
from pathlib import Path

from tiny import croco_jax


def main():
    drive, other, out, *seeds = sys.argv[1:]
    croco_jax("hints", drive, f"--out={out}/hints")
    for seed, rule in itertools.product(seeds or "012", ("selective", "none")):
        run, start = Path(out, f"{rule}-{seed}"), time.perf_counter()
        settings = {
            "data.path": drive,
            "data.hints": f"{out}/hints",
            "task.hint_loss": rule,
            "seed": seed,
        }
        flags = (f"--config.{key}={value}" for key, value in settings.items())
        last = croco_jax("train", "--config=depth_hints/tiny", f"--workdir={run}", *flags)
        row = {
            "run": run.name,
            "seconds": round(time.perf_counter() - start),
            "hinted": round(last["hinted_share"], 2),
        }
        for name, data in (("trained", drive), ("other", other)):
            result = croco_jax("evaluate", run, f"--data={data}")
            row[name] = {key: round(result[key], 3) for key in ("abs_rel", "delta1")}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
