"""Trains each task's `tiny` config by the command line, and scores it against a trivial answer.

python benchmarks/tiny.py KITCHEN OUT [TASK...] [--seed=N] [--rooms]

KITCHEN is frames 0-995 of a 7-Scenes sequence, of which the last fifth is held out. The rooms that
are scored here are not those that the configs were chosen on. Times include compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from croco_jax import config, tasks

TRAINING_ROOMS, UNSEEN_ROOMS = "rooms:100", "rooms:1000-1019@all"
GAPS = (None, 10, 20)  # Of scored pairs, in frame numbers. None chooses them by their motion.


def croco_jax(*arguments):
    command = [sys.executable, "-m", "croco_jax", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def labels(name, data, field, whole=False):
    task = tasks.build(config.resolve(f"{name}/tiny", []), tasks.Compute())
    dataset = task.open(data, use="test")
    examples = (
        dataset[n].load() if whole else task.evaluation_example(dataset, n)
        for n in range(len(dataset))
    )
    values = np.stack([np.atleast_3d(example[field]) for example in examples])
    values = values.reshape(-1, values.shape[-1])
    return values[np.isfinite(values).all(axis=-1)]


def compared(error, trivial):
    return {
        "error": round(error, 4),
        "trivial": round(float(trivial), 4),
        "below": f"{1 - error / trivial:.0%}",
    }


def flow(run, data):
    for gap in GAPS:
        result = croco_jax("evaluate", run, f"--data={data}", f"--config.task.frame_gap={gap}")
        yield f"epe, gap {gap}", compared(result["epe"], result["epe_of_zero"])


def pose(run, data):
    for protocol, gap in (*(("pairs", gap) for gap in GAPS), ("localization", None)):
        settings = f"--config.task.protocol={protocol}", f"--config.task.frame_gap={gap}"
        result = croco_jax("evaluate", run, f"--data={data}", *settings)
        for name in ("median_rotation_deg", "median_translation_m"):
            label = f"{name}, {f'gap {gap}' if protocol == 'pairs' else protocol}"
            yield label, compared(result[name], result[f"{name}_of_no_motion"])


def pointmap(run, data):
    for gap in (None,) if data == UNSEEN_ROOMS else GAPS:
        result = croco_jax("evaluate", run, f"--data={data}", f"--config.task.frame_gap={gap}")
        for name in ("point_error", "abs_rel"):
            yield f"{name}, gap {gap}", compared(result[name], result[f"{name}_of_flat_wall"])
        for name in ("median_rotation_deg", "median_translation_m"):
            yield f"{name}, gap {gap}", compared(result[name], result[f"{name}_of_no_motion"])


def depth(run, data):
    ground_truth = labels("depth", data, "depth")[:, 0]
    # AbsRel is least at the median that weighs each depth by its inverse.
    best = np.quantile(ground_truth, 0.5, weights=1 / ground_truth, method="inverted_cdf")
    result = croco_jax("evaluate", run, f"--data={data}")
    yield "abs_rel", compared(result["abs_rel"], np.abs(best / ground_truth - 1).mean())


def stereo(run, data):
    ground_truth = labels("stereo", data, "disparity", whole=True)
    result = croco_jax("evaluate", run, f"--data={data}")
    yield "epe", compared(result["epe"], np.abs(ground_truth - np.median(ground_truth)).mean())


def segmentation(run, data):
    counts = np.bincount(labels("segmentation", data, "labels")[:, 0])[1:]
    result, share = croco_jax("evaluate", run, f"--data={data}"), counts.max() / counts.sum()
    yield "wrong pixels", compared(1 - result["pixel_accuracy"], 1 - share)
    yield "miou", {"ours": result["miou"], "trivial": share / np.count_nonzero(counts)}


def taskonomy(run, data):
    ground_truth = labels("taskonomy", data, "target")
    result = croco_jax("evaluate", run, f"--data={data}")
    yield (
        "normals",
        compared(
            result["l1_x1000"], 1000 * np.abs(ground_truth - np.median(ground_truth, axis=0)).mean()
        ),
    )


def main():
    scorers = {
        f.__name__: f for f in (flow, pose, pointmap, depth, stereo, segmentation, taskonomy)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kitchen")
    parser.add_argument("out", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(scorers))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rooms", action="store_true", help="use the rooms for every task")
    flags = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(flags.out / "cache")
    for name in flags.tasks:
        real = name in ("flow", "pose", "pointmap", "depth") and not flags.rooms
        run = flags.out / f"{name}-{'rooms-' if flags.rooms else ''}{flags.seed}"
        start = time.perf_counter()
        settings = (
            f"--config.data.path={flags.kitchen if real else TRAINING_ROOMS}",
            f"--config.seed={flags.seed}",
        )
        croco_jax("train", f"--config={name}/tiny", f"--workdir={run}", *settings)
        seconds = round(time.perf_counter() - start)
        scores = dict(scorers[name](run, flags.kitchen if real else UNSEEN_ROOMS))
        print(json.dumps({"task": name, "seconds": seconds, **scores}), flush=True)


if __name__ == "__main__":
    main()
