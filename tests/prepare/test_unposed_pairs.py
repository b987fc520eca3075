"""Pairs from videos, photos, COLMAP models and meshes, and from single images."""

import collections
import csv
import shutil

import cv2
import numpy as np
import PIL.Image
import pycolmap
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.readers import seven_scenes
from croco_jax.data.rooms import generator, meshes
from croco_jax.data.rooms.renderer import Renderer, square_camera
from croco_jax.formats import images
from croco_jax.geometry import covisibility, rigid, sampling
from tests import walks


def records(out, split="train"):
    return PairDataset.open(out, split)[:]


def true_overlap(first, second, room=0):
    renderer, camera = walks.room(room)[0], square_camera(160)
    both = (covisibility.Surface(renderer.depth(p, 160), camera, p) for p in (first, second))
    return covisibility.overlap(*both)


@pytest.fixture(scope="module")
def poses():
    return [walks.pose(step / 2) for step in range(20)]


@pytest.fixture(scope="module")
def views(poses):
    return [walks.image(pose) for pose in poses]


def test_a_video_less_its_standstill_its_blur_and_pairs_across_its_cut(cli, tmp_path, views, poses):
    # After the cut comes the same room, from far enough round that it still would match.
    shown = [*range(6), *[6] * 8, *range(7, 12), *range(5, -1, -1)]
    frames = [views[n] for n in shown]
    frames[3] = cv2.GaussianBlur(frames[3], (0, 0), 4)
    path = walks.save_video(tmp_path / "in" / "My walk.AVI", frames)
    result = cli("pairs", path, f"--out={tmp_path / 'out'}", "--min_overlap=0.4")
    assert (result["unchanged_frames"] >= 7, result["blurred_frames"], result["cuts"]) == (
        True,
        1,
        1,
    )
    found = records(tmp_path / "out")
    used = {index for record in found for index in (record.first_index, record.second_index)}
    assert not used & {3, *range(7, 14)}
    assert len(used) >= 15
    assert all((r.first_index < 19) == (r.second_index < 19) for r in found)
    true = [true_overlap(poses[shown[r.first_index]], poses[shown[r.second_index]]) for r in found]
    assert min(true) > 0.3
    assert np.abs(np.subtract(true, [r.overlap for r in found])).mean() < 0.15
    assert found[0].first_name == f"My walk.AVI#{found[0].first_index}"
    stored = images.read_image(found[0].second).astype(int)
    assert np.abs(stored - sampling.resize(frames[found[0].second_index], (256, 256))).mean() < 8
    assert result.get("no_parallax", 0) < len(found) / 3


def test_a_pan_is_counted_as_without_parallax(cli, tmp_path):
    turns = Rotation.from_euler("y", np.arange(6)[:, None] * 5, degrees=True).as_matrix()
    frames = map(walks.image, rigid.pose(turns, np.zeros(3)) @ walks.pose(0))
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
def test_the_kitchen_without_its_poses_and_depth(cli, tmp_path, real_data):
    capture = real_data / "7scenes" / "redkitchen" / "seq-01"
    shutil.copytree(capture, tmp_path / "photos", ignore=shutil.ignore_patterns("*.png", "*.txt"))
    cli("pairs", tmp_path / "photos", f"--out={tmp_path / 'out'}", "--max_pairs=150")
    views = {view.index: view for view in seven_scenes.read(capture, capture)}

    def surface(index):
        view = views[index]
        depth, camera = view.read_depth()[::4, ::4], view.depth_camera.strided(4)
        return covisibility.Surface(depth, camera, view.cam_from_world)

    found = records(tmp_path / "out")
    true = np.array(
        [covisibility.overlap(surface(r.first_index), surface(r.second_index)) for r in found]
    )
    assert len(found) == 150
    assert np.mean(true >= 0.3) >= 0.9
    assert np.ptp(np.percentile(true, [5, 95])) > 0.3
    assert np.median([abs(r.first_index - r.second_index) for r in found]) >= 20


@pytest.fixture(scope="module")
def localized(tmp_path_factory, views):
    from croco_jax.cli.main import main

    folder = tmp_path_factory.mktemp("localized")
    walks.save(folder / "photos", views[::2])
    main(
        [
            "localize",
            str(folder / "photos"),
            f"--out={folder / 'poses'}",
            walks.INTRINSICS,
            "--config.sfm.window=8",
        ]
    )
    return folder


def test_the_models_of_localize_give_each_pair_once(cli, tmp_path, localized, poses):
    result = cli("pairs", localized / "poses", f"--out={tmp_path}", "--min_overlap=0.6")
    found = records(tmp_path)
    assert result["scenes"] == 1
    assert len({frozenset((r.first_name, r.second_name)) for r in found}) == len(found) > 12
    whole = [r for r in found if images.read_image(r.first).shape[0] == 256]
    assert result["cropped"] >= len(found) - len(whole) > 0
    assert all(
        true_overlap(poses[2 * r.first_index], poses[2 * r.second_index]) > 0.4 for r in whole
    )
    for record in (r for r in found if r not in whole):  # Crops show the same things.
        both = (images.read_image(image) for image in record[:2])
        first, second = (cv2.calcHist([i], [0, 1, 2], None, [4] * 3, [0, 256] * 3) for i in both)
        assert np.minimum(first / first.sum(), second / second.sum()).sum() > 0.6


def test_a_colmap_project_in_text(cli, tmp_path, localized):
    (tmp_path / "site" / "sparse" / "0").mkdir(parents=True)
    pycolmap.Reconstruction(localized / "poses/colmap/0").write_text(tmp_path / "site/sparse/0")
    arguments = "pairs", tmp_path / "site", f"--out={tmp_path / 'out'}"
    assert "is not in" in cli.refuses(*arguments)
    shutil.copytree(localized / "photos", tmp_path / "site" / "images")
    result = cli(*arguments)
    assert (result["scenes"], result["pairs"] > 5) == (1, True)
    (tmp_path / "site/sparse/0/cameras.txt").write_text("1 NO_SUCH_MODEL 3")
    assert "damaged COLMAP model" in cli.refuses(*arguments)


def room_as_file(path, up):
    """Room 0, with its texture or, in a .ply, the colours of finer faces' corners."""
    room = generator.furnish(0).mesh
    vertices = room.triangles.reshape(-1, 3) + np.array([0, 0, 7.0])
    vertices = vertices if up == "z" else vertices[:, [0, 2, 1]] * [1, 1, -1]
    uv = (room.uv.reshape(-1, 2) + 0.5) / room.texture.shape[1::-1] * [1, -1] + [0, 1]
    visual = trimesh.visual.TextureVisuals(uv, image=PIL.Image.fromarray(room.texture))
    mesh = trimesh.Trimesh(
        vertices, np.arange(len(vertices)).reshape(-1, 3), visual=visual, process=False
    )
    if path.suffix == ".ply":
        mesh = mesh.subdivide().subdivide()
        mesh.visual = mesh.visual.to_color()
    path.parent.mkdir(exist_ok=True)
    mesh.export(path)
    return path


@pytest.mark.parametrize(
    ("name", "up", "error"), [("a.glb", "y", 1), ("a.obj", "z", 1), ("a.ply", "z", 45)]
)
def test_a_mesh_looks_as_the_room_that_it_was_saved_from(tmp_path, name, up, error):
    mesh = meshes.read(room_as_file(tmp_path / name, up), None)
    renderer, lowered = Renderer(mesh), rigid.pose(np.eye(3), np.array([0, 0, -7.0]))
    ours, theirs = (
        renderer.image(walks.pose(0) @ lowered, 64),
        walks.room()[0].image(walks.pose(0), 64),
    )
    assert np.abs(ours.astype(int) - theirs).mean() < error
    floor = meshes.floor(mesh, renderer)
    assert len(floor) > 100
    np.testing.assert_allclose(floor[:, 2], 7, atol=0.05)  # Neither tables nor the roof.


def test_pairs_from_a_folder_of_meshes(cli, tmp_path):
    room_as_file(tmp_path / "in" / "hall.obj", "y")
    shutil.copyfile(
        room_as_file(tmp_path / "in" / "den.glb", "z"), tmp_path / "in" / "den.semantic.glb"
    )
    result = cli(
        "pairs", tmp_path / "in", f"--out={tmp_path / 'out'}", "--max_pairs=3", "--size=48"
    )
    assert (result["pairs"], result["scenes"]) == (6, 2)
    assert all(
        r.overlap >= 0.5 and images.read_image(r.first).std() > 10
        for r in records(tmp_path / "out")
    )


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: trimesh.creation.box((4, 4, 3)), "has no colours"),
        (lambda: trimesh.PointCloud(np.eye(3)), "has no faces"),
        (lambda: trimesh.creation.box((4e3, 4e3, 3e3), vertex_colors=[9, 9, 9]), "in metres"),
    ],
)
def test_meshes_that_are_refused(cli, tmp_path, made, message):
    made().export(tmp_path / "a.ply")
    assert message in cli.refuses("pairs", tmp_path / "a.ply", f"--out={tmp_path / 'out'}")


def test_transformed_views_differ_by_a_homography_of_the_stated_overlap(cli, tmp_path, views):
    walks.save(tmp_path / "in", [views[0], views[10], walks.image(walks.pose(0, 1), 1)])
    flags = "--method=transformed", "--max_pairs=6", "--size=200"
    assert cli("pairs", tmp_path / "in", f"--out={tmp_path / 'out'}", *flags)["no_parallax"] == 6
    found, detector = records(tmp_path / "out"), cv2.SIFT.create()
    assert collections.Counter((r.first_name, r.second_name) for r in found) == {
        (f"{n}.png",) * 2: 2 for n in range(3)
    }
    for record in found[:2]:
        (a, of_a), (b, of_b) = (
            detector.detectAndCompute(images.read_image(i), None) for i in record[:2]
        )
        matches = cv2.BFMatcher(crossCheck=True).match(of_a, of_b)
        ends = np.float32([(a[m.queryIdx].pt, b[m.trainIdx].pt) for m in matches]).swapaxes(0, 1)
        homography, _ = cv2.findHomography(*ends, cv2.RANSAC, 2)
        ones = np.ones((200, 200), np.float32)
        seen = [
            cv2.warpPerspective(ones, h, (200, 200)).mean()
            for h in (homography, np.linalg.inv(homography))
        ]
        assert min(seen) == pytest.approx(record.overlap, abs=0.08)
        assert 0.5 <= record.overlap < 0.95
    with (tmp_path / "out" / "pairs.csv").open() as file:
        assert len(list(csv.reader(file))) == 7
