"""The readers of photos, videos and nerfstudio projects."""

import itertools
import json
import shutil

import cv2
import numpy as np
import pytest

from croco_jax.data import sources
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.data.readers import driving, photos
from croco_jax.data.rooms.renderer import square_camera
from croco_jax.data.scene import ReadOptions
from croco_jax.errors import InputError
from croco_jax.localization.inputs import LocalizeInputs
from croco_jax.prepare.pairs import inputs
from tests import walks
from tests.helpers import assert_trees_equal, save, wall_depth, write_scannet
from tests.labelled import opened, samples, texture, write_map

OPENGL = np.diag([1, -1, -1, 1])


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
    assert len(scene.views) == 4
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


def test_localize_refuses_a_truncated_video(cli, tmp_path):
    video = walks.save_video(tmp_path / "walk.avi", walks.views(4) * 4)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "cut short" in cli.refuses("localize", video, f"--out={tmp_path / 'out'}")


def nerfstudio_rgbd(folder, units=1000, **keys):
    capture = walks.save_capture(folder.with_name("capture"), range(10), units=units)
    frames, camera = [], square_camera(64)
    for n in range(10):
        stem = f"../capture/seq-01/frame-{n:06d}"
        frame = {"file_path": f"{stem}.color.png", "depth_file_path": f"{stem}.depth.png"}
        frame["transform_matrix"] = (np.linalg.inv(walks.pose(n)) @ OPENGL).tolist()
        frames.append(frame)
    stored = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": 32, "cy": 32, "w": 64, "h": 64}
    folder.mkdir(exist_ok=True)
    (folder / "transforms.json").write_text(json.dumps(stored | {"frames": frames} | keys))
    return capture, [frame["file_path"] for frame in frames]


def test_a_nerfstudio_project_with_depth_is_a_dataset(cli, tmp_path):
    capture, names = nerfstudio_rgbd(project := tmp_path / "project")
    file = project / "transforms.json"
    cli("pack", file, f"--out={tmp_path / 'packed'}")
    for path in (project, file, tmp_path / "packed"):
        assert_trees_equal(samples(path, "depth", "test"), samples(capture, "depth", "test"))
        poses = [entry.view.cam_from_world for entry in opened(path, "depth").entries]
        np.testing.assert_allclose(poses, [walks.pose(n) for n in range(10)], atol=1e-9)
    assert len(inputs.find_sources([str(file), str(project)])) == 1
    assert len(LocalizeInputs(file).open(tmp_path / "frames").views) == 10

    nerfstudio_rgbd(project, train_filenames=names[1:8], val_filenames=names[:1])
    assert [len(opened(file, "depth", split)) for split in ("train", "val", "all")] == [7, 1, 10]
    nerfstudio_rgbd(project, k1=-0.2)
    assert all(entry.view.cam_from_world is None for entry in opened(file, "depth").entries)
    nerfstudio_rgbd(project, units=100)
    with pytest.raises(InputError, match="differ in unit, by a factor of 10"):
        opened(file, "depth")


@pytest.mark.parametrize("suffix", [".npy", ".tiff", ".pfm"])
def test_float_depth_is_in_metres(tmp_path, suffix):
    scene = write_scannet(tmp_path / "scene", [0, 0.2, 0.4])
    expected = samples(scene, "depth")
    for sample in expected:
        sample["depth"][:2, :6] = np.nan
    metres = wall_depth() / np.float32(1000)
    metres[0, :3] = np.nan, np.inf, -1
    for path in list((scene / "depth").iterdir()):
        path.unlink()
        write_map(path.with_suffix(suffix), metres)
    assert_trees_equal(samples(scene, "depth"), expected)


def test_exr_depth_is_named_and_colour_without_poses_is_photos(cli, tmp_path):
    scene = write_scannet(tmp_path / "scene", [0, 0.2, 0.4])
    unposed = shutil.copytree(scene, tmp_path / "own", ignore=shutil.ignore_patterns("*.txt"))
    for name in ("pose", "intrinsic"):
        (unposed / name).rmdir()
    assert [source.name for source in inputs.find_sources([str(unposed)]).values()] == ["own/color"]
    for path in list((scene / "depth").iterdir()):
        path.rename(path.with_suffix(".exr"))
    assert "OpenEXR" in cli.refuses("pairs", scene, f"--out={tmp_path / 'out'}")


def test_a_kitti_sequence_cut_to_its_first_frames_keeps_its_longer_files(tmp_path):
    sequence = tmp_path / "sequences/00"
    walks.save(sequence / "image_0", walks.views(3), name="{:06d}.png")
    np.savetxt(sequence / "times.txt", np.arange(9) ** 2)
    (tmp_path / "poses").mkdir()
    poses = np.array([walks.pose(n) for n in range(9)])
    np.savetxt(tmp_path / "poses/00.txt", np.linalg.inv(poses)[:, :3].reshape(-1, 12))
    scene = driving.read_kitti(sequence, sequence, ReadOptions())
    assert scene.times == [0, 1, 4]
    np.testing.assert_allclose([view.cam_from_world for view in scene.views], poses[:3], atol=1e-9)
