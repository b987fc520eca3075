"""`croco-jax pairs` on videos and folders of photos."""

import itertools
import shutil

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.readers import seven_scenes
from croco_jax.data.rooms.furnishing import Label
from croco_jax.formats import images
from croco_jax.geometry import covisibility, rigid, sampling
from croco_jax.prepare.pairs import parts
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


def noisy(image, rng, sigma=2):
    return (image + rng.normal(0, sigma, image.shape)).clip(0, 255).astype(np.uint8)


def plain_and_blurred(steps, room=0):
    """Renders the walk with blank walls, floor and ceiling, half the contrast and motion blur."""
    rng, renderer, frames = np.random.default_rng(room), walks.room(room)[0], []
    for step in steps:
        pose = walks.pose(step, room)
        image = renderer.image(pose, 160).astype(np.float32)
        image[renderer.labels(pose, 160) <= Label.CEILING] = 180
        frames.append(noisy(64 + cv2.blur(image, (9, 1) if step % 2 else (1, 9)) / 2, rng))
    return frames


def test_a_plain_blurred_room_gives_most_of_its_pairs_and_none_with_another_room(cli, tmp_path):
    count = 14
    frames = plain_and_blurred(range(count)) + plain_and_blurred(range(4), room=1)
    walks.save(tmp_path / "in", frames)
    cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}")
    found = {
        frozenset((r.first_index, r.second_index)): r.overlap for r in records(tmp_path / "out")
    }
    assert all(min(pair) >= count or max(pair) < count for pair in found)
    true = {
        frozenset(pair): ground_truth_overlap(*map(walks.pose, pair))
        for pair in itertools.combinations(range(count), 2)
    }
    scored = found.keys() & true.keys()
    good = {pair for pair, overlap in true.items() if overlap >= 0.5}
    assert len(scored & good) >= 0.4 * len(good)
    assert len(scored & good) >= 0.9 * len(scored)
    assert np.mean([abs(found[pair] - true[pair]) for pair in scored]) < 0.08


@pytest.mark.parametrize("kind", ["blank", "noise", "clouds", "wallpaper", "standstill"])
def test_photos_without_evidence_of_a_second_viewpoint_give_no_pairs(cli, tmp_path, views, kind):
    rng = np.random.default_rng(0)

    def clouds(cells, side):
        coarse = rng.uniform(0, 255, (cells, cells, 3))
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)

    wallpaper = np.tile(clouds(6, 40), (5, 5, 1))
    photo = {
        "blank": lambda: np.full((200, 200, 3), 150) + rng.normal(0, 0.1) * np.arange(200)[:, None],
        "noise": lambda: rng.uniform(0, 255, (200, 200, 3)),
        "clouds": lambda: clouds(10, 200),
        "wallpaper": lambda: np.roll(wallpaper, rng.integers(40, size=2), (0, 1)),
        "standstill": lambda: cv2.blur(views[0], tuple(1 + 2 * rng.integers(6, size=2))),
    }[kind]
    walks.save(tmp_path / "in", [noisy(photo(), rng, 4) for _ in range(8)])
    assert "gives no pairs" in cli.refuses("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}")


def test_pairs_of_the_first_miner_stay_until_the_settings_change(cli, tmp_path, views, monkeypatch):
    walks.save(tmp_path / "in", views[:5])
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(parts, "_with_miner", lambda settings, _: settings)
        cli("pairs", tmp_path / "in", f"--out={out}")

    def content():
        return PairDataset.open(out).fingerprint, (out / "pairs.csv").read_text()

    before = content()
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    for _ in range(2):  # It is mined again because it has moved, and then because it is damaged.
        cli("pairs", moved, f"--out={out}")
        assert "an earlier release mined" in cli.stderr
        assert content() == before
        next(out.glob("parts/*/*array_record*")).write_bytes(b"")
    cli("pairs", moved, f"--out={out}", "--max_pairs=999")  # This cap is never reached.
    assert "miner was 1" in cli.stderr
    assert content() != before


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
