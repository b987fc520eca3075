"""The errors and times of `localize` on real sequences.

python benchmarks/localize.py DATA

DATA holds `kitti_odometry/` and `7scenes/`. Each row is one whole command, in a new folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TEN_METRES = [15, 27, 39, 49, 61, 73, 86, 110, 132, 146, 158, 170, 185]
KITTI = "--intrinsics=718.856,718.856,607.1928,185.2157"
METHODS = {
    "global": [],
    "incremental": ["--config=localize/sift_incremental"],
}


def report(name, *arguments):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "croco_jax", "localize", *arguments, f"--out={out}"]
        start, cpu_start = time.perf_counter(), sum(os.times()[:4])
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        seconds, result = time.perf_counter() - start, json.loads(done.stdout)
    figures = {
        "mrad": round(1000 * result["mean_rotation_rad"], 2),
        "metres": round(result["mean_translation_m"], 3),
        "focal": round(result["intrinsics"][0]),
        "seconds": round(seconds),
        "cpu_seconds": round(sum(os.times()[:4]) - cpu_start),
        **{source: result[source] for source in ("sfm", "essential", "none")},
    }
    print(json.dumps({"case": name, **figures}), flush=True)


def copied(kitti, sequence, numbers, folder):
    """Copies KITTI frames as photos named 0, 1, 2 and so on, with their poses."""
    folder.mkdir()
    for n, number in enumerate(numbers):
        source = kitti / "sequences" / sequence / "image_0" / f"{number:06d}.png"
        shutil.copyfile(source, folder / f"{n}.png")
    np.savetxt(folder / "truth.txt", np.loadtxt(kitti / "poses" / f"{sequence}.txt")[numbers])
    np.savetxt(folder / "times.txt", np.loadtxt(kitti / "sequences/00/times.txt")[numbers])
    return folder, f"--truth={folder / 'truth.txt'}"


def main():
    data = Path(sys.argv[1])
    kitti = data / "kitti_odometry"
    cases = {
        "00 at 10 m": [kitti / "sequences/00", f"--frames={','.join(map(str, TEN_METRES))}"],
        "01 at 10 m": [kitti / "sequences/01", "--every=3"],
        "00 at 2.5 m": [kitti / "sequences/00", "--frames=15-200"],
        "kitchen": [data / "7scenes/redkitchen", "--every=2"],
    }
    for name, arguments in cases.items():
        for method, flags in METHODS.items():
            report(f"{name}, {method}", *arguments, *flags)
    with tempfile.TemporaryDirectory() as scratch:
        forwards = copied(kitti, "00", TEN_METRES, Path(scratch, "forwards"))
        backwards = copied(kitti, "00", TEN_METRES[::-1], Path(scratch, "backwards"))
        report("00 backwards", *backwards, KITTI, f"--times={backwards[0] / 'times.txt'}")
        report("00 without times", *forwards, KITTI)
        report("00 backwards without times", *backwards, KITTI)
        report("00 without times or intrinsics", *forwards)
        report(
            "01 at 3 m without intrinsics",
            *copied(kitti, "01", range(0, 49, 3), Path(scratch, "01")),
        )


if __name__ == "__main__":
    main()
