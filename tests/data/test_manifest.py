"""Manifests: every verb reads one as it reads the same files in a known layout."""

import shutil

import numpy as np
import pytest

from croco_jax.data import frame_pairs, stereo_frames
from croco_jax.data.pair_dataset import PairDataset, read_parts
from croco_jax.data.readers import manifest
from croco_jax.errors import InputError
from croco_jax.formats import images
from croco_jax.localization.inputs import LocalizeInputs
from croco_jax.prepare.pairs import inputs
from croco_jax.prepare.pairs.plan import PairSettings
from tests import helpers, rigs, walks
from tests.helpers import save
from tests.labelled import opened, samples, texture, write_chairs, write_classes, write_map

XS = np.arange(10) * 0.2
HEADING = ["image", "depth", "depth_scale", "pose", "fx", "fy", "cx", "cy"]


def write(path, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def rows_of(capture, prefix="", camera=None):
    """Lists a capture in the 7-Scenes layout, below a heading."""
    matrix, rows = np.loadtxt(capture / "camera-intrinsics.txt"), [list(HEADING)]
    for image in sorted(capture.glob("seq-01/*.color.*")):
        stem = f"{prefix}seq-01/{image.name.partition('.')[0]}"
        files = [f"{prefix}seq-01/{image.name}", f"{stem}.depth.png", 1000, f"{stem}.pose.txt"]
        rows.append([*files, *(camera or matrix[[0, 1, 0, 1], [0, 1, 2, 2]])])
    return rows


def with_column(rows, name, cells):
    return [[*row, cell] for row, cell in zip(rows, [name, *cells], strict=True)]


def assert_same_samples(ours, theirs, kind="depth", split="all"):
    helpers.assert_trees_equal(samples(ours, kind, split), samples(theirs, kind, split))


def mined(cli, out, source, *flags):
    cli("pairs", source, f"--out={out}", *flags)
    return [record._replace(scene="") for record in PairDataset.open(out)[:]]


@pytest.fixture
def wall(tmp_path):
    return helpers.write_seven_scenes(tmp_path / "wall", XS)


def test_a_capture_gives_the_examples_and_pairs_of_its_folder(cli, wall, tmp_path):
    listed = write(wall / "frames.csv", rows_of(wall))
    for split in ("train", "test", "2-5"):
        assert_same_samples(listed, wall, split=split)
    ours, theirs = (
        frame_pairs.choose_pairs(opened(path, "depth", "train"), None, 0.5, True)[:]
        for path in (listed, wall)
    )
    helpers.assert_trees_equal([r.load() for r in ours], [r.load() for r in theirs])
    pairs = mined(cli, tmp_path / "a", listed)
    assert len(pairs) > 10 and pairs == mined(cli, tmp_path / "b", wall)
    cli("pack", listed, f"--out={tmp_path / 'packed'}")
    assert_same_samples(tmp_path / "packed", wall, split="test")


def losses_of(cli, run, config, source):
    flags = helpers.flags({"steps": 3, "log_every": 1, "data.batch_size": 8, "data.path": source})
    cli("train", f"--config={config}", f"--workdir={run}", *flags)
    return helpers.losses(run)


@pytest.mark.long
def test_a_capture_gives_the_losses_of_its_folder(cli, wall, tmp_path):
    listed = write(tmp_path / "lists/frames.csv", rows_of(wall, "../wall/"))
    ours = losses_of(cli, tmp_path / "a", "depth/tiny", f"{listed}@train:2")
    assert len(ours) == 3 and ours == losses_of(cli, tmp_path / "b", "depth/tiny", f"{wall}:2")
    result = cli("evaluate", tmp_path / "a", f"--data={listed}")
    assert (result["split"], result["examples"], result["trained_on"]) == ("test", 2, False)


@pytest.mark.long
def test_the_kitchen_gives_the_pairs_and_losses_of_its_folder(cli, real_data, tmp_path):
    kitchen = real_data / "7scenes/redkitchen"
    (tmp_path / "seq-01").symlink_to(kitchen / "seq-01")
    listed, flags = write(tmp_path / "k.csv", rows_of(kitchen)), ["--frames=0-150"]
    pairs = mined(cli, tmp_path / "a", listed, *flags)
    assert len(pairs) > 50 and pairs == mined(cli, tmp_path / "b", kitchen, *flags)
    ours = losses_of(cli, tmp_path / "c", "depth/tiny", listed)
    assert ours == losses_of(cli, tmp_path / "d", "depth/tiny", kitchen)


@pytest.mark.long
def test_the_dinov2_recipe_learns_from_a_manifest(cli, wall, tmp_path):
    helpers.fetched(helpers.DINOV2)
    for path in wall.glob("seq-01/*.depth.png"):  # Far from the recipe's mean of 2 m.
        save(path, helpers.wall_depth(1500))
    listed, run = write(wall / "m.csv", [row[:3] for row in rows_of(wall)]), tmp_path / "run"
    flags = helpers.flags({"steps": 25, "data.batch_size": 8, "data.path": listed})
    flags += helpers.flags({"task.image_size": (28, 42), "task.short_side": 28})
    cli("train", "--config=depth/dinov2_small", f"--workdir={run}", *flags)
    assert cli("evaluate", run, f"--data={listed}")["abs_rel"] < 0.15


def test_a_spreadsheet_s_file_reads_as_the_clean_one(wall):
    names = ["train"] * 7 + ["validation"] * 3
    clean = write(wall / "clean.csv", with_column(rows_of(wall), "split", names))
    rows = rows_of(wall, f"{wall}/")
    rows[0] = ["Image", " Depth ", "Depth Scale", "POSE", "fx (px)", "Fy", "cx", "cy"]
    rows = with_column(rows, "Split", ["Training"] * 7 + ["val", "Validation", "VAL"])
    rows = with_column(rows, "Notes", ['"a; b"', *[""] * 9])
    for row in rows[1:]:
        row[:2] = row[0].replace("/", "\\"), row[1].replace(str(wall), ".")
        row[4:8] = [str(value).replace(".", ",") for value in row[4:8]]
    saved = write(wall / "saved.CSV", [["My depth"], [], *rows[:4], [""] * 9, *rows[4:]], ";")
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    ours, theirs = opened(saved, "depth", "val"), opened(clean, "depth", "val")
    assert [e.name for e in ours.entries] == [e.name for e in theirs.entries] and len(ours) == 3
    assert ours.has_validation
    assert_same_samples(saved, clean)


@pytest.mark.parametrize(
    ("line", "column", "cell", "message"),
    [
        (1, 0, "picture", "line 1: a manifest needs a heading with the column 'image'"),
        (1, 1, "dpeth", "line 1: has the column 'dpeth'; did you mean 'depth'"),
        (1, 5, "fx", "line 1: has the column 'fx' twice"),
        (1, 2, "unit", "line 2: has no depth_scale"),
        (4, 2, "", "line 4: has no depth_scale"),
        (4, 2, "0", "line 4: its depth_scale is 0"),
        (4, 1, "lost.png", "line 4: its depth .*lost.png is no file"),
        (4, 0, "seq-01/frame-000000.color.png", "line 4: repeats the image of .*line 2"),
        (4, 5, "", "line 4: has no fy"),
        (4, 5, "wide", "line 4, fy: .*wide"),
        (4, 6, "63,5", "line 4: has 9 cells"),
        (4, 6, "640", "line 4: .*128x96"),
        (4, 3, "camera-intrinsics.txt", "line 4: .*is no 4x4"),
    ],
)
def test_a_mistake_is_named_with_its_line(wall, line, column, cell, message):
    rows = rows_of(wall)
    rows[line - 1][column] = cell
    with pytest.raises(InputError, match=message):
        opened(write(wall / "m.csv", rows), "depth")


def test_a_misspelt_split_is_not_taken_for_a_new_one(wall):
    rows = with_column(rows_of(wall), "split", ["train", "test2", "trainval", *["test"] * 7])
    assert len(opened(write(wall / "m.csv", rows), "depth", "trainval")) == 1
    rows[2][-1] = "trian"
    with pytest.raises(InputError, match="line 3: has the split 'trian'; did you mean 'train'"):
        opened(write(wall / "m.csv", rows), "depth")


def test_scenes_are_validated_as_folders_are(cli, tmp_path):
    capture = walks.save_capture(tmp_path / "room", range(8), change=np.linalg.inv)
    listed = write(capture / "m.csv", with_column(rows_of(capture), "scene", ["hall"] * 8))
    message = cli.refuses("pairs", listed, f"--out={tmp_path / 'out'}")
    assert "m.csv, scene hall: its poses are inverted" in message


def test_depth_of_another_size_or_camera_is_registered(wall):
    ramp = np.tile(np.geomspace(1, 2, 64, dtype=np.float32), (48, 1))
    ramp += np.arange(48, dtype=np.float32)[:, None] / 1000
    np.save(wall / "half.npy", ramp)
    image, expected = rows_of(wall)[1][0], ramp.repeat(2, 0).repeat(2, 1)

    def depth(*columns):
        rows = zip(("image", image), ("depth", "half.npy"), *columns, strict=True)
        return samples(write(wall / "m.csv", rows), "depth")[0]["depth"][..., 0]

    camera = list(zip(HEADING[4:], (100, 100, 63.5, 47.5), strict=True))
    np.testing.assert_array_equal(depth(), expected)
    np.testing.assert_array_equal(depth(*camera), expected)
    np.testing.assert_array_equal(depth(("depth_scale", 2)), expected / 2)
    own = zip((f"depth_{name}" for name in HEADING[4:]), (100, 100, 31.5, 23.5), strict=True)
    narrower = depth(*camera, *own)
    np.testing.assert_array_equal(narrower[24:72, 32:96], ramp)
    assert np.isnan(narrower[:24]).all()
    np.save(wall / "half.npy", ramp[:24])
    with pytest.raises(InputError, match="do not show the same view"):
        depth()


def test_flow_stereo_segmentation_and_classes(cli, tmp_path):
    chairs = write_chairs(tmp_path / "chairs")
    rows = [["image", "second", "flow", "disparity", "labels", "split"]]
    for n in (1, 2, 3):
        size = images.read_size(chairs / f"data/{n:05d}_img1.ppm")
        write_map(chairs / f"d{n}.png", np.full(size, 256 * n, np.uint16))
        write_map(chairs / f"l{n}.png", np.full(size, n, np.uint8))
        names = (f"data/{n:05d}_{end}" for end in ("img1.ppm", "img2.ppm", "flow.flo"))
        rows.append([*names, f"d{n}.png", f"l{n}.png" * (n > 1), "test" if n == 3 else "train"])
    listed = write(chairs / "m.csv", rows)
    assert_same_samples(listed, chairs, "flow")
    assert [s["disparity"].mean() for s in samples(listed, "stereo", "train")] == [1, 2]
    assert [s["labels"].mean() for s in samples(listed, "segmentation")] == [2, 3]
    result = cli("pack", listed, f"--out={tmp_path / 'packed'}")
    assert result["kinds"] == {"flow": 3, "stereo": 3, "segmentation": 2}
    with pytest.raises(InputError, match="labels, split, and needs depth"):
        opened(listed, "depth")
    given = mined(cli, tmp_path / "pairs", f"{listed}@train")
    assert [[r.first_name, r.second_name] for r in given] == [row[:2] for row in rows[1:3]]

    pets = write_classes(tmp_path / "pets")
    rows = [(path.relative_to(pets), path.parent.name) for path in sorted(pets.glob("*/*"))]
    assert_same_samples(write(pets / "m.csv", [("image", "class"), *rows]), pets, "classes")


def test_pairs_stay_within_a_scene_and_a_split(cli, wall, tmp_path):
    rows = with_column(rows_of(wall), "scene", "abAbaBabab")
    listed = write(wall / "m.csv", with_column(rows, "split", ["train"] * 8 + ["test"] * 2))
    whole = mined(cli, out := tmp_path / "out", f"{listed}@all")
    assert {part.scene for part in read_parts(out)} == {"m.csv/a", "m.csv/b"}
    assert all((r.first_index - r.second_index) % 2 == 0 for r in whole)
    trained = mined(cli, out, listed)
    assert "left out its 2 rows for validation and testing" in cli.stderr
    assert {8, 9} <= {n for r in whole for n in (r.first_index, r.second_index)}
    assert {n for r in trained for n in (r.first_index, r.second_index)} == set(range(8))
    with pytest.raises(InputError, match="is named with two splits"):
        inputs.find_sources([f"{listed}@train", f"{listed}@test"])


def test_a_manifest_of_many_scenes_is_parsed_once(wall, monkeypatch):
    listed = write(wall / "m.csv", with_column(rows_of(wall), "scene", "aabbccddee"))
    found = list(inputs.find_sources([str(listed)]).values())
    monkeypatch.setattr(manifest, "read", None)
    assert [len(source.plan(PairSettings()).shards) for source in found] == [1] * 5


@pytest.mark.long
def test_photos_alone_are_matched_and_localized(cli, tmp_path):
    for n, image in enumerate(walks.views(4)):
        save(tmp_path / f"shots/{'dbca'[n]}.png", image)
        save(tmp_path / f"poses/{n}.txt", np.linalg.inv(walks.pose(n)))
    rows = [[f"shots/{'dbca'[n]}.png", f"poses/{n}.txt", *walks.CAMERA, 500 * n] for n in range(4)]
    listed = write(tmp_path / "m.csv", [["image", "pose", *HEADING[4:], "time (ms)"], *rows])
    scene = LocalizeInputs(listed).open(tmp_path / "frames")
    assert scene.times == [0, 0.5, 1, 1.5] and scene.views[0].name == "shots/d.png"
    assert cli("localize", listed, f"--out={tmp_path / 'out'}")["mean_rotation_rad"] < 0.005
    names = write(tmp_path / "names.csv", [["image"], *(row[:1] for row in rows)])
    assert len(mined(cli, tmp_path / "pairs", names, "--min_overlap=0.3")) >= 3
    rows[2][-1] = 1
    write(listed, [["image", "pose", *HEADING[4:], "time"], *rows])
    assert "line 4: its time is before" in cli.refuses("localize", listed, f"--out={tmp_path}/b")


@pytest.mark.long
def test_stereo_footage_gives_the_hints_of_its_folder(cli, tmp_path):
    rig = rigs.write_rig(tmp_path / "rig", "ros", raw=False)
    [theirs] = stereo_frames.open_footage(str(rig))
    own = shutil.copytree(rig, tmp_path / "own", ignore=shutil.ignore_patterns("*.yaml"))
    numbers = [*theirs.rig.camera, theirs.rig.baseline]
    rows = [[f"left/left_{n}.png", f"right/right_{n}.png", *numbers] for n in (9, 10, 11)]
    rows = [["image", "second", *HEADING[4:], "baseline"], *rows]
    listed = write(own / "m.csv", rows)
    cli("hints", listed, f"--out={own / 'hints'}")
    cli("hints", rig, f"--out={tmp_path / 'hints'}")
    a, b = (images.read_16_bit(root / "hints/left/left_9.png") for root in (own, tmp_path))
    assert a.any() and np.array_equal(a, b)
    result = cli("pack", listed, f"--hints={own / 'hints'}", f"--out={tmp_path / 'packed'}")
    assert result["kinds"] == {"footage": 3}
    write(listed, with_column(rows, "split", ["train", "train", "val"]))
    frames = stereo_frames.select(str(listed), None, "validation")[2]
    assert [frame.name for frame in frames] == ["left/left_11.png"]
    write(listed, [row[:-1] for row in rows])
    assert "has no baseline" in cli.refuses("hints", listed, f"--out={tmp_path / 'none'}")
    cli("hints", listed, f"--out={tmp_path / 'given'}", f"--baseline={theirs.rig.baseline}")
    assert np.array_equal(images.read_16_bit(tmp_path / "given/left/left_9.png"), b)
    flags = f"--hints={tmp_path / 'given'}", f"--out={tmp_path / 'again'}"
    assert cli("pack", listed, *flags)["kinds"] == {"footage": 3}


@pytest.mark.parametrize("verb", ["pairs", "localize", "hints", "pack", "train"])
def test_where_nothing_is_found_the_message_lists_what_was_seen(cli, tmp_path, verb):
    source = tmp_path / "data"
    for name in ("raw/a.bag", "raw/b.bag", "notes.txt"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    save(source / "cover.png", texture(0))
    arguments = [source, f"--out={tmp_path / 'out'}"]
    if verb == "train":
        arguments = ["--config=depth/tiny", f"--config.data.path={source}"]
        arguments.append(f"--workdir={tmp_path / 'out'}")
    message = cli.refuses(verb, *arguments)
    assert "2 .bag files in raw/; 1 .png file; 1 .txt file" in message and "manifest" in message
