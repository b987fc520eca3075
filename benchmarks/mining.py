"""Times `croco-jax pairs` on captures of 1,000 and 10,000 frames.

    python benchmarks/mining.py 7scenes/redkitchen/seq-01

The captures are the given 7-Scenes sequence played forwards and backwards, so every frame is real,
the camera never rests, and all of it is one room. An overlap of 0.995 is the slow case: the cap is
hard to fill, so the search runs long.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def lay_out(sequence: Path, folder: Path, frames: int) -> None:
    stems = sorted(path.name.split(".")[0] for path in sequence.glob("frame-*.pose.txt"))
    files = {stem: list(sequence.glob(f"{stem}.*")) for stem in stems}
    folder.mkdir()
    for number, stem in zip(range(frames), itertools.cycle(stems + stems[-2:0:-1])):
        for file in files[stem]:
            (folder / file.name.replace(stem, f"frame-{number:06d}")).symlink_to(file.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sequence", type=Path)
    sequence = parser.parse_args().sequence
    for overlap, frames in itertools.product((0.5, 0.995), (1000, 10_000)):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "capture"), Path(scratch, "out")
            lay_out(sequence, source, frames)
            flags = [str(source), f"--out={out}", f"--min_overlap={overlap}"]
            start = time.perf_counter()
            process = subprocess.Popen([sys.executable, "-m", "croco_jax", "pairs", *flags])
            _, status, usage = os.wait4(process.pid, 0)
            seconds = round(time.perf_counter() - start, 1)
            row = {"frames": frames, "min_overlap": overlap, "seconds": seconds}
            row |= {"peak_mb": usage.ru_maxrss // 1024, "exit": os.waitstatus_to_exitcode(status)}
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
