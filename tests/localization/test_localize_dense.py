"""The dense methods, on ground-truth warps of a rendered room with noise and outliers added."""

import csv
import dataclasses
import json
import zlib

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.localization import matchers, view_graph
from croco_jax.matching import dense, networks
from tests import walks
from tests.walks import CAMERA, INTRINSICS, SIZE

CELLS = 96


@dataclasses.dataclass
class GroundTruthWarps:
    """Stands in for RoMa and DeDoDe. It tells the frames apart by their pixels."""

    poses: np.ndarray
    calls: list = dataclasses.field(default_factory=list)
    blind: tuple = ()  # Pairs whose whole images do not match.

    def __post_init__(self):
        self.views = [walks.image(pose) for pose in self.poses]
        self.depths = [walks.room()[0].depth(pose, SIZE) for pose in self.poses]

    def number(self, image):
        at = np.indices((16, 16)).reshape(2, -1).T * 16
        x, y = image.whole.to_stored(at).round().astype(int).T
        sample = image.whole.read()[at[:, 1], at[:, 0]]
        return next(n for n, view in enumerate(self.views) if (view[y, x] == sample).all())

    def one_way(self, source, target):
        a, b = self.number(source), self.number(target)
        rng = np.random.default_rng(zlib.crc32((source.key + target.key).encode()))
        stored = dense.to_pixels(source, dense.cell_centres((CELLS, CELLS)).reshape(-1, 2))

        def depth(frame, at):
            at = np.nan_to_num(at).astype("f4").reshape(CELLS, CELLS, 2)
            return cv2.remap(self.depths[frame], at, None, cv2.INTER_LINEAR).reshape(-1, 1)

        rays = np.hstack([(stored - CAMERA[2:]) / CAMERA[:2], np.ones((len(stored), 1))])
        points = rigid.transform(
            self.poses[b] @ np.linalg.inv(self.poses[a]), rays * depth(a, stored)
        )
        seen = np.nan_to_num(CAMERA.project(points), nan=-99)
        visible = target.is_visible(seen) & (np.abs(depth(b, seen)[:, 0] - points[:, 2]) < 0.05)
        visible &= (
            source.parent is not None or target.parent is not None or {a, b} not in self.blind
        )
        warped = dense.to_normalized(target, seen + rng.normal(0, 0.3, seen.shape))
        wrong = rng.random((CELLS // 8, CELLS // 8)).repeat(8, 0).repeat(8, 1).ravel() < 0.15
        warped[wrong] += rng.normal(0, 0.2, (wrong.sum(), 2))  # And as certain as the rest.
        shape = CELLS, CELLS
        return dense.Warp(warped.clip(-1, 1).reshape(*shape, 2), 0.9 * visible.reshape(shape))

    def __call__(self, first, second):
        self.calls.append((self.number(first), self.number(second)))
        return self.one_way(first, second), self.one_way(second, first)

    def corners(self, image):
        grey = cv2.cvtColor(image.read(), cv2.COLOR_RGB2GRAY)
        return image.to_stored(cv2.goodFeaturesToTrack(grey, 1500, 0.001, 3)[:, 0])


@pytest.fixture
def localize(cli, tmp_path, monkeypatch):
    """Runs the command with ground-truth warps and corners in place of the two networks."""

    def run(warps, config, *flags, source=None):
        monkeypatch.setattr(matchers, "load_roma", lambda _: (None, None))
        monkeypatch.setattr(matchers, "load_dedode", lambda *_: (None, None))
        monkeypatch.setattr(networks, "RomaWarper", lambda *_: warps)
        monkeypatch.setattr(networks, "DedodeDetector", lambda *_: warps.corners)
        source = source or [*walks.save(tmp_path / "frames", warps.views), INTRINSICS]
        flags += ("--config.verification.threshold=1.5", "--config.matcher.keypoints=1000")
        run.result = cli(
            "localize", *source, f"--out={tmp_path / 'out'}", f"--config=localize/{config}", *flags
        )
        return walks.motions(tmp_path / "out")

    return run


def poses_at(*steps):
    return np.array([walks.pose(step) for step in steps])


def lengths(motions):
    return np.linalg.norm(motions[:, :3, 3], axis=1)


def test_method_2_matches_nine_crops_and_scales_to_ten_metres(localize, tmp_path):
    warps = GroundTruthWarps(poses_at(*range(7)))
    rows, estimated = localize(warps, "method_2", "--show=1,2")
    assert [row["source"] for row in rows] == ["sfm"] * 6
    assert warps.calls[:-1] == [(n, n + 1) for n in range(6) for _ in range(9)]
    rotation, translation = walks.errors(estimated, warps.poses)
    assert rotation.mean() < 0.005
    assert translation.mean() < 0.015  # Of steps of 0.15 m.
    assert np.median(lengths(estimated)) == pytest.approx(10)
    assert cv2.imread(str(tmp_path / "out" / "warp.png")).std() > 20


def test_method_1_makes_every_step_ten_metres_backwards(localize):
    start = walks.pose(0)
    shifts = np.array([[0.03, 0, 0.3], [0, 0, 0], [0.05, 0, 0.15], [0, 0, -0.3]])
    warps = GroundTruthWarps(rigid.pose(np.tile(np.eye(3), (4, 1, 1)), shifts) @ start)
    rows, estimated = localize(warps, "method_1")
    assert [row["source"] for row in rows] == ["essential"] * 3
    assert len(warps.calls) == 3
    assert "FISHEYE" not in localize.result["camera_model"]
    true = np.diff(shifts, axis=0)
    expected = 10 * true / np.linalg.norm(true, axis=1, keepdims=True) * np.sign(true[:, 2:])
    np.testing.assert_allclose(estimated[:, :3, 3], expected, atol=0.7)


def test_method_1_refuses_self_calibration(cli, tmp_path):
    """Method I's matches form no tracks, so they cannot determine a focal length."""
    source = walks.save(tmp_path / "frames", list(map(walks.image, poses_at(0, 1))))
    flags = f"--out={tmp_path / 'out'}", "--config=localize/method_1"
    assert "give --intrinsics" in cli.refuses("localize", *source, *flags)


@pytest.mark.parametrize(("seconds", "source"), [(59, "essential"), (61, "none")])
def test_outside_a_model_a_long_pause_is_no_motion(localize, tmp_path, seconds, source):
    (tmp_path / "times.txt").write_text(f"0\n{seconds}\n")
    rows, estimated = localize(
        GroundTruthWarps(poses_at(0, 1)), "method_2", f"--times={tmp_path / 'times.txt'}"
    )
    assert (rows[0]["source"], lengths(estimated)[0]) == (
        source,
        pytest.approx(10 * (seconds < 60)),
    )


def test_rematching_on_crops_is_only_for_the_pair_that_needs_it(localize):
    warps = GroundTruthWarps(poses_at(0, 1, 2, 3), blind=({1, 2},))
    rows, estimated = localize(warps, "roma_sfm", "--config.effort.enough=100")
    assert [warps.calls.count((n, n + 1)) for n in range(3)] == [1, 9, 1]
    assert "none" not in [row["source"] for row in rows]
    assert walks.errors(estimated, warps.poses)[0].max() < 0.015


def test_method_2b_joins_two_models_by_the_user_s_loop_closures(localize, tmp_path):
    steps = (0, 1, 2, 3, 12, 10.5, 9, 7.5, 6, 4.5)
    warps = GroundTruthWarps(poses_at(*steps), blind=({3, 4}, {3, 9}, {2, 9}))
    flags = "--config.effort.crops=never", "--config.verification.min_inliers=25"
    assert localize(warps, "method_2", *flags)[0][3]["source"] == "none"
    (tmp_path / "pairs.csv").write_text(
        "First;Second\r\n9.PNG;3.png;0;0;320;300;10;0;320;320\r\n;;\r\n2;9;0;10;320;320;0;0;300;320\r\n"
    )
    rows, estimated = localize(
        warps, "method_2b", *flags, f"--config.pairs.extra={tmp_path / 'pairs.csv'}"
    )
    assert (rows[3]["source"], rows[3]["inliers"]) == ("sfm", "0")
    rotation, translation = walks.errors(estimated, warps.poses)
    assert rotation[3] < 0.04
    assert translation[3] < 0.15  # Of 1.2 m.


def test_a_loop_closure_of_low_certainty_is_dropped_after_one_warp(localize, monkeypatch):
    monkeypatch.setattr(view_graph, "loop_closure_pairs", lambda *_: [(0, 2), (0, 3)])
    warps = GroundTruthWarps(poses_at(0, 1, 2, 3), blind=({0, 3},))
    localize(warps, "method_2a")
    assert (warps.calls.count((0, 2)), warps.calls.count((0, 3))) == (9, 1)


def test_the_challenge_s_table_goes_in_and_out(localize, tmp_path):
    warps, data = GroundTruthWarps(poses_at(0, 1, 2, 3, 6, 7, 8)), tmp_path / "data"
    walks.save(data / "train_images-1", warps.views[:4], name="a{}.png")
    walks.save(data / "train_images-2", warps.views[4:], name="b{}.png")
    fx, fy, cx, cy = CAMERA
    (data / "intrinsic_parameters.json").write_text(
        json.dumps({"fx": fx, "fy": fy, "Cx": cx, "Cy": cy})
    )
    true = np.linalg.inv(warps.poses)
    true[:, :3, 3] = true[:, :3, 3] * 60 + [3e5, 1.4e6, 20]
    angles = Rotation.from_matrix(true[:, :3, :3]).as_euler("ZYX", degrees=True)[:, ::-1]
    names = [("a", 1, n) for n in range(4)] + [("b", 2, n) for n in range(3)]
    rows = [
        [f"{letter}{n}.png", str(drive), f"2022-03-01 10:0{drive}:0{n}.250", *pose[:3, 3], *turn]
        for (letter, drive, n), pose, turn in zip(names, true, angles, strict=True)
    ]
    order, heading = (
        [4, 5, 6, 1, 0, 2, 3],
        "Filename,TrajectoryId,Timestamp,Easting,Northing,Height,Roll,Pitch,Yaw",
    )
    lines = [heading, *(",".join(map(str, rows[n])) for n in order)]
    (data / "train_labels.csv").write_text("\n".join(lines))
    localize(warps, "method_2", source=[data / "train_labels.csv"])

    with (tmp_path / "out" / "submission.csv").open() as file:
        first, *written = csv.reader(file)
    assert ",".join(first) == heading
    assert [row[:3] for row in written] == [rows[n][:3] for n in order]
    values = np.array([row[3:] for row in written], float)[np.argsort(order)]
    estimated = rigid.pose(
        Rotation.from_euler("ZYX", values[:, :2:-1], degrees=True).as_matrix(), values[:, :3]
    )
    inv, steps = np.linalg.inv, [0, 1, 2, 4, 5]
    error = np.array(
        [inv(inv(estimated[n + 1]) @ estimated[n]) @ inv(true[n + 1]) @ true[n] for n in steps]
    )
    rotation = np.arccos((np.trace(error[:, :3, :3], axis1=1, axis2=2) - 1) / 2).mean()
    assert localize.result["pairs"] == 5
    assert localize.result["mean_rotation_rad"] == pytest.approx(rotation, rel=1e-3)
    assert localize.result["mean_translation_m"] == pytest.approx(lengths(error).mean(), rel=1e-3)
    assert rotation < 0.008


def test_a_model_that_sees_no_motion_measures_none(cli, tmp_path, monkeypatch):
    still = {"flow": np.zeros((walks.SIZE, walks.SIZE, 2))}
    monkeypatch.setattr(matchers, "_flow_predictor", lambda _: lambda *_: still)
    source = walks.save(tmp_path / "frames", map(walks.image, poses_at(0, 1, 1)))
    flags = "--config=localize/flow_sfm", "--config.matcher.model=blind"
    cli("localize", *source, f"--out={tmp_path / 'out'}", INTRINSICS, *flags)
    assert [row["source"] for row in walks.motions(tmp_path / "out")[0]] == ["none", "essential"]


def test_a_flow_model_localizes(cli, tmp_path, monkeypatch):
    """OpenCV's DIS stands in for a well-trained model."""

    def predict(*both):
        dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        return {
            "flow": dis.calc(*(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in both), None)
        }

    monkeypatch.setattr(matchers, "_flow_predictor", lambda _: predict)
    poses = poses_at(*np.arange(8) / 2)
    source = walks.save(tmp_path / "frames", map(walks.image, poses))
    flags = "--config=localize/flow_sfm", "--config.matcher.model=dis"
    assert cli("localize", *source, f"--out={tmp_path / 'out'}", INTRINSICS, *flags)["sfm"] == 7
    rotation, translation = walks.errors(walks.motions(tmp_path / "out")[1], poses)
    assert rotation.mean() < 0.005
    assert translation.mean() < 0.015
