"""How the time, memory and drift of the default `localize` grow with a sequence's length.

python benchmarks/localize_length.py [FRAMES...]
python benchmarks/localize_length.py --loop --room=2 --baseline=CHECKOUT 500

The frames are rendered at 320x320. The walk circles a room once in 39 frames, so that nearly all of
it closes loops. With `--loop`, it takes all its frames to go round once.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))
from tests import walks


def render(folder, poses, room):
    """Saves the frames that `folder` lacks."""
    for n, pose in enumerate(poses):
        if not (folder / f"{n}.jpg").exists():
            walks.save(folder, [walks.image(pose, room)], name=f"{n}.jpg", quality=95)


def measure(checkout, folder, poses):
    """Runs the command of a checkout on the first `len(poses)` frames, and returns its figures."""
    with tempfile.TemporaryDirectory() as out:
        flags = walks.INTRINSICS, f"--frames=0-{len(poses) - 1}", f"--out={out}"
        command = [sys.executable, "-m", "croco_jax", "localize", folder, *flags]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout) as process:
            result, usage = json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        frames, estimated = walks.trajectory(Path(out, "trajectory.tum"))
        rotation_errors = walks.errors(walks.motions(Path(out))[1], poses)[0]
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "megabytes": round(usage.ru_maxrss / 1024),
        "trajectory_frames": len(frames),
        "trajectory_error_m": walks.trajectory_error(estimated, poses[frames.astype(int)]),
        "mean_rotation_rad": rotation_errors.mean(),
        **{key: result[key] for key in ("sfm", "models")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000], metavar="FRAMES")
    parser.add_argument("--loop", action="store_true", help="go round the room only once")
    parser.add_argument("--room", type=int, default=0, help="the seed of the room")
    parser.add_argument("--baseline", type=Path, help="another checkout, which is measured too")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the rendered frames")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for count in flags.counts:
            name = f"loop_{count}" if flags.loop else "walk"
            folder = Path(flags.keep or scratch, f"room_{flags.room}_{name}").resolve()
            walk = np.array([walks.pose(step, flags.room) for step in range(count)])
            poses = walks.loop(count, flags.room) if flags.loop else walk
            render(folder, poses, flags.room)
            for code, checkout in {"baseline": flags.baseline, "ours": CHECKOUT}.items():
                if checkout:
                    figures = measure(checkout, folder, poses)
                    print(json.dumps({"code": code, "frames": count, **figures}), flush=True)


if __name__ == "__main__":
    main()
