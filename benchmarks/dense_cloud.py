"""How the memory, time and size of `localize`'s dense cloud grow with the number of frames.

python benchmarks/dense_cloud.py [FRAMES...]

A camera of 512x384 pixels slides along a wall. Its depth, with 1% noise and a scale of its own,
stands in for the network's. Each count runs in a new process, whose peak memory is given.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from croco_jax.formats import point_clouds
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Lens
from croco_jax.localization import dense_cloud
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.matching.matcher import MatchImage
from croco_jax.utils import host
from croco_jax.utils.stage import Stage

SIZE, DEPTH, STEP = (384, 512), 3.0, 0.3
LENS = Lens(Camera.centred(400, SIZE), SIZE)


def measure(count):
    rng = np.random.default_rng(0)
    poses = {n: rigid.pose(np.eye(3), np.array([-STEP * n, 0, 0])) for n in range(count)}
    points = rng.uniform([-2, -1.4, DEPTH], [STEP * count + 2, 1.4, DEPTH], (30 * count, 3))
    seen = [np.flatnonzero(np.abs(points[:, 0] - STEP * n) < 1.9) for n in poses]
    keypoints = [LENS.camera.project(rigid.transform(poses[n], points[seen[n]])) for n in poses]
    frames = np.repeat(list(poses), list(map(len, seen)))
    observations = frames, np.concatenate(seen), np.concatenate(keypoints)
    stretch = Reconstruction(poses, dict.fromkeys(poses, LENS), points, points, *observations)
    images = [MatchImage.of(str(n), None, LENS) for n in poses]

    def predict(*_):
        depth = rng.uniform(0.5, 2) * rng.normal(1, 0.01, SIZE).astype(np.float32)
        return dense_cloud.DepthMap(depth, np.zeros((*SIZE, 3), np.uint8), np.eye(3))

    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        cloud = dense_cloud.fuse(stretch, images, predict, 2_000_000, Stage(Path(folder), "depth"))
    return {
        "frames": count,
        "cpu_seconds": round(time.process_time() - start, 1),
        "file_megabytes": round(len(point_clouds.encode_ply(*cloud)) / 1e6),
        "peak_megabytes": round(host.peak_memory() / 1e6),
    }


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (40, 200)):
        with host.process_map(2) as run:
            print(json.dumps(*run(measure, [count])), flush=True)
