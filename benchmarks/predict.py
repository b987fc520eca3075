"""The time of `croco-jax predict` on a video, against its start-up plus a plain batched loop.

python benchmarks/predict.py VIDEO MODEL [MODEL ...] [--rounds=3]

The plain loop is what a user would write. In a new process, it loads the model, decodes the video,
calls `model.predict` on 16 frames at a time, and saves each result with `np.save`. It draws no
preview and checks nothing. The two run in turns, and their median times are printed.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def plain_loop(name, path, out):
    import croco_jax
    from croco_jax.formats import video

    model = croco_jax.load(name)
    images = (frame.image for frame in video.read_frames(path, lambda _: True, math.inf))
    examples = itertools.pairwise(images) if model.view_count == 2 else zip(images, strict=True)
    numbers = itertools.count()
    while batch := list(itertools.islice(examples, 16)):
        outputs = model.predict(*map(np.stack, zip(*batch, strict=True)))
        for row, number in zip(range(len(batch)), numbers, strict=False):
            for result, arrays in outputs.items():
                np.save(out / f"{result}_{number}.npy", arrays[row])


def seconds(arguments):
    """Returns the wall time and the processor time of a Python command."""

    def clocks():
        return np.array([time.perf_counter(), sum(os.times()[2:4])])

    with tempfile.TemporaryDirectory() as out:
        command, start = [sys.executable, *arguments, f"--out={out}"], clocks()
        subprocess.run(command, check=True, capture_output=True)
        return clocks() - start


def report(name, path, rounds):
    commands = ["-m", "croco_jax", "predict", name, path], [__file__, path, name]
    times = np.array([[seconds(command) for command in commands] for _ in range(rounds)])
    for kind, rows in zip(("wall", "processor"), np.moveaxis(times, -1, 0), strict=True):
        ours, plain = np.median(rows, axis=0)
        each = ", ".join(f"{a / b:.2f}" for a, b in rows)
        print(f"{name}, {kind}: {ours:.1f} s, plain {plain:.1f} s: {ours / plain:.2f}x ({each})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="only run the plain loop, into this folder")
    flags = parser.parse_args()
    for name in flags.models:
        if flags.out:
            plain_loop(name, flags.video, flags.out)
        else:
            report(name, flags.video, flags.rounds)
