"""The paper's methods, from the true warps of a rendered room with noise and outliers added."""

import csv
import dataclasses
import json
import zlib

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import matchers
from croco_jax.matching import dense
from croco_jax.matching.matcher import MatchImage
from tests import walks
from tests.walks import CAMERA, INTRINSICS, SIZE

CELLS = 96


@dataclasses.dataclass
class TrueWarps:
    """Frames are told apart by their pixels."""

    poses: np.ndarray
    calls: list = dataclasses.field(default_factory=list)
    blind: tuple = ()  # Pairs of which the whole pictures do not match.

    def __post_init__(self):
        self.views = [walks.image(pose) for pose in self.poses]
        self.depths = [walks.room()[0].depth(pose, SIZE) for pose in self.poses]

    def number(self, picture):
        at = np.indices((16, 16)).reshape(2, -1).T * 16
        x, y = picture.whole.to_stored(at).round().astype(int).T
        sample = picture.whole.read()[at[:, 1], at[:, 0]]
        return next(n for n, view in enumerate(self.views) if (view[y, x] == sample).all())

    def one_way(self, own, other):
        a, b = self.number(own), self.number(other)
        rng = np.random.default_rng(zlib.crc32((own.key + other.key).encode()))
        stored = dense.to_pixels(own, dense.cell_centres((CELLS, CELLS)).reshape(-1, 2))

        def depth(frame, at):
            at = np.nan_to_num(at).astype("f4").reshape(CELLS, CELLS, 2)
            return cv2.remap(self.depths[frame], at, None, cv2.INTER_LINEAR).reshape(-1, 1)

        rays = np.hstack([(stored - CAMERA[2:]) / CAMERA[:2], np.ones((len(stored), 1))])
        points = rigid.transform(
            self.poses[b] @ np.linalg.inv(self.poses[a]), rays * depth(a, stored)
        )
        seen = np.nan_to_num(CAMERA.project(points), nan=-99)
        visible = other.shows(seen) & (np.abs(depth(b, seen)[:, 0] - points[:, 2]) < 0.05)
        visible &= own.parent is not None or other.parent is not None or {a, b} not in self.blind
        places = dense.to_normalized(other, seen + rng.normal(0, 0.3, seen.shape))
        wrong = rng.random((CELLS // 8, CELLS // 8)).repeat(8, 0).repeat(8, 1).ravel() < 0.15
        places[wrong] += rng.normal(0, 0.2, (wrong.sum(), 2))  # And as certain as the rest.
        shape = CELLS, CELLS
        return dense.Warp(places.clip(-1, 1).reshape(*shape, 2), 0.9 * visible.reshape(shape))

    def __call__(self, first, second):
        self.calls.append((self.number(first), self.number(second)))
        return self.one_way(first, second), self.one_way(second, first)

    def corners(self, picture):
        grey = cv2.cvtColor(picture.read(), cv2.COLOR_RGB2GRAY)
        return picture.to_stored(cv2.goodFeaturesToTrack(grey, 1500, 0.001, 3)[:, 0])


@pytest.fixture
def localize(cli, tmp_path, monkeypatch):
    """The command, with true warps and corners in place of the two networks."""

    def run(warps, config, *flags, source=None):
        monkeypatch.setattr(matchers, "load_roma", lambda _: (None, None))
        monkeypatch.setattr(matchers, "load_dedode", lambda *_: (None, None))
        monkeypatch.setattr(matchers.networks, "RomaWarper", lambda *_: warps)
        monkeypatch.setattr(matchers.networks, "DedodeDetector", lambda *_: warps.corners)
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
    warps = TrueWarps(poses_at(*range(7)))
    rows, ours = localize(warps, "method_2", "--show=1,2")
    assert [row["source"] for row in rows] == ["sfm"] * 6
    assert warps.calls[:-1] == [(n, n + 1) for n in range(6) for _ in range(9)]
    rotation, translation = walks.errors(ours, warps.poses)
    assert rotation.mean() < 0.005
    assert translation.mean() < 0.015  # Of steps of 0.15 m.
    assert np.median(lengths(ours)) == pytest.approx(10)
    assert cv2.imread(str(tmp_path / "out" / "warp.png")).std() > 20


def test_method_1_makes_every_step_ten_metres_backwards(localize):
    start = walks.pose(0)
    shifts = np.array([[0.03, 0, 0.3], [0, 0, 0], [0.05, 0, 0.15], [0, 0, -0.3]])
    warps = TrueWarps(rigid.pose(np.tile(np.eye(3), (4, 1, 1)), shifts) @ start)
    rows, ours = localize(warps, "method_1")
    assert [row["source"] for row in rows] == ["essential"] * 3
    assert len(warps.calls) == 3
    true = np.diff(shifts, axis=0)
    expected = 10 * true / np.linalg.norm(true, axis=1, keepdims=True) * np.sign(true[:, 2:])
    np.testing.assert_allclose(ours[:, :3, 3], expected, atol=0.7)


@pytest.mark.parametrize(("seconds", "source"), [(59, "essential"), (61, "none")])
def test_outside_a_model_a_long_pause_is_no_motion(localize, tmp_path, seconds, source):
    (tmp_path / "times.txt").write_text(f"0\n{seconds}\n")
    rows, ours = localize(
        TrueWarps(poses_at(0, 1)), "method_2", f"--times={tmp_path / 'times.txt'}"
    )
    assert (rows[0]["source"], lengths(ours)[0]) == (source, pytest.approx(10 * (seconds < 60)))


def test_extra_crops_are_spent_only_on_the_pair_that_needs_them(localize):
    warps = TrueWarps(poses_at(0, 1, 2, 3), blind=({1, 2},))
    rows, ours = localize(warps, "roma_sfm", "--config.effort.enough=100")
    assert [warps.calls.count((n, n + 1)) for n in range(3)] == [1, 9, 1]
    assert "none" not in [row["source"] for row in rows]
    assert walks.errors(ours, warps.poses)[0].max() < 0.015


def test_method_2b_joins_two_models_by_the_user_s_pairs(localize, tmp_path):
    steps = (0, 1, 2, 3, 12, 10.5, 9, 7.5, 6, 4.5)
    warps = TrueWarps(poses_at(*steps), blind=({3, 4}, {3, 9}, {2, 9}))
    flags = "--config.effort.crops=never", "--config.verification.min_inliers=25"
    assert localize(warps, "method_2", *flags)[0][3]["source"] == "none"
    (tmp_path / "pairs.csv").write_text(
        "First;Second\r\n9.PNG;3.png;0;0;320;300;10;0;320;320\r\n;;\r\n2;9;0;10;320;320;0;0;300;320\r\n"
    )
    rows, ours = localize(
        warps, "method_2b", *flags, f"--config.pairs.extra={tmp_path / 'pairs.csv'}"
    )
    assert (rows[3]["source"], rows[3]["inliers"]) == ("sfm", "0")
    rotation, translation = walks.errors(ours, warps.poses)
    assert rotation[3] < 0.04
    assert translation[3] < 0.15  # Of 1.2 m.


def test_a_revisit_of_low_certainty_is_dropped_after_one_warp(localize, monkeypatch):
    from croco_jax.localization import view_graph

    monkeypatch.setattr(view_graph, "loop_closure_pairs", lambda *_: [(0, 2), (0, 3)])
    warps = TrueWarps(poses_at(0, 1, 2, 3), blind=({0, 3},))
    localize(warps, "method_2a")
    assert (warps.calls.count((0, 2)), warps.calls.count((0, 3))) == (9, 1)


def test_the_challenge_s_table_goes_in_and_out(localize, tmp_path):
    warps, data = TrueWarps(poses_at(0, 1, 2, 3, 6, 7, 8)), tmp_path / "data"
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
    ours = rigid.pose(
        Rotation.from_euler("ZYX", values[:, :2:-1], degrees=True).as_matrix(), values[:, :3]
    )
    inv, steps = np.linalg.inv, [0, 1, 2, 4, 5]
    error = np.array([inv(inv(ours[n + 1]) @ ours[n]) @ inv(true[n + 1]) @ true[n] for n in steps])
    rotation = np.arccos((np.trace(error[:, :3, :3], axis1=1, axis2=2) - 1) / 2).mean()
    assert localize.result["pairs"] == 5
    assert localize.result["mean_rotation_rad"] == pytest.approx(rotation, rel=1e-3)
    assert localize.result["mean_translation_m"] == pytest.approx(lengths(error).mean(), rel=1e-3)
    assert rotation < 0.008


def test_a_flow_is_certain_where_it_is_confident_and_comes_back():
    there, back = np.zeros((2, 20, 40, 2))
    there[..., 0], back[..., 0], error = 4, -4, np.zeros((20, 40))
    back[:5, :, 0], error[15:] = -2, 4
    answers = iter([{"flow": there, "error": error}, {"flow": back}])
    picture = MatchImage.of(
        "", lambda: np.zeros((20, 40, 3), np.uint8), Lens.centred((20, 40), None)
    )
    warp, _ = dense.FlowWarper(lambda *_: next(answers), tolerance=0.05)(picture, picture)
    np.testing.assert_allclose(warp.certainty[[2, 10, 17, 10], [9, 9, 9, 37]], [0.5, 1, 1 / 16, 0])
    np.testing.assert_allclose(
        dense.to_pixels(picture, warp.places[10, 9:10]), [[13, 10]], atol=1e-4
    )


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
