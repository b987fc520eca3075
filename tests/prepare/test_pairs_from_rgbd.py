"""`croco-jax pairs` on posed RGB-D captures."""

import csv
import itertools
import os
import shutil

import numpy as np
import PIL.Image
import pytest
import scipy.spatial

from croco_jax.data import view_pairs
from croco_jax.data.pair_dataset import PairDataset
from croco_jax.data.readers import scannet
from croco_jax.formats import images
from croco_jax.geometry import covisibility
from tests import helpers
from tests.helpers import save, wall_depth, wall_overlap, write_scannet, write_seven_scenes

XS = [0.0, 0.4, 0.9, 1.6, 2.1, 5.0]


def mined(folder):
    return {
        tuple(sorted((r.first_index, r.second_index))): r.overlap for r in PairDataset.open(folder)
    }


def expected(xs, min_overlap=0.5):
    pairs = itertools.combinations(range(len(xs)), 2)
    overlaps = {(a, b): wall_overlap(xs[a] - xs[b]) for a, b in pairs}
    return pytest.approx({pair: o for pair, o in overlaps.items() if o >= min_overlap}, abs=0.01)


@pytest.mark.parametrize("write", [write_seven_scenes, write_scannet, helpers.write_tum])
def test_every_layout_gives_the_overlaps_of_a_wall(tmp_path, cli, write):
    source, out = write(tmp_path / "my café", XS), tmp_path / "out"
    (source / "._frame-000000.color.png").write_text("left by macOS")
    assert cli("pairs", source, f"--out={out}", "--size=48")["pairs"] == 7
    assert mined(out) == expected(XS)

    rows = list(csv.DictReader((out / "pairs.csv").open()))
    assert list(rows[0]) == ["first", "second", "overlap"]
    for row, record in zip(rows, PairDataset.open(out), strict=True):
        assert float(row["overlap"]) == pytest.approx(record.overlap, abs=1e-4)
        for name, stored in ((row["first"], record.first), (row["second"], record.second)):
            original = np.asarray(PIL.Image.open(source / name).resize((64, 48)), float)
            assert np.abs(images.read_image(stored) - original).mean() < 6
    for visualisation in ("contact_sheet.png", "overlap_histogram.png"):
        assert np.std(PIL.Image.open(out / visualisation).convert("L")) > 20


def test_overlap_is_a_fraction_of_the_pixels_with_depth(tmp_path, cli):
    source, depth = write_seven_scenes(tmp_path / "wall", XS), wall_depth()
    depth[:30], depth[60:] = 0, 65535
    for path in source.rglob("*.depth.png"):
        save(path, depth)
    cli("pairs", source, f"--out={tmp_path / 'out'}", "--min_overlap=0.7")
    assert mined(tmp_path / "out") == expected(XS, 0.7)


def test_views_of_different_surfaces_in_one_direction_do_not_overlap(tmp_path, cli):
    source = write_seven_scenes(tmp_path / "wall", [0, 0.1, 0.2])
    save(source / "seq-01" / "frame-000001.depth.png", wall_depth(950))
    cli("pairs", source, f"--out={tmp_path / 'out'}")
    assert list(mined(tmp_path / "out")) == [(0, 2)]


def test_lost_damaged_and_incomplete_frames_are_left_out_and_named(tmp_path, cli):
    source = write_scannet(tmp_path / "scan", [0.05 * n for n in range(8)])
    (source / "pose" / "0.txt").write_text("-inf -inf -inf -inf\n" * 4)
    (source / "color" / "1.jpg").write_bytes((source / "color" / "1.jpg").read_bytes()[:2000])
    (source / "depth" / "2.png").write_bytes(b"")
    (source / "depth" / "3.png").unlink()
    save(source / "depth" / "4.png", wall_depth(0))
    (source / "color" / "5.jpg").rename(source / "color" / "5.JPG")
    cli("pairs", source, f"--out={tmp_path / 'out'}")
    assert set(mined(tmp_path / "out")) == {(5, 6), (5, 7), (6, 7)}
    for shown in (
        "1 frames without a pose",
        "1.jpg",
        "2.png",
        "4.jpg: it has almost no",
        "frame 3 has no depth",
    ):
        assert shown in cli.stderr


def test_a_stationary_camera_gives_no_pair_even_on_a_return(tmp_path, cli):
    xs = [0, 0.001, 0.005, 0.3, 0.002]
    cli("pairs", write_seven_scenes(tmp_path / "a", xs), f"--out={tmp_path / 'out'}")
    assert set(mined(tmp_path / "out")) == {(0, 3), (3, 4)}
    still = write_seven_scenes(tmp_path / "b", xs[:3])
    assert "stood still" in cli.refuses("pairs", still, f"--out={tmp_path / 'out'}")
    assert len(PairDataset.open(tmp_path / "out")) == 2


def test_max_pairs_is_per_scene_and_frames_can_be_chosen(tmp_path, cli):
    for name in "ab":
        write_seven_scenes(tmp_path / "all" / name / "wall", [0.05 * n for n in range(8)])
    save(tmp_path / "all/b/wall/seq-01/frame-000002.pose.txt", np.full((4, 4), np.inf))
    (tmp_path / "all" / "loop").symlink_to(tmp_path / "all")
    out = tmp_path / "out"
    result = cli("pairs", tmp_path / "all", f"--out={out}", "--max_pairs=4", "--frames=2-6")
    assert (result["pairs"], result["scenes"]) == (8, 2)
    assert "all/b/wall: left out 1 frames" in cli.stderr  # Said by a worker process.
    assert {index for pair in mined(out) for index in pair} <= set(range(2, 7))


@pytest.mark.long
def test_work_grows_with_the_length_of_a_capture_not_its_square():
    counts = []
    for views in (1000, 10_000):
        rng = np.random.default_rng(0)
        points = rng.random((views, 16, 3)) + np.arange(views)[:, None, None] % 100 * [0.1, 0, 0]
        pairs = view_pairs._candidates(points, 200 * views, rng)
        assert len(np.unique(np.sort(pairs), axis=0)) == len(pairs)
        assert np.abs(np.diff(pairs % 100)).max() <= 13  # Views that share a place,
        assert np.median(np.abs(np.diff(pairs))) > views / 5  # also far apart in time.
        counts.append(len(pairs))
    assert 30_000 < counts[0] < counts[1] <= 2_000_000


def test_resuming_a_capture_does_not_read_its_depth_again(tmp_path, cli, monkeypatch):
    source, out = write_seven_scenes(tmp_path / "wall", XS), tmp_path / "out"

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(covisibility, "overlap", stop)
        cli.refuses("pairs", source, f"--out={out}", code=130)
    monkeypatch.setattr(view_pairs, "_subsample_depth", stop)
    cli("pairs", source, f"--out={out}")
    assert mined(out) == expected(XS)


def test_parts_are_kept_redone_added_and_moved(tmp_path, cli):
    source, out = write_seven_scenes(tmp_path / "wall", XS), tmp_path / "out"
    cli("pairs", source, f"--out={out}")
    [shard] = out.rglob("*array_record*")
    os.utime(shard, ns=(1, 1))
    cli("pairs", source, f"--out={out}")
    assert shard.stat().st_mtime_ns == 1

    assert "--min_overlap" in cli.refuses("pairs", source, f"--out={out}", "--min_overlap=0.99")
    assert mined(out) == expected(XS)
    cli("pairs", source, f"--out={out}", "--min_overlap=0.7")
    assert mined(out) == expected(XS, 0.7)
    assert "replacing its 7 earlier pairs (min_overlap was 0.5)" in cli.stderr
    assert "shares frames" in cli.refuses("pairs", source / "seq-01", f"--out={out}")
    save(source / "seq-01" / "frame-000005.pose.txt", helpers.wall_pose(2.3))
    cli("pairs", source, f"--out={out}", "--min_overlap=0.7")
    assert mined(out) == expected([*XS[:5], 2.3], 0.7)

    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(source, tmp_path / "elsewhere")
    assert cli("pairs", moved, f"--out={out}")["scenes"] == 1
    namesake = write_seven_scenes(tmp_path / "other" / "wall", [0, 0.1])
    assert cli("pairs", namesake, f"--out={out}")["scenes"] == 2


@pytest.mark.parametrize(
    ("spoil", "shown"),
    [
        (lambda s: save(s / "depth" / "1.png", np.ones((96, 128), np.uint8)), "16-bit"),
        (lambda s: save(s / "depth" / "1.png", wall_depth()[::2, ::2]), "differ in size"),
        (lambda s: shutil.rmtree(s / "intrinsic"), "camera-intrinsics.txt"),
        (lambda s: shutil.rmtree(s / "pose"), "has no pose file"),
        (lambda s: save(s / "intrinsic/intrinsic_depth.txt", helpers.INTRINSICS * 2), "resized"),
        (lambda s: shutil.copy(s / "color/1.jpg", s / "color/01.png"), "both the color of frame 1"),
    ],
)
def test_a_broken_capture_is_named(tmp_path, cli, spoil, shown):
    spoil(write_scannet(tmp_path / "scan", XS))
    assert shown in cli.refuses("pairs", tmp_path / "scan", f"--out={tmp_path / 'out'}")


def test_real_covisibility_equals_a_search_over_every_pixel(real_data, tmp_path, cli):
    source = real_data / "7scenes"
    assert cli("pairs", source, f"--out={tmp_path}", "--max_pairs=400")["pairs"] == 400

    def cloud(name):
        stem = str(source / name).removesuffix("color.jpg")
        depth = np.asarray(PIL.Image.open(f"{stem}depth.png"))
        v, u = np.nonzero((depth > 0) & (depth < 65535))
        z = depth[v, u] / 1000
        points = np.stack([(u - 320) / 585 * z, (v - 240) / 585 * z, z, np.ones_like(z)])
        return (np.loadtxt(f"{stem}pose.txt") @ points)[:3].T

    def covisible_fraction(a, b):
        distances, _ = scipy.spatial.KDTree(b).query(a[::13], distance_upper_bound=0.05)
        return np.isfinite(distances).mean()

    rows = list(csv.DictReader((tmp_path / "pairs.csv").open()))
    overlaps = [float(row["overlap"]) for row in rows]
    assert 0.5 <= min(overlaps) < 0.52 < 0.95 < max(overlaps)
    for row in rows[::50]:
        a, b = cloud(row["first"]), cloud(row["second"])
        assert float(row["overlap"]) == pytest.approx(
            min(covisible_fraction(a, b), covisible_fraction(b, a)), abs=0.025
        )


def test_real_scannet_frames_agree_and_are_stationary(real_data, tmp_path, cli):
    folder = real_data / "scannet" / "scans_test" / "scene0707_00"
    views = scannet.read(folder, folder)
    assert [view.name for view in views] == ["color/0.jpg", "color/1.jpg", "color/2.jpg"]
    assert (views[0].camera.fx, views[0].depth_camera.fx) == (1165.723022, 575.665710)
    surfaces = [
        covisibility.Surface(v.read_depth(), v.depth_camera, v.cam_from_world) for v in views
    ]
    assert covisibility.overlap(surfaces[0], surfaces[2]) > 0.95
    assert "stood still" in cli.refuses("pairs", real_data / "scannet", f"--out={tmp_path}")
