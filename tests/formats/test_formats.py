import numpy as np
import PIL.Image
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import calibration, images, trajectories
from tests.helpers import save, wall_image

POSE = "0 0 1 1.5\n1 0 0 -2.25\n0 1 0 3\n0 0 0 1\n"
FORMS = {
    "crlf and a byte-order mark": "\ufeff" + POSE.replace("\n", "\r\n"),
    "tabs, also trailing": POSE.replace(" ", "\t").replace("\n", "\t\n"),
    "commas": POSE.replace(" ", ","),
    "commas and spaces": POSE.replace(" ", ", "),
    "quoted": "".join('"' + line.replace(" ", '","') + '"\n' for line in POSE.splitlines()),
    "semicolons and decimal commas": POSE.replace(" ", ";").replace(".", ","),
    "empty rows": "\n" + POSE.replace("\n", "\n;;;\n\n"),
    "a title and a comment": "Pose of frame 1\n# camera to world\n" + POSE,
    "one line": POSE.replace("\n", " "),
    "three rows": POSE.removesuffix("0 0 0 1\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_pose_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "pose.txt").write_bytes(FORMS[form].encode())
    expected = np.linalg.inv(np.loadtxt(POSE.splitlines()))
    np.testing.assert_allclose(calibration.read_cam_from_world(tmp_path / "pose.txt"), expected)


@pytest.mark.parametrize("value", ["-inf", "NaN", "-1.#INF", "-nan(ind)", "0"])
def test_lost_tracking_gives_no_pose(tmp_path, value):
    (tmp_path / "pose.txt").write_text(f"{value} {value} {value} {value}\n" * 4)
    assert calibration.read_cam_from_world(tmp_path / "pose.txt") is None


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (b"", "is no 4x4"),
        (POSE[:-4].encode(), "is no 4x4"),
        (POSE.replace("3", "three").encode(), "line 3"),
        (POSE.encode("utf-16"), "save it as UTF-8"),
        (b"0 1 0 0\n0 0 1 0\n1 0 0 0\n1.5 -2.25 3 1\n", "not a rigid motion"),
        (POSE.replace("1 0 0", "2 0 0").encode(), "not a rigid motion"),
    ],
)
def test_a_broken_pose_is_named(tmp_path, content, shown):
    (tmp_path / "pose.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"pose.txt.*{shown}"):
        calibration.read_cam_from_world(tmp_path / "pose.txt")


def test_a_trajectory_is_interpolated_but_not_across_a_gap(tmp_path):
    half = np.sqrt(0.5)
    rows = ["timestamp tx ty tz qx qy qz qw", f"1.08 2 0 0 0 0 {half} {half}", "1 0 0 0 0 0 0 1"]
    (tmp_path / "t.txt").write_text("\n".join([*rows, "5 9 9 9 0 0 0 1"]))
    poses = trajectories.read_tum_poses(tmp_path / "t.txt", np.array([0.5, 1.04, 3, 5.01, 6]))
    assert [pose is not None for pose in poses] == [False, True, False, True, False]
    expected = [[half, -half, 0, 1], [half, half, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(np.linalg.inv(poses[1]), expected, atol=1e-9)


def test_both_marks_of_missing_depth_are_holes(tmp_path):
    save(tmp_path / "d.png", np.array([[0, 1500, 65535]], np.uint16))
    assert images.read_depth(tmp_path / "d.png", 1000).tolist() == [[0, 1.5, 0]]


def test_grey_alpha_and_sixteen_bit_images_become_rgb(tmp_path):
    grey = wall_image(0)[..., 0]
    for stored in (grey, grey.astype(np.uint16) * 257, np.dstack([grey] * 3 + [grey * 0 + 255])):
        save(tmp_path / "a.png", stored)
        np.testing.assert_array_equal(images.read_image(tmp_path / "a.png"), np.dstack([grey] * 3))


def test_a_truncated_jpeg_is_an_error(tmp_path):
    PIL.Image.fromarray(wall_image(0)).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:-400])
    with pytest.raises(images.UnreadableImageError, match=r"a\.jpg.*truncated"):
        images.read_image(tmp_path / "a.jpg")
