"""Every verb refuses the same mistakes in depth, poses and footage, before it does any work."""

import shutil

import cv2
import numpy as np
import PIL.Image
import pytest

from croco_jax.data import sources
from croco_jax.errors import InputError
from tests import walks
from tests.helpers import save
from tests.labelled import opened, texture, write_map

OPENGL = np.diag([1, -1, -1, 1])
STEPS = np.arange(8) * 0.5
CONVENTIONS = [
    (np.linalg.inv, "inverted"),
    (lambda pose: pose @ OPENGL, "OpenGL"),
    (lambda pose: np.linalg.inv(pose @ OPENGL), "inverted"),
]


def in_millimetres(pose):
    pose[:3, 3] *= 1000
    return pose


@pytest.fixture
def kitchen(real_data, tmp_path):
    (copy := tmp_path / "kitchen").mkdir()
    for number in range(0, 200, 10):
        for file in real_data.glob(f"7scenes/redkitchen/seq-01/frame-{number:06d}.*"):
            shutil.copyfile(file, copy / file.name)
    return copy


@pytest.mark.parametrize(
    ("kind", "change", "shown"),
    [
        ("pose", np.linalg.inv, "inverted"),
        ("pose", lambda pose: pose @ OPENGL, "OpenGL"),
        ("pose", in_millimetres, "factor of 1000:"),
        ("depth", lambda depth: depth.clip(0, 13000) * 5, "factor of 5:"),
        ("depth", lambda depth: (depth // 20).astype(np.uint8), "16-bit"),
        ("depth", lambda depth: (depth // 20).clip(0, 255), "8 bits"),
        ("depth", lambda depth: (depth // 20).clip(0, 255) * 257, "8 bits"),
        ("depth", lambda depth: depth // 1000, "other units"),
    ],
)
def test_a_real_capture_with_wrong_poses_or_depth_is_refused(
    kitchen, cli, tmp_path, kind, change, shown
):
    assert len(opened(kitchen, "depth")) == 20
    for file in kitchen.glob(f"*.{kind}.*"):
        save(file, change(np.loadtxt(file) if kind == "pose" else np.asarray(PIL.Image.open(file))))
    run = tmp_path / "run"
    assert shown in cli.refuses(
        "train", "--config=pose/tiny", f"--workdir={run}", f"--config.data.path={kitchen}"
    )
    assert not run.exists()


def test_millimetres_are_not_taken_for_metres(cli, tmp_path):
    save(tmp_path / "rgb/a.png", texture(0))
    write_map(tmp_path / "depth/a.npy", np.full((40, 48), 2500.0))
    train = "train", f"--workdir={tmp_path / 'run'}", f"--config.data.path={tmp_path}"
    assert "probably millimetres" in cli.refuses(*train, "--config=depth/tiny")

    write_map(tmp_path / "depth/a.npy", np.full((40, 48), 2.5))
    assert "no poses" in cli.refuses(*train, "--config=flow/tiny")
    assert "Middlebury" in cli.refuses(*train, "--config=stereo/tiny")
    write_map(tmp_path / "depth/a.npy", np.full((20, 24), 2.5))
    assert "differ in size" in cli.refuses(*train, "--config=depth/tiny")


def commands(source, out):
    train = "train", f"--workdir={out}", f"--config.data.path={source}"
    verbs = [(verb, source, f"--out={out}") for verb in ("pairs", "pack", "localize")]
    return [*verbs, *((*train, f"--config={task}/tiny") for task in ("flow", "pose", "depth"))]


@pytest.mark.parametrize(
    ("mistake", "shown"),
    [
        ({"change": np.linalg.inv}, "inverted"),
        ({"change": lambda pose: pose @ OPENGL}, "OpenGL"),
        ({"units": 5000}, "factor of 5:"),
        ({"units": 100}, "factor of 10:"),
    ],
)
def test_every_verb_names_a_capture_s_mistake(cli, tmp_path, mistake, shown):
    source = walks.save_capture(tmp_path / "room", STEPS, **mistake)
    for n in range(6):
        assert shown in cli.refuses(*commands(source, tmp_path / f"out{n}")[n])


def test_the_unit_and_the_median_depth_are_printed(cli, tmp_path):
    source = walks.save_capture(tmp_path / "room", STEPS)
    maps = np.array([cv2.imread(str(path), -1) for path in source.glob("*/*.depth.png")])
    expected = f"depth is read as millimetres, and its median is {np.median(maps) / 1000:.3g} m"
    for command in commands(source, tmp_path / "out")[:2]:
        cli(*command)
        assert expected in cli.stderr


def test_a_dataset_s_intrinsics_are_assumed_only_where_the_depth_confirms_them(tmp_path):
    def capture(name, focal):
        """Writes a capture. Its 640x480 images are cut from squares with f = 0.866 sides."""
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


@pytest.mark.parametrize(("change", "shown"), CONVENTIONS)
def test_localize_names_the_convention_of_wrong_ground_truth(cli, tmp_path, change, shown):
    poses = [np.linalg.inv(change(np.linalg.inv(walks.pose(step)))) for step in range(4)]
    source = walks.save(tmp_path / "walk", walks.views(4), poses)
    assert shown in cli.refuses("localize", *source, f"--out={tmp_path / 'out'}")


def test_ground_truth_in_millimetres_is_too_fast(cli, tmp_path):
    poses = [walks.pose(step) for step in range(4)]
    for pose in poses:
        pose[:3, 3] *= 1000
    ground_truth = walks.save(tmp_path / "walk", walks.views(4), poses)[1]
    video = walks.save_video(tmp_path / "walk.avi", walks.views(4))
    assert "in metres" in cli.refuses("localize", video, ground_truth, f"--out={tmp_path / 'out'}")


@pytest.mark.parametrize(
    ("join", "shown"), [(np.hstack, "side by side"), (np.vstack, "above each other")]
)
def test_two_views_in_one_frame_are_refused(cli, tmp_path, join, shown):
    to_right = np.eye(4) - 0.1 * np.eye(4, k=3)
    frames = [join([walks.views(4)[n], walks.image(to_right @ walks.pose(n))]) for n in range(3)]
    video = walks.save_video(tmp_path / "stereo.avi", frames)
    for verb in ("localize", "pairs"):
        assert shown in cli.refuses(verb, video, f"--out={tmp_path / verb}")
