"""Camera poses stored as matrices in text."""

import numpy as np
import pytest

from croco_jax.errors import InputError
from croco_jax.formats import calibration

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


@pytest.mark.parametrize("shape", ["rows: 1\n   cols: 2", "rows: 3"])
def test_a_matrix_with_more_numbers_than_its_shape_is_refused(tmp_path, shape):
    text = f"%YAML:1.0\n---\nP1: !!opencv-matrix\n   {shape}\n   dt: d\n   data: {[1.5] * 12}\n"
    (path := tmp_path / "stereo.yml").write_text(text)
    with pytest.raises(InputError, match="'P1' do not fit its shape"):
        calibration.read_stereo([path], (48, 64))
