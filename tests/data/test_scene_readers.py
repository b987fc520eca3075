"""The readers of photos, videos and nerfstudio projects."""

import itertools
import json

import cv2
import numpy as np

from croco_jax.data import sources
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.data.readers import photos
from croco_jax.prepare.pairs import inputs
from tests import walks
from tests.helpers import save
from tests.labelled import texture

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
