"""Each kind of text that users hand in: a clean sample, its reader, and what the sample means."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from croco_jax.data import stereo_frames
from croco_jax.data.readers import ade, captures, flow, nyu, official_pairs, taskonomy, tum
from croco_jax.data.scene import Scene, View
from croco_jax.formats import calibration, kitti, timestamps, trajectories
from croco_jax.formats.timestamps import FrameNames
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import view_graph
from croco_jax.matching.matcher import MatchImage

FRAMES = FrameNames(["a1.jpg", "a2.jpg", "a3.jpg"], [1, 2, 3], [1, 2, 3])
DRIVE = "2011_09_26/2011_09_26_drive_0001_sync"
# A quarter turn about z at (1.5, -2.25, 3), from the world to the camera.
TURNED = [[0, 1, 0, 2.25], [-1, 0, 0, 1.5], [0, 0, 1, -3], [0, 0, 0, 1]]
STILL = np.eye(4).tolist()


class Text(NamedTuple):
    """`separator` parts the cells of a row. It is None where the text is no table."""

    name: str
    clean: str
    separator: str | None
    read: Callable[[Path], Any]
    meaning: Any


def _eigen(path):
    views = [View(f"{n:010d}.png", n, None) for n in range(20)]
    frames = stereo_frames._listed(path, [Scene("", Path(DRIVE), Path(), views)])
    return [[frame.position, frame.side] for frame in frames]


def _extra_pairs(path):
    pictures = [MatchImage.of("", None, Lens.centred((100, 200), None))] * 3
    return [
        [pair, boxes] for pair, boxes in view_graph.read_extra_pairs(path, FRAMES, pictures).items()
    ]


def _challenge(path):
    rows = trajectories.read_challenge_table(path)
    return [[r.filename, r.drive, r.seconds - rows[0].seconds, r.cam_from_world] for r in rows]


def _tum_list(path):
    stamps, paths = tum._read_list(path)
    return [stamps, [str(p).removeprefix(f"{path.parent}/") for p in paths]]


def _opencv(path):
    return calibration.read_stereo([path], (48, 64)).projections


def _projection(name, shift):
    return (
        f"{name}: !!opencv-matrix\n   rows: 3\n   cols: 4\n   dt: d\n"
        f"   data: [ 60.5, 0., 32., {shift}, 0., 60.5, 24., 0., 0., 0., 1., 0. ]\n"
    )


PROJECTIONS = [[[60.5, 0, 32, x], [0, 60.5, 24, 0], [0, 0, 1, 0]] for x in (0, -6.05)]
TEXTS = [
    Text(
        "frame.pose.txt",
        "0 -1 0 1.5\n1 0 0 -2.25\n0 0 1 3.0\n0 0 0 1\n",
        " ",
        calibration.read_cam_from_world,
        TURNED,
    ),
    Text(
        "camera-intrinsics.txt",
        "585.5 0 320.25\n0 586.5 240.75\n0 0 1\n",
        " ",
        calibration.read_camera,
        [585.5, 586.5, 320.25, 240.75],
    ),
    Text(
        "intrinsic_parameters.json",
        '{\n  "fx": 935.5,\n  "fy": 936.5,\n  "Cx": 501.25,\n  "Cy": 1001.75\n}\n',
        None,
        calibration.read_json_camera,
        [[935.5, 936.5, 501.25, 1001.75], [[], 0]],
    ),
    Text(
        "groundtruth.txt",
        "10.5 0 0 0 0 0 0 1\n11.5 1.5 -2.25 3 0 0 0.7071068 0.7071068\n",
        " ",
        lambda path: trajectories.read_tum_poses(path, np.array([10.5, 11.5])),
        [STILL, TURNED],
    ),
    Text(
        "rgb.txt",
        "10.5 rgb/a.png\n11.25 rgb/b.png\n",
        " ",
        _tum_list,
        [[10.5, 11.25], ["rgb/a.png", "rgb/b.png"]],
    ),
    Text(
        "poses.txt",
        "1 0 0 0 0 1 0 0 0 0 1 0\n0 -1 0 1.5 1 0 0 -2.25 0 0 1 3\n",
        " ",
        trajectories.read_kitti_poses,
        [STILL, TURNED],
    ),
    Text(
        "calib.txt",
        "P0: 60.5 0 32 0 0 60.5 24 0 0 0 1 0\nP1: 60.5 0 32 -6.05 0 60.5 24 0 0 0 1 0\n",
        " ",
        lambda path: kitti.read_calibration(path, P0=(3, 4), P1=(3, 4)),
        PROJECTIONS,
    ),
    Text(
        "stereo.yml",
        "%YAML:1.0\n---\n" + _projection("P1", "0.") + _projection("P2", -6.05),
        None,
        _opencv,
        PROJECTIONS,
    ),
    Text(
        "left.yaml",
        "image_width: 64\nimage_height: 48\n"
        "camera_matrix:\n  data: [60.5, 0, 32, 0, 60.5, 24, 0, 0, 1]\n"
        "distortion_coefficients:\n  data: [-0.1, 0, 0, 0, 0]\n"
        "rectification_matrix:\n  data: [1, 0, 0, 0, 1, 0, 0, 0, 1]\n"
        "projection_matrix:\n  data: [60.5, 0, 32, 0, 0, 60.5, 24, 0, 0, 0, 1, 0]\n",
        None,
        lambda path: calibration._read_ros(path, (48, 64))[1],
        PROJECTIONS[0],
    ),
    Text(
        "times.txt",
        "0.0\n0.25\n1.5\n",
        " ",
        lambda path: timestamps.read_timestamps(path, FRAMES),
        [0, 0.25, 1.5],
    ),
    Text(
        "times.csv",
        "frame,time\na1.jpg,2024-01-31 10:00:00\na2.jpg,2024-01-31 10:00:02\n"
        "a3.jpg,2024-01-31 10:01:00\n",
        ",",
        lambda path: np.diff(timestamps.read_timestamps(path, FRAMES)),
        [2, 58],
    ),
    Text(
        "train_labels.csv",
        "Filename,Timestamp,TrajectoryId,Easting,Northing,Height,Roll,Pitch,Yaw\n"
        "1.jpg,2021-03-15 09:00:00,1,0.0,0.0,0.0,0.0,0.0,0.0\n"
        "2.jpg,2021-03-15 09:00:07,1,1.5,-2.25,3.0,0.0,0.0,90.0\n",
        ",",
        _challenge,
        [["1.jpg", "1", 0, STILL], ["2.jpg", "1", 7, TURNED]],
    ),
    Text(
        "extra.csv",
        "a1.jpg,a3.jpg,0,0,100,50,50,25,200,100\na2.jpg,a3.jpg,0,0,50,100,100,0,200,50\n",
        ",",
        _extra_pairs,
        [
            [[0, 2], [[[0, 0, 0.5, 0.5], [0.25, 0.25, 1, 1]]]],
            [[1, 2], [[[0, 0, 0.25, 1], [0.5, 0, 1, 0.5]]]],
        ],
    ),
    Text(
        "pairs.txt",
        "s/0_1.jpeg s/0_2.jpeg\ns/1_1.jpeg s/1_2.jpeg\n",
        " ",
        official_pairs.read_index,
        [["s/0_1.jpeg", "s/0_2.jpeg"], ["s/1_1.jpeg", "s/1_2.jpeg"]],
    ),
    Text(
        "listing.txt",
        "0a/b\n0a/c\n",
        " ",
        official_pairs.read_index,
        [["0a/b_1.jpg", "0a/b_2.jpg"], ["0a/c_1.jpg", "0a/c_2.jpg"]],
    ),
    Text("files.txt", f"{DRIVE} 3 l\n{DRIVE} 17 r\n", " ", _eigen, [[3, 0], [17, 1]]),
    Text(
        "chairs_split.txt", "1\n2\n1\n", " ", flow._chairs_splits, ["train", "validation", "train"]
    ),
    Text(
        "tiny_train.csv",
        "allensville,0,1\nbeechwood,12,3\n",
        ",",
        taskonomy._read_list,
        [["allensville", 0, 1], ["beechwood", 12, 3]],
    ),
    Text(
        "TrainSplit.txt",
        "sequence1\nsequence3\n",
        " ",
        lambda path: [captures.listed_split(path.parent / f"seq-0{n}") for n in (1, 2, 3)],
        ["train", "unused", "train"],
    ),
    Text(
        "objectInfo150.txt",
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11664\t1172\twall\n2\t0.1\t6046\t612\tsky\n",
        "\t",
        ade._class_names,
        ["wall", "sky"],
    ),
    Text("depth-units.txt", "1000\n", " ", nyu._read_units, 1000),
]


def plain(value):
    """Returns a value as nested lists, with numbers to five decimals."""
    if isinstance(value, np.ndarray | list | tuple):
        return [plain(item) for item in value]
    return value if value is None or isinstance(value, str) else round(float(value), 5) + 0.0
