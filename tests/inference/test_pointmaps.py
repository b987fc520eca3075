"""`predict` with a pointmap model: photos of any size, their cameras, and the files."""

import functools
import json
import logging

import jax
import numpy as np
import PIL.Image
import pycolmap
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import croco_jax
from croco_jax.errors import InputError
from croco_jax.formats import colmap_files
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Camera
from croco_jax.inference import model as model_module
from croco_jax.tasks.pointmap import inference
from croco_jax.tasks.pointmap.inference import Framing
from tests import oracles
from tests.helpers import save
from tests.inference.test_sequence import loaded

TINY = oracles.FOLDER / "dust3r_tiny_linear.pth"  # Its long side is 80, in patches of 16.
POSE = rigid.pose(Rotation.from_rotvec([0.05, -0.2, 0.1]).as_matrix(), np.array([0.6, 0.1, -0.2]))
PLANE = np.array([0.05, -0.1, 0.3])  # Its points x have PLANE @ x = 1, in the first camera's frame.
FOCALS = (180, 150)


def photo(view, size):
    """Returns a photo whose colours tell its pixels' coordinates and its camera's number."""
    grid = sampling.pixel_grid(size)
    return np.dstack([grid, np.full(size, view)]).astype(np.uint8)


def true_points(view, camera, size):
    """Returns the plane's points in the view's own frame, and in the other's."""
    first_from_own = np.linalg.inv(POSE) if view else np.eye(4)
    rays = camera.unproject(np.ones(size))
    depth = (1 - PLANE @ first_from_own[:3, 3]) / (rays @ first_from_own[:3, :3].T @ PLANE)
    points = rays * depth[..., None]
    return points, rigid.transform(first_from_own if view else POSE, points)


def ideal_network(sizes, batch, confidence=5.0):
    """Answers for the `photo` of `sizes`. Only the colours tell it how they were resampled."""
    maps = []
    for view, image in enumerate(batch[name][0] for name in ("first", "second") if name in batch):
        lines = [
            np.polyfit(np.arange(2, len(ramp) - 2), ramp[2:-2], 1)
            for ramp in (image[0, :, 0], image[:, 0, 1])
        ]
        photo_from_input = np.array([[lines[0][0], 0, lines[0][1]], [0, *lines[1]], [0, 0, 1]])
        camera = Camera.centred(FOCALS[view], sizes[view]).after(np.linalg.inv(photo_from_input))
        maps.append(true_points(view, camera, image.shape[:2]))
    outputs = {"points": maps[0][0]}
    if len(maps) == 2:  # The swapped order has another scale.
        outputs |= {"second_points": maps[1][1], "swapped_points": 2 * maps[1][0]}
        outputs |= {"swapped_second_points": 2 * maps[0][1]}
    for name, points in list(outputs.items()):
        values = np.full(points.shape[:2], confidence)
        values[: len(values) // 4] = 1.01
        outputs[name.replace("points", "confidence")] = values
    count = len(batch["first"])
    return {name: np.stack([array] * count, dtype=np.float32) for name, array in outputs.items()}


@pytest.fixture(scope="module")
def model():
    return croco_jax.load(TINY)


@pytest.fixture
def ideal(model, monkeypatch):
    """Returns a function that makes the model, also in the command, ideal for photos of `sizes`."""

    def for_sizes(*sizes, **options):
        monkeypatch.setattr(model, "run", functools.partial(ideal_network, sizes, **options))
        monkeypatch.setattr(model_module, "open_model", lambda *_: None)
        monkeypatch.setattr(model_module, "Model", lambda *_: model)
        return model

    return for_sizes


def save_jpeg(path, upright, turned=False, focal_in_35mm=None):
    exif = PIL.Image.Exif()
    exif[0x112] = 6 if turned else 1
    if focal_in_35mm:
        exif.get_ifd(0x8769)[0xA405] = focal_in_35mm
    stored = PIL.Image.fromarray(np.rot90(upright) if turned else upright)
    stored.save(path, exif=exif, quality=100, subsampling=0)
    return path


def test_images_of_the_models_size_give_the_official_outputs(model):
    oracle = oracles.Oracle("pointmaps")
    out = model.predict(oracle["image1"], oracle["image2"])
    for name in ("points", "confidence"):
        oracle.check(f"dust3r_tiny_linear/{name}1", out[name][:, ::3, ::3])
        oracle.check(f"dust3r_tiny_linear/{name}2", out[f"second_{name}"][:, ::3, ::3])
    assert all(map(rigid.is_rigid, out["second_from_first"]))
    again = model.predict(oracle["image2"], oracle["image1"])
    assert model._predict._cache_size() == 1
    inverse = np.linalg.inv(again["second_from_first"])
    np.testing.assert_allclose(inverse[:, :3, :3], out["second_from_first"][:, :3, :3], atol=1e-2)
    portrait = model.predict(oracle["image1"], oracle["portrait2"])
    oracle.check("dust3r_tiny_linear/portrait/points2", portrait["second_points"][:, ::3, ::3])


@pytest.mark.long
def test_features_take_the_models_own_normalisation(model):
    first, second = (oracles.Oracle("pointmaps")[f"image{n}"] for n in (1, 2))
    network = model.module.bind(model.variables)
    tokens = [network.encode(image / np.float32(127.5) - 1) for image in (first, second)]
    np.testing.assert_allclose(model.features(first), tokens[0], atol=1e-4)
    rows = [(x.reshape(2, 15, -1), (3, 5)) for x in tokens]
    decoded = network.decoder(*rows[0], *rows[1])[0][-1].reshape(2, 3, 5, -1)
    np.testing.assert_allclose(model.features(first, reference=second), decoded, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "sizes", "resized", "cropped", "corner"),
    [  # The first four are what the official loader does.
        ((3024, 4032), [(384, 512)], (384, 512), (384, 512), (0, 0)),
        ((375, 1242), [(384, 512)], (155, 512), (144, 512), (5, 0)),
        ((301, 200), [(384, 512)], (512, 340), (512, 336), (0, 2)),
        ((480, 640), [(224, 224)], (224, 299), (224, 224), (0, 37)),
        ((160, 224), [(224, 224)], (160, 224), (160, 224), (0, 0)),
        ((1, 4000), [(384, 512)], (16, 512), (16, 512), (0, 0)),
    ],
)
def test_the_framing_of_a_photo(size, sizes, resized, cropped, corner):
    framing = Framing.of(size, sizes, 16)
    assert (*framing[1:], framing.corner) == (resized, cropped, corner)


def test_photos_of_two_sizes_get_their_own_points_depth_and_cameras(ideal):
    sizes = (181, 250), (203, 151)  # Both are shrunk, and cropped by 10 and 12 input pixels.
    out = ideal(*sizes).predict(photo(0, sizes[0]), photo(1, sizes[1]))
    np.testing.assert_allclose(out["second_from_first"], POSE, atol=0.015)
    for view, prefix in enumerate(("", "second_")):
        camera = Camera.centred(FOCALS[view], sizes[view])
        own, other = true_points(view, camera, sizes[view])
        mask, points = out[f"{prefix}mask"], out[f"{prefix}points"]
        np.testing.assert_allclose(out[f"{prefix}intrinsics"], camera, rtol=0.01)
        np.testing.assert_allclose(out[f"{prefix}depth"], own[..., 2], rtol=0.05)
        assert np.abs(points - (other if view else own))[mask].mean() < 1e-3
        assert 0.5 < mask.mean() < 0.7
        assert not mask[0].any()
    # Every pixel, also of the margins that were cut off, has a point on its own ray.
    pixels = Camera.centred(FOCALS[0], sizes[0]).project(out["points"])
    np.testing.assert_allclose(pixels, sampling.pixel_grid(sizes[0]), atol=0.3)
    assert (out["confidence"][-5:] == 1).all()


def test_what_a_square_model_does_not_see_is_unknown(model):
    size, settings = (120, 200), model.task.settings.model_copy(update={"image_size": (48, 48)})
    network = functools.partial(ideal_network, [size])
    out = inference.infer(network, [photo(0, size)[None]], settings, 16)
    assert out.keys() == {"points", "depth", "confidence", "mask", "intrinsics", "metric"}
    assert np.flatnonzero(out["mask"][0, -1]).tolist() == list(range(40, 160))
    assert np.flatnonzero(np.isfinite(out["depth"][0, -1])).tolist() == list(range(20, 180))


def test_given_intrinsics_are_returned_and_the_points_lie_on_their_rays(ideal):
    size, given = (120, 200), Camera(200, 190, 95, 63)
    views, model = [photo(0, size), photo(1, size)], ideal(size, size)
    out = model.predict(*views, intrinsics=given, second_intrinsics=(150, 150, 99.5, 59.5))
    np.testing.assert_allclose(out["intrinsics"], given)
    np.testing.assert_allclose(given.project(out["points"]), sampling.pixel_grid(size), atol=0.3)
    assert out["second_intrinsics"][0] == pytest.approx(150)
    np.testing.assert_allclose(model.predict(*views, intrinsics=given)["second_intrinsics"], given)
    other_size = ideal(size, (200, 120)).predict(views[0], photo(1, (200, 120)), intrinsics=given)
    assert other_size["second_intrinsics"][0] == pytest.approx(FOCALS[1], rel=0.01)
    for options, message in [
        ({"intrinsics": (4.2, 4.2, 100, 60)}, "must be in pixels"),
        ({"intrinsics": "wide"}, "must be fx, fy, cx, cy"),
        ({"second_intrinsics": given}, "there is none"),
        ({"min_confidence": "3"}, "must be a number"),
    ]:
        with pytest.raises(InputError, match=message):
            model.predict(views[0], **options)


def test_a_known_focal_length_far_from_the_models_is_reported(ideal, caplog):
    size = (120, 200)
    for factor, is_far in [(0.5, True), (0.8, False), (1.3, False), (2, True)]:
        caplog.clear()
        ideal(size).predict(photo(0, size), intrinsics=Camera.centred(factor * FOCALS[0], size))
        assert ("differs from the model's estimate" in caplog.text) == is_far


def test_each_photo_has_its_own_camera_and_an_outdated_exif_does_no_harm(ideal, cli, tmp_path):
    sizes = (120, 180), (180, 120)
    a = save_jpeg(tmp_path / "a.jpg", photo(0, sizes[0]), focal_in_35mm=14)  # It was cropped.
    b = save_jpeg(tmp_path / "b.jpg", photo(1, sizes[1]), turned=True, focal_in_35mm=28)
    plain = save_jpeg(tmp_path / "c.jpg", photo(1, sizes[1]), turned=True)
    model = ideal(*sizes)
    out = model.predict([a, a], [b, plain])
    for name, focal, size in zip(("intrinsics", "second_intrinsics"), FOCALS, sizes, strict=True):
        np.testing.assert_allclose(out[name], [Camera.centred(focal, size)] * 2, rtol=0.02)
    given = (181, 182, 90, 61)  # They hold for the turned photo, but not for the zoomed one.
    shared = model.predict(a, plain, intrinsics=given)["second_intrinsics"]
    np.testing.assert_allclose(shared, (182, 181, 58, 90))
    for first in (given, shared):  # Those of a turned first photo, as stored and upright.
        options = model.with_cameras(plain, a, {"intrinsics": first})
        np.testing.assert_allclose(options["intrinsics"], shared)
        np.testing.assert_allclose(options["second_intrinsics"], given)
    zoomed = model.predict(a, b, intrinsics=given)["second_intrinsics"]
    assert zoomed[0] == pytest.approx(FOCALS[1], rel=0.02)
    plain.unlink()
    cli("predict", TINY, tmp_path, f"--out={tmp_path / 'out'}")
    for name in ("intrinsics", "second_intrinsics"):
        np.testing.assert_allclose(np.load(tmp_path / f"out/{name}/a.npy"), out[name][0])


@pytest.mark.parametrize("confidence", [1.5, 50])
def test_the_command_writes_the_cloud_and_cameras_of_a_pair(ideal, cli, tmp_path, confidence):
    sizes, out = ((96, 160), (160, 96)), tmp_path / "scene"
    paths = [save_jpeg(tmp_path / f"{n}.jpg", photo(n, sizes[n]), turned=n) for n in (0, 1)]
    ideal(*sizes, confidence=confidence)
    assert cli("predict", TINY, *paths, f"--out={out}")["metric"] is False
    cloud = trimesh.load(out / "points.ply")
    assert len(cloud.vertices) == pytest.approx(0.75 * 2 * 96 * 160, rel=0.02)
    np.testing.assert_allclose(cloud.vertices @ PLANE, 1, atol=0.01)
    own = Camera.centred(FOCALS[0], sizes[0]).project(cloud.vertices[:1000])
    np.testing.assert_allclose(own, cloud.colors[:1000, :2], atol=3)

    record = json.loads((out / "cameras.json").read_text())
    assert (record["format"], record["unit"]) == (1, "unknown")
    assert [(one["height"], one["width"]) for one in record["cameras"]] == list(sizes)
    np.testing.assert_allclose(record["cameras"][1]["cam_from_world"], POSE, atol=0.02)
    colmap = pycolmap.Reconstruction(out / "colmap/sparse/0")
    second = colmap.find_image_with_name("second.jpg")
    np.testing.assert_allclose(second.cam_from_world().matrix(), POSE[:3], atol=0.02)
    np.testing.assert_allclose(second.camera.params, (150, 150, 48, 80), rtol=0.01)
    assert PIL.Image.open(out / "colmap/images/second.jpg").size == (96, 160)
    colmap.update_point_3d_errors()
    assert colmap.num_points3D() > 10_000
    assert colmap.compute_mean_reprojection_error() < 1e-3
    assert colmap_files.read_model(out / "colmap/sparse/0").num_images() == 2

    cli("predict", TINY, paths[0], "--min_confidence=1", f"--out={out}")
    assert len(trimesh.load(out / "points.ply").vertices) == 96 * 160
    assert not list(out.rglob("second*"))
    assert len(json.loads((out / "cameras.json").read_text())["cameras"]) == 1


def test_points_that_mean_nothing_are_reported(model, monkeypatch, caplog, cli, tmp_path):
    rng = np.random.default_rng(0)
    views = rng.integers(256, size=(2, 48, 80, 3), dtype=np.uint8)
    with caplog.at_level(logging.WARNING):
        assert model.predict(*views[:, None].repeat(2, axis=1))["agreement"].max() < 0.3
    assert "The pose is unreliable" in caplog.text

    def overflowing(batch):
        outputs = ideal_network([(48, 80)] * 2, batch)
        return {name: x * np.inf if "points" in name else x for name, x in outputs.items()}

    monkeypatch.setattr(model, "run", overflowing)
    assert np.isnan(model.predict(*views)["second_from_first"]).all()
    assert "the focal length is a guess" in caplog.text
    monkeypatch.setattr(model_module, "Model", lambda *_: model)
    save(tmp_path / "a.png", views[0])
    cli("predict", TINY, tmp_path / "a.png", tmp_path / "a.png", f"--out={tmp_path / 'out'}")
    assert len(json.loads((tmp_path / "out/cameras.json").read_text())["cameras"]) == 1


@pytest.mark.long
def test_both_orders_encode_each_view_once_and_match_its_descriptors(monkeypatch):
    model, rng = loaded("pointmap"), np.random.default_rng(0)
    batch = {
        "first": rng.integers(256, size=(2, 16, 24, 3), dtype=np.uint8),
        "second": rng.integers(256, size=(2, 24, 8, 3), dtype=np.uint8),
    }
    encoder, calls = type(model.module.encoder), []
    encode = encoder.__call__
    monkeypatch.setattr(encoder, "__call__", lambda *a: calls.append(1) or encode(*a))
    outputs = model.run(batch)
    assert len(calls) == 2
    views = [view / np.float32(127.5) - 1 for view in batch.values()]
    swapped = jax.jit(model.module.apply)(model.variables, *views[::-1])
    np.testing.assert_allclose(outputs["swapped_points"], swapped["points"], atol=1e-5)
    matches = outputs["matches"][1, 16 * 24 :]  # From the second view's seeds.
    x, y, second_x, second_y = matches[matches[:, 0] >= 0].T
    similarities = np.einsum(
        "nd,hwd->nhw",
        swapped["descriptors"][1, second_y, second_x],
        swapped["second_descriptors"][1],
    )
    assert len(x) > 100
    np.testing.assert_allclose(
        similarities[np.arange(len(x)), y, x], similarities.max(axis=(1, 2)), atol=1e-6
    )


def test_the_pose_comes_from_matches_if_there_are_enough():
    size = (48, 80)
    row = ideal_network([size] * 2, {"first": photo(0, size)[None], "second": photo(1, size)[None]})
    row = {name: array[0] for name, array in row.items()}
    pixels = sampling.pixel_grid(size).reshape(-1, 2).astype(int)
    still = row | {"swapped_points": row["points"], "match_confidence": np.ones(len(pixels))}
    pose = inference.solve(still | {"matches": np.hstack([pixels, pixels])}).second_from_first
    np.testing.assert_allclose(pose, np.eye(4), atol=1e-4)
    unmatched = row | {"matches": np.full((9, 4), -1), "match_confidence": np.ones(9)}
    np.testing.assert_allclose(inference.solve(unmatched).second_from_first, POSE, atol=1e-3)
