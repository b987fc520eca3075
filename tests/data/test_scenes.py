"""Every verb opens a scene the same way, and refuses the same mistakes in it."""

import itertools
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from croco_jax.data import sources, stereo_frames
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.data.readers import photos
from croco_jax.data.scene import Scene, View
from croco_jax.errors import InputError
from croco_jax.formats import images, timestamps
from croco_jax.formats.timestamps import FrameNames
from croco_jax.prepare.pairs import inputs
from tests import rigs, walks
from tests.helpers import save
from tests.labelled import samples, texture

OPENGL = np.diag([1, -1, -1, 1])
STEPS = np.arange(8) * 0.5
CONVENTIONS = [
    (np.linalg.inv, "inverted"),
    (lambda pose: pose @ OPENGL, "OpenGL"),
    (lambda pose: np.linalg.inv(pose @ OPENGL), "inverted"),
]


def commands(source, out):
    train = "train", f"--workdir={out}", f"--config.data.path={source}"
    verbs = [(verb, source, f"--out={out}") for verb in ("pairs", "pack", "localize")]
    return [*verbs, *((*train, f"--config={task}/tiny") for task in ("flow", "pose", "depth"))]


@pytest.mark.parametrize(
    ("spoilt", "shown"),
    [
        ({"change": np.linalg.inv}, "inverted"),
        ({"change": lambda pose: pose @ OPENGL}, "OpenGL"),
        ({"units": 5000}, "factor of 5"),
        ({"units": 100}, "factor of 10"),
    ],
)
def test_every_verb_names_a_capture_s_mistake(cli, tmp_path, spoilt, shown):
    source = walks.save_capture(tmp_path / "room", STEPS, **spoilt)
    for n in range(6):
        assert shown in cli.refuses(*commands(source, tmp_path / f"out{n}")[n])


def test_the_unit_and_the_median_depth_are_printed(cli, tmp_path):
    source = walks.save_capture(tmp_path / "room", STEPS)
    maps = np.array([cv2.imread(str(path), -1) for path in source.glob("*/*.depth.png")])
    said = f"depth is read as millimetres, and its median is {np.median(maps) / 1000:.3g} m"
    for command in commands(source, tmp_path / "out")[:2]:
        cli(*command)
        assert said in cli.stderr


def test_a_dataset_s_intrinsics_are_assumed_only_where_the_depth_confirms_them(tmp_path):
    def capture(name, focal):
        """Its 640x480 images are cut from square ones, whose focal length is 0.866 sides."""
        side = round(focal / 0.866 / 2) * 2
        folder = tmp_path / name
        for n, step in enumerate(STEPS[::2] * 1.5):
            depth = walks.room()[0].depth(walks.pose(step), side) * 1000
            rows, columns = (slice((side - s) // 2, (side + s) // 2) for s in (480, 640))
            save(folder / f"frame-{n:06d}.depth.png", depth[rows, columns].astype(np.uint16))
            save(folder / f"frame-{n:06d}.color.jpg", np.zeros((480, 640, 3), np.uint8))
            save(folder / f"frame-{n:06d}.pose.txt", np.linalg.inv(walks.pose(step)))
        return list(sources.find_scenes(folder, [sources.RGBD]))

    assert sources.open_scenes(capture("kinect", 585))[0].views[0].depth_camera.fx == 585
    with pytest.raises(InputError, match=r"camera-intrinsics\.txt"):
        sources.open_scenes(capture("other", 800))


@pytest.mark.parametrize("size", [(40, 48), (480, 640)])
def test_rgb_beside_depth_is_not_taken_for_nyu(tmp_path, size):
    save(tmp_path / "street/rgb/0.png", texture(0, size))
    save(tmp_path / "street/depth/0.png", np.full(size, 13_800, np.uint16))
    with pytest.raises(InputError, match=r"unit of its depth maps is unknown.*depth-units\.txt"):
        samples(tmp_path / "street", "depth")
    (tmp_path / "street/depth-units.txt").write_text("1000")
    np.testing.assert_allclose(samples(tmp_path / "street", "depth")[0]["depth"], 13.8)


@pytest.mark.parametrize(("change", "shown"), CONVENTIONS)
def test_localize_names_the_convention_of_wrong_ground_truth(cli, tmp_path, change, shown):
    poses = [np.linalg.inv(change(np.linalg.inv(walks.pose(step)))) for step in range(4)]
    source = walks.save(tmp_path / "walk", walks.views(4), poses)
    assert shown in cli.refuses("localize", *source, f"--out={tmp_path / 'out'}")


def test_ground_truth_in_millimetres_is_too_fast(cli, tmp_path):
    poses = [walks.pose(step) for step in range(4)]
    for pose in poses:
        pose[:3, 3] *= 1000
    truth = walks.save(tmp_path / "walk", walks.views(4), poses)[1]
    video = walks.save_video(tmp_path / "walk.avi", walks.views(4))
    assert "in metres" in cli.refuses("localize", video, truth, f"--out={tmp_path / 'out'}")


@pytest.mark.parametrize(("join", "shown"), [(np.hstack, "side by side"), (np.vstack, "above")])
def test_two_views_in_one_frame_are_refused(cli, tmp_path, join, shown):
    to_right = np.eye(4) - 0.1 * np.eye(4, k=3)
    frames = [join([walks.views(4)[n], walks.image(to_right @ walks.pose(n))]) for n in range(3)]
    video = walks.save_video(tmp_path / "stereo.avi", frames)
    for verb in ("localize", "pairs"):
        assert shown in cli.refuses(verb, video, f"--out={tmp_path / verb}")


def test_depth_maps_masks_and_smaller_copies_are_not_mined(cli, tmp_path):
    root = tmp_path / "capture"
    for n, image in enumerate(walks.views(4)):
        grey = image[..., 1]
        save(root / f"photos/{n}.png", image)
        save(root / f"photos/{n}_mask.png", grey // 128 * 255)
        save(root / f"half/{n}.jpg", cv2.resize(image, (160, 160), interpolation=cv2.INTER_AREA))
        save(root / f"photos/{n}.tif", grey.astype(np.uint16) * 9)
        save(root / f"SegmentationClass/{n}.png", grey // 64)
        save(root / f"z/{n}.png", grey.astype(np.uint16) * 9)
        save(root / f"depth_vis/{n}.png", cv2.applyColorMap(grey, cv2.COLORMAP_TURBO))
        save(root / f"masks/all/m{9 + n}.png", grey // 128 * 255)
        save(root / f"other camera/{n}.png", walks.image(walks.pose(n + 9))[:300, :300])
    (root / "half/1.jpg").unlink()
    cli("pairs", root, f"--out={tmp_path / 'out'}", "--min_overlap=0.3")
    records = PairDataset.open(tmp_path / "out")[:]
    assert {record.scene for record in records} == {"capture/photos", "capture/other camera"}
    assert not any(
        word in r.first_name + r.second_name for r in records for word in ("mask", "tif")
    )


def test_photos_with_everyday_words_in_their_names_stay(tmp_path):
    names = ["conf_room/{}", "normal/{}", "dark/{}", "all/kitchen_{}", "all/conf_room_{}"]
    for seed, (name, n) in enumerate(itertools.product(names, range(2))):
        save(tmp_path / f"{name.format(n)}.jpg", texture(seed))
    save(tmp_path / "all/lava flow.jpg", texture(99))
    (tmp_path / "all/transforms.json").write_text('{"resize": 256}')
    assert len(inputs.find_sources([str(tmp_path)])) == 4
    assert len(photos.views(tmp_path / "all", tmp_path)) == 5


def nerfstudio(folder, change=lambda pose: pose @ OPENGL):
    frames = []
    for n, image in enumerate(walks.views(4)):
        save(folder / f"images/frame_{n:05d}.png", image)
        save(folder / f"images_2/frame_{n:05d}.png", image[::2, ::2])
        matrix = change(np.linalg.inv(walks.pose(n))).tolist()
        frames.append({"file_path": f"images/frame_{n:05d}.png", "transform_matrix": matrix})
    camera = {"fl_x": walks.CAMERA.fx, "fl_y": walks.CAMERA.fy, "cx": 160, "cy": 160}
    stored = camera | {"w": 320, "h": 320, "frames": frames[::-1]}
    (folder / "transforms.json").write_text(json.dumps(stored))
    return folder


def test_a_nerfstudio_project_is_one_scene_with_its_poses(cli, tmp_path):
    project = nerfstudio(tmp_path / "project")
    [scene] = sources.open_scenes(list(sources.find_scenes(project, [sources.NERFSTUDIO])))
    for n, view in enumerate(scene.views):
        np.testing.assert_allclose(view.cam_from_world, walks.pose(n), atol=1e-9)
        np.testing.assert_allclose(view.camera, walks.CAMERA)
    result = cli("pairs", project, f"--out={tmp_path / 'out'}", "--min_overlap=0.3")
    assert result["scenes"] == len(read_parts(tmp_path / "out")) == 1 and result["pairs"] >= 3
    night = nerfstudio(tmp_path / "night")
    save(night / "images/frame_00001.png", walks.views(4)[1] // 2)
    assert len(inputs.find_sources([str(project), str(night)])) == 2
    wrong = nerfstudio(tmp_path / "wrong", lambda pose: pose)
    assert "must have OpenGL's axes" in cli.refuses("pairs", wrong, f"--out={tmp_path / 'out'}")
    (project / "transforms.json").write_text('{"frames": [{}]}')
    assert "file_path" in cli.refuses("pairs", project, f"--out={tmp_path / 'out'}")


@pytest.mark.parametrize(
    ("form", "counted"),
    [
        ("frame_{:08d}.png", True),
        ("20240131_12{:02d}.png", False),
        ("24013112{:04d}.png", False),
        ("{:010d}.png", True),
        ("IMG_20240131_12{:04d}.jpg", False),
    ],
)
def test_uneven_frame_numbers_are_a_clock_unless_they_are_times_of_day(form, counted):
    views = [View(form.format(n), n, None) for n in (1, 2, 5)]
    assert Scene("", Path(), Path(), views).clock == ([1, 2, 5] if counted else None)


def read_times(tmp_path, values, heading=""):
    (tmp_path / "times.csv").write_text("\n".join([heading, *map(str, values)]))
    return timestamps.read_timestamps(
        tmp_path / "times.csv", FrameNames(list("abc"), [0, 1, 2], [0, 1, 2])
    )


@pytest.mark.parametrize("seconds", [1, 120, 1800, 7200])
def test_a_count_of_days_is_not_taken_for_seconds(tmp_path, seconds):
    days = 45322.5 + np.array([0, 1, 3]) * seconds / 86400
    with pytest.raises(InputError, match="count of days"):
        read_times(tmp_path, days.round(8))
    for heading in ("time (days)", "Date"):
        found = read_times(tmp_path, days, heading)
        np.testing.assert_allclose(np.diff(found), [seconds, 2 * seconds], atol=1e-4)


def test_seconds_of_a_day_are_seconds_and_unsorted_times_are_refused(tmp_path):
    for values in ([45322.5, 45322.6, 45322.8], [45322.503711, 45322.607348, 45322.711093]):
        assert read_times(tmp_path, values).tolist() == values
    with pytest.raises(InputError, match="turns round"):
        read_times(tmp_path, [0, 10, 2])


def test_localize_refuses_a_video_that_is_cut_short(cli, tmp_path):
    video = walks.save_video(tmp_path / "walk.avi", walks.views(4) * 4)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "cut short" in cli.refuses("localize", video, f"--out={tmp_path / 'out'}")


def exchange(footage, number):
    left, right = (footage / side / f"{side}_{number}.png" for side in ("left", "right"))
    content = left.read_bytes()
    shutil.copyfile(right, left)
    right.write_bytes(content)


@pytest.mark.parametrize("raw", [True, False])
def test_cameras_swapped_in_the_last_third_are_refused(cli, tmp_path, raw):
    footage = rigs.write_rig(tmp_path / "rig", "ros", raw=raw, count=6)
    for number in (13, 14):
        exchange(footage, number)
    assert "left_13.png: the cameras are swapped" in cli.refuses(
        "hints", footage, f"--out={tmp_path / 'out'}"
    )


def test_hints_finds_one_swapped_pair_among_many(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("croco_jax.data.validation._STEREO_PAIRS", 2)
    exchange(footage := rigs.write_rig(tmp_path / "rig", "ros", raw=False), 10)
    assert "left_10.png: the cameras are swapped" in cli.refuses(
        "hints", footage, f"--out={tmp_path / 'out'}"
    )


def four_term_rig(folder, fisheye, painted=texture):
    """Two wide cameras, 20 cm apart and 2 m before a wall."""
    matrix, terms = (
        np.array([[150, 0, 128], [0, 150, 96], [0, 0, 1.0]]),
        np.array([-0.03, 0.01, 0, 0]),
    )
    pixels = np.stack(np.indices(rigs.SIZE)[::-1], -1).reshape(-1, 1, 2).astype(float)
    rays = (cv2.fisheye if fisheye else cv2).undistortPoints(pixels, matrix, terms)
    for side, name in enumerate(("left", "right")):
        at = (rays.reshape(*rigs.SIZE, 2) * 2 + [0.2 * side, 0]) * 35 + 160
        save(folder / name / "0.png", cv2.remap(painted(0, (320, 320)), at.astype("f4"), None, 2))
    lenses = {"K1": matrix, "K2": matrix, "D1": terms, "D2": terms}
    rigs.write_opencv(folder / "rig.yml", **lenses, R=np.eye(3), T=np.array([[-0.2], [0], [0]]))
    return folder


@pytest.mark.parametrize("fisheye", [True, False])
def test_the_images_tell_whether_four_terms_are_a_fisheye_s(cli, tmp_path, fisheye):
    footage = four_term_rig(tmp_path / "rig", fisheye)
    cli("hints", footage, f"--out={tmp_path / 'out'}")
    rig = stereo_frames.open_footage(str(footage))[0].rig
    disparity = images.read_16_bit(tmp_path / "out/left/0.png") / 65535 * rig.size[1]
    depth = rig.camera.fx * rig.baseline / disparity[disparity > 0]
    assert np.percentile(depth, [10, 90]) == pytest.approx(2, rel=0.03)


def chessboard(_, size):
    squares = (np.indices(size) // 16).sum(axis=0) % 2 * 200 + 20
    return cv2.GaussianBlur(np.dstack([squares] * 3).astype(np.uint8), (3, 3), 0)


def test_a_repeating_pattern_is_no_evidence_against_a_calibration(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(rigs, "texture", chessboard)
    cli("hints", rigs.write_rig(tmp_path / "rig"), f"--out={tmp_path / 'out'}")
    assert "baseline 0.063 m" in cli.stderr
    assert PIL.Image.open(tmp_path / "out/preview.png").width > 700


def test_what_blank_images_cannot_tell_the_user_is_asked(cli, tmp_path):
    footage = four_term_rig(tmp_path / "rig", True, lambda _, size: np.zeros((*size, 3), np.uint8))
    with pytest.raises(InputError, match=r"fisheye\.txt"):
        stereo_frames.open_footage(str(footage))
    (footage / "fisheye.txt").touch()
    assert stereo_frames.open_footage(str(footage))[0].rig.lenses[0].fisheye


def test_a_baseline_of_over_a_metre_must_be_confirmed(tmp_path):
    footage = rigs.write_rig(tmp_path / "rig", count=1)
    text = (footage / "opencv.yml").read_text()
    (footage / "opencv.yml").write_text(text[: text.index("T: ")])
    rigs.write_opencv(footage / "t.yml", T=rigs.rectification(2.5)[0][1])
    with pytest.raises(InputError, match="squares of the board"):
        stereo_frames.open_footage(str(footage))
    (footage / "metres.txt").touch()
    assert stereo_frames.open_footage(str(footage))[0].rig.baseline == pytest.approx(2.5)
