"""Makes hints beside the official script, in turns on one core, and scores ours against LiDAR.

python benchmarks/hints.py OFFICIAL KITTI_RAW DRIVE

It takes the frames of DRIVE that have a LiDAR scan. The official script needs JPEG images.
"""

import os

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Before any library counts the cores.

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import official_depth_hints
import torch

from croco_jax.data import hints, stereo_frames
from croco_jax.metrics import eigen
from croco_jax.prepare.hints import build


def quality(out, frames):
    ratios = []
    for frame in frames:
        true, rig = (
            eigen.crop_ground_truth(stereo_frames.ground_truth_reader(frame, "")(), 80),
            frame.rig,
        )
        disparity = hints.read_hint(out / hints.hint_name(frame.name)) * rig.size[1]
        ratios.append((disparity * true / rig.camera.fx / rig.baseline)[np.isfinite(true)])
    ratios = np.concatenate(ratios)
    return {
        "covered": np.mean(ratios > 0),
        "delta1": np.mean(np.abs(np.log(ratios[ratios > 0])) < np.log(1.25)),
    }


def main():
    checkout, root, drive = sys.argv[1:]
    official_depth_hints.adopt(checkout)
    import precompute_depth_hints as script

    script.DataLoader = lambda dataset, **_: torch.utils.data.DataLoader(dataset)
    frames = [
        s
        for s in stereo_frames.select(root, drive, "test")[2]
        if stereo_frames.ground_truth_reader(s, "")
    ]
    rows = [
        f"{s.scene.path.relative_to(s.scene.root)} {Path(s.name).stem} {side}"
        for s in frames
        for side in "lr"
    ]
    seconds = {"ours": [], "official": [], "official, without its fusion": []}
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            listed, ours, theirs = (Path(folder, name) for name in ("list.txt", "ours", "theirs"))
            listed.write_text("\n".join(rows))
            options = argparse.Namespace(
                data_path=root,
                filenames=listed,
                save_path=theirs,
                height=320,
                width=1024,
                overwrite_saved_depths=True,
            )
            matched = script.DepthHintDataset(root, rows, 320, 1024, theirs, True)
            times = [time.perf_counter()]
            build(f"{root}@{listed}", ours, hints.HintSettings())
            times.append(time.perf_counter())
            script.run(options)
            times.append(time.perf_counter())
            for n in range(len(rows)):
                matched[n]
            times.append(time.perf_counter())
            for each, taken in zip(seconds.values(), np.diff(times), strict=True):
                each.append(round(taken / len(rows), 2))
            sizes = [
                np.mean([f.stat().st_size for f in found])
                for found in (ours.rglob("0*.png"), theirs.rglob("*.npy"))
            ]
            scores = quality(ours, frames)
    print(json.dumps({"seconds_an_image": seconds, "bytes": sizes, **scores}))


if __name__ == "__main__":
    main()
