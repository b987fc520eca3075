"""What `localize` writes for other tools, read back by their conventions and without our code."""

import json
import struct

import cv2
import numpy as np
import PIL.Image
import pycolmap
import pytest
import scipy.spatial
import trimesh
from scipy.spatial.transform import Rotation

from croco_jax.data.readers import nerfstudio
from croco_jax.data.scene import ReadOptions, View
from croco_jax.geometry import rigid
from croco_jax.geometry.cameras import Camera, Distortion, Lens
from croco_jax.localization import exports, undistortion
from croco_jax.localization.reconstruction import Reconstruction
from croco_jax.matching.matcher import MatchImage
from croco_jax.metrics import trajectory
from croco_jax.utils.stage import Stage
from tests import damage, helpers, walks

QUICK = walks.INTRINSICS, "--config.matcher.keypoints=400", "--config.check_camera=False"
POSES = np.array([walks.pose(step) for step in range(4)])
CAMERA, SIZE = Camera(210, 200, 150.3, 125.1), (240, 320)
LENSES = {
    "pinhole": Lens(CAMERA, SIZE),
    "radial": Lens(CAMERA._replace(fy=210), SIZE, Distortion((-0.08,))),
    "opencv": Lens(CAMERA, SIZE, Distortion((-0.2, 0.06, 0.004, -0.003, 0.01))),
    "rational": Lens(CAMERA, SIZE, Distortion((0.3, 0.02, 0.002, 0.001, 0, 0.45, 0.04, 0))),
    "fisheye": Lens(CAMERA.zoomed(0.6), SIZE, Distortion((0.03, -0.01, 0.002, 0.001), True)),
}


def nerfstudio_projection(project, frame, points):
    """Returns pixels with the first one's centre at (0.5, 0.5), as nerfstudio would see them."""
    keys = frame | project  # A key at the top wins.
    x, y, z = rigid.transform(np.linalg.inv(frame["transform_matrix"]), points).T
    x, y = x / -z, -y / -z  # The camera looks along -z, with y up.
    if keys["camera_model"] == "OPENCV_FISHEYE":
        x, y = np.array([x, y]) * np.arctan(np.hypot(x, y)) / np.hypot(x, y)
    k1, k2, k3, k4, p1, p2 = (keys.get(name, 0) for name in ("k1", "k2", "k3", "k4", "p1", "p2"))
    r = x * x + y * y
    radial = np.polyval([k4, k3, k2, k1, 1], r)
    u = x * radial + 2 * p1 * x * y + p2 * (r + 2 * x * x)
    v = y * radial + 2 * p2 * x * y + p1 * (r + 2 * y * y)
    return np.stack([u * keys["fl_x"] + keys["cx"], v * keys["fl_y"] + keys["cy"]], axis=-1)


def reprojection_errors(out):
    """Projects `points.ply` by `transforms.json`, onto the keypoints that `colmap/0` lists."""
    project = json.loads((out / "transforms.json").read_text())
    cloud = np.array(trimesh.load(out / project["ply_file_path"]).vertices)
    model, tree, errors = pycolmap.Reconstruction(out / "colmap/0"), scipy.spatial.KDTree(cloud), []
    assert len(project["frames"]) == model.num_reg_images()
    for frame in project["frames"]:
        [image] = [i for i in model.images.values() if frame["file_path"].endswith(f"/{i.name}")]
        assert PIL.Image.open(out / frame["file_path"]).size == (project["w"], project["h"])
        seen = image.get_observation_points2D()
        points = cloud[tree.query([model.point3D(k.point3D_id).xyz for k in seen])[1]]
        offsets = nerfstudio_projection(project, frame, points) - [k.xy for k in seen]
        errors += np.linalg.norm(offsets, axis=-1).tolist()
    return np.array(errors)


def scene_through(*lenses):
    """Returns a grid of points that each of `lenses` sees, projected by COLMAP."""
    points = np.mgrid[-1.2:1.3:0.4, -0.8:0.9:0.4, 2:3].reshape(3, -1).T
    turns = Rotation.from_rotvec([[0.02, 0.03 * n, 0.1] for n in range(len(lenses))]).as_matrix()
    poses = dict(enumerate(rigid.pose(turns, np.array([0.05, 0.02, 0.1]))))
    keypoints = [
        lens.to_colmap().img_from_cam(rigid.transform(poses[n], points)) - 0.5
        for n, lens in enumerate(lenses)
    ]
    frames, indices = np.indices((len(lenses), len(points)), np.int32).reshape(2, -1)
    colors, observations = np.zeros(points.shape, "u1"), (frames, indices, np.vstack(keypoints))
    return Reconstruction(poses, dict(enumerate(lenses)), points, colors, *observations)


def project_of(stretch, **preparation):
    lenses = stretch.lenses.values()
    images = [MatchImage.of("", None, lens, **preparation) for lens in lenses]
    contents = exports.nerfstudio_files(stretch, [f"{n}.png" for n in stretch.lenses], images)
    return json.loads(contents["transforms.json"]), contents


@pytest.mark.parametrize(
    "names", [*([name, name] for name in LENSES), ["radial", "opencv"], ["fisheye", "radial"]]
)
def test_nerfstudio_and_our_reader_project_as_colmap_does(names, tmp_path):
    stretch = scene_through(*(LENSES[name] for name in names))
    project, contents = project_of(stretch)
    assert list(contents) == ["transforms.json"]
    assert ("fl_x" in project) == (names[0] == names[1])
    (tmp_path / "transforms.json").write_bytes(contents["transforms.json"])
    walks.save(tmp_path, np.zeros((2, *SIZE, 3), np.uint8))
    views = nerfstudio.read_scene(tmp_path, tmp_path, ReadOptions()).views
    is_fitted = names[0] == "rational" or names == ["fisheye", "radial"]
    for n, (frame, view) in enumerate(zip(project["frames"], views, strict=True)):
        camera = Lens(view.camera, SIZE, view.distortion).to_colmap()
        ours = camera.img_from_cam(rigid.transform(view.cam_from_world, stretch.points))
        for pixels in (nerfstudio_projection(project, frame, stretch.points), ours):
            expected = stretch.keypoints[stretch.rows(n)] + 0.5
            np.testing.assert_allclose(pixels, expected, atol=0.2 if is_fitted else 1e-6)


def test_a_mask_hides_what_was_not_matched_in_the_stored_image(tmp_path):
    mask = np.ones(SIZE, bool)
    mask[:10] = False
    stretch = scene_through(*[LENSES["pinhole"]] * 2)
    project, contents = project_of(stretch, mask=mask, quarter_turns=1, crop=(0, 0, 1, 0.75))
    [name] = {frame["mask_path"] for frame in project["frames"]}
    written = cv2.imdecode(np.frombuffer(contents[name], "u1"), cv2.IMREAD_UNCHANGED)
    mask[:, 240:] = False  # The upright image's bottom is the stored one's right.
    np.testing.assert_array_equal(written, 255 * mask)


@pytest.mark.parametrize("name", LENSES)
def test_undistorted_images_show_the_points_where_a_centred_pinhole_does(name, tmp_path):
    stretch, views = scene_through(*[LENSES[name]] * 2), []
    for n in range(2):  # Bright spots on grey, with names that splatting would confuse.
        offsets = np.indices(SIZE)[::-1].T[:, :, None] - stretch.keypoints[stretch.rows(n)]
        spots = 50 + 200 * np.exp(-np.square(offsets).sum(axis=-1).min(axis=-1).T / 4)
        helpers.save(path := tmp_path / f"camera{n}/a.png", np.dstack([spots.astype("u1")] * 3))
        views.append(View.of_file(path, path.name, n))
    contents = undistortion.undistorted_files(stretch, views, "ab", Stage(tmp_path / "stage", "s"))
    for path, content in contents.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(
            content if isinstance(content, bytes) else content.read_bytes()
        )

    sparse = tmp_path / "undistorted/sparse/0"
    count, _, kind, width, height, fx, fy, cx, cy = struct.unpack(
        "<QiiQQdddd", (sparse / "cameras.bin").read_bytes()
    )
    assert (count, kind, cx, cy) == (1, 1, width / 2, height / 2)  # 1 is PINHOLE.
    assert b"property float nx" in (sparse / "points3D.ply").read_bytes()
    model = pycolmap.Reconstruction(sparse)
    assert model.num_points3D() > 25
    assert model.compute_mean_reprojection_error() < 1e-3
    assert sorted(image.name for image in model.images.values()) == ["000000.png", "000001.png"]
    for image in model.images.values():
        pixels = cv2.imread(str(tmp_path / "undistorted/images" / image.name))[..., 0] - 50.0
        assert pixels.shape == (height, width)
        for point in model.points3D.values():
            x, y, z = image.cam_from_world() * point.xyz
            centre = fx * x / z + width / 2 - 0.5, fy * y / z + height / 2 - 0.5
            if 8 < centre[0] < width - 8 and 8 < centre[1] < height - 8:
                moments = cv2.moments(cv2.getRectSubPix(pixels.astype("f4"), (13, 13), centre))
                found = np.divide([moments["m10"], moments["m01"]], moments["m00"])
                np.testing.assert_allclose(found, 6, atol=0.15)
    x, y = undistortion._source_pixels(LENSES[name])
    margins = [x.min(), SIZE[1] - 1 - x.max(), y.min(), SIZE[0] - 1 - y.max()]
    assert min(margins) > -0.01  # No pixel is blank, and little is cut off.
    assert width / fx == pytest.approx(12**0.5, 0.01) if name == "fisheye" else min(margins) < 2


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_absolute_trajectory_error_is_that_after_colmap_s_and_scipy_s_alignment(mirrored):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(20, 3)).cumsum(axis=0)
    ours = 0.7 * Rotation.random(rng=rng).apply(truth + 0.3 * rng.normal(size=truth.shape)) + 5
    ours[:, 0] *= -1 if mirrored else 1
    residuals = pycolmap.estimate_sim3d(ours, truth) * ours - truth
    expected = np.linalg.norm(residuals) / np.sqrt(20)
    assert trajectory.absolute_error(ours, truth, with_scale=True) == pytest.approx(expected)
    expected = Rotation.align_vectors(truth - truth.mean(0), ours - ours.mean(0))[1] / np.sqrt(20)
    assert trajectory.absolute_error(ours, truth, with_scale=False) == pytest.approx(expected)


def test_all_outputs_share_a_frame_and_a_second_run_replaces_them(cli, tmp_path):
    exif, out = PIL.Image.Exif(), tmp_path / "out"
    exif[0x0112] = 6  # The photos are stored on their side, and other tools read them so.
    photos = [np.rot90(view) for view in walks.views(4)]
    source = walks.save(tmp_path / "photos", photos, name="{}.jpg", exif=exif, quality=95)
    command = "localize", *source, f"--out={out}", *QUICK, "--config.step=0.15"
    cli(*command, "--undistort")
    assert np.median(reprojection_errors(out)) < 0.3
    poses = walks.trajectory(out / "trajectory.tum")[1]
    frames = json.loads((out / "transforms.json").read_text())["frames"]
    matrices = np.array([frame["transform_matrix"] for frame in frames])
    np.testing.assert_allclose(matrices * [1, -1, -1, 1], poses, atol=1e-6)
    model = pycolmap.Reconstruction(out / "undistorted/sparse/0")
    for n, pose in enumerate(poses):
        image = model.find_image_with_name(f"{n}.jpg")
        np.testing.assert_allclose(image.cam_from_world().inverse().matrix(), pose[:3], atol=1e-6)
        assert not PIL.Image.open(out / "undistorted/images" / image.name).getexif()
    assert trimesh.load(out / "points.ply").colors[:, :3].std() > 20
    assert cv2.imread(str(out / "points.png")).std() > 5

    names = "points.ply", "transforms.json", "undistorted/images/1.jpg"
    expected = {name: (out / name).read_bytes() for name in names}
    for path in (*(out / name for name in names), next(out.glob("stages/undistorted/*/*/1.jpg"))):
        damage.apply("truncated", path)
    cli(*command, "--undistort")
    assert {name: (out / name).read_bytes() for name in names} == expected
    assert "holds the frames" in cli.refuses("localize", out / "undistorted/images", f"--out={out}")
    (out / "undistorted/images/mine.txt").write_text("mine")
    damage.apply("flipped", out / "localize.json")
    cli(*command)
    assert [path.name for path in (out / "undistorted").rglob("*")] == ["images", "mine.txt"]


def test_a_user_s_transforms_json_is_refused_before_any_matching(cli, tmp_path):
    source = walks.save(tmp_path / "images", walks.views(2))
    (tmp_path / "transforms.json").write_text("mine")
    message = cli.refuses("localize", *source, f"--out={tmp_path}", *QUICK)
    assert "'transforms.json' that this command did not write" in message
    assert (tmp_path / "transforms.json").read_text() == "mine"
    assert not (tmp_path / "stages").exists()


def test_without_a_mapper_the_points_come_from_pairs_and_the_error_from_the_trajectory(
    cli, tmp_path
):
    source, out = walks.save(tmp_path / "photos", walks.views(4), POSES), tmp_path / "out"
    result = cli("localize", *source, f"--out={out}", *QUICK, "--config.sfm.mapper=None")
    expected = walks.trajectory_error(walks.trajectory(out / "trajectory.tum")[1], POSES)
    assert (result["ate_m"], result["ate_frames"]) == (pytest.approx(expected, rel=1e-4), 4)
    project, cloud = (
        json.loads((out / "transforms.json").read_text()),
        trimesh.load(out / "points.ply"),
    )
    assert (len(project["frames"]), len(cloud.vertices) > 150) == (4, True)
    differences = []  # Each point has its colour in two frames.
    for frame, view in zip(project["frames"], walks.views(4), strict=True):
        x, y = nerfstudio_projection(project, frame, cloud.vertices).astype(int).clip(0, 319).T
        differences.append(np.abs(view[y, x] - cloud.colors[:, :3].astype(int)).max(axis=-1))
    assert np.mean(np.sort(differences, axis=0)[1] < 25) > 0.8


@pytest.mark.long
def test_the_kitchen_s_points_reproject_within_a_pixel(cli, real_data, tmp_path):
    flags = "--frames=0-140", "--every=2", "--intrinsics=525,525,320,240"
    cli("localize", real_data / "7scenes/redkitchen", *flags, f"--out={tmp_path}")
    assert np.median(reprojection_errors(tmp_path)) < 1
