"""`localize` beside pycolmap's own sequential and exhaustive pipelines, all at their defaults.

python benchmarks/localize_colmap.py DATA [SET...]

DATA holds `kitti_odometry/` and `7scenes/`. Each method gets the same folder of photos and the same
intrinsics, and is scored on its largest model. The rotation error is the mean over posed frames
that are neighbours in the capture. The trajectory error is the RMS distance after a similarity.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pycolmap
from localize import TEN_METRES
from localize_wide import kitchen, odometry, score

from croco_jax.metrics import trajectory


def sets(data):
    """Returns the frames of each set in the order of capture, and the number in each one's name."""
    drive, room = odometry(data, "00"), kitchen(data)
    numbers = [int(path.stem) for path in drive.images]
    drive = drive.take([numbers.index(number) for number in TEN_METRES])
    return {
        "drive": (drive, range(13)),
        "kitchen": (room.take(list(range(0, 200, 5))), range(40)),
        "shuffled": (room.take(list(range(0, 192, 8))), np.random.default_rng(1).permutation(24)),
    }


@contextlib.contextmanager
def timed(seconds):
    """Adds the wall time and the CPU time of the block, with its subprocesses, to `seconds`."""
    start = np.array(os.times())
    yield
    *cpu, wall = np.array(os.times()) - start
    seconds += wall, sum(cpu)


def ours(photos, intrinsics, folder):
    """Yields the name, the models and the times of the whole command."""
    flags = f"--intrinsics={','.join(map(str, intrinsics))}", f"--out={folder / 'out'}"
    with timed(seconds := np.zeros(2)):
        command = [sys.executable, "-m", "croco_jax", "localize", photos, *flags]
        subprocess.run(command, check=True, capture_output=True)
    yield "croco-jax", list(map(pycolmap.Reconstruction, folder.glob("out/colmap/*"))), seconds


def theirs(photos, intrinsics, folder):
    """Yields the same for both pipelines. They share the features, whose time counts for each."""
    # COLMAP has the first pixel's centre at (0.5, 0.5).
    parameters = ",".join(map(str, np.add(intrinsics, [0, 0, 0.5, 0.5])))
    reader = pycolmap.ImageReaderOptions(camera_model="PINHOLE", camera_params=parameters)
    features, mode = folder / "features.db", pycolmap.CameraMode.SINGLE
    with timed(extraction := np.zeros(2)):
        pycolmap.extract_features(features, photos, camera_mode=mode, reader_options=reader)
    for name in ("sequential", "exhaustive"):
        database = shutil.copyfile(features, folder / f"{name}.db")
        (folder / name).mkdir()
        with timed(seconds := extraction.copy()):
            getattr(pycolmap, f"match_{name}")(database)
            models = pycolmap.incremental_mapping(database, photos, folder / name)
        yield f"pycolmap {name}", list(models.values()), seconds


def errors(model, frames, names):
    """Returns the number of frames that `model` poses, and its errors."""
    images = {image.name: image for image in model.images.values() if image.has_pose}
    posed = [n for n, name in enumerate(names) if name in images]
    poses = np.array([[*images[names[n]].cam_from_world().matrix(), [0, 0, 0, 1]] for n in posed])
    frames = frames.take(posed)
    mrad = score(frames, poses[1:] @ np.linalg.inv(poses[:-1]))[0]
    centres = np.linalg.inv(poses)[:, :3, 3]
    metres = trajectory.absolute_error(centres, frames.poses[:, :3, 3], with_scale=True)
    return {"posed": len(posed), "mrad": round(mrad.mean(), 1), "metres": round(metres, 3)}


def main():
    pycolmap.logging.minloglevel = 2
    pycolmap.set_random_seed(0)
    available = sets(Path(sys.argv[1]))
    for name in sys.argv[2:] or available:
        frames, numbers = available[name]
        names = [f"{n:03d}{path.suffix}" for n, path in zip(numbers, frames.images, strict=True)]
        with tempfile.TemporaryDirectory() as scratch:
            (photos := Path(scratch, "photos")).mkdir()
            for path, new_name in zip(frames.images, names, strict=True):
                shutil.copyfile(path, photos / new_name)
            for run in (ours, theirs):
                for method, models, (wall, cpu) in run(photos, frames.intrinsics, Path(scratch)):
                    sizes = sorted((model.num_reg_images() for model in models), reverse=True)
                    row = {"set": name, "frames": len(names), "method": method, "models": sizes}
                    if models:
                        largest = max(models, key=lambda model: model.num_reg_images())
                        row |= errors(largest, frames, names)
                    print(json.dumps(row | {"seconds": round(wall), "cpu": round(cpu)}), flush=True)


if __name__ == "__main__":
    main()
