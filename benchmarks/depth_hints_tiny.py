"""Trains `depth_hints/tiny` on one KITTI drive, with and without hints, and scores it on two.

python benchmarks/depth_hints_tiny.py TRAINED_DRIVE OTHER_DRIVE OUT [SEED...]
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
from tiny import croco_jax

from croco_jax import load
from croco_jax.data import stereo_frames


def crop_ratios(run, drive):
    """Returns the range of the median ratio of a 4:3 crop's depth to the whole frame's."""
    model, ratios = load(run), []
    for frame in stereo_frames.select(drive, "all", "test")[2][::4]:
        image, camera = frame.rig.read(frame.files[0], 0), frame.rig.camera
        width = len(image) * 4 // 3
        left = (image.shape[1] - width) // 2
        whole = model.predict(image, intrinsics=camera)["depth"][:, left : left + width]
        shifted = camera._replace(cx=camera.cx - left)
        crop = model.predict(image[:, left : left + width], intrinsics=shifted)["depth"]
        ratios.append(round(float(np.median(crop / whole)), 2))
    return min(ratios), max(ratios)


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
            row[name]["crop"] = crop_ratios(run, data)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
