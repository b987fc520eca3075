"""`predict` on folders, videos, rigs and manifests."""

import functools
import shutil
import tracemalloc

import av
import jax
import numpy as np
import PIL.Image
import pytest
import trimesh

import croco_jax
from croco_jax import tasks
from croco_jax.data.scene import FrameSelection
from croco_jax.errors import InputError
from croco_jax.formats import point_clouds, video
from croco_jax.inference import frames, model, preview, results
from croco_jax.inference.batching import Batcher
from croco_jax.weights.checkpoints import SavedModel
from tests import damage, rigs, walks
from tests.helpers import command, kill_when, make_config, save
from tests.labelled import texture

SIZE = 48, 80
CAMERA = 70.0, 72.0, 39.5, 23.5
INTRINSICS = "--intrinsics=70,72,39.5,23.5"


@functools.cache
def untrained(name):
    """Opens the tiny model of a task, with random weights. `depth:1` has other weights."""
    name, _, seed = name.partition(":")
    values = make_config(f"{name}/tiny", {"model.encoder.depth": 1, "model.head.kind": "linear"})
    if name == "depth":
        values["task"]["cameras"] = [(*CAMERA, *SIZE)]
    task, rng = tasks.build(values, tasks.Compute()), np.random.default_rng(int(seed or 0))
    shapes = jax.eval_shape(task.init, jax.random.key(0))
    variables = jax.tree.map(lambda s: rng.normal(0, 0.1, s.shape).astype(s.dtype), shapes)
    saved = SavedModel({key: values[key] for key in ("model", "task")}, variables)
    return model.OpenedModel(saved, task.module, task)


@functools.cache
def loaded(name):
    return MODEL(untrained(name), tasks.Compute())


MODEL = model.Model


@pytest.fixture
def predict(cli, monkeypatch, tmp_path):
    """Runs the command in `tmp_path`, with a task's name as the model. Each compiles only once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "open_model", lambda name, *_: name)
    monkeypatch.setattr(model, "Model", lambda name, _: loaded(name))

    def run(*arguments):
        return cli("predict", *arguments, "--out=out")

    run.refuses = lambda *arguments: cli.refuses("predict", *arguments, "--out=out")
    return run


def photos(folder, names, size=SIZE, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        save(folder / name, texture(seed, size))
    return [folder / name for name in names]


def numbered(folder, count, **options):
    return photos(folder, [f"{n}.png" for n in range(count)], **options)


def stems(folder):
    return {str(path.relative_to(folder).with_suffix("")) for path in folder.rglob("*.npy")}


def decoded(path):
    return [frame.image for frame in video.read_frames(path, lambda _: True, np.inf)]


def test_a_folder_gives_what_its_images_give_alone_and_compiles_once(predict, tmp_path):
    paths = numbered(tmp_path / "in", 19) + photos(tmp_path / "in", ["19.png"], (96, 160))
    exif = PIL.Image.Exif()
    exif[0x112] = 3
    PIL.Image.fromarray(texture(7, SIZE)).save(tmp_path / "in/20.jpg", exif=exif)
    result = predict("depth:5", "in")
    assert (result["frames"], result["folders"]) == (21, ["out/depth"])
    assert loaded("depth:5")._predict._cache_size() == 1
    for path in (*paths, tmp_path / "in/20.jpg"):
        alone = loaded("depth:5").predict(path)["depth"]
        np.testing.assert_allclose(np.load(f"out/depth/{path.stem}.npy"), alone, rtol=1e-5)


def test_a_video_gives_the_flow_between_the_selected_frames_and_a_preview(predict, tmp_path):
    path = walks.save_video(tmp_path / "walk.avi", [texture(n, SIZE) for n in range(9)])
    assert predict("flow", path, "--frames=1-7", "--every=2")["frames"] == 3
    assert stems(tmp_path / "out") == {f"flow/00000{n}" for n in (1, 3, 5)}
    alone = loaded("flow").predict(*decoded(path)[3:6:2])["flow"]
    np.testing.assert_allclose(np.load("out/flow/000003.npy"), alone, atol=1e-5)
    assert not list(tmp_path.rglob("*.jpg"))
    with av.open("out/preview.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.name, stream.pix_fmt, stream.frames) == ("h264", "yuv420p", 3)
        assert stream.average_rate == 5
    assert "no two consecutive frames among" in predict.refuses("flow", path, "--frames=4")
    assert len(stems(tmp_path / "out")) == 3


def test_two_videos_stay_in_step_after_a_damaged_frame(tmp_path):
    paths = [tmp_path / "left.avi", tmp_path / "right.avi"]
    for path, damaged in zip(paths, (2, 5), strict=True):
        walks.save_video(path, [texture(n, SIZE) for n in range(30)])
        walks.damage_frame(path, damaged)
    sources = (frames.Source(path, FrameSelection()) for path in paths)
    pairs = list(frames.side_by_side(*sources))
    assert [pair.number for pair in pairs] == [n for n in range(30) if n not in (2, 5)]
    assert all((pair.read() == pair.read_second()).all() for pair in pairs)


def test_flow_is_not_taken_across_folders_or_sizes(predict, cli, tmp_path):
    numbered(tmp_path / "in/a", 2), numbered(tmp_path / "in/b", 2)
    photos(tmp_path / "in/b", ["2.png"], (50, 70))
    for n in range(2):
        save(tmp_path / f"in/masks/{n}.png", np.zeros(SIZE, np.uint8))
    predict("flow", "in")
    assert stems(tmp_path / "out/flow") == {"a/0", "b/0"}
    assert "another size" in cli.stderr


def test_a_source_without_frames_is_refused_with_what_it_holds(predict, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.mp4").write_bytes(b"no video")
    assert "1 .mp4 file" in predict.refuses("depth", "in")
    assert "cannot be read as a video" in predict.refuses("depth", "in/a.mp4")
    assert "no such file" in predict.refuses("depth", "other")


def test_a_warning_is_shown_once_and_progress_to_the_end(predict, cli, tmp_path):
    numbered(tmp_path / "in", 3, size=(48, 60))
    predict("depth", "in")
    assert cli.stderr.count("has no intrinsics") == 1 and "3/3" in cli.stderr


def test_two_photos_with_one_stem_both_get_a_result(predict, tmp_path):
    photos(tmp_path / "in", ["a.jpg", "a.png", "b.png"])
    predict("depth", "in")
    assert stems(tmp_path / "out/depth") == {"a.jpg", "a.png", "b"}


def test_a_point_cloud_leaves_out_unknown_points(tmp_path):
    points, image = np.full((2, 2, 3), np.nan, np.float32), np.zeros((2, 2, 3), np.uint8)
    assert b"element vertex 0\n" in point_clouds.encode_ply(points, image)
    points[1, 0] = 1, 2, 3
    results.write(tmp_path, {"points": points}, [], image)
    assert trimesh.load(tmp_path / "points.ply").vertices.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["x/a.jpg", "y/b.jpg"], ["a", "b"]),
        (["a.jpg", "a.png", "b.png"], ["a.jpg", "a.png", "b"]),
        (["x/a.jpg", "y/a.jpg", "y/b.jpg"], ["x/a", "y/a", "y/b"]),
        (["a.jpg", "A.jpg"], ["a.jpg-0", "A.jpg-1"]),
        (["a.jpg", "a.png", "a.jpg.png"], ["a.jpg-0", "a.png", "a.jpg-2"]),
        (["../a.jpg", "../a.jpg"], ["a.jpg-0", "a.jpg-1"]),
    ],
)
def test_equal_stems_are_told_apart(names, expected):
    assert frames.distinct_stems(names) == expected


def test_only_stale_and_damaged_results_are_made_again(predict, cli, tmp_path):
    paths, out = numbered(tmp_path / "in", 4), tmp_path / "out"
    assert predict("depth", "in", "--frames=0-1")["made"] == 2
    assert predict("depth", "in", "--frames=3")["made"] == 1
    assert predict("depth", "in")["made"] == 1
    whole = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for kind in damage.KINDS:
        for name, made in (("depth/2.npy", 1), ("preview.mp4", 0)):
            damage.apply(kind, out / name)
            assert predict("depth", "in")["made"] == made
            assert f"{name}: was damaged" in cli.stderr
        damage.apply(kind, out / ".croco-jax-frames")
        predict("depth", "in")
        assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == whole
    save(paths[1], texture(9, SIZE))
    paths[3].unlink()
    assert predict("depth", "in")["made"] == 1
    assert "1 frames from another model, source or settings, such as '3'" in cli.stderr
    shutil.move("in", "moved")
    assert predict("depth", "moved")["made"] == 0
    assert predict("depth", "moved", INTRINSICS)["made"] == 3
    assert predict("depth:1", "moved", "--frames=1")["made"] == 1
    assert "replacing results" in cli.stderr and "results of 3 frames" in cli.stderr
    assert stems(out / "depth") == {"0", "1", "2", "3"}
    assert {path.name for path in out.glob("points/*")} == {"0.ply", "2.ply"}


def test_the_results_of_other_sources_and_tasks_stay(predict, cli, tmp_path):
    photos(tmp_path / "one", ["a.png", "b.png"]), photos(tmp_path / "two", ["c.png"])
    predict("depth", "one"), predict("depth", "two"), predict("flow", "one")
    assert "replacing" not in cli.stderr and "also holds" not in cli.stderr
    assert stems(tmp_path / "out") == {"depth/a", "depth/b", "depth/c", "flow/a"}
    assert [predict(task, "one")["made"] for task in ("depth", "flow")] == [0, 0]


def test_the_user_s_files_are_neither_replaced_nor_deleted(predict, tmp_path):
    numbered(tmp_path / "in", 3)
    predict("depth", "in", "--frames=0-1")
    mine = [tmp_path / "out" / name for name in ("depth/1.npy", "depth/2.npy", "depth/notes.txt")]
    for path in mine:
        path.write_text("mine")
    assert "'depth/2.npy' that this" in predict.refuses("depth", "in", "--frames=2")
    predict("flow", "in")
    assert [path.read_text() for path in mine] == ["mine"] * 3
    predict("depth", "in", "--frames=0", INTRINSICS)
    (edited := tmp_path / "out/points/0.ply").write_text("mine")
    predict("depth", "in", "--frames=0")
    assert edited.read_text() == "mine"
    assert "would replace it" in predict.refuses("depth", "out/preview.mp4")
    shutil.rmtree("out")
    walks.save_video(tmp_path / "out/preview.mp4", [texture(0)])
    assert "'preview.mp4' that this" in predict.refuses("depth", "in")


def test_a_manifest_gives_its_intrinsics_and_a_thinned_point_cloud(predict, tmp_path):
    photos(tmp_path / "rgb", ["a.png"], (240, 400))
    (tmp_path / "list.csv").write_text("image,fx,fy,cx,cy\nrgb/a.png,350,360,199.5,119.5\n")
    predict("depth", "list.csv")
    assert stems(tmp_path / "out") == {"depth/a"}
    z, cloud = np.load("out/depth/a.npy")[::2, ::2], trimesh.load("out/points/a.ply")
    y, x = 2 * np.indices(z.shape)
    expected = np.dstack([(x - 199.5) / 350 * z, (y - 119.5) / 360 * z, z])
    np.testing.assert_allclose(cloud.vertices, expected.reshape(-1, 3), rtol=1e-5)
    colors = texture(0, (240, 400))[::2, ::2]
    np.testing.assert_array_equal(cloud.colors[:, :3], colors.reshape(-1, 3))


def test_a_manifest_s_partners_are_used_though_a_row_has_none(predict, cli, tmp_path):
    paths = numbered(tmp_path, 4)
    (tmp_path / "list.csv").write_text("image,second\n0.png,3.png\n1.png,3.png\n2.png,\n")
    assert predict("flow", "list.csv")["frames"] == 2
    assert "Left out 1 rows with no second" in cli.stderr
    alone = loaded("flow").predict(paths[0], paths[3])["flow"]
    np.testing.assert_allclose(np.load("out/flow/0.npy"), alone, atol=1e-5)
    (tmp_path / "list.csv").write_text("image,second\n0.png,1.png\n0.png,2.png\n1.png,\n")
    predict("depth", "list.csv")
    assert stems(tmp_path / "out/depth") == {"0", "1"}


def test_a_capture_that_is_refused_names_the_way_around_its_ground_truth(predict, tmp_path):
    numbered(tmp_path / "in/color", 2), (tmp_path / "in/pose").mkdir()
    assert "give the folder of its colour images" in predict.refuses("depth", "in")
    assert predict("depth", "in/color")["frames"] == 2


def test_stereo_points_lie_on_the_wall_that_the_disparity_implies():
    task, images = untrained("stereo").task, [np.zeros((1, *SIZE, 3), np.uint8)] * 2

    def constant(value):
        return lambda batch: {"disparity": np.full((*batch["first"].shape[:3], 1), value)}

    found = task.infer(constant(4.0), images, intrinsics=CAMERA, baseline=0.1)
    z = 70 * 0.1 / (4 * 80 / 107)  # The network runs at a width of 107.
    np.testing.assert_allclose(found["depth"], z, rtol=1e-5)
    corner = [-39.5 / 70 * z, 23.5 / 72 * z, z]
    np.testing.assert_allclose(found["points"][0, -1, 0], corner, rtol=1e-5)
    assert np.isnan(task.infer(constant(-1.0), images, None, CAMERA, 0.1)["points"]).all()
    for camera, baseline in ((CAMERA, None), (None, 0.1), (CAMERA, 0), (CAMERA, np.nan)):
        with pytest.raises(InputError, match="baseline"):
            task.infer(None, images, None, camera, baseline)


def test_stereo_takes_two_folders_or_a_rig(predict, tmp_path):
    left, right = (
        numbered(tmp_path / "in/left", 2),
        numbered(tmp_path / "in/right", 2, first_seed=5),
    )
    assert "needs both cameras" in predict.refuses("stereo", "in/left")
    assert "one view" in predict.refuses("depth", "in/left", "in/right")
    assert "both be images" in predict.refuses("stereo", "in/left", right[0])
    predict("stereo", "in/left", "in/right")
    alone = loaded("stereo").predict(left[1], right[1])["disparity"]
    np.testing.assert_allclose(np.load("out/disparity/1.npy"), alone, atol=1e-5)
    assert predict("stereo", "in")["made"] == 0
    assert "out/points" in predict("stereo", "in", INTRINSICS, "--baseline=0.1")["folders"]
    right[0].unlink()
    assert "only one has number 0" in predict.refuses("stereo", "in/left", "in/right")

    shutil.rmtree("out")
    predict("stereo", rigs.write_rig(tmp_path / "rig", count=1))
    depth, disparity = (np.load(*tmp_path.glob(f"out/{n}/*")) for n in ("depth", "disparity"))
    focal = rigs.rectification(0.063)[1][2][0, 0]
    assert (disparity > 0).any()
    np.testing.assert_allclose((depth * disparity)[disparity > 0], focal * 0.063, rtol=1e-3)


def test_a_value_keeps_its_colour_throughout_the_preview(predict, tmp_path, monkeypatch):
    def infer(predict, views, intrinsics=None):
        depth = np.full((1, *SIZE), 2, np.float32)
        depth[:, :, :20] = 1 + views[0].mean() / 50  # From nearer than the rest to further.
        return {"depth": depth}

    monkeypatch.setattr(untrained("depth").task, "infer", infer)
    for n in range(5):
        save(tmp_path / f"in/{n}.png", np.full((*SIZE, 3), 40 * n, np.uint8))
    predict("depth", "in")
    images = np.array(decoded(tmp_path / "out/preview.mp4"), int)
    assert np.ptp(images[:, 70, 280], axis=0).max() < 8
    assert np.ptp(images[:, 70, 190], axis=0).max() > 100


def test_the_preview_keeps_its_colours_at_any_size(tmp_path):
    images = [np.full((*size, 3), (200, 40, 90), np.uint8) for size in ((33, 51), (90, 60))]
    preview.write_video(tmp_path / "a.mp4", images, (33, 51), preview.frame_rate([None]))
    found = np.array(decoded(tmp_path / "a.mp4"), int)
    assert found.shape == (2, 34, 52, 3)
    assert np.abs(found[:, 10, 10] - (200, 40, 90)).max() < 6


def test_calls_are_joined_into_batches_of_one_size_and_errors_end_every_thread():
    sizes = []

    def network(batch):
        sizes.append(len(batch["first"]))
        return {"twice": 2 * batch["first"]}

    def calling(count, predict):
        batch = {"first": np.full((2, 8, 8, 3), count)}
        return sum(predict(batch)["twice"].mean() for _ in range(count))

    functions = [functools.partial(calling, count) for count in (3, 0, 1)]
    assert Batcher(network).run(functions, usual=3) == [18, 0, 2]
    assert sizes == [6, 6, 6]
    with pytest.raises(ZeroDivisionError):
        Batcher(lambda batch: 1 / 0).run(functions, usual=3)
    with pytest.raises(ZeroDivisionError):
        Batcher(network).run([*functions, lambda predict: 1 / 0], usual=4)


@pytest.mark.long
def test_memory_does_not_grow_with_the_length(predict, tmp_path):
    path = walks.save_video(tmp_path / "a.avi", [texture(n, (240, 400)) for n in range(300)])
    predict("depth", path, "--frames=0-19")
    tracemalloc.start()
    try:
        predict("depth", path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 * 240 * 400 * 3  # Two thirds of the frames alone.


@pytest.mark.long
def test_a_killed_command_resumes(cli, finished_run, tmp_path):
    paths, out = numbered(tmp_path / "in", 400), tmp_path / "out"
    arguments = "predict", finished_run, tmp_path / "in", f"--out={out}"
    kill_when(command(*arguments), (out / "image/40.npy").exists)
    result = cli(*arguments)
    assert result["frames"] == 399 and 0 < result["made"] < 390
    assert not list(out.rglob("*.partial"))
    single = croco_jax.load(finished_run)
    for n in range(0, 399, 7):
        patches = single.predict(paths[n], paths[n + 1])["patches"]
        np.testing.assert_allclose(np.load(out / f"patches/{n}.npy"), patches, atol=1e-5)
