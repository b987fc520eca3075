"""How the time and memory of the default `localize` grow with a sequence's length.

python benchmarks/localize_length.py [FRAMES...]

The frames are those of a rendered walk, 320x320; 200 and 2,000 of them unless told.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import walks


def main():
    counts = [int(word) for word in sys.argv[1:]] or [200, 2000]
    poses = [walks.pose(step) for step in range(max(counts))]
    with tempfile.TemporaryDirectory() as folder:
        source = walks.save(
            Path(folder, "frames"), map(walks.image, poses), poses, "{}.jpg", quality=95
        )
        for count in counts:
            flags = walks.INTRINSICS, f"--frames=0-{count - 1}", f"--out={folder}/{count}"
            command = [sys.executable, "-m", "croco_jax", "localize", *source, *flags]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                result, usage = json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2]
            figures = {"seconds": time.perf_counter() - start, "megabytes": usage.ru_maxrss / 1024}
            shown = ("sfm", "none", "mean_rotation_rad", "mean_translation_m")
            print(json.dumps({"frames": count, **figures, **{key: result[key] for key in shown}}))


if __name__ == "__main__":
    main()
