"""MASt3R's matcher and the dense cloud, on a rendered room.

The released weights cannot be had here, so most tests derive the network's outputs from ground
truth, with noise and outliers.
"""

import collections
import dataclasses
import tracemalloc
import types
import zlib

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pycolmap
import pytest
import trimesh

from croco_jax import config, tasks
from croco_jax.geometry import rigid, sampling
from croco_jax.geometry.cameras import Lens
from croco_jax.localization import dense_cloud, pointmap_model
from croco_jax.matching import mast3r, sift
from croco_jax.matching.matcher import MatchImage
from tests import damage, manual, walks
from tests.walks import CAMERA, INTRINSICS, SIZE

SIDE = 112  # Of the stand-in network's input.
MAST3R = "--config=localize/mast3r_sfm", "--config.matcher.keypoints=1500"


class GroundTruthNetwork:
    """Stands in for `PointmapNetwork`. A frame's tokens are its number, which its pixels tell."""

    descriptor_head, encoder = True, types.SimpleNamespace(patch_size=16)

    def __init__(self, poses, views):
        self.thumbnails = np.array([sampling.resize(view, (SIDE, SIDE)) for view in views])
        camera = CAMERA.after(sampling.resize_matrix((SIZE, SIZE), (SIDE, SIDE)))
        self.own = np.array([camera.unproject(walks.room()[0].depth(p, SIDE)) for p in poses])
        self.world = rigid.transform(np.linalg.inv(poses)[:, None], self.own)

    def apply(self, _, *inputs, method):
        return getattr(self, method)(*inputs)

    def encode(self, image):
        differences = jnp.abs(self.thumbnails - (image + 1) * 127.5).mean(axis=(1, 2, 3))
        return differences.argmin().reshape(1, 1, 1, 1)

    def decode(self, *tokens):
        frames = [token.astype(int).ravel()[0] for token in tokens]
        keys = iter(jax.random.split(jax.random.key(100 * frames[0] + frames[1]), 9))

        def noise(*shape):
            return jax.random.normal(next(keys), shape)

        def blotches():
            """Is 0, but for large errors in 13% of the patches."""
            errors = noise(SIDE // 8, SIDE // 8).repeat(8, axis=0).repeat(8, axis=1)
            return jnp.where(jnp.abs(errors) > 1.5, errors, 0)[..., None]

        frequencies, outputs = 8 * noise(3, 12), {}  # As MASt3R's, descriptors depend on the pair.
        for prefix, frame in zip(("", "second_"), frames, strict=True):
            places = jnp.asarray(self.world)[frame] + 0.01 * noise(SIDE, SIDE, 3) + blotches()
            waves = [wave(places @ frequencies) for wave in (jnp.sin, jnp.cos)]
            outputs[f"{prefix}descriptors"] = jnp.concatenate(waves, axis=-1)[None] / 12**0.5
            outputs[f"{prefix}descriptor_confidence"] = jnp.full((1, SIDE, SIDE), 2.0)
        # The points have a scale of their own, a tilt, and blotches of which it knows the worst.
        wrong, tilt = blotches(), 0.1 * jnp.linspace(-1, 1, SIDE)[:, None]
        errors = noise(1) + tilt + 0.01 * noise(SIDE, SIDE, 1) + 0.15 * wrong
        outputs["points"] = (jnp.asarray(self.own)[frames[0]] * jnp.exp(errors))[None]
        return outputs | {"confidence": jnp.where(jnp.abs(wrong) > 1.9, 1.2, 9.0)[None, ..., 0]}


@pytest.fixture
def encoded(monkeypatch):
    """Counts how often the encoder runs on each image. Only two encodings stay on the device."""
    counts, encode = collections.Counter(), pointmap_model._encode

    def counted(module, variables, pixels):
        jax.debug.callback(lambda x: counts.update([zlib.crc32(np.array(x))]), pixels)
        return encode(module, variables, pixels)

    monkeypatch.setattr(pointmap_model, "_encode", counted)
    monkeypatch.setattr(pointmap_model, "_CACHED_ENCODINGS", 2)
    return counts


@pytest.fixture
def localize(cli, tmp_path, monkeypatch):
    """Runs the command on views from `poses`, with ground truth in place of any network."""

    def run(poses, *flags, change=lambda view: view):
        views = [change(walks.image(pose)) for pose in poses]
        values = config.resolve("pointmap/tiny", [f"--config.task.image_size={SIDE},{SIDE}"])
        model = types.SimpleNamespace(
            module=GroundTruthNetwork(poses, views),
            variables={},
            task=tasks.build(values, tasks.Compute()),
        )
        monkeypatch.setattr(pointmap_model.inference, "load", lambda *_, **__: model)
        source = walks.save(tmp_path / "frames", views, poses)
        return cli("localize", *source, f"--out={tmp_path / 'out'}", *flags)

    return run


def poses_at(*steps):
    return np.array([walks.pose(step) for step in steps])


def dense_errors(out, poses):
    """Returns the dense cloud, and the relative error of depth of those points that views see."""
    cloud, model = trimesh.load(out / "dense.ply"), pycolmap.Reconstruction(out / "colmap/0")
    ours = [model.image(n + 1).cam_from_world() for n in range(len(poses))]
    length = np.linalg.norm((ours[-1] * ours[0].inverse()).translation)
    scale, errors = rigid.distance_and_angle(poses[0], poses[-1])[0] / length, []
    for pose, own in zip(poses, ours, strict=True):
        points = scale * (own * np.array(cloud.vertices))
        x, y = np.nan_to_num(CAMERA.project(points), nan=-1).round().astype(int).T
        true = walks.room()[0].depth(pose, SIZE)[y.clip(0, SIZE - 1), x.clip(0, SIZE - 1)]
        inside = (np.minimum(x, y) >= 0) & (np.maximum(x, y) < SIZE)
        errors.append(np.where(inside, np.abs(points[:, 2] / true - 1), np.inf))
    return cloud, np.min(errors, axis=0)


@pytest.mark.long
def test_mast3r_self_calibrates_closes_a_loop_and_encodes_each_frame_once(
    localize, encoded, tmp_path
):
    poses, out = poses_at(*range(9)), tmp_path / "out"
    (tmp_path / "loops.csv").write_text("0,5\n2,8\n")
    flags = *MAST3R, f"--config.pairs.extra={tmp_path / 'loops.csv'}", "--show=0,4"
    result = localize(poses, *flags)
    assert list(encoded.values()) == [1] * 9
    assert result["sfm"] == 8
    assert result["intrinsics"] == pytest.approx(list(CAMERA), rel=0.02)
    assert result["mean_rotation_rad"] < 0.004
    assert result["ate_m"] < 0.01
    model = pycolmap.Reconstruction(out / "colmap/0")
    assert model.compute_mean_track_length() > 3
    assert model.compute_mean_reprojection_error() < 0.4  # A pixel of the network's is 2.9.
    # Self-calibration alone puts the sparse points 2% too near.
    assert np.median(dense_errors(out, poses)[1]) < 0.025

    localize(poses, *flags, INTRINSICS, "--config.matcher.radius=2")  # All is matched again.
    assert list(encoded.values()) == [1] * 9


@pytest.mark.long
def test_mast3r_poses_views_without_texture(localize):
    def blank(view):
        return cv2.GaussianBlur(view, None, 30)

    poses = poses_at(0, 2, 4, 6)
    assert localize(poses, INTRINSICS, change=blank)["none"] == 3
    # At its real size, the tolerance is 1.5 of the network's pixels too.
    flags = *MAST3R, "--config.matcher.tolerance=0.012", "--config.verification.threshold=4"
    result = localize(poses, INTRINSICS, *flags, "--config.dense.model=None", change=blank)
    assert result["sfm"] == 3
    assert result["mean_rotation_rad"] < 0.02  # Of steps of 0.32.


def test_a_dense_cloud_on_sift_s_poses_lies_on_the_room_and_resumes(
    localize, encoded, tmp_path, monkeypatch
):
    poses, out = poses_at(0, 1, 2, 3), tmp_path / "out"
    mask = np.full((SIZE, SIZE), 255, np.uint8)
    mask[-80:] = 0
    cv2.imwrite(str(tmp_path / "mask.png"), mask)

    def with_bonnet(view):
        return np.where(mask[..., None], view, np.uint8([255, 0, 255]))

    flags = INTRINSICS, "--config.dense.model=truth", f"--mask={tmp_path / 'mask.png'}"
    localize(poses, *flags, "--config.check_camera=False", change=with_bonnet)
    assert list(encoded.values()) == [1] * 4
    cloud, errors = dense_errors(out, poses)
    assert len(errors) > SIDE**2
    assert np.median(errors) < 0.01  # The tilt alone is 5% at the median.
    assert np.mean(errors < 0.05) > 0.97
    assert cloud.colors[:, :3].std() > 20
    assert np.abs(cloud.colors[:, :3] - [255, 0, 255]).sum(axis=-1).min() > 30
    assert cv2.imread(str(out / "dense.png")).std() > 20

    expected, calls = (out / "dense.ply").read_bytes(), []
    depth = pointmap_model.PointmapModel.depth
    monkeypatch.setattr(
        pointmap_model.PointmapModel, "depth", lambda *a: calls.append(1) or depth(*a)
    )
    damage.apply("flipped", next(out.glob("stages/depth/*/*.npz")))
    localize(poses, *flags, "--config.check_camera=False", change=with_bonnet)
    assert ((out / "dense.ply").read_bytes(), len(calls)) == (expected, 1)


def test_alignment_ignores_wrong_points_and_refuses_unrelated_depth():
    rng, true = np.random.default_rng(0), walks.room()[0].depth(walks.pose(0), 64)
    pixels = rng.integers(64, size=(200, 2))
    known = true[pixels[:, 1], pixels[:, 0]] * np.where(rng.random(200) < 0.3, 3, 1)
    predicted = 7 * true**0.8 * np.linspace(0.9, 1.1, 64)
    errors = np.abs(dense_cloud.align_depth(predicted, pixels, known) / true - 1)
    assert errors.max() < 0.03
    assert dense_cloud.align_depth(predicted, pixels, np.exp(rng.normal(size=200))) is None
    assert dense_cloud.align_depth(predicted, pixels[:5], known[:5]) is None


def test_the_voxel_grid_s_memory_does_not_grow_with_the_frames():
    def fused(frames):
        rng, grid = np.random.default_rng(0), dense_cloud.VoxelGrid(5000)
        tracemalloc.start()
        for n in range(frames):  # A wall at z = 0, whose red tells its height.
            points = rng.random((2000, 3)) * [1, 1, 0] + [0.1 * n, 0, 0]
            grid.add(points, points[:, [1]] * [255, 0, 0], 0.001)
        result, peak = grid.result(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return *result, peak

    (points, colors, peak), (*_, short_peak) = fused(200), fused(20)
    assert peak < 1.2 * short_peak
    assert 2500 < len(points) <= 5000
    np.testing.assert_allclose(colors[:, 0], 255 * points[:, 1], atol=0.6)
    counts = np.histogram(points[:, 0], 10, (0.5, 20.5))[0]
    assert counts.min() > 0.8 * counts.max()  # The first frames keep their share.


def test_descriptors_of_the_position_alone_do_not_match_two_places():
    lens, views = Lens(CAMERA, (SIZE, SIZE)), [walks.image(walks.pose(0, n), n) for n in (0, 1)]
    images = [MatchImage.of(str(n), lambda n=n: views[n], lens) for n in (0, 1)]

    def in_place(first, a, second, b):
        return [mast3r.Transfer(points, np.ones(len(points)), 1.0) for points in (a, b)]

    matcher = mast3r.ReciprocalKeypoints(in_place, lambda i: mast3r.detect(i, 4000), 1, 3, 0.009)
    assert len(matcher.match(*images).points) < 10
    assert len(matcher.match(images[0], images[0]).points) > 0.7 * len(
        sift.detect(images[0], 4000)[0]
    )
    assert not len(dataclasses.replace(matcher, min_confidence=2).match(*images[:1] * 2).points)


@pytest.mark.long
def test_an_untrained_model_invents_no_motion_and_encodes_each_crop_once(
    cli, encoded, tmp_path, monkeypatch
):
    task = tasks.build(config.resolve("pointmap/tiny", []), tasks.Compute())
    shapes, rng = jax.eval_shape(task.init, jax.random.key(0)), np.random.default_rng(0)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype(x.dtype), shapes)
    model = types.SimpleNamespace(module=task.module, variables=variables, task=task)
    monkeypatch.setattr(pointmap_model.inference, "load", lambda *_, **__: model)
    source = walks.save(tmp_path / "frames", [walks.image(walks.pose(3 * n)) for n in range(2)])
    flags = "--config.effort.crops=needed", "--config.matcher.min_confidence=0", "--undistort"
    result = cli("localize", *source, f"--out={tmp_path / 'out'}", INTRINSICS, *MAST3R, *flags)
    assert result["none"] == 1
    assert list(encoded.values()) == [1] * 6


@pytest.mark.long
def test_a_model_of_the_wrong_kind_is_refused(cli, tmp_path):
    command = (
        "localize",
        *walks.save(tmp_path / "frames", walks.views(2)),
        f"--out={tmp_path / 'o'}",
    )
    dust3r = manual.ROOT / "tests/oracles/dust3r_tiny_linear_hub"
    croco = manual.ROOT / "tests/oracles/croco_tiny_v2.pth"
    message = cli.refuses(*command, *MAST3R, f"--config.matcher.model={dust3r}")
    assert "has no descriptors" in message
    assert "must name a MODEL" in cli.refuses(*command, "--config.dense.model=matcher")
    assert "is not a pointmap model" in cli.refuses(*command, f"--config.dense.model={croco}")
    assert not list(tmp_path.glob("o/stages/links"))
