"""`croco-jax pairs` on videos and folders of photos."""

import shutil

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.data.readers import seven_scenes
from croco_jax.formats import images
from croco_jax.geometry import covisibility, rigid, sampling
from tests import walks
from tests.prepare.helpers import ground_truth_overlap, records


def test_keyframes_skip_still_and_blurred_frames_and_no_pair_crosses_a_cut(
    cli, tmp_path, views, poses
):
    # After the cut comes the same room, from far enough round that it still would match.
    shown = [*range(6), *[6] * 8, *range(7, 12), *range(5, -1, -1)]
    frames = [views[n] for n in shown]
    frames[3] = cv2.GaussianBlur(frames[3], (0, 0), 4)
    path = walks.save_video(tmp_path / "in" / "My walk.AVI", frames)
    result = cli("pairs", path, f"--out={tmp_path / 'out'}", "--min_overlap=0.4")
    assert result["unchanged_frames"] >= 7
    assert (result["blurred_frames"], result["cuts"]) == (1, 1)
    pairs = records(tmp_path / "out")
    used = {index for record in pairs for index in (record.first_index, record.second_index)}
    assert not used & {3, *range(7, 14)}
    assert len(used) >= 15
    assert all((r.first_index < 19) == (r.second_index < 19) for r in pairs)
    ground_truth = [
        ground_truth_overlap(poses[shown[r.first_index]], poses[shown[r.second_index]])
        for r in pairs
    ]
    assert min(ground_truth) > 0.3
    assert np.abs(np.subtract(ground_truth, [r.overlap for r in pairs])).mean() < 0.15
    assert pairs[0].first_name == f"My walk.AVI#{pairs[0].first_index}"
    stored = images.read_image(pairs[0].second).astype(int)
    assert np.abs(stored - sampling.resize(frames[pairs[0].second_index], (256, 256))).mean() < 8
    assert result.get("no_parallax", 0) < len(pairs) / 3


def test_a_pan_is_counted_as_without_parallax(cli, tmp_path):
    rotations = Rotation.from_euler("y", np.arange(6)[:, None] * 5, degrees=True).as_matrix()
    frames = map(walks.image, rigid.pose(rotations, np.zeros(3)) @ walks.pose(0))
    walks.save(tmp_path / "pan", frames, name="img_{}.jpg", quality=95)
    result = cli("pairs", tmp_path / "pan", f"--out={tmp_path / 'out'}")
    assert result["no_parallax"] >= 0.9 * result["pairs"] > 5
    assert "have no parallax" in cli.stderr
    assert cli("pairs", tmp_path / "pan", f"--out={tmp_path / 'out'}") == result


def test_a_folder_of_footage_with_a_bad_video_and_photos_named_like_a_pair(cli, tmp_path, views):
    walks.save(tmp_path / "in" / "a", views[:8:2], name="{}.bmp")
    walks.save(tmp_path / "in" / "a", views[8:11], name="beach_{}.jpg")
    (tmp_path / "in" / "bad.mp4").write_text("no video")
    out = f"--out={tmp_path / 'out'}"
    assert cli("pairs", tmp_path / "in", out)["pairs"] > 5
    assert "bad.mp4: cannot be read as a video" in cli.stderr
    for n, name in enumerate("bc"):  # Of equal names and sizes, yet no moved copies.
        walks.save(tmp_path / name / "images", views[n : 8 + n : 2], name="{}.bmp")
        assert cli("pairs", tmp_path / name / "images", out)["scenes"] == 2 + n


def test_a_camera_that_never_moves_gives_no_pairs(cli, tmp_path, views):
    path = walks.save_video(tmp_path / "still.avi", [views[0]] * 5)
    assert "stood still" in cli.refuses("pairs", path, f"--out={tmp_path / 'out'}")


@pytest.mark.long
def test_pairs_from_real_photos_overlap_by_their_ground_truth_depth(cli, tmp_path, real_data):
    capture = real_data / "7scenes" / "redkitchen" / "seq-01"
    shutil.copytree(capture, tmp_path / "photos", ignore=shutil.ignore_patterns("*.png", "*.txt"))
    cli("pairs", tmp_path / "photos", f"--out={tmp_path / 'out'}", "--max_pairs=150")
    views = {view.index: view for view in seven_scenes.read(capture, capture)}

    def surface(index):
        view = views[index]
        depth, camera = view.read_depth()[::4, ::4], view.depth_camera.strided(4)
        return covisibility.Surface(depth, camera, view.cam_from_world)

    pairs = records(tmp_path / "out")
    ground_truth = np.array(
        [covisibility.overlap(surface(r.first_index), surface(r.second_index)) for r in pairs]
    )
    assert len(pairs) == 150
    assert np.mean(ground_truth >= 0.3) >= 0.9
    assert np.ptp(np.percentile(ground_truth, [5, 95])) > 0.3
    assert np.median([abs(r.first_index - r.second_index) for r in pairs]) >= 20
