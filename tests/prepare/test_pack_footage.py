"""`croco-jax pack` on stereo footage: the packed copy trains and scores as its folders do."""

import pickle
import shutil

import numpy as np
import pytest

from croco_jax import tasks
from croco_jax.cli.main import main
from croco_jax.data.pipeline import Mixture, Stream
from croco_jax.errors import InputError
from croco_jax.prepare import pack
from croco_jax.training.settings import TrainSettings
from croco_jax.utils import files
from tests import bucket, damage
from tests.helpers import assert_trees_equal, flags, losses, make_config, save
from tests.rigs import write_rig

SMALL = {"task.image_size": (64, 64), "model.resnet.width": 4, "data.batch_size": 4, "log_every": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Writes a rectified rig, a distorted one and one for validation, their hints and a pack."""
    folder = tmp_path_factory.mktemp("footage")
    write_rig(folder / "rigs/narrow", "ros", raw=False, count=5)
    write_rig(folder / "rigs/wide", baseline=0.2)
    write_rig(folder / "rigs/drive_val", baseline=0.1)
    for path in folder.glob("rigs/narrow/*/*.png"):  # A split list needs numbers for names.
        path.rename(path.with_name(path.name.partition("_")[2]))
    for path in folder.glob("rigs/drive_val/*/*.png"):  # Its images must not be trained on.
        path.write_bytes(path.read_bytes() + b"\0")
    main(["hints", str(folder / "rigs"), f"--out={folder / 'hints'}"])
    main(["pack", str(folder / "rigs"), f"--hints={folder / 'hints'}", f"--out={folder / 'pack'}"])
    return folder


def make_task(changes=None):
    config = make_config("depth_hints/tiny", SMALL | (changes or {}))
    return tasks.build(TrainSettings.of(config).model_dump(), tasks.Compute())


def examples(task, dataset, block_size=1):
    """Returns two epochs of training examples, as a loader process would."""
    mixture = Mixture([dataset], None, in_bucket=dataset.path.startswith("gs://"))
    stream = Stream(mixture, [task.training_example], 2, 0, range(len(dataset)), block_size)
    return list(pickle.loads(pickle.dumps(stream)).examples(np.arange(2)))


def assert_same(task, source, hints, packed, use="train", block_size=1):
    a, b = task.open(str(source), use=use, hints=str(hints)), task.open(str(packed), use=use)
    assert (a.fingerprint, a.split, a.image_ids()) == (b.fingerprint, b.split, b.image_ids())
    assert [frame.rig for frame in a.frames] == [frame.rig for frame in b.frames]
    assert_trees_equal(examples(task, b, block_size), examples(task, a, block_size))
    return a, b


@pytest.mark.parametrize(
    "changes",
    [{}, {"task.frames": "mono_stereo"}, {"task.hint_loss": "none"}, {"task.hints": "random"}],
    ids=str,
)
def test_packed_footage_gives_the_examples_of_its_folders(folder, changes):
    task = make_task(changes)
    for use, block_size in (("train", 3), ("validation", 1)):
        a, b = assert_same(
            task, folder / "rigs", folder / "hints", folder / "pack", use, block_size
        )
        assert a.has_validation and b.has_validation
        assert task.evaluation_example(b, 0)["hint"].any() == ("task.hint_loss" not in changes)


def test_an_example_with_its_neighbours_is_one_request_to_a_bucket(folder, cli, gs, storage):
    result = cli("pack", folder / "rigs", f"--hints={folder / 'hints'}", f"--out={gs}")
    assert result == {"examples": 11, "kinds": {"footage": 11}}
    task = make_task({"task.frames": "mono_stereo"})
    _, packed = assert_same(task, folder / "rigs", folder / "hints", gs)
    packed._cache = None  # As for a large dataset.
    packed[0]  # Opens the shard.
    before = sum(bucket.downloads(storage).values())
    for n in range(len(packed)):
        task.training_example(packed[n], np.random.default_rng(0))
    assert sum(bucket.downloads(storage).values()) - before <= len(packed)
    once = sum(p.stat().st_size for p in folder.glob("*/*/*/*.png"))
    [shard] = folder.glob("pack/footage/*array_record*")
    assert shard.stat().st_size < once + 3 * 2**16  # ArrayRecord pads to its blocks.


def test_a_split_list_is_packed_with_its_neighbours_or_chosen_later(folder, cli, tmp_path, gs):
    (listed := tmp_path / "list.txt").write_text("narrow 11 r\nnarrow 10 l\nnarrow 11 l\n")
    source, task = f"{folder / 'rigs'}@{listed}", make_task({"task.frames": "mono_stereo"})
    cli("hints", source, f"--out={tmp_path / 'hints'}")
    command = "pack", source, f"--hints={tmp_path / 'hints'}", f"--out={tmp_path / 'pack'}"
    assert cli(*command)["examples"] == 2 + 3
    for use in ("train", "test"):
        assert_same(
            task, source, tmp_path / "hints" if use == "train" else "", tmp_path / "pack", use
        )
    assert_same(task, folder / "rigs", tmp_path / "hints", tmp_path / "pack", "validation")
    with pytest.raises(InputError, match="holds only the split"):
        task.open(f"{tmp_path / 'pack'}@narrow")

    assert_same(task, source, folder / "hints", f"{folder / 'pack'}@{listed}")
    (files.any_path(gs) / "list.txt").write_bytes(listed.read_bytes())
    names = [frame.name for frame in task.open(f"{folder / 'pack'}@{gs}/list.txt").frames]
    assert names == ["narrow/right/11.png", "narrow/left/10.png", "narrow/left/11.png"]


def test_missing_stale_damaged_and_foreign_hints_are_not_packed(folder, cli, tmp_path):
    rig = shutil.copytree(folder / "rigs/wide", tmp_path / "wide")
    hints = shutil.copytree(folder / "hints", tmp_path / "hints")
    command, remake = ("pack", rig, f"--out={tmp_path / 'out'}"), ("hints", rig, f"--out={hints}")
    assert "--hints=" in cli.refuses(*command, f"--hints={tmp_path}")
    assert cli(*command)["kinds"] == {"footage": 3}
    with pytest.raises(InputError, match="again with --hints"):
        make_task().open(str(tmp_path / "out"))

    hint, command = hints / "wide/right/right_11.png", (*command, f"--hints={hints}")
    content = hint.read_bytes()
    for kind in damage.KINDS:
        damage.apply(kind, hint)
        assert f"{hint}: is damaged; run `croco-jax hints` again" in cli.refuses(*command)
        hint.write_bytes(content)
    for other in (hints / "drive_val/right/right_11.png", hints / "wide/right/right_10.png"):
        shutil.copy(other, hint)
        assert "has no hint for" in cli.refuses(*command)
    hint.unlink()
    assert "run `croco-jax hints` again" in cli.refuses(*command)
    cli(*remake)
    cli(*command)
    assert_same(make_task(), rig, hints, tmp_path / "out")
    assert "with its hints" in cli.refuses(*command[:-1])
    assert "holds other data" in cli.refuses("pack", folder / "rigs", *command[2:])


@pytest.mark.parametrize("name", ["footage/index.json", "footage/*00001-of-00002"])
def test_damaged_footage_is_packed_again_as_it_was(folder, cli, tmp_path, monkeypatch, name):
    monkeypatch.setattr(pack, "_EXAMPLES_PER_SHARD", 2)
    command = "pack", folder / "rigs/wide", f"--hints={folder / 'hints/'}", f"--out={tmp_path}"
    cli(*command)
    [path], before = tmp_path.glob(name), {p: p.read_bytes() for p in tmp_path.glob("*/*")}
    damage.apply("truncated", path)
    with pytest.raises(InputError, match=f"{path}.*is damaged.*`croco-jax pack`"):
        make_task().open(str(tmp_path))[-1]
    cli(*command)
    assert {p: p.read_bytes() for p in tmp_path.glob("*/*")} == before


def test_any_file_name_gets_hints_and_is_packed(cli, tmp_path):
    rig = write_rig(tmp_path / "rig/a", count=2).rename(tmp_path / "rig/a\rb\udcff")
    for path in rig.glob("*/*.png"):
        path.rename(path.with_name(f"c\n\udcfe\r{path.name}"))
    hints, out = tmp_path / "hints\n\udcff", tmp_path / "out\n\udcff"
    assert cli("hints", rig.parent, f"--out={hints}")["made"] == 4
    assert cli("pack", rig.parent, f"--hints={hints}", f"--out={out}")["examples"] == 2
    assert_same(make_task(), rig.parent, hints, out)


def test_classes_named_left_and_right_are_not_footage(cli, tmp_path):
    for name in ("left", "right"):
        save(tmp_path / f"arrows/{name}/0.png", np.zeros((32, 32, 3), np.uint8))
    assert cli("pack", tmp_path / "arrows", f"--out={tmp_path / 'out'}")["kinds"] == {"classes": 2}
    with pytest.raises(InputError, match="holds no stereo footage"):
        make_task().open(str(tmp_path / "out"))


@pytest.mark.parametrize(
    ("source", "improved"),
    [
        ("kitti_raw/2011_09_26/2011_09_26_drive_0001_sync", ""),
        ("kitti_raw/2011_09_26/2011_09_26_drive_0001_sync", "kitti_depth"),
        ("FlyingThings3D", ""),
    ],
)
@pytest.mark.long
def test_real_ground_truth_is_packed(real_data, cli, tmp_path, source, improved):
    cli("pack", real_data / source, f"--out={tmp_path}", "--kinds=footage")
    datasets = [make_task().open(str(path), use="test") for path in (real_data / source, tmp_path)]
    improved = improved and str(real_data / improved)
    original, packed = (
        [d.source.ground_truth_reader(frame, improved)() for frame in d.frames] for d in datasets
    )
    assert np.isfinite(original).any()
    assert_trees_equal(packed, original)


@pytest.mark.long
def test_training_from_a_bucket_gives_the_losses_and_scores_of_the_folders(
    folder, cli, tmp_path, gs
):
    cli("pack", folder / "rigs", f"--hints={folder / 'hints'}", f"--out={gs}")
    sources = {"data.path": folder / "rigs", "data.hints": folder / "hints"}, {"data.path": gs}
    results, scores = [], []
    for n, data in enumerate(sources):
        changes = SMALL | data | {"steps": 3, "task.frames": "mono_stereo"}
        run = f"--workdir={tmp_path / str(n)}"
        results.append(cli("train", "--config=depth_hints/tiny", run, *flags(changes)))
        scores.append(cli("evaluate", tmp_path / "0", f"--data={data['data.path']}"))
        del scores[-1]["protocol"]["data"][0]["path"]
    assert losses(tmp_path / "0") == losses(tmp_path / "1") != []
    validated = [{k: v for k, v in r.items() if k.startswith("validation")} for r in results]
    assert validated[0] == validated[1] != {}
    assert scores[0] == scores[1]
    cli("train", "--config=depth_hints/tiny", f"--workdir={tmp_path / '0'}", *flags(changes))
    assert "has finished" in cli.stderr  # The run on the folders takes the pack for its data.
