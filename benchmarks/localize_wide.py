"""The errors of `localize` on many short cases: start frames, strides and both directions.

python benchmarks/localize_wide.py DATA [tuning|untuned] [FOLDER]

DATA holds `kitti_odometry/`, `kitti_raw/` and `7scenes/`. The cases alternate between the two
halves, which share no pair of consecutive frames. Choose defaults on `tuning` only. All cases use
one output folder, so that they share features and matches; give FOLDER to keep it.
"""

import collections
import contextlib
import csv
import io
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from croco_jax.cli.main import main as croco_jax
from croco_jax.geometry import rigid

STEPS = 8  # The most motions of a case.
LONG_STEP = 8.0  # In metres. Cases of longer steps run in both directions, and the others in one.
EARTH_RADIUS = 6378137.0


class Frames(NamedTuple):
    """Images with their ground-truth camera-to-world poses, times and intrinsics."""

    name: str
    images: list[Path]
    poses: np.ndarray
    times: np.ndarray
    intrinsics: tuple[float, ...]

    def take(self, positions):
        """Returns the frames at `positions`, with times that count from the first of them."""
        images, times = [self.images[n] for n in positions], self.times[positions]
        return Frames(self.name, images, self.poses[positions], abs(times - times[0]), self[-1])


def odometry(data, sequence, first=0):
    root = data / "kitti_odometry"
    images = sorted((root / "sequences" / sequence / "image_0").iterdir())
    images = [path for path in images if int(path.stem) >= first]
    numbers = np.array([int(path.stem) for path in images])
    rows = np.loadtxt(root / "poses" / f"{sequence}.txt")[numbers].reshape(-1, 3, 4)
    poses, intrinsics = (
        rigid.pose(rows[..., :3], rows[..., 3]),
        (718.856, 718.856, 607.1928, 185.2157),
    )
    return Frames(f"KITTI {sequence}", images, poses, numbers / 10, intrinsics)


def raw_drive(data):
    """Returns the left colour camera of drive 0013, posed by its GPS and IMU (OXTS)."""
    day = data / "kitti_raw/2011_09_26"
    drive = day / "2011_09_26_drive_0013_sync"

    def entry(name, key):
        lines = (day / f"calib_{name}.txt").read_text().splitlines()
        values = dict(line.split(":", 1) for line in lines)[key]
        return np.array(values.split(), float).reshape(3, -1)

    projection = entry("cam_to_cam", "P_rect_02")
    offset = np.linalg.solve(projection[:, :3], projection[:, 3])
    cam_from_imu = rigid.pose(entry("cam_to_cam", "R_rect_00"), offset)
    for name in ("velo_to_cam", "imu_to_velo"):
        cam_from_imu = cam_from_imu @ rigid.pose(entry(name, "R"), entry(name, "T")[:, 0])
    images = sorted((drive / "image_02/data").iterdir())
    oxts = np.array([np.loadtxt(drive / f"oxts/data/{path.stem}.txt") for path in images])
    latitude, longitude = np.radians(oxts[:, :2] - oxts[0, :2]).T
    east = EARTH_RADIUS * np.cos(np.radians(oxts[0, 0])) * longitude
    world_from_imu = rigid.pose(
        Rotation.from_euler("xyz", oxts[:, 3:6]).as_matrix(),
        np.stack([east, EARTH_RADIUS * latitude, oxts[:, 2]], axis=-1),
    )
    times = np.array([int(path.stem) / 10 for path in images])
    intrinsics = tuple(projection[[0, 1, 0, 1], [0, 1, 2, 2]].tolist())
    poses = world_from_imu @ np.linalg.inv(cam_from_imu)
    return Frames("KITTI raw 0013", images, poses, times, intrinsics)


def kitchen(data):
    images = sorted((data / "7scenes/redkitchen/seq-01").glob("*.color.jpg"))
    poses = np.array([np.loadtxt(str(path).replace("color.jpg", "pose.txt")) for path in images])
    return Frames("kitchen", images, poses, np.arange(len(images)) / 6, (525, 525, 320, 240))


def cases(data):
    """Yields the half and the frames of each case."""
    drives = (odometry(data, "00", first=15), 4), (odometry(data, "01"), 3), (raw_drive(data), 3)
    for frames, longest in drives:
        for stride in range(1, longest + 1):
            for phase in range(stride):
                chain = range(phase, len(frames.images), stride)
                parts = np.array_split(range(len(chain) - 1), -(-(len(chain) - 1) // STEPS))
                for number, steps in enumerate(parts):
                    positions = list(chain[steps[0] : steps[-1] + 2])
                    half = ("tuning", "untuned")[(stride + phase + number) % 2]
                    centres = frames.poses[positions, :3, 3]
                    long = np.median(np.linalg.norm(np.diff(centres, axis=0), axis=1)) > LONG_STEP
                    for direction in (1, -1) if long else [(1, -1)[(phase + number // 2) % 2]]:
                        yield half, frames.take(positions[::direction])
    frames = kitchen(data)
    for stride in (2, 4, 6):  # Every 10th, 20th and 30th frame of the video.
        last = len(frames.images) - STEPS * stride - 2
        for number, start in enumerate(np.linspace(0, last, 6).astype(int) // 2 * 2):
            # The halves take the even and the odd frames.
            positions = list(start + number % 2 + stride * np.arange(STEPS + 1))
            direction = (1, -1)[(number // 2 + stride // 2) % 2]
            yield ("tuning", "untuned")[number % 2], frames.take(positions[::direction])


def write_manifest(frames, path):
    """Lists the frames for `localize`, without their ground truth."""
    with path.open("w", newline="") as file:
        rows = [
            [image, time, *frames.intrinsics]
            for image, time in zip(frames.images, frames.times, strict=True)
        ]
        csv.writer(file).writerows([["image", "time", "fx", "fy", "cx", "cy"], *rows])


def score(frames, estimated):
    """Returns each motion's error in mrad and, at the true median step, in metres."""
    true = np.linalg.inv(frames.poses[1:]) @ frames.poses[:-1]
    lengths = [np.median(np.linalg.norm(m[:, :3, 3], axis=1)) for m in (true, estimated)]
    scale = lengths[0] / (lengths[1] or 1)
    scaled = rigid.pose(estimated[:, :3, :3], estimated[:, :3, 3] * scale)
    metres, degrees = rigid.distance_and_angle(np.linalg.inv(scaled), np.linalg.inv(true))
    return 1000 * np.radians(degrees), metres


def run(frames, folder):
    """Runs the command in this process, and returns the source and the errors of each motion."""
    write_manifest(frames, folder / "frames.csv")
    with contextlib.redirect_stdout(io.StringIO()):
        croco_jax(["localize", str(folder / "frames.csv"), f"--out={folder / 'out'}"])
    with (folder / "out/motions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    table = np.array([list(row.values())[2:9] for row in rows], float)
    rotations = Rotation.from_quat(table[:, :4], scalar_first=True).as_matrix()
    mrad, metres = score(frames, rigid.pose(rotations, table[:, 4:]))
    return [row["source"] for row in rows], mrad.round(2).tolist(), metres.round(3).tolist()


def summarize(motions):
    """Returns the figures of some motions, each of which is a source, mrad and metres."""
    sources, mrad, metres = map(np.array, zip(*motions, strict=True))
    figures = {
        "mean_mrad": mrad.mean(),
        "mean_measured_mrad": mrad[sources != "none"].mean(),
        "p95_mrad": np.percentile(mrad, 95),
        "worst_mrad": mrad.max(),
        "worst_measured_mrad": mrad[sources != "none"].max(),
        "worst_sfm_mrad": mrad[sources == "sfm"].max(initial=0),
        "mean_metres": metres.mean(),
    }
    counts = collections.Counter(sources.tolist())
    return {**counts, **{key: round(float(value), 3) for key, value in figures.items()}}


def main():
    data, half = Path(sys.argv[1]).resolve(), (sys.argv[2:] or ["untuned"])[0]
    motions = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path((sys.argv[3:] or [scratch])[0])
        folder.mkdir(exist_ok=True)
        for frames in (frames for its_half, frames in cases(data) if its_half == half):
            sources, mrad, metres = run(frames, folder)
            case = f"{frames.name}, {frames.images[0].name} to {frames.images[-1].name}"
            print(
                json.dumps({"case": case, "sources": sources, "mrad": mrad, "metres": metres}),
                flush=True,
            )
            for name in {frames.name, frames.name.split()[0]}:
                motions[name] += zip(sources, mrad, metres, strict=True)
    for name in sorted(motions):
        print(json.dumps({"set": name, "half": half, **summarize(motions[name])}))


if __name__ == "__main__":
    main()
